"""The two nearest-neighbour operators: `chamfer` looks both ways, and `knn` one way for any `k`.

Both take clouds as the user gave them, with or without a batch, lengths from `as_lengths`, and
an `index` that is None or `build_index` of `y`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.core import internals
from fusewright.core.dispatch import is_watched
from fusewright.core.dtypes import arithmetic_dtype
from fusewright.core.gpu import serves
from fusewright.core.operators import Gradients, Operator, Results, Saved, Unplanned
from fusewright.core.registration import register
from fusewright.points import cpu, reference
from fusewright.points.checks import Pair, as_count, as_pair, check_length_values, check_pair
from fusewright.points.selection import selection

PAIR = "Tensor x, Tensor y, Tensor? x_lengths, Tensor? y_lengths"
SEARCH = f"{PAIR}, Tensor? index"


def gpu_kernels() -> Any:
    """Triton is imported by the first call that needs it."""
    from fusewright.points import gpu

    return gpu


def gpu_clouds(x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None) -> tuple[Any, Any]:
    # `as_lengths` has checked the lengths before they left the host, and the kernels clamp them.
    pair = as_pair(x, y, x_lengths, y_lengths)
    return gpu_kernels().clouds(pair.x, x_lengths), gpu_kernels().clouds(pair.y, y_lengths)


def build_index(y: Tensor, lengths: Tensor | None) -> Tensor | None:
    """Trees that a search can use again, where trees help. `y` is a contiguous batch in the dtype of the arithmetic."""
    return gpu_kernels().build_index(gpu_kernels().clouds(y, lengths)) if serves(y) else cpu.build_index(y, lengths)


def check_search(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, index: Tensor | None, norm: int
) -> None:
    check_pair(x, y, x_lengths, y_lengths, norm)
    if index is None or is_watched():  # the registered operator looks again, at real sizes
        return
    shape = (gpu_kernels() if serves(y) else cpu).index_shape(y if y.ndim == 3 else y[None], index.dtype)
    expected = arithmetic_dtype(x.dtype, y.dtype), y.device, shape
    if (index.dtype, index.device, index.shape) != expected or not index[:1].is_contiguous():
        raise ValueError(f"an index of {index.dtype} {tuple(index.shape)} is not one of {y.dtype} {tuple(y.shape)}")


def allocate_matches(queries: Tensor, targets: Tensor, *k: int) -> Results:
    shape, dtype = (*queries.shape[:-1], *k), arithmetic_dtype(queries.dtype, targets.dtype)
    return queries.new_empty(shape, dtype=dtype), queries.new_empty(shape, dtype=torch.int64)


def _shaped(results: Results, queries: Tensor, *k: int) -> Results:
    return tuple(result.reshape(*queries.shape[:-1], *k) for result in results)


def _differentiable_search(pair: Pair, k: int, norm: int) -> Results:
    """Torch gathers and measures, but a kernel still searches, so nothing turns quadratic."""
    indices = _select(*pair, None, k, norm).unflatten(1, (pair.x.shape[1], k))
    return reference.distances(*pair, indices, norm), indices


def backward_on_gpu(saved: Saved, k: int, norm: int) -> Gradients:
    """Of `chamfer`, or of a search one way, whose `y` has no matches."""
    inputs, pair = saved.inputs, gpu_clouds(*saved.inputs[:4])

    def by_cloud(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        sides = itertools.zip_longest(tensors, pair)
        return [t if t is None else t.reshape(len(own.points), own.points.shape[1] * k) for t, own in sides]

    x, y = gpu_kernels().backward(pair, by_cloud(saved.outputs), by_cloud(saved.grads), saved.wanted[:2], k, norm)
    return {"x": x if x is None else x.view_as(inputs.x), "y": y if y is None else y.view_as(inputs.y)}


# chamfer(x, y, x_lengths, y_lengths, index, norm) -> dist1, dist2, idx1, idx2


def _interleave(there: Results, back: Results) -> Results:
    return there[0], back[0], there[1], back[1]


def _chamfer_reference(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, index: Tensor | None, norm: int
) -> Results:
    pair = as_pair(x, y, x_lengths, y_lengths)
    there = _differentiable_search(pair, 1, norm)
    back = _differentiable_search(Pair(pair.y, pair.x, y_lengths, x_lengths), 1, norm)
    return _interleave(_shaped(there, x), _shaped(back, y))


def _chamfer_on_gpu(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, index: Tensor | None, norm: int
) -> Results:
    there, back = gpu_kernels().both_ways(*gpu_clouds(x, y, x_lengths, y_lengths), norm, index)
    return _interleave(own_tensors(there, x), own_tensors(back, y))


def own_tensors(results: Results, queries: Tensor, *k: int) -> Results:
    """In their final shape, and no views: autograd forbids writing to a view that an operator returns."""
    return tuple(result.resize_(*queries.shape[:-1], *k) for result in results)


chamfer = Operator(
    "chamfer",
    f"{SEARCH}, int norm",
    outputs=4,
    differentiable=2,
    check=check_search,
    reference=_chamfer_reference,
    allocate=lambda x, y, *_: _interleave(allocate_matches(x, y), allocate_matches(y, x)),
    forward=cpu.plan_chamfer,
    backward=lambda plan, saved: cpu.plan_backward(plan, saved, 1, saved.inputs.norm),
    gpu=Unplanned(_chamfer_on_gpu, lambda saved: backward_on_gpu(saved, 1, saved.inputs.norm)),
)


# knn(x, y, x_lengths, y_lengths, index, k, norm) -> dist, idx


def _check_knn(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, index: Tensor | None, k: int, norm: int
) -> None:
    check_search(x, y, x_lengths, y_lengths, index, norm)
    as_count("k", k)


def _knn_reference(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, index: Tensor | None, k: int, norm: int
) -> Results:
    return _shaped(_differentiable_search(as_pair(x, y, x_lengths, y_lengths), k, norm), x, k)


def _knn_on_gpu(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, index: Tensor | None, k: int, norm: int
) -> Results:
    return own_tensors(gpu_kernels().one_way(*gpu_clouds(x, y, x_lengths, y_lengths), k, norm, index), x, k)


_KNN = f"{SEARCH}, int k, int norm"

knn = Operator(
    "nearest_neighbours",
    _KNN,
    outputs=2,
    differentiable=1,
    check=_check_knn,
    reference=_knn_reference,
    allocate=lambda x, y, x_lengths, y_lengths, index, k, norm: allocate_matches(x, y, k),
    forward=cpu.plan_knn,
    backward=lambda plan, saved: cpu.plan_backward(plan, saved, saved.inputs.k, saved.inputs.norm),
    gpu=Unplanned(_knn_on_gpu, lambda saved: backward_on_gpu(saved, saved.inputs.k, saved.inputs.norm)),
)


# The search alone, with no gradient, for the references. Traced and exported programs hold it by this name.
# It takes batches, and its results are (batch, points * k).
_search = register(
    "knn",
    f"({_KNN}) -> (Tensor, Tensor)",
    lambda *arguments: tuple(result.flatten(1) for result in knn.forward(*arguments)),
    lambda x, y, x_lengths, y_lengths, index, k, norm: tuple(result.flatten(1) for result in allocate_matches(x, y, k)),
    gpu=True,
)


def _plain_search(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, index: Tensor | None, k: int, norm: int
) -> Tensor:
    if not (x.is_meta or is_watched() or internals.functorch_is_active()):
        check_length_values("x_lengths", x_lengths, x)
        check_length_values("y_lengths", y_lengths, y)
    return reference.neighbours(x, y, x_lengths, y_lengths, k, norm).flatten(1)


_select = selection(_search, _plain_search, gpu=True)
