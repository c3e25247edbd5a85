"""The operator behind `pairwise_chamfer`: every cloud of one padded batch against every cloud of another.

Its results are two `(S, R)` matrices of mean distances: from `xs` to `ys`, and back. Neither batch may be empty.
The forward keeps no indices, which would take memory for every pair, so the backward searches again.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.core.arguments import spread
from fusewright.core.dtypes import arithmetic_dtype, shapes
from fusewright.core.gpu import serves
from fusewright.core.operators import Gradients, Operator, Results, Saved, Unplanned
from fusewright.core.placeholders import Placeholder
from fusewright.core.plans import Plan
from fusewright.points import cpu, op
from fusewright.points.checks import Pair, check_clouds, check_pair
from fusewright.points.reference import over_points, present, root


def _row(sets: Pair, row: int, columns: Tensor | slice = slice(None)) -> Pair:
    """Some clouds of `y`, each beside the same cloud of `x`."""
    xs, ys, x_lengths, y_lengths = sets
    y = ys[columns]
    return Pair(
        xs[row].expand(y.shape[0], -1, -1).contiguous(),
        y,
        None if x_lengths is None else x_lengths[row].expand(y.shape[0]),
        None if y_lengths is None else y_lengths[columns],
    )


def _by_rows(xs: Tensor, ys: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, squared: bool) -> Results:
    rows = []
    for row in range(xs.shape[0]):
        pair = _row(Pair(xs, ys, x_lengths, y_lengths), row)
        directions = [distances if squared else root(distances) for distances in op.chamfer(*pair, None, 2)[:2]]
        rows.append([over_points(directions[side], pair[2 + side], "mean") for side in (0, 1)])
    return torch.stack([there for there, _ in rows]), torch.stack([back for _, back in rows])


def _check(xs: Tensor, ys: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, squared: bool) -> None:
    check_pair(xs, xs, x_lengths, None, 2)
    check_pair(ys, ys, None, y_lengths, 2)
    check_clouds(xs[:0], ys[:0])
    if xs.ndim != 3 or xs.dtype != ys.dtype or xs.dtype != arithmetic_dtype(xs.dtype):
        raise ValueError(f"xs and ys must be batches, both float32 or both float64: got {shapes(xs, ys)}")


def _plan_forward(plan: Plan, xs: Placeholder, ys: Placeholder, *rest: Any) -> Results:
    if xs.shape[2] <= cpu.FEW_DIMS:
        return cpu.plan_pairwise(plan, xs, ys, *rest)
    means = tuple(plan.empty((xs.shape[0], ys.shape[0]), xs.dtype) for _ in range(2))
    plan.call(_fill_by_rows, means, xs, ys, *rest)
    return means


def _fill_by_rows(means: Results, *arguments: Any) -> None:
    for result, values in zip(means, _by_rows(*arguments), strict=True):
        result.copy_(values)


def _forward_on_gpu(
    xs: Tensor, ys: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, squared: bool
) -> Results:
    x, y = op.gpu_clouds(xs, ys, x_lengths, y_lengths)
    return op.gpu_kernels().pairwise_means(x, x if xs is ys and x_lengths is y_lengths else y, squared)


def _plan_backward(plan: Plan, saved: Saved) -> Gradients:
    totals = [
        plan.empty_like(own) if wanted else None for own, wanted in zip(saved.inputs[:2], saved.wanted, strict=False)
    ]
    plan.call(_fill_gradients, totals, saved)
    return dict(zip(("xs", "ys"), totals, strict=True))


def _backward_on_gpu(saved: Saved) -> Gradients:
    totals = [
        torch.empty_like(own) if wanted else None for own, wanted in zip(saved.inputs[:2], saved.wanted, strict=False)
    ]
    _fill_gradients(totals, saved)
    return dict(zip(("xs", "ys"), totals, strict=True))


def _fill_gradients(totals: list[Tensor | None], saved: Saved) -> None:
    sets, squared, wanted = Pair(*saved.inputs[:4]), saved.inputs.squared, saved.wanted[:2]
    for total, clouds, lengths in zip(totals, sets[:2], sets[2:], strict=True):
        if total is not None:
            flawed = present(clouds, lengths) & ~clouds.isfinite().all(-1)
            total.zero_().masked_fill_(flawed[..., None], torch.nan)
    for row, columns in _pairs_to_search(sets, saved.grads):
        pair = _row(sets, row, columns)
        results = op.chamfer.forward(*pair, None, 2)
        grads = [
            None if grad is None else _for_each_point(grad[row, columns], distances, lengths, squared)
            for grad, distances, lengths in zip(saved.grads, results[:2], pair[2:], strict=True)
        ]
        flags = [*wanted, *(False for lengths in pair[2:] if lengths is not None)]
        found = op.chamfer.gradients(op.chamfer.schema.saved((*pair, None, 2), results[2:], tuple(grads), flags))
        for side, (total, part) in enumerate(zip(totals, spread(found, wanted), strict=True)):
            if total is None:
                continue
            if isinstance(columns, Tensor):  # in order, unlike a sum, so threads don't change the bits
                total.index_add_(0, columns if side else torch.full_like(columns, row), part)
            elif side:  # on a GPU it is `index_add_` that has no fixed order
                total.add_(part)
            else:
                total[row].add_(part.sum(0))


def _pairs_to_search(sets: Pair, grads: Sequence[Tensor | None]) -> Iterable[tuple[int, Tensor | slice]]:
    """Rows, with their columns. The CPU skips pairs with no incoming gradient, so a loss on each row's minimum costs
    one search for each row. A GPU takes them all, since the host would have to wait to learn which they are."""
    if serves(sets.x):
        return ((row, slice(None)) for row in range(len(sets.x)))
    used = torch.stack([grad != 0 for grad in grads if grad is not None]).any(0)
    return ((row, used[row].nonzero()[:, 0]) for row in used.any(1).nonzero()[:, 0].tolist())


def _for_each_point(grad: Tensor, squares: Tensor, lengths: Tensor | None, squared: bool) -> Tensor:
    """From the gradients of the means to those of the squared distances."""
    share = (grad / (squares.shape[1] if lengths is None else lengths))[:, None]
    return share.expand_as(squares) if squared else torch.where(squares == 0, 0, share / (2 * squares.sqrt()))


pairwise = Operator(
    "pairwise_chamfer",
    "Tensor xs, Tensor ys, Tensor? x_lengths, Tensor? y_lengths, bool squared",
    outputs=2,
    check=_check,
    reference=_by_rows,
    allocate=lambda xs, ys, *_: tuple(xs.new_empty(xs.shape[0], ys.shape[0]) for _ in range(2)),
    forward=_plan_forward,
    backward=_plan_backward,
    gpu=Unplanned(_forward_on_gpu, _backward_on_gpu),
)
