"""Weights that are computed once, for the length of a `cached_weights` block.

They live in torch's thread-local state, as grad mode does. So another thread never sees them, and autograd's own
threads, which recompute checkpointed layers on a GPU, do.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusewright.core import internals
from fusewright.core.dispatch import transformation
from fusewright.reparam.op import weight_norm, weight_norms

torch.fx.wrap("weight_norm")  # symbolic tracing records the call

_KEY = "fusewright.cached_weights"


class Frozen(NamedTuple):
    weight: Tensor
    g: Tensor
    dim: int | None
    tracks_v: bool  # whether gradients reach it
    tracks_g: bool


def current_weight(v: Tensor, g: Tensor, dim: int | None) -> Tensor:
    """`weight_norm`, unless an open block has it. A graph that is being captured never uses those."""
    if (
        not is_dynamo_compiling()
        and internals.has_thread_local(_KEY)
        and (entry := internals.thread_local(_KEY).get(v))
    ):
        loses_gradient = (not entry.tracks_v and v.requires_grad) or (not entry.tracks_g and g.requires_grad)
        fits = entry.g is g and entry.dim == dim and not (loses_gradient and torch.is_grad_enabled())
        if fits and not transformation():
            return entry.weight
    return weight_norm(v, g, dim)


@contextlib.contextmanager
def freeze(calls: Iterable[tuple[Tensor, Tensor, int | None]]) -> Iterator[None]:
    """Compute the weight of each `v, g, dim`. A block drops only what it added, so blocks may nest or overlap."""
    frozen = _frozen()
    added = {v: (v, g, dim) for v, g, dim in calls if v not in frozen}
    try:
        internals.set_thread_local(_KEY, frozen)
        weights = weight_norms(*zip(*added.values(), strict=True)) if added else []
        tracking = torch.is_grad_enabled()
        for (v, g, dim), weight in zip(added.values(), weights, strict=True):
            frozen[v] = Frozen(weight, g, dim, tracking and v.requires_grad, tracking and g.requires_grad)
        yield
    finally:
        for v in added:
            frozen.pop(v, None)
        if not _frozen():
            internals.drop_thread_local(_KEY)


def thaw(sources: Iterable[Tensor]) -> None:
    """Make this thread's blocks forget the weight that these give."""
    for source in sources:
        _frozen().pop(source, None)


def _frozen() -> dict[Tensor, Frozen]:
    """By `v`."""
    return internals.thread_local(_KEY) if internals.has_thread_local(_KEY) else {}
