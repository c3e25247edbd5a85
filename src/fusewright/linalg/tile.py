"""The register tile, in which every matrix product spends nearly all its time, in kernels and in compiled models."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusewright.core.language import Array, staged
from fusewright.core.staging.functions import Code
from fusewright.core.staging.pointers import Pointer
from fusewright.core.staging.values import Index, Staged, choose, computed_in, dot, from_lanes
from fusewright.core.target import TARGET
from fusewright.linalg import integers
from fusewright.linalg.couples import coupled_sums
from fusewright.linalg.rounding import FACTORS, QUANTISED, ROUNDED, scaled_back

PANEL = 4  # registers across, at most: a panel any wider would leave room for too few rows
_MOST_ROWS = 8  # each takes a general register for its address
_CHAINS = 4  # independent sums, enough to keep up with the weights that the caches can supply
_SHORT_DEPTH = 8  # is unrolled
_DEALING_REGISTERS = 3  # for the even columns, the odd ones, and a mask. A tile without them would spill its sums.


class Depth(NamedTuple):
    """One loop of the sum. A convolution has one for each axis of its window, and so needs no copy of its input."""

    steps: Index
    left_stride: Index
    right_stride: Index


def tile_rows(registers: int, left: torch.dtype = torch.float32) -> int:
    """The sums, the narrower operand, and one register for the other."""
    free = TARGET.vector_registers - (0 if left.is_floating_point else integers.SPARE_REGISTERS)
    return max(rows for rows in range(1, _MOST_ROWS + 1) if rows * registers + min(rows, registers) < free)


def summed_in(left: torch.dtype) -> torch.dtype:
    return computed_in(left) if left.is_floating_point else torch.int32


def tile_sums(
    code: Code,
    rows: Sequence[Pointer],
    panel: Pointer,
    registers: int,
    depth: Sequence[Depth],
    ahead: tuple[Pointer, Index] | None = None,
    first: Sequence[Sequence[Staged]] = (),
    gap: Index = 0,
) -> list[list[Staged]]:
    """The products of some rows with `registers` vectors of columns.

    `ahead` is memory to prefetch, and the elements to move on by at each step. With bytes, a step takes a whole group.
    The sums start from `first`, or from zero. Registers beyond a `PANEL` find their columns `gap` further on.
    """
    dtype = summed_in(rows[0].dtype)
    lanes, (*outer, inner) = TARGET.lanes(dtype), depth
    # A low tile sums alternate steps apart, or it would wait for each multiply-add.
    chains = max(1, _CHAINS // (len(rows) * registers))
    sums = [
        [[code.variable(code.constant(0, dtype, lanes)) for _ in range(registers)] for _ in rows] for _ in range(chains)
    ]
    for variable, value in zip(itertools.chain(*sums[0]), itertools.chain(*first), strict=False):
        variable.set(value)
    load_weights = Pointer.load if dtype.is_floating_point else integers.load_weights
    multiply_add = Staged.fma if dtype.is_floating_point else functools.partial(integers.multiply_add, rows[0].dtype)
    fetched = code.variable(0)
    has_room = len(rows) * registers + min(len(rows), registers) + _DEALING_REGISTERS <= TARGET.vector_registers
    is_dealt = panel.dtype == torch.bfloat16 and registers % 2 == 0 and has_room

    def step(chain: int, left: Index, right: Index) -> None:
        if ahead:
            (ahead[0] + fetched.get()).prefetch()
            fetched.set(fetched.get() + ahead[1])
        weights: dict[int, Staged] = {}
        factors: dict[int, Staged] = {}
        pairs = list(itertools.product(range(len(rows)), range(registers)))
        for row, part in pairs if registers <= len(rows) else sorted(pairs, key=lambda pair: pair[1]):
            if part not in weights:
                start = panel + right + (gap if part >= PANEL else 0)
                weights[part] = _dealt(start, part, lanes) if is_dealt else load_weights(start + part * lanes, lanes)
            if row not in factors:
                factor = rows[row] + left
                factors[row] = (factor if dtype.is_floating_point else factor.view(dtype)).load().spread(lanes)
            sums[chain][row][part].set(multiply_add(weights[part], factors[row], sums[chain][row][part].get()))

    with code.loops([loop.steps for loop in outer]) as indices:
        left = dot(indices, [loop.left_stride for loop in outer])
        right = dot(indices, [loop.right_stride for loop in outer])
        is_short = isinstance(inner.steps, int) and inner.steps * len(rows) * registers <= _SHORT_DEPTH * _CHAINS
        unrolled = max(1, inner.steps) if is_short and isinstance(inner.steps, int) else chains
        whole = inner.steps // unrolled * unrolled
        with code.loop(0, whole, unrolled) as k:
            for turn in range(unrolled):
                step(turn % chains, left + (k + turn) * inner.left_stride, right + (k + turn) * inner.right_stride)
        if unrolled > 1 and not (isinstance(inner.steps, int) and whole == inner.steps):
            with code.loop(whole, inner.steps) as k:
                step(0, left + k * inner.left_stride, right + k * inner.right_stride)

    def total(row: int, part: int) -> Staged:
        first, *others = (chain[row][part].get() for chain in sums)
        return sum(others, first)

    totals = [[total(row, part) for part in range(registers)] for row in range(len(rows))]
    return [*map(_interleaved, totals)] if is_dealt else totals


def _dealt(columns: Pointer, part: int, lanes: int) -> Staged:
    """Of two registers' bfloat16 columns, the even ones and then the odd ones.

    Each takes one instruction. In their own order they take two, which compete with the multiply-adds for a port.
    """
    pairs = (columns.view(torch.int32) + part // 2 * lanes).load(lanes)
    return (pairs & -1 << 16 if part % 2 else pairs << 16).view(torch.float32)


def _interleaved(sums: Sequence[Staged]) -> list[Staged]:
    """Puts dealt columns back in order."""
    lanes, pairs = sums[0].lanes, zip(sums[::2], sums[1::2], strict=True)
    columns = [part.lane(lane) for pair in pairs for lane in range(lanes) for part in pair]
    return [from_lanes(columns[start : start + lanes]) for start in range(0, len(columns), lanes)]


TILE_ROWS, QUANTISED_TILE_ROWS = tile_rows(PANEL), tile_rows(PANEL, ROUNDED)


class Tile(NamedTuple):
    """The operands of `result = left @ right + addend`. The depth is `right.shape[0]`; no other extent is read."""

    result: Array
    left: Array
    right: Array  # may be in half precision; or quantised, if `left` has been through `round_rows`
    addend: Array  # may be the result itself
    addend_step: int  # 1, or 0 where the addend's first row serves all, as a bias does
    upcoming: Array  # one-dimensional: a register's worth of it is prefetched at each depth


@staged
def multiply_tile(code: Code, height: int, registers: int, transposed: bool, tile: Tile) -> None:
    """For kernels, with a constant `height` and number of `registers`. `transposed` makes `left` (depth, height).

    A quantised tile may be two panels wide. The second follows `right` in memory.
    """
    result, left, right, addend, addend_step, upcoming = tile
    lanes, is_transposed = TARGET.lanes(computed_in(result.start.dtype)), code.constant(transposed) != 0
    down, along = choose(is_transposed, 1, left.strides[0]), choose(is_transposed, left.strides[0], 1)
    rows = [left.start + row * down for row in range(height)]
    steps_per_row = ROUNDED.itemsize if right.start.dtype == QUANTISED else 1
    # A lower tile already asks for all that memory can give.
    ahead = (upcoming.start, lanes // steps_per_row) if height > 2 else None
    if right.start.dtype == QUANTISED:
        sums = _rounded_products(code, rows, right, registers, ahead)
    else:
        sums = tile_sums(code, rows, right.start, registers, [Depth(right.shape[0], along, right.strides[0])], ahead)
    for row, part in itertools.product(range(height), range(registers)):
        added = (addend.start + row * addend_step * addend.strides[0] + part * lanes).load(lanes)
        (result.start + row * result.strides[0] + part * lanes).store(sums[row][part] + added)


def _rounded_products(
    code: Code, rows: Sequence[Pointer], right: Array, registers: int, ahead: tuple[Pointer, Index] | None
) -> list[list[Staged]]:
    lanes, words, width = TARGET.lanes(QUANTISED), right.shape[0] - FACTORS, right.strides[0]
    steps, size = words * ROUNDED.itemsize, right.shape[0] * width
    columns = [right.start + size * (part // PANEL) + part % PANEL * lanes for part in range(registers)]
    in_words = [row.view(torch.int32) for row in rows]
    done: Index = 0
    first: list[list[Staged]] = []
    if integers.ADDS_PAIRS:
        done = functools.reduce(Staged.minimum, [row[steps + FACTORS] for row in in_words]).to(torch.int64)
        first = coupled_sums(code, in_words, columns, done, width, ahead)
    rest, panel = [(row + done).view(ROUNDED) for row in in_words], right.start.view(integers.word_of(ROUNDED))
    depth, gap = Depth(steps - done, integers.group_of(ROUNDED), width), size * ROUNDED.itemsize - PANEL * lanes
    whole = tile_sums(code, rest, panel + done * width, registers, [depth], ahead, first, gap)
    factors = [(column + words * width).view(torch.float32) for column in columns]
    return [scaled_back(sums, row + steps, factors, width) for sums, row in zip(whole, rows, strict=True)]
