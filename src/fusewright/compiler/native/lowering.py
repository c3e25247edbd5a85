"""From a graph to statements: each operator becomes an expression, new strides, or loops that write memory."""

from collections.abc import Callable, Sequence

import torch

from fusewright.compiler.graph import sizes
from fusewright.compiler.graph.nodes import Graph, Node, Value
from fusewright.compiler.graph.sizes import Expression
from fusewright.compiler.native import contractions, indexing, integers, loops, ranking, recurrent, terms, views
from fusewright.compiler.native.fusion import stored_values
from fusewright.compiler.native.program import Branch, Check, Define, Program, SetSizes, TorchCall
from fusewright.compiler.native.terms import Piece, Term
from fusewright.compiler.native.values import Values
from fusewright.compiler.native.views import Buffer, Role, View
from fusewright.core.staging.values import DTYPES

_MOST_RESERVED_STEPS = 1 << 16  # a loop that may stop early gets room for all its steps' outputs


def lower(graph: Graph) -> Program:
    symbols = dict.fromkeys(size for value in graph.inputs for size in value.shape if isinstance(size, Expression))
    program = Program(list(symbols), [_contiguous(Role.INPUT, value) for value in graph.inputs])
    values = Values(program.body)
    for value, view in zip(graph.inputs, program.inputs, strict=True):
        values.bind(value, view)
    _lower_nodes(values, graph)
    program.outputs = [_contiguous(Role.OUTPUT, value) for value in graph.outputs]
    for value, view in zip(graph.outputs, program.outputs, strict=True):
        if value.dtype in DTYPES:
            values.write(view, value)
        else:
            values.block.append(
                TorchCall(Node("cast", (value,), {"dtype": value.dtype}, (value,)), _operands(values, [value]), [view])
            )
    return program


def why_in_torch(node: Node) -> str | None:
    """Why the node has no native code, if it has none."""
    dtypes = {value.dtype for value in (*node.inputs, *node.outputs)}
    if node.operator == "opaque":
        return "no operator of the graph computes it"
    if not dtypes <= DTYPES:
        return f"it computes in {min(map(str, dtypes - DTYPES))}"
    if node.operator == "map" and node["function"] == "pow" and not node.outputs[0].dtype.is_floating_point:
        return "it is a power of integers"
    if node.operator == "scan":
        stacked = node.outputs[len(node.inputs) :]
        if node["may_stop"] and stacked:
            count = node["count"]
            is_bounded = sizes.bounds(count)[0] <= _MOST_RESERVED_STEPS and not _depends_on_data(count)
            return None if is_bounded and len(node.defines) == 1 else "only running it tells the size of its outputs"
        return "its sizes change from step to step" if node.defines else None
    return None


def _depends_on_data(size: sizes.Size) -> bool:
    atoms = [atom for monomial in sizes.terms_of(size) for atom in monomial]
    return any(any(map(_depends_on_data, atom.operands)) if atom.operands else atom.least < 0 for atom in atoms)


def _contiguous(role: Role, value: Value) -> View:
    return views.dense(Buffer(role, value.dtype, sizes.product(value.shape)), value.shape)


def _lower_nodes(values: Values, graph: Graph) -> None:
    stored = stored_values(graph)
    for node in graph.nodes:
        (_in_torch if why_in_torch(node) else _RULES[node.operator])(values, node)
        for value in stored.intersection(node.outputs):
            values.view(value)


def _operands(values: Values, read: Sequence[Value]) -> dict[Value, View]:
    operands = {}
    for value in read:
        if value.data is None:
            view = values.in_memory(value)
            if not view or not view.is_contiguous() or not view.buffer or view.buffer.dtype != value.dtype:
                values.write(view := _contiguous(Role.WORKING, value), value)
            operands[value] = view
    return operands


def _in_torch(values: Values, node: Node) -> None:
    results = [_contiguous(Role.FOREIGN, value) for value in node.outputs]
    values.block.append(TorchCall(node, _operands(values, node.reads()), results))
    for value, view in zip(node.outputs, results, strict=True):
        values.bind(value, view)


def _sizes(values: Values, node: Node) -> None:
    (result,), numbers = node.outputs, node["values"]
    if len(numbers) == 1:
        number = Term("index", torch.int64, view=View(None, numbers[0], result.shape, (0,) * result.rank))
    else:
        table = values.new(torch.int64, result.shape)
        values.block.append(SetSizes(table, numbers))
        number = terms.read(table)
    values.bind(result, terms.cast(number, result.dtype))


def _iota(values: Values, node: Node) -> None:
    values.bind(node.outputs[0], Term("index", torch.int64, view=views.dense(None, (node["size"],))))


def _size(values: Values, node: Node) -> None:
    values.block.append(Define(values.view(node.inputs[0]), list(node.defines)))


def _check(values: Values, node: Node) -> None:
    flags = [indexing.all_true(values, values.term(truth), truth.shape) for truth in node.inputs]
    values.block.append(Check(flags[0] if flags else None, node["at_least_zero"], node["message"], node["sizes"]))


def _map(values: Values, node: Node) -> None:
    (result,) = node.outputs
    operands = [
        values.term(x) if x.shape == result.shape else values.viewed(x, lambda view: view.expanded(result.shape))
        for x in node.inputs
    ]
    values.bind(result, terms.apply(node["function"], *operands))


def _cast(values: Values, node: Node) -> None:
    term = values.term(node.inputs[0])
    values.bind(node.outputs[0], terms.cast(term, node["dtype"]))


def _reshape(values: Values, node: Node) -> None:
    (x,), (result,) = node.inputs, node.outputs
    pieces = values.pieces(x)
    if len(pieces) > 1 or not all(view.reshaped(result.shape) for view in pieces[0].term.views()):
        order = values.natural_order(x)
        values.store(x, order if views.dense(None, x.shape, order).reshaped(result.shape) else range(x.rank))
    values.bind(result, values.term(x).through(lambda view: view.reshaped(result.shape)))


def _permute(values: Values, node: Node) -> None:
    axes = node["axes"]
    pieces = [
        Piece(views.picked(starts, axes), views.picked(shape, axes), term.through(lambda view: view.permuted(axes)))
        for starts, shape, term in values.pieces(node.inputs[0])
    ]
    values.bind(node.outputs[0], pieces)


def _slice(values: Values, node: Node) -> None:
    (x,), (result,) = node.inputs, node.outputs
    starts = [node["start"] if axis == node["axis"] else 0 for axis in range(x.rank)]
    steps = [node["step"] if axis == node["axis"] else 1 for axis in range(x.rank)]
    values.bind(result, values.viewed(x, lambda view: view.boxed(starts, result.shape, steps)))


def _expand(values: Values, node: Node) -> None:
    values.bind(node.outputs[0], values.viewed(node.inputs[0], lambda view: view.expanded(node["shape"])))


def _concat(values: Values, node: Node) -> None:
    axis, pieces = node["axis"], []
    start: sizes.Size = 0
    for part in node.inputs:
        for piece in values.pieces(part):
            starts = (*piece.starts[:axis], piece.starts[axis] + start, *piece.starts[axis + 1 :])
            pieces.append(piece._replace(starts=starts))
        start += part.shape[axis]
    values.bind(node.outputs[0], pieces)


def _branch(values: Values, node: Node) -> None:
    condition, blocks = values.view(node.inputs[0]), []
    results = [values.new(value.dtype, value.shape) for value in node.outputs]
    for graph in node.graphs:
        with values.nested() as block:
            _lower_nodes(values, graph)
            pairs = zip(node.outputs, graph.outputs, strict=True)
            actual = {a: b for outer, inner in pairs for a, b in zip(outer.shape, inner.shape, strict=True)}
            if node.defines:
                block.append(Define(None, list(node.defines), tuple(actual[symbol] for symbol in node.defines)))
            for result, value in zip(results, graph.outputs, strict=True):
                values.write(views.dense(result.buffer, value.shape), value)
        blocks.append(block)
    values.block.append(Branch(condition, *blocks))
    for value, view in zip(node.outputs, results, strict=True):
        values.bind(value, view)


_RULES: dict[str, Callable[[Values, Node], None]] = {
    "sizes": _sizes,
    "iota": _iota,
    "size": _size,
    "check": _check,
    "map": _map,
    "cast": _cast,
    "reduce": contractions.reduce,
    "top_k": ranking.lower,
    "reshape": _reshape,
    "permute": _permute,
    "slice": _slice,
    "expand": _expand,
    "concat": _concat,
    "update": indexing.update,
    "gather": indexing.gather,
    "scatter": indexing.scatter,
    "dequantise": integers.dequantise,
    "matmul": integers.matmul,
    "conv": integers.conv,
    "pool": contractions.pool,
    "recurrent": recurrent.lower,
    "branch": _branch,
    "scan": lambda values, node: loops.scan(values, node, _lower_nodes),
}
