"""A program as text, one statement to a line."""

from collections.abc import Iterator

from fusewright.compiler.errors import printable
from fusewright.compiler.native.program import (
    Block,
    Branch,
    Check,
    Define,
    Launch,
    Loop,
    Nest,
    Program,
    SetSizes,
    Stop,
    TorchCall,
)
from fusewright.compiler.native.terms import Term
from fusewright.compiler.native.views import Buffer, View


def listing(program: Program) -> list[str]:
    """A view is its buffer, its offset, and a size and stride for each axis."""
    return [*map(printable, _Printer().lines(program.body))]


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Buffer, str] = {}

    def lines(self, block: Block) -> Iterator[str]:
        for statement in block:
            match statement:
                case Nest():
                    yield self._nest(statement)
                case Check(scalar, size):
                    yield f"check {self._view(scalar) if scalar else f'{size} >= 0'}"
                case Define(scalar, symbols, values):
                    yield f"{', '.join(map(str, symbols))} = {self._view(scalar) if scalar else values}"
                case SetSizes(target, values):
                    yield f"{self._view(target)} = {values}"
                case Branch(View() as scalar):
                    yield f"if {self._view(scalar)}:"
                case Loop(count, index, reverse):
                    yield f"for {index} in {'reversed ' * reverse}range({count}):"
                case Stop(View() as scalar):
                    yield f"go on if {self._view(scalar)}"
                case Launch(kernel):
                    yield self._call(f"kernel {kernel.function.__name__}", statement)
                case TorchCall(node):
                    yield self._call(f"torch {node.attributes.get('function', node.operator)}", statement)
            for position, inner in enumerate(statement.blocks()):
                yield from ["else:"] * position
                yield from (f"    {line}" for line in self.lines(inner))

    def _nest(self, nest: Nest) -> str:
        line = f"{self._view(nest.target)} = {self._term(nest.body)}"
        if nest.displacement:
            return f"{line}, displaced by {self._term(nest.displacement)}"
        kind = "product" if nest.is_product else nest.function
        if nest.pooling:
            line += f", where total = {nest.pooling.function} of {self._term(nest.pooling.term)}"
        if nest.winograd:
            kind = "Winograd product"
        return f"{line}, where total = {kind} of {self._term(nest.summand)}" if nest.summand else line

    def _term(self, term: Term) -> str:
        """A part that is used again is named, as by Python's `:=`."""
        parts = term.parts()
        uses = [operand for part in parts for operand in part.operands]
        named: dict[Term, str] = {}

        def spell(part: Term) -> str:
            if part in named:
                return named[part]
            inside = [*([self._view(part.view)] if part.view else []), *map(spell, part.operands)]
            inside += [] if part.detail is None else [str(part.detail)]
            is_plain = part.operation in ("read", "literal")
            text = inside[0] if is_plain else f"{part.operation}({', '.join(inside)})" if inside else part.operation
            if uses.count(part) > 1 and (part.operands or part.view):
                return f"({named.setdefault(part, f't{len(named)}')} := {text})"
            return text

        return spell(term)

    def _call(self, name: str, call: Launch | TorchCall) -> str:
        return f"{', '.join(map(self._view, call.writes()))} = {name}({', '.join(map(self._view, call.reads()))})"

    def _view(self, view: View) -> str:
        buffer = view.buffer
        name = self._names.setdefault(buffer, f"{buffer.role.name.lower()}{len(self._names)}") if buffer else ""
        axes = ", ".join(f"{size}:{stride}" for size, stride in zip(view.shape, view.strides, strict=True) if size != 1)
        return f"{name}{'' if view.offset == 0 else f'+{view.offset}'}[{axes}]"
