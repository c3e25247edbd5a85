"""State that a module keeps, and arguments that it writes to."""

import collections
import copy
import logging
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusewright as fw
from tests.compiler.modules.support import Keeper, follows, in_an_attribute
from tests.compiler.support import assert_same, is_native


def in_a_tail(self, x):
    joined = torch.cat([self.tail, x.permute(1, 2, 0)], 2)
    self.tail = joined[..., -2:]
    return self.conv(joined)


def through_data(self, x):
    y, h = self.gru(x, self.held)
    self.held.data.copy_(h)
    return y


def on_a_helper(self, x):
    y, self.helper.h = self.gru(x, self.helper.h)
    return y


def in_a_bounded_deque(self, x):
    self.recent.append(x.sum((0, 1)))
    return torch.stack(list(self.recent))


def in_a_counter(self, x):
    self.calls += 1
    return x * self.calls


def in_masked_weights(self, x):
    self.gru.weight_hh_l0.data.mul_(self.mask)
    return self.gru(x)[0]


def in_a_list(self, x):
    self.history = [*self.history[-1:], x.sum(0)]
    return sum(self.history)


def through_numpy(self, x):
    y = self.out(self.gru(x)[0])
    self.out.weight.detach().numpy()[0] += 1
    return y


def in_an_array(self, x):
    self.array += 1
    return self.gru(x + torch.from_numpy(self.array))[0]


def now_and_then(self, x):
    if x.size(0) == 5:
        self.out.bias.add_(1)
    return self.out(self.gru(x)[0])


def across_a_break(self, x):
    rows, y = self.held[0, 1:], self.gru(x)[0]
    last = y[-1]
    scale = float(x.max())
    rows.add_(scale)
    last.mul_(2)
    return y + self.held


NATIVE = [
    in_an_attribute,
    in_a_tail,
    through_data,
    on_a_helper,
    in_a_bounded_deque,
    in_a_counter,
    in_masked_weights,
    in_a_list,
    now_and_then,
]


@pytest.mark.parametrize("function", [*NATIVE, through_numpy, in_an_array, across_a_break])
def test_it_streams_as_its_source_does_from_the_sources_state(function, caplog):
    caplog.set_level(logging.INFO, "fusewright")
    model = Keeper(function).eval()
    with torch.no_grad():
        model(torch.randn(4, 2, 4))
    start = copy.deepcopy(model)
    compiled = fw.compile(model, torch.randn(30, 2, 4))
    follows(compiled, copy.deepcopy(start))
    compiled.reset()
    follows(compiled, start)
    assert is_native(compiled) == (function in NATIVE), repr(compiled)
    assert "refused" not in caplog.text


@pytest.mark.parametrize("function", [in_an_attribute, through_data])
def test_copies_and_pickles_are_streams_of_their_own(function):
    model = Keeper(function).eval()
    compiled, twin = fw.compile(model), copy.deepcopy(model)
    follows(compiled, twin, [3, 3])
    graphs = repr(compiled).count("graph(")
    for stream in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        follows(stream, copy.deepcopy(twin), [3, 3])
        stream.reset()
        follows(stream, copy.deepcopy(model), [3])
    follows(compiled, twin, [3])
    assert repr(compiled).count("graph(") == graphs
    weights = [stream.runner._module.gru.weight_hh_l0 for stream in (compiled, copy.deepcopy(compiled))]
    assert weights[0].const_data_ptr() == weights[1].const_data_ptr()


def test_threads_take_turns():
    def count(self, x):
        self.held = self.held + x
        return self.held

    model = Keeper(count)
    model.held.zero_()
    compiled = fw.compile(model, torch.ones(1))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(int(total.max()) for total in pool.map(compiled, [torch.ones(1)] * 200)) == list(range(1, 201))


@pytest.mark.parametrize("make", [lambda: [None], lambda: {0: None}, lambda: collections.defaultdict(type(None))])
def test_a_container_that_is_passed_in_is_updated(make):
    def update(self, x, states):
        y, states[0] = self.gru(x, states[0])
        return y

    model, ours, theirs = Keeper(update), make(), make()
    compiled = fw.compile(model, (torch.randn(3, 2, 4), ours))
    assert ours == make()
    for x in torch.randn(3, 4, 2, 4):
        assert_same([compiled(x, ours), ours], [model(x, theirs), theirs])


def test_an_object_and_a_tensor_that_are_passed_in_are_updated():
    def update(self, x, state):
        y, state.h = self.gru(x.mul_(2), state.h)
        return y

    model, ours, theirs = Keeper(update), types.SimpleNamespace(h=None), types.SimpleNamespace(h=None)
    compiled = fw.compile(model)
    for x in torch.randn(3, 4, 2, 4):
        mine = x.clone()
        assert_same([compiled(mine, ours), ours.h, mine], [model(x, theirs), theirs.h, x])


def test_arguments_that_overlap_see_each_others_writes():
    model = Keeper(lambda self, x, y: x.add_(1) * y)
    compiled = fw.compile(model, (torch.ones(3), torch.ones(3)))
    ours, theirs = torch.arange(4.0), torch.arange(4.0)
    assert_same([compiled(ours[1:], ours[:3]), ours], [model(theirs[1:], theirs[:3]), theirs])


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_view_of_a_buffer_comes_out_as_a_copy(is_stateful):
    def view(self, x):
        if is_stateful:
            self.h = x
        return torch.einsum("ij->ji", self.mask), self.tail

    model, x = Keeper(view), torch.ones(2)
    compiled = fw.compile(model, x)
    for _ in range(2):
        for result in compiled(x):
            result.zero_()
    assert_same(compiled(x), model(x), 0)
