"""Computes before a loop what is the same at each of its steps, as a decoder's attention keys are.

This serves any loop, also one that may stop early or whose sizes depend on data, which `hoisting` leaves alone.
"""

from collections.abc import Sequence
from dataclasses import replace

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.nodes import Graph, Node, Value, symbols_used
from fusewright.compiler.passes.batching import is_zero
from fusewright.compiler.passes.rewriting import Copier


def with_invariants_first(g: Builder, scan: Node, first: list[Value]) -> Sequence[Value] | None:
    step = scan["step"]
    # With no step to run, such work might fail a check that the model never reaches.
    if not g.facts.proves(scan["count"] - 1):
        return None
    symbols = {scan["index"].text, *(symbol.text for node in step.walk() for symbol in node.defines)}
    for state, start in zip(step.inputs, first, strict=True):
        symbols |= sizes.symbols_in(state.shape) - sizes.symbols_in(start.shape)
    triples = zip(step.inputs, step.outputs, first, strict=False)
    steady = {old: start for old, new, start in triples if _origin(new) is old and old.type == new.type == start.type}
    varying, kept, copier = set(step.inputs) - steady.keys(), [], Copier(g, steady)
    for node in step.nodes:
        calls_torch = any(each.operator == "opaque" for each in Graph(nodes=[node]).walk())  # it may be random
        if calls_torch or node.defines or symbols_used(node) & symbols or not varying.isdisjoint(node.reads()):
            varying.update(node.outputs)
            kept.append(node)
        else:
            copier.copy(node)
    rest = Graph(step.inputs, kept, step.outputs)
    return copier.copy(replace(scan, inputs=tuple(first), attributes={**scan.attributes, "step": rest}))


def _origin(value: Value) -> Value:
    """What it is a copy of. Paddle's exporter copies by adding 0, which changes no more than the sign of a zero."""
    while (node := value.node) and (
        node.operator == "reshape" or (node.operator == "map" and node["function"] == "add" and is_zero(node.inputs[1]))
    ):
        value = node.inputs[0]
    return value
