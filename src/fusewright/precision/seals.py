"""Knowing that a scaled tensor has not been written, without reading it.

A tensor's version counter misses writes through `.data`. But torch marks memory that is copied on write, and takes
the mark off whenever it hands out a writable address. With the copy dropped, that mark is a dirty bit, and a write
copies nothing. Only a tensor that has lost it is read, and compared with its checksum.
"""

import contextlib
import weakref
from typing import Any

from torch import Tensor

from fusewright.core.internals import dispatch_modes_disabled, has_other_views, is_copied_on_write, lazy_clone
from fusewright.precision.checksums import Checksum
from fusewright.precision.memory import covers_storage


class Seal:
    """Pickles name this class."""

    def __init__(self, checksum: Checksum) -> None:
        self.checksum = checksum
        self._checked: Any = None  # the memory that was last found to match
        self._unmarked: Any = None
        self._writer: weakref.ref[Any] | None = None

    def __reduce__(self) -> Any:
        return Seal, (self.checksum,)

    def holds(self, tensor: Tensor) -> bool:
        place = _place(tensor)
        if (place == self._checked and is_copied_on_write(tensor)) or self._current_writer() is not None:
            return True
        if not self.checksum.matches(tensor):
            self._checked = None
            return False
        self._checked = place
        if place != self._unmarked:
            _mark(tensor)
        return True

    def note_read(self, tensor: Tensor) -> None:
        """A few of torch's operators read through a writable address, and two threads must not take off one mark."""
        if not is_copied_on_write(tensor):
            self._unmarked = _place(tensor)

    def open(self, tensor: Tensor, writer: object) -> None:
        """Until `close`, let in a writer that keeps the scale."""
        if self._current_writer() is None and self.holds(tensor):
            self._writer = weakref.ref(writer)

    def close(self, tensor: Tensor, writer: object) -> bool:
        """Whether it was open for this writer."""
        if self._current_writer() is not writer:
            return False
        self.checksum, self._checked, self._writer = Checksum.of(tensor), None, None
        return True

    def _current_writer(self) -> object:
        return self._writer and self._writer()


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return weakref.ref(tensor.untyped_storage()), tensor.dtype, tensor.shape, tensor.stride()


def _mark(tensor: Tensor) -> None:
    # One mark can't vouch for several tensors in a storage. Nor would it show a write through an array of NumPy's,
    # which fixes the storage's size and holds a view of it.
    if covers_storage(tensor) and (tensor.untyped_storage().resizable() or not has_other_views(tensor)):
        with contextlib.suppress(RuntimeError), dispatch_modes_disabled():  # shared memory can't be marked
            lazy_clone(tensor.detach())
