"""Weight norm a few slices at a time, for slices made of long runs: the second pass finds them still in cache.

One launch serves any number of weights.
"""

from typing import Any

import numpy as np
import torch

from fusewright.core import language as fl
from fusewright.core.kernel import Kernel
from fusewright.core.language import ceil_div, inline, native
from fusewright.core.plans import Plan
from fusewright.core.target import TARGET
from fusewright.core.threads import threads_for
from fusewright.reparam.cpu import scaling
from fusewright.reparam.cpu.scaling import DOTS, GAINS, PARALLELS, SQUARES, STRETCH, UNROLLED, Operands, apply

_VALUES_PER_THREAD = 16_384  # fewer don't repay waking a thread
_GROUP = 32  # slices whose factors are found together, so that they share the wait for a root and a division
_GROUP_VALUES = 1024  # short turns of reading and of writing keep memory busy with both
_ALIGNED_RUN = 192  # a run of this many values repays the extra vector that aligns its stores
_WHOLE_LINES = 4  # runs that share no cache line stream so well that a tensor this much smaller gains by it


def launch(plan: Plan, batch: list[Operands]) -> None:
    """The weights all have the same dtypes."""
    values, slices = sum(each.v.numel() for each in batch), sum(each.g.numel() for each in batch)
    lists: Any = Operands._make(map(list, zip(*batch, strict=True)))
    lists = lists._replace(
        inner=torch.tensor(lists.inner, device="cpu"), backward=batch[0].backward, copies=batch[0].copies
    )
    threads = min(threads_for(values, _VALUES_PER_THREAD), slices)
    itemsize = batch[0].v.dtype.itemsize
    splits_lines = any(each.inner * itemsize % TARGET.cache_line for each in batch)
    large = values * itemsize * (1 if splits_lines else _WHOLE_LINES) >= scaling.UNCACHED_BYTES
    plan.launch(by_slices, lists, values, threads, large)


@Kernel
def by_slices(lists: Operands, values: int, threads: int, large: int) -> None:
    fl.parallel_for(threads, _share_out, lists, values, threads, large)


@native
def _share_out(task: int, lists: Any, values: int, threads: int, large: int) -> None:
    """With the weights laid end to end, a task takes the slices that start in its share of the values."""
    start, stop = fl.share(values, task, threads)
    for at in range(len(lists.v)):
        size, slices = lists.v[at].shape[0], lists.g[at].shape[0]
        if start < size and stop > 0:
            first, last = ceil_div(max(0, start), size // slices), ceil_div(min(size, stop), size // slices)
            arrays = lists.v[at], lists.result[at], lists.copy[at], lists.grad[at], lists.g[at], lists.g_result[at]
            _normalise(Operands(*arrays, lists.inner[at], lists.backward, lists.copies), first, last, large)
        start, stop = start - size, stop - size
    fl.finish_streaming()


@inline
def _normalise(operands: Operands, first: int, last: int, large: int) -> None:
    size, inner, period = operands.v.shape[0], operands.inner, operands.g.shape[0] * operands.inner
    group = min(_GROUP, ceil_div(_GROUP_VALUES, size // operands.g.shape[0]))
    sums, factors = fl.local(np.float64, 3, _GROUP), fl.local(operands.v, 2, _GROUP)
    for base in range(first, last, group):
        count = min(group, last - base)
        if size == period and inner <= STRETCH:  # short slices can't afford the loops of `sum_slice`
            for k in range(count):
                sums[SQUARES, k], sums[DOTS, k] = scaling.sum_run(operands, (base + k) * inner, inner, 1.0)
        else:
            for k in range(count):
                sums[SQUARES, k], sums[DOTS, k] = scaling.sum_slice(operands, base + k, 1.0)
        any_extreme = scaling.find_factors(operands, base, count, sums, factors)
        run = base * inner
        while run < operands.result.shape[0]:
            if inner < _ALIGNED_RUN:
                for k in range(count):
                    _apply_short(operands, run + k * inner, factors[GAINS, k], factors[PARALLELS, k], count * inner)
            else:
                for k in range(count):
                    gain, parallel = factors[GAINS, k], factors[PARALLELS, k]
                    _apply_long(operands, run + k * inner, gain, parallel, count * inner, large > 0)
            run += period
        if any_extreme:
            scaling.redo_extremes(operands, base, count, sums)


@inline
def _apply_short(operands: Operands, start: int, gain: float, parallel: float, ahead: int) -> None:
    """Meanwhile it fetches the next group, which lies `ahead`."""
    lanes, length = fl.lanes_in(1, operands.v), operands.inner
    scaling.prefetch(operands, start + ahead, lanes)
    if length < lanes:
        scaling.apply_clipped(operands, start, length, lanes, gain, parallel)
        return
    i, last = start, start + length - lanes
    while i < last:
        apply(operands, i, lanes, gain, parallel, False)
        i += lanes
        scaling.prefetch(operands, i + ahead, lanes)
    apply(operands, last, lanes, gain, parallel, False)  # it overlaps the one before


@inline
def _apply_long(operands: Operands, start: int, gain: float, parallel: float, ahead: int, streams: bool) -> None:
    """A store across two cache lines costs as much as two, and can't stream. So the first and last vectors overlap."""
    wide, lanes, stop = fl.lanes_in(UNROLLED, operands.v), fl.lanes_in(1, operands.v), start + operands.inner
    i = start
    while i % wide:
        apply(operands, i, lanes, gain, parallel, streams)
        i = (i + lanes) & -lanes
    scaling.prefetch(operands, start + ahead, wide)
    while i + wide <= stop:
        scaling.prefetch(operands, i + ahead + wide, wide)
        apply(operands, i, wide, gain, parallel, streams)
        i += wide
    while i < stop:
        apply(operands, min(i, stop - lanes), lanes, gain, parallel, streams)
        i += lanes
