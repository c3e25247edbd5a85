"""Lower bounds on squared distances, from a matrix product of points that are rounded to 16 bits.

`‖x‖² + ‖y‖² − 2 x·y` holds for norms from any centre. Each point is scaled to a length of `_LENGTH` and rounded to
integers, so `x·y` is exact in 32 bits, and x86 takes two coordinates in each lane.

With `d` coordinates, rounding moves a point by at most `√d / 2`, and so by Cauchy-Schwarz the whole expression by
`√d / _LENGTH` of `‖x‖² + ‖y‖²`. The floats' own rounding, here and in the distance, adds `(2 d + 16) ε` of that.
Taking both off leaves a true lower bound.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from fusewright.core.language import (
    Array,
    Vector,
    convert,
    even_lanes,
    fma,
    full,
    inline,
    load_clipped,
    nearest_whole,
    odd_lanes,
    square_root,
    staged,
    store,
    sum_lanes,
)
from fusewright.core.staging.functions import Code
from fusewright.core.staging.values import Index
from fusewright.core.target import TARGET
from fusewright.linalg.integers import int16_pair_sums
from fusewright.points.cpu.columns import QUAD
from fusewright.points.cpu.metric import PACKET

# Adding integers is quick, so a larger tile would hide no more latency, and it would spill.
ROWS, WIDTH = 4, (4 if TARGET.isa == "avx512" else 2) * TARGET.lanes(torch.int32)  # queries, and targets
MOST_TILES = 16  # that share a panel while it is in the cache. Each prefetches its part of the next.

_LENGTH = 32_000  # leaves room in an int16 for the error of a norm
_HUGE, _TINY = 1e36, 1e-30  # between these, no square overflows, and none that underflows matters


class Rounded(NamedTuple):
    """Points, less a centre."""

    words: Array  # each holds two coordinates
    scales: (
        Array  # the size of each one's unit. NaN, where a square might overflow, makes bounds that rule nothing out.
    )
    floors: Array  # each one's share of the bound


def shrinkage(dims: int, dtype: torch.dtype) -> float:
    """What is left of the squared norms, once the errors are taken off. A tenth more covers those of second order."""
    return 1 - 1.1 * (math.sqrt(dims) / _LENGTH + (2 * dims + 16) * torch.finfo(dtype).eps)


@inline
def round_point(words: Array, point: Array, centre: Array, shrink: float) -> tuple[float, float]:
    """Returns its scale and its floor. Zeros follow its words, up to a whole `PACKET`."""
    squares = full(point, 0, PACKET)
    for axis in range(0, centre.shape[0], PACKET):
        offsets = _offsets(point, centre, axis)
        squares = fma(offsets, offsets, squares)
    square = sum_lanes(squares)
    if not square < _HUGE:
        return np.nan, -np.inf
    scale = square_root(square + _TINY) / _LENGTH
    for axis in range(0, centre.shape[0], 2 * PACKET):
        first = convert(np.int32, nearest_whole(_offsets(point, centre, axis) * (1 / scale)))
        second = convert(np.int32, nearest_whole(_offsets(point, centre, axis + PACKET) * (1 / scale)))
        store(words, axis // 2, even_lanes(first, second) & 0xFFFF | odd_lanes(first, second) << 16)
    return scale, square * shrink - _TINY


@inline
def _offsets(point: Array, centre: Array, axis: int) -> Vector:
    return load_clipped(point, axis, PACKET) - load_clipped(centre, axis, PACKET)


@staged
def bound_tile(code: Code, bounds: Array, queries: Rounded, panel: Rounded, number: Index) -> None:
    """The bounds of `ROWS` queries on `WIDTH` targets, without the queries' floors.

    The queries' words are `(ROWS, depth)` and the panel's `(depth, WIDTH)`, for a depth of whole `QUAD`s. `number`
    counts the tiles that have read this panel.
    """
    lanes, quads = TARGET.lanes(torch.int32), panel.words.shape[0] // QUAD
    rows = [queries.words.start + row * queries.words.strides[0] for row in range(ROWS)]
    columns = range(0, WIDTH, lanes)
    sums = [[code.variable(code.constant(0, torch.int32, lanes)) for _ in columns] for _ in rows]
    part = QUAD * WIDTH // MOST_TILES
    upcoming = panel.words.start + (MOST_TILES + number) * quads * part
    with code.loop(0, quads) as quad:
        (upcoming + quad * part).prefetch()
        for step in (quad * QUAD + step for step in range(QUAD)):
            targets = [(panel.words.start + step * WIDTH + column).load(lanes) for column in columns]
            for row, own in zip(rows, sums, strict=True):
                for words, total in zip(targets, own, strict=True):
                    total.set(total.get() + int16_pair_sums(row + step, words))
    for row, own in enumerate(sums):
        factor = queries.scales.start[row] * -2.0
        for column, total in zip(columns, own, strict=True):
            scales, floors = ((part.start + column).load(lanes) for part in (panel.scales, panel.floors))
            bound = (total.get().to(scales.dtype) * scales).fma(factor, floors)
            (bounds.start + row * bounds.strides[0] + column).store(bound)
