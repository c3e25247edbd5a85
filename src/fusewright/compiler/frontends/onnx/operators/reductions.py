"""Operators that combine or rank the elements along axes."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from fusewright.compiler.frontends.onnx import integers
from fusewright.compiler.frontends.onnx.cases import Cases
from fusewright.compiler.frontends.onnx.integers import Integers
from fusewright.compiler.frontends.onnx.operators.elementwise import as_real
from fusewright.compiler.frontends.onnx.operators.shapes import squeeze
from fusewright.compiler.frontends.onnx.table import converts
from fusewright.compiler.graph import ops, sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.nodes import Value
from fusewright.compiler.graph.ops import apply, layers

_OverAxes = Callable[[Builder, Value, Sequence[int]], Value]


def _sum(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce(g, "sum", x, axes)


def _sum_of_squares(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    return _sum(g, apply(g, "mul", x, x), axes)


def _log_sum_exp(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    x = as_real(g, x)
    top = ops.reduce(g, "max", x, axes)
    top = apply(g, "where", apply(g, "lt", apply(g, "abs", top), math.inf), top, 0)
    return apply(g, "add", apply(g, "log", _sum(g, apply(g, "exp", apply(g, "sub", x, top)), axes)), top)


_REDUCTIONS: dict[str, _OverAxes] = {
    "ReduceL1": lambda g, x, axes: _sum(g, apply(g, "abs", x), axes),
    "ReduceL2": lambda g, x, axes: apply(g, "sqrt", _sum_of_squares(g, as_real(g, x), axes)),
    "ReduceLogSum": lambda g, x, axes: apply(g, "log", _sum(g, as_real(g, x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda g, x, axes: ops.reduce(g, "max", x, axes),
    "ReduceMean": lambda g, x, axes: ops.mean(g, as_real(g, x), axes),
    "ReduceMin": lambda g, x, axes: ops.reduce(g, "min", x, axes),
    "ReduceProd": lambda g, x, axes: ops.reduce(g, "prod", x, axes),
    "ReduceSum": _sum,
    "ReduceSumSquare": _sum_of_squares,
}


def _reduce(
    name: str, g: Cases, x: Value, axes: "Integers | None" = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    def reduced(value: Value, axes: Sequence[int]) -> Value:
        return ops.cast(g, _REDUCTIONS[name](g, ops.widened(g, value), axes), x.dtype)

    known = [] if axes is None else integers.fixed(axes)
    if known is not None:
        named = known or range(0 if noop_with_empty_axes else x.rank)
        return reduced(x, named) if keepdims else ops.squeeze(g, reduced(x, named), named)
    assert isinstance(axes, Value)
    # Each axis becomes two: its part that is kept, and its part that is reduced. One of them has the size 1.
    shape, is_named = g.sizes(x.shape), apply(g, "ne", integers.marks(g, x.rank, axes), 0)
    if not noop_with_empty_axes:
        is_named = apply(g, "or", is_named, g.sizes([sizes.equal(sizes.product(axes.shape), 0)], (), torch.bool))
    kept, gone = (g.read_sizes(apply(g, "where", is_named, *pair), least=0) for pair in ((1, shape), (shape, 1)))
    paired = ops.reshape(g, x, [size for pair in zip(kept, gone, strict=True) for size in pair])
    y = ops.reshape(g, reduced(paired, range(1, 2 * x.rank, 2)), kept)
    if keepdims:
        return y
    if integers.length_of(g, axes, x.rank):
        return squeeze(g, y, axes)
    return y if noop_with_empty_axes else ops.reshape(g, y, ())


def _position(
    function: str, g: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    return ops.arg_reduce(g, function, x, axis, bool(keepdims), bool(select_last_index))


for _name in _REDUCTIONS:
    converts(_name)(functools.partial(_reduce, _name))
converts("ArgMax")(functools.partial(_position, "max"))
converts("ArgMin")(functools.partial(_position, "min"))


@converts("CumSum")
def cumulative_sum(g: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    def along(x: Value, axis: int) -> Value:
        sums = ops.cumsum(g, ops.flip(g, x, axis) if reverse else x, axis)
        if exclusive:
            sums = ops.narrow(g, ops.pad(g, sums, axis, 1, 0), axis, 0, x.shape[axis])
        return ops.flip(g, sums, axis) if reverse else sums

    if known := integers.fixed(ops.reshape(g, axis, ())):
        return along(x, known[0])
    # The axes before it become one, and so do those after it.
    shape, marks = g.sizes(x.shape), integers.marks(g, x.rank, axis)
    sides = apply(g, "sub", apply(g, "mul", ops.cumsum(g, marks, 0), 2), marks)
    factors = apply(g, "where", apply(g, "eq", sides, ops.iota(g, 3, 0, 2)), shape, 1)
    three = g.read_sizes(ops.reduce(g, "prod", factors, [1]), least=0)
    return ops.reshape(g, along(ops.reshape(g, x, three), 1), x.shape)


@converts("TopK")
def top_k(g: Cases, x: Value, k: "Value | int", *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    return [*ops.top_k(g, x, integers.read_one(g, k), axis, bool(largest))]


def _log_softmax(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The likeliest class's own 1 stays out of the sum, which keeps its log probability from rounding to 0."""
    wide = ops.widened(g, x)
    shifted = apply(g, "sub", wide, ops.reduce(g, "max", wide, axes))
    is_top = apply(g, "eq", shifted, 0)
    ties = apply(g, "sub", _sum(g, ops.cast(g, is_top, wide.dtype), axes), 1)
    others = apply(g, "add", _sum(g, apply(g, "where", is_top, 0, apply(g, "exp", shifted)), axes), ties)
    return ops.cast(g, apply(g, "sub", shifted, apply(g, "log1p", others)), x.dtype)


def _along_axis(function: _OverAxes, g: Builder, x: Value, *, axis: int = -1) -> Value:
    return function(g, x, [axis])


def _from_axis_on(function: _OverAxes, g: Builder, x: Value, *, axis: int = 1) -> Value:
    return function(g, x, range(ops.axis_of(axis, x.rank), x.rank))


for _name, _function in (("Softmax", layers.softmax), ("LogSoftmax", _log_softmax)):
    converts(_name)(functools.partial(_from_axis_on, _function))
    converts(_name, since=13)(functools.partial(_along_axis, _function))
