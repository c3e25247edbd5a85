"""Weight norm in memory order, for slices that are scattered in short runs, and for one slice that threads must share.

The tensor is read as a matrix whose width is a multiple of `slices * inner`, so each column belongs to one slice, and
is cut into panels of whole slices. In each panel one pass sums down the columns, the sums are folded into slices, and a
second pass applies a factor to each column. A pass walks two distant stripes of rows at once, because a core fetches
several streams faster than one. Sums are split by shape alone, so the bits don't depend on the thread count.
"""

import math
from typing import NamedTuple

import torch

from fusewright.core import language as fl
from fusewright.core.dtypes import arithmetic_dtype
from fusewright.core.kernel import Kernel
from fusewright.core.language import Array, ceil_div, inline, native
from fusewright.core.placeholders import scratch
from fusewright.core.plans import Plan
from fusewright.core.target import TARGET
from fusewright.core.threads import threads_for
from fusewright.reparam.cpu import scaling
from fusewright.reparam.cpu.scaling import BAND, GAINS, PARALLELS, SQUARES, Operands

_VALUES_PER_THREAD = 32_768  # fewer don't repay waking a thread for each pass
_STRIPES = 2  # more fight for the ways of the caches
_VECTORS = 2  # of each stripe, in one turn of a loop
_AHEAD = 512  # values that are prefetched, in a tensor too large for the caches. In a smaller one that only costs.
_PANEL = TARGET.l1_bytes // 32  # columns at a time, so that their sums and factors stay in the first-level cache
_WIDE_PANEL = TARGET.l2_bytes // 64  # with many rows it matters more that each is read in one long run
_LEAST_WIDTH = 256  # narrower rows are joined, so that they fill whole vectors
_LEAST_HEIGHT = 64  # but folding a column costs more than summing it over fewer rows than this


class _Matrix(NamedTuple):
    width: int
    stripe: int  # its number of values: whole rows. The last stripe may be short.
    band: int  # its number of values in each stripe
    repeats: int  # how many of the tensor's own rows are joined
    panel_slices: int
    panel_threads: int  # threads share out the panels, or else the bands of each
    band_threads: int
    large: int


class _Workspace(NamedTuple):
    """Rows are padded, so that a whole vector may start at any column."""

    bands: Array  # (bands, 2, columns): the squares and the dots of each band
    sums: Array  # by slice, once they are folded
    by_slice: Array  # factors
    by_column: Array


class _Panel(NamedTuple):
    left: int
    columns: int
    slices: int
    inner: int


def launch(plan: Plan, operands: Operands) -> None:
    size, slices, inner = operands.v.numel(), operands.g.numel(), operands.inner
    arithmetic = arithmetic_dtype(operands.v.dtype)
    period, lanes = slices * inner, _VECTORS * TARGET.lanes(arithmetic)
    repeats = _round_up(ceil_div(_LEAST_WIDTH, period), lanes, period)
    repeats = max(1, min(repeats, size // period // _LEAST_HEIGHT))
    width, height = period * repeats, ceil_div(size, period * repeats * _STRIPES)
    bands, threads = ceil_div(height, BAND), threads_for(size, _VALUES_PER_THREAD)
    most = max(1, (_WIDE_PANEL if bands >= max(2, threads) else _PANEL) // inner) if repeats == 1 else slices
    panel_slices = min(slices, _round_up(ceil_div(slices, ceil_div(slices, most)), lanes, inner))
    panels = ceil_div(slices, panel_slices)
    by_panels = ceil_div(panels, threads) * bands <= ceil_div(bands, threads) * panels
    teams = (min(threads, panels), 1) if by_panels else (1, min(threads, bands))
    padded = (ceil_div(panel_slices * inner * repeats, lanes) + 1) * lanes
    spaces = _Workspace(
        scratch(arithmetic, teams[0], bands, 2, padded),
        scratch(torch.float64, teams[0], 3, padded),
        *(scratch(arithmetic, teams[0], 2, padded) for _ in range(2)),
    )
    large = operands.v.nbytes >= scaling.UNCACHED_BYTES
    matrix = _Matrix(width, width * height, width * ceil_div(height, bands), repeats, panel_slices, *teams, large)
    plan.launch(by_columns, operands, matrix, spaces)


def _round_up(count: int, lanes: int, columns_each: int) -> int:
    """To as many as fill whole vectors, unless that is more than a panel."""
    step = lanes // math.gcd(lanes, columns_each)
    rounded = ceil_div(count, step) * step
    return rounded if rounded * columns_each <= _PANEL else count


@Kernel
def by_columns(operands: Operands, matrix: _Matrix, spaces: _Workspace) -> None:
    fl.parallel_for(matrix.panel_threads, _normalise_panels, operands, matrix, spaces)


@native
def _normalise_panels(task: int, operands: Operands, matrix: _Matrix, spaces: _Workspace) -> None:
    slices, each, backward = operands.g.shape[0], matrix.panel_slices, operands.backward
    by_column = spaces.by_slice if operands.inner * matrix.repeats == 1 else spaces.by_column
    work = _Workspace(spaces.bands[task], spaces.sums[task], spaces.by_slice[task], by_column[task])
    first, last = fl.share(ceil_div(slices, each), task, matrix.panel_threads)
    for start in range(first * each, last * each, each):
        count = min(each, slices - start)
        panel = _Panel(start * operands.inner, count * operands.inner * matrix.repeats, count, operands.inner)
        fl.parallel_for(matrix.band_threads, _sum_bands, operands, panel, matrix, work)
        for kind in range(1 + backward):
            _fold(work.bands[:, kind], work.sums[SQUARES + kind], panel)
        any_extreme = scaling.find_factors(operands, start, count, work.sums, work.by_slice)
        if operands.result.shape[0]:
            for factor in range(1 + backward if panel.columns > count else 0):
                _spread(work.by_slice[factor], work.by_column[factor], panel, matrix)
            fl.parallel_for(matrix.band_threads, _apply_bands, operands, panel, matrix, work)
        if any_extreme:
            scaling.redo_extremes(operands, start, count, work.sums)


@native
def _sum_bands(task: int, operands: Operands, panel: _Panel, matrix: _Matrix, work: _Workspace) -> None:
    """A vector may reach past the panel, since those lanes land in the padding."""
    v, lanes = operands.v, fl.lanes_in(_VECTORS, operands.v)
    zeros = fl.full(v, 0, lanes)
    first, last = fl.share(work.bands.shape[0], task, matrix.band_threads)
    for band in range(first, last):
        squares, dots = work.bands[band, 0], work.bands[band, 1]
        for i in range(0, panel.columns, lanes):
            fl.store(squares, i, zeros)
            fl.store(dots, i, zeros)
        for top in _rows(band, panel, matrix):
            if top + (_STRIPES - 1) * matrix.stripe + panel.columns + lanes <= v.shape[0]:
                _sum_row(operands, top, panel, matrix, squares, dots, False)
            else:
                _sum_row(operands, top, panel, matrix, squares, dots, True)


@inline
def _sum_row(
    operands: Operands, top: int, panel: _Panel, matrix: _Matrix, squares: Array, dots: Array, clips: bool
) -> None:
    v, grad, lanes = operands.v, operands.grad, fl.lanes_in(_VECTORS, operands.v)
    for i in range(0, panel.columns, lanes):
        new_squares, new_dots = fl.load(squares, i, lanes), fl.load(dots, i, lanes)
        for stripe in range(_STRIPES):
            at = top + stripe * matrix.stripe + i
            if matrix.large:
                scaling.prefetch(operands, at + _AHEAD, lanes)
            u = fl.load_clipped(v, at, lanes) if clips else fl.load(v, at, lanes)
            new_squares = fl.fma(u, u, new_squares)
            if operands.backward > 0:
                new_dots = fl.fma(u, fl.load_clipped(grad, at, lanes) if clips else fl.load(grad, at, lanes), new_dots)
        fl.store(squares, i, new_squares)
        if operands.backward > 0:
            fl.store(dots, i, new_dots)


@native
def _apply_bands(task: int, operands: Operands, panel: _Panel, matrix: _Matrix, work: _Workspace) -> None:
    lanes, columns, size = fl.lanes_in(_VECTORS, operands.v), panel.columns, operands.v.shape[0]
    gains, parallels = work.by_column[GAINS], work.by_column[PARALLELS]
    first, last = fl.share(work.bands.shape[0], task, matrix.band_threads)
    for band in range(last - 1, first - 1, -1):  # the bands that were summed last are still in cache
        for top in _rows(band, panel, matrix):
            if columns >= lanes and top + (_STRIPES - 1) * matrix.stripe + columns <= size:
                for turn in range(0, columns, lanes):
                    i = min(turn, columns - lanes)  # the last vector overlaps the one before
                    gain, parallel = fl.load(gains, i, lanes), fl.load(parallels, i, lanes)
                    for stripe in range(_STRIPES):
                        at = top + stripe * matrix.stripe + i
                        if matrix.large:
                            scaling.prefetch(operands, at + _AHEAD, lanes)
                        scaling.apply(operands, at, lanes, gain, parallel, matrix.large > 0)
            else:
                for start in range(top, size, matrix.stripe):
                    for i in range(0, columns, lanes):
                        gain, parallel = fl.load(gains, i, lanes), fl.load(parallels, i, lanes)
                        scaling.apply_clipped(
                            operands, start + i, min(columns, size - start) - i, lanes, gain, parallel
                        )
    fl.finish_streaming()


@inline
def _fold(by_band: Array, totals: Array, panel: _Panel) -> None:
    """Add up the bands, and then the columns of each slice. Slice `i` ends in column `i`, which is spent by then."""
    lanes, inner = fl.lanes_in(_VECTORS, totals), panel.inner
    for i in range(0, panel.columns, lanes):
        lane_totals = fl.full(totals, 0, lanes)
        for band in range(by_band.shape[0]):
            lane_totals += fl.convert(totals, fl.load(by_band[band], i, lanes))
        fl.store(totals, i, lane_totals)
    for index in range(panel.slices if panel.columns > panel.slices else 0):
        total = 0.0
        for start in range(index * inner, panel.columns, panel.slices * inner):
            for column in range(start, start + inner):
                total += totals[column]
        totals[index] = total


@inline
def _spread(by_slice: Array, by_column: Array, panel: _Panel, matrix: _Matrix) -> None:
    """Give each column its slice's factor. What a vector writes past a slice, the next one overwrites."""
    lanes, start = fl.lanes_in(1, by_column), 0
    for _ in range(matrix.repeats):
        for index in range(panel.slices):
            for i in range(start, start + panel.inner, lanes):
                fl.store(by_column, i, fl.full(by_column, by_slice[index], lanes))
            start += panel.inner


@inline
def _rows(band: int, panel: _Panel, matrix: _Matrix) -> range:
    """Where the panel starts in each row of a band, in the first stripe."""
    top = band * matrix.band
    return range(top + panel.left, min(top + matrix.band, matrix.stripe), matrix.width)
