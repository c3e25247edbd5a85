"""Runs a graph by its operators' meanings: the tests' oracle, and the path for devices other than the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.compiler.errors import InputError
from fusewright.compiler.graph.nodes import Graph, Node, Value, map_attribute
from fusewright.compiler.graph.operators import MEANINGS
from fusewright.compiler.graph.sizes import LARGEST, Expression, atom_of, evaluate
from fusewright.core.dtypes import holder

CPU = torch.device("cpu")


class Interpreter:
    """One run. `values` starts with any constants that are already on the device."""

    def __init__(self, values: dict[Value, Tensor], sizes: dict[str, int], device: torch.device = CPU) -> None:
        self.values, self.sizes, self._device = values, sizes, device

    def run(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        for value, tensor in zip(graph.inputs, inputs, strict=True):
            self.values[value] = tensor
            self._learn_sizes(value, tensor)
        own = {value for node in graph.nodes for value in node.outputs} - {*graph.outputs}
        last_reader = {value: node for node in graph.nodes for value in node.reads()}
        for node in graph.nodes:
            self.values.update(zip(node.outputs, self.run_node(node), strict=True))
            for value in own.intersection(node.reads()):
                if last_reader[value] is node:
                    del self.values[value]
        return [self._read(value) for value in graph.outputs]

    def evaluated(self, nest: Any) -> Any:
        """With numbers for the sizes that are known by now."""
        return map_attribute(self._evaluate, nest)

    def run_node(self, node: Node, evaluated: Any = None) -> list[Tensor]:
        """`evaluated` has its attributes and its outputs' shapes, from an earlier run at the same sizes."""
        inputs = [self._read(value) for value in node.inputs]
        attributes, shapes = evaluated or self.evaluated((node.attributes, [value.shape for value in node.outputs]))
        if node.operator == "size":
            self.sizes[node.defines[0].text] = max(-LARGEST, min(int(inputs[0]), LARGEST))
            return []
        if node.operator == "branch":
            results = self.run(node["then" if inputs[0] else "otherwise"], [])
        elif node.operator == "scan":
            results = self._scan(node, inputs, attributes["count"])
        else:
            if any(holder(self._device, value.dtype) != self._device for value in (*node.inputs, *node.outputs)):
                inputs = [tensor.cpu() for tensor in inputs]
            results = MEANINGS[node.operator](*inputs, **attributes)
        tensors = [results] if isinstance(results, Tensor) else list(results)
        if node.defines:
            for value, tensor in zip(node.outputs, tensors, strict=True):
                self._learn_sizes(value, tensor, node.defines)
            shapes = self.evaluated([value.shape for value in node.outputs])
        for shape, tensor in zip(shapes, tensors, strict=True):
            if tensor.shape != shape:
                name = node.attributes.get("function", node.operator)
                raise InputError(f"{name} gave the shape {tuple(tensor.shape)}, where the graph needs {shape}")
        return [self._placed(tensor, value) for value, tensor in zip(node.outputs, tensors, strict=True)]

    def _scan(self, node: Node, states: list[Tensor], count: int) -> list[Tensor]:
        steps: list[list[Tensor]] = []
        stretches = node.attributes.get("stretches")
        for index in range(count)[:: -1 if node["reverse"] else 1]:
            self.sizes[node["index"].text] = index
            if stretches:
                most, total = map(self._evaluate, stretches[1:])
                self.sizes[stretches[0].text] = min(most, total - index * most)
            results = self.run(node["step"], states)
            goes_on = results.pop() if node["may_stop"] else True
            states = results[: len(states)]
            steps.append(results[len(states) :])
            if not goes_on:
                break
        if steps:
            join = torch.cat if stretches else torch.stack
            return [*states, *map(join, zip(*steps[:: -1 if node["reverse"] else 1], strict=True))]
        unknown = {**self.sizes, **{symbol.text: 0 for symbol in node.defines}}
        shapes = [[evaluate(size, unknown) for size in value.shape] for value in node.outputs[len(states) :]]
        return [*states, *(torch.zeros(shape, device=self._device) for shape in shapes)]

    def _read(self, value: Value) -> Tensor:
        if value.data is not None and value not in self.values:
            return self._placed(value.data, value)
        return self.values[value]

    def _placed(self, tensor: Tensor, value: Value) -> Tensor:
        return tensor.to(value.dtype).to(holder(self._device, value.dtype))

    def _evaluate(self, leaf: Any) -> Any:
        is_known = isinstance(leaf, Expression) and leaf.symbols <= self.sizes.keys()
        return evaluate(leaf, self.sizes) if is_known else leaf

    def _learn_sizes(self, value: Value, tensor: Tensor, among: Sequence[Expression] | None = None) -> None:
        for size, actual in zip(value.shape, tensor.shape, strict=False):
            if (atom := atom_of(size)) and atom.kind == "symbol" and (among is None or size in among):
                self.sizes[atom.text] = actual
