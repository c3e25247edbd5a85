"""Farthest-point sampling."""

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.core.dispatch import are_ordinary
from fusewright.core.dtypes import arithmetic_dtype, shapes
from fusewright.core.gpu import serves
from fusewright.core.operators import Operator, Results, Unplanned
from fusewright.core.placeholders import Placeholder
from fusewright.core.plans import Plan
from fusewright.core.transfers import is_capturing, upload
from fusewright.points import op, reference
from fusewright.points.checks import Lengths, as_batch, as_count, as_lengths, check_cloud, check_pair
from fusewright.points.cpu.clouds import plan_clouds
from fusewright.points.cpu.farthest import plan_sampling
from fusewright.points.selection import selection


def farthest_points(x: Tensor, k: int, *, lengths: Lengths = None, start: int | Sequence[int] | Tensor = 0) -> Tensor:
    """Choose `k` points of each cloud, each as far as possible from all that were chosen before it.

    Args:
        x: clouds of shape `(B, N, D)`, or one of `(N, D)`.
        lengths: how many points of each padded cloud count.
        start: the index of the first point, or one for each cloud.

    Returns:
        int64 indices, `(B, k)` or `(k,)`, in the order chosen. The lowest index wins a tie, and none comes twice.
        Past a cloud's length they are -1. Non-finite points come right after the start, so that they stay visible.
    """
    check_cloud("x", x)
    own_lengths, starts = as_lengths("lengths", lengths, x), _as_starts(start, x)
    if starts is not None:
        if serves(x) and are_ordinary((x, starts), gpu=True) and not is_capturing(x.device):
            _check_starts(starts, None if lengths is None else torch.as_tensor(lengths, device="cpu"), x.shape[-2])
        starts = upload(starts, x.device)
    return _sample(x.detach(), own_lengths, starts, as_count("k", k))[0]


def _as_starts(start: int | Sequence[int] | Tensor, x: Tensor) -> Tensor | None:
    """None stands for 0."""
    if isinstance(start, (int, numbers.Integral)) and start == 0:
        return None
    starts = start if isinstance(start, Tensor) else torch.as_tensor(start, device="cpu")
    if starts.numel() and (starts.is_floating_point() or starts.is_complex() or starts.dtype == torch.bool):
        raise TypeError(f"start must hold integers: got {starts.dtype}")
    batch = x.shape[0] if x.ndim == 3 else 1
    if starts.ndim and starts.shape != (batch,):
        raise ValueError(
            f"start needs one index, or one for each cloud: got {shapes(starts)} for clouds of {shapes(x)}"
        )
    return starts.long().expand(batch)


def _check(x: Tensor, lengths: Tensor | None, starts: Tensor | None, k: int) -> None:
    check_pair(x, x, lengths, starts, 2)
    as_count("k", k)


def _check_starts(starts: Tensor, lengths: Tensor | None, size: int) -> None:
    sizes = [size] * len(starts) if lengths is None else lengths.flatten().tolist()
    for cloud, (start, length) in enumerate(zip(starts.tolist(), sizes, strict=True)):
        if start < 0 or start >= length > 0:
            raise ValueError(f"start is {start}, but cloud {cloud} has {length} points")


def _plan(plan: Plan, x: Placeholder, lengths: Placeholder | None, starts: Placeholder | None, k: int) -> Results:
    clouds = plan_clouds(plan, x, "lengths", lengths, arithmetic_dtype(x.dtype))
    if starts is not None:
        plan.call(_check_starts, starts, lengths, x.shape[-2])
    sample = plan.empty((*x.shape[:-2], k), torch.int64)
    plan_sampling(plan, clouds, starts and plan.contiguous(starts), sample.view(clouds.points.shape[0], k))
    return (sample,)


def _reference(x: Tensor, lengths: Tensor | None, starts: Tensor | None, k: int) -> Results:
    return (_select(as_batch(x, arithmetic_dtype(x.dtype)), lengths, starts, k).reshape(*x.shape[:-2], k),)


def _on_gpu(x: Tensor, lengths: Tensor | None, starts: Tensor | None, k: int) -> Results:
    clouds = op.gpu_kernels().clouds(as_batch(x, arithmetic_dtype(x.dtype)), lengths)
    return (op.gpu_kernels().farthest(clouds, starts, k).resize_(*x.shape[:-2], k),)


_sample = Operator(
    "farthest_points",
    "Tensor x, Tensor? lengths, Tensor? starts, int k",
    outputs=1,
    differentiable=0,
    check=_check,
    reference=_reference,
    allocate=lambda x, lengths, starts, k: (x.new_empty((*x.shape[:-2], k), dtype=torch.int64),),
    forward=_plan,
    backward=lambda plan, saved: {},
    gpu=Unplanned(_on_gpu, lambda saved: {}),
)
_select = selection(_sample.registered, reference.farthest, gpu=True)
