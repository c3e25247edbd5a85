"""The weight-norm operator, for one weight and for many."""

import importlib
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusewright.core.arguments import Blank, spread
from fusewright.core.dispatch import transformation
from fusewright.core.dtypes import check_float_tensors, shapes
from fusewright.core.internals import direct_apply
from fusewright.core.operators import Gradients, Node, Operator, Results, Saved, Unplanned
from fusewright.core.plans import Plan
from fusewright.reparam import cpu, reference


def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0) -> Tensor:
    """`g * v / ‖v‖`, with one norm for each index of `dim`.

    Args:
        v: the direction. The result has its shape, dtype and memory layout.
        g: the magnitudes, of `v`'s rank and with size 1 except on `dim`. Its dtype may differ from `v`'s.
        dim: negative values count from the end. None takes one norm of the whole tensor, and `g` may then be a scalar.

    No square overflows or vanishes, whatever the size of `v`. A slice of zeros has weight 0 and gradients 0.
    """
    return _one(v, g, dim)[0]


def weight_norms(vs: Sequence[Tensor], gs: Sequence[Tensor], dims: Sequence[int | None]) -> list[Tensor]:
    """`weight_norm` of many weights, in as few launches as can be.

    Any number of backward passes may go through the results, whatever has happened to `vs` and `gs` by then. A weight
    that a pass does not use costs it nothing.
    """
    groups, tracks = defaultdict(list), torch.is_grad_enabled()
    weights: dict[int, Tensor] = {}
    for index, (v, g) in enumerate(zip(vs, gs, strict=True)):
        groups[v.device, v.dtype, tracks and (v.requires_grad or g.requires_grad)].append(index)
    for (_, _, trains), indices in groups.items():
        some_vs, some_gs, some_dims = [vs[i] for i in indices], [gs[i] for i in indices], [dims[i] for i in indices]
        if trains and not (torch.compiler.is_dynamo_compiling() or transformation([*some_vs, *some_gs])):
            found = _apply_frozen(some_dims, *some_vs, *some_gs)
        else:
            found = _many(some_vs, some_gs, some_dims, False)
        weights.update(zip(indices, found, strict=True))
    return [weights[index] for index in range(len(vs))]


class FrozenWeightNorms(torch.autograd.Function):
    """It keeps copies of every `v` and `g`. Saved tensors would be freed by one pass, and changed by an optimiser."""

    @staticmethod
    def forward(ctx: Any, dims: list[int | None], *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(dims)
        results = _many(tensors[:count], tensors[count:], dims, True)
        ctx.dims, ctx.tensors, ctx.copies = dims, tensors, results[count:]
        ctx.set_materialize_grads(False)
        return results[:count]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        copies, wanted = ctx.copies, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():  # second derivatives must reach the parameters
            copies = [copy.detach() + (now - now.detach()) for copy, now in zip(copies, ctx.tensors, strict=True)]
        _, *found = _node(tuple(ctx.dims), wanted).differentiate(copies, grads)
        return None, *spread(found, wanted)


_apply_frozen = direct_apply(FrozenWeightNorms)


@lru_cache(maxsize=16)
def _node(dims: tuple[int | None, ...], wanted: tuple[bool, ...]) -> Node:
    tensors = [Blank()] * len(dims)
    return Node(_many, (tensors, tensors, dims, False), wanted)


def check(v: Tensor, g: Tensor, dim: int | None) -> None:
    check_float_tensors(v=v, g=g)
    expected = reference.g_shape(v.shape, as_axis(dim, v))
    if g.shape != expected and not (dim is None and g.ndim == 0):
        raise ValueError(
            f"g must have shape {expected}{' or ()' if dim is None else ''} for dim={dim}: "
            f"got v of {shapes(v)} and g of {shapes(g)}"
        )


def as_axis(dim: int | None, v: Any) -> int | None:
    """`dim` counted from the front."""
    if dim is None:
        return None
    if isinstance(dim, bool) or not (isinstance(dim, int) or hasattr(dim, "__index__")):
        raise TypeError(f"dim must be an integer or None: got {dim!r}")
    if not -v.ndim <= dim < v.ndim:
        raise ValueError(f"dim={dim} is out of range for a weight of shape {shapes(v)}")
    return operator.index(dim) % v.ndim


def _calls(vs: Sequence[Any], gs: Sequence[Any], dims: Sequence[int | None], *rest: Any) -> list[Any]:
    return list(zip(vs, gs, map(as_axis, dims, vs), *rest, strict=True))


def _cloned(vs: Sequence[Tensor], gs: Sequence[Tensor], copies: bool) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in (*vs, *gs) if copies]


def _gpu() -> Any:
    return importlib.import_module("fusewright.reparam.gpu")  # it needs Triton


def _forward(plan: Plan | None, vs: Sequence[Any], gs: Sequence[Any], dims: Sequence[Any], copies: bool) -> Results:
    """The CPU's passes fill a plan. Without one these are the GPU's, on real tensors."""
    if plan:
        return tuple(cpu.forward(plan, _calls(vs, gs, dims), copies))
    return *_gpu().forward(_calls(vs, gs, dims)), *_cloned(vs, gs, copies)


def _backward(plan: Plan | None, saved: Saved) -> Gradients:
    calls = _calls(saved.inputs.v, saved.inputs.g, saved.inputs.dim, saved.grads[: len(saved.inputs.v)], saved.wanted.v)
    used = [call for call in calls if call[3] is not None]
    found = iter(cpu.backward(plan, used) if plan else _gpu().backward(used))
    grad_vs, grad_gs = zip(*(next(found) if call[3] is not None else (None, None) for call in calls), strict=True)
    return {"v": grad_vs, "g": grad_gs}


def _forward_one(plan: Plan | None, v: Any, g: Any, dim: int | None) -> Results:
    return _forward(plan, [v], [g], [dim], False)


def _backward_one(plan: Plan | None, saved: Saved) -> Gradients:
    calls = _calls([saved.inputs.v], [saved.inputs.g], [saved.inputs.dim], saved.grads, [saved.wanted.v])
    ((grad_v, grad_g),) = cpu.backward(plan, calls) if plan else _gpu().backward(calls)
    return {"v": grad_v, "g": grad_g}


_one = Operator(
    "weight_norm",
    "Tensor v, Tensor g, int? dim",
    outputs=1,
    check=check,
    reference=lambda v, g, dim: (reference.weight_norm(v, g, as_axis(dim, v)),),
    allocate=lambda v, g, dim: (torch.empty_like(v),),
    forward=_forward_one,
    backward=_backward_one,
    gpu=Unplanned(partial(_forward_one, None), partial(_backward_one, None)),
)

# The `v` have one dtype and device. With `copies`, detached copies of every `v` and then every `g` follow the weights.
_many = Operator(
    "weight_norms",
    "Tensor[] v, Tensor[] g, int?[] dim, bool copies",
    outputs=None,
    check=lambda vs, gs, dims, _: [*map(check, vs, gs, dims)],
    reference=lambda vs, gs, dims, copies: (
        *[reference.weight_norm(*call) for call in _calls(vs, gs, dims)],
        *_cloned(vs, gs, copies),
    ),
    allocate=lambda vs, gs, _, copies: tuple(map(torch.empty_like, [*vs, *vs, *gs] if copies else vs)),
    forward=_forward,
    backward=_backward,
    gpu=Unplanned(partial(_forward, None), partial(_backward, None)),
)
