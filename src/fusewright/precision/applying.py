"""Making a plan's changes, with the records and guards that go with them, and taking all of that back."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from inspect import getattr_static
from types import FunctionType

import torch
from torch import Tensor, nn

from fusewright.core.internals import NAME_GETTER, load_state_dict_pre_hooks_of, state_dict_hooks_of
from fusewright.precision import saving, writers
from fusewright.precision.alignment import aligned_copy
from fusewright.precision.changes import Change, by_tensor, change_modules, owner
from fusewright.precision.checksums import Checksum
from fusewright.precision.graph import NUMBERS
from fusewright.precision.guard import Guard, MethodGuard, ReaderGuard, Unscaled, name_unless_traced, refuse_scripting
from fusewright.precision.hooks import all_hooks
from fusewright.precision.records import Record, record_of, records
from fusewright.precision.replicas import RECORD, Stored
from fusewright.precision.seals import Seal
from fusewright.precision.sharing import replace, retie, tied_outside
from fusewright.precision.watching import check_weights

Scale = Callable[[str, Tensor], Tensor]


def make(
    model: nn.Module, stored: Sequence[Stored], changes: Sequence[Change], unreached: Sequence[str], scale: Scale
) -> None:
    """`unreached` names the modules that the plan's inputs did not call. Their guards notice a call that does."""
    check_weights(model)
    for module in _covered(model, stored, changes, unreached):
        _attach(module).plans += 1
    for module, change in _local(model, stored, changes):
        record = _record(module)
        record.changes.append(change)
        vars(module)[NAME_GETTER] = partial(name_unless_traced, getattr(module, NAME_GETTER)())
        if change.kind in ("tensor", "gain") and change.name not in record.before:
            record.before[change.name] = Checksum.of(getattr(module, change.name))
        if change.kind == "tensor":
            writers.admit_optimisers(module)
            for name in _other_methods(type(module)):
                vars(module).setdefault(name, ReaderGuard(module, name))
    if changes:
        _record(model).given += 1
    for name, module in model.named_modules():
        _record(module).is_unreached |= name in unreached
    for name, original in _scale_tensors(model, stored, changes, scale).items():
        module, attribute = owner(model, name)
        _record(module).untied.setdefault(attribute, original)
    change_modules(model, changes)
    _note_eps(model)

    for _, module, _ in records(model):
        for name in (name for name in writers.MERGING if hasattr(type(module), name)):
            vars(module)[name] = partial(writers.merge, module, name)


def guard_method(model: nn.Module, method: str) -> None:
    """Without a guard, its calls of submodules would each be converted, and might not fit."""
    if method != "forward" and record_of(model):
        if isinstance(vars(model).get(method), ReaderGuard):
            del vars(model)[method]
        vars(model).setdefault(method, MethodGuard(model, method))


def _other_methods(kind: type[nn.Module]) -> list[str]:
    """The public ones of a class of the user's that has a `forward`, and of its subclasses. Mixins' call `forward`."""
    owners = [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in ("torch", "fusewright")]
    models = tuple(each for each in owners if "forward" in vars(each))
    names = {name for each in owners if issubclass(each, models) for name in vars(each) if not name.startswith("_")}
    return [name for name in sorted(names - {*dir(nn.Module)}) if isinstance(getattr_static(kind, name), FunctionType)]


def take_back(
    model: nn.Module, stored: Sequence[Stored], changes: Sequence[Change], unreached: Sequence[str], scale: Scale
) -> None:
    _scale_tensors(model, stored, changes, scale)
    change_modules(model, changes, -1)
    if not changes or not record_of(model):  # a model that release 0.1.0 pickled has no records
        return
    _record(model).given -= 1
    for module, change in _local(model, stored, changes):
        record = _record(module)
        if change in record.changes:
            record.changes.remove(change)
        if change.kind in ("tensor", "gain") and not record.of(change.kind, change.name):
            record.before.pop(change.name, None), record.after.pop(change.name, None)
            if change.name in record.untied:
                retie(module, change.name, record.untied.pop(change.name))
    for module in filter(record_of, _covered(model, stored, changes, unreached)):
        _record(module).plans -= 1
        if not _record(module).plans:
            _detach(module)
    _note_eps(model)


def _note_eps(model: nn.Module) -> None:
    for _, module, record in records(model):
        record.eps = {change.name: getattr(module, change.name) for change in record.changes if change.kind in NUMBERS}


def _scale_tensors(
    model: nn.Module, stored: Sequence[Stored], changes: Sequence[Change], scale: Scale
) -> dict[str, Tensor]:
    Record.latest_plan = object()
    names = by_tensor(changes)
    changed = [item for item in stored if item.name in names]
    tied = tied_outside(model, changed)
    untied: dict[str, Tensor] = {}
    for item in changed:
        with torch.inference_mode(item.tensor.is_inference()), torch.no_grad():
            values = scale(item.name, aligned_copy(item.tensor))
            untied |= replace(model, item, values, tied)
            checksum = Checksum.of(values)
            for module, attribute in (owner(model, name) for name in item.names):
                _record(module).after[attribute] = Seal(checksum)
    return untied


def _local(model: nn.Module, stored: Sequence[Stored], changes: Sequence[Change]) -> list[tuple[nn.Module, Change]]:
    """Each change as the module that it is made to sees it. A tied tensor's is seen by each of its owners."""
    aliases = {item.name: item.names for item in stored}

    def places(change: Change) -> Iterator[tuple[nn.Module, str]]:
        if change.kind == "argument":
            yield model, change.name
        elif change.kind in ("input", "output"):
            yield model.get_submodule(change.name), ""
        else:
            yield from dict.fromkeys(owner(model, name) for name in aliases.get(change.name, [change.name]))

    return [(module, dataclasses.replace(change, name=name)) for change in changes for module, name in places(change)]


def _covered(
    model: nn.Module, stored: Sequence[Stored], changes: Sequence[Change], unreached: Sequence[str]
) -> list[nn.Module]:
    """The changed and the unreached modules, and all above them."""
    marked = {module for module, _ in _local(model, stored, changes)}
    marked |= {module for name, module in model.named_modules() if name in unreached}
    return [module for module in model.modules() if changes and not marked.isdisjoint(module.modules())]


def _record(module: nn.Module) -> Record:
    return record_of(module) or Record()


def _attach(module: nn.Module) -> Record:
    record = record_of(module)
    if record is None:
        record = vars(module)[RECORD] = Record()
        if type(module).forward is not nn.Module.forward or "forward" in vars(module):
            record.guard = vars(module)["forward"] = Guard(module)
        vars(module)["__prepare_scriptable__"] = refuse_scripting
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = partial(saving.save_pretrained, module)
        module.register_state_dict_post_hook(saving.mark_state)
        module.register_load_state_dict_pre_hook(saving.admit_state)
    record.parts = frozenset(name for name, _ in module.named_modules(remove_duplicate=False))
    for part in module.modules():
        for table, key in all_hooks(part):
            table[key] = _unwrapped(table[key])
            record.hooks |= {key}
    return record


def _detach(module: nn.Module) -> None:
    record: Record = vars(module).pop(RECORD)
    if record.settings:
        saving.set_config(module, record.settings)
    methods = [name for name, item in vars(module).items() if isinstance(item, MethodGuard)]
    for name in ("save_pretrained", "__prepare_scriptable__", NAME_GETTER, *writers.MERGING, *methods):
        vars(module).pop(name, None)
    if "forward" in vars(module) and vars(module)["forward"] is record.guard:
        del vars(module)["forward"]
        if record.guard.inner:
            vars(module)["forward"] = record.guard.inner
    for table in (state_dict_hooks_of(module), load_state_dict_pre_hooks_of(module)):
        for key, hook in list(table.items()):
            if getattr(hook, "hook", hook) in (saving.mark_state, saving.admit_state):
                del table[key]
    for part in module.modules():
        for table, key in all_hooks(part):
            table[key] = _unwrapped(table[key])


def _unwrapped(hook: object) -> object:
    return hook.hook if isinstance(hook, Unscaled) else hook
