"""Chooses each nest's loops: their order, its axis of vectors or shape of tiles, and its weights' layout."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.elementwise import OF_FLOATS
from fusewright.compiler.graph.sizes import Size, estimate
from fusewright.compiler.native import views, winograd
from fusewright.compiler.native.program import Nest
from fusewright.compiler.native.schedules import (
    FETCHING_ROWS,
    TICKS_PER_CYCLE,
    Access,
    Cells,
    Expression,
    Extent,
    Instruction,
    Pairing,
    Parameter,
    Schedule,
    Tiles,
    Vectors,
    Windows,
)
from fusewright.compiler.native.terms import Term
from fusewright.compiler.native.views import Buffer, View
from fusewright.core.target import TARGET
from fusewright.linalg.tile import PANEL, tile_rows
from fusewright.linalg.weights import in_panels

_CYCLES_PER_THREAD = 12_000  # less doesn't repay waking a thread, and moving its results to the next reader's cache
_CYCLES_PER_FUNCTION = 8  # a vector of exp, tanh and the like
_CYCLES_ACROSS_LANES = 8
_WIDE = 4  # registers of running totals, to cover the latency of adding to each
_BLOCK_TILES = range(4, 33)  # fewer don't repay fetching a panel, and more would only unbalance the threads
_LEAST_DEPTH_TO_PREFETCH = 32  # a shorter sum would end before the lines came
_POOLED_TILES = 16  # in a block whose totals all wait on the stack


class Call(NamedTuple):
    schedule: Schedule
    pointers: list[tuple[Buffer, Size]]
    parameters: list[Size]
    ticks: Size  # its time, roughly


class Scheduler:
    def __init__(self) -> None:
        self._layouts: dict[Any, View] = {}  # a weight that several nests use alike is laid out once

    def schedule(self, original: Nest) -> Call:
        nest = _padded_to_depth(original)
        loops, cycles, transformed = self._tile(nest) if nest.is_product else (*self._vectorise(nest), None)
        counts, grain = list(nest.target.shape), max(1, int(_CYCLES_PER_THREAD / cycles))
        if isinstance(loops, Tiles):
            rows = slice(loops.batch_axes, -1 - len(nest.depth))
            counts[rows] = [sizes.maximum(sizes.product(counts[rows]), FETCHING_ROWS)]
        steps = sizes.product(counts)
        is_small = isinstance(steps, int) and steps < 2 * grain
        is_alone = is_small or nest.displacement
        schedule, pointers, parameters = _abstracted(nest, loops, None if is_alone else grain, transformed)
        return Call(schedule, pointers, parameters, steps * max(1, round(cycles * TICKS_PER_CYCLE)))

    def _vectorise(self, nest: Nest) -> tuple[Vectors, float]:
        rank, shape = len(nest.target.shape) - len(nest.depth), nest.target.shape
        outer = list(range(rank)) if nest.displacement else _by_stride(nest.target, range(rank))
        data = [view for view in nest.summand.views() if view.tensor() is None] if nest.summand else []
        inner = _by_stride(data[0], range(rank, len(shape))) if data else list(range(rank, len(shape)))
        self._lay_out(nest, outer + inner)
        _merge(nest, [outer], inner)

        rank, shape = len(nest.target.shape) - len(nest.depth), nest.target.shape
        lanes = TARGET.vector_bytes // max(
            4, *(term.dtype.itemsize for term in nest.terms() if term is not nest.displacement)
        )
        axes = [axis for axis in range(len(shape)) if not nest.displacement or nest.target.strides[axis] != 0]
        axis = min(reversed(axes), key=lambda axis: _cycles(nest, axis, lanes), default=None)
        if axis is None:
            return Vectors(0, 1), 1
        cycles, order = _cycles(nest, axis, lanes), [other for other in range(len(shape)) if other != axis]
        self._lay_out(nest, [*order, axis])
        if nest.summand and isinstance(shape[axis], int) and len(nest.summand.parts()) <= _CYCLES_PER_FUNCTION:
            lanes *= _WIDE if axis < rank or estimate(shape[axis]) >= 2 * _WIDE * lanes else 1
        return Vectors(axis, lanes), cycles

    def _lay_out(self, nest: Nest, order: list[int]) -> None:
        nest.body = nest.body.rebuilt(lambda part: self._laid_out(part, order))
        if nest.pooling:
            term = nest.pooling.term.rebuilt(lambda part: self._laid_out(part, order))
            nest.pooling = nest.pooling._replace(term=term)
        if nest.summand and not nest.is_product:
            nest.summand = nest.summand.rebuilt(lambda part: self._laid_out(part, order))

    def _laid_out(self, term: Term, order: list[int]) -> Term:
        """A constant can take whichever layout its reader likes, unless indices point into it."""
        view = term.view
        data = view.tensor() if view and term.operation == "read" else None
        if view is None or data is None or data.permute(order).is_contiguous():
            return term
        key = view.buffer, view.offset, data.shape, view.strides, *order
        if key not in self._layouts:
            restored = sorted(range(len(order)), key=order.__getitem__)
            self._layouts[key] = views.of_tensor(data.permute(order).contiguous().permute(restored))
        return replace(term, view=replace(self._layouts[key], shape=view.shape))

    def _tile(self, nest: Nest) -> tuple[Tiles, float, View | None]:
        """The last result is the weights that the nest's `winograd` needs."""
        assert nest.summand
        rank, shape = len(nest.target.shape) - len(nest.depth), nest.target.shape
        left, right = _factors(nest)
        window = list(range(rank - 1 - (nest.pooling.axes if nest.pooling else 0), rank - 1))
        outer = _by_stride(left, range(rank - 1 - len(window)))
        batch, rows = ([axis for axis in outer if (right.strides[axis] == 0) == is_row] for is_row in (False, True))
        inner, weight = _by_stride(left, range(rank, len(shape))), right.tensor()
        count, columns = sizes.product(views.picked(shape, rows + window)), shape[rank - 1]
        dtype, depth = nest.summand.dtype, estimate(sizes.product(nest.depth))
        packed_width = right.buffer.panel_width if right.buffer else 0
        registers = packed_width // TARGET.lanes(dtype) or tile_registers(count, columns, TARGET.lanes(dtype))
        width = registers * TARGET.lanes(dtype)
        panel_stride: Size = width * sizes.product(nest.depth) if packed_width else width
        transformed = None

        if weight is not None:
            order = [*batch, *rows, *window, *inner, rank - 1]
            key = right.buffer, right.offset, weight.shape, right.strides, *order, width
            whole = weight.permute(order).expand(*[-1] * (len(order) - 1), estimate(columns))
            if key not in self._layouts:
                self._layouts[key] = views.of_tensor(in_panels(whole, len(inner), width).contiguous())
            if nest.winograd:
                taps = tuple(order.index(pairing.taps) for pairing in nest.winograd.pairings)
                if (key, taps) not in self._layouts:
                    factors = in_panels(winograd.transformed(whole, taps), 1, width)
                    self._layouts[key, taps] = views.of_tensor(factors.contiguous())
                transformed = self._layouts[key, taps]
            packed = self._layouts[key]
            strides = list(packed.strides)
            panel_stride = strides.pop(rank - 1)
            right = views.strided(packed.buffer, 0, shape, [strides[order.index(axis)] for axis in range(len(shape))])
            nest.summand = replace(
                nest.summand, operands=(nest.summand.operands[0], replace(nest.summand.operands[1], view=right))
            )
        self._lay_out(nest, [*batch, *rows, *window, *range(rank - 1, len(shape))])
        if nest.winograd:
            batch_axes, order = 0, [axis for axis in (*rows, *window, rank - 1, *inner) if shape[axis] != 1]
            nest.change_views(lambda view: view.permuted(order))
            nest.depth = views.picked(shape, (axis for axis in order if axis >= rank))
            pairings = (Pairing(order.index(a), order.index(b), step) for a, b, step in nest.winograd.pairings)
            nest.winograd = nest.winograd._replace(pairings=tuple(pairings))
        else:
            batch_axes = _merge(nest, [batch, rows, *([axis] for axis in window), [rank - 1]], inner)[0]

        height = tile_rows(registers, dtype)
        fitting = TARGET.l2_bytes // 4 // (depth * dtype.itemsize * height)
        tiles, in_window = (
            min(max(fitting, _BLOCK_TILES[0]), _BLOCK_TILES[-1]),
            math.prod(map(estimate, views.picked(shape, window))),
        )
        if nest.winograd:
            block_rows = (nest.winograd.layout.cells << nest.winograd.layout.rank) // in_window
        else:
            block_rows = height * (max(min(tiles, _POOLED_TILES) // in_window, 1) if window else tiles)
        itemsize = dtype.itemsize * bool(packed_width) if weight is None else weight.itemsize
        prefetches = depth * estimate(columns) * itemsize > TARGET.l2_bytes // 2
        loops = Tiles(batch_axes, registers, block_rows, panel_stride, prefetches, depth >= _LEAST_DEPTH_TO_PREFETCH)  # type: ignore[arg-type]
        return loops, 1 / (2 * TARGET.lanes(dtype)), transformed


def tile_registers(rows: Size, columns: Size, lanes: int) -> int:
    """The width of tile that takes the fewest cycles, its padding included."""

    def cycles(registers: int) -> float:
        height = min(estimate(rows), tile_rows(registers))
        loads, sums = height + registers, height * registers
        # The weights come from the second-level cache, which gives about one vector in two cycles.
        per_step = max(sums / 2, loads / 2 * 1.1, registers * 2)
        return -(-estimate(columns) // (registers * lanes)) * (per_step + 0.1) / max(height, 1)

    return min(range(1, PANEL + 1), key=cycles)


def _factors(nest: Nest) -> list[View]:
    assert nest.summand
    return [factor.view for factor in nest.summand.operands if factor.view]


def _padded_to_depth(nest: Nest) -> Nest:
    """A copy in which every view has the depth's axes too."""

    def padded(view: View) -> View:
        return replace(view, shape=view.shape + nest.depth, strides=view.strides + (0,) * len(nest.depth))

    pooling = nest.pooling and nest.pooling._replace(term=nest.pooling.term.through(padded))
    return replace(nest, target=padded(nest.target), body=nest.body.through(padded), pooling=pooling)


def _by_stride(view: View, axes: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(estimate(view.strides[axis])))


def _merge(nest: Nest, groups: list[list[int]], depth: list[int]) -> list[int]:
    """Puts the axes in this order, and joins neighbours in a group where all views allow. Gives the groups' sizes."""
    shape = nest.target.shape
    strides = list({view.strides for term in nest.terms() for view in term.views()} | {nest.target.strides})
    runs = [views.merged_axes(shape, strides, group) for group in (*groups, depth)]
    every = [run for group in runs for run in group]
    merged = tuple(length for _, length in every)
    nest.change_views(
        lambda view: replace(view, shape=merged, strides=tuple(view.strides[run[-1]] for run, _ in every))
    )
    nest.depth = tuple(length for _, length in runs[-1])
    return [len(group) for group in runs]


def _cycles(nest: Nest, axis: int, lanes: int) -> float:
    """Roughly, for one step of the innermost loop if it were scalar, with vectors along this axis."""
    length, depth = estimate(nest.target.shape[axis]), max(1, estimate(sizes.product(nest.depth)))
    used = max(1, length) / -(-max(1, length) // lanes)

    def of_access(view: View, is_store: bool = False) -> float:
        stride = view.strides[axis]
        if stride in (0, 1) or view.tensor() is not None:
            return 0.5
        if not isinstance(stride, int) and estimate(stride) <= 2:  # perhaps a broadcast
            return 1
        return 2 if not is_store and stride in (-1, 2, 3) else min(length, lanes)

    def of_term(term: Term) -> float:
        cycles = 0.0
        for part in term.parts():
            if part.operation == "lookup" and any(view.strides[axis] != 0 for view in part.operands[0].views()):
                cycles += 2 * lanes
            elif part.view and part.view.buffer:
                cycles += of_access(part.view)
            else:
                cycles += _CYCLES_PER_FUNCTION if part.operation in (*OF_FLOATS, "pow") else 0.4
        return cycles

    after = of_term(nest.body) + of_access(nest.target, is_store=True) + 0.5
    if not nest.summand:
        return after / used
    is_across = axis >= len(nest.target.shape) - len(nest.depth)
    return (of_term(nest.summand) + 0.5) / used + (after + _CYCLES_ACROSS_LANES if is_across else after / used) / depth


def _abstracted(
    nest: Nest, loops: Vectors | Tiles, grain: int | None, transformed: View | None
) -> tuple[Schedule, list[Any], list[Size]]:
    pointers: dict[tuple[Buffer, Size], int] = {}
    parameters: dict[Size, int] = {}

    def extent(size: Size) -> Extent:
        return size if isinstance(size, int) else Parameter(parameters.setdefault(size, len(parameters)))

    @functools.cache
    def access(view: View) -> Access:
        strides = tuple(map(extent, view.strides))
        if view.buffer is None:
            return Access(None, extent(view.offset), strides)
        return Access(pointers.setdefault((view.buffer, view.offset), len(pointers)), 0, strides)

    def expression(term: Term | None) -> Expression:
        numbers: dict[Instruction, int] = {}
        positions: dict[Term, int] = {}
        for part in term.parts() if term else ():
            operands = tuple(positions[operand] for operand in part.operands)
            # As text, a literal keeps -0.0 apart from 0.0.
            detail = (
                repr(float(part.detail))
                if part.operation == "literal" and part.dtype.is_floating_point
                else part.detail
            )
            instruction = Instruction(
                part.operation, part.dtype, operands, access(part.view) if part.view else None, detail
            )
            positions[part] = numbers.setdefault(instruction, len(numbers))
        return tuple(numbers)

    target, rank = access(nest.target), len(nest.target.shape) - len(nest.depth)
    body, summand, displacement = map(expression, (nest.body, nest.summand, nest.displacement))
    shape = tuple(map(extent, nest.target.shape))
    if isinstance(loops, Tiles):
        loops = loops._replace(panel_stride=extent(loops.panel_stride))  # type: ignore[arg-type]
    windows = cells = None
    if nest.pooling:
        windows = Windows(nest.pooling.function, expression(nest.pooling.term), nest.pooling.axes)
    if nest.winograd and transformed:
        pairings, cost, fewest, layout, scratch = nest.winograd
        cells = Cells(pairings, cost, fewest, layout, access(scratch), access(transformed))
    dtypes: tuple[torch.dtype, ...] = tuple(buffer.dtype for buffer, _ in pointers)
    schedule = Schedule(
        dtypes,
        len(parameters),
        shape[:rank],
        shape[rank:],
        target,
        body,
        nest.function,
        summand,
        displacement,
        loops,
        grain,
        windows,
        cells,
    )
    return schedule, list(pointers), list(parameters)
