"""How a kernel multiplies by a quantised weight: it rounds each row of its input to bytes, and scales the sums back.

A row has its own range, so its result owes nothing to the other rows. With the row as `step * bytes + origin`, and a
column of the weight as `scale * values + offset`, their product is

    scale * (step * (bytes · values) + origin * sum(values)) + offset * sum(row)

The origin is the one that keeps the row's sum. So its errors add up to zero, and `values` need not be centred.

A rounded row is its bytes, and then the floats `step`, `origin` and `sum(row)`. The last two carry any NaN along.
A panel is its words, and then a row of floats for each of `scale`, `sum(values)` and `offset`.

Where the processor adds pairs of products in 16 bits, the values are unsigned, and the step is so large that no pair
of bytes times the largest value can saturate. That costs normally distributed rows less than half a bit. Such a row
ends with an int32: how many of its words go in `couples`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.core.language import Array, convert, inline, staged
from fusewright.core.staging.functions import Code
from fusewright.core.staging.pointers import Pointer
from fusewright.core.staging.values import Index, Staged
from fusewright.core.target import TARGET
from fusewright.linalg.couples import words_in_couples
from fusewright.linalg.integers import ADDS_PAIRS, FOR_ANY_BYTES, LARGEST_PAIR, shift_of
from fusewright.linalg.quantising import LEVELS, NARROWEST_RANGE, Quantised

QUANTISED = torch.int32  # the dtype of such panels, to a kernel
ROUNDED = torch.int8 if ADDS_PAIRS else FOR_ANY_BYTES  # of a row's bytes
FACTORS = 3  # floats after a row's bytes, and rows of them after a panel's words
_WHOLE = 1.5 * 2**23  # adding it rounds a float, and leaves the integer in its low bits


@inline
def is_quantised(panels: Array) -> bool:
    """Known as the kernel is compiled, since only integers lose the half."""
    return convert(panels, 0.5) == 0


def as_multiplied(weight: Quantised) -> Quantised:
    """The same weight, with the values that its panels hold."""
    if not ADDS_PAIRS:
        return weight
    least = weight.values.amin(1, keepdim=True)
    values = weight.values.view(torch.uint8) - least.view(torch.uint8)
    return weight._replace(values=values, offset=weight.offset + weight.scale * least)


def rounding_for(weight: Quantised) -> Tensor:
    """What `round_rows` needs of a weight: the most that the mean of two bytes may reach, and then the balance."""
    largest = max(1, int(as_multiplied(weight).values.max()))
    reach = (LARGEST_PAIR // largest - 1) / 2  # rounding may add 1 to a pair
    return torch.cat([torch.tensor([reach], device="cpu"), weight.balance[0]])


@staged
def round_rows(code: Code, rounded: Array, rows: Array, rounding: Array, panels: Array) -> None:
    """If the panels are quantised. It may work in place, and reads `rows` and `rounding` in whole vectors."""
    if panels.start.dtype != QUANTISED:
        return
    lanes, (count, depth), balance = TARGET.lanes(torch.float32), rows.shape, rounding.start + 1
    words = (depth + 3) // 4 * ROUNDED.itemsize

    def is_inside(k: Index) -> Staged:
        return code.constant(range(lanes), torch.int32, lanes) < (depth - k).to(torch.int32)

    with code.loop(0, count) as row:
        source, target = rows.start + row * rows.strides[0], rounded.start + row * rounded.strides[0]

        def balanced(k: Index) -> Staged:
            return is_inside(k).where((source + k).load(lanes), 0) * (balance + k).load(lanes)

        zeros = code.constant(0, torch.float32, lanes)
        lows, highs, low_pairs, high_pairs, sums, byte_sums = (code.variable(zeros) for _ in range(6))
        with code.loop(0, depth, lanes) as k:
            x = balanced(k)
            pairs = x + x.shuffled([lane ^ 1 for lane in range(lanes)])
            for least, most, each in ((lows, highs, x), (low_pairs, high_pairs, pairs)):
                least.set(each.minimum(least.get()))
                most.set(each.maximum(most.get()))
            sums.set(x + sums.get())
        low, low_pair = (least.get().across_lanes(Staged.minimum) for least in (lows, low_pairs))
        high, high_pair = (most.get().across_lanes(Staged.maximum) for most in (highs, high_pairs))
        step, centre = _finest_grid((low, high), (low_pair * 0.5, high_pair * 0.5), rounding.start[0])
        per_unit, bias = 1 / step, _WHOLE + shift_of(ROUNDED)
        with code.loop(0, depth, lanes) as k:
            whole = (balanced(k) - centre).fma(per_unit, bias)
            (target.view(ROUNDED) + k).store(whole.view(torch.int32).to(ROUNDED))
            byte_sums.set(is_inside(k).where(whole - _WHOLE, 0) + byte_sums.get())
        total, of_bytes = (each.get().across_lanes(Staged.__add__) for each in (sums, byte_sums))
        for position, factor in enumerate((step, (total - step * of_bytes) / depth.to(torch.float32), total)):
            target[words + position] = factor
        if ADDS_PAIRS:
            in_words, limit = target.view(torch.int32), 2 * rounding.start[0] + 1
            in_words[words + FACTORS] = words_in_couples(code, in_words, words, limit.to(torch.int32)).to(torch.int32)


def _finest_grid(ends: tuple[Staged, Staged], means: tuple[Staged, Staged], reach: Staged) -> tuple[Staged, Staged]:
    """The step, and the value of byte 0, with which a row's ends fit a byte, and its pairs' means the reach."""
    (low, high), (low_mean, high_mean) = ends, means
    step = (high - low).maximum(NARROWEST_RANGE) * (1 / LEVELS)
    if not ADDS_PAIRS:
        return step, step.fma(128, low)
    for span, steps in ((high - low_mean, 127), (high_mean - low, 128), (high_mean - low_mean, reach)):
        step = step.maximum(span / (reach + steps))
    return step, step.fma(128, low).minimum(step.fma(reach, low_mean))


def scaled_back(sums: Sequence[Staged], of_row: Pointer, of_columns: Sequence[Pointer], width: Index) -> list[Staged]:
    """One row's products, from its integer sums. The pointers are to the factors."""
    step, origin, total = (of_row[position] for position in range(FACTORS))
    products = []
    for whole, columns in zip(sums, of_columns, strict=True):
        scale, values, offset = ((columns + position * width).load(whole.lanes) for position in range(FACTORS))
        products.append(whole.to(torch.float32).fma(step, values * origin).fma(scale, offset * total))
    return products
