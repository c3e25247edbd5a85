"""The binaries for an H100, run in the simulator by way of Triton's own launcher."""

import math
import mmap
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st

import fusewright as fw
from fusewright.core import gpu
from fusewright.points import gpu as points
from fusewright.reparam import gpu as reparam
from fusewright.reparam.op import weight_norms
from tests.gpu.sharing import shared, shared_property
from tests.points import test_ball as ball
from tests.points import test_losses as losses
from tests.points import test_neighbours as neighbours
from tests.points import test_sampling as sampling
from tests.points import test_search as search
from tests.points.oracle import assert_same, nearest
from tests.reparam import test_op as weights
from tests.reparam.operator_cases import FLOATS, formula, pair

MAP_NORESERVE = 0x4000
# Along a row; down the rows; a group of narrow slices; one slice in parts; a group in parts.
WAYS = [((3, 1101), 0), ((17, 2, 41), 1), ((9, 13, 3), 1), ((70_001,), None), ((2100, 3), 1)]


@pytest.fixture(autouse=True)
def _small(simulator, monkeypatch):
    monkeypatch.setattr(points, "_LARGEST_SCAN", 64)
    monkeypatch.setattr(search, "SIZES", st.sampled_from([65, 130, 0, 1, 32]))


test_chamfer = shared_property(search.test_chamfer_equals_a_full_sort, 15, search.batches())
test_index = shared_property(search.test_an_index_equals_a_full_sort, 5, search.batches(), st.sampled_from([2, 17]))
test_manhattan = shared_property(search.test_manhattan_in_a_float64_plane, 6, search.batches(2, torch.float64))
test_deep_tree = shared(search.test_few_queries_of_a_deep_tree, queries=[1])
test_knn_gradients = shared(neighbours.test_gradients_reach_both_clouds, size=[70])
test_non_finite = shared(
    losses.test_a_non_finite_point_stays_visible_and_alone, size=[70], flaw=[torch.nan], squared=[False]
)
BALLS = st.sampled_from(ball.ORDERS[::-1]), st.integers(0, 999), *map(st.just, (9, 70, 0.5, 7, 3))
test_balls = shared_property(ball.test_the_kernel_and_the_reference_find_what_a_full_sort_does, 3, *BALLS)
SAMPLES = st.integers(0, 999), st.sampled_from([2100, 9]), st.just(12), st.just(3)
test_sampling = shared_property(sampling.test_the_kernel_and_the_reference_choose_as_a_loop_does, 5, *SAMPLES)
test_weights = shared(weights.test_values, shape__dim=WAYS, dtype=FLOATS)
# The simulator can't round two halves at once, so their packs are left to the interpreter.
PACKED = [((17, 2, 164), 1), ((9, 13, 12), 1), ((70_000,), None)]
test_packs = shared(weights.test_values, shape__dim=PACKED, dtype=[torch.float32, torch.float64])
test_extreme_weights = shared(
    weights.test_extreme_sizes_give_the_float64_result, shape__dim=[WAYS[2]], function=[fw.weight_norm]
)


def test_a_table_of_weights():
    vs, gs = zip(*(pair(*way) for way in WAYS), strict=True)
    dims = [dim for _, dim in WAYS]
    torch.testing.assert_close(weight_norms(vs, gs, dims), list(map(formula, vs, gs, dims)))


def test_each_device_gets_its_own_binary_and_its_own_stream(simulator):
    v, g = pair((3, 5), 0)
    for index in (1, 0, 1, 0):
        with gpu.emulated(lambda kernel, _, *launch, index=index: kernel.launch(torch.device("cuda", index), *launch)):
            torch.testing.assert_close(fw.weight_norm(v, g), formula(v, g, 0))
        assert simulator.launches.pop() == ("normalise", f"stream of {index}")
        assert simulator.current == 0


def untouched(*shape, dtype):
    """Zeros, whose pages exist only once they are used."""
    memory = mmap.mmap(-1, max(1, math.prod(shape)) * dtype.itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype)[: math.prod(shape)].view(shape)


@pytest.fixture
def _only_the_end(monkeypatch):
    """Of each launch only the last few programs run, on tensors that take almost no memory."""

    def new_empty(like, *shape, dtype=None):
        return untouched(*shape[0] if isinstance(shape[0], tuple) else shape, dtype=dtype or like.dtype)

    def launch(kernel, device, programs, arguments):
        kernel.launch(device, 3, (programs - 3, *arguments[1:]))

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    monkeypatch.setattr(torch, "empty_like", lambda like: untouched(*like.shape, dtype=like.dtype))
    with gpu.emulated(launch), mock.patch.object(gpu, "_MOST_PROGRAMS", 2**62):
        yield


@pytest.mark.usefixtures("_only_the_end")
@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        ((2**22 + 3, 1025), 0, torch.float16),
        ((5, 2**20 + 1, 1025), 1, torch.float16),
        ((2**22 + 3, 1024), 0, torch.float32),
    ],
)
def test_weights_past_2_to_the_32_elements(shape, dim, dtype):
    v = untouched(*shape, dtype=dtype)
    g = torch.ones([size if axis == dim else 1 for axis, size in enumerate(shape)], dtype=v.dtype)
    last = v.select(dim, -1).normal_()
    (weight,) = reparam.forward([(v, g, dim)])
    ((_, grad_g),) = reparam.backward([(v, g, dim, v, True)])
    torch.testing.assert_close(weight.select(dim, -1), (last / last.float().norm()).to(dtype))
    torch.testing.assert_close(grad_g.flatten()[-1], last.float().norm().to(dtype))


@pytest.mark.usefixtures("_only_the_end")
def test_clouds_past_2_to_the_32_elements():
    x, y = (untouched(2**32 // 90 + 5, 30, 3, dtype=torch.float32) for _ in range(2))
    x[-1], y[-1] = torch.randn(2, 30, 3)
    both = [points.clouds(x, None), points.clouds(y, None)]
    distances, indices = points.one_way(*both, 3, 2, None)
    expected = nearest(x[-1:], y[-1:], 3)
    assert_same((distances[-1:].view(1, 30, 3), indices[-1:].view(1, 30, 3)), expected)
    gradient, _ = points.backward(both, [indices, None], [distances, None], [True, False], 3, 2)
    pulls = 2 * (x[-1, :, None] - y[-1, expected[1][0]]) * expected[0][0, ..., None]
    torch.testing.assert_close(gradient[-1], pulls.sum(1))
