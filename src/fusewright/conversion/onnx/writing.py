"""The float16 form of a file: the same nodes, scaled constants, and a `Cast` wherever two dtypes meet."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, StringStringEntryProto, TensorProto
from torch import Tensor

from fusewright.compiler.frontends.onnx.loading import DTYPES, all_nodes
from fusewright.compiler.frontends.onnx.structure import Node, Variable, declared_inputs
from fusewright.conversion.onnx.reading import GRAPH, INITIALIZER, LARGE, RAW_DATA, File, captured_by, delimiter
from fusewright.conversion.onnx.running import SETTINGS
from fusewright.conversion.streaming import Conversion, as_bytes
from fusewright.precision.changes import Change, by_tensor
from fusewright.precision.ranges import MASK

MOST_BYTES = 2**31 - 1  # of one protobuf message. Beyond it, tensors go to a file of their own.

_HALF, _SINGLE = torch.float16, torch.float32
_LIMITS = torch.finfo(_HALF)
_MASK = -32768.0  # half way to the end of the range, so that adding a score does not make it infinite
_ALIGNMENT = 4096  # of external tensors, so that a runtime can map them
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_FREE_INITIALIZERS = 4  # the first IR version in which they need not be inputs


def write(
    file: File,
    path: Path,
    changes: Sequence[Change],
    names: Mapping[tuple[Node, int | str], str],
    wide: Collection[Node],
) -> None:
    """`names` says what the changes call a node's constant input or attribute."""
    graph = _Narrowing(file, changes, names)
    for node in file.body.nodes:
        graph.add(node, _SINGLE if node in wide else _HALF)

    model = ModelProto()
    model.CopyFrom(file.proto)
    model.ir_version = max(model.ir_version, _FREE_INITIALIZERS)
    model.ClearField("graph")
    source = file.proto.graph
    outline = GraphProto(
        name=source.name,
        doc_string=source.doc_string,
        node=graph.nodes,
        input=declared_inputs(source),
        output=source.output,
    )
    _embed_nested_tensors(file, outline)
    _save(model, outline, graph.constants, path)


class _Narrowing:
    """Inputs, outputs and what subgraphs read keep their names and their dtypes."""

    def __init__(self, file: File, changes: Sequence[Change], names: Mapping[tuple[Node, int | str], str]) -> None:
        self._file, self._names, self._grouped = file, names, by_tensor(changes)
        self._epsilons = {change.name: change for change in changes if change.kind == "eps"}
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, tuple[Conversion, float]] = {}  # each with what its masks become
        nested = list(all_nodes(file.proto.graph.node))
        graphs = [file.proto.graph, *(a.g for node in nested for a in node.attribute if a.HasField("g"))]
        self._taken = {name for node in nested for name in (*node.input, *node.output, node.name)}
        self._taken |= {each.name for graph in graphs for each in (*graph.input, *graph.initializer)}
        self._made = {variable: {file.dtype_of(variable): variable.name} for variable in file.body.inputs}
        self._kept: dict[object, str] = {}
        for variable in (*file.body.outputs, *(each for node in file.body.nodes for each in captured_by(node))):
            if variable.data is not None:
                self._constant(variable, (), variable.data.dtype, _MASK)

    def add(self, node: Node, dtype: torch.dtype) -> None:
        proto = NodeProto()
        proto.CopyFrom(self._file.protos[node])
        proto.input[:] = [self._operand(node, at, each, dtype) if each else "" for at, each in enumerate(node.inputs)]
        self._set_attributes(node, proto, dtype)
        self.nodes.append(proto)
        for at, variable in enumerate(node.outputs):
            if variable is None:
                continue
            own = self._file.dtype_of(variable)
            made = dtype if own == _SINGLE else own
            if made != own and variable in self._file.public:
                proto.output[at] = self._fresh(f"{variable.name}_float16")
                self.nodes.append(self._cast(proto.output[at], variable.name, own))
            self._made[variable] = {made: proto.output[at]} | (
                {own: variable.name} if variable in self._file.public else {}
            )

    def _operand(self, node: Node, position: int, variable: Variable, dtype: torch.dtype) -> str:
        own = self._file.dtype_of(variable)
        if own != _SINGLE or (position in SETTINGS.get(node.operator, ()) and node.operator != "Pow"):
            dtype = own
        if variable.data is not None:
            changes = self._grouped.get(self._names.get((node, position), ""), [])
            return self._constant(variable, changes, dtype, -_LIMITS.max if node.operator == "Clip" else _MASK)
        forms = self._made[variable]
        first = next(iter(forms.values()))
        if node.operator in ("Shape", "Size"):
            return first
        if dtype not in forms:
            forms[dtype] = self._fresh(f"{variable.name}_{str(dtype).removeprefix('torch.')}")
            self.nodes.append(self._cast(first, forms[dtype], dtype))
        return forms[dtype]

    def _constant(self, variable: Variable, changes: Sequence[Change], dtype: torch.dtype, mask: float) -> str:
        assert variable.data is not None
        key = variable, dtype, mask, *((change.exponent, change.axis, change.ranges) for change in changes)
        if key not in self._kept:
            name = self._kept[key] = self._fresh(variable.name) if variable.name in self.constants else variable.name
            stored = _HALF if dtype == _HALF else variable.data.dtype
            self.constants[name] = Conversion(variable.data, changes, stored, self._file.pages), mask
        return self._kept[key]

    def _set_attributes(self, node: Node, proto: NodeProto, dtype: torch.dtype) -> None:
        settings: dict[str, object] = {}
        if (change := self._epsilons.get(self._names.get((node, "epsilon"), ""))) and change.original:
            settings["epsilon"] = math.ldexp(change.original, change.exponent)
        if dtype == _HALF and node.outputs[0] and self._file.dtype_of(node.outputs[0]) == _SINGLE:
            if node.operator == "Cast":
                settings["to"] = TensorProto.FLOAT16
            elif node.operator == "ConstantOfShape":
                value = Conversion(node.attributes.get("value", torch.zeros(1)), (), _HALF, self._file.pages)
                settings["value"] = onnx.numpy_helper.from_array(next(_blocks(value, _MASK)).numpy())
        kept = [attribute for attribute in proto.attribute if attribute.name not in settings]
        del proto.attribute[:]
        proto.attribute.extend([*kept, *itertools.starmap(onnx.helper.make_attribute, settings.items())])

    def _cast(self, source: str, result: str, dtype: torch.dtype) -> NodeProto:
        return onnx.helper.make_node("Cast", [source], [result], self._fresh(f"{result}_Cast"), to=_CODES[dtype])

    def _fresh(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name


def _blocks(conversion: Conversion, mask: float) -> Iterator[Tensor]:
    if conversion.dtype != _HALF:
        yield from conversion.blocks()
        return
    for block in conversion._replace(dtype=_SINGLE).blocks():
        half = block.half()
        if half.isinf().any():
            is_mask = block.isfinite() & (block.abs() > MASK)
            half[is_mask] = torch.where(block[is_mask] < 0, mask, _LIMITS.max).half()
        if conversion.tensor.numel() == 1 and block and not half:  # it may be all that keeps a divisor from zero
            half = (block.sign() * _LIMITS.smallest_normal * _LIMITS.eps).half()
        yield half


def _embed_nested_tensors(file: File, graph: GraphProto) -> None:
    """Those in attributes and subgraphs may lie in the source's external data."""
    for attribute in (attribute for node in all_nodes(graph.node) for attribute in node.attribute):
        for proto in (attribute.t, *attribute.g.initializer):
            if proto.data_location == TensorProto.EXTERNAL:
                proto.raw_data, proto.data_location = as_bytes(file.tensors.read(proto)), TensorProto.DEFAULT
                del proto.external_data[:]


def _save(model: ModelProto, graph: GraphProto, constants: Mapping[str, tuple[Conversion, float]], path: Path) -> None:
    """Each tensor goes to the disk as it is converted, so the lengths that protobuf puts first are worked out ahead."""

    def pour(name: str, stream: BinaryIO) -> None:
        stream.writelines(map(as_bytes, _blocks(*constants[name])))

    def heading(name: str) -> bytes:
        head = protos[name].SerializeToString() + delimiter(RAW_DATA, sizes[name])
        return delimiter(INITIALIZER, len(head) + sizes[name]) + head

    protos, sizes = {}, {}
    for name, (conversion, _) in constants.items():
        protos[name] = TensorProto(name=name, dims=conversion.tensor.shape, data_type=_CODES[conversion.dtype])
        sizes[name] = conversion.tensor.numel() * conversion.dtype.itemsize

    def length() -> int:
        return graph.ByteSize() + sum(len(heading(name)) + sizes[name] for name in protos)

    if model.ByteSize() + len(delimiter(GRAPH, length())) + length() > MOST_BYTES:
        with path.with_name(location := f"{path.name}.data").open("wb") as data:
            for name in [name for name in protos if sizes[name] >= LARGE]:
                data.write(bytes(-data.tell() % _ALIGNMENT))
                place = {"location": location, "offset": data.tell(), "length": sizes[name]}
                proto = protos.pop(name)
                proto.data_location = TensorProto.EXTERNAL
                proto.external_data.extend(StringStringEntryProto(key=k, value=str(v)) for k, v in place.items())
                graph.initializer.append(proto)
                pour(name, data)
    with path.open("wb") as stream:
        stream.writelines([model.SerializeToString(), delimiter(GRAPH, length()), graph.SerializeToString()])
        for name in protos:
            stream.write(heading(name))
            pour(name, stream)
