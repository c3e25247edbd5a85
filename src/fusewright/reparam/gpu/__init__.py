"""Weight norm on a GPU: how each weight is shared out among programs. The functions are those of `reparam.cpu`.

Any dense tensor is `(outer, slices, inner)` in its own memory order, so one kernel serves every dim and layout, and
one launch serves all the weights of one device and dtype.
"""

import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fusewright.core.dtypes import arithmetic_dtype, shapes
from fusewright.core.gpu import address
from fusewright.core.transfers import is_capturing, upload
from fusewright.reparam.gpu.kernels import normalise
from fusewright.reparam.gpu.shares import PACK_BYTES, plan

Call = tuple[Tensor, Tensor, int | None]
BackwardCall = tuple[Tensor, Tensor, int | None, Tensor, bool]  # with the gradient, and whether that of v is wanted

_STORAGE = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


def forward(calls: Sequence[Call]) -> list[Tensor]:
    """The weights, each in its `v`'s layout."""
    work, weights = _Work(), []
    for v, g, dim in calls:
        weights.append(weight := torch.empty_like(v))
        work.add(weight, dim, v, _readable(g, v), weight.data_ptr())
    work.launch(backward=False)
    return weights


def backward(calls: Sequence[BackwardCall]) -> list[tuple[Tensor | None, Tensor]]:
    """The gradients of each `v` that is wanted, and of each `g`."""
    work, found = _Work(), []
    for v, g, dim, grad, wanted in calls:
        # Assigning to `.data`, as `Module.to` does, can change a tensor between the two passes.
        if grad.shape != (shape := v.shape) or g.numel() != (1 if dim is None else shape[dim]):
            raise ValueError(f"a gradient of {shapes(grad)} does not fit v and g of {shapes(v, g)}")
        if not v.device == g.device == grad.device:
            raise ValueError(f"the gradient is on {grad.device}, but v and g have moved to {v.device} and {g.device}")
        grad_v, gains = torch.empty_like(v), _readable(g, v)
        grad_g = torch.zeros_like(gains) if 0 in shape else torch.empty_like(gains)
        work.add(grad_v, dim, v, gains, grad_v.data_ptr() if wanted else 0, grad, grad_g.data_ptr())
        found.append((grad_v if wanted else None, grad_g, g.dtype))
    work.launch(backward=True)
    return [(grad_v, grad_g if grad_g.dtype is dtype else grad_g.to(dtype)) for grad_v, grad_g, dtype in found]


class _Row(NamedTuple):
    programs: int
    parts: int
    fields: tuple[int, ...]  # those of a `Job`, and then those of a `Layout`


class _Work:
    """Jobs that wait for their launch. For all but large weights, this bookkeeping takes longer than the kernel."""

    def __init__(self) -> None:
        self._rows: dict[tuple[torch.device, torch.dtype], list[_Row]] = defaultdict(list)
        # A row holds only addresses. After the launch a copy may go: its memory is reused in the stream's order.
        self._copies: list[Tensor] = []

    def add(
        self,
        dense: Tensor,
        dim: int | None,
        v: Tensor,
        g: Tensor,
        result: int,
        grad: Tensor | None = None,
        grad_g: int = 0,
    ) -> None:
        """`dense` has the layout to work in. `result` and `grad_g` are addresses that the caller keeps alive."""
        if not (size := dense.numel()):
            return
        dtype, strides, slices = dense.dtype, dense.stride(), g.numel()
        inner = size if dim is None or slices == 1 else strides[dim]
        programs, layout = plan(size // (slices * inner), slices, inner, dense.itemsize)
        v_at, grad_at, sums_at = self._laid_out_as(dense, strides, v), 0, 0
        if grad is not None:
            grad_at = self._laid_out_as(dense, strides, grad)
        if layout.parts > 1:
            sums_at = self._keep(v.new_empty(layout.parts, 3, slices, dtype=arithmetic_dtype(dtype)))
        job = v_at, self._keep(g), result, grad_at, grad_g, sums_at, int(g.dtype is not dtype)
        self._rows[dense.device, dtype].append(_Row(programs, layout.parts, job + layout))

    def _laid_out_as(self, dense: Tensor, strides: tuple[int, ...], tensor: Tensor) -> int:
        same_order = tensor.stride() == strides or (tensor.is_contiguous() and dense.is_contiguous())
        # Narrower loads could spare a misaligned view its copy, but then the sums' bits would depend on the address.
        if same_order and tensor.dtype is dense.dtype and not (start := address(tensor)) % PACK_BYTES.value:
            return start
        return self._keep(torch.empty_like(dense).copy_(tensor))

    def _keep(self, tensor: Tensor) -> int:
        self._copies.append(tensor)
        return address(tensor)

    def launch(self, *, backward: bool) -> None:
        for (device, dtype), rows in self._rows.items():
            # A CUDA graph can't upload a table cheaply, and its launches cost little.
            for batch in [[row] for row in rows] if len(rows) > 1 and is_capturing(device) else [rows]:
                if in_parts := [row for row in batch if row.parts > 1]:
                    _launch(device, dtype, in_parts, measuring=True, backward=backward)
                _launch(device, dtype, batch, measuring=False, backward=backward)


def _launch(device: torch.device, dtype: torch.dtype, rows: list[_Row], *, measuring: bool, backward: bool) -> None:
    programs, where = rows[0].programs, 0
    if len(rows) > 1:
        programs, cells = 0, array.array("q")
        for row in rows:
            cells.fromlist([programs, *row.fields])
            programs += row.programs
        table = upload(torch.frombuffer(cells, dtype=torch.int64), device)
        where = address(table)
    normalise(device, programs, where, len(rows), *rows[0].fields, int(measuring), _STORAGE[dtype], backward)


def _readable(g: Tensor, v: Tensor) -> Tensor:
    """`g` in one of the two dtypes that the kernel reads: `v`'s, or that of the arithmetic."""
    return (g if g.dtype is v.dtype else g.to(arithmetic_dtype(v.dtype))).contiguous()
