"""Running a file node by node, as a GPU does: each node computes in float32, and rounds what it stores.

ONNX Runtime's CPU provider keeps float32 from one node to the next, and so hides overflow.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fusewright.compiler.frontends.onnx.structure import Body, Node, Variable
from fusewright.compiler.frontends.onnx.walk import FAULTS, Scope, Walk, in_context
from fusewright.compiler.graph.interpreter import Interpreter
from fusewright.conversion.onnx.reading import File, captured_by
from fusewright.conversion.samples import Feed
from fusewright.conversion.streaming import Conversion, blocks_of
from fusewright.core.internals import dispatch_modes_disabled

# The floating-point inputs that say how an operator works, and are not what it works on.
SETTINGS = {"Pow": (1,), "Resize": (1, 2), "Upsample": (1,), "Dropout": (1,), "OneHot": (1,), "Range": (0, 1, 2)}

_COPIES = ("Cast", "Gather", "Shape", "Size")  # nothing to widen for, and a Gather's table is large


class Runner:
    """Runs the file in the dtypes that it has."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._last_reader = {variable: node for node in file.body.nodes for variable in node.reads()}

    def run(self, feed: Feed) -> list[Tensor]:
        body = self.file.body
        values = {variable: self._input(variable, feed[variable.name]) for variable in body.inputs}

        def read(variable: Variable) -> Tensor:
            return values[variable] if variable.data is None else variable.data

        with torch.no_grad():
            for node in body.nodes:
                inputs = [read(variable) if variable else None for variable in node.inputs]
                results = self._node(node, inputs, {each: read(each) for each in captured_by(node)})
                for variable, result in zip(filter(None, node.outputs), results, strict=True):
                    values[variable] = result
                    self.file.dtypes.setdefault(variable, result.dtype)
                for variable in node.reads():
                    if variable.data is not None:
                        self.file.pages.release(variable.data)
                    if self._last_reader[variable] is node and variable not in body.outputs:
                        values.pop(variable, None)
        return [read(variable) for variable in body.outputs]

    def _input(self, variable: Variable, tensor: Tensor) -> Tensor:
        self.file.dtypes.setdefault(variable, tensor.dtype)
        return tensor

    def _node(self, node: Node, inputs: Sequence[Tensor | None], captured: dict[Variable, Tensor]) -> list[Tensor]:
        if node.operator in _COPIES or captured or not any(is_half(tensor) for tensor in inputs):
            return self.evaluate(node, inputs, captured)
        results = self.evaluate(node, [x.float() if x is not None and is_half(x) else x for x in inputs], captured)
        return [result.half() if result.dtype == torch.float32 else result for result in results]

    def evaluate(self, node: Node, inputs: Sequence[Tensor | None], captured: dict[Variable, Tensor]) -> list[Tensor]:
        """Integers and settings are constants of the node's graph, so that only its arithmetic is left to run."""
        walk, scope, operands = Walk(self.file.opset, Body([], [node], [], [])), Scope(), []

        def bind(variable: Variable, tensor: Tensor, is_setting: bool = False) -> Variable:
            if is_setting or not tensor.is_floating_point():
                scope[variable] = walk.g.constant(tensor)
            else:
                scope[variable] = walk.g.input("", tensor.dtype, tensor.shape)
                operands.append(tensor)
            return variable

        with dispatch_modes_disabled():
            settings = SETTINGS.get(node.operator, ())
            own = [None if x is None else bind(Variable(""), x, at in settings) for at, x in enumerate(inputs)]
            for variable, tensor in captured.items():
                if variable.data is None:
                    bind(variable, tensor)
            outputs = partial(walk.values, list(filter(None, node.outputs)))
            graph = walk.g.finish(walk.run([replace(node, inputs=own)], scope, outputs))
        try:
            return Interpreter({}, {}).run(graph, operands)
        except FAULTS as error:
            raise in_context(f"{node.operator} node {node.name!r}", error) from error


class CastRunner(Runner):
    """Runs a float32 file as a plain converter would leave it, but for the `wide` nodes."""

    def __init__(self, file: File, dtype: torch.dtype, wide: Collection[Node]) -> None:
        super().__init__(file)
        self._dtype, self._wide = dtype, wide

    def _node(self, node: Node, inputs: Sequence[Tensor | None], captured: dict[Variable, Tensor]) -> list[Tensor]:
        if node in self._wide:
            return self.evaluate(node, inputs, captured)
        if node.operator not in _COPIES:
            exempt, pairs = SETTINGS.get(node.operator, ()), enumerate(zip(node.inputs, inputs, strict=True))
            inputs = [
                x if x is None or at in exempt else self._rounded(x, variable is not None and variable.data is not None)
                for at, (variable, x) in pairs
            ]
        return [self._rounded(result, False) for result in self.evaluate(node, inputs, captured)]

    def _rounded(self, tensor: Tensor, is_constant: bool) -> Tensor:
        """Converters clip constants."""
        if tensor.dtype != torch.float32:
            return tensor
        if not is_constant:
            return tensor.to(self._dtype).float()
        rounded, conversion = torch.empty_like(tensor), Conversion(tensor, (), self._dtype, self.file.pages)
        for index in blocks_of(tensor):
            rounded[index] = conversion.rows(index).nan_to_num_(torch.nan)
        return rounded


def is_half(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype == torch.float16
