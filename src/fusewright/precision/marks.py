"""Knowing that memory has not been written, without reading it.

A tensor's version counter misses writes through `.data`. But torch marks memory that is copied on write, and takes
the mark off whenever it hands out a writable address. With the copy dropped, that mark is a dirty bit, and a write
copies nothing.
"""

import contextlib
import threading
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fusewright.core.internals import (
    MARK,
    borrowed_storage,
    dispatch_modes_disabled,
    has_other_views,
    is_copied_on_write,
    lazy_clone,
)
from fusewright.precision.alignment import move_view, view_block
from fusewright.precision.memory import covers_storage

_marking = threading.Lock()  # torch would give one block two owners


class Mark:
    """One stretch of time in which a storage is not written. Only that storage holds it."""

    def __init__(self) -> None:
        self.readers: dict[Any, Tensor] = {}


def mark_of(tensor: Tensor) -> Mark | None:
    return vars(tensor.untyped_storage()).get(MARK) if is_copied_on_write(tensor) else None


def put_mark(tensor: Tensor) -> None:
    """Where the memory can hold one. Shared memory can't."""
    with _marking, contextlib.suppress(RuntimeError), dispatch_modes_disabled():
        if not has_other_views(tensor):
            view_block(tensor)
        # A mark would not show a write through a slice of the storage, or through an array of NumPy's, which fixes
        # the storage's size.
        storage = tensor.untyped_storage()
        if has_other_views(tensor) and not (covers_storage(tensor) and storage.resizable()):
            return
        if not is_copied_on_write(tensor):
            lazy_clone(tensor.detach())
        vars(storage).setdefault(MARK, Mark())
        vars(storage)["resize_"] = partial(_resize_unmarked, weakref.ref(storage))


def reader_of(tensor: Tensor) -> Tensor:
    """A tensor in the same memory whose address can be taken without loss of the mark. It keeps nothing alive."""
    if (mark := mark_of(tensor)) is None or not (tensor.is_cpu or tensor.is_cuda):
        return tensor
    if (key := layout(tensor)) not in mark.readers:
        with torch.inference_mode(tensor.is_inference()), dispatch_modes_disabled():
            move_view(reader := tensor.detach(), borrowed_storage(tensor), 0)
        mark.readers[key] = reader
    return mark.readers[key]


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _resize_unmarked(reference: Any, size: int) -> UntypedStorage:
    """Offloaders free weights so. Torch would leave the mark on the new memory, and fail at its next write."""
    reference().data_ptr()
    return UntypedStorage.resize_(reference(), size)
