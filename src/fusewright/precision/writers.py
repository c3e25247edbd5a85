"""The writers whose changes to a scaled tensor keep its scale.

An optimiser steps along gradients that are at the weight's scale. An adapter that was rescaled with the model has that
scale too, so it may be merged in. So do the statistics that the model's own calls gather. Only seals that held before
such a write are renewed after it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fusewright.core.internals import buffers_of, ddp_has_overwritten_buffers, hide_from_dynamo
from fusewright.precision.records import Record, record_of
from fusewright.precision.seals import Seal

Sealed = list[tuple[Seal, Tensor]]

MERGING = ("merge", "unmerge")  # the methods of an adapter, as PEFT names them

_owners: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
_stepping: weakref.WeakKeyDictionary[Optimizer, Sealed] = weakref.WeakKeyDictionary()


def sealed_tensors(modules: Iterable[nn.Module]) -> Sealed:
    return [(seal, tensor) for *_, seal, tensor in _sealed(modules)]


def sealed_buffers(modules: Iterable[nn.Module]) -> Sealed:
    return [(seal, tensor) for module, name, seal, tensor in _sealed(modules) if name in buffers_of(module)]


def renew_changed(sealed: Sealed) -> None:
    for seal, tensor in sealed:
        if not seal.holds(tensor):
            seal.renew(tensor)


def statistics_among(inputs: Iterable[Any]) -> Sealed:
    """Those that their modules' calls write."""
    given = {*map(id, inputs)}
    return [
        (seal, tensor)
        for module, name, seal, tensor in _sealed(_all_owners())
        if id(tensor) in given and name in buffers_of(module) and (module.training or seal.is_state)
    ]


@contextlib.contextmanager
def own_writes(sealed: Sealed) -> Iterator[None]:
    """Around a part of a call, which runs apart from that call's check."""
    held = [(seal, tensor) for seal, tensor in sealed if seal.holds(tensor)]
    try:
        yield
    finally:
        renew_changed(held)


def admit_broadcast(module: nn.Module) -> None:
    """DDP gives every rank the first one's statistics, which that rank checks in this same call."""
    if ddp_has_overwritten_buffers():
        renew_changed(sealed_buffers(module.modules()))


def admit_optimisers(owner: nn.Module) -> None:
    """To the scaled weights that this module holds itself."""
    _hook_optimisers()
    _owners[owner] = None


def merge(adapter: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for one of an adapter's `MERGING` methods. Pickles name it."""
    sealed = sealed_tensors(adapter.modules())
    parts = {name for name, _ in adapter.named_modules(remove_duplicate=False)}
    is_as_rescaled = parts <= (record_of(adapter) or Record()).parts and all(seal.holds(x) for seal, x in sealed)
    result = getattr(type(adapter), method)(adapter, *args, **kwargs)
    if is_as_rescaled:
        _renew(sealed_tensors(adapter.modules()))
    return result


@functools.cache
def _hook_optimisers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@hide_from_dynamo
def _before_step(optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _owners:
        return None
    trained = {id(each) for group in optimiser.param_groups for each in group["params"] if each.requires_grad}
    sealed = _stepping[optimiser] = [
        (seal, x) for seal, x in sealed_tensors(_all_owners()) if id(x) in trained and seal.holds(x)
    ]
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not sealed or not callable(closure):
        return None
    closure = functools.partial(_within_step, sealed, closure)
    return ((optimiser, closure, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": closure})


def _within_step(sealed: Sealed, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """L-BFGS calls the model between its writes."""
    _renew(sealed)
    return closure(*args, **kwargs)


@hide_from_dynamo
def _after_step(optimiser: Optimizer, *_: Any) -> None:
    _renew(_stepping.pop(optimiser, []))


@hide_from_dynamo
def _renew(sealed: Sealed) -> None:
    for seal, weight in sealed:
        seal.renew(weight)


def _all_owners() -> list[nn.Module]:
    return [owner for each in _owners.keyrefs() if (owner := each()) is not None]  # other threads may add to it


def _sealed(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, Seal, Tensor]]:
    found = ((module, record_of(module)) for module in modules)
    return ((module, *each) for module, record in found if record for each in record.sealed(module))
