"""What both kernels share: the sums of a slice, the two factors that follow from them, and the pass that applies those.

    weight = v * gain                           gain = g / ‖v‖
    grad_v = (grad + v * parallel) * gain       parallel = -(v · grad) / ‖v‖²

Both directions measure `v` for themselves: the backward pass reads it anyway, so the forward pass has nothing to save.
A slice whose sums or factors come near the ends of the type's range is marked as extreme, and is done again.
"""

from typing import NamedTuple

import numpy as np

from fusewright.core import language as fl
from fusewright.core.language import Array, Vector, inline, native
from fusewright.core.target import TARGET

EXTREME, SQUARES, DOTS = range(3)  # the rows of a float64 table of sums, which has a column for each slice
GAINS, PARALLELS = range(2)  # the rows of a table of factors
UNROLLED = 4  # vectors in one turn of a loop
STRETCH = 4096  # values summed in the arithmetic type before they join a float64 total; this bounds the error
BAND = 32  # the same for rows, or runs
UNCACHED_BYTES = TARGET.l3_bytes // 2  # a tensor of this size is gone from the caches before its next reader comes

_LINE_BITS = 8 * TARGET.cache_line
_EXPONENT_BITS = 0x7FF << 52
_TRUSTED = 2.0**40  # sums of squares this near to 1 leave most of the exponent's range to the gradient


class Operands(NamedTuple):
    """The memory of one weight's tensors. Those that a pass does not use are empty."""

    v: Array
    result: Array  # the weight, or the gradient of v if that is wanted
    copy: Array  # of v
    grad: Array
    g: Array
    g_result: Array  # the gradient of g, or its copy
    inner: int  # a slice lies in runs of this many values
    backward: int  # these two are constants
    copies: int


@inline
def sum_run(operands: Operands, start: int, length: int, zoom: float) -> tuple[float, float]:
    """Of `u * u` and `u * grad`, where `u = v * zoom`. Runs of one length share their counts and masks."""
    v, grad = fl.reshape(operands.v[start:], length), fl.reshape(operands.grad[start:], length)
    lanes, unrolled = fl.lanes_in(1, v), length - length % fl.lanes_in(UNROLLED, v)
    squares = dots = zeros = fl.full(v, 0, lanes)
    for top in range(0, unrolled, UNROLLED * lanes):
        new_squares = new_dots = zeros  # apart from the totals, so that a turn need not wait for the one before
        for turn in range(UNROLLED):
            u = fl.load(v, top + turn * lanes, lanes) * zoom
            new_squares = fl.fma(u, u, new_squares)
            if operands.backward > 0:
                new_dots = fl.fma(u, fl.load(grad, top + turn * lanes, lanes), new_dots)
        squares, dots = squares + new_squares, dots + new_dots
    for turn in range(UNROLLED):
        i = unrolled + turn * lanes
        if i >= length:
            break
        u = fl.load_clipped(v, i, lanes) * zoom
        squares = fl.fma(u, u, squares)
        if operands.backward > 0:
            dots = fl.fma(u, fl.load_clipped(grad, i, lanes), dots)
    return fl.sum_lanes(squares), fl.sum_lanes(dots) if operands.backward > 0 else 0.0


@native
def sum_slice(operands: Operands, index: int, zoom: float) -> tuple[float, float]:
    size, slices = operands.v.shape[0], operands.g.shape[0]
    inner = operands.inner if slices > 1 else size
    squares = dot = 0.0
    for top in range(index * inner, size, BAND * slices * inner):
        band_squares = band_dot = 0.0
        for run in range(top, min(top + BAND * slices * inner, size), slices * inner):
            for start in range(0, inner, STRETCH):
                sums = sum_run(operands, run + start, min(STRETCH, inner - start), zoom)
                band_squares, band_dot = band_squares + sums[0], band_dot + sums[1]
        squares, dot = squares + band_squares, dot + band_dot
    return squares, dot


@inline
def find_factors(operands: Operands, first: int, count: int, sums: Array, factors: Array) -> bool:
    """From the sums of `count` slices, fill their `factors` and their part of `g_result`. Says if any is extreme."""
    g, g_result = operands.g[first : first + count], operands.g_result[first : first + count]
    lanes, any_extreme = fl.lanes_in(1, sums), False
    # A redone slice rounds otherwise. Without a gradient few need it, so a power of two in `v` changes no bit.
    trusted = _TRUSTED if operands.backward > 0 else _TRUSTED * _TRUSTED
    for i in range(0, count, lanes):
        squares = fl.load_clipped(sums[SQUARES, :count], i, lanes)
        inverse = 1 / fl.square_root(squares)
        gain = fl.convert(sums, fl.load_clipped(g, i, lanes)) * inverse
        fl.store(factors[GAINS], i, fl.convert(factors, gain))
        extreme = (squares < 1 / trusted) | (squares > trusted) | _does_not_fit(gain, factors)
        if operands.copies > 0:
            fl.store_clipped(g_result, i, fl.load_clipped(g, i, lanes))
        if operands.backward > 0:  # only the part of the gradient across `v` changes the weight
            along = fl.load_clipped(sums[DOTS, :count], i, lanes) * inverse
            fl.store_clipped(g_result, i, fl.convert(g_result, along))
            fl.store(factors[PARALLELS], i, fl.convert(factors, -along * inverse))
            extreme |= _does_not_fit(along * inverse, factors)
        fl.store(sums[EXTREME], i, fl.where(extreme, fl.full(sums, 1, lanes), 0))
        any_extreme |= i + fl.lowest_bit(fl.mask_bits(extreme) | 1 << lanes) < min(count, i + lanes)
    return any_extreme


@inline
def _does_not_fit(factor: Vector, like: Array) -> Vector:
    return (abs(factor) > _limit(like)) | ((abs(factor) < 1 / _limit(like)) & (abs(factor) > 0))


@inline
def apply(operands: Operands, i: int, lanes: int, gain: Vector, parallel: Vector, streams: bool) -> None:
    v = fl.load(operands.v, i, lanes)
    direction = fl.fma(v, parallel, fl.load(operands.grad, i, lanes)) if operands.backward > 0 else v
    _put(operands.result, i, direction * gain, streams)
    if operands.copies > 0:
        _put(operands.copy, i, v, streams)


@inline
def _put(target: Array, i: int, vector: Vector, streams: bool) -> None:
    if streams:
        fl.store_streaming(target, i, vector)
    else:
        fl.store(target, i, vector)


@inline
def apply_clipped(operands: Operands, start: int, length: int, lanes: int, gain: Vector, parallel: Vector) -> None:
    direction = v = fl.load_clipped(fl.reshape(operands.v[start:], length), 0, lanes)
    if operands.backward > 0:
        direction = fl.fma(v, parallel, fl.load_clipped(fl.reshape(operands.grad[start:], length), 0, lanes))
    fl.store_clipped(fl.reshape(operands.result[start:], length), 0, direction * gain)
    if operands.copies > 0:
        fl.store_clipped(fl.reshape(operands.copy[start:], length), 0, v)


@inline
def prefetch(operands: Operands, i: int, lanes: int) -> None:
    for line in range(0, lanes, _LINE_BITS // fl.lane_bits(operands.v)):
        fl.prefetch(operands.v, i + line)
        if operands.backward > 0:
            fl.prefetch(operands.grad, i + line)


@native
def redo_extremes(operands: Operands, first: int, count: int, sums: Array) -> None:
    for k in range(count):
        if sums[EXTREME, k]:
            _redo(operands, first + k, sums[SQUARES, k], sums[DOTS, k])


@inline
def _redo(operands: Operands, index: int, squares: float, dot: float) -> None:
    """One value at a time, in float64, with each factor split so that no product on the way overflows or vanishes."""
    zoom, squares, dot = _trusted_sums(operands, index, squares, dot)
    inverse, limit = 1 / fl.square_root(squares) if squares != 0 else 0.0, _limit(np.float64)
    shrink = max(1 / limit, min(limit, _power_of_two_below(2 * inverse * zoom))) if squares != 0 else zoom
    shrunk_inverse = zoom / shrink * inverse  # `shrink` brings the norm to between 1 and 2
    gain, rest = operands.g[index] * shrunk_inverse, shrink
    if 1 / limit < abs(gain * rest) < limit:
        gain, rest = gain * rest, 1.0
    if operands.backward > 0:
        operands.g_result[index] = dot * inverse
    inner, parallel = operands.inner, -dot * inverse * shrunk_inverse
    for run in range(index * inner, operands.result.shape[0], operands.g.shape[0] * inner):
        for i in range(run, run + inner):
            if operands.backward > 0:
                operands.result[i] = (operands.grad[i] + operands.v[i] * shrink * parallel) * gain * rest
            else:
                operands.result[i] = operands.v[i] * rest * gain


@inline
def _trusted_sums(operands: Operands, index: int, squares: float, dot: float) -> tuple[float, float, float]:
    """A power of two, and the sums of the slice times it. NaN is trusted, since no zoom would change it."""
    zoom, limit = 1.0, _limit(operands.v)
    while squares < 1 / _TRUSTED or squares > _TRUSTED:
        if squares == 0 or squares == np.inf:
            leap = 2.0**96 if fl.lane_bits(operands.v) == 32 else 2.0**768
            better = zoom if zoom != 1 else leap if squares == 0 else 1 / leap
        else:
            better = max(1 / limit, min(limit, _power_of_two_below(zoom / fl.square_root(squares))))
        if better == zoom:
            break
        zoom = better
        squares, dot = sum_slice(operands, index, zoom)
    return zoom, squares, dot


@inline
def _limit(like: Array) -> float:
    """Powers of two between this and its inverse are normal numbers."""
    return 2.0**126 if fl.lane_bits(like) == 32 else 2.0**1022


@inline
def _power_of_two_below(value: float) -> float:
    return fl.reinterpret(np.float64, fl.reinterpret(np.int64, value) & _EXPONENT_BITS)
