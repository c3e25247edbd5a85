"""Which values of an `(outer, slices, inner)` tensor a program visits, and in which lanes.

Seen as a matrix with `outer` rows, a slice is a band of `inner` columns. A program's share is one band, or a group of
narrow ones that fill a warp, so that a warp reads consecutive addresses on any dim. The lanes cover a few rows of the
share, and in each step every lane takes `DEPTH` values at a fixed stride: down the rows, or along one long row.

A lane stays within one slice, so whatever belongs to a slice is held as a vector over the lanes.

Where a band divides into packs of 16 bytes, those stand for the values above, and each is one vector load.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.core.gpu import ceil_div

WARP = tl.constexpr(32)
LANE_BITS = tl.constexpr(7)
LANES = tl.constexpr(1 << LANE_BITS.value)
DEPTH = tl.constexpr(8)  # more keeps more loads in flight, and wastes more on short slices
PACK_BYTES = tl.constexpr(16)  # the widest load

_ENOUGH_PROGRAMS = 1024  # to keep a large GPU's memory busy
_MOST_STEPS = 64  # a longer share is worth cutting into parts, although that takes a second launch
_LEAST_STEPS = 8  # for each part
_MOST_PARTS_PER_LANE = 32  # every part adds up the sums of all


class Layout(NamedTuple):
    outer: tl.tensor
    slices: tl.tensor
    inner: tl.tensor  # in packs
    pack: tl.tensor  # values in each: 1, or as many as fill `PACK_BYTES`
    group: tl.tensor  # slices in a share
    row_bits: tl.tensor  # the lanes cover `1 << row_bits` rows
    along: tl.tensor  # whether a lane's values lie along a row
    down_steps: tl.tensor
    across_steps: tl.tensor
    parts: tl.tensor  # programs that divide a share's steps


@functools.lru_cache(maxsize=4096)
def plan(outer: int, slices: int, inner: int, itemsize: int) -> tuple[int, Layout]:
    """The number of programs, and their layout."""
    pack = 1 if inner * itemsize % PACK_BYTES.value else PACK_BYTES.value // itemsize
    warp, lanes, depth, inner = WARP.value, LANES.value, DEPTH.value // pack, inner // pack
    group, width = max(1, warp // inner), min(max(warp, 1 << (inner - 1).bit_length()), lanes)
    rows = lanes // width
    down, across = ceil_div(outer, rows * depth), ceil_div(inner, width)
    along = outer * ceil_div(inner, lanes * depth) < down * across
    if along:
        down, across = outer, ceil_div(inner, lanes * depth)

    steps, shares, parts = down * across, ceil_div(slices, group), 1
    if steps > _MOST_STEPS:
        peers = lanes if group == 1 else rows * inner
        parts = min(steps // _LEAST_STEPS, ceil_div(_ENOUGH_PROGRAMS, shares), peers * _MOST_PARTS_PER_LANE)
    row_bits = rows.bit_length() - 1
    return shares * parts, Layout(outer, slices, inner, pack, group, row_bits, int(along), down, across, parts)


class Share(NamedTuple):
    layout: Layout
    first_slice: tl.tensor
    span: tl.tensor  # its number of columns
    part: tl.tensor
    first_step: tl.tensor
    stop_step: tl.tensor
    peers: tl.tensor  # the number of lanes in each slice
    # For each lane:
    row: tl.tensor
    column: tl.tensor
    slice: tl.tensor
    rank: tl.tensor  # which of that slice's lanes
    used: tl.tensor  # false for the lanes that a group leaves over


@triton.jit
def share_of(layout: Layout, program: tl.tensor) -> Share:
    first_slice, part = program // layout.parts * layout.group, program % layout.parts
    members, steps = tl.minimum(layout.group, layout.slices - first_slice), layout.down_steps * layout.across_steps
    lane, row_bits = tl.arange(0, LANES), layout.row_bits.to(tl.int32)
    width = tl.full([], LANES, tl.int32) >> row_bits
    row = lane << row_bits >> LANE_BITS
    column = (lane // WARP * WARP & width - 1) + lane % WARP  # in this form Triton sees that a warp's are consecutive
    band = tl.where(layout.group > 1, layout.inner.to(tl.int32), width)
    return Share(
        layout,
        first_slice,
        members * layout.inner,
        part,
        steps * part // layout.parts,
        steps * (part + 1) // layout.parts,
        band << row_bits,
        row,
        column,
        first_slice + column // band,
        row * band + column % band,
        column // band < members,
    )


@triton.jit
def tile_at(share: Share, step: tl.tensor, PACK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A step's `(DEPTH // PACK, LANES, PACK)` offsets, and which of its packs belong to the share."""
    PACKS: tl.constexpr = DEPTH // PACK
    layout, depth = share.layout, tl.arange(0, PACKS)[:, None, None]
    along, pitch = layout.along != 0, layout.slices * layout.inner
    down = tl.cast(step, tl.int32) // layout.across_steps.to(tl.int32)  # a 64-bit division is a subroutine
    row = down * tl.where(along, 1, (1 << layout.row_bits) * PACKS) + share.row
    column = (step - down * layout.across_steps) * tl.where(along, PACKS * LANES, LANES) + share.column
    remaining = tl.where(along, share.span - 1 - column >> LANE_BITS, layout.outer - 1 - row >> layout.row_bits) + 1
    count = tl.where(column < share.span, tl.minimum(remaining, PACKS), 0).to(tl.int32)
    start = row * pitch + share.first_slice * layout.inner + column
    packs = start[None, :, None] + depth * tl.where(along, LANES, pitch << layout.row_bits)
    return packs * PACK + tl.arange(0, PACK)[None, None, :], depth < count[None, :, None]


@triton.jit
def over_slices(share: Share, values: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """For each lane, the "sum" or the "min" of the values in its slice's lanes. A NaN stays within its slice."""
    if share.layout.group == 1:
        result = _reduce(values, HOW).broadcast_to(LANES)
    else:
        column, inner = tl.arange(0, WARP), share.layout.inner.to(tl.int32)
        past_start = column[:, None] - (column - column % inner)[None, :]
        together, columns = (past_start >= 0) & (past_start < inner), _reduce(values.reshape(LANES // WARP, WARP), HOW)
        bands = _reduce(tl.where(together, columns[:, None], 0 if HOW == "sum" else float("inf")), HOW)
        result = bands[None, :].broadcast_to(LANES // WARP, WARP).reshape(LANES)
    return result


@triton.jit
def _reduce(values: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    return tl.sum(values, 0) if HOW == "sum" else tl.min(values, 0)
