"""Sorts points along a Hilbert curve, so that any run of them is a compact patch.

An entry is an int64: a place on the curve above, a point's index below. The order only affects speed.
"""

import numpy as np

from fusewright.core.language import (
    Array,
    Vector,
    ceil_div,
    convert,
    full,
    inline,
    load,
    load_clipped,
    local,
    max_lanes,
    maximum,
    min_lanes,
    minimum,
    native,
    store,
    store_clipped,
)
from fusewright.points.cpu.clouds import FEW_DIMS
from fusewright.points.cpu.metric import PACKET

INDEX_BITS = 32
INDEX_MASK = 2**INDEX_BITS - 1
_KEY_BITS = 30
_TAG = 1 << INDEX_BITS + _KEY_BITS  # tells a run that was sorted again from the run after it
_DIGIT_BITS = 11  # wider digits save passes, until their write streams overflow the cache
_BUCKETS = 2**_DIGIT_BITS
_BLOCK = 4 * PACKET  # points keyed together: the steps of the curve are one long chain, so several vectors overlap
_CROWDED = 3 * PACKET  # more points than this in one cell repay a sort of their own


@native
def sort_along_curve(points: Array, entries: Array, spare: Array, dims: int) -> None:
    """Sort `entries`, which start as indices of finite points.

    A far outlier, or a dense cluster, crowds many points into one cell of the curve. Such a run is sorted again in
    its own box, and so is the whole cloud at first, as one run of equal keys.
    """
    count, start = entries.shape[0], 0
    while start + _CROWDED < count:
        key = entries[start] >> INDEX_BITS
        if entries[start + _CROWDED] >> INDEX_BITS != key:
            start += 1
            continue
        stop = start + _CROWDED
        while stop < count and entries[stop] >> INDEX_BITS == key:
            stop += 1
        tag = ~entries[stop] & _TAG if stop < count else 0
        run = entries[start:stop]
        bits = _assign_keys(points, run, tag, dims)
        radix_sort(run, spare[start:stop], bits)
        if run[0] >> INDEX_BITS == run[stop - start - 1] >> INDEX_BITS:  # copies of one point: nothing parts them
            start = stop


@native
def _assign_keys(points: Array, entries: Array, tag: int, dims: int) -> int:
    """Give each entry its place on a curve through the entries' bounding cube. Returns the keys' width."""
    count, axes = entries.shape[0], local(np.int64, dims)
    _choose_axes(axes, points, entries)
    block, low, high = local(points, dims, _BLOCK), local(points, dims, _BLOCK), local(points, dims, _BLOCK)
    _gather_halved(low, points, entries, 0, axes)
    _gather_halved(high, points, entries, 0, axes)
    for start in range(_BLOCK, count, _BLOCK):
        _gather_halved(block, points, entries, start, axes)
        for axis in range(dims):
            store(low[axis], 0, minimum(load(block[axis], 0, _BLOCK), load(low[axis], 0, _BLOCK)))
            store(high[axis], 0, maximum(load(block[axis], 0, _BLOCK), load(high[axis], 0, _BLOCK)))
    corner, side = local(points, dims), convert(points, 0)
    for axis in range(dims):
        corner[axis] = min_lanes(load(low[axis], 0, _BLOCK))
        side = max(side, max_lanes(load(high[axis], 0, _BLOCK)) - corner[axis])
    if side == 0:
        return 0

    levels = _levels(count, dims)
    cells = local(np.int32, dims, _BLOCK)
    for start in range(0, count, _BLOCK):
        _gather_halved(block, points, entries, start, axes)
        for axis in range(dims):
            position = (load(block[axis], 0, _BLOCK) - corner[axis]) / side * (1 << levels)
            store(cells[axis], 0, minimum(convert(np.int32, position), (1 << levels) - 1))
        keys = convert(np.int64, _hilbert(cells, levels, dims)) << INDEX_BITS | tag
        store_clipped(entries, start, load_clipped(entries, start, _BLOCK) & INDEX_MASK | keys)
    return levels * dims


@inline
def _choose_axes(axes: Array, points: Array, entries: Array) -> None:
    """Where the curve can't follow them all, it takes those along which a sample spreads the most."""
    spreads = local(np.float64, FEW_DIMS)
    for place in range(axes.shape[0]):
        axes[place], spreads[place] = place, -1
    for axis in range(points.shape[1] if points.shape[1] > axes.shape[0] else 0):
        spread, origin = 0.0, points[entries[0] & INDEX_MASK, axis]
        for entry in range(0, entries.shape[0], ceil_div(entries.shape[0], _BLOCK)):
            spread += abs(points[entries[entry] & INDEX_MASK, axis] - origin)
        entrant = axis
        for place in range(axes.shape[0]):
            if spread > spreads[place]:
                axes[place], spreads[place], entrant, spread = entrant, spread, axes[place], spreads[place]


@inline
def _levels(count: int, dims: int) -> int:
    """How often to halve the cube, so that a surface of `count` points has a few in each cell."""
    bits = 0
    while count >> bits > 1:
        bits += 1
    levels = ceil_div(bits * 3 // 2 - 1, dims)
    if count > _BLOCK * _BUCKETS // 4:  # wider digits are then free, and spare a lidar's dense centre a second sort
        levels = ceil_div(levels * dims, _DIGIT_BITS) * _DIGIT_BITS // dims
    return min(levels, _KEY_BITS // dims)


@inline
def _gather_halved(block: Array, points: Array, entries: Array, start: int, axes: Array) -> None:
    """Halves, because the difference of two of them can't overflow. The last entry fills a short block."""
    dims = axes.shape[0]
    for lane in range(_BLOCK):
        point = entries[min(start + lane, entries.shape[0] - 1)] & INDEX_MASK
        for axis in range(dims):
            block[axis, lane] = points[point, axes[axis]]
    for axis in range(dims):
        store(block[axis], 0, load(block[axis], 0, _BLOCK) * 0.5)


@inline
def _hilbert(cells: Array, levels: int, dims: int) -> Vector:
    """Places on the curve, by Skilling's method: each level's bits reflect or swap the axes of the finer levels.

    The coarser bits are never read again, so they need no mask.
    """
    gray, first = full(np.int32, 0, _BLOCK), load(cells[0], 0, _BLOCK)
    for step in range(levels):
        level = levels - 1 - step
        bit = first >> level & 1
        gray, first = gray << 1 | bit, first ^ (0 - bit)
        for axis in range(1, dims):
            this = load(cells[axis], 0, _BLOCK)
            bit = this >> level & 1
            swapped = (first ^ this) & (bit - 1)
            store(cells[axis], 0, this ^ swapped)
            gray, first = gray << 1 | bit, first ^ (swapped | 0 - bit)
    for doubling in range(5):  # from Gray code to binary
        gray ^= gray >> (1 << doubling)
    return gray


@native
def radix_sort(entries: Array, spare: Array, bits: int) -> None:
    """Stable, lowest digit first."""
    count, passes = entries.shape[0], ceil_div(bits, _DIGIT_BITS)
    places = local(np.int32, _BUCKETS)
    source, target = entries, spare
    for done in range(passes):
        width = ceil_div(bits, passes)
        shift, mask = INDEX_BITS + done * width, (1 << width) - 1
        for digit in range(mask + 1):
            places[digit] = 0
        for i in range(1, count, 2):
            _claim_two(places, source[i - 1] >> shift & mask, source[i] >> shift & mask)
        last, total = source[count - 1] >> shift & mask, 0
        places[last] += count % 2
        for digit in range(mask + 1):
            places[digit], total = total, total + places[digit]
        for i in range(1, count, 2):
            first, second = source[i - 1], source[i]
            here, there = _claim_two(places, first >> shift & mask, second >> shift & mask)
            target[here], target[there] = first, second
        if count % 2:
            target[places[last]] = source[count - 1]
        source, target = target, source
    if passes % 2:
        for i in range(count):
            entries[i] = spare[i]


@inline
def _claim_two(places: Array, first: int, second: int) -> tuple[int, int]:
    """The next places for two digits. In a scan they are mostly equal, and a read would wait for the last write."""
    here, there = places[first], places[second] + (first == second)
    places[first], places[second] = here + 1, there + 1
    return here, there
