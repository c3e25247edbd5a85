"""Ranks that only a run can tell.

Each value in a graph has one rank. So where a node's rank hangs on a condition, as `Squeeze`'s and `If`'s can, the
graph branches there, and each side gets its own translation of all that follows.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch

from fusewright.compiler.errors import DamagedError, UnsupportedError, printable
from fusewright.compiler.frontends.onnx.structure import MOST_NESTING
from fusewright.compiler.graph import ops, sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.folding import known_sizes
from fusewright.compiler.graph.nodes import Graph, Value
from fusewright.compiler.graph.sizes import Expression, Size

Condition: TypeAlias = "Value | Expression | int"  # a size is 1 or 0


class Undecided(Exception):
    """A node can't be translated until this condition is taken to hold, or not to."""

    def __init__(self, condition: Condition) -> None:
        self.condition = condition


class RanksDiffer(Exception):
    """The two sides of a branch give these results different ranks."""

    def __init__(self, positions: Sequence[int]) -> None:
        self.positions = positions


def condition_of(truth: Value) -> Condition:
    known = known_sizes(truth)
    return known[0] if known and len(known) == 1 else truth


class Cases(Builder):
    """A builder that knows the conditions of the branches that it is in."""

    def __init__(self) -> None:
        super().__init__()
        self._assumed: dict[Condition, bool] = {}

    def knows(self, condition: Condition) -> bool:
        return isinstance(condition, int) or condition in self._assumed

    def holds(self, condition: Condition) -> bool:
        if not self.knows(condition):
            raise Undecided(condition)
        return bool(condition) if isinstance(condition, int) else self._assumed[condition]

    def has_value(self, size: Size, number: int) -> bool:
        condition = sizes.equal(size, number)
        return self.holds(condition if self.knows(condition) else self.facts.simplified(condition))

    def value_of(self, size: Size, most: int) -> int:
        """For a size that sets a rank."""
        if isinstance(size, int):
            return size
        for number in range(most + 1):
            if self.has_value(size, number):
                return number
        raise ValueError(f"it has more than {most} axes")

    def either(self, condition: Condition, side: Callable[[bool], Sequence[Value]]) -> Sequence[Value]:
        """`side(True)` where the condition holds, and `side(False)` elsewhere.

        Exporters leave sides that are only valid for other shapes. Such a side becomes a check that no call takes it.
        """
        if self.knows(condition):
            return side(self.holds(condition))
        graphs: dict[bool, Graph] = {}
        errors: dict[bool, ValueError] = {}
        for case in (True, False):
            try:
                with self._assuming(condition, case) as graph:
                    graph.outputs = list(side(case))
                graphs[case] = graph
            except (UnsupportedError, DamagedError):
                raise
            except ValueError as error:
                errors[case] = error
        if not graphs:
            raise errors[True]
        if errors:
            ((case, graph),) = graphs.items()
            self._require(condition, case, printable(errors[not case]).replace("{", "{{").replace("}", "}}"))
            self.graph.nodes += graph.nodes
            return graph.outputs
        pairs = enumerate(zip(graphs[True].outputs, graphs[False].outputs, strict=True))
        if positions := [position for position, (a, b) in pairs if a.rank != b.rank]:
            raise RanksDiffer(positions)
        truth = condition if isinstance(condition, Value) else self.sizes([condition], (), torch.bool)
        return ops.branch(self, truth, graphs[True], graphs[False])

    @contextlib.contextmanager
    def _assuming(self, condition: Condition, case: bool) -> Iterator[Graph]:
        if len(self._assumed) >= 2 * MOST_NESTING:
            raise UnsupportedError(f"its ranks hang on more than the limit of {2 * MOST_NESTING} conditions")
        self._assumed[condition] = case
        try:
            with self.nested() as graph:
                yield graph
        finally:
            del self._assumed[condition]

    def _require(self, condition: Condition, case: bool, message: str) -> None:
        if isinstance(condition, Value):
            self.check(0, message, truth=condition if case else ops.apply(self, "not", condition))
        else:
            self.check(condition - 1 if case else -condition, message)
