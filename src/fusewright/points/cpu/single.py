"""One query at a time against every point: for too few queries to fill a packet, and for a very large `k`.

A query's best points so far are a heap, worst on top, in the place where its answer goes. Where it wants a large share
of the points, a radix sort of them all is quicker.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from fusewright.core.kernel import Kernel
from fusewright.core.language import (
    Array,
    convert,
    inline,
    lane_bits,
    local,
    native,
    parallel_queue,
    recast,
    reshape,
    share,
)
from fusewright.core.placeholders import scratch
from fusewright.core.plans import Plan
from fusewright.points.cpu.clouds import Matches, Search, is_finite, leave_unmatched, points_of, shares_for
from fusewright.points.cpu.metric import term
from fusewright.points.cpu.ordering import INDEX_BITS, INDEX_MASK, radix_sort
from fusewright.points.cpu.ranking import Method, beats

TOGETHER = 4  # points measured at once, to hide the latency of adding


class _Method(NamedTuple):
    dims: int
    norm: int
    k: int
    rank: Callable[..., int]  # writes the nearest points in order, and returns how many there are


def plan_single(plan: Plan, searches: tuple[Search, Search], method: Method, workers: int, sorts: bool) -> None:
    size = max(search.targets.points.shape[1] for search in searches) if sorts else 0
    how = _Method(method.dims, method.norm, int(method.k), _by_sorting if sorts else _by_heap)
    plan.launch(_search_singly, shares_for(workers), searches, how, scratch(torch.int64, workers, 3, size))


@Kernel
def _search_singly(shares: int, searches: tuple[Search, Search], method: _Method, room: Array) -> None:
    parallel_queue(room.shape[0], 2 * shares, _search_share, shares, searches, method, room)


@native
def _search_share(
    worker: int, item: int, shares: int, searches: tuple[Search, Search], method: _Method, room: Array
) -> None:
    queries, targets, matches = searches[0] if item < shares else searches[1]
    size, dims, k = queries.points.shape[1], method.dims, method.k
    first, last = share(matches.distances.shape[0] * size, item % shares, shares)
    for cloud in range(first // max(size, 1), (last + size - 1) // max(size, 1)):
        source, target = points_of(queries, cloud, dims), points_of(targets, cloud, dims)
        for query in range(max(first - cloud * size, 0), min(last - cloud * size, size)):
            start, found, filler = query * k, 0, 0.0 if query >= source.shape[0] else np.nan
            if query < source.shape[0] and is_finite(source, query, dims):
                answer = Matches(matches.distances[cloud, start:], matches.indices[cloud, start:])
                found, filler = method.rank(source[query], target, answer, method, room[worker]), np.inf
            leave_unmatched(matches, cloud, start + found, start + k, filler)


@inline
def _measure(sums: Array, query: Array, points: Array, start: int, method: _Method) -> None:
    """The last point fills a short group."""
    last = points.shape[0] - 1
    for row in range(TOGETHER):
        sums[row] = term(query[0] - points[min(start + row, last), 0], method.norm)
    for axis in range(1, method.dims):
        for row in range(TOGETHER):
            sums[row] += term(query[axis] - points[min(start + row, last), axis], method.norm)


@inline
def _by_sorting(query: Array, points: Array, answer: Matches, method: _Method, room: Array) -> int:
    """Distances aren't negative, so their bits sort as they do. The sort is stable, so ties stay in index order."""
    count, sums, held, words = points.shape[0], local(points, TOGETHER), 0, lane_bits(points) // 32
    entries, distances = room[0], reshape(recast(points, room[2]), count)
    for start in range(0, count, TOGETHER):
        _measure(sums, query, points, start, method)
        for point in range(start, min(start + TOGETHER, count)):
            distances[point], entries[held] = sums[point - start], point
            held += sums[point - start] < np.inf or is_finite(points, point, method.dims)
    bits = reshape(recast(np.int32, room[2]), count, words)
    for word in range(words if held else 0):
        for place in range(held):
            point = entries[place] & INDEX_MASK
            entries[place] = np.int64(bits[point, word]) << INDEX_BITS | point
        radix_sort(entries[:held], room[1], 32)
    for place in range(min(held, method.k)):
        point = entries[place] & INDEX_MASK
        answer.distances[place], answer.indices[place] = distances[point], point
    return min(held, method.k)


@inline
def _by_heap(query: Array, points: Array, answer: Matches, method: _Method, room: Array) -> int:
    (distances, indices), count, sums, held, k = answer, points.shape[0], local(points, TOGETHER), 0, method.k
    if k == 1:  # a heap of one fits in registers, and has no branch to mispredict
        least, nearest = convert(points, np.inf), -1
        for start in range(0, count, TOGETHER):
            _measure(sums, query, points, start, method)
            for row in range(TOGETHER):
                least, nearest = (sums[row], start + row) if sums[row] < least else (least, nearest)
        if nearest >= 0:
            distances[0], indices[0] = least, nearest
            return 1
    for start in range(0, count, TOGETHER):
        _measure(sums, query, points, start, method)
        for point in range(start, min(start + TOGETHER, count)):
            distance = sums[point - start]
            if held == k:
                if distance < distances[0]:
                    _replace_worst(distances, indices, k, distance, point)
            elif distance < np.inf or is_finite(points, point, method.dims):
                _rise(distances, indices, held, distance, point)
                held += 1
    for last in range(held - 1, 0, -1):
        distance, index = distances[last], indices[last]
        distances[last], indices[last] = distances[0], indices[0]
        _replace_worst(distances, indices, last, distance, index)
    return held


@inline
def _replace_worst(distances: Array, indices: Array, size: int, distance: float, index: int) -> None:
    """Most entries belong near the bottom, so the gap sinks all the way, without a branch, and the entry rises."""
    gap = 0
    while 2 * gap + 1 < size:
        left, right = 2 * gap + 1, min(2 * gap + 2, size - 1)
        worse = left + beats(distances[left], indices[left], distances[right], indices[right])
        distances[gap], indices[gap], gap = distances[worse], indices[worse], worse
    _rise(distances, indices, gap, distance, index)


@inline
def _rise(distances: Array, indices: Array, gap: int, distance: float, index: int) -> None:
    while gap > 0:
        parent = (gap - 1) >> 1
        if not beats(distances[parent], indices[parent], distance, index):
            break
        distances[gap], indices[gap], gap = distances[parent], indices[parent], parent
    distances[gap], indices[gap] = distance, index
