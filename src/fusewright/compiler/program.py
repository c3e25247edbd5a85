"""One graph, called as its source is: by position or by name, with nested arguments and results."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fusewright.compiler.arrays import check_mapping, to_arrays, to_tensor
from fusewright.compiler.errors import InputError
from fusewright.compiler.executable import Executable
from fusewright.compiler.exporting.branches import copy_decided
from fusewright.compiler.exporting.exportable import Exportable, Shapes, fixed_sizes, refusal, requested_shapes
from fusewright.compiler.graph import ops
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.folding import known_sizes
from fusewright.compiler.signature import Input, Output, Reshaped, Signature, bind, check_names, gather
from fusewright.compiler.trees import describe, leaves, map_leaves

_LEAVES = {"input": Input, "output": Output, "reshaped": Reshaped}


class Program:
    """The signature's inputs are the graph's, in order, and `results` is a nest with `Output`s among its leaves.

    By default it takes the graph's inputs by their names, and gives a lone tensor or a tuple.

    A call goes straight to the executable, which checks the tensors. Only one that it refuses, or that has another
    form than the plainest, is taken apart with care: to convert what can be, or to say what is wrong.
    """

    def __init__(
        self,
        executable: Executable,
        signature: Signature | None = None,
        results: Any = None,
        result_names: list[str] | None = None,
    ) -> None:
        graph = executable.graph
        outputs = tuple(map(Output, range(len(graph.outputs))))
        self.executable = executable
        self.signature = signature or Signature({form.name: form for form in inputs_of(executable)})
        self.results = results if results is not None else outputs[0] if len(outputs) == 1 else outputs
        self.result_names = result_names or result_names_of(self.results)
        self.nest = nester(self.results)
        self.gives_outputs_in_order = [leaf for leaf in leaves(self.results) if leaf is not None] == list(outputs)

    @property
    def inputs(self) -> list[Input]:
        return self.signature.inputs

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forms, tensors = self.signature.positional, []  # type: ignore[var-annotated]
        if not kwargs and forms is not None and gather(forms, args, tensors):
            try:
                return self.nest(self.executable(tensors))
            except InputError:
                pass
        return self._call_carefully(self.signature.admit(bind(self.signature.order, args, kwargs)))

    def run(self, arrays: Mapping[str, Any]) -> list[np.ndarray]:
        names = self.signature.names
        if type(arrays) is dict and len(arrays) == len(names) and self.gives_outputs_in_order:
            given = []
            for name in names:
                if type(array := arrays.get(name)) is not np.ndarray:
                    break
                given.append(array)
            else:
                try:
                    return self.executable.run(given)
                except (InputError, TypeError):
                    pass
        check_mapping(arrays)
        check_names(arrays, names)
        tensors = [form.admit(to_tensor(form.name, arrays[form.name], form.device)) for form in self.inputs]
        return to_arrays(self._call_carefully(tensors))

    def _call_carefully(self, tensors: Sequence[Tensor]) -> Any:
        try:
            return self.nest(self.executable(tensors))
        except InputError as error:  # an operator deep in the graph knows nothing of the call
            given = describe(dict(zip(self.signature.names, tensors, strict=True)))
            raise InputError(
                f"the model can't run on {given}: {error}. It was compiled for {self.signature}."
            ) from None

    def listing(self, stage: str) -> list[str]:
        return [f"graph({self.signature}):", *(f"    {line}" for line in self.executable.listing(stage))]

    def reset(self) -> None:
        """It keeps no state."""

    def branch(self) -> "Program":
        return self

    def exportable(self, shapes: Shapes) -> Exportable:
        graph, results = self.executable.graph, dict(enumerate(leaves(self.results)))
        fixed = fixed_sizes(graph, requested_shapes(self.inputs, shapes))
        outputs, tensors, varying = copy_decided(g := Builder(), graph, fixed), {}, []
        for at, leaf in results.items():
            if type(leaf) is Output:
                tensors[at] = outputs[leaf.position]
            elif type(leaf) is Reshaped and (shape := known_sizes(outputs[leaf.shape])) is not None:
                tensors[at] = ops.reshape(g, outputs[leaf.position], shape)
            elif type(leaf) is Reshaped:
                varying.append(self.result_names[at])
        if varying:
            raise refusal([f"the rank of the output {name!r} depends on sizes that are left open" for name in varying])
        return Exportable(g.finish([*tensors.values()]), [self.result_names[at] for at in tensors], fixed)

    def to_data(self) -> dict[str, Any]:
        forms = {"parameters": self.signature.parameters, "order": self.signature.order, "results": self.results}
        executable, names = self.executable.to_data(), self.result_names
        return {"kind": "program", "executable": executable, "forms": forms_to_data(forms), "result_names": names}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Program":
        forms = forms_from_data(data["forms"])
        signature = Signature(forms["parameters"], forms["order"])
        return cls(Executable.from_data(data["executable"]), signature, forms["results"], data["result_names"])


def inputs_of(executable: Executable) -> list[Input]:
    def shape_of(sizes: Sequence[Any]) -> tuple[int | str, ...]:
        return tuple(size if isinstance(size, int) else str(size) for size in sizes)

    return [Input(v.name, v.dtype, shape_of(v.shape), executable.device) for v in executable.graph.inputs]


def result_names_of(results: Any) -> list[str]:
    """One for each leaf, such as `result.1.0`."""
    names: list[str] = []
    map_leaves(lambda name, _: names.append(name), results, "result")
    return names


def nester(results: Any) -> Callable[[list[Tensor]], Any]:
    """From the graph's outputs to the results. Plain tuples of outputs cost no Python frame."""
    if type(results) is Output:
        return operator.itemgetter(results.position)
    if type(results) is Reshaped:
        return lambda outputs: outputs[results.position].view(outputs[results.shape].tolist())
    if type(results) is not tuple:
        return lambda outputs: map_leaves(lambda _, at: outputs[at.position] if type(at) is Output else at, results)
    if len(results) > 1 and all(type(part) is Output for part in results):
        return operator.itemgetter(*(part.position for part in results))
    parts = [nester(part) for part in results]
    return lambda outputs: tuple([part(outputs) for part in parts])


def forms_to_data(tree: Any) -> tuple[Any, list[tuple[Any, ...]]]:
    """The bare nest, and its leaves, each after its kind. So no class of ours is named."""

    def write(leaf: Any) -> tuple[Any, ...]:
        kind = next((name for name, known in _LEAVES.items() if type(leaf) is known), None)
        return (kind, *dataclasses.astuple(leaf)) if kind else ("value", leaf)

    return map_leaves(lambda *_: 0, tree), [write(leaf) for leaf in leaves(tree)]


def forms_from_data(data: tuple[Any, list[tuple[Any, ...]]]) -> Any:
    read = (_LEAVES[kind](*fields) if kind in _LEAVES else fields[0] for kind, *fields in data[1])
    return map_leaves(lambda *_: next(read), data[0])
