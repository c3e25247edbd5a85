"""Joins the products of one weight with many slices of one value, which is what an unrolled recurrent layer has.

Each alone would fetch the whole weight for a row or two.
"""

from collections import defaultdict
from collections.abc import Sequence

from fusewright.compiler.graph import ops, sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.nodes import Graph, Node, Value, symbols_used
from fusewright.compiler.graph.operators import VIEWS
from fusewright.compiler.passes.rewriting import Copier, rewrite

_FEWEST_PRODUCTS = 3  # two would only repay the copy of their operands
_MOST_ROWS = 128  # a product of more fetches its weight seldom enough. A dynamic batch counts for fewer.


def join_unrolled_products(graph: Graph) -> Graph:
    alike: defaultdict[object, dict[Value, None]] = defaultdict(dict)
    for node in graph.nodes:
        if node.operator == "matmul" and node.inputs[1].data is not None and node.inputs[1].rank == 2:
            left, weight = node.inputs
            if left.dtype.is_floating_point and sizes.estimate(sizes.product(left.shape[:-1])) <= _MOST_ROWS:
                alike[_views_before(left)[0], left.type, weight][node.outputs[0]] = None
    groups = {result: [*group] for group in alike.values() if len(group) >= _FEWEST_PRODUCTS for result in group}
    joined: dict[Value, Value] = {}

    def rule(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        (result,) = node.outputs
        if result not in groups:
            return None
        if result not in joined:
            (source, chain), lefts = _views_before(node.inputs[0]), []
            new = inputs[0]
            for _ in chain:
                new = new.node.inputs[0]  # type: ignore[union-attr]
            copier = Copier(g, {source: new})
            for left in (member.node.inputs[0] for member in groups[result] if member.node):
                for view in _views_before(left)[1]:
                    copier.copy(view)
                lefts.append(copier[left])
            whole = ops.matmul(g, ops.stack(g, lefts, 0), inputs[1], result.dtype)
            joined.update({member: ops.step_of(g, whole, at) for at, member in enumerate(groups[result])})
        return [joined[result]]

    return rewrite(graph, "matmul", rule) if groups else graph


def _views_before(value: Value) -> tuple[Value, list[Node]]:
    """What it is a view of, and the way from there. No step of that may need a check or a size that comes later."""
    chain: list[Node] = []
    while (node := value.node) and node.operator in VIEWS and _is_always_valid(node):
        chain.append(node)
        value = node.inputs[0]
    return value, chain[::-1]


def _is_always_valid(node: Node) -> bool:
    (x,), (result,) = node.inputs, node.outputs
    if not symbols_used(node) <= sizes.symbols_in(x.shape):
        return False
    if node.operator == "slice":
        ends = node["start"], node["start"] + (node["size"] - 1) * node["step"]
        return all(sizes.is_at_least(end, 0) and sizes.is_at_least(x.shape[node["axis"]] - 1, end) for end in ends)
    return node.operator == "permute" or sorted(map(str, _long(x))) == sorted(map(str, _long(result)))


def _long(value: Value) -> list[sizes.Size]:
    return [size for size in value.shape if size != 1]
