"""Noticing, at the start of each call, that a rescaled module is no longer what was checked."""

import re
import weakref
from collections.abc import Iterable
from itertools import chain, starmap
from operator import call, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fusewright.core.internals import (
    buffers_of,
    children_of,
    dict_version,
    hide_from_dynamo,
    is_copied_on_write,
    parameters_of,
    read_address,
)
from fusewright.precision.changes import owner
from fusewright.precision.forms import form
from fusewright.precision.hooks import all_hooks
from fusewright.precision.marks import mark_of
from fusewright.precision.records import Record, record_of, records
from fusewright.precision.replicas import is_concrete, qualified
from fusewright.precision.writers import (
    Sealed,
    admit_broadcast,
    admit_optimisers,
    renew_changed,
    sealed_buffers,
    sealed_tensors,
)

_SWITCHES = (bool, str, list)


def structure(module: nn.Module) -> list[Any]:
    """What every verdict depends on."""
    parts = [
        (path, part, [(name, getattr(each, "ndim", None)) for name, each in parameters_of(part).items()])
        for path, part in module.named_modules(remove_duplicate=False)
    ]
    hooks = [key for part in module.modules() for _, key in all_hooks(part)]
    return [parts, hooks, [list(record.changes) for *_, record in records(module)]]


def switches(module: nn.Module) -> Any:
    """An adapter can be switched off and on, so each state of its settings has verdicts of its own."""
    return form([[each for each in table.values() if isinstance(each, _SWITCHES)] for table in _added_to(module)])


def check_weights(module: nn.Module) -> None:
    """Raises a `ValueError` if something that was scaled has been written or replaced."""
    admit_broadcast(module)
    for path, part, record in records(module):
        changed = [name for name, eps in record.eps.items() if getattr(part, name, None) != eps]
        # A parametrisation's record leaves with it, and its factor stays in the weight.
        wrapped = [name.partition(".")[2] for name in record.parts if re.fullmatch(r"parametrizations\.\w+", name)]
        changed += [name for name in wrapped if name not in getattr(part, "parametrizations", ())]
        own = buffers_of(part) | parameters_of(part)
        changed += [name for name in record.before if own.get(name) is None]
        changed += [name for name, seal, tensor in record.sealed(part) if not seal.holds(tensor)]
        if record.after:
            admit_optimisers(part)
        if changed:
            raise unknown_scale(qualified(path, changed[0]))


def note_rehearsal(module: nn.Module, written: list[str]) -> None:
    """`written` names the buffers that the call changed."""
    for path, part, record in records(module):
        for name, seal, tensor in record.sealed(part):
            seal.is_state |= qualified(path, name) in written
            if name in parameters_of(part):
                seal.note_read(tensor)


def unknown_scale(name: str) -> ValueError:
    return ValueError(
        f"{name} was scaled by `rescale`, and has been written or replaced since, so its scale is unknown. Merge an "
        "adapter, edit, average, fuse, prune or tie in the original, and rescale after that. Only the finished steps "
        "of a `torch.optim` optimiser in this process are followed."
    )


class Watch:
    """Of a module that has passed `check_weights`.

    `zeros` names more tensors to watch: those that a verdict holds for only while they are zero.
    """

    def __init__(self, module: nn.Module, zeros: Iterable[str]) -> None:
        self.switches, self._plans = switches(module), Record.latest_plan
        self.is_concrete = all(map(is_concrete, module.parameters()))
        self._modules = _Tables(map(children_of, module.modules()))
        self._adapted = [*map(dict.values, _added_to(module))]  # Python may set an attribute without a new version
        self._settings = [*chain(*self._adapted)]
        self._hooks = RemovableHandle.next_id  # it counts every hook that is registered
        self._eps_places = [(vars(part), name) for _, part, record in records(module) for name in record.eps]
        self._eps = [*starmap(dict.get, self._eps_places)]
        self._seals = _Seals(sealed_tensors(module.modules()))
        self._statistics = [part for _, part, record in records(module) if record.after.keys() & buffers_of(part)]

        places = [owner(module, name) for name in zeros]
        found = (getattr(part, name, None) for part, name in places)
        self._zeros = [each for each in found if isinstance(each, Tensor) and is_concrete(each)]
        self._is_spread = len({tensor.device for tensor in self._zeros}) > 1
        self._zero_values = self._read_zeros() if self._zeros else torch.empty(0)

        scaled = [(part, record) for _, part, record in records(module) if record.before]
        tables = [parameters_of(part) for part, _ in (*scaled, *places)]
        self._weights = _Tables([*tables, *map(buffers_of, self._statistics)])
        self._is_on_gpu = any(tensor.is_cuda for tensor in module.parameters())

    def has_same_modules(self) -> bool:
        settings = [*chain(*self._adapted)]
        are_same = len(settings) == len(self._settings) and all(map(is_, settings, self._settings))
        return are_same and self._hooks == RemovableHandle.next_id and self._modules.are_the_same()

    def has_same_weights(self, may_mark: bool = True) -> bool:
        if self._plans is not Record.latest_plan or not self._weights.are_the_same():
            return False
        if [*starmap(dict.get, self._eps_places)] != self._eps:
            return False
        if not self._can_read():
            return True
        try:
            are_zero = not self._zeros or torch.equal(self._read_zeros(), self._zero_values)
            return are_zero and self._seals.hold(may_mark)
        except RuntimeError:  # moved to another device, or read under a transform of torch.func
            return False

    @hide_from_dynamo
    def note_own_writes(self) -> None:
        """After a call. A rehearsal doesn't foresee them all, as when one batch norm is switched to training."""
        if self._statistics and self._can_read():
            renew_changed(sealed_buffers(self._statistics))

    def _can_read(self) -> bool:
        return not (self._is_on_gpu and torch.cuda.is_current_stream_capturing())

    def _read_zeros(self) -> Tensor:
        with torch.no_grad():
            entries = list(map(Tensor.flatten, self._zeros))
            return torch.cat([each.cpu() for each in entries] if self._is_spread else entries)


class _Seals:
    """Every step of `generate` asks about them all, so the loops over those that have marks run in C."""

    def __init__(self, sealed: Sealed) -> None:
        self._all = sealed
        self._sort()

    def hold(self, may_mark: bool) -> bool:
        have_marks = all(map(call, self._marks)) and all(map(is_copied_on_write, self._marked))
        doubtful = self._unmarked if have_marks and self._places() == self._checked else self._all
        if not all(seal.holds(tensor, may_mark) for seal, tensor in doubtful):
            return False
        if doubtful is self._all or any(seal.is_untouched(tensor) for seal, tensor in doubtful):
            self._sort()
        return True

    def _sort(self) -> None:
        marks = {tensor: mark for seal, tensor in self._all if seal.is_untouched(tensor) and (mark := mark_of(tensor))}
        self._unmarked = [(seal, tensor) for seal, tensor in self._all if tensor not in marks]
        self._marked, self._marks = [*marks], [*map(weakref.ref, marks.values())]
        self._checked = self._places()

    def _places(self) -> list[Any]:
        return [*map(read_address, self._marked), *map(Tensor.stride, self._marked)]


class _Tables:
    """Each step's weights push these out of the cache, and a version is one line of it."""

    def __init__(self, tables: Iterable[dict[str, Any]]) -> None:
        self._tables = [table for table in tables if table]
        self._versions = [*map(dict_version, self._tables)]

    def are_the_same(self) -> bool:
        return [*map(dict_version, self._tables)] == self._versions


def _added_to(module: nn.Module) -> list[dict[str, Any]]:
    """The attributes of each module that has been given a submodule since it was rescaled."""
    known = (record_of(module) or Record()).parts
    holders = {path.rpartition(".")[0] for path, _ in module.named_modules() if path not in known}
    return [vars(module.get_submodule(path)) for path in sorted(holders)]
