"""Keeping on disk the weights that a library builds from others, as when it merges a layer's experts or parts them."""

import mmap
import tempfile
from typing import Any

import torch

from fusewright.conversion.pages import Pages
from fusewright.conversion.streaming import as_bytes, blocks_of
from fusewright.core.internals import TorchDispatchMode
from fusewright.precision.replicas import tensors_in

_COPIES = ("cat", "stack", "clone")
_LEAST_BYTES = 1 << 20  # of a tensor that is worth a file


class Spill(TorchDispatchMode):
    """While it is entered, each large copy is moved to a temporary file, which lasts as long as it does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_copy = func.overloadpacket.__name__ in _COPIES and not (kwargs and "out" in kwargs)
        if not is_copy or result.is_meta or result.nbytes < _LEAST_BYTES or not result.is_contiguous():
            return result
        pages = Pages(sources := tensors_in(args))
        for source in sources:
            pages.release(source)
        with tempfile.TemporaryFile() as file:
            file.writelines(as_bytes(result[index]) for index in blocks_of(result))
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return torch.frombuffer(mapping, dtype=result.dtype).view(result.shape)
