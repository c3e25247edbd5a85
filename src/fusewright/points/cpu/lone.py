"""Each query walks the tree alone, and one vector measures a leaf or a node.

This serves where queries would share little in a packet: they are far apart, or each wants many points, or a ball's.
"""

from typing import NamedTuple

import numpy as np

from fusewright.core.kernel import Kernel
from fusewright.core.language import (
    Array,
    Const,
    Vector,
    ceil_div,
    convert,
    full,
    inline,
    lane_numbers,
    leading_bits,
    load,
    local,
    lowest_bit,
    mask_bits,
    min_lanes,
    native,
    parallel_queue,
    prefetch,
    square_root,
    store,
    where,
)
from fusewright.core.placeholders import scratch
from fusewright.core.plans import Plan
from fusewright.points.cpu.clouds import Matches, Search, is_finite, leave_unmatched, points_of, specialised
from fusewright.points.cpu.hits import Hits, crowded, hits_of, scratch_hits, thin, write_best
from fusewright.points.cpu.metric import NO_POINT, PACKET, to_boxes, to_leaf
from fusewright.points.cpu.ranking import beats
from fusewright.points.cpu.tree import Forest, Tree, first_leaf, tree_of
from fusewright.points.cpu.walk import DEEPEST, SLOT_BITS, VISITED

_LONGEST_RUN = 256  # queries to a work item
_RUNS_PER_THREAD = 4
_GUESS_MARGIN = 4.0  # in standard deviations of the count in a ball: more gathers more, and less repeats more walks


class Wanted(NamedTuple):
    """The best `k` of the points that beat a `limit` and an index."""

    k: int
    norm: int
    limit: float = np.inf
    limit_index: int = NO_POINT  # -1 leaves out the points at the limit
    by_index: bool = False  # the best are those with the lowest indices


class _Walks(NamedTuple):
    search: Search
    order: Forest  # of the queries, so that each finds the last one's leaves in the cache; or of no clouds
    targets: Forest
    hits: Hits  # a row for each worker
    run: int


def plan_lone_walks(
    plan: Plan, search: Search, order: Forest | None, targets: Forest, wanted: Wanted, workers: int
) -> None:
    (batch, size, dims), dtype = search.queries.points.shape, search.queries.points.dtype
    run = max(1, min(_LONGEST_RUN, batch * size // (1 if workers == 1 else workers * _RUNS_PER_THREAD)))
    hits = scratch_hits(dtype, workers, wanted.k)
    walks = _Walks(search, order or Forest(scratch(dtype, 0, 0), size), targets, hits, run)
    plan.launch(_walk_all, walks, wanted._replace(norm=Const(wanted.norm)), specialised(dims))


@Kernel
def _walk_all(walks: _Walks, wanted: Wanted, dims: int) -> None:
    items = walks.search.matches.distances.shape[0] * ceil_div(walks.order.capacity, walks.run)
    parallel_queue(walks.hits.keys.shape[0], items, _walk_run, walks, wanted, dims)


@native
def _walk_run(worker: int, item: int, walks: _Walks, wanted: Wanted, dims: int) -> None:
    (queries, _, matches), order, k = walks.search, walks.order, wanted.k
    runs = ceil_div(order.capacity, walks.run)
    cloud, first = item // runs, item % runs * walks.run
    last, points = min(first + walks.run, order.capacity), points_of(queries, cloud, dims)
    tree, hits = tree_of(walks.targets, cloud, dims), hits_of(walks.hits, worker)
    for query in range(first, last):
        if query >= points.shape[0] or not is_finite(points, query, dims):
            leave_unmatched(matches, cloud, query * k, query * k + k, np.nan if query < points.shape[0] else 0.0)

    # A query's last neighbour is seldom much farther than the previous query's. A walk that finds too few is repeated.
    guesses, guess = k > 1 and wanted.limit == np.inf and not wanted.by_index, wanted.limit
    margin = 1 + _GUESS_MARGIN / square_root(convert(np.float64, k))
    is_sorted = order.memory.shape[0] > 0
    source = tree_of(order, cloud, dims) if is_sorted else tree
    count = source.sizes[1] if is_sorted else points.shape[0]
    for place in range(first, min(last, count)):
        query = place
        if is_sorted:
            query, ahead = source.indices[place // PACKET, place % PACKET], min(place + 2, count - 1)
            upcoming = source.indices[ahead // PACKET, ahead % PACKET]
            prefetch(points[upcoming], 0)
            prefetch(matches.distances[cloud], upcoming * k)
            prefetch(matches.indices[cloud], upcoming * k)
        if is_sorted or is_finite(points, query, dims):
            row = Matches(matches.distances[cloud, query * k :], matches.indices[cloud, query * k :])
            for limit in (guess, wanted.limit):
                _walk(points[query], tree, hits, row, limit, wanted, dims)
                if limit == wanted.limit or row.indices[k - 1] >= 0:
                    break
            guess = row.distances[k - 1] * margin if guesses else wanted.limit


@inline
def _walk(point: Array, tree: Tree, hits: Hits, row: Matches, limit: float, wanted: Wanted, dims: int) -> None:
    """Depth first, and the most promising child first."""
    bounds, pending = local(point, DEEPEST, PACKET), local(np.int32, DEEPEST, PACKET)
    leaves, is_nearest = first_leaf(tree.sizes[1]), wanted.k == 1 and not wanted.by_index
    worst, worst_index = convert(point, limit), NO_POINT if wanted.by_index else wanted.limit_index
    node, depth, count, reach = 0, 0, 0, VISITED - 1
    enough = wanted.k if limit == np.inf else crowded(wanted.k)  # without a limit, any bound is a gain
    order = _enter(point, tree, 0, bounds[0], worst, worst_index, wanted, dims)
    while True:
        if not mask_bits(order <= reach):
            if depth == 0:
                break
            node, depth = (node - 1) // PACKET, depth - 1
            order = load(pending[depth], 0, PACKET)
            continue
        best = min_lanes(order)
        order, slot = where(order == best, VISITED, order), best & SLOT_BITS
        if not _admits(bounds[depth, slot], tree.lowest[node, slot], worst, worst_index, wanted):
            continue
        child = node * PACKET + 1 + slot
        if child < leaves:
            store(pending[depth], 0, order)
            node, depth = child, depth + 1
            order = _enter(point, tree, node, bounds[depth], worst, worst_index, wanted, dims)
            continue

        distances, indices = (
            to_leaf(point, tree.points[child - leaves], dims, wanted.norm),
            tree.indices[child - leaves],
        )
        if is_nearest:
            # In a large tree the misses would come one after another: this leaf's indices, and then the next leaf.
            prefetch(indices, 0)
            _prefetch_leaf(tree, child - leaves - slot + (min_lanes(order) & SLOT_BITS), dims)
            least = min_lanes(distances)
            index = indices[lowest_bit(mask_bits(distances == least))]
            if not beats(least, index, worst, worst_index):
                continue
            worst, worst_index, count = least, index, 1
        else:
            slots = mask_bits(_admits(distances, load(indices, 0, PACKET), worst, worst_index, wanted))
            slots &= (1 << min(PACKET, tree.sizes[1] - (child - leaves) * PACKET)) - 1
            count = _gather(hits, count, distances, indices, slots, wanted)
            if count < enough:
                continue
            (count, key, index), enough = thin(hits, count, wanted.k), crowded(wanted.k)
            if wanted.by_index:  # a large index may have been rounded down to its key
                worst_index = min(worst_index, convert(np.int64, key * (1 + 2.0**-22)) + 1)
            elif beats(key, index, worst, worst_index):
                worst, worst_index = key, index
        last = _visiting_keys(full(point, worst, 1), full(np.int32, worst_index, 1), wanted)
        reach = min(min_lanes(last) | SLOT_BITS, VISITED - 1)

    if is_nearest:
        row.distances[0], row.indices[0] = worst if count else np.inf, worst_index if count else -1
    else:
        write_best(hits, count, row, wanted.k)


@inline
def _prefetch_leaf(tree: Tree, leaf: int, dims: int) -> None:
    """It need not exist."""
    for axis in range(dims):
        prefetch(tree.points[leaf, axis], 0)
    prefetch(tree.indices[leaf], 0)


@inline
def _admits(distance: Vector, index: Vector, worst: float, worst_index: int, wanted: Wanted) -> Vector:
    """Whether points, or the best that boxes may hold, belong in the answer."""
    if wanted.by_index:
        return (distance < worst) & (index < worst_index)
    return beats(distance, index, worst, worst_index)


@inline
def _visiting_keys(distances: Vector, indices: Vector, wanted: Wanted) -> Vector:
    return indices >> 1 if wanted.by_index else leading_bits(distances)


@inline
def _enter(
    point: Array, tree: Tree, node: int, bounds: Array, worst: float, worst_index: int, wanted: Wanted, dims: int
) -> Vector:
    """The order in which to visit a node's children, with the slot in the last bits: one minimum finds both."""
    bound, lowest = to_boxes(point, tree.boxes[node], dims, wanted.norm), load(tree.lowest[node], 0, PACKET)
    store(bounds, 0, bound)
    order = _visiting_keys(bound, lowest, wanted) & ~SLOT_BITS | lane_numbers(PACKET)
    return where(_admits(bound, lowest, worst, worst_index, wanted), order, VISITED)


@inline
def _gather(hits: Hits, count: int, distances: Vector, indices: Array, slots: int, wanted: Wanted) -> int:
    measured = local(hits.keys, 2, PACKET)
    store(measured[0], 0, convert(hits.keys, load(indices, 0, PACKET)) if wanted.by_index else distances)
    store(measured[1], 0, distances)
    while slots:
        slot, slots = lowest_bit(slots), slots & slots - 1
        hits.keys[count], hits.distances[count], hits.indices[count] = (
            measured[0, slot],
            measured[1, slot],
            indices[slot],
        )
        count += 1
    return count
