"""What the passes share: copying a graph through a builder, with some of its nodes replaced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.nodes import Graph, Node, Type, Value, map_attribute
from fusewright.compiler.graph.sizes import Expression, Size

# It gets the node, with its graphs rewritten, and its new inputs. It gives values of the outputs' very types, or None.
Rule = Callable[[Builder, Node, list[Value]], Sequence[Value] | None]


def rewrite(graph: Graph, operator: str, rule: Rule) -> Graph:
    if all(node.operator != operator for node in graph.walk()):
        return graph
    g, new = Builder(), dict[Value, Value]()
    g.reserve_symbols(graph)

    def renewed(value: Value) -> Value:
        if value not in new and value.data is not None:
            new[value] = g.constant(value.data)
        return new[value]

    def copy(old: Graph) -> list[Value]:
        new.update({value: g.input(value.name, value.dtype, value.shape) for value in old.inputs})
        for node in old.nodes:
            inputs = [*map(renewed, node.inputs)]
            attributes = {key: nested(x) if isinstance(x, Graph) else x for key, x in node.attributes.items()}
            results = rule(g, replace(node, attributes=attributes), inputs) if node.operator == operator else None
            if results is None:
                results = g.add_node(node.operator, inputs, [x.type for x in node.outputs], attributes, node.defines)
            new.update(zip(node.outputs, results, strict=True))
        return [*map(renewed, old.outputs)]

    def nested(old: Graph) -> Graph:
        with g.nested() as inner:
            inner.outputs = copy(old)
        return inner

    return g.finish(copy(graph))


class Copier:
    """Copies nodes to where the builder is. `new` has what each value has become, and any other stays itself."""

    def __init__(self, g: Builder, new: dict[Value, Value], symbols: Mapping[str, Size] | None = None) -> None:
        self._g, self.new, self.symbols = g, new, dict(symbols or {})

    def __getitem__(self, value: Value) -> Value:
        return self.new.get(value, value)

    def copy(self, node: Node) -> tuple[Value, ...]:
        inputs, types = [self[value] for value in node.inputs], [*map(self._type, node.outputs)]
        attributes = map_attribute(self._attribute, node.attributes)
        results = self._g.add_node(node.operator, inputs, types, attributes, node.defines)
        self.new.update(zip(node.outputs, results, strict=True))
        return results

    def _type(self, value: Value) -> Type:
        return Type(value.dtype, tuple(sizes.substitute(size, self.symbols) for size in value.shape))

    def _attribute(self, leaf: Any) -> Any:
        if not isinstance(leaf, Graph):
            return sizes.substitute(leaf, self.symbols) if isinstance(leaf, Expression) else leaf
        with self._g.nested() as inner:
            self.new.update({value: self._g.input(value.name, *self._type(value)) for value in leaf.inputs})
            for node in leaf.nodes:
                self.copy(node)
            inner.outputs = [self[value] for value in leaf.outputs]
        return inner
