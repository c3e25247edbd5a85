"""Many coordinates: a matrix product screens the targets, and only those that it can't rule out are measured.

`bounds` makes true lower bounds of it, so the answer is the exact search's, to the bit.
"""

from typing import NamedTuple

import numpy as np
import torch

from fusewright.core.kernel import Kernel
from fusewright.core.language import (
    Array,
    ceil_div,
    convert,
    full,
    inline,
    lane_numbers,
    load,
    load_clipped,
    local,
    lowest_bit,
    mask_bits,
    min_lanes,
    minimum,
    native,
    parallel_queue,
    reshape,
    store,
    store_clipped,
    where,
)
from fusewright.core.placeholders import scratch
from fusewright.core.plans import Plan
from fusewright.points.cpu.bounds import MOST_TILES, ROWS, WIDTH, Rounded, bound_tile, round_point, shrinkage
from fusewright.points.cpu.clouds import Matches, Search, is_finite, leave_unmatched, points_of
from fusewright.points.cpu.columns import QUAD, gather_columns
from fusewright.points.cpu.hits import Hits, crowded, hits_of, scratch_hits, thin, threshold, write_best
from fusewright.points.cpu.metric import NO_POINT, PACKET, term
from fusewright.points.cpu.ranking import beats

_COLUMNS = 2048  # targets whose bounds are held at once
_WAITING = 2 * PACKET  # chosen targets are measured a vector at a time
_CENTRE_SAMPLES = 64


class _Targets(NamedTuple):
    """Each has a row for every cloud."""

    centres: Array
    panels: Array  # (panels, depth, WIDTH)
    scales: Array
    floors: Array


class _Block(NamedTuple):
    """Each has a row for every query of every worker's block."""

    words: Array  # the rounded query. Targets pass through here too, on their way into a panel.
    scales: Array
    floors: Array
    bounds: Array  # on a stretch of the targets, without the query's own share; and then room for `_first_cut`
    worst: Array
    counts: Array  # (rows, 2): the hits, and the index that goes with `worst`
    hits: Hits


def plan_screen(plan: Plan, search: Search, k: int, workers: int) -> None:
    (batch, size, dims), dtype = search.targets.points.shape, search.targets.points.dtype
    padded, queries = ceil_div(size, WIDTH) * WIDTH, search.queries.points.shape[1]
    height = ROWS * max(1, min(MOST_TILES, ceil_div(queries, ROWS * ceil_div(workers, max(batch, 1)))))
    panels = scratch(torch.int32, batch, padded * _depth(dims))
    targets = _Targets(scratch(dtype, batch, dims), panels, *(scratch(dtype, batch, padded) for _ in range(2)))
    rows = workers * height
    words = scratch(torch.int32, workers * max(height, PACKET), ceil_div(dims, 2 * PACKET) * PACKET)
    scales, floors, worst = (scratch(dtype, rows) for _ in range(3))
    bounds, counts = scratch(dtype, rows, _COLUMNS + _groups(k) + PACKET), scratch(torch.int64, rows, 2)
    block = _Block(words, scales, floors, bounds, worst, counts, scratch_hits(dtype, rows, k))
    plan.launch(_screen, workers, search, targets, block, height, k, shrinkage(dims, dtype))


@inline
def _depth(dims: int) -> int:
    """The words of a point."""
    return ceil_div(dims, 2 * QUAD) * QUAD


@inline
def _groups(k: int) -> int:
    """So many that the best `k` seldom share one."""
    return min(ceil_div(3 * k, PACKET) * PACKET, _COLUMNS)


@Kernel
def _screen(workers: int, search: Search, targets: _Targets, block: _Block, height: int, k: int, shrink: float) -> None:
    batch, size, dims = search.queries.points.shape
    for cloud in range(batch):
        _find_centre(targets.centres[cloud], points_of(search.targets, cloud, dims))
    panels = targets.floors.shape[1] // WIDTH
    parallel_queue(workers, batch * panels, _pack_panel, search, targets, block.words, shrink)
    parallel_queue(workers, batch * ceil_div(size, height), _screen_block, search, targets, block, height, k, shrink)


@inline
def _find_centre(centre: Array, points: Array) -> None:
    """Only speed depends on it."""
    step, count = ceil_div(points.shape[0] + 1, _CENTRE_SAMPLES), 0
    for axis in range(centre.shape[0]):
        centre[axis] = 0
    for point in range(0, points.shape[0], step):
        if is_finite(points, point, centre.shape[0]):
            count += 1
            for axis in range(0, centre.shape[0], PACKET):
                mean = load_clipped(centre, axis, PACKET) * (1 - 1 / count)
                store_clipped(centre, axis, mean + load_clipped(points[point], axis, PACKET) * (1 / count))


@inline
def _panel(targets: _Targets, cloud: int, first: int) -> Rounded:
    depth = _depth(targets.centres.shape[1])
    words = reshape(targets.panels[cloud, first * depth :], depth, WIDTH)
    return Rounded(words, targets.scales[cloud, first:], targets.floors[cloud, first:])


@native
def _pack_panel(worker: int, item: int, search: Search, targets: _Targets, room: Array, shrink: float) -> None:
    panels, dims = targets.floors.shape[1] // WIDTH, targets.centres.shape[1]
    cloud, first = item // panels, item % panels * WIDTH
    points, panel = points_of(search.targets, cloud, dims), _panel(targets, cloud, first)
    words, rows, columns = room[worker * PACKET :], local(np.int32, PACKET), local(np.int32, QUAD, PACKET)
    store(rows, 0, lane_numbers(PACKET))
    for start in range(0, WIDTH if first < points.shape[0] else 0, PACKET):
        for row in range(min(PACKET, WIDTH)):
            point, centre = points[min(first + start + row, points.shape[0] - 1)], targets.centres[cloud]
            panel.scales[start + row], panel.floors[start + row] = round_point(words[row], point, centre, shrink)
        for step in range(0, panel.words.shape[0], QUAD):
            gather_columns(columns, words, rows, step, QUAD)
            for word in range(QUAD):
                store_clipped(panel.words[step + word], start, load(columns[word], 0, PACKET))


@native
def _screen_block(
    worker: int, item: int, search: Search, targets: _Targets, block: _Block, height: int, k: int, shrink: float
) -> None:
    (_, size, dims), matches, top = search.queries.points.shape, search.matches, worker * height
    blocks, centres = ceil_div(size, height), targets.centres
    cloud, first = item // blocks, item % blocks * height
    queries, points = points_of(search.queries, cloud, dims), points_of(search.targets, cloud, dims)
    count = max(0, min(height, queries.shape[0] - first))
    for row in range(top, top + ceil_div(count, ROWS) * ROWS):
        query = queries[first + min(row - top, count - 1)]
        block.scales[row], block.floors[row] = round_point(block.words[row], query, centres[cloud], shrink)
        block.worst[row], block.counts[row, 0], block.counts[row, 1] = np.inf, 0, NO_POINT

    for start in range(0, points.shape[0], _COLUMNS):
        stop = min(start + _COLUMNS, points.shape[0])
        for column in range(start, stop, WIDTH):
            panel = _panel(targets, cloud, column)
            for tile in range(ceil_div(count, ROWS)):
                row = top + tile * ROWS
                rounded = Rounded(block.words[row:], block.scales[row:], block.floors[row:])
                bound_tile(block.bounds[row:, column - start :], rounded, panel, tile)
        for row in range(count):
            if block.floors[top + row] > -np.inf or is_finite(queries, first + row, dims):
                _sift(block, top + row, queries[first + row], points[:stop], start, k)

    for query in range(first, first + count):
        row = top + query - first
        if block.floors[row] > -np.inf or is_finite(queries, query, dims):
            answer = Matches(matches.distances[cloud, query * k :], matches.indices[cloud, query * k :])
            write_best(hits_of(block.hits, row), block.counts[row, 0], answer, k)
        else:
            leave_unmatched(matches, cloud, query * k, query * k + k, np.nan)
    leave_unmatched(matches, cloud, (first + count) * k, min(first + height, size) * k, 0.0)


@native
def _sift(block: _Block, row: int, query: Array, points: Array, start: int, k: int) -> None:
    """Measure the points from `start` that may count. At first that is all, so the most promising go ahead."""
    bounds, count, chosen = block.bounds[row], points.shape[0] - start, local(np.int32, _WAITING)
    cut = _first_cut(bounds, count, k) if start == 0 else convert(bounds, np.nan)
    for turn in range(0 if start == 0 else 1, 2):
        waiting = 0
        for column in range(0, count, PACKET):
            own = load(bounds, column, PACKET)
            hopeless = (own <= cut) | (own + block.floors[row] > block.worst[row])
            slots = mask_bits(~hopeless if turn else own <= cut) & (1 << min(PACKET, count - column)) - 1
            while slots:
                chosen[waiting], waiting, slots = start + column + lowest_bit(slots), waiting + 1, slots & slots - 1
            if waiting >= PACKET:
                waiting -= PACKET
                _measure(block, row, query, points, chosen[waiting : waiting + PACKET], k)
        if waiting:
            _measure(block, row, query, points, chosen[:waiting], k)
        if turn == 0 and block.counts[row, 0] >= k:
            _tighten(block, row, k)


@inline
def _first_cut(bounds: Array, count: int, k: int) -> float:
    """A bound that a few more than `k` stay within, from the least of each group."""
    groups = _groups(k)
    if count < groups or groups < k:
        return convert(bounds, np.nan)
    least = bounds[_COLUMNS:]
    for group in range(0, groups, PACKET):
        lows = full(bounds, np.inf, PACKET)
        for column in range(group, count - PACKET + 1, groups):
            lows = minimum(load(bounds, column, PACKET), lows)
        store(least, group, lows)
    return min_lanes(load(least, 0, PACKET)) if k == 1 else threshold(least, groups, k)


@native
def _measure(block: _Block, row: int, query: Array, points: Array, chosen: Array, k: int) -> None:
    """Up to a vector of points, one to a lane, so that each sum runs in axis order."""
    rows, columns = local(np.int32, PACKET), local(query, QUAD, PACKET)
    total, dims = full(query, 0, PACKET), query.shape[0]
    store(rows, 0, where(lane_numbers(PACKET) < chosen.shape[0], load(chosen, 0, PACKET), chosen[0]))
    for axis in range(0, dims - QUAD + 1, QUAD):
        gather_columns(columns, points, rows, axis, QUAD)
        for column in range(QUAD):
            total += term(load(columns[column], 0, PACKET) - query[axis + column], 2)
    for axis in range(dims - dims % QUAD, dims):
        gather_columns(columns, points, rows, axis, 1)
        total += term(load(columns[0], 0, PACKET) - query[axis], 2)
    distances, hits, count = local(query, PACKET), hits_of(block.hits, row), block.counts[row, 0]
    store(distances, 0, total)
    for slot in range(chosen.shape[0]):
        distance, point = distances[slot], chosen[slot]
        hits.keys[count], hits.distances[count], hits.indices[count] = distance, distance, point
        if distance < np.inf or is_finite(points, point, dims):
            count += beats(distance, point, block.worst[row], block.counts[row, 1])
    block.counts[row, 0] = count
    if count >= crowded(k):
        _tighten(block, row, k)


@inline
def _tighten(block: _Block, row: int, k: int) -> None:
    hits = hits_of(block.hits, row)
    block.counts[row, 0], block.worst[row], block.counts[row, 1] = thin(hits, block.counts[row, 0], k)
