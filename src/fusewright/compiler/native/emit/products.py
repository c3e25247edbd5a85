"""The code of a product: blocks of rows, panels of columns, `linalg`'s tile, and the nest's body on its sums."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fusewright.compiler.graph.sizes import product
from fusewright.compiler.native.emit import elementwise
from fusewright.compiler.native.emit.operands import Operands, share, strip_widths, strips
from fusewright.compiler.native.schedules import Access, Extent, Parameter, Tiles
from fusewright.core.staging.functions import Module
from fusewright.core.staging.pointers import Pointer
from fusewright.core.staging.values import Index, choose, dot, larger, smaller
from fusewright.core.target import TARGET
from fusewright.linalg.tile import Depth, summed_in, tile_rows, tile_sums

_LONGEST_WIDE_BODY = 10  # instructions; a longer one loops over a row's vectors, which keeps the code small
_LARGEST_INLINED_TILE = 256  # multiply-adds


class Tile(NamedTuple):
    """A function of its own, which products of the same depth share."""

    left: torch.dtype
    right: torch.dtype
    height: int
    registers: int
    depth: tuple[tuple[Extent, Extent, Extent], ...]
    prefetches: bool


def emit_tile(module: Module, name: str, tile: Tile) -> None:
    """`(left, row offsets, panel, sums, offset to prefetch from, its step, *the depth's dynamic extents)`."""
    extents = [extent for loop in tile.depth for extent in loop if not isinstance(extent, int)]
    counts = [loop[0] if isinstance(loop[0], int) else _LARGEST_INLINED_TILE for loop in tile.depth]
    is_tiny = product([*counts, tile.height, tile.registers]) in range(_LARGEST_INLINED_TILE)
    parameters = [tile.left, torch.int64, tile.right, summed_in(tile.left), *[int] * (2 + len(extents))]
    with module.define(name, parameters, "alwaysinline" if is_tiny else "noinline") as (code, arguments):  # type: ignore[arg-type]
        left, offsets, panel, sums, ahead, step, *dynamic = arguments
        depth = [Depth(*(x if isinstance(x, int) else dynamic.pop(0) for x in loop)) for loop in tile.depth]
        rows = [left + offsets[row] for row in range(tile.height)]
        totals = tile_sums(code, rows, panel, tile.registers, depth, (panel + ahead, step) if tile.prefetches else None)
        for position, total in enumerate(total for row in totals for total in row):
            (sums + position * total.lanes).store(total)


class Product:
    """Rows may have several axes with any strides, so each block first lists where its rows are.

    With a pooling, a row of the result is a window of the product's rows, which are its members.
    """

    def __init__(self, operands: Operands, tiles: Tiles, name_of: Callable[[Tile], str]) -> None:
        schedule, code = operands.schedule, operands.code
        self._operands, self._code, self._tiles, self._name_of = operands, code, tiles, name_of
        factors = [schedule.summand[position].access for position in schedule.summand[-1].operands]
        self._left, self._right = (access for access in factors if access)
        self._shape, self._dtype = operands.extents(schedule.shape), schedule.summand[-1].dtype
        last, pooled = len(self._shape) - 1, schedule.windows.term if schedule.windows else ()
        self._window = slice(last - (schedule.windows.axes if schedule.windows else 0), last)
        self._batch, self._rows = slice(tiles.batch_axes), slice(tiles.batch_axes, self._window.start)
        self._members = list(itertools.product(*map(range, self._shape[self._window])))  # type: ignore[arg-type]
        self._grid, self._block_size = self._shape[self._rows], tiles.block_rows  # what is cut into blocks
        self._lanes, self._height = TARGET.lanes(self._dtype), tile_rows(tiles.registers, self._dtype)
        self._width = tiles.registers * self._lanes
        accesses = [schedule.target, *(part.access for part in (*schedule.body, *pooled) if part.access)]
        self._tables = {access.strides[self._rows]: code.array(torch.int64, tiles.block_rows) for access in accesses}
        self._left_rows = code.array(torch.int64, tiles.block_rows * len(self._members))
        waiting = tiles.block_rows * len(self._members) if schedule.windows else self._height
        self._sums = code.array(self._dtype, waiting * self._width)

    def emit(self, task: Index, tasks: Index) -> None:
        code, batch, unit = self._code, self._shape[self._batch], math.gcd(self._height, self._block_size)
        rows, batches = product_of(self._grid), product_of(batch)
        panels = _ceil_div(self._shape[-1], self._width)
        size = unit * _ceil_div(rows, unit * larger(_ceil_div(rows, self._block_size), 1))
        blocks = _ceil_div(rows, larger(size, 1))
        # Threads share the pairs of a block and a panel. So few rows divide the weights, and many divide themselves.
        first, last = share(batches * blocks * panels, task, tasks)
        with code.loop(first // larger(panels, 1), _ceil_div(last, larger(panels, 1))) as block:
            *indices, top = unravelled(block, [*batch, blocks])
            count = rows if isinstance(blocks, int) and blocks == 1 else smaller(size, rows - top * size)
            self._start_block(top * size, count)
            ends = (
                (0, panels)
                if isinstance(tasks, int)
                else (larger(first - block * panels, 0), smaller(last - block * panels, panels))
            )
            heights = self._heights(rows, size)
            with code.loop(*ends) as panel:
                self._panel(indices, panel, count, heights)

    def _start_block(self, start: Index, count: Index) -> None:
        with self._code.loop(0, count) as row:
            self._list_row(row, unravelled(start + row, self._grid))

    def _list_row(self, row: Index, indices: Sequence[Index]) -> None:
        for strides, table in self._tables.items():
            table[row] = dot(indices, self._operands.extents(strides))
        first = dot(indices, self._operands.extents(self._left.strides[self._rows]))
        for number, member in enumerate(self._members):
            self._left_rows[row * len(self._members) + number] = first + self._in_window(self._left, member)

    def _next_height(self, left: Index) -> Index:
        """The last two tiles share their rows evenly, because a low tile is slow."""
        return choose(left >= 2 * self._height, self._height, choose(left > self._height, (left + 1) // 2, left))

    def _heights(self, rows: Index, size: Index) -> list[int]:
        """Of the tiles that blocks of this size need."""
        return self._heights_of(rows * len(self._members), size * len(self._members))

    def _heights_of(self, rows: Index, size: Index) -> list[int]:
        if not isinstance(rows, int) or not isinstance(size, int):
            return list(range(self._height, 0, -1))
        found: set[int] = set()
        for left in (min(size, rows), rows % size):
            while isinstance(height := self._next_height(left), int) and height:
                found.add(height)
                left -= height
        return sorted(found, reverse=True)

    def _panel(self, batch: Sequence[Index], panel: Index, count: Index, heights: list[int]) -> None:
        finish = functools.partial(self._finish, batch, start=panel * self._width)
        if self._operands.schedule.windows:  # a tile may end in the middle of one
            self._sum_directly(batch, panel, count, heights, lambda top: self._sums + top * self._width)
            finish(0, count)
        else:
            before = functools.partial(self._prefetch, batch, start=panel * self._width)
            self._sum_directly(batch, panel, count, heights, lambda _: self._sums, finish, before)

    def _prefetch(self, batch: Sequence[Index], top: Index, height: Index, start: Index) -> None:
        """What the body reads and writes for a tile. Each row is in another line, which no hardware foresees."""
        if not self._tiles.prefetches_body:
            return
        schedule = self._operands.schedule
        accesses = dict.fromkeys([schedule.target, *(part.access for part in schedule.body if part.access)])
        with self._code.loop(top, top + height) as row:
            for access in accesses:
                strides = access.strides[self._rows]
                if access.pointer is not None and access.strides[len(self._shape) - 1] == 1 and any(strides):
                    first = self._operands.pointer(access) + self._in_batch(access, batch) + self._tables[strides][row]
                    for column in range(0, self._width, TARGET.cache_line // first.dtype.itemsize):
                        (first + start + column).prefetch()

    def _sum_directly(
        self,
        batch: Sequence[Index],
        panel: Index,
        count: Index,
        heights: list[int],
        sums: Callable[[Index], Pointer],
        after: Callable[[Index, Index], None] | None = None,
        before: Callable[[Index, Index], None] | None = None,
    ) -> None:
        operands, rank = self._operands, len(self._shape)
        left = operands.pointer(self._left) + self._in_batch(self._left, batch)
        stride = operands.extent(self._tiles.panel_stride)
        right = operands.pointer(self._right) + self._in_batch(self._right, batch) + panel * stride
        extents = (operands.schedule.depth, self._left.strides[rank:], self._right.strides[rank:])
        loops = list(zip(*map(operands.extents, extents), strict=True)) or [(1, 0, 0)]

        def pointers(top: Index) -> tuple[Pointer, ...]:
            return left, self._left_rows + top, right, sums(top)

        self._sweep(count * len(self._members), heights, loops, stride, pointers, after, before)

    def _sweep(
        self,
        count: Index,
        heights: list[int],
        loops: Sequence[tuple[Index, ...]],
        next_panel: Index,
        pointers: Callable[[Index], tuple[Pointer, ...]],
        after: Callable[[Index, Index], None] | None = None,
        before: Callable[[Index, Index], None] | None = None,
    ) -> None:
        """Tiles down a panel. `pointers(top)` are a tile's first arguments. The others take its `top` and `height`."""
        code, depth = self._code, product_of([loop[0] for loop in loops])
        # Each tile prefetches its share of the next panel.
        step = (
            smaller(_ceil_div(self._width * self._height, larger(count, 1)), self._width)
            if self._tiles.prefetches
            else 0
        )
        ahead = code.variable(next_panel)

        def tile(top: Index, height: Index) -> None:
            if before:
                before(top, height)
            self._multiply(height, heights, loops, pointers(top), [ahead.get(), step])
            ahead.set(ahead.get() + step * depth)
            if after:
                after(top, height)

        if isinstance(count, int) and count <= self._height:
            tile(0, count)
            return
        done = code.variable(0)
        with code.repeat(lambda: done.get() < count):
            top = done.get()
            tile(top, height := self._next_height(count - top) if heights[1:] else heights[0])
            done.set(top + height)

    def _multiply(
        self,
        height: Index,
        heights: list[int],
        loops: Sequence[tuple[Index, ...]],
        pointers: Sequence[Pointer],
        ahead: list[Index],
    ) -> None:
        dynamic = [x for loop in loops for x in loop if not isinstance(x, int)]
        depth = tuple(tuple(x if isinstance(x, int) else Parameter(0) for x in loop) for loop in loops)
        prefetches = self._tiles.prefetches and heights[0] > 2
        tile = Tile(pointers[0].dtype, pointers[2].dtype, heights[0], self._tiles.registers, depth, prefetches)  # type: ignore[arg-type]
        self._code.branch(
            height == heights[0] if heights[1:] else True,
            lambda: self._code.call(self._name_of(tile), *pointers, *ahead, *dynamic),
            lambda: self._multiply(height, heights[1:], loops, pointers, ahead),
        )

    def _finish(self, batch: Sequence[Index], top: Index, height: Index, start: Index) -> None:
        code, operands, columns, axis = self._code, self._operands, self._shape[-1], len(self._shape) - 1
        windows = operands.schedule.windows
        length = len(operands.schedule.body) + (len(windows.term) if windows else 0)
        lanes = self._width if length <= _LONGEST_WIDE_BODY and isinstance(columns, int) else self._lanes

        def vector(row: Index, column: Index, lanes: int) -> None:
            def place(access: Access, member: tuple[int, ...] = self._members[0]) -> Index:
                strides = access.strides[self._rows]
                in_row = self._tables[strides][top + row] if any(stride != 0 for stride in strides) else 0
                in_panel = dot([start + column], [operands.extent(access.strides[axis])])
                return self._in_batch(access, batch) + in_row + self._in_window(access, member) + in_panel

            sums = self._sums + (row * len(self._members) * self._width + column)
            totals = [(sums + number * self._width).load(lanes) for number in range(len(self._members))]
            if windows:
                terms = (
                    operands.evaluate(windows.term, functools.partial(place, member=member), axis, lanes, total)[-1]
                    for member, total in zip(self._members, totals, strict=True)
                )
                totals = [functools.reduce(functools.partial(elementwise.combine, code, windows.function), terms)]
            operands.finish(place, axis, lanes, totals[0])

        def rows(count: Index) -> None:
            with code.loop(0, height) as row:
                strips(code, 0, count, strip_widths(count, lanes), functools.partial(vector, row))

        if not isinstance(columns, int):
            rows(smaller(columns - start, self._width))
        else:
            is_whole = True if columns % self._width == 0 else columns > self._width and start + self._width <= columns
            code.branch(is_whole, lambda: rows(self._width), lambda: rows(columns % self._width))

    def _in_window(self, access: Access, member: Sequence[int]) -> Index:
        return dot(member, self._operands.extents(access.strides[self._window]))

    def _in_batch(self, access: Access, batch: Sequence[Index]) -> Index:
        return dot(batch, self._operands.extents(access.strides[self._batch]))


def product_of(counts: Sequence[Index]) -> Index:
    return functools.reduce(lambda a, b: a * b, counts, 1)


def _ceil_div(count: Index, size: Index) -> Index:
    return (count + size - 1) // size


def unravelled(flat: Index, shape: Sequence[Index]) -> list[Index]:
    indices: list[Index] = []
    for size in reversed(shape[1:]):
        outer = flat // size
        indices.append(0 if isinstance(size, int) and size == 1 else flat - outer * size)
        flat = outer
    return [flat, *reversed(indices)] if shape else []
