"""Noticing, at the start of each call, that a rescaled module is no longer what was checked."""

import re
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fusewright.core.internals import buffers_of, children_of, parameters_of
from fusewright.precision.changes import owner
from fusewright.precision.forms import form
from fusewright.precision.hooks import all_hooks
from fusewright.precision.records import Record, record_of, records, sampled
from fusewright.precision.replicas import is_concrete, qualified

_SWITCHES = (bool, str, list)


def structure(module: nn.Module) -> list[Any]:
    """What every verdict depends on."""
    parts = [
        (path, part, [(name, getattr(each, "ndim", None)) for name, each in parameters_of(part).items()])
        for path, part in module.named_modules(remove_duplicate=False)
    ]
    hooks = [key for part in module.modules() for _, key in all_hooks(part)]
    return [parts, hooks, [list(record.changes) for *_, record in records(module)]]


class Watch:
    """Raises a `ValueError` if something that was scaled has been written or replaced.

    `zeros` names more tensors to watch: those that a verdict holds for only while they are zero.
    """

    def __init__(self, module: nn.Module, zeros: Iterable[str]) -> None:
        known = (record_of(module) or Record()).parts
        holders = {path.rpartition(".")[0] for path, _ in module.named_modules() if path not in known}
        added = [vars(module.get_submodule(path)) for path in sorted(holders)]
        # An adapter can be switched off and on, so each state of its settings has verdicts of its own.
        self.switches = form([[each for each in table.values() if isinstance(each, _SWITCHES)] for table in added])
        self.is_concrete = all(map(is_concrete, module.parameters()))
        self.has_learnt = False

        places = [owner(module, name) for name in zeros]
        owners = [part for _, part, record in records(module) if record.before] + [part for part, _ in places]
        self._modules = _Tables([*map(children_of, module.modules()), *added])
        self._weights = _Tables(map(parameters_of, owners))
        self._eps = [(vars(part), *each) for _, part, record in records(module) for each in record.eps.items()]
        self._hooks = RemovableHandle.next_id  # it counts every hook that is registered

        watched = _scaled_weights(module)
        for tensor in (getattr(part, name, None) for part, name in places):
            if isinstance(tensor, Tensor) and is_concrete(tensor):
                watched.append(tensor)
        self._tensors = list(dict.fromkeys(watched))
        self._sizes = list(map(Tensor.numel, self._tensors))
        self._indices = [torch.as_tensor(sampled(each.shape), device=each.device) for each in self._tensors]
        self._is_spread = len({tensor.device for tensor in watched}) > 1
        self._values = self._read() if watched else torch.empty(0)

    def has_same_modules(self) -> bool:
        return self._hooks == RemovableHandle.next_id and self._modules.are_the_same()

    def has_same_weights(self) -> bool:
        if not self._weights.are_the_same() or any(table.get(name) != eps for table, name, eps in self._eps):
            return False
        if not self._tensors or (self._tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return True
        try:
            return list(map(Tensor.numel, self._tensors)) == self._sizes and torch.equal(self._read(), self._values)
        except (IndexError, RuntimeError):  # resized, or moved to another device
            return False

    def _read(self) -> Tensor:
        with torch.no_grad():
            entries = list(map(torch.take, self._tensors, self._indices))
            return torch.cat([each.cpu() for each in entries] if self._is_spread else entries)


class _Tables:
    def __init__(self, tables: Iterable[dict[str, Any]]) -> None:
        self._views = [dict.values(table) for table in tables if table]
        self._entries = list(chain.from_iterable(self._views))

    def are_the_same(self) -> bool:
        entries = list(chain.from_iterable(self._views))
        return len(entries) == len(self._entries) and all(map(is_, entries, self._entries))


def _scaled_weights(module: nn.Module) -> list[Tensor]:
    found = []
    for path, part, record in records(module):
        changed = [name for name, eps in record.eps.items() if getattr(part, name, None) != eps]
        # A parametrisation's record leaves with it, and its factor stays in the weight.
        wrapped = [name.partition(".")[2] for name in record.parts if re.fullmatch(r"parametrizations\.\w+", name)]
        changed += [name for name in wrapped if name not in getattr(part, "parametrizations", ())]
        for name in record.before:
            weight, sample = parameters_of(part).get(name), record.after.get(name)
            if weight is None and buffers_of(part).get(name) is None:
                changed.append(name)
            elif weight is not None and sample and name not in record.merges and is_concrete(weight):
                changed += [] if sample.matches(weight) else [name]
                found.append(weight)
        if changed:
            raise ValueError(
                f"{qualified(path, changed[0])} was scaled by `rescale`, and has been written or replaced since, so "
                "its scale is unknown. Merge an adapter, fuse, prune or tie in the original, and rescale after that."
            )
    return found
