"""Two steps of a rounded row's sum at once, where the processor adds products in 16 bits.

Widening those sums takes a multiplication of its own. A *couple* of neighbouring words shares it, which saves one
multiplication in four. Then 16 bits must hold four products, and rounding has bounded only two. So a row goes in
couples only as far as the first that is too large. With weights of 7 bits that is mostly its end. No sum changes.
"""

from collections.abc import Sequence

import torch

from fusewright.core.staging.functions import Code
from fusewright.core.staging.pointers import Pointer
from fusewright.core.staging.values import Index, Staged
from fusewright.core.target import TARGET
from fusewright.linalg.integers import add_widened, pair_sums

_BLOCK = 8  # words that are checked at once


def words_in_couples(code: Code, words: Pointer, count: Index, limit: Staged) -> Staged:
    """How many, if the bytes that share 16 bits may add up to `limit` on either side of zero.

    It reads up to two blocks past the row, and what it finds there can only lower the answer.
    """
    safe = code.variable(0)
    with code.repeat(lambda: (safe.get() < count) & _fits(words + safe.get(), limit)):
        safe.set(safe.get() + _BLOCK)
    return safe.get().minimum(count // 2 * 2)


def _fits(block: Pointer, limit: Staged) -> Staged:
    lanes = 4 * _BLOCK
    x = block.view(torch.int8).load(lanes).to(torch.int16)
    total, size = x, abs(x)
    for distance in (1, 4):  # a byte shares its sum with its neighbour, and with the same two in the other word
        total, size = (each + each.shuffled([lane ^ distance for lane in range(lanes)]) for each in (total, size))
    is_over = size + abs(total) > 2 * limit.minimum(4 * 128).to(torch.int16)  # twice the sum on the larger side
    return ~is_over.across_lanes(Staged.__or__)


def coupled_sums(
    code: Code,
    rows: Sequence[Pointer],
    columns: Sequence[Pointer],
    words: Index,
    width: Index,
    ahead: tuple[Pointer, Index] | None,
) -> list[list[Staged]]:
    """The products of the rows' first `words` with a register from each of `columns`."""
    lanes = TARGET.lanes(torch.int32)
    sums = [[code.variable(code.constant(0, torch.int32, lanes)) for _ in columns] for _ in rows]
    with code.loop(0, words, 2) as first:
        steps = first, first + 1
        if ahead:
            for step in steps:
                (ahead[0] + step * ahead[1]).prefetch()
        couples = [[row[step].spread(lanes) for step in steps] for row in rows]
        for part, column in enumerate(columns):
            weights = [(column + step * width).load(lanes) for step in steps]
            for couple, totals in zip(couples, sums, strict=True):
                one, other = (pair_sums(torch.int8, *operands) for operands in zip(weights, couple, strict=True))
                totals[part].set(add_widened(one + other, totals[part].get()))
    return [[total.get() for total in totals] for totals in sums]
