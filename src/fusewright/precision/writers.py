"""The two writers whose changes to a scaled weight keep its scale.

An optimiser steps along gradients that are at the weight's scale. An adapter that was rescaled with the model has that
scale too, so it may be merged in.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fusewright.core.internals import hide_from_dynamo
from fusewright.precision.records import Record, record_of
from fusewright.precision.seals import Seal

MERGING = ("merge", "unmerge")  # the methods of an adapter, as PEFT names them

_owners: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def admit_optimisers(owner: nn.Module) -> None:
    """To the scaled weights that this module holds itself."""
    _hook_optimisers()
    _owners.add(owner)


def merge(adapter: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for one of an adapter's `MERGING` methods. Pickles name it."""
    parts = {name for name, _ in adapter.named_modules(remove_duplicate=False)}
    is_as_rescaled = parts <= (record_of(adapter) or Record()).parts  # it may have been given another set of weights
    for _, seal, weight in _sealed(adapter.modules() if is_as_rescaled else ()):
        seal.open(weight, adapter)
    try:
        return getattr(type(adapter), method)(adapter, *args, **kwargs)
    finally:
        _close(_sealed(adapter.modules()), adapter)


@functools.cache
def _hook_optimisers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@hide_from_dynamo
def _before_step(optimiser: Optimizer, *_: Any) -> None:
    if _owners:
        trained = {id(each) for group in optimiser.param_groups for each in group["params"] if each.requires_grad}
        for _record, seal, weight in _sealed(list(_owners)):
            if id(weight) in trained:
                seal.open(weight, optimiser)


@hide_from_dynamo
def _after_step(optimiser: Optimizer, *_: Any) -> None:
    _close(_sealed(list(_owners)), optimiser)


def _close(sealed: Iterable[tuple[Record, Seal, Tensor]], writer: object) -> None:
    for record, seal, weight in sealed:
        record.has_moved |= seal.close(weight, writer)


def _sealed(modules: Iterable[nn.Module]) -> Iterator[tuple[Record, Seal, Tensor]]:
    for module in modules:
        if record := record_of(module):
            yield from ((record, seal, tensor) for _, seal, tensor in record.sealed(module))
