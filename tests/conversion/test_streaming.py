"""A stand-in under a `Stream` acts as the converted tensor would."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fusewright.conversion import streaming
from fusewright.conversion.pages import Pages
from fusewright.precision.changes import Change, scale_tensor
from fusewright.precision.replicas import Stored

NO_FILES = Pages()
USES = {
    "linear": lambda w: functional.linear(torch.ones(3, w.shape[1], dtype=w.dtype), w, w[:, 0]),
    "product": lambda w: torch.ones(3, len(w), dtype=w.dtype) @ w,
    "embedding": lambda w: functional.embedding(torch.tensor([[len(w) - 1, 0]]), w),
    "rows": lambda w: w[1::2] + 0,
    "columns": lambda w: torch.cat([w.T[1:], w.T[:1]]),
    "flat": lambda w: w.flatten()[3:].sum(),
    "written": lambda w: w[1:].add_(1).sum() + w,
}


@pytest.mark.parametrize("use", USES)
@given(rows=st.integers(2, 9), columns=st.integers(2, 9), axis=st.sampled_from([None, 0, 1]), block=st.integers(1, 30))
def test_any_use_of_a_weight(use, rows, columns, axis, block):
    weight = nn.Parameter(torch.randint(-8, 8, (rows, columns)).bfloat16(), requires_grad=False)
    before, changes = weight.clone(), [Change("tensor", "w", -2, axis, () if axis is None else ((1, 2),))]
    with pytest.MonkeyPatch.context() as patch, (stream := streaming.Stream(NO_FILES)):
        patch.setattr(streaming, "_SMALL", 0), patch.setattr(streaming, "_BLOCK", block)
        found = USES[use](stream.stand_in(Stored(["w"], [weight]), changes, torch.float32))
    assert torch.equal(found, USES[use](scale_tensor(weight.float(), changes)))
    assert torch.equal(weight, before)
