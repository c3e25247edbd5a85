"""The first k of each row, in the order of a stable sort in which NaN is the largest.

A heap would mispredict a branch for most values that it takes in, and takes in all of a row that comes in the wrong
order. Here vectors find a bound that at least k values meet, and only the few that meet it are sorted.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusewright.core.kernel import Kernel
from fusewright.core.language import (
    Array,
    Vector,
    ceil_div,
    convert,
    count_bits,
    full,
    inline,
    lane_bits,
    lane_numbers,
    lanes_in,
    load,
    load_clipped,
    local,
    lowest_bit,
    mask_bits,
    min_lanes,
    minimum,
    native,
    parallel_for,
    reinterpret,
    share,
    store,
    where,
)

WIDTH = 32  # keys that are compared at once, and so the padding that each array of them needs
_MOST_COMPARED = 160  # keys. Comparing them all takes quadratic time, but a radix sort has its buckets to go through.
_KEYS_PER_PASS = 10  # that an enumeration sort places in the time of one pass of a selection sort
_DIGIT_BITS, _MASK_BITS = 8, 64
_BUCKETS = 1 << _DIGIT_BITS
_VALUES_PER_THREAD = 16_384  # fewer don't repay waking a thread


class Order(NamedTuple):
    """Values are ranked by their keys: integers of the same size, with the best value's the least."""

    key_of: Callable[[Vector, Array], Vector]  # `float_key` or `integer_key`
    flip: int  # 0 for the smallest values first, and -1, which inverts a key, for the largest


class Room(NamedTuple):
    """Working memory. The first row of each holds the candidates."""

    keys: Array  # (tasks, 2, length + WIDTH), with the groups' minima
    places: Array  # (tasks, 3, length), with two rows for sorting


@inline
def float_key(values: Vector, keys: Array) -> Vector:
    """Both zeros get one key, and so do all NaNs."""
    bits, most = reinterpret(keys, values), _largest_key(keys)
    return where(values == values, where(bits < 0, -(bits & most), bits), most)


@inline
def integer_key(values: Vector, keys: Array) -> Vector:
    return values


@inline
def _largest_key(keys: Array) -> int:
    return ~(-1 << lane_bits(keys) - 1)


@Kernel
def top_k(values: Array, places: Array, rows: Array, order: Order, room: Room) -> None:
    """`values` and `places` are `(rows, k)`."""
    if values.shape[0] and values.shape[1]:
        tasks = max(1, min(room.keys.shape[0], rows.shape[0] * rows.shape[1] // _VALUES_PER_THREAD))
        parallel_for(tasks, _top_k_share, values, places, rows, order, room, tasks)


@native
def _top_k_share(task: int, values: Array, places: Array, rows: Array, order: Order, room: Room, tasks: int) -> None:
    k, lanes, keys, sources = values.shape[1], lanes_in(1, rows), room.keys[task], room.places[task]
    groups = ceil_div(k + k // 2, WIDTH) * WIDTH  # of keys in random order, about 1.6 k then meet the bound
    first, last = share(rows.shape[0], task, tasks)
    for row in range(first, last):
        count, is_whole = rows.shape[1], True
        for at in range(0, count, lanes):
            store(keys[0], at, order.key_of(load_clipped(rows[row], at, lanes), keys) ^ order.flip)
        worthwhile = count
        while 3 * groups <= count <= worthwhile:
            bound, worthwhile = _bound(keys, sources, count, groups, k), count // 2
            count, is_whole = _keep(keys[0, :count], sources[0], is_whole, bound, k), False
        ranked = _sort(keys[0, :count], k, sources[1], sources[2])
        for at in range(k):
            place = ranked[at] if is_whole else sources[0, ranked[at]]
            values[row, at], places[row, at] = rows[row, place], place


@inline
def _bound(keys: Array, sources: Array, count: int, groups: int, k: int) -> int:
    """Deals the keys into groups, and gives the k-th of the groups' minima. Only k - 1 groups hold anything better."""
    candidates, minima = keys[0], keys[1]
    for at in range(0, groups, WIDTH):
        store(minima, at, load(candidates, at, WIDTH))
    for start in range(groups, count - groups + 1, groups):
        for at in range(0, groups, WIDTH):
            store(minima, at, minimum(load(minima, at, WIDTH), load(candidates, start + at, WIDTH)))
    return minima[_sort(minima[:groups], k, sources[1], sources[2])[k - 1]]


@inline
def _keep(keys: Array, sources: Array, is_whole: bool, bound: int, ties: int) -> int:
    """Moves those that meet the bound to the front, and counts them. Only the first `ties` equal to it matter."""
    kept = 0
    for start in range(0, keys.shape[0], WIDTH):
        block = load(keys, start, WIDTH)
        chosen = mask_bits(block <= bound)
        if chosen:
            equal = mask_bits(block == bound)
            chosen = (chosen if ties > 0 else chosen ^ equal) & ~(-1 << min(WIDTH, keys.shape[0] - start))
            ties -= count_bits(equal)
        while chosen:
            at = start + lowest_bit(chosen)
            keys[kept], sources[kept] = keys[at], at if is_whole else sources[at]
            kept, chosen = kept + 1, chosen & chosen - 1
    return kept


@inline
def _sort(keys: Array, k: int, ranked: Array, spare: Array) -> Array:
    """The keys' positions in stable order, at least the first k, in one of the two arrays."""
    if keys.shape[0] > _MOST_COMPARED:
        return _radix_sort(keys, ranked, spare)
    if (k - 2) * _KEYS_PER_PASS < keys.shape[0]:
        _selection_sort(keys, k, ranked)
    else:
        _enumeration_sort(keys, ranked)
    return ranked


@inline
def _selection_sort(keys: Array, k: int, ranked: Array) -> None:
    """Each pass finds the least key that is left, and then all its positions."""
    count, lanes, most = keys.shape[0], lanes_in(1, keys), _largest_key(keys)
    done, floor, numbers = 0, ~most, convert(keys, lane_numbers(lanes))
    while done < k:
        minima = full(keys, most, lanes)
        for start in range(0, count, lanes):
            block = load(keys, start, lanes)
            minima = minimum(minima, where((block >= floor) & (numbers < count - start), block, most))
        least = min_lanes(minima)
        for start in range(0, count, _MASK_BITS):
            chosen, stop = 0, min(_MASK_BITS, count - start)
            for at in range(0, stop, lanes):
                chosen |= mask_bits(load(keys, start + at, lanes) == least) << at
            chosen &= ~(-2 << stop - 1)
            while chosen and done < k:
                ranked[done], done, chosen = start + lowest_bit(chosen), done + 1, chosen & chosen - 1
        floor = least + 1


@native
def _radix_sort(keys: Array, ranked: Array, spare: Array) -> Array:
    starts, digits = local(np.int64, _BUCKETS), lane_bits(keys) // _DIGIT_BITS
    differing, is_sorted = 0, True
    for at in range(keys.shape[0]):
        ranked[at], differing = at, differing | keys[at] ^ keys[0]
        is_sorted &= keys[max(at - 1, 0)] <= keys[at]
    for digit in range(0 if is_sorted else digits):
        shift, sign = digit * _DIGIT_BITS, _BUCKETS // 2 if digit == digits - 1 else 0
        if differing >> shift & _BUCKETS - 1:
            for bucket in range(0, _BUCKETS, WIDTH):
                store(starts, bucket, full(starts, 0, WIDTH))
            for at in range(keys.shape[0]):
                starts[keys[at] >> shift & _BUCKETS - 1] += 1
            total = 0
            for bucket in range(_BUCKETS):
                starts[bucket ^ sign], total = total, total + starts[bucket ^ sign]
            for at in range(keys.shape[0]):
                position = ranked[at]
                bucket = keys[position] >> shift & _BUCKETS - 1
                spare[starts[bucket]], starts[bucket] = position, starts[bucket] + 1
            ranked, spare = spare, ranked
    return ranked


@native
def _enumeration_sort(keys: Array, ranked: Array) -> None:
    """A key's rank is the number of lesser keys, and of equal ones before it. No branch depends on them."""
    count, lanes = keys.shape[0], lanes_in(2, keys)
    ranks, numbers = local(keys, lanes), convert(keys, lane_numbers(lanes))
    for start in range(0, count, lanes):
        own, stop, before = load(keys, start, lanes), min(start + lanes, count), full(keys, start, lanes)
        for at in range(start):
            before += where(own < keys[at], full(keys, -1, lanes), 0)
        for at in range(start, stop):
            is_later = at - start - numbers >> lane_bits(keys) - 1  # as -1. Joining wide masks would take shuffles.
            before -= where(own == keys[at], is_later, where(own > keys[at], full(keys, -1, lanes), 0))
        for at in range(stop, count):
            before -= where(own > keys[at], full(keys, -1, lanes), 0)
        store(ranks, 0, before)
        for at in range(start, stop):
            ranked[ranks[at - start]] = at
