"""Takes the branches that fixed sizes decide. A rank may then be known, or a call into torch gone."""

from collections.abc import Mapping

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.folding import known_sizes
from fusewright.compiler.graph.nodes import Graph, Node, Value
from fusewright.compiler.passes.rewriting import Copier


def copy_decided(g: Builder, graph: Graph, fixed: Mapping[str, int]) -> list[Value]:
    """Copies the graph into an empty builder, and gives its outputs. The inputs keep their symbols."""
    g.reserve_symbols(graph)
    copier = _Deciding(g, {value: g.input(value.name, *value.type) for value in graph.inputs}, fixed)
    for node in graph.nodes:
        copier.copy(node)
    return [copier[value] for value in graph.outputs]


class _Deciding(Copier):
    def __init__(self, g: Builder, new: dict[Value, Value], fixed: Mapping[str, int]) -> None:
        super().__init__(g, new)
        self._fixed = fixed

    def copy(self, node: Node) -> tuple[Value, ...]:
        known = known_sizes(self[node.inputs[0]]) if node.operator in ("branch", "size") else None
        if known and node.operator == "size":
            self.symbols[node.defines[0].text] = known[0]
            return ()
        if not known or not isinstance(truth := sizes.substitute(known[0], self._fixed), int):
            return super().copy(node)
        side = node["then" if truth else "otherwise"]
        for inner in side.nodes:
            self.copy(inner)
        for outer, inner in zip(node.outputs, side.outputs, strict=True):
            self.new[outer] = self[inner]
            pairs = zip(outer.shape, self[inner].shape, strict=True)
            self.symbols |= {str(symbol): size for symbol, size in pairs if symbol in node.defines}
        return tuple(self[value] for value in node.outputs)
