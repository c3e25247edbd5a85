"""Noticing, at the start of each call, that a rescaled module is no longer what was checked."""

import re
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fusewright.core.internals import buffers_of, children_of, is_copied_on_write, parameters_of
from fusewright.precision.changes import owner
from fusewright.precision.forms import form
from fusewright.precision.hooks import all_hooks
from fusewright.precision.records import Record, record_of, records
from fusewright.precision.replicas import is_concrete, qualified
from fusewright.precision.writers import admit_optimisers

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


def note_rehearsal(module: nn.Module, written: Iterable[str]) -> None:
    """`written` names the buffers that the call changed. The model's own writes keep their scale."""
    for part, name in (owner(module, each) for each in written):
        if (record := record_of(part)) and name in record.after:
            record.states.add(name)
    for _, part, record in records(module):
        for name, seal, tensor in record.sealed(part):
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
        self.switches = switches(module)
        self.is_concrete = all(map(is_concrete, module.parameters()))
        self._modules = _Tables([*map(children_of, module.modules()), *_added_to(module)])
        self._hooks = RemovableHandle.next_id  # it counts every hook that is registered
        self._eps = [(vars(part), *each) for _, part, record in records(module) for each in record.eps.items()]

        sealed = [(part, record, *each) for _, part, record in records(module) for each in record.sealed(part)]
        self._seals = {tensor: seal for *_, seal, tensor in sealed}
        self._buffers = [
            (buffers_of(part), record, name) for part, record, name, *_ in sealed if name in buffers_of(part)
        ]
        self._marked = [*filter(is_copied_on_write, self._seals)]

        places = [owner(module, name) for name in zeros]
        found = (getattr(part, name, None) for part, name in places)
        self._zeros = [each for each in found if isinstance(each, Tensor) and is_concrete(each)]
        self._is_spread = len({tensor.device for tensor in self._zeros}) > 1
        self._zero_values = self._read_zeros() if self._zeros else torch.empty(0)

        scaled = [(part, record) for _, part, record in records(module) if record.before]
        tables = [parameters_of(part) for part, _ in (*scaled, *places)]
        tables += [buffers_of(part) for part, record in scaled if not record.after.keys().isdisjoint(buffers_of(part))]
        self._weights = _Tables(tables)
        self._is_on_gpu = any(tensor.is_cuda for tensor in module.parameters())

    def has_same_modules(self) -> bool:
        return self._hooks == RemovableHandle.next_id and self._modules.are_the_same()

    def keeps_marks(self) -> bool:
        """The quick part of `has_same_weights`."""
        return self._weights.are_the_same() and all(map(is_copied_on_write, self._marked))

    def note_own_writes(self) -> None:
        """After a call. A rehearsal doesn't foresee them all, as when one batch norm is switched to training."""
        for buffers, record, name in self._buffers if self._can_read() else ():
            tensor = buffers.get(name)
            if name not in record.states and not (tensor is not None and record.after[name].holds(tensor)):
                record.states.add(name)

    def has_same_weights(self) -> bool:
        if not self._weights.are_the_same() or any(table.get(name) != eps for table, name, eps in self._eps):
            return False
        if not self._can_read():
            return True
        try:
            are_zero = not self._zeros or torch.equal(self._read_zeros(), self._zero_values)
            if not (are_zero and all(seal.holds(tensor) for tensor, seal in self._seals.items())):
                return False
        except RuntimeError:  # moved to another device, or read under a transform of torch.func
            return False
        self._marked = [*filter(is_copied_on_write, self._seals)]
        return True

    def _can_read(self) -> bool:
        return not (self._is_on_gpu and torch.cuda.is_current_stream_capturing())

    def _read_zeros(self) -> Tensor:
        with torch.no_grad():
            entries = list(map(Tensor.flatten, self._zeros))
            return torch.cat([each.cpu() for each in entries] if self._is_spread else entries)


class _Tables:
    def __init__(self, tables: Iterable[dict[str, Any]]) -> None:
        self._views = [dict.values(table) for table in tables if table]
        self._entries = list(chain.from_iterable(self._views))

    def are_the_same(self) -> bool:
        entries = list(chain.from_iterable(self._views))
        return len(entries) == len(self._entries) and all(map(is_, entries, self._entries))


def _added_to(module: nn.Module) -> list[dict[str, Any]]:
    """The attributes of each module that has been given a submodule since it was rescaled."""
    known = (record_of(module) or Record()).parts
    holders = {path.rpartition(".")[0] for path, _ in module.named_modules() if path not in known}
    return [vars(module.get_submodule(path)) for path in sorted(holders)]
