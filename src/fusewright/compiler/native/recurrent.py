"""Recurrent layers on their tuned kernel, which the model's function calls as a C function."""

from typing import Any

import torch
from torch import Tensor

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.nodes import Node, Value
from fusewright.compiler.graph.ops import quantised_parts
from fusewright.compiler.graph.recurrence import unflatten
from fusewright.compiler.native import views
from fusewright.compiler.native.program import THREADS, Launch
from fusewright.compiler.native.schedules import TICKS_PER_CYCLE
from fusewright.compiler.native.values import Values
from fusewright.core.target import TARGET
from fusewright.recurrent.cpu.packing import PackedStack
from fusewright.recurrent.reference import Weights


def lower(values: Values, node: Node) -> None:
    call, (y, *last) = unflatten(node.inputs, **node.attributes), node.outputs
    tensors: Any = [
        [[quantised_parts(w) or w.data for w in direction] for direction in layer] for layer in call.weights
    ]
    stack = PackedStack(call.mode, [[Weights(*direction) for direction in layer] for layer in tensors], call.reverse)

    x, lengths = values.in_rows(call.x, stack.dtype), call.lengths and values.in_rows(call.lengths, torch.int64)
    first = [None if _is_zero(values, state) else values.in_rows(state, stack.dtype) for state in call.states]
    is_batch_first = abs(sizes.estimate(x.strides[1])) > abs(sizes.estimate(x.strides[0]))
    output = values.new(y.dtype, y.shape, (1, 0, 2) if is_batch_first else None)
    states = [values.new(state.dtype, state.shape) for state in last]
    between = values.new(y.dtype, (2, *y.shape)) if tensors[1:] else None
    bounds = [size if isinstance(size, int) else sizes.LARGEST for size in y.shape[:2]]
    work = values.new(y.dtype, (THREADS * stack.work_size(1, *bounds),))

    arguments = stack.arguments(x, output, _pair(first), _pair(states), lengths, between, work, THREADS)
    weights = sum(
        sizes.estimate(sizes.product(weight.shape))
        for layer in call.weights
        for direction in layer
        for weight in direction
    )
    ticks = sizes.product(y.shape[:2]) * (weights * TICKS_PER_CYCLE // TARGET.lanes(stack.dtype))
    written = [output, *states, work, *([between] if between else [])]
    values.block.append(Launch(stack.kernel, _with_views(arguments), written, ticks))
    for value, view in zip(node.outputs, written, strict=False):
        values.bind(value, view)


def _is_zero(values: Values, value: Value) -> bool:
    return all(piece.term.operation == "literal" and piece.term.detail == 0 for piece in values.pieces(value))


def _pair(states: list[Any]) -> tuple[Any, Any]:
    return states[0], states[1] if states[1:] else None


def _with_views(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), map(_with_views, argument))
    return views.of_tensor(argument) if isinstance(argument, Tensor) else argument
