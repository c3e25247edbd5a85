"""The CPU's weight-norm tests on the GPU's kernel, and the ways of sharing out work that only that kernel has."""

import pytest
import torch
from hypothesis import strategies as st

import fusewright as fw
from fusewright.core import gpu
from fusewright.reparam import gpu as reparam
from fusewright.reparam.gpu import shares
from tests.gpu.sharing import shared, shared_property
from tests.reparam import test_op as cpu
from tests.reparam.operator_cases import FLOATS, assert_right, formula, magnitudes, pair, results

ROWS, GROUPS, IN_PARTS = ((2, 70), 0), ((9, 13, 3), 1), ((2101,), None)
# Along a row; down the rows at each width; a group of narrow slices; one slice in parts; a group in parts.
WAYS = [ROWS, ((2, 2, 1101), 1), ((9, 2, 130), 1), ((17, 2, 41), 1), ((3, 2, 21), 1), GROUPS, IN_PARTS, ((70, 3), 1)]
# The same, in packs of 16 bytes.
PACKED_GROUPS = ((9, 13, 24), 1)
PACKED = [((2, 2, 1100), 1), ((3, 2, 520), 1), ((5, 2, 164), 1), PACKED_GROUPS, ((2100,), None), ((20, 3, 4), 1)]
KERNEL = [fw.weight_norm]


@pytest.fixture(autouse=True)
def _small_parts(gpu_kernels, monkeypatch):
    monkeypatch.setattr(shares, "_MOST_STEPS", 2)
    monkeypatch.setattr(shares, "_LEAST_STEPS", 1)
    shares.plan.cache_clear()
    yield
    shares.plan.cache_clear()


test_every_way = shared(cpu.test_values, shape__dim=WAYS + PACKED, dtype=[torch.float32])
test_every_dtype = shared(cpu.test_values, shape__dim=[GROUPS, PACKED_GROUPS], dtype=FLOATS)
test_any_memory_order = shared_property(
    cpu.test_any_shape_in_any_memory_order, 8, st.data(), st.lists(st.sampled_from([3, 1, 2, 5]), max_size=3)
)
test_extreme_sizes = shared(cpu.test_extreme_sizes_give_the_float64_result, shape__dim=[((9, 5), 1)], function=KERNEL)
test_extreme_gradients = shared(cpu.test_extreme_gradients_of_a_weight_as_large_as_v, shape__dim=[((9, 5), 1)])
test_float64_range = shared(cpu.test_float64_has_its_whole_range, shape__dim=[((9, 5), 1)], function=KERNEL)
test_own_range = shared(cpu.test_each_slice_has_its_own_range, shape__dim=[((9, 7, 3), 1), ((70, 7), 1)])
test_zero_slice = shared(cpu.test_a_zero_slice_has_weight_and_gradients_zero, shape__dim=[GROUPS], function=KERNEL)
test_zero_weight = shared(cpu.test_a_zero_weight, shape__dim=[IN_PARTS], function=KERNEL)
test_bad_numbers = shared(
    cpu.test_bad_numbers_show_where_the_formula_puts_them, shape__dim=[((4, 3, 2), 1)], function=KERNEL
)
test_wider_g = shared(cpu.test_g_may_be_wider)
test_channels_last = shared(cpu.test_channels_last_keeps_its_layout, dim=[1, 3])
test_views = shared(cpu.test_views_with_gaps_and_repeats, dim=[1])
test_empty = shared(cpu.test_empty_weights, function=KERNEL)
test_frozen = shared(cpu.test_one_of_the_two_is_frozen, shape__dim=[ROWS])
test_negative_dims = shared(cpu.test_negative_dims_count_from_the_end_and_none_takes_a_scalar)
test_swapped_data = shared(cpu.test_data_of_another_shape_before_the_backward_is_an_error, rows=[2])


@pytest.mark.parametrize("sizes", [(1e30, 1, 1e-30), (0, 1e-25, 1e-30), (1e17, 3e18, 0)])
def test_each_part_has_its_own_range(sizes):
    v = (torch.randn(3, 1024) * torch.tensor(sizes)[:, None]).flatten()
    g, grad = torch.tensor(float(max(sizes))), torch.randn(3072)
    assert_right(results(fw.weight_norm, v, g, None, grad), v, g, None, grad)


def test_more_parts_than_a_slice_has_lanes():
    v, g = pair((170, 2), 1)
    assert shares.plan(170, 2, 1, 4)[1].parts > 4
    torch.testing.assert_close(fw.weight_norm(v, g, 1), formula(v, g, 1))


def test_a_misaligned_view_is_copied_and_keeps_its_bits(interpreter):
    v, g = pair((2, 40), 0)
    shifted = torch.cat([torch.zeros(1), v.detach().flatten()])[1:].view_as(v)

    def launch(kernel, device, programs, arguments):
        named = dict(zip(kernel.function.arg_names, arguments, strict=True))
        assert (named["pack"], named["v"] % 16, named["grad"] % 16, named["result"] % 16) == (4, 0, 0, 0)
        interpreter(kernel, device, programs, arguments)

    with gpu.emulated(launch):
        found = reparam.forward([(shifted, g, 0)]), reparam.backward([(shifted, g, 0, shifted, True)])
    expected = reparam.forward([(v, g, 0)]), reparam.backward([(v, g, 0, v, True)])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_nan_in_one_part_reaches_the_others():
    v = torch.randn(70, 2)
    v[-1, 1] = torch.nan
    assert torch.equal(fw.weight_norm(v, magnitudes(v, 1), 1).isnan(), torch.tensor([False, True]).expand(70, 2))
