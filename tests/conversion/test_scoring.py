"""Which errors a written model may have."""

import math

import pytest
import torch

from fusewright.conversion.scoring import Reference
from fusewright.precision.search import TOLERATED_EXCESS


@pytest.mark.parametrize(
    ("error", "in_bfloat16", "is_accepted"),
    [
        (0.009, 0, True),
        (0.011, 0, False),
        (0.03, 0.031, True),
        (0.03, 0.029, False),
        (0.049, 1, True),
        (0.051, 1, False),
        (math.nan, math.nan, False),
    ],
)
@pytest.mark.parametrize("wrong_rows", [1, 100])
def test_one_percent_or_bfloat16s_error_up_to_five(error, in_bfloat16, is_accepted, wrong_rows):
    def outputs(error):
        return [[torch.ones(100, 8).index_fill(0, torch.arange(wrong_rows), 1 + error * math.sqrt(100 / wrong_rows))]]

    reference = Reference(lambda dtype: outputs(in_bfloat16 if dtype == torch.bfloat16 else 0))
    assert (reference.closeness(outputs(error)).excess <= TOLERATED_EXCESS) == is_accepted
