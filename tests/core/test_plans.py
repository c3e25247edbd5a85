"""A plan serves exactly the calls that are laid out like its first."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.harness import threads
from fusewright.core import internals, plans
from fusewright.core.kernel import Kernel
from fusewright.core.placeholders import Placeholder, Storage, scratch
from fusewright.core.plans import Plans


def layout(value):
    if isinstance(value, list | tuple):
        return [layout(item) for item in value]
    return (value.dtype, tuple(value.shape), value.stride()) if hasattr(value, "shape") else (type(value), value)


def test_every_difference_gets_its_own_plan():
    describe = Plans(lambda plan, *arguments: (layout(arguments), plan.threads, torch.is_grad_enabled()))
    x = torch.zeros(1, 4, 4)
    tensors = [x, x.mT, x.double(), x[:, :3], x[0], x.as_strided((1, 4, 4), (99, 4, 1)), x[:, :1].expand(1, 4, 4)]
    calls = [call for t in tensors for call in ((t, None), (None, t), ([t, None], 1), ([t, x], 1), ([t], 1), (t,))]
    calls += [(x, setting) for setting in (1, True, 1.0, 2, "1", (1, 2), (1, 2.0), (1, 2, 3), x)]
    for count, mode in ((1, torch.no_grad), (2, torch.no_grad), (2, torch.enable_grad)):
        with threads(count), mode():
            for call in calls + calls[::-1]:
                assert describe(*call) == (layout(call), count, mode is torch.enable_grad)


def test_floats_are_told_apart_by_their_bits():
    planned = []
    run = Plans(lambda plan, setting: planned.append(setting))
    for text in ["0.0", "-0.0", "nan"] * 2:
        run(float(text))
    assert str(planned) == "[0.0, -0.0, nan]"


def test_layouts_that_take_turns_are_planned_and_checked_once():
    planned, checked = [], []
    run = Plans(lambda plan, x, y: planned.append(x is y), lambda x, y: checked.append(type(x)))
    for _ in range(3):
        for size in range(40):
            x = torch.zeros(size)
            run(x, x), run(x, x.clone()), run(torch.zeros(50), x)
    assert (planned, checked) == ([True, False, False] * 40, [torch.Tensor] * 120)


def test_neither_tensors_nor_endless_plans_are_kept():
    run, x = Plans(lambda plan, x, setting: None), torch.zeros(4)
    for number in range(2 * plans._SIZES_KEPT):
        run(torch.zeros(number), 0), run(x, number)
    assert sum(map(len, run._by_size.values())) < plans._SIZES_KEPT + plans._KEPT_FOR_A_SIZE
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


@Kernel
def add(target, source, amount):
    for i in range(target.shape[0]):
        target[i] = source[i] + amount


@Plans
def add_three(plan, x, between=None):
    half_way, result = scratch(torch.float32, x.numel()), plan.empty(x.shape, torch.float32)
    plan.launch(add, half_way, plan.contiguous(x, torch.float32).flat(), 1)
    if between:
        plan.call(between)
    plan.launch(add, result.flat(), half_way, 2)
    return result


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3), (1100, 1000)])
def test_launches_share_working_memory_and_inputs_are_converted(shape):
    x = torch.randint(9, shape).float().requires_grad_()
    for tensor in (x, x.t(), x.half(), x[None].expand(2, *shape)):
        found = add_three(tensor)
        assert torch.equal(found, tensor.float() + 3)
        assert not found.requires_grad


def test_a_plan_inside_a_plan_has_its_own_working_memory():
    assert add_three(torch.ones(8), lambda: add_three(torch.zeros(8))).tolist() == [4] * 8


def test_threads_share_plans_and_not_memory():
    def work(value):
        return all((add_three(torch.full((5000 + step % 3,), value)) == value + 3).all() for step in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1.0, 2.0, 3.0, 4.0]))


def test_launches_neither_leak_nor_drop_references():
    x = torch.zeros(4)
    add_three(x)
    before = sys.getrefcount(x), sys.getrefcount(None)
    for _ in range(5000):
        add_three(x)
    assert sys.getrefcount(x) == before[0]
    assert abs(sys.getrefcount(None) - before[1]) < 2500


def test_a_fixed_tensor_lives_as_long_as_its_plan():
    table = []

    @Plans
    def shifted(plan, amount):
        fixed = torch.arange(3.0)
        table.append(weakref.ref(fixed))
        plan.launch(add, result := plan.empty((3,), torch.float32), fixed, amount)
        return result

    assert shifted(1).tolist() == shifted(1).tolist() == [1, 2, 3]
    assert table[0]() is not None


@pytest.mark.parametrize("by_handle", [True, False])
@pytest.mark.parametrize("start", [0, 4])
def test_a_freed_storage_never_reaches_a_kernel(start, by_handle, monkeypatch):
    monkeypatch.setattr(internals, "TENSORS_ARE_HANDLES", by_handle)
    x = torch.arange(8.0)[start : start + 4]
    assert torch.equal(add_three(x), x + 3)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage was freed"):
        add_three(x)


def test_what_a_kernel_cannot_read_is_never_taken_for_what_it_could():
    x = torch.zeros(4)
    for odd in (x._neg_view(), torch._efficientzerotensor(4), x.to("meta")):
        add_three(x)
        with pytest.raises(ValueError, match=r"can't read|no data"):
            add_three(odd)


class Pair(NamedTuple):
    first: torch.Tensor
    rest: list


def test_results_and_calls_keep_their_nesting_and_views():
    seen, x = [], torch.arange(20.0)[8:].view(3, 4)

    @Plans
    def run(plan, pair):
        plan.call(seen.append, Pair(pair.first.transpose(0, 1).narrow(0, 1, 2), [None, 5]))
        return Pair(plan.copy(plan.empty_like(pair.first), pair.first), [None])

    assert run(Pair(x, [])).rest == [None]
    assert torch.equal(seen[0].first, x.T[1:3])
    assert seen[0].rest == [None, 5]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_a_placeholders_views_are_a_tensors(shape, data):
    tensor, placeholder = torch.empty(shape), Placeholder(Storage(), torch.float32, shape)
    for _ in range(4):
        axis = st.integers(-tensor.ndim, tensor.ndim - 1)
        dim = data.draw(axis)
        start = data.draw(st.integers(0, tensor.shape[dim] - 1))
        views = [
            ("unsqueeze", dim),
            ("transpose", dim, data.draw(axis)),
            ("narrow", dim, start, tensor.shape[dim] - start),
        ]
        name, *arguments = data.draw(st.sampled_from(views + [("select", dim, start)] * (tensor.ndim > 1)))
        tensor, placeholder = (getattr(own, name)(*arguments) for own in (tensor, placeholder))
        assert (layout(placeholder), placeholder.offset) == (layout(tensor), tensor.storage_offset())
        assert placeholder.is_contiguous() == tensor.is_contiguous()
        assert placeholder.dense_strides() == torch.empty_like(tensor).stride()
