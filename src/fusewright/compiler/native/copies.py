"""Removes copies by giving the source and the target one place in memory, as a register allocator coalesces moves.

That lets a producer write straight into its concatenation or the caller's output, and makes updates in place.
"""

from collections import defaultdict
from dataclasses import replace

from fusewright.compiler.graph import sizes
from fusewright.compiler.native.program import Block, Nest, Program, Statement, all_blocks, buffers_of, walk
from fusewright.compiler.native.views import Buffer, Role, View


def remove_copies(program: Program) -> None:
    for block in reversed(all_blocks(program.body)):  # inner ones first, while a loop's states are still marked
        inside = {*walk(block)}
        elsewhere = [statement for statement in walk(program.body) if statement not in inside]
        _Coalescer(block, {buffer for s in elsewhere for buffer in buffers_of(s.reads() + s.writes())}).run()
    for block in all_blocks(program.body):  # a later merge may have joined both ends of a copy that had to stay
        block[:] = [s for s in block if not (_source_of(s) and [_source_of(s)] == s.writes())]


def _source_of(statement: Statement) -> View | None:
    """If it is a plain copy."""
    if isinstance(statement, Nest) and statement.body.operation == "read" and not statement.displacement:
        return statement.body.view
    return None


class _Coalescer:
    """Positions are those of the block's own statements, which answer for the ones nested in them."""

    def __init__(self, block: Block, shared: set[Buffer]) -> None:
        self._block, self._shared = block, shared
        self._reads: defaultdict[Buffer, set[int]] = defaultdict(set)
        self._writes: defaultdict[Buffer, set[int]] = defaultdict(set)
        self._defined: dict[str, int] = {}
        for position, outer in enumerate(block):
            for statement in walk([outer]):
                for buffer in buffers_of(statement.reads()):
                    self._reads[buffer].add(position)
                for buffer in buffers_of(statement.writes()):
                    self._writes[buffer].add(position)
                self._defined |= {symbol.text: position for symbol in statement.defines()}

    def run(self) -> None:
        removed: set[Statement] = set()
        for position, copy in enumerate(self._block):
            if source := _source_of(copy):
                (target,) = copy.writes()
                if source == target or self._merge(source, target, position):
                    removed.add(copy)
        self._block[:] = [statement for statement in self._block if statement not in removed]

    def _merge(self, source: View, target: View, position: int) -> bool:
        old, new = source.buffer, target.buffer
        assert old
        assert new
        if old.role is not Role.WORKING or old in self._shared or old is new or old.dtype != new.dtype:
            return False
        if source.strides != target.strides or not source.is_whole() or not self._writes[old]:
            return False
        born, last_read = min(self._writes[old]), max(self._reads[old])
        if max(self._writes[old]) > position or (old.is_overread and new.role is not Role.WORKING):
            return False
        if any(self._defined.get(name, -1) >= born for name in sizes.symbols_in((target.offset, new.count))):
            return False
        if new.is_rewritten:
            uses = (self._reads[new] | self._writes[new]) - {position}
            if any(born < use < position for use in uses) or (
                born in uses and not self._is_in_place(born, source, target)
            ):
                return False
            if any(position < write <= last_read for write in self._writes[new]):
                return False

        def moved(view: View) -> View:
            return replace(view, buffer=new, offset=view.offset + target.offset) if view.buffer is old else view

        for use in self._reads[old] | self._writes[old]:
            for statement in walk([self._block[use]]):
                statement.change_views(moved)
        self._reads[new] |= self._reads.pop(old) - {position}
        self._writes[new] = (self._writes[new] - {position}) | self._writes.pop(old)
        new.is_overread |= old.is_overread
        return True

    def _is_in_place(self, position: int, source: View, target: View) -> bool:
        """Whether the statement that starts the source reads each element of the target only to replace it."""
        nest = self._block[position]
        if not isinstance(nest, Nest) or nest.displacement or nest.target.buffer is not source.buffer:
            return False
        own = replace(nest.target, buffer=target.buffer, offset=nest.target.offset + target.offset)
        if any(view.buffer is target.buffer for term in nest.terms()[1:] for view in term.views()):
            return False
        uses = [part for part in nest.body.parts() if part.view and part.view.buffer is target.buffer]
        return all(part.view == own and part.operation == "read" for part in uses)
