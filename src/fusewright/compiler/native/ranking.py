"""`top_k` on its kernel, which the model's function calls as a C function."""

import torch

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.nodes import Node
from fusewright.compiler.native.program import THREADS, Launch
from fusewright.compiler.native.schedules import TICKS_PER_CYCLE
from fusewright.compiler.native.values import Values
from fusewright.linalg.top_k import WIDTH, Order, Room, float_key, integer_key, top_k

_CYCLES_PER_RESULT = 32  # roughly, beside one for each value


def lower(values: Values, node: Node) -> None:
    (x,), (rows, length) = node.inputs, node.inputs[0].shape
    source, results = values.in_rows(x, x.dtype), [values.new(value.dtype, value.shape) for value in node.outputs]
    tasks, key = sizes.minimum(THREADS, rows), torch.int32 if x.dtype.itemsize == 4 else torch.int64
    room = Room(values.new(key, (tasks, 2, length + WIDTH)), values.new(torch.int64, (tasks, 3, length)))
    order = Order(float_key if x.dtype.is_floating_point else integer_key, -node["largest"])
    ticks = rows * (length + node["k"] * _CYCLES_PER_RESULT) * TICKS_PER_CYCLE
    values.block.append(Launch(top_k, (*results, source, order, room), [*results, *room], ticks))
    for value, view in zip(node.outputs, results, strict=True):
        values.bind(value, view)
