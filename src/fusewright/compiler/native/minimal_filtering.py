"""Winograd's minimal filtering: two neighbouring outputs of three taps take four multiplications in place of six.

    m0 = (d0 - d2) g0                    y0 = m0 + m1 + m2
    m1 = (d1 + d2) (g0 + g1 + g2) / 2    y1 = m1 - m2 + m3
    m2 = (d2 - d1) (g0 - g1 + g2) / 2
    m3 = (d3 - d1) g2

A longer window goes three taps at a time, and all of them add to the same four sums. Neither output reads an input
outside its own window. Larger tiles would save more, but they do, and their rounding is several times as large.

The elements are tensors for the weights, and staged vectors for the rest.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

_Line: TypeAlias = dict[Any, Any]
_Grid: TypeAlias = dict[tuple[Any, ...], Any]


def input_factors(inputs: Callable[[tuple[int, ...]], Any], window: Sequence[int]) -> list[Any]:
    """Those of the first sum, then of the second, and so on. Each axis has one more input than it has taps."""
    return _by_sum(_separably(_input_factors, inputs, [taps + 1 for taps in window]))


def weight_factors(weights: Callable[[tuple[int, ...]], Any], window: Sequence[int]) -> list[Any]:
    """In the same order."""
    return _by_sum(_separably(_weight_factors, weights, window))


def factor_counts(window: Sequence[int]) -> list[int]:
    """How many products each of the `4 ** len(window)` sums has."""
    counts = Counter(_sum_of(key) for key in _separably(_weight_factors, lambda _: 0, window))
    return [count for _, count in sorted(counts.items())]


def outputs(sums: Sequence[Any], rank: int) -> _Grid:
    """By their place, which is 0 or 1 along each axis."""
    by_place = dict(zip(itertools.product(range(4), repeat=rank), sums, strict=True))
    return _separably(lambda m: {0: m[0] + m[1] + m[2], 1: m[1] - m[2] + m[3]}, by_place.__getitem__, [4] * rank)


def _input_factors(inputs: list[Any]) -> _Line:
    factors: _Line = {}
    for at in range(0, len(inputs) - 1, 3):
        match inputs[at : at + 4]:
            case d0, d1, d2, d3:
                factors |= {(0, at): d0 - d2, (1, at): d1 + d2, (2, at): d2 - d1, (3, at): d3 - d1}
            case d0, d1, d2:
                factors |= {(0, at): d0 - d1, (1, at): d1, (3, at): d2 - d1}
            case d0, d1:
                factors |= {(0, at): d0, (3, at): d1}
    return factors


def _weight_factors(weights: list[Any]) -> _Line:
    factors: _Line = {}
    for at in range(0, len(weights), 3):
        match weights[at : at + 3]:
            case g0, g1, g2:
                ends = g0 + g2
                factors |= {(0, at): g0, (1, at): (ends + g1) / 2, (2, at): (ends - g1) / 2, (3, at): g2}
            case g0, g1:
                factors |= {(0, at): g0, (1, at): g0 + g1, (3, at): g1}
            case (g0,):
                factors |= {(0, at): g0, (3, at): g0}
    return factors


def _separably(
    change: Callable[[list[Any]], _Line], at: Callable[[tuple[int, ...]], Any], shape: Sequence[int]
) -> _Grid:
    """Changes each line along the first axis, which then becomes the last, until every axis has had its turn."""
    grid: _Grid = {place: at(place) for place in itertools.product(*map(range, shape))}
    for _ in shape:
        lines = defaultdict(list)
        for place in sorted(grid):
            lines[place[1:]].append(grid[place])
        grid = {(*rest, key): element for rest, line in lines.items() for key, element in change(line).items()}
    return grid


def _by_sum(grid: _Grid) -> list[Any]:
    return [grid[key] for key in sorted(grid, key=lambda key: (_sum_of(key), key))]


def _sum_of(key: tuple[tuple[int, int], ...]) -> tuple[int, ...]:
    return tuple(which for which, _ in key)
