"""Knowing that a scaled tensor has not been written, without reading it.

A tensor's version counter misses writes through `.data`. But torch marks memory that is copied on write, and takes
the mark off whenever it hands out a writable address. With the copy dropped, that mark is a dirty bit, and a write
copies nothing. Only a tensor that has lost it is read, and compared with its checksum.
"""

import contextlib
import weakref
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from fusewright.core.internals import dispatch_modes_disabled, has_other_views, is_copied_on_write, lazy_clone
from fusewright.precision.checksums import Checksum
from fusewright.precision.memory import covers_storage


class Seal:
    """Pickles name this class."""

    def __init__(self, planned: Checksum, current: Checksum | None = None) -> None:
        self.planned, self.current = planned, current or planned  # they differ after training
        self._checked: Any = None  # the memory that was last found to match
        self._unmarked: Any = None

    def __reduce__(self) -> Any:
        return Seal, (self.planned, self.current)

    def holds(self, tensor: Tensor) -> bool:
        if self._is_untouched(tensor):
            return True
        self._checked = _place(tensor) if self.current.matches(tensor) else None
        if self._checked and self._checked != self._unmarked:
            _mark(tensor)
        return bool(self._checked)

    def renew(self, tensor: Tensor) -> None:
        """Its values are known to be at the plan's scale."""
        if not self._is_untouched(tensor):
            self.expect(Checksum.of(tensor))

    def expect(self, checksum: Checksum) -> None:
        self.current, self._checked = checksum, None

    def note_read(self, tensor: Tensor) -> None:
        """A few of torch's operators read through a writable address, and two threads must not take off one mark."""
        if not is_copied_on_write(tensor):
            self._unmarked = _place(tensor)

    def _is_untouched(self, tensor: Tensor) -> bool:
        return self._checked == _place(tensor) and is_copied_on_write(tensor)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return weakref.ref(tensor.untyped_storage()), tensor.dtype, tensor.shape, tensor.stride()


def _mark(tensor: Tensor) -> None:
    # One mark can't vouch for several tensors in a storage. Nor would it show a write through an array of NumPy's,
    # which fixes the storage's size and holds a view of it.
    storage = tensor.untyped_storage()
    if covers_storage(tensor) and (storage.resizable() or not has_other_views(tensor)):
        with contextlib.suppress(RuntimeError), dispatch_modes_disabled():  # shared memory can't be marked
            lazy_clone(tensor.detach())
            vars(storage)["resize_"] = partial(_resize_unmarked, weakref.ref(storage))


def _resize_unmarked(reference: Any, size: int) -> UntypedStorage:
    """Offloaders free weights so. Torch would leave the mark on the new memory, and fail at its next write."""
    reference().data_ptr()
    return UntypedStorage.resize_(reference(), size)
