"""A checksum survives casts, and no other change."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusewright.precision.checksums import Checksum


@given(st.lists(st.integers(1, 9), max_size=3), st.integers(0, 999), st.sampled_from([1e-6, 1, 1e5]))
def test_a_checksum_survives_casts_and_shows_any_entry(shape, seed, scale):
    torch.manual_seed(seed)
    weight = torch.randn(shape) * scale
    checksum = Checksum.of(weight)
    half, bfloat, axes = weight.half(), weight.bfloat16(), [*range(weight.ndim)][::-1]
    for cast in (weight.double(), bfloat.float(), half.bfloat16(), bfloat.half(), half):
        assert checksum.matches(cast)
        assert checksum.matches(cast.permute(axes).contiguous().permute(axes))
        cast.view(-1)[seed % cast.numel()] = 77
        assert not checksum.matches(cast)


@pytest.mark.parametrize("shape", [(1, 512), (300, 1024), (2, 1 << 18)])
def test_a_checksum_shows_a_row_at_another_scale(shape):
    weight = torch.randn(shape).bfloat16()
    checksum = Checksum.of(weight)
    for exponent in (-16, -8, -1, 1, 4):
        assert not checksum.matches(torch.cat([weight[:-1], weight[-1:] * 2.0**exponent]))


def test_a_checksum_shows_factors_that_cancel():
    weight = torch.randn(1, 1024)
    assert not Checksum.of(weight).matches(torch.cat([weight[:, :512] * 4, weight[:, 512:] / 4], 1))


def test_a_checksum_of_nothing():
    for weight in (torch.ones(0, 3), torch.ones(3, 0)):
        assert Checksum.of(weight).matches(weight.bfloat16())
    assert not Checksum.of(torch.ones(0, 3)).matches(torch.ones(1, 3))
