"""Finds the products that slide a window over their rows, and lets those that gain share their multiplications.

A *pair* is two rows that are one tap apart, and a *cell* is a pair along each of one or two axes. The arithmetic is in
`minimal_filtering.py`, and its code in `emit/winograd.py`.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.sizes import Shape, estimate
from fusewright.compiler.native import minimal_filtering, views
from fusewright.compiler.native.program import THREADS, Loop, Nest, Program, Winograd, walk
from fusewright.compiler.native.schedules import Pairing, Scratch, pairs_in
from fusewright.compiler.native.views import Buffer, Role, View
from fusewright.core.target import TARGET
from fusewright.linalg.tile import PANEL, tile_rows

_FEWEST_CHANNELS = 8
_MOST_FACTORS = 49  # of a cell, as for 5 × 5. Their code is unrolled.
_CYCLES_PER_FACTOR = 1.5  # to make a vector of them
_CYCLES_PER_SUM = 3  # to store a vector of them, and to read it again
_MARGIN = 1.2  # a smaller gain on paper is none
_LEAST_REUSE = 16  # multiplications that each weight must save, since there are more of them to fetch
_SMALL_BYTES = 1 << 20  # the weights are kept in both forms, so larger ones must save twice as many
_BLOCK_TILES = range(6, 9)  # fewer don't repay fetching a panel, and more only push the factors out of the cache


def share_multiplications(program: Program) -> None:
    loops = (statement for statement in walk(program.body) if isinstance(statement, Loop) and statement.division)
    divided = {nest for loop in loops for nest in loop.body}  # their threads would meet in the scratch memory
    for nest in walk(program.body):
        if isinstance(nest, Nest) and nest.is_product and nest.summand and nest not in divided:
            left, right = (factor.view for factor in nest.summand.operands)
            assert left
            assert right
            nest.winograd = _plan(nest, left, right)


def _plan(nest: Nest, left: View, right: View) -> Winograd | None:
    weight, last = right.tensor(), len(nest.target.shape) - 1
    if weight is None or weight.dtype != torch.float32 or tuple(weight.shape) != (1,) * last + left.shape[last:]:
        return None
    if not _has_channels_last(nest.depth, left.strides[last + 1 :]):
        return None
    window = range(last - (nest.pooling.axes if nest.pooling else 0), last)
    single = list(_pairings(left, weight, window))
    double = ((a, b) for a, b in itertools.combinations(single, 2) if a.rows != b.rows and a.taps != b.taps)
    rows, columns = math.prod(map(estimate, left.shape[:last])), estimate(left.shape[last])
    depth, plans = math.prod(sizes.fixed(nest.depth)), []
    for pairings in (*zip(single), *double):
        taps = [estimate(left.shape[pairing.taps]) for pairing in pairings]
        counts = minimal_filtering.factor_counts(taps)
        factors, cells = sum(counts) * depth // math.prod(taps), rows
        for axis, _, dilation in pairings:
            cells = cells // max(length := estimate(left.shape[axis]), 1) * estimate(pairs_in(length, dilation))
        cycles = factors * (columns / 2 + _CYCLES_PER_FACTOR) + len(counts) * columns * _CYCLES_PER_SUM
        cost = _MARGIN * cycles / (depth * columns / 2)
        fewest = math.ceil(_LEAST_REUSE * factors / ((depth << len(pairings)) - factors))
        needed = fewest * _batch(left.shape[:last], pairings) * (1 if weight.nbytes <= _SMALL_BYTES else 2)
        if sum(counts) <= _MOST_FACTORS and needed <= cells < rows / cost:
            plans.append((cells * cost, pairings, cost, fewest, factors))
    if not plans:
        return None
    _, pairings, cost, fewest, factors = min(plans)
    layout = _layout(pairings, factors, left.shape, window)
    scratch = Buffer(Role.WORKING, weight.dtype, THREADS * layout.size)
    return Winograd(pairings, cost, fewest, layout, views.dense(scratch, ()))


def _has_channels_last(depth: Shape, strides: Shape) -> bool:
    """Whether the depth's innermost axis is contiguous, and long enough for the vectors that factors are made in."""
    near = [
        (size, stride) for size, stride in zip(depth, strides, strict=True) if size != 1 and abs(estimate(stride)) < 2
    ]
    return len(near) == 1 and near[0][1] == 1 and estimate(near[0][0]) >= _FEWEST_CHANNELS


def _layout(pairings: Sequence[Pairing], factors: int, shape: Shape, window: range) -> Scratch:
    """A block holds whole windows of a pooling."""
    height = tile_rows(2)  # of the usual tile
    fitting = TARGET.l2_bytes // 4 // (factors * torch.float32.itemsize * height)
    in_window = math.prod(sizes.fixed(views.picked(shape, window)))
    per_patch = in_window >> sum(pairing.rows in window for pairing in pairings)
    patches = max(1, height * min(max(fitting, _BLOCK_TILES[0]), _BLOCK_TILES[-1]) // per_patch)
    return Scratch(patches * per_patch, len(pairings), factors, PANEL * TARGET.lanes(torch.float32), in_window)


def _batch(rows: Shape, pairings: Sequence[Pairing]) -> int:
    """What a dynamic batch counts for among the rows. It may well be 1, and a plan must pay even then."""
    others = (size for axis, size in enumerate(rows) if all(axis != pairing.rows for pairing in pairings))
    return math.prod(estimate(size) for size in others if (atom := sizes.atom_of(size)) and atom.kind == "symbol")


def _pairings(left: View, weight: Tensor, window: range) -> Iterator[Pairing]:
    """`window` has the axes that a pooling runs along. A pair lies inside such a window, or in two whole ones."""
    for rows, taps in itertools.product(range(window.stop), range(window.stop + 1, len(left.shape))):
        step, unit, count = left.strides[taps], left.strides[rows], estimate(left.shape[taps])
        dilation = step // unit if unit != 0 else 0
        if step == 1 or not 3 <= count <= _MOST_FACTORS or type(dilation) is not int or dilation < 1:
            continue
        fits_window = rows not in window or (dilation == 1 and left.shape[rows] % 2 == 0)
        # A mask's zeros hide an input altogether. Here it would cancel only to within rounding.
        if dilation * unit == step and fits_window and not _is_masked(weight):
            yield Pairing(rows, taps, dilation)


def _is_masked(weight: Tensor) -> bool:
    """Whether a quarter of it is zeros, as in a causal window."""
    return 4 * int(weight.count_nonzero()) <= 3 * weight.numel()


def transformed(weight: Tensor, taps: Sequence[int]) -> Tensor:
    """From `(*depth, columns)` to `(factors, columns)`. `taps` are the axes that are paired."""
    first = weight.movedim(tuple(taps), tuple(range(len(taps))))
    return torch.stack(minimal_filtering.weight_factors(first.__getitem__, first.shape[: len(taps)])).flatten(0, -2)
