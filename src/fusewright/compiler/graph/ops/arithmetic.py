"""Elementwise functions, reductions and matrix products."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from fusewright.compiler.errors import ShapeError
from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.elementwise import COMPARISONS, FUNCTIONS, OF_FLOATS
from fusewright.compiler.graph.nodes import Type, Value
from fusewright.compiler.graph.ops import views
from fusewright.compiler.graph.sizes import Expression, Size

Term: TypeAlias = "Value | float | Expression"

HALVES = (torch.float16, torch.bfloat16)
_MIRRORED = {"gt": "lt", "ge": "le"}


def apply(g: Builder, function: str, *operands: Term) -> Value:
    """One of `elementwise.FUNCTIONS`, `gt` or `ge`. Tensors have one dtype, and numbers and sizes take it too."""
    if function in _MIRRORED:
        function, operands = _MIRRORED[function], operands[::-1]
    truths = int(function == "where")
    dtypes = {operand.dtype for operand in operands[truths:] if isinstance(operand, Value)}
    if len(dtypes) != 1 or function not in FUNCTIONS:
        raise ShapeError(f"{function} needs tensors of one dtype: got {', '.join(map(str, operands))}")
    (dtype,) = dtypes
    values = [as_value(g, operand, torch.bool if at < truths else dtype) for at, operand in enumerate(operands)]
    if (function in OF_FLOATS and not (dtype.is_floating_point or dtype.is_complex)) or (
        truths and values[0].dtype != torch.bool
    ):
        raise ShapeError(f"{function} can't take {', '.join(map(str, values))}")
    if function == "pow" and (cheaper := _simple_power(g, *values)):
        return cheaper
    if function in ("div", "fmod", "remainder") and not (dtype.is_floating_point or dtype.is_complex):
        g.check(0, "an integer is divided by zero", truth=apply(g, "ne", values[1], 0))
    shape = views.broadcast_shapes(g, *(value.shape for value in values))
    return g.add("map", values, Type(torch.bool if function in COMPARISONS else dtype, shape), function=function)


def as_value(g: Builder, operand: Term, dtype: torch.dtype) -> Value:
    if isinstance(operand, Value):
        return operand
    dtype = torch.float32 if dtype in HALVES else dtype  # half precision is storage, and a number is not stored
    return cast(g, g.sizes([operand], ()), dtype) if isinstance(operand, Expression) else g.scalar(operand, dtype)


def _simple_power(g: Builder, base: Value, exponent: Value) -> Value | None:
    if (
        exponent.data is None
        or exponent.data.numel() != 1
        or exponent.rank > base.rank
        or (base.dtype != exponent.dtype and base.dtype not in HALVES)
    ):
        return None
    power = exponent.data.item()
    if power in (1, 2, 3, 4):
        result = base
        for _ in range(int(power) - 1):
            result = apply(g, "mul", result, base)
        return result
    if base.dtype.is_floating_point and power in (0.5, -0.5, -1, -2):  # as torch computes them
        result = apply(g, "sqrt", base) if abs(power) < 1 else apply(g, "pow", base, -power)
        return result if power > 0 else apply(g, "div", 1, result)
    return None


def cast(g: Builder, x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else g.add("cast", [x], Type(dtype, x.shape), dtype=dtype)


def widened(g: Builder, x: Value) -> Value:
    """In float32 if it is stored in half precision, for sums and squares that could leave that range."""
    return cast(g, x, torch.float32) if x.dtype in HALVES else x


def reduce(g: Builder, function: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """`sum`, `prod`, `min` or `max`, in the same dtype. With `keep`, the axes stay with the size 1."""
    axes = views.axes_of(axes, x.rank)
    if work := tuple(sorted(axis for axis in axes if x.shape[axis] != 1)):
        shape = tuple(1 if axis in work else size for axis, size in enumerate(x.shape))
        x = g.add("reduce", [x], Type(x.dtype, shape), function=function, axes=work)
    return x if keep else views.squeeze(g, x, axes)


def mean(g: Builder, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    count = sizes.product(x.shape[axis] for axis in views.axes_of(axes, x.rank))
    return (
        x
        if count == 1 and keep
        else cast(g, apply(g, "div", reduce(g, "sum", widened(g, x), axes, keep), count), x.dtype)
    )


def arg_reduce(g: Builder, function: str, x: Value, axis: int, keep: bool = True, last: bool = False) -> Value:
    """The index of the first, or `last`, `min` or `max`. NaN counts as both."""
    axis = views.axis_of(axis, x.rank)
    g.check(x.shape[axis] - 1, f"an empty axis has no arg{function}")
    is_best = apply(g, "or", apply(g, "eq", x, reduce(g, function, x, [axis])), apply(g, "ne", x, x))
    places = apply(g, "where", is_best, views.iota(g, x.shape[axis], axis, x.rank), -1 if last else sizes.LARGEST)
    return reduce(g, "max" if last else "min", places, [axis], keep)


def cumsum(g: Builder, x: Value, axis: int) -> Value:
    return g.add("cumsum", [x], x.type, axis=views.axis_of(axis, x.rank))


def top_k(g: Builder, x: Value, k: Size, axis: int, largest: bool) -> tuple[Value, Value]:
    """The first `k` values of a stable sort, in which NaN is the largest, and their indices."""
    axis = views.axis_of(axis, x.rank)
    for bound in (k, x.shape[axis] - k):
        g.check(bound, "TopK's k is not from 0 to {}", x.shape[axis])
    if k == 1:
        return _best(g, x, axis, largest)
    others = [*x.shape[:axis], *x.shape[axis + 1 :]]
    rows = views.permute(g, x, [*range(axis), *range(axis + 1, x.rank), axis])
    rows = views.reshape(g, rows, (sizes.product(others), x.shape[axis]))
    if x.dtype.itemsize < 4:
        rows = cast(g, rows, torch.float32 if x.dtype.is_floating_point else torch.int32)
    types = [Type(dtype, (rows.shape[0], k)) for dtype in (rows.dtype, torch.int64)]
    values, places = (
        views.permute(g, views.reshape(g, found, (*others, k)), [*range(axis), x.rank - 1, *range(axis, x.rank - 1)])
        for found in g.add_node("top_k", [rows], types, {"k": k, "largest": largest})
    )
    return cast(g, values, x.dtype), places


def _best(g: Builder, x: Value, axis: int, largest: bool) -> tuple[Value, Value]:
    """As reductions, which fuse with their neighbours and take several short rows at once."""
    if largest or not x.dtype.is_floating_point:
        function = "max" if largest else "min"
        return reduce(g, function, x, [axis]), arg_reduce(g, function, x, axis)
    least = reduce(g, "min", apply(g, "where", apply(g, "ne", x, x), math.inf, x), [axis])
    places = apply(g, "where", apply(g, "eq", x, least), views.iota(g, x.shape[axis], axis, x.rank), sizes.LARGEST)
    first = reduce(g, "min", places, [axis])
    is_all_nan = apply(g, "eq", first, sizes.LARGEST)
    least = apply(g, "where", is_all_nan, views.narrow(g, x, axis, 0, 1), least)
    return least, apply(g, "where", is_all_nan, 0, first)


def matmul(g: Builder, a: Value, b: Value, dtype: torch.dtype | None = None) -> Value:
    """As torch's. For a `dtype`, see `quantised`."""
    if not a.rank or not b.rank or (a.dtype != b.dtype and b.dtype not in HALVES):
        raise ShapeError(f"{a} and {b} can't be multiplied")
    b = b if a.dtype in (torch.float32, *HALVES) else cast(g, b, a.dtype)  # half precision widens to float32 alone
    if a.rank == 1:
        return views.squeeze(g, matmul(g, views.unsqueeze(g, a, [0]), b, dtype), [-2 if b.rank > 1 else -1])
    if b.rank == 1:
        return views.squeeze(g, matmul(g, a, views.unsqueeze(g, b, [1])), [-1])
    message = f"matrices of {views.blanks(a.shape)} and {views.blanks(b.shape)} can't be multiplied"
    g.check_equal(a.shape[-1], b.shape[-2], message, *a.shape, *b.shape)
    depth = views.simplest((a.shape[-1], b.shape[-2]))
    a, b = views.strided(g, a, a.rank - 1, 0, depth), views.strided(g, b, b.rank - 2, 0, depth)
    shape = *views.broadcast_shapes(g, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    return g.add("matmul", [a, b], Type(dtype or a.dtype, shape))


def linear(g: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = matmul(g, x, views.transpose(g, weight, 0, -1))
    return y if bias is None else apply(g, "add", y, bias)
