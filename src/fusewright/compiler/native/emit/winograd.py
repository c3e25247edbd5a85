"""The code of a product whose rows share their multiplications; see `native/winograd.py`.

Each block of cells first turns its inputs into factors, which stay in cache. For each panel, plain tiles then add up
each of a cell's sums, and those combine into the rows' totals. From there on it is any other product.

An infinity would meet its own negative on the way, and end as NaN. So where a total is not finite, that part of the
block is computed again directly.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import torch

from fusewright.compiler.native import minimal_filtering
from fusewright.compiler.native.emit.operands import Operands, strip_widths, strips
from fusewright.compiler.native.emit.products import Product, Tile, product_of, unravelled
from fusewright.compiler.native.schedules import Cells, Tiles, pairs_in
from fusewright.core.staging.pointers import Pointer
from fusewright.core.staging.values import Index, Staged, choose, dot

_FRACTION = 64  # a cell's cost is compared in whole parts of a row


class WinogradProduct(Product):
    """Its blocks are made of patches: the fewest rows that are both whole cells and whole windows of a pooling."""

    def __init__(self, operands: Operands, tiles: Tiles, name_of: Callable[[Tile], str], cells: Cells) -> None:
        super().__init__(operands, tiles, name_of)
        schedule, code = operands.schedule, operands.code
        self._cells, self._layout, self._left_strides = cells, cells.layout, operands.extents(self._left.strides)
        self._extents = [*self._shape, *operands.extents(schedule.depth)]
        self._taps: list[int] = [self._extents[pairing.taps] for pairing in cells.pairings]  # type: ignore[misc]
        self._depths = [n * cells.layout.factors // sum(self._counts) for n in self._counts]
        self._outer = [pairing for pairing in cells.pairings if pairing.rows < self._rows.stop]
        inner = {pairing.rows for pairing in cells.pairings} - {pairing.rows for pairing in self._outer}
        steps = [2 if axis in inner else 1 for axis in range(self._window.start, self._window.stop)]
        self._corners = [member for member in self._members if not any(map(operator.mod, member, steps))]

        rows = product_of(self._shape[:-1])
        for axis, _, dilation in self._outer:
            self._grid[axis] = pairs_in(self._grid[axis], dilation)
        self._block_size = cells.layout.cells // len(self._corners)
        count = product_of(self._grid) * len(self._corners)
        self._pays = (count >= cells.fewest) & (count * math.ceil(cells.cost * _FRACTION) < rows * _FRACTION)
        self._listed = code.variable(0)  # the block's rows, of which its last pairs may lack some
        self._places = code.array(torch.int64, cells.layout.cells << len(cells.pairings))  # of each cell's totals
        self._factor_rows = code.array(torch.int64, self._height)

    @functools.cached_property
    def _counts(self) -> list[int]:
        return minimal_filtering.factor_counts(self._taps)

    def emit(self, task: Index, tasks: Index) -> None:
        code, layout = self._code, self._layout
        self._factors = self._operands.pointer(self._cells.scratch) + task * layout.size
        self._partial_sums, self._sums = self._factors + layout.sums_start, self._factors + layout.totals_start
        self._starts = code.words([0, *itertools.accumulate(self._depths)])
        super().emit(task, tasks)

    def _start_block(self, start: Index, count: Index) -> None:
        code = self._code
        self._listed.set(0)
        with code.loop(0, count) as patch:
            indices, is_whole = unravelled(start + patch, self._grid), {}
            for axis, _, dilation in self._outer:
                indices[axis] += indices[axis] // dilation * dilation
                is_whole[axis] = indices[axis] + dilation < self._shape[axis]
            rows = {}
            for seconds in itertools.product((0, 1), repeat=len(self._outer)):
                moved, exists = list(indices), True
                for axis, _, dilation in itertools.compress(self._outer, seconds):
                    moved[axis] += dilation
                    exists = is_whole[axis] & exists
                rows[seconds] = choose(exists, self._listed.get(), self._tiles.block_rows)  # or else a spare one
                code.branch(exists, functools.partial(self._add_row, moved))
            for number, corner in enumerate(self._corners):
                self._list_places(patch * len(self._corners) + number, corner, rows)
            code.branch(self._pays, functools.partial(self._make_factors, patch, indices, is_whole))

    def _add_row(self, indices: Sequence[Index]) -> None:
        self._list_row(self._listed.get(), indices)
        self._listed.set(self._listed.get() + 1)

    def _list_places(self, cell: Index, corner: tuple[int, ...], rows: dict[tuple[int, ...], Index]) -> None:
        pairings = self._cells.pairings
        for number, seconds in enumerate(itertools.product((0, 1), repeat=len(pairings))):
            along = {pairing.rows: second for pairing, second in zip(pairings, seconds, strict=True)}
            row = rows[tuple(along[pairing.rows] for pairing in self._outer)]
            member = self._members.index(
                tuple(at + along.get(axis, 0) for axis, at in enumerate(corner, self._rows.stop))
            )
            self._places[cell * 2 ** len(pairings) + number] = (row * len(self._members) + member) * self._width

    def _make_factors(self, patch: Index, indices: list[Index], is_whole: dict[int, Staged | bool]) -> None:
        code, strides, pairings = self._code, self._left_strides, self._cells.pairings
        paired = [pairing.taps for pairing in pairings]
        *others, channels = (axis for axis in range(len(self._shape), len(strides)) if axis not in paired)
        # Only a pair's second row reads its last input, which may not exist without it.
        offsets = [
            [at * strides[axis] for at in (*range(taps), choose(is_whole.get(rows, True), taps, 0))]
            for (rows, axis, _), taps in zip(pairings, self._taps, strict=True)
        ]
        corners = code.words([dot(corner, strides[self._window]) for corner in self._corners])
        counts, share = [self._extents[axis] for axis in others], self._layout.factors // sum(self._counts)
        with code.loops([len(self._corners), *counts]) as (corner, *steps):
            source = self._operands.pointer(self._left) + dot(indices, strides[self._rows]) + corners[corner]
            source += dot(steps, [strides[axis] for axis in others])
            done = dot(steps, [product_of([*counts[at + 1 :], self._extents[channels]]) for at in range(len(counts))])
            cell = patch * len(self._corners) + corner
            targets = [
                self._factors_of(which, sum(self._depths[:which])) + (cell * depth + done + at)
                for which, depth in enumerate(self._depths)
                for at in range(0, depth, share)
            ]

            def vector(channel: Index, lanes: int) -> None:
                def read(place: tuple[int, ...]) -> Staged:
                    return (source + sum(map(operator.getitem, offsets, place), channel)).load(lanes)

                for target, factor in zip(targets, minimal_filtering.input_factors(read, self._taps), strict=True):
                    (target + channel).store(factor)

            strips(code, 0, self._extents[channels], strip_widths(self._extents[channels], self._lanes), vector)

    def _factors_of(self, which: Index, before: Index) -> Pointer:
        """One sum's, cell after cell. `before` is the depth of the sums before it."""
        return self._factors + (before * self._layout.cells + which * self._layout.GAP)

    def _sums_of(self, which: Index) -> Pointer:
        return self._partial_sums + which * (self._layout.cells * self._width + self._layout.GAP)

    def _heights(self, rows: Index, size: Index) -> list[int]:
        return self._heights_of(rows * len(self._corners), size * len(self._corners))

    def _panel(self, batch: Sequence[Index], panel: Index, count: Index, heights: list[int]) -> None:
        code, cells, rows = self._code, count * len(self._corners), self._listed.get()
        is_done = code.variable(code.constant(False, torch.bool))

        def shared() -> None:
            self._add_up(panel, cells, heights)
            is_done.set(self._combine(cells))

        def direct() -> None:
            every = [1] if self._pays is True else list(range(self._height, 0, -1))
            self._sum_directly(batch, panel, rows, every, lambda top: self._sums + top * self._width)

        code.branch(self._pays, shared)
        code.branch(~is_done.get(), direct)
        self._finish(batch, 0, rows, panel * self._width)

    def _add_up(self, panel: Index, cells: Index, heights: list[int]) -> None:
        weights = self._operands.pointer(self._cells.weights) + panel * (self._layout.factors * self._width)
        with self._code.loop(0, len(self._depths)) as which:
            before = self._starts[which]
            depth = self._depths[0] if len(set(self._depths)) == 1 else self._starts[which + 1] - before
            for row in range(self._height):
                self._factor_rows[row] = row * depth

            def operands(top: Index) -> tuple[Pointer, ...]:
                left, sums = self._factors_of(which, before) + top * depth, self._sums_of(which) + top * self._width
                return left, self._factor_rows, weights + before * self._width, sums

            self._sweep(cells, heights, [(depth, 1, self._width)], depth * self._width, operands)

    def _combine(self, cells: Index) -> Staged:
        """Gives whether all the totals are finite."""
        code, rank = self._code, len(self._cells.pairings)
        zeros = code.variable(code.constant(0, self._dtype, self._lanes))
        with code.loop(0, cells) as cell:
            places = [self._places[cell * 2**rank + number] for number in range(2**rank)]
            with code.loop(0, self._width, self._lanes) as column:
                sums = [self._sums_of(which) + (cell * self._width + column) for which in range(len(self._depths))]
                found = minimal_filtering.outputs([each.load(self._lanes) for each in sums], rank)
                first, *others = totals = [found[place] for place in sorted(found)]
                for place, total in zip(places, totals, strict=True):
                    (self._sums + (place + column)).store(total)
                zeros.set(sum(others, first).fma(0, zeros.get()))
        return zeros.get().across_lanes(operator.add) == 0
