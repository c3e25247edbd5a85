"""Weight norm on the CPU. It is bound by memory, so all that matters is to read the tensor in a good order.

Any dense tensor is `(outer, slices, inner)` in its own memory order, so two kernels serve every dim and layout. One
weight is a list of one.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, repeat

from torch import Tensor

from fusewright.core.language import Const
from fusewright.core.memory import HUGE_BYTES, in_whole_lines
from fusewright.core.placeholders import Placeholder, scratch
from fusewright.core.plans import Plan
from fusewright.reparam.cpu import columns, slices
from fusewright.reparam.cpu.scaling import Operands

Call = tuple[Placeholder, Placeholder, int | None]  # v, g, dim
BackwardCall = tuple[Placeholder, Placeholder, int | None, Placeholder, bool]  # with the gradient, and if v wants one

_LONG_RUN = 256  # runs of this many values stream well, however far apart they lie
_RUN_IN_COLUMNS = 4  # starting a run costs about as much as keeping this many columns
_ONE_THREAD_SLICE = 65_536  # a lone slice up to this size is not worth sharing


def forward(plan: Plan, calls: Sequence[Call], copies: bool) -> list[Placeholder]:
    """The weights, each in its `v`'s layout. With `copies`, a copy of each `v` follows, and then one of each `g`."""
    weights = [plan.empty_like(v) for v, _, _ in calls]
    v_copies = _allocate_together(plan, weights) if copies else []
    g_copies = [plan.empty_like(g) for _, g, _ in calls if copies]
    each = zip(calls, weights, v_copies or repeat(None), g_copies or repeat(None), strict=False)
    _launch(plan, [_operands(plan, *call, weight, v_copy, None, g_copy) for call, weight, v_copy, g_copy in each])
    return weights + v_copies + g_copies


def _allocate_together(plan: Plan, like: list[Placeholder]) -> list[Placeholder]:
    """Tensors of one dtype that die together. One large block lies on huge pages, which are quicker to touch first."""
    starts = list(accumulate((in_whole_lines(each.nbytes) // each.dtype.itemsize for each in like), initial=0))
    if starts[-1] * like[0].dtype.itemsize < HUGE_BYTES:  # a view costs more than a small tensor of its own
        return [plan.empty_like(each) for each in like]
    block = plan.empty((starts[-1],), like[0].dtype)
    return [block.as_strided(each.shape, each.strides, start) for each, start in zip(like, starts, strict=False)]


def backward(plan: Plan, calls: Sequence[BackwardCall]) -> list[tuple[Placeholder | None, Placeholder]]:
    """The gradients of each `v`, where it is wanted, and of each `g`."""
    gradients, work = [], []
    for v, g, dim, grad, wants_v in calls:
        grad_v, grad_g = plan.empty_like(v) if wants_v else None, plan.empty(g.shape, g.dtype)
        gradients.append((grad_v, grad_g))
        work.append(_operands(plan, v, g, dim, grad_v, None, grad, grad_g))
    _launch(plan, work)
    return gradients


def _operands(
    plan: Plan,
    v: Placeholder,
    g: Placeholder,
    dim: int | None,
    result: Placeholder | None,
    copy: Placeholder | None,
    grad: Placeholder | None,
    g_result: Placeholder | None,
) -> Operands:
    if g_result and not v.numel():  # no kernel will run
        plan.call(Tensor.zero_, g_result) if grad else plan.copy(g_result, g)
    strides, size, count = v.dense_strides(), v.numel(), g.numel()
    inner = strides[dim] if dim is not None and count > 1 else size if size <= _ONE_THREAD_SLICE else 1

    def in_memory_order(tensor: Placeholder | None) -> Placeholder:
        if tensor is None:
            return scratch(v.dtype, 0)
        return (tensor if tensor.has_strides(strides) else plan.copy(plan.empty_like(v), tensor)).flat()

    large = map(in_memory_order, (v, result, copy, grad))
    small = plan.contiguous(g).flat(), g_result.flat() if g_result else scratch(g.dtype, 0)
    return Operands(*large, *small, inner, Const(grad is not None), Const(copy is not None))  # type: ignore[arg-type, call-arg]


def _launch(plan: Plan, work: list[Operands]) -> None:
    """Weights with long runs share one launch for each pair of dtypes. Each of the others has its own."""
    batches = defaultdict(list)
    for operands in filter(lambda operands: operands.v.numel(), work):
        outer = operands.v.numel() // (operands.g.numel() * operands.inner)
        if outer == 1 or operands.inner >= min(_LONG_RUN, _RUN_IN_COLUMNS * outer):
            batches[operands.v.dtype, operands.g.dtype].append(operands)
        else:
            columns.launch(plan, operands)
    for batch in batches.values():
        slices.launch(plan, batch)
