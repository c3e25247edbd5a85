"""The closed set of operators, each defined by its meaning in plain torch. `ops` builds their nodes, with their types.

A meaning takes the node's inputs, and its attributes by keyword with every size evaluated. Three more operators steer
the run, so `interpreter` defines them: `size`, `branch` and `scan`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusewright.compiler.errors import InputError
from fusewright.compiler.graph.elementwise import FUNCTIONS
from fusewright.compiler.graph.opaque import call_opaque
from fusewright.compiler.graph.recurrence import recur
from fusewright.core.dtypes import as_float64
from fusewright.linalg.quantising import dequantise

VIEWS = frozenset({"reshape", "permute", "slice", "expand"})
INDEX_OUT_OF_RANGE = "an index is out of range for an axis of size {}"


def identity_of(function: str, dtype: torch.dtype) -> float:
    """What reducing nothing gives."""
    if function in ("sum", "prod"):
        return int(function == "prod")
    if dtype == torch.bool:
        return function == "min"
    least, most = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return least if function == "max" else most


def _check(*truths: Tensor, at_least_zero: int, message: str, sizes: Sequence[int]) -> tuple[()]:
    if at_least_zero < 0 or not all(truth.all() for truth in truths):
        raise InputError(message.format(*sizes))
    return ()


def _reduce(x: Tensor, *, function: str, axes: Sequence[int]) -> Tensor:
    if not x.numel():
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x.new_full(shape, identity_of(function, x.dtype))
    if function == "prod":
        for axis in axes:
            x = x.prod(axis, keepdim=True)
        return x
    return getattr(x, {"sum": "sum", "max": "amax", "min": "amin"}[function])(axes, keepdim=True)


def _top_k(rows: Tensor, *, k: int, largest: bool) -> tuple[Tensor, ...]:
    return tuple(part[:, :k] for part in rows.sort(dim=1, descending=largest, stable=True))


def _slice(x: Tensor, *, axis: int, start: int, size: int, step: int) -> Tensor:
    if not size:
        return x.narrow(axis, 0, 0)
    first, last = sorted((start, start + (size - 1) * step))
    part = x[(slice(None),) * axis + (slice(first, last + 1, abs(step)),)]
    return part if step > 0 else part.flip(axis)


def _update(x: Tensor, new: Tensor, *, starts: Sequence[int], steps: Sequence[int]) -> Tensor:
    x, box = x.clone(), zip(starts, new.shape, steps, strict=True)
    x[tuple(slice(start, start + size * step, step) for start, size, step in box)] = new
    return x


def _in_range(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Torch's own check would end a GPU's process."""
    for index, size in zip(indices, x.shape, strict=False):
        if ((index < -size) | (index >= size)).any():
            raise InputError(INDEX_OUT_OF_RANGE.format(size))
    wrapped = (index.long() % max(size, 1) for index, size in zip(indices, x.shape, strict=False))
    return torch.broadcast_tensors(*wrapped)


def _scatter(x: Tensor, new: Tensor, *indices: Tensor, function: str | None) -> Tensor:
    rows, flat = x.flatten(0, len(indices) - 1).clone(), torch.zeros((), dtype=torch.int64, device=x.device)
    for index, size in zip(_in_range(x, indices), x.shape, strict=False):
        flat = flat * size + index
    flat, new = flat.flatten(), new.reshape(flat.numel(), *rows.shape[1:])
    if function:
        reduction = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[function]
        rows.scatter_reduce_(0, flat.view(-1, *[1] * (new.ndim - 1)).expand_as(new), new, reduction)
    else:  # the last write to a place wins
        turns = torch.arange(len(flat), device=x.device)
        rows[flat] = new[flat.new_zeros(len(rows)).scatter_reduce_(0, flat, turns, "amax")[flat]]
    return rows.view(x.shape)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return (as_float64(a) @ as_float64(b)).long() if a.dtype == torch.int8 else a @ b.to(a.dtype)


def _conv(x: Tensor, weight: Tensor, *, strides: Sequence[int], dilations: Sequence[int], groups: int) -> Tensor:
    if not x.is_floating_point() and not x.is_complex():  # which few of torch's kernels take
        x, weight = as_float64(x), as_float64(weight)
        return _conv(x, weight, strides=strides, dilations=dilations, groups=groups).round().long()
    return getattr(functional, f"conv{x.ndim - 2}d")(x, weight.to(x.dtype), None, strides, 0, dilations, groups)


def _pool(x: Tensor, *, function: str, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Any:
    rank = x.ndim
    for axis, (size, stride, dilation) in enumerate(zip(window, strides, dilations, strict=True), rank - len(window)):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return _reduce(x, function=function, axes=list(range(rank, x.ndim))).view(x.shape[:rank])


MEANINGS: dict[str, Callable[..., Any]] = {
    # Sizes
    "sizes": lambda *, values, shape, dtype: (
        torch.tensor(values, dtype=torch.int64, device="cpu").view(shape).to(dtype)
    ),
    "iota": lambda *, size: torch.arange(size, device="cpu"),
    "check": _check,
    # Arithmetic. Operands broadcast, as in torch.
    "map": lambda *operands, function: FUNCTIONS[function](*operands),
    "cast": lambda x, *, dtype: x.to(dtype),
    "reduce": _reduce,
    "cumsum": lambda x, *, axis: x.cumsum(axis),
    "top_k": _top_k,
    # Views
    "reshape": lambda x, *, shape: x.reshape(shape),
    "permute": lambda x, *, axes: x.permute(axes),
    "slice": _slice,
    "expand": lambda x, *, shape: x.expand(shape),
    # Copies. Indices are for the leading axes, and negative ones count from the end.
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "update": _update,
    "gather": lambda x, *indices: x[_in_range(x, indices)],
    "scatter": _scatter,
    # Layers. Weights may be stored in a narrower dtype, and padding is a `concat` beforehand.
    "dequantise": dequantise,  # native code rounds what it multiplies such a weight by to 8 bits too
    "matmul": _matmul,
    "conv": _conv,
    "pool": _pool,
    "recurrent": recur,
    # All else
    "opaque": call_opaque,
}
