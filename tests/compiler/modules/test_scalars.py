"""Scalar tensors that follow from sizes and buffers, whose values are predicted."""

import random

import pytest
import torch
from torch import nn

import fusewright as fw
from tests.compiler.modules.support import follows
from tests.compiler.support import assert_same, is_native


class Framed(nn.Module):
    """It keeps its settings in buffers, as transformers' audio codecs do."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        for name, value in {"hop": 4, "ready": [1.0], "calls": 0, "large": 1 << 24}.items():
            self.register_buffer(name, torch.tensor(value))

    def forward(self, x):
        return self.function(self, x)


def test_flags_and_sizes_in_buffers_break_no_graph():
    def padded(self, x):
        extra = torch.ceil(len(x) / self.hop).to(torch.int64) * self.hop - len(x)
        if self.ready and len(x) > max(self.hop // 2, extra):
            x = nn.functional.pad(x.movedim(0, -1), (self.hop - 3, extra), "reflect")
        return x * self.hop.item() + int(self.hop % 3)

    model = Framed(padded)
    compiled = fw.compile(model, torch.randn(9, 2, 4))
    follows(compiled, model, range(4, 20))
    assert repr(compiled).count("graph(") == 1
    follows(compiled, model, [2])
    assert is_native(compiled), repr(compiled)


def counted(self, x):
    self.calls += 1
    return x if self.calls % 2 else -x


def counted_afterwards(self, x):
    y = x if self.calls < 2 else -x
    self.calls.data.add_(1)
    return y


def written_through_a_view(self, x):
    (flag := self.ready * 1)[0] = x.sum() > 0
    return x + random.random() if flag else -x


def rounded_in_float32(self, x):
    return x * int(((self.large + len(x)) / 1).long() - self.large)


@pytest.mark.parametrize("function", [counted, counted_afterwards, written_through_a_view, rounded_in_float32])
def test_a_scalar_that_is_not_as_predicted_gives_eagers_result(function):
    model, results = Framed(function), []
    for called in (fw.compile(model, torch.ones(4)), model):
        random.seed(0)
        results.append([called(torch.full([size], size - 4.5)) for size in (4, 5, 3, 6, 7)] + [random.random()])
    assert_same(*results)
