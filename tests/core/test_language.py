"""The primitives of kernels, against torch."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fusewright.core import language as k
from fusewright.core.kernel import Kernel
from fusewright.core.language import Const

pytestmark = pytest.mark.kernels
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
LANES = Const(16)


def assert_same_bits(found, expected):
    """Any NaN equals any other."""
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(tensor[~expected.isnan()].view(torch.uint8) for tensor in (found, expected)))


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@Kernel
def copy(source, targets, lanes):
    for i in range(source.shape[0]):
        targets[0, i] = source[i]
    for i in range(0, source.shape[0], lanes):
        k.prefetch(source, i + 2**40)
        k.store_clipped(targets[1], i, k.load_clipped(source, i, lanes))
        k.store_streaming(targets[2], i, k.load_clipped(source, i, lanes))
    k.finish_streaming()


def copies(source, dtype):
    """By scalars, by vectors, and past the caches."""
    targets = torch.empty(3, len(source), dtype=dtype)
    copy(source, targets, LANES)
    return targets


@halves
def test_every_half_widens_exactly(dtype):
    for found in copies(every_value(dtype), torch.float32):
        assert_same_bits(found, every_value(dtype).float())


@halves
def test_narrowing_rounds_to_nearest_even_beside_every_half(dtype):
    sizes = every_value(dtype)[2**15 :].double()
    sizes = sizes[sizes.isfinite()]
    overflow = 2 * sizes[-1:] - sizes[-2:-1]
    ties = (sizes + torch.cat([sizes[1:], overflow])) / 2
    bits = torch.cat([sizes, ties]).float().view(torch.int32)
    anywhere = torch.randint(2**31, (100_000,), dtype=torch.int32)
    infinity_and_nans = torch.tensor([0x7F800000, 0x7F800001, 0x7FFFFFFF], dtype=torch.int32)
    values = torch.cat([bits - 1, bits, bits + 1, anywhere, infinity_and_nans]).view(torch.float32)
    values = torch.cat([values, -values])
    for found in copies(values, dtype):
        assert_same_bits(found, values.to(dtype))


@pytest.mark.parametrize(("source", "target"), [(torch.float16, torch.float32), (torch.float32, torch.float16)])
@pytest.mark.parametrize("start", [0, 1])
def test_clipped_stores_stop_at_the_end(source, target, start):
    for length in range(1, 2 * LANES + 2):
        values, targets = torch.arange(64).to(source), torch.full((3, 64), -1, dtype=target)
        expected = targets.clone()
        expected[:, start : start + length] = values[:length]
        copy(values[:length], targets[:, start : start + length], LANES)
        assert torch.equal(targets, expected)


@Kernel
def windows(source, found, lanes):
    for start in range(found.shape[0]):
        k.store(found[start], 0, k.load_clipped(source, start, lanes))


@pytest.mark.parametrize(
    ("dtype", "lanes"), [(torch.float16, 64), (torch.float32, 128), (torch.float64, 4), (torch.bfloat16, 24)]
)
def test_clipped_loads_give_zeros_past_the_end(dtype, lanes):
    memory, found = torch.arange(1, 400).to(dtype), torch.empty(200, lanes, dtype=dtype)
    windows(memory[:150], found, Const(lanes))
    memory[150:] = 0
    assert torch.equal(found, memory.unfold(0, lanes, 1)[:200])


@Kernel
def lanewise(inputs, out, lanes):
    a, b, c = k.load(inputs[0], 0, lanes), k.load(inputs[1], 0, lanes), k.load(inputs[2], 0, lanes)
    k.store(out[0], 0, (a + b) * (2 - c) / -b)
    k.store(out[1], 0, k.fma(a, b, c))
    k.store(out[2], 0, k.square_root(abs(a)))
    k.store(out[3], 0, k.minimum(a, b))
    k.store(out[4], 0, k.maximum(a, b))
    k.store(out[5], 0, k.where((a < b) | ~(b >= c), a, 7))
    k.store(out[6], 0, k.nearest_whole(c))
    k.store(out[7], 0, k.power_of_two(k.nearest_whole(c)))
    k.store(out[8], 0, k.even_lanes(a, b))
    k.store(out[9], 0, k.odd_lanes(a, b))
    k.store(out[10], 0, k.convert(a, k.convert(np.int32, c) + (k.lane_numbers(lanes) << 1)))
    k.store(out[11], 0, k.convert(a, k.leading_bits(abs(c)) >> 8))
    bits = k.mask_bits(c > 0)
    out[12, 0], out[12, 1], out[12, 2] = k.sum_lanes(c), k.min_lanes(c), k.max_lanes(c)
    out[12, 3], out[12, 4], out[12, 5], out[12, 6] = bits, k.lowest_bit(bits), k.count_bits(bits), k.lane_bits(a)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_vector_arithmetic(dtype):
    a, b, c = inputs = torch.randn(3, LANES, dtype=dtype) * 20
    a[1] = b[2] = torch.nan
    c[:4] = torch.tensor([-2.5, -126, 3.5, 127])
    out = torch.empty(13, LANES, dtype=dtype)
    lanewise(inputs, out, LANES)
    expected = [
        (a + b) * (2 - c) / -b,
        a * b + c,
        a.abs().sqrt(),
        torch.where(a < b, a, b),
        torch.where(a > b, a, b),
        torch.where((a < b) | ~(b >= c), a, 7),
        c.round(),
        2 ** c.round(),
        torch.cat([a, b])[0::2],
        torch.cat([a, b])[1::2],
        c.trunc() + 2 * torch.arange(LANES),
        (c.abs().view(torch.int32).view(LANES, -1)[:, -1] >> 8).to(dtype),
    ]
    assert_close(out[:12], torch.stack(expected), equal_nan=True, atol=0, rtol=16 * torch.finfo(dtype).eps)
    positive = (c > 0).nonzero()
    across = [c.sum(), c.min(), c.max(), (2**positive).sum(), positive.min(), len(positive), 8 * dtype.itemsize]
    assert_close(out[12, :7], torch.tensor(across, dtype=dtype))


@Kernel
def views(source, found):
    on_stack, middle = k.local(source, 2, 3), source[1:, 2]
    for row in range(2):
        for column in range(3):
            on_stack[row, column] = middle[row, 1:][column]
    flat = k.reshape(on_stack, 6)
    for i in range(6):
        found[i] = flat[i]
    found[6], found[7] = middle.shape[0], middle[0, 2:99].shape[0]
    found[8] = k.recast(np.int32, flat)[0] == k.reinterpret(np.int32, flat[0])


def test_views_follow_strides_and_clip_their_stops():
    source, found = torch.randn(6, 5, 9)[::2, 1:, 2:7], torch.empty(9)
    views(source, found)
    assert found.tolist() == [*source[1:, 2, 1:4].flatten().tolist(), 2, 3, 1]


@k.native
def _mark_share(task, marks, tasks):
    first, last = k.share(marks.shape[0], task, tasks)
    for item in range(first, last):
        marks[item] += 1


@k.native
def _mark_item(worker, item, marks, workers):
    marks[item] += 1
    workers[item] = worker


@k.native
def _nested(task, marks, tasks):
    k.parallel_for(tasks, _mark_share, marks[task], tasks)


@Kernel
def mark(marks, workers, tasks):
    k.parallel_for(tasks, _mark_share, marks[0], tasks)
    k.parallel_queue(tasks, marks.shape[1], _mark_item, marks[1], workers)
    k.parallel_for(2, _nested, marks[2:], tasks)


@pytest.mark.parametrize("tasks", [1, 2, 7])
@pytest.mark.parametrize("items", [0, 3, 100_000])
def test_threads_do_each_item_once(tasks, items):
    marks, workers = torch.zeros(4, items, dtype=torch.int32), torch.full((items,), -1)
    mark(marks, workers, tasks)
    assert (marks == 1).all()
    assert set(workers.tolist()) <= set(range(tasks))


@Kernel
def on_one_lane(values, keys):
    vector = k.load(values, 0, 1)
    k.store(values, 1, k.where(vector > 2, k.fma(vector, vector, k.full(values, 1, 1)), 0))
    keys[0] = k.min_lanes(k.leading_bits(vector) & -2 | k.lane_numbers(1))


def test_a_vector_may_have_one_lane():
    values, keys = torch.tensor([3.0, 0.0], dtype=torch.float64), torch.zeros(1, dtype=torch.int32)
    on_one_lane(values, keys)
    assert values.tolist() == [3, 10]
    assert keys.item() == values.view(torch.int64)[0].item() >> 32
