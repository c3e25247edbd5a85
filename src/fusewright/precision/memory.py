"""What the tracer knows about a block of memory. Following memory and not tensors makes every view free.

Most blocks hold one `Value`. Two kinds can hold several exponents: a parameter, and the result of a product with one.
They are cut only where the model reads them apart, as it does a fused QKV projection.
"""

import re
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fusewright.precision.graph import Exponent, Graph, Indices, Site, Value, Variable
from fusewright.precision.ranges import MASK, Range
from fusewright.precision.replicas import Stored, is_concrete

Measure = Callable[[Tensor], Range]

_STATISTIC = re.compile("(^|_)(running|moving|mean|var|variance|std)($|_)")


def covers_storage(tensor: Tensor) -> bool:
    distinct = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size]
    return int(np.prod(distinct)) * tensor.itemsize >= tensor.untyped_storage().nbytes()


def is_spoilt_statistic(name: str, tensor: Tensor) -> bool:
    """Elsewhere infinity may be a mask or a bound. In a norm's statistics it is an overflow that has happened."""
    is_statistic = _STATISTIC.search(name.rpartition(".")[2]) and tensor.is_floating_point()
    return bool(is_statistic and not tensor.detach().float().abs().le(MASK).all())


class Weights:
    """A parameter or buffer, with one variable for each set of rows that is read on its own."""

    def __init__(self, stored: Stored, traced: Tensor, narrow: bool, graph: Graph, measure: Measure) -> None:
        self.stored, self._narrow = stored, narrow
        self._entries = stored.tensor if is_concrete(stored.tensor) else traced
        self._strides, self._offset = traced.stride(), traced.storage_offset()
        self._graph, self._measure = graph, measure
        self._site = Site(*stored.name.rpartition(".")[::2])
        self._parts: dict[tuple[int, bytes], Value] = {}
        self.seen = False

    @cached_property
    def value(self) -> Value:
        tensor = self._entries
        found = self._measure(tensor)
        has_overflowed = tensor.dtype == torch.float16 and tensor.isposinf().any()
        if has_overflowed or is_spoilt_statistic(self.stored.name, tensor):
            found = found._replace(high=np.inf)
        is_parameter = isinstance(self.stored.tensor, nn.Parameter)
        narrow = self._narrow or found.high == np.inf  # a wider dtype does not bring it back
        return self._graph.add(Value(self._site, "parameter" if is_parameter else "buffer", found, narrow))

    def whole(self) -> Value:
        self.seen = True
        if self.value.exponent is None:
            self.value.exponent = self._graph.variable(Variable("tensor", self.stored.name))
            if self.stored.entangled:
                self._graph.pin(self.value.exponent, self._site, "shares its memory with another tensor")
        return self.value

    def read(self, view: Tensor) -> Value:
        spans = self._spans(view)
        cut = [axis for axis, (_, span) in (spans or {}).items() if len(span) < self.stored.tensor.shape[axis]]
        return self._part(cut[0], spans[cut[0]][1]) if spans and len(cut) == 1 else self.whole()

    def rows(self, view: Tensor, dim: int) -> Callable[[Indices], Value] | None:
        """A way to read chosen indices of the view's `dim` later, if it is an axis and the only one that is cut."""
        spans, shape = self._spans(view) or {}, self.stored.tensor.shape
        for axis, (along, span) in spans.items():
            if along == dim % view.ndim and all(len(s) == shape[a] for a, (_, s) in spans.items() if a != axis):
                self.seen, _ = True, self.value
                return lambda indices: self._part(axis, span[indices])
        return None

    def close(self) -> None:
        """Give parts one exponent where they overlap, and all of them one unless they tile a single axis."""
        if not self._parts:
            return
        axes = {axis for axis, _ in self._parts}
        parts = list(self._parts.values())
        owners = np.full(self.stored.tensor.shape[min(axes)], -1)
        if len(axes) == 1:
            for number, (_, packed) in enumerate(self._parts):
                indices = np.frombuffer(packed, np.int64)
                overlapping = [parts[owner] for owner in np.unique(owners[indices]) if owner >= 0]
                self._graph.equate([part.exponent for part in (parts[number], *overlapping)], self._site)
                owners[indices] = number
        if owners.min() < 0 or self.value.exponent is not None:
            self._graph.equate([part.exponent for part in (self.whole(), *parts)], self._site)

    def _part(self, axis: int, indices: Indices) -> Value:
        tensor, key = self._entries, (axis, indices.tobytes())
        if len(indices) in (0, tensor.shape[axis]) or self.stored.entangled:
            return self.whole()
        if key not in self._parts:
            self.seen = True
            found = self._measure(tensor.index_select(axis, torch.from_numpy(indices).to(tensor.device)))
            exponent = self._graph.variable(Variable("tensor", self.stored.name, axis, indices))
            self._parts[key] = self._graph.add(Value(self._site, "part", found, self._narrow, exponent, self.value))
        return self._parts[key]

    def _spans(self, view: Tensor) -> dict[int, tuple[int | None, Indices]] | None:
        """For each axis, the view's dimension that runs along it and the indices visited. None after a reshape."""
        dims = {view.stride(dim): dim for dim in range(view.ndim) if view.shape[dim] > 1 and view.stride(dim)}
        spans = {}
        for axis, (size, stride) in enumerate(zip(self.stored.tensor.shape, self._strides, strict=True)):
            if size > 1:
                dim, start = dims.pop(stride, None), int(view.storage_offset() - self._offset) // stride % size
                stop = start + (1 if dim is None else view.shape[dim])
                if stop > size:
                    return None
                spans[axis] = dim, np.arange(start, stop)
        return None if dims else spans


class Channels:
    """A result whose exponent can differ from channel to channel. It is settled when some of them are read."""

    value: Value

    def __init__(self, exponent_of: Callable[[Indices], Exponent | None], source: int | Tensor) -> None:
        """`source` is the dimension of the result that holds the channels, or each element's channel."""
        self.exponent_of, self._source = exponent_of, source
        self._parts: dict[bytes, Value] = {}
        self._settled = False

    def attach(self, result: Tensor, value: Value) -> None:
        self.value, self._shape, self._strides = value, result.shape, result.stride()
        source = self._source
        self._present = np.arange(result.shape[source]) if isinstance(source, int) else _distinct(source)

    def labels(self, view: Tensor) -> Tensor:
        """The channel of each element of a view."""
        return self._labels.as_strided(view.shape, view.stride(), view.storage_offset())

    def whole(self) -> Value:
        if not self._settled:
            self.value.exponent, self._settled = self.exponent_of(self._present), True
        return self.value

    def read(self, view: Tensor, graph: Graph, measure: Measure) -> Value:
        if covers_storage(view) or len(indices := _distinct(self.labels(view))) in (0, len(self._present)):
            return self.whole()
        layout = repr((view.shape, view.stride(), view.storage_offset())).encode()
        if layout not in self._parts:
            whole = self.value
            part = Value(whole.site, "part", measure(view), whole.narrow, self.exponent_of(indices), whole)
            self._parts[layout] = graph.add(part)
        return self._parts[layout]

    @cached_property
    def _labels(self) -> Tensor:
        labels = torch.empty_strided(self._shape, self._strides, dtype=torch.int32, device="cpu")
        if not isinstance(self._source, int):
            return labels.copy_(self._source)
        labels.movedim(self._source, -1).copy_(torch.from_numpy(self._present))
        return labels


def _distinct(labels: Tensor) -> Indices:
    return np.flatnonzero(labels.reshape(-1).bincount().numpy())
