"""What each module of a rescaled model knows about its own changes.

A record lives on the module that it describes, so it stays true when the model is wrapped, sliced, copied or pickled.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fusewright.core.internals import parameters_of
from fusewright.precision.changes import Change, scale_tensor
from fusewright.precision.replicas import RECORD, is_concrete, qualified

_PLACES = (0.09, 0.19, 0.29, 0.47)  # for a weight whose diagonal is zero
_NEAR_THE_MEAN = 2**-7  # of the largest entry, which covers a half type's rounding
_CASTS = ((), (torch.half,), (torch.bfloat16,), (torch.half, torch.bfloat16), (torch.bfloat16, torch.half))


class Sample(NamedTuple):
    """Some entries of a tensor. They tell it from one that was written since, as `.data` leaves no other trace."""

    shape: tuple[int, ...]
    values: bytes  # of float64. Whatever looks for a model's tensors and arrays passes over these.

    @classmethod
    def of(cls, tensor: Tensor) -> "Sample":
        return cls(tuple(tensor.shape), _entries(tensor, sampled(tensor.shape)).numpy().tobytes())

    def matches(self, tensor: Tensor) -> bool:
        """Whether `tensor` has these entries, or what casts have left of them. Its last rows may be gone."""
        indices = sampled(self.shape)
        remains = indices < tensor.numel()
        if (len(indices) and not remains.any()) or not self._has_grown_by_means(tensor):
            return False
        found = _entries(tensor, indices[remains])
        for casts in _CASTS:
            expected = torch.from_numpy(np.frombuffer(self.values)[remains])
            for dtype in (*casts, tensor.dtype):
                expected = expected.to(dtype)
            if torch.equal(found.nan_to_num(math.pi), expected.double().nan_to_num(math.pi)):
                return True
        return False

    def _has_grown_by_means(self, tensor: Tensor) -> bool:
        """The rows that `resize_token_embeddings` adds have the old ones' scale only if they are their mean."""
        if tensor.numel() <= (elements := math.prod(self.shape)):
            return True
        old, new = tensor.detach().tensor_split([elements // tensor[0].numel()])
        mean = old.mean(0, dtype=torch.float32)
        return bool((new - mean).abs().max() <= _NEAR_THE_MEAN * torch.stack(old.aminmax()).abs().max())


@dataclass
class Record:
    """Pickles name this class. Names are those of the module's own attributes."""

    changes: list[Change] = field(default_factory=list)
    before: dict[str, Sample] = field(default_factory=dict)
    after: dict[str, Sample] = field(default_factory=dict)  # without the tensors that have been trained since
    eps: dict[str, float] = field(default_factory=dict)  # as the plan left them
    untied: dict[str, Tensor] = field(default_factory=dict)  # the tensors that other modules went on holding
    hooks: frozenset[int] = frozenset()  # the keys of those that it and its submodules had when it was rescaled
    parts: frozenset[str] = frozenset()  # the names of those submodules
    settings: dict[tuple[str, ...], float] = field(default_factory=dict)  # of its config, before `save_pretrained`
    merges: set[str] = field(default_factory=set)  # weights whose adapter was rescaled too, and may be merged in
    guard: Any = None  # it stays here when something else wraps the module's `forward`
    is_unreached: bool = False  # the inputs that were measured never called it
    plans: int = 0  # how many cover it
    given: int = 0  # how many of those were made for it, and not for a larger model

    def of(self, kind: str, name: str = "") -> list[Change]:
        return [change for change in self.changes if (change.kind, change.name) == (kind, name)]

    def note_folding(self, module: nn.Module) -> None:
        """When weight norm is removed, the weight is left with its magnitude's factor."""
        own = parameters_of(module)
        for name in [each.removesuffix("_g") for each in self.before if each.endswith("_g") and each not in own]:
            if own.get(name) is not None and is_concrete(own[name]):
                parts = f"{name}_g", f"{name}_v"
                folded = [replace(change, name=name) for change in self.of("tensor", parts[0])]
                self.changes = [change for change in self.changes if change.name not in parts] + folded
                for part in parts:
                    self.before.pop(part, None), self.after.pop(part, None)
                self.before[name] = Sample.of(scale_tensor(own[name].detach().clone(), folded, -1))
                self.after[name] = Sample.of(own[name])


def record_of(module: nn.Module) -> Record | None:
    return vars(module).get(RECORD)


def records(model: nn.Module) -> Iterator[tuple[str, nn.Module, Record]]:
    for path, module in model.named_modules(remove_duplicate=False):
        if record := record_of(module):
            record.note_folding(module)
            yield path, module, record


def recorded_changes(model: nn.Module) -> list[tuple[str, Change]]:
    """Each change in the model, with the full name of what it changes."""
    return [
        (qualified(path, change.name) if change.name else path, change)
        for path, _, record in records(model)
        for change in record.changes
    ]


def sampled(shape: Sequence[int]) -> np.ndarray:
    """The flat indices of a sample. Its diagonal wraps round, so a write to any one row or column shows in it."""
    if not (elements := math.prod(shape)):
        return np.empty(0, np.int64)
    steps = np.arange(max(shape, default=1))
    diagonal = np.ravel_multi_index([steps] * (len(shape) or 1), shape or (1,), mode="wrap")
    return np.append(diagonal, [int(place * elements) for place in _PLACES])


def _entries(tensor: Tensor, indices: np.ndarray) -> Tensor:
    return tensor.detach().take(torch.as_tensor(indices, device=tensor.device)).cpu().double()
