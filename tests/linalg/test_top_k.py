"""The kernel against torch's stable sort."""

import math

import pytest
import torch

from fusewright.linalg.top_k import WIDTH, Order, Room, float_key, integer_key, top_k

LENGTHS = (1, 7, 8, 33, 64, 65, 95, 96, 97, 160, 161, 700, 9_000)  # around each change of method


def rows_of(dtype, length):
    """Orders and ties that defeat a bound, and values whose keys are the extremes."""
    noise, limits = torch.randn(length, dtype=torch.float64), torch.finfo if dtype.is_floating_point else torch.iinfo
    special = [limits(dtype).min, limits(dtype).max, 0, 1, -1]
    if dtype.is_floating_point:
        special += -0.0, math.inf, -math.inf, math.nan, -math.nan, limits(dtype).tiny / 4
    special, wide = torch.tensor(special, dtype=dtype), noise * 1e8
    periodic = wide + 1e9 * (torch.arange(length) % WIDTH == 0) - 1e9 * (torch.arange(length) % WIDTH == 1)
    plain = torch.stack([wide, wide.sort()[0], -wide.sort()[0], noise.round(), periodic]).to(dtype)
    return torch.cat([plain, special[torch.randint(len(special), (2, length))], special[:, None].expand(-1, length)])


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.kernels), torch.float64, torch.int32, torch.int64]
)
def test_it_gives_the_start_of_a_stable_sort(dtype):
    key, key_of = getattr(torch, f"int{8 * dtype.itemsize}"), float_key if dtype.is_floating_point else integer_key
    for length in LENGTHS:
        rows, leftovers = rows_of(dtype, length), torch.randint(-9, 9, (2, 2, length + WIDTH), dtype=key)
        room = Room(leftovers, torch.full((2, 3, length), -1))
        for largest in (False, True):
            order = rows.sort(dim=1, descending=largest, stable=True).indices
            for k in {min(k, length) for k in (0, 1, 2, 5, 21, 22, 150, length // 5, length)}:
                values, places = torch.full((len(rows), k), 99, dtype=dtype), torch.full((len(rows), k), -1)
                top_k(values, places, rows, Order(key_of, -largest), room)
                assert torch.equal(places, order[:, :k]), (length, k, largest)
                assert torch.equal(values.view(key), rows.gather(1, places).view(key))
