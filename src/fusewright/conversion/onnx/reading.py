"""An ONNX file whose large tensors stay on disk. Parsing it whole would hold each of them three times."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from onnx import ModelProto, NodeProto, StringStringEntryProto, TensorProto
from torch import Tensor

from fusewright.compiler.frontends.onnx import OPERATORS, structure
from fusewright.compiler.frontends.onnx.loading import Tensors, parse
from fusewright.compiler.frontends.onnx.structure import Node, Variable
from fusewright.compiler.frontends.onnx.walk import FAULTS, in_context
from fusewright.conversion.pages import Pages

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # protobuf's field numbers
LARGE = 1 << 12  # bytes

_TENSOR = {RAW_DATA: None}
_ROUTES = {GRAPH: {INITIALIZER: _TENSOR, 1: {5: {5: _TENSOR}}}}  # the second is a node's attribute's tensor
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


class File:
    def __init__(self, path: Path) -> None:
        self.path, self.tensors = path, _MappedTensors(path)
        try:
            self.proto: ModelProto = structure.inlined(parse(self._outline()), OPERATORS)
            self.opset = structure.opset_of(self.proto)
            self.inputs = [*map(structure.declaration, structure.declared_inputs(self.proto.graph))]
            self.body = structure.resolve(self.proto.graph, self.tensors)
        except FAULTS as error:
            raise in_context(f"can't read {path}", error) from error
        self.pages = Pages(self.tensors.mapped)
        self.dtypes: dict[Variable, torch.dtype] = {}  # of what nodes compute, once it has run
        self.public = {*self.body.outputs, *(each for node in self.body.nodes for each in captured_by(node))}
        self._bypass_aliases()
        by_output = {name: proto for proto in self.proto.graph.node for name in proto.output}
        self.protos: dict[Node, NodeProto] = {
            node: by_output[next(filter(None, node.outputs)).name] for node in self.body.nodes
        }

    def dtype_of(self, variable: Variable) -> torch.dtype:
        return self.dtypes[variable] if variable.data is None else variable.data.dtype

    def _outline(self) -> bytes:
        """The file, with its large tensors as external data that lies in the file itself."""
        if not self.path.stat().st_size:
            return b""
        try:
            with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _outline(data, 0, len(data), _ROUTES, self.path)
        except (IndexError, KeyError):
            raise ValueError("it is damaged, or is not an ONNX file") from None

    def _bypass_aliases(self) -> None:
        """Exporters keep equal constants once, behind `Identity` nodes, which would tie their scales together."""
        aliases: dict[Variable | None, Variable | None] = {}
        for node in self.body.nodes:
            node.inputs = [aliases.get(variable, variable) for variable in node.inputs]
            is_alias = node.operator == "Identity" and node.inputs[0] and node.inputs[0].data is not None
            if is_alias and node.outputs[0] not in self.public:
                aliases[node.outputs[0]] = node.inputs[0]
        self.body.nodes = [node for node in self.body.nodes if set(node.outputs) - {None} - aliases.keys()]


def captured_by(node: Node) -> list[Variable]:
    """What its subgraphs read from around it."""
    return [each for body in node.attributes.values() if isinstance(body, structure.Body) for each in body.captured]


def delimiter(number: int, length: int) -> bytes:
    """What comes before a field of that many bytes."""
    return _varint(number << 3 | _DELIMITED) + _varint(length)


class _MappedTensors(Tensors):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._mappings: dict[Path, mmap.mmap] = {}
        self.mapped: list[Tensor] = []

    def _mapping(self, path: Path) -> mmap.mmap:
        if path not in self._mappings:
            with path.open("rb") as file:
                self._mappings[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return self._mappings[path]

    def _load(self, path: Path, offset: int, size: int, dtype: torch.dtype) -> Tensor:
        if size < LARGE or not dtype.is_floating_point:
            return super()._load(path, offset, size, dtype)
        tensor = torch.frombuffer(self._mapping(path), dtype=dtype, count=size // dtype.itemsize, offset=offset)
        self.mapped.append(tensor)
        return tensor


class _Field(NamedTuple):
    number: int
    start: int
    content: int
    stop: int


def _outline(data: mmap.mmap, start: int, stop: int, routes: dict[int, Any], path: Path) -> bytes:
    parts = []
    for field in _fields(data, start, stop):
        if field.number not in routes or field.stop - field.content < LARGE:
            parts.append(data[field.start : field.stop])
        elif routes[field.number] is None:
            place = {"location": path.name, "offset": field.content, "length": field.stop - field.content}
            entries = [StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()]
            last = TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries).SerializeToString()
            return b"".join([*parts, data[field.stop : stop], last])
        else:
            inner = _outline(data, field.content, field.stop, routes[field.number], path)
            parts += [delimiter(field.number, len(inner)), inner]
    return b"".join(parts)


def _fields(data: mmap.mmap, position: int, stop: int) -> Iterator[_Field]:
    while position < stop:
        key, content = _read_varint(data, position)
        if key & 7 == _DELIMITED:
            length, content = _read_varint(data, content)
            end = content + length
        else:
            end = _read_varint(data, content)[1] if key & 7 == _VARINT else content + _FIXED_SIZES[key & 7]
        if end > stop or key < 8:
            raise IndexError
        yield _Field(key >> 3, position, content, end)
        position = end


def _read_varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    number = 0
    for count in range(10):
        number |= (data[position + count] & 127) << 7 * count
        if data[position + count] < 128:
            return number, position + count + 1
    raise IndexError


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
