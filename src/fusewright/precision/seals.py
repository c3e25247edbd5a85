"""Knowing that a scaled tensor has the values that it should. It is read only when its memory has lost its mark."""

import weakref
from typing import Any

from torch import Tensor

from fusewright.core.internals import hide_from_dynamo
from fusewright.precision.checksums import Checksum
from fusewright.precision.marks import layout, mark_of, put_mark


class Seal:
    """Pickles name this class."""

    def __init__(self, planned: Checksum, current: Checksum | None = None) -> None:
        self.planned, self.current = planned, current or planned  # they differ after training
        self.is_state = False  # a rehearsal has seen the model write it
        self._checked: Any = None  # the mark and the layout under which the tensor last matched
        self._unmarked: Any = None

    def __reduce__(self) -> Any:
        return Seal, (self.planned, self.current)

    @hide_from_dynamo
    def holds(self, tensor: Tensor, may_mark: bool = True) -> bool:
        if hasattr(tensor, "placements"):  # a DTensor
            raise ValueError(
                "A rescaled model whose weights are sharded can't check them. Write it with `save_pretrained`, and "
                "shard the model that loads from that."
            )
        if self.is_untouched(tensor):
            return True
        if not self.current.matches(tensor):
            return False
        if may_mark and self._unmarked != weakref.ref(tensor.untyped_storage()):
            put_mark(tensor)
        self._checked = _state(tensor)
        return True

    def is_untouched(self, tensor: Tensor) -> bool:
        return self._checked is not None and self._checked == _state(tensor)

    @hide_from_dynamo
    def renew(self, tensor: Tensor) -> None:
        """Its values are known to be at the plan's scale."""
        if not self.is_untouched(tensor):
            self.expect(Checksum.of(tensor))

    def expect(self, checksum: Checksum) -> None:
        self.current, self._checked = checksum, None

    def note_read(self, tensor: Tensor) -> None:
        """A few of torch's operators read through a writable address, and two threads must not take off one mark."""
        if mark_of(tensor) is None:
            self._unmarked = weakref.ref(tensor.untyped_storage())


def _state(tensor: Tensor) -> tuple[Any, ...] | None:
    mark = mark_of(tensor)
    return None if mark is None else (weakref.ref(mark), layout(tensor))
