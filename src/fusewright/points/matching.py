"""The earth mover's distance: the cheapest way to move one cloud onto another, point for point."""

import numbers

import torch
from torch import Tensor

from fusewright.core.dtypes import shapes
from fusewright.core.operators import Operator, Results
from fusewright.core.placeholders import Placeholder
from fusewright.core.plans import Plan
from fusewright.points import cpu, op, reference
from fusewright.points.checks import as_pair, check_clouds
from fusewright.points.cpu.auction import plan_auctions
from fusewright.points.cpu.clouds import Matches, Search, plan_pair
from fusewright.points.neighbours import Neighbours
from fusewright.points.selection import selection

_LEAST_TOLERANCE = 1e-7  # a float32 distance is rounded by about this


def emd(x: Tensor, y: Tensor, *, squared: bool = False, tolerance: float = 1e-3) -> Neighbours:
    """Match the points of two equally large clouds one to one, so that the distances add up to nearly the least.

    Args:
        x, y: clouds of shape `(B, N, D)`, or `(N, D)`.
        squared: minimise and return squared distances, rather than Euclidean ones.
        tolerance: each pair's total is proved to be at most `1 + tolerance` times the least. From 1e-7 up.

    Returns:
        For each point of `x`, the differentiable distance to its partner in `y`, and that partner's index. Their mean
        is the earth mover's distance. A non-finite point makes all of its pair's distances NaN, and the indices -1.
    """
    if isinstance(tolerance, bool) or not isinstance(tolerance, (float, int, numbers.Real)):
        raise TypeError(f"tolerance must be a number: got {tolerance!r}")
    squares, indices = _match(x, y, bool(squared), float(tolerance))
    return Neighbours(squares if squared else reference.root(squares), indices)


def _check(x: Tensor, y: Tensor, squared: bool, tolerance: float) -> None:
    check_clouds(x, y)
    if x.shape[-2] != y.shape[-2]:
        raise ValueError(
            f"a one-to-one matching needs clouds of one size: got {shapes(x, y)}. "
            "farthest_points can thin the larger one."
        )
    if not _LEAST_TOLERANCE <= tolerance < torch.inf:
        raise ValueError(f"tolerance must be finite, and at least {_LEAST_TOLERANCE}: got {tolerance}")


def _reference(x: Tensor, y: Tensor, squared: bool, tolerance: float) -> Results:
    pair = as_pair(x, y, None, None)
    indices = _select(pair.x, pair.y, squared, tolerance)
    squares = reference.distances(*pair, indices[..., None], 2)[..., 0]
    return torch.where(indices < 0, torch.nan, squares).reshape(x.shape[:-1]), indices.reshape(x.shape[:-1])


def _plan(plan: Plan, x: Placeholder, y: Placeholder, squared: bool, tolerance: float) -> Results:
    bidders, targets = plan_pair(plan, x, y, None, None)
    results = tuple(plan.empty(x.shape[:-1], dtype) for dtype in (bidders.points.dtype, torch.int64))
    matches = Matches(*(result.view(*bidders.points.shape[:2]) for result in results))
    plan_auctions(plan, Search(bidders, targets, matches), squared, tolerance)
    return results


_match = Operator(
    "emd",
    "Tensor x, Tensor y, bool squared, float tolerance",
    outputs=2,
    differentiable=1,
    check=_check,
    reference=_reference,
    allocate=lambda x, y, squared, tolerance: op.allocate_matches(x, y),
    forward=_plan,
    backward=lambda plan, saved: cpu.plan_backward(plan, saved, 1, 2),
)
_select = selection(_match.registered, lambda x, y, squared, tolerance: reference.assignment(x, y, squared), gpu=False)
