"""The statements that a graph is lowered to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fusewright.compiler.graph.nodes import Node, Value
from fusewright.compiler.graph.sizes import Expression, Shape, Size, minimum, symbol
from fusewright.compiler.native.schedules import Pairing, Scratch
from fusewright.compiler.native.terms import Term
from fusewright.compiler.native.views import Buffer, View
from fusewright.core.kernel import Kernel

Block: TypeAlias = list["Statement"]
Change: TypeAlias = Callable[[View], View]


class Statement:
    def reads(self) -> list[View]:
        return []

    def writes(self) -> list[View]:
        return []

    def blocks(self) -> list[Block]:
        return []

    def defines(self) -> list[Expression]:
        return []

    def change_views(self, change: Change) -> None:
        """Not in its blocks."""


class Pooling(NamedTuple):
    """A second reduction, after a product's: the `function` of `term` along the last `axes` before the columns.

    In the term, `total` is the product's. In the nest's body it is this one's.
    """

    function: str
    term: Term
    axes: int


class Winograd(NamedTuple):
    """How a product's rows share their multiplications."""

    pairings: tuple[Pairing, ...]
    cost: float  # of a cell, in rows of a direct product
    fewest: int  # cells; a call with fewer is direct
    layout: Scratch
    scratch: View


@dataclass(eq=False)
class Nest(Statement):
    """`target[i] = body(i)`, where the body may use a `total`: the `function` of `summand(i, k)` over `k` in `depth`.

    In a product the summand multiplies two reads, and the last axis of `i` is the columns of the second.
    """

    target: View
    body: Term
    function: str | None = None
    summand: Term | None = None
    depth: Shape = ()
    is_product: bool = False
    displacement: Term | None = None  # a scatter's: added to each place in the target, in the order of `i`
    pooling: Pooling | None = None
    winograd: Winograd | None = None

    def terms(self) -> list[Term]:
        pooled = self.pooling.term if self.pooling else None
        return [term for term in (self.body, self.summand, self.displacement, pooled) if term]

    def reads(self) -> list[View]:
        scratch = [self.winograd.scratch] if self.winograd else []
        return [view for term in self.terms() for view in term.views() if view.buffer] + scratch

    def writes(self) -> list[View]:
        return [self.target]

    def change_views(self, change: Change) -> None:
        self.target, self.body = change(self.target), self.body.through(change)
        self.summand, self.displacement = (term and term.through(change) for term in (self.summand, self.displacement))
        self.pooling = self.pooling and self.pooling._replace(term=self.pooling.term.through(change))


@dataclass(eq=False)
class _Reading(Statement):
    scalar: View | None

    def reads(self) -> list[View]:
        return [self.scalar] if self.scalar else []

    def change_views(self, change: Change) -> None:
        self.scalar = self.scalar and change(self.scalar)


@dataclass(eq=False)
class Check(_Reading):
    """Ends the call with an error unless the scalar is true, and the size is not negative."""

    at_least_zero: Size
    message: str
    shown: Shape


@dataclass(eq=False)
class Define(_Reading):
    """Gives symbols their values: sizes, or the scalar."""

    symbols: list[Expression]
    values: Shape = ()

    def defines(self) -> list[Expression]:
        return self.symbols


@dataclass(eq=False)
class Stop(_Reading):
    """Makes this step of a loop the last, unless the scalar is true."""


@dataclass(eq=False)
class Branch(_Reading):
    then: Block
    otherwise: Block

    def blocks(self) -> list[Block]:
        return [self.then, self.otherwise]


class Stretches(NamedTuple):
    """Each turn of the loop takes `length` of a scan's steps: the `most`, or what is left of the `total`."""

    length: Expression
    most: Size
    total: Size


class Division(NamedTuple):
    """No row of the loop reads another. So each thread runs all its steps, for `length` rows from the `first`."""

    first: Expression
    length: Expression
    rows: Size


@dataclass(eq=False)
class Loop(Statement):
    count: Size
    index: Expression
    reverse: bool
    body: Block
    steps_taken: Expression | None
    stretches: Stretches | None = None
    division: Division | None = None

    def largest(self) -> dict[str, Size]:
        """The most that each size can be which changes from turn to turn, or from thread to thread."""
        if self.stretches:
            return {self.stretches.length.text: minimum(self.stretches.most, self.stretches.total)}
        return {self.division.length.text: self.division.rows} if self.division else {}

    def blocks(self) -> list[Block]:
        return [self.body]

    def defines(self) -> list[Expression]:
        return [self.index, *([self.steps_taken] if self.steps_taken is not None else [])]


@dataclass(eq=False)
class SetSizes(Statement):
    target: View
    values: Shape

    def writes(self) -> list[View]:
        return [self.target]

    def change_views(self, change: Change) -> None:
        self.target = change(self.target)


@dataclass(eq=False)
class Launch(Statement):
    """One of the tuned kernels. Its arguments are those of a `Frame`, with views for arrays, and `THREADS`."""

    kernel: Kernel[...]
    arguments: tuple[Any, ...]
    written: list[View]
    ticks: Size  # its time, roughly

    def reads(self) -> list[View]:
        found: list[View] = []
        _map_views(lambda view: found.append(view) or view, self.arguments)  # type: ignore[func-returns-value]
        return [view for view in found if view.buffer and view not in self.written]

    def writes(self) -> list[View]:
        return self.written

    def change_views(self, change: Change) -> None:
        self.arguments, self.written = _map_views(change, self.arguments), [*map(change, self.written)]


@dataclass(eq=False)
class TorchCall(Statement):
    """A node that runs by its meaning, on contiguous tensors."""

    node: Node
    operands: dict[Value, View]
    results: list[View]

    def reads(self) -> list[View]:
        return list(self.operands.values())

    def writes(self) -> list[View]:
        return self.results

    def defines(self) -> list[Expression]:
        return list(self.node.defines)

    def change_views(self, change: Change) -> None:
        self.operands = {value: change(view) for value, view in self.operands.items()}


@dataclass(eq=False)
class Program:
    symbols: list[Expression]  # the inputs' dynamic sizes
    inputs: list[View]
    outputs: list[View] = field(default_factory=list)
    body: Block = field(default_factory=list)


THREADS = symbol("threads()", 1)  # known only to the call. No graph can have a symbol of this name.


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks():
            yield from walk(inner)


def all_blocks(block: Block) -> list[Block]:
    return [block, *(inner for statement in walk(block) for inner in statement.blocks())]


def buffers_of(views: list[View]) -> list[Buffer]:
    return list(dict.fromkeys(view.buffer for view in views if view.buffer))


def _map_views(change: Change, argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), (_map_views(change, part) for part in argument))
    return change(argument) if isinstance(argument, View) else argument
