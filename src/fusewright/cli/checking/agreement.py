"""When two results, and their gradients, count as the same."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Check = Callable[[], None]  # it raises on a mismatch

_ROUNDINGS = 16  # of the arithmetic, relative to a result's largest value, besides one of the result's own dtype


def compare(
    ours: Callable[..., Sequence[Tensor]],
    theirs: Callable[..., Sequence[Tensor]],
    device: torch.device,
    *inputs: Tensor,
) -> None:
    there, here = ([tensor.detach().to(place).requires_grad_() for tensor in inputs] for place in (device, "cpu"))
    assert_same_with_gradients(ours(*there), theirs(*here), there, here)


def assert_same_with_gradients(
    found: Sequence[Tensor],
    expected: Sequence[Tensor],
    found_from: Sequence[Tensor],
    expected_from: Sequence[Tensor],
    unit: float = 0,
) -> None:
    """The results, and the gradients of a random mix of them. Those that have gradients come first."""
    grads = [torch.randn_like(result) for result in expected if result.requires_grad]
    count, device = len(grads), found[0].device
    expected = [*expected, *torch.autograd.grad(expected[:count], expected_from, grads)]
    found = [*found, *torch.autograd.grad(found[:count], found_from, [grad.to(device) for grad in grads])]
    for result, truth in zip(found, expected, strict=True):
        assert_close(result, truth, unit)


def assert_close(found: Tensor, expected: Tensor, unit: float = 0) -> None:
    """`unit` is the arithmetic's rounding, where that is coarser than float32's. Indices must be equal."""
    rtol = atol = 0.0
    if expected.is_floating_point():
        unit = max(unit, torch.finfo(torch.promote_types(expected.dtype, torch.float32)).eps)
        largest = float(expected.detach().nan_to_num(0, 0, 0).abs().max())
        rtol, atol = torch.finfo(expected.dtype).eps, _ROUNDINGS * unit * max(largest, 1)
    torch.testing.assert_close(found.detach().cpu(), expected.detach(), rtol=rtol, atol=atol, equal_nan=True)
