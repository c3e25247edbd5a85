"""Ball query: the neighbours within a radius."""

import numbers
from typing import Any, Literal

from torch import Tensor

from fusewright.core.operators import Operator, Results, Unplanned
from fusewright.points import cpu, op, reference
from fusewright.points.checks import Lengths, as_count, as_pair
from fusewright.points.neighbours import Neighbours, Target, search_arguments
from fusewright.points.selection import selection


def ball_query(
    x: Tensor,
    y: Target,
    radius: float | Tensor,
    k: int,
    *,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
    order: Literal["nearest", "index"] = "nearest",
) -> Neighbours:
    """For each point of `x`, up to `k` points of `y` that are closer than `radius`.

    The clouds and the results are `knn`'s: squared distances and indices, with infinity and -1 where a ball holds too
    few. `order="nearest"` takes the nearest points, nearest first. `"index"` takes the lowest indices, as PointNet++
    does.
    """
    if order not in ("nearest", "index"):
        raise ValueError(f'order must be "nearest" or "index": got {order!r}')
    if isinstance(radius, Tensor) and radius.numel() == 1:
        radius = radius.item()
    if isinstance(radius, bool) or not isinstance(radius, (float, int, numbers.Real)):
        raise TypeError(f"radius must be a number: got {radius!r}")
    if not radius >= 0:
        raise ValueError(f"radius must be a distance of 0 or more: got {radius}")
    arguments, limit = search_arguments(x, y, x_lengths, y_lengths, 2), float(radius) * float(radius)
    return Neighbours(*_within(x, *arguments, limit, as_count("k", k), order == "index"))


def _check(*arguments: Any) -> None:
    x, y, x_lengths, y_lengths, index, _, k, _ = arguments
    op.check_search(x, y, x_lengths, y_lengths, index, 2)
    as_count("k", k)


def _reference(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    index: Tensor | None,
    limit: float,
    k: int,
    by_index: bool,
) -> Results:
    pair, shape = as_pair(x, y, x_lengths, y_lengths), (*x.shape[:-1], k)
    indices = _select(*pair, None, limit, k, by_index)
    return reference.distances(*pair, indices, 2).reshape(shape), indices.reshape(shape)


def _on_gpu(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    index: Tensor | None,
    limit: float,
    k: int,
    by_index: bool,
) -> Results:
    pair = op.gpu_clouds(x, y, x_lengths, y_lengths)
    return op.own_tensors(op.gpu_kernels().within(*pair, index, limit, k, by_index), x, k)


_within = Operator(
    "ball_query",
    f"{op.SEARCH}, float limit, int k, bool by_index",
    outputs=2,
    differentiable=1,
    check=_check,
    reference=_reference,
    allocate=lambda x, y, x_lengths, y_lengths, index, limit, k, by_index: op.allocate_matches(x, y, k),
    forward=cpu.plan_ball_query,
    backward=lambda plan, saved: cpu.plan_backward(plan, saved, saved.inputs.k, 2),
    gpu=Unplanned(_on_gpu, lambda saved: op.backward_on_gpu(saved, saved.inputs.k, 2)),
)
_select = selection(_within.registered, lambda *arguments: reference.within(*arguments[:4], *arguments[5:]), gpu=True)
