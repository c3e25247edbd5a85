"""What each module of a rescaled model knows about its own changes.

A record lives on the module that it describes, so it stays true when the model is wrapped, sliced, copied or pickled.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusewright.core.internals import FakeTensor, buffers_of, parameters_of, real_tensor_of
from fusewright.precision.changes import Change, scale_tensor
from fusewright.precision.checksums import Checksum
from fusewright.precision.replicas import RECORD, is_concrete, qualified
from fusewright.precision.seals import Seal


@dataclass
class Record:
    """Pickles name this class. Names are those of the module's own attributes."""

    latest_plan: ClassVar[object] = None  # a new object whenever one is made or undone, in any model

    changes: list[Change] = field(default_factory=list)
    before: dict[str, Checksum] = field(default_factory=dict)
    after: dict[str, Seal] = field(default_factory=dict)
    eps: dict[str, float] = field(default_factory=dict)  # as the plan left them
    untied: dict[str, Tensor] = field(default_factory=dict)  # the tensors that other modules went on holding
    hooks: frozenset[int] = frozenset()  # the keys of those that it and its submodules had when it was rescaled
    parts: frozenset[str] = frozenset()  # the names of those submodules
    settings: dict[tuple[str, ...], float] = field(default_factory=dict)  # of its config, before `save_pretrained`
    guard: Any = None  # it stays here when something else wraps the module's `forward`
    is_unreached: bool = False  # the inputs that were measured never called it
    plans: int = 0  # how many cover it
    given: int = 0  # how many of those were made for it, and not for a larger model

    def of(self, kind: str, name: str = "") -> list[Change]:
        return [change for change in self.changes if (change.kind, change.name) == (kind, name)]

    def sealed(self, module: nn.Module) -> Iterator[tuple[str, Seal, Tensor]]:
        """The module's scaled tensors, or those that a tracer's or a transform's stand for."""
        own = buffers_of(module) | parameters_of(module)
        for name, seal in self.after.items():
            tensor = own.get(name)
            if isinstance(tensor, FakeTensor):
                tensor = real_tensor_of(tensor)
            if tensor is not None and is_concrete(tensor := torch.func.debug_unwrap(tensor)):
                yield name, seal, tensor

    @property
    def is_as_planned(self) -> bool:
        """Whether its tensors still have the values that the plan gave them."""
        return all(seal.current == seal.planned for seal in self.after.values())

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
                self.before[name] = Checksum.of(scale_tensor(own[name].detach().clone(), folded, -1))
                self.after[name] = Seal(Checksum.of(own[name]))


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
