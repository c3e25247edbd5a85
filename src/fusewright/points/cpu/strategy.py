"""Which search is quickest for a call, and how many threads it can keep busy.

The costs are rough nanoseconds, measured with AVX-512. Only speed depends on them: all searches give the same bits.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

from fusewright.core.language import ceil_div
from fusewright.core.target import TARGET
from fusewright.points.cpu.bounds import ROWS
from fusewright.points.cpu.clouds import FEW_DIMS, MOST_TREE_DIMS
from fusewright.points.cpu.metric import PACKET
from fusewright.points.cpu.single import TOGETHER

Strategy: TypeAlias = Literal["single", "sort", "scan", "screen", "trees"]

_SCALAR_TERM = 0.35  # one coordinate of one pair
_HEAP_LEVEL = 3.5  # an entry moves one level in a heap
_RADIX_START, _RADIX = 4000, 8  # for the buckets of a query's sort, and for each point in it
_VECTOR_TERM = 0.4  # one coordinate of one point, against a packet
_PRODUCT_TERM = 0.011  # one coordinate of one pair, in a matrix product
_SIFT = 0.22  # one pair's bound is stored and compared
_MEASURE = 2.4  # one coordinate of a vector of points that passed the screen
_GATHER = 0.8  # a coordinate is copied into a packet or a leaf
_INSERTION = 1.2  # a point moves one place in a packet's ranking
_HIT = 12  # for each neighbour that a query gathers, thins out and sorts
_HIT_PAIR = 0.03  # sorting them is quadratic
_SCAN_START = 50
_SORT = 10  # for each point of a tree
_WALK = 200  # for a packet or a lone query, and in a packet again for every two neighbours that it wants
_NARROWING = max(1, 64 // TARGET.vector_bytes)  # registers to a packet, each of which a ranking must move
_LOOPED = 1.6  # a walk's slowdown where the loop over the axes isn't unrolled
_SPARSE = 32  # targets for each query, from which a packet's queries share no leaves
_MOST_SCREENED_DIMS = 1 << 16  # the bound on a product's rounding holds up to here
_THREAD_WAKES = 20_000  # less work than this is done before a second thread could help
_TREE_STAGES = 2  # threads meet after sorting, and then read each other's trees


class Choice(NamedTuple):
    strategy: Strategy
    workers: int


def choose(
    batch: int, sizes: tuple[int, int], dims: int, k: int, norm: int, both: bool, indexed: bool, threads: int
) -> Choice:
    """`sizes` counts queries, then targets. `both` searches the other way too. `indexed` targets are sorted already."""
    directions = [sizes, sizes[::-1]] if both else [sizes]
    costs: dict[Strategy, float] = {
        "single": sum(_single(*way, dims, min(k, way[1])) for way in directions),
        "sort": sum(_sort(*way, dims) for way in directions),
        "scan": sum(_scan(*way, dims, k) for way in directions),
    }
    if norm == 2 and dims <= _MOST_SCREENED_DIMS:
        costs["screen"] = sum(_screen(*way, dims, k) for way in directions)
    if dims <= MOST_TREE_DIMS:
        walks = sum(min(_packet_walks(*way, k), _lone_walks(way[0], k)) for way in directions)
        costs["trees"] = _SORT * (sizes[0] if indexed else sum(sizes)) + walks * _poor_pruning(dims)
    best = min(costs, key=costs.__getitem__)
    worthwhile = int(batch * costs[best] / (_THREAD_WAKES * (_TREE_STAGES if best == "trees" and not indexed else 1)))
    return Choice(best, max(1, min(threads, worthwhile, batch * sum(queries for queries, _ in directions))))


def walks_alone(queries: int, targets: int, k: int) -> bool:
    """Whether a tree's queries do better alone than in packets."""
    return _lone_walks(queries, k) < _packet_walks(queries, targets, k)


def _entrants(k: int, targets: int) -> float:
    """How many of the targets, taken in random order, are among the best `k` so far."""
    return k * (1 + math.log(targets / k)) if targets > k else targets


def _single(queries: int, targets: int, dims: int, k: int) -> float:
    measuring = ceil_div(targets, TOGETHER) * TOGETHER * (dims + 2) * _SCALAR_TERM
    return queries * (measuring + _entrants(k, targets) * math.log2(2 * k + 1) * _HEAP_LEVEL)


def _sort(queries: int, targets: int, dims: int) -> float:
    return queries * (_RADIX_START + targets * ((dims + 2) * _SCALAR_TERM + _RADIX))


def _scan(queries: int, targets: int, dims: int, k: int) -> float:
    measuring = ceil_div(targets, PACKET) * PACKET * dims * _VECTOR_TERM
    inserting = min(targets, min(queries, PACKET) * _entrants(k, targets)) * k * _INSERTION if k > 1 else 0
    return _SCAN_START + (queries + targets) * dims * _GATHER + ceil_div(queries, PACKET) * (measuring + inserting)


def _screen(queries: int, targets: int, dims: int, k: int) -> float:
    measuring = (1 + ceil_div(k, PACKET)) * (dims + 2 * PACKET) * _MEASURE
    each = targets * (dims * _PRODUCT_TERM + _SIFT) + measuring + k * (_HIT + k * _HIT_PAIR)
    packing = (queries + targets) * ceil_div(dims, PACKET) * PACKET * _GATHER
    return 10 * _SCAN_START + packing + (queries + ROWS) * (each + _SCAN_START)


def _packet_walks(queries: int, targets: int, k: int) -> float:
    packets = queries + 1 if targets > _SPARSE * queries else ceil_div(queries, PACKET)
    return packets * (_WALK + (_WALK * (k // 2) + k * k * _INSERTION * 3) * _NARROWING)


def _lone_walks(queries: int, k: int) -> float:
    return queries * (_WALK + (k - 1) * (_HIT + k * _HIT_PAIR))


def _poor_pruning(dims: int) -> float:
    """A plan can't see the points. But those with many coordinates seldom fill their space."""
    return max(1, (dims / 4) ** 3) * (_LOOPED if dims > FEW_DIMS else 1)
