"""A module's own Python: graph breaks, loops, and the kinds of its arguments and results."""

import collections
import dataclasses
import logging

import numpy as np
import pytest
import torch
from torch import nn

import fusewright as fw
from tests.compiler.modules.support import Interrupted, Keeper, follows
from tests.compiler.support import Around, assert_same, is_native, recurrent_nodes, trace


def decoded(self, x):
    best = self.out(self.gru(x)[0]).argmax(-1).flatten() * (x.sum() != 0)
    return best[best != 0].tolist()


def test_a_list_that_was_empty_on_the_example(caplog):
    caplog.set_level(logging.INFO, "fusewright")
    model = Keeper(decoded)
    model.out.bias.data[0] = -9
    compiled, x = fw.compile(model, torch.zeros(3, 2, 4)), torch.randn(9, 2, 4)
    assert compiled(torch.zeros(3, 2, 4)) == []
    assert compiled(x) == model(x) != []
    assert recurrent_nodes(compiled)
    place = f"{__file__}:{decoded.__code__.co_firstlineno + 2}"
    assert place in repr(compiled)
    assert place in caplog.text


def test_the_graphs_on_both_sides_of_python_are_native():
    model = Interrupted()
    compiled = fw.compile(model, torch.randn(3, 2, 4))
    follows(compiled, model, range(2, 30))
    before, _, after = repr(compiled).partition("breaks its graph")
    assert "tanh(" in before
    assert "sigmoid(" in after
    assert "runs as Python" not in repr(compiled)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_helper_reads_each_calls_lengths():
    @torch.jit.script
    def longest(lengths: torch.Tensor) -> int:
        return int(lengths.max())

    model = Keeper(lambda self, x, lengths: self.gru(x[: longest(lengths)])[0])
    compiled, x = fw.compile(model, (torch.randn(9, 2, 4), torch.tensor([2, 3]))), torch.randn(9, 2, 4)
    for lengths in torch.tensor([[2, 3], [7, 1]]):
        assert_same(compiled(x, lengths), model(x, lengths))


def test_weights_that_functional_call_replaces():
    def replaced(self, x):
        return torch.func.functional_call(self.gru, {"weight_hh_l0": self.mask * x.mean()}, (x,))[0]

    model = Keeper(replaced)
    follows(fw.compile(model, torch.randn(3, 2, 4)), model)


def test_traced_constants_that_differ_by_a_conjugate_stay_apart():
    w, x = torch.randn(3, dtype=torch.complex64), torch.randn(3)
    first, second = w.imag, w.conj().imag
    assert_same(fw.compile(trace(lambda x: x * first + 2 * second, x))(x), x * first + 2 * second)


def test_a_trace_of_a_custom_function_gets_a_clear_error():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)

    with pytest.raises(ValueError, match=r"autograd\.Function.*Compile the module itself"):
        fw.compile(trace(Around(lambda self, x: Twice.apply(x) + 1), torch.ones(2)))


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    state: torch.Tensor


def test_everyday_python_is_one_native_call():
    def everyday(self, x):
        h = self.held[:, :1].expand(1, x.size(1), 6) + torch.zeros(x.size(1), 6)
        y, h = self.gru(x, h)
        return Result((y / x.shape.numel()).clamp_(-0.01, 0.01), h)

    model = Keeper(everyday)
    compiled = fw.compile(model, torch.randn(5, 3, 4))
    follows(compiled, model)
    assert isinstance(compiled(torch.randn(5, 3, 4)), Result)
    assert is_native(compiled)
    assert repr(compiled).count("graph(") == 1


def test_arguments_and_results_of_many_kinds():
    def mixed(self, x, given, table, gain, offsets):
        y = self.gru(x + table["shift"], given.state)[0] * gain + torch.from_numpy(offsets)
        return collections.OrderedDict(y=y, array=y.numpy(), best=np.float32(y.max()))

    model, x = Keeper(mixed).requires_grad_(False), torch.randn(3, 2, 4)
    compiled = fw.compile(model)
    for gain in np.float32([1, 2]):
        table = collections.UserDict(shift=torch.randn(4))
        args = x, Result(x, torch.randn(1, 2, 6)), table, gain, np.full(6, gain)
        assert_same(compiled(*args), model(*args))
    assert type(compiled(*args)) is collections.OrderedDict
    assert recurrent_nodes(compiled)


def stepping(self, x):
    h = None
    for step in x:
        h = self.cell(step, h)
    return h


@pytest.mark.parametrize("steps", [5, 500])
def test_a_loop_over_time_is_unrolled_at_most_once_and_the_logger_points_to_scan(steps, caplog):
    caplog.set_level(logging.INFO, "fusewright")
    model = Around(stepping)
    compiled = fw.compile(model, torch.randn(steps, 2, 4))
    follows(compiled, model, [steps, *range(1, 20)])
    assert repr(compiled).count("graph(") == (steps == 5)  # Python's runs have left the weights frozen
    assert "fw.scan" in caplog.text


def test_a_decoder_has_one_graph_for_all_source_lengths():
    def decode(self, memory):
        h, steps = memory[0].new_zeros(memory.size(1), 6), []
        for _ in range(6):
            weights = (memory * h[:, :4]).sum(-1).softmax(0)
            steps.append(h := self.cell((weights[..., None] * memory).sum(0), h))
        return torch.stack(steps)

    model = Around(decode)
    compiled = fw.compile(model, torch.randn(9, 2, 4))
    follows(compiled, model, range(2, 300, 7))
    assert is_native(compiled)
    assert repr(compiled).count("graph(") == 1


def test_a_loop_in_a_submodule_is_not_unrolled_again_at_its_callers_second_length():
    model = nn.Sequential(Around(stepping))
    compiled = fw.compile(model, torch.randn(5, 2, 4))
    follows(compiled, model, [5, 6, 7])
    assert repr(compiled).count("graph(") == 1
    assert "at other lengths" in repr(compiled)


def test_a_size_that_depends_on_data_may_be_one():
    model = Keeper(lambda self, x: x[x > 0].squeeze() * 2)
    compiled = fw.compile(model, torch.ones(3))
    for x in torch.tensor([[1.0, 1, 1], [1, 0, 0], [0, 0, 0]]):
        assert_same(compiled(x), model(x))


def test_an_error_that_the_module_catches_is_caught():
    def careful(self, x):
        try:
            return self.mask[x]
        except IndexError:
            return self.mask[:2]

    model = Keeper(careful)
    compiled = fw.compile(model, torch.tensor([1, 2]))
    for x in torch.tensor([[1, 2], [1, 2], [99, 2]]):
        assert_same(compiled(x), model(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_transformers_padded_positions_are_eagers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    compiled = fw.compile(model, x)
    with torch.no_grad():
        assert_same(compiled(x), model(x))
        assert_same(compiled(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
