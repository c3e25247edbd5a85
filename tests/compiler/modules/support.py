"""Modules with Python around their tensors. Eager torch is the oracle."""

import collections

import numpy as np
import torch
from torch import nn

from tests.compiler.support import assert_same


class Helper:
    h = None


class Keeper(nn.Module):
    """`function(self, x, ...)`, with places to keep things."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gru, self.conv, self.out = function, nn.GRU(4, 6), nn.Conv1d(4, 4, 3), nn.Linear(6, 3)
        self.h, self.calls, self.helper, self.history = None, 0, Helper(), []
        self.recent, self.array = collections.deque(maxlen=2), np.zeros(4, "f")
        self.register_buffer("held", torch.randn(1, 2, 6))
        self.register_buffer("tail", torch.randn(2, 4, 2))
        self.register_buffer("mask", torch.rand(18, 6))

    def forward(self, x, *rest):
        return self.function(self, x, *rest)


def in_an_attribute(self, x):
    y, self.h = self.gru(x, self.h)
    return y


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6)

    def forward(self, x, shift=1):
        y = self.gru(x)[0].permute(1, 2, 0).tanh()
        count = int((x > 0).sum())
        return (y.permute(2, 0, 1).view(-1) * count + shift).sigmoid()


def follows(compiled, twin, lengths=(30, 2, 5, 3, 3)):
    for steps in lengths:
        x = torch.randn(steps, 2, 4)
        with torch.no_grad():
            assert_same(compiled(x), twin(x))
