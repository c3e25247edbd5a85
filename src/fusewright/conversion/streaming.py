"""Running a model in another dtype, or with scaled weights, without a second copy of them.

A large weight is stood in for by memory that is never touched, and so never resident. Each operator gets just the rows
that it reads, converted at that moment, and the file's pages are then given back.
"""

import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.conversion.pages import Pages
from fusewright.core.internals import TorchDispatchMode, schema_of
from fusewright.precision.changes import Change, scale_tensor
from fusewright.precision.gains import folded
from fusewright.precision.replicas import Stored, extent
from fusewright.precision.tracer import is_mere_view

_BLOCK = 1 << 19  # elements converted at once: bounds the scratch memory, against the number of calls
_SMALL = 1 << 14  # a tensor with fewer elements is simply copied


class Conversion(NamedTuple):
    """A tensor as it is after some changes and a cast."""

    tensor: Tensor
    changes: Sequence[Change]
    dtype: torch.dtype
    pages: Pages

    def rows(self, index: Any = ...) -> Tensor:
        part = source = self.tensor.detach()[index]
        if self.changes and (gain := self.changes[0]).original is not None:
            part = folded(part, gain.original, gain.exponent)
        elif self.changes:
            axes = {change.axis for change in self.changes}
            shape = [size if axis in axes else 1 for axis, size in enumerate(self.tensor.shape)]
            factors = torch.ones(shape, dtype=torch.promote_types(part.dtype, torch.float32))
            scale_tensor(factors, self.changes)
            part = part.to(factors.dtype) * factors.expand(self.tensor.shape)[index]
        part = part.to(self.dtype, copy=not self.changes)
        self.pages.release(source if isinstance(index, slice) else self.tensor)
        return part

    def blocks(self) -> Iterator[Tensor]:
        """All its elements, in order."""
        return (self.rows(index).flatten() for index in blocks_of(self.tensor))


class Stream(TorchDispatchMode):
    """While it is entered, the tensors from `stand_in` have their values. Their sources are only read."""

    def __init__(self, pages: Pages) -> None:
        super().__init__()
        self._pages = pages
        self._conversions: dict[torch.UntypedStorage, Conversion] = {}

    def stand_in(self, stored: Stored, changes: Sequence[Change], dtype: torch.dtype) -> Tensor:
        tensor, conversion = stored.tensor, Conversion(stored.tensor, changes, dtype, self._pages)
        if tensor.numel() < _SMALL or not isinstance(tensor, nn.Parameter):  # a pass may update a buffer
            return conversion.rows()
        # The allocator would hand out memory that is resident already, and then touch more for others.
        blank = torch.frombuffer(mmap.mmap(-1, tensor.numel() * dtype.itemsize), dtype=dtype).view(tensor.shape)
        self._conversions[blank.untyped_storage()] = conversion
        return blank

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if is_mere_view(func):
            return func(*args, **kwargs)
        if args and (conversion := self._conversion(args[0])):
            if name == "embedding" and args[0].shape == conversion.tensor.shape and args[0].is_contiguous():
                return conversion.rows(args[1])
            if schema_of(func).is_mutable:  # from here on it has values of its own
                storage = args[0].untyped_storage()
                args[0].new_empty(0).set_(storage).copy_(self._conversions.pop(storage).rows().flatten())
        if name in ("mm", "addmm") and args[-1].stride(0) == 1 and args[-1].numel() >= _SMALL:
            return self._product(func, args, kwargs)
        return func(*map(self._filled, args), **{key: self._filled(item) for key, item in kwargs.items()})

    def _product(self, func: Any, args: Sequence[Tensor], kwargs: dict[str, Any]) -> Tensor:
        """By blocks of a linear layer's rows, since a vocabulary's weight can be most of a model.

        A product in half precision sums in float32 anyway, and on most processors it is far quicker to widen first.
        """
        weight, wide = args[-1], torch.promote_types(args[-1].dtype, torch.float32)
        if any(each.dtype != weight.dtype for each in args):
            return func(*map(self._filled, args), **kwargs)  # for torch's own error
        *bias, x = (self._filled(each).to(wide) for each in args[:-1])
        result = args[-2].new_empty(len(x), weight.shape[1])
        for columns in blocks_of(weight.T):
            terms = [term.expand(result.shape)[:, columns] for term in bias]
            result[:, columns] = func(*terms, x, self._filled(weight[:, columns]).to(wide), **kwargs)
        return result

    def _conversion(self, item: Any) -> Conversion | None:
        is_dense = isinstance(item, Tensor) and item.layout is torch.strided
        return self._conversions.get(item.untyped_storage()) if is_dense else None

    def _filled(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [*map(self._filled, item)]
        if not (conversion := self._conversion(item)) or not item.numel():
            return item
        width = conversion.tensor[0].numel()
        first, offset = divmod(item.storage_offset(), width)
        rows = conversion.rows(slice(first, first + (offset + extent(item) - 1) // width + 1)).contiguous()
        return rows.as_strided(item.shape, item.stride(), offset)


def blocks_of(tensor: Tensor) -> list[Any]:
    """Indices that cut it along its first axis."""
    if not tensor.ndim:
        return [...]
    step = max(_BLOCK * len(tensor) // max(tensor.numel(), 1), 1)
    return [slice(start, start + step) for start in range(0, len(tensor), step)]


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.flatten().view(torch.uint8).numpy().tobytes()
