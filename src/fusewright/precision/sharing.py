"""Giving a model new values for its tensors, without reaching whatever else holds the old ones."""

import gc
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fusewright.precision.changes import owner
from fusewright.precision.replicas import Stored

_TABLES = ("_parameters", "_buffers")


def tied_outside(model: nn.Module, stored: Sequence[Stored]) -> set[Tensor]:
    """The tensors that a module outside `model` holds too, as T5's decoder does the encoder's embedding.

    A tensor does not know its owners, so the collector is asked. Where it can't see, a tensor counts as tied.
    """
    tensors = {alias for item in stored for alias in item.aliases}
    if not tensors:
        return tensors
    own = [table for module in model.modules() for table in (vars(module), *map(vars(module).get, _TABLES))]
    inside: list[dict[str, object]] = []
    outside: list[dict[str, object]] = []
    for table in gc.get_referrers(*tensors):
        if isinstance(table, dict):
            (inside if any(table is each for each in own) else outside).append(table)
    if outside:  # of those, only a module's own tables count
        holders = [holder for holder in gc.get_referrers(*outside) if isinstance(holder, dict)]
        tables = [holder.get(name) for holder in holders for name in _TABLES]
        outside = [table for table in outside if _TABLES[0] in table or any(table is each for each in tables)]

    def held(tables: list[dict[str, object]]) -> set[Tensor]:
        return {entry for table in tables for entry in table.values() if isinstance(entry, Tensor)}

    return tensors - (held(inside) - held(outside))


def replace(model: nn.Module, stored: Stored, values: Tensor, tied: set[Tensor]) -> dict[str, Tensor]:
    """Put `values` in the place of a tensor, and return the names that had to be untied, with what they held.

    The old memory is never written, since a `state_dict` or another model may view it.
    """
    successors = {
        alias: nn.Parameter(values, alias.requires_grad) if isinstance(alias, nn.Parameter) else values
        for alias in stored.aliases
        if alias in tied
    }
    untied = {}
    for name, alias in zip(stored.names, stored.aliases, strict=True):
        if alias in successors:
            setattr(*owner(model, name), successors[alias])
            untied[name] = alias
        else:
            alias.data = values
    return untied


def retie(module: nn.Module, name: str, original: Tensor) -> None:
    """Go back to the tensor that other modules hold, unless it has other values by now."""
    own = getattr(module, name)
    if (own.dtype, own.device) == (original.dtype, original.device) and torch.equal(own, original):
        setattr(module, name, original)
