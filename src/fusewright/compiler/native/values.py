"""Where each of a graph's values is while it is being lowered: still an expression, or in memory in some layout."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence

import torch

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.nodes import Value
from fusewright.compiler.graph.sizes import Size
from fusewright.compiler.native import terms, views
from fusewright.compiler.native.program import Block, Nest
from fusewright.compiler.native.terms import Piece, Term
from fusewright.compiler.native.views import Buffer, Role, View
from fusewright.core.staging.values import DTYPES, computed_in

_LARGEST_TERM = 48  # operations; a longer one would run out of registers


class Values:
    def __init__(self, block: Block) -> None:
        self.block = block
        self._pieces: ChainMap[Value, list[Piece]] = ChainMap()
        self._constants: dict[Value, View] = {}
        self.packed: ChainMap[Value, View] = ChainMap()  # products' right sides

    @contextlib.contextmanager
    def nested(self) -> Iterator[Block]:
        """What is stored in there may never run, so it is forgotten afterwards."""
        outer = self.block, self._pieces, self.packed
        self.block, self._pieces, self.packed = [], self._pieces.new_child(), self.packed.new_child()
        yield self.block
        self.block, self._pieces, self.packed = outer

    def new(self, dtype: torch.dtype, shape: Sequence[Size], order: Sequence[int] | None = None) -> View:
        """Working memory. Half precision stays float32 there."""
        return views.dense(Buffer(Role.WORKING, computed_in(dtype), sizes.product(shape)), shape, order)

    def bind(self, value: Value, source: Term | View | list[Piece]) -> None:
        if not isinstance(source, list):
            source = [Piece((0,) * value.rank, value.shape, terms.read(source) if isinstance(source, View) else source)]
        self._pieces[value] = source
        if len(source[0].term.parts()) > _LARGEST_TERM:
            self.store(value)

    def pieces(self, value: Value) -> list[Piece]:
        if value.data is not None and value not in self._pieces:
            distinct = value.data[tuple(slice(None) if stride else slice(1) for stride in value.data.stride())]
            if distinct.numel() == 1 and value.dtype in DTYPES and _is_no_weight(distinct):
                return [Piece((0,) * value.rank, value.shape, terms.literal(distinct.item(), value.dtype))]
            view = self._constants.setdefault(value, views.of_tensor(value.data))
            return [Piece((0,) * value.rank, value.shape, terms.read(view))]
        return self._pieces[value]

    def term(self, value: Value) -> Term:
        if len(self.pieces(value)) > 1:
            self.store(value)
        return self.pieces(value)[0].term

    def in_memory(self, value: Value) -> View | None:
        first, *others = self.pieces(value)
        return first.term.view if first.term.operation == "read" and not others else None

    def view(self, value: Value, order: Sequence[int] | None = None) -> View:
        """In memory as it is, or else newly stored with its axes in this order."""
        return self.in_memory(value) or self.store(value, order)

    def in_rows(self, value: Value, dtype: torch.dtype) -> View:
        """As a kernel takes an array: in this dtype, with a contiguous last axis."""
        view = self.in_memory(value)
        if view and view.buffer and view.buffer.dtype == dtype and 1 in (view.strides[-1], view.shape[-1]):
            return view
        return self.store(value, range(value.rank))

    def store(self, value: Value, order: Sequence[int] | None = None) -> View:
        target = self.new(value.dtype, value.shape, self.natural_order(value) if order is None else order)
        self.write(target, value)
        self.bind(value, target)
        return target

    def natural_order(self, value: Value) -> list[int]:
        return views.memory_order(value.shape, [view for piece in self.pieces(value) for view in piece.term.views()])

    def write(self, target: View, value: Value) -> None:
        for starts, shape, term in self.pieces(value):
            if 0 not in shape:
                self.block.append(Nest(target.boxed(starts, shape), term))

    def viewed(self, value: Value, change: Callable[[View], View]) -> Term:
        return self.term(value).through(change)


def _is_no_weight(scalar: torch.Tensor) -> bool:
    """Round numbers are compiled in. Others stay in memory, so that a model's next checkpoint finds its code cached."""
    return not scalar.is_floating_point() or bool(scalar.bfloat16() == scalar)
