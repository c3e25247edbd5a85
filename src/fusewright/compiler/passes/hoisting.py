"""Takes out of a scan whatever needn't wait for its state.

| work that | goes |
| --- | --- |
| is the same at every step | before the loop |
| multiplies the inputs by weights | before a stretch of steps, as one product for all of them |
| multiplies the state by weights, and no later step reads | after the stretch, likewise |
| only adds up, as a weight's gradient does | after the stretch, as one product whose depth is its steps |

A stretch has a few hundred rows. So its values stay in cache, and the memory doesn't grow with the number of steps.
"""

from collections.abc import Iterable, Sequence

import torch

from fusewright.compiler.graph import ops, sizes
from fusewright.compiler.graph.builder import Builder
from fusewright.compiler.graph.dependence import ancestors, descendants
from fusewright.compiler.graph.nodes import Graph, Node, Value, symbols_used
from fusewright.compiler.graph.operators import VIEWS
from fusewright.compiler.graph.sizes import Expression, Size
from fusewright.compiler.passes.batching import Batcher, can_batch, is_zero, rows_of, summed_rows_of
from fusewright.compiler.passes.invariants import with_invariants_first
from fusewright.compiler.passes.rewriting import Copier, rewrite

_STRETCH_ROWS = 256  # fewer would fetch the weights and their gradients too often
_MOST_STEP_ROWS = 1024  # a step's product of this many rows gains nothing from more
_RELABELLINGS = ("reshape", "permute")


def hoist_from_scans(graph: Graph) -> Graph:
    return rewrite(graph, "scan", _hoisted)


def _hoisted(g: Builder, scan: Node, first: list[Value]) -> Sequence[Value] | None:
    step, index = scan["step"], scan["index"].text
    if scan.defines or scan["may_stop"] or any(node.defines or node.operator == "opaque" for node in step.walk()):
        return with_invariants_first(g, scan, first)
    if index in sizes.symbols_in(size for node in step.nodes for value in node.outputs for size in value.shape):
        return with_invariants_first(g, scan, first)
    plan = _Plan(scan)
    # Work may move ahead of a check that guards it only if the check moves too, and is sure to have been reached.
    if any(node.operator == "check" and not node.inputs for node in plan.varying_nodes):
        return with_invariants_first(g, scan, first)
    may_refuse = any(node.operator in ("check", "gather", "scatter") or node.graphs for node in plan.fixed_nodes)
    if may_refuse and not g.facts.proves(scan["count"] - 1):
        return None
    return _Rebuilt(g, plan).emit(first)


class _Plan:
    """Where each of the step's values is computed."""

    def __init__(self, scan: Node) -> None:
        self.scan, step = scan, scan["step"]
        timed = {node for node in step.nodes if scan["index"].text in symbols_used(node)}
        self.varying = descendants(step.nodes, [*step.inputs, *(value for node in timed for value in node.outputs)])
        self.varying_nodes = [n for n in step.nodes if n in timed or not self.varying.isdisjoint(n.reads())]
        self.fixed_nodes = [node for node in step.nodes if node not in self.varying_nodes]
        nodes, self.outputs = self.varying_nodes, step.outputs[len(step.inputs) :]
        self._batchable = {node for node in nodes if can_batch(node, self.varying, scan["index"])}
        stuck = [value for node in nodes if node not in self._batchable for value in node.outputs]
        self._free = self.varying - descendants(nodes, [*step.inputs, *stuck])  # each step's is known from the start

        self.addends = {at: addend for at in range(len(step.inputs)) if (addend := self._addend(step, at))}
        self.states = {step.inputs[at]: step.outputs[at] for at in range(len(step.inputs)) if at not in self.addends}
        self._recurrent = ancestors(nodes, self.states.values())
        everything = (*step.inputs, *(value for node in nodes for value in node.outputs))
        linear = self._linear()
        summed = ancestors(nodes, self.addends.values(), stops=self.varying - linear)
        self.linear = linear & summed  # each is computed once, from the sums of its operands
        terms = [value for value in everything if value in summed and value not in linear]
        self.late_sums = [term for term in terms if _is_few(self._summed_rows(term))]
        self.step_sums = [term for term in terms if term not in self.late_sums]

        checks = [node for node in nodes if node.operator == "check"]
        self.early_checks = [node for node in checks if node.inputs and node.inputs[0] in self._free]
        self.step_checks = [node for node in checks if node not in self.early_checks]
        roots = [*self.states.values(), *self.step_sums, *(x for node in self.step_checks for x in node.inputs)]
        operands = [x for term in self.late_sums if term.node for x in term.node.inputs]
        used = ancestors(nodes, [*roots, *operands, *self.outputs])
        bound = ancestors(nodes, [*roots, *(value for value in stuck if value in used)])
        self.early = self._products(value for value in used if value in self._free)
        self._late = self._products(used - self._free - bound)
        summands = (node.inputs[0] for term in self.late_sums if (node := term.made_by("reduce")))
        self._late |= {x for x in summands if x not in bound and self._scales_a_sequence(x)}

        in_step = {value for value in self.varying if not self._is_batched(value)}
        self.after = ancestors(nodes, [*operands, *self.outputs], stops=in_step) & self.varying
        self.stacked = [value for value in everything if value in self.after and value in in_step]
        self.inside = ancestors(nodes, [*roots, *self.stacked], stops=self.early)
        self.before = ancestors(nodes, [*(self.inside & self.early), *(n.inputs[0] for n in self.early_checks)])

    def rows(self) -> "Size | None":
        """Of one step's share of the largest product that leaves it, if any does."""
        counts = [rows_of(v.node, self.varying) for v in (*self.early, *self._late) if v.node]
        counts += map(self._summed_rows, self.late_sums)
        found = [count for count in counts if count is not None]
        return max(found, key=lambda count: (sizes.estimate(count), str(count)), default=None)

    def _is_batched(self, value: Value) -> bool:
        node = value.node
        return value in self._free or value in self._late or bool(node and node.operator in _RELABELLINGS)

    def _scales_a_sequence(self, value: Value) -> bool:
        """As for a norm's gain. Stacking the other factor costs no more, and its own sum often needs that anyway."""
        node = value.made_by("map")
        if not node or node["function"] != "mul" or value in self._free:
            return False
        chains = (ancestors(self.varying_nodes, [x]) & self.varying for x in node.inputs if x in self._free)
        return any(all(x.node and x.node.operator in VIEWS for x in chain) for chain in chains)

    def _products(self, candidates: Iterable[Value]) -> set[Value]:
        """Those that are products with weights, or that follow from one and are no larger."""
        among, found = set(candidates), set[Value]()
        for node in self.varying_nodes:
            if node in self._batchable and node.outputs and (result := node.outputs[0]) in among:
                grows = node.operator != "concat" and all(_count(x) < _count(result) for x in found & {*node.inputs})
                if _is_few(rows_of(node, self.varying)) or (found & {*node.inputs} and not grows):
                    found.add(result)
        return found

    def _addend(self, step: Graph, position: int) -> Value | None:
        """What each step adds to a state, if nothing else reads it."""
        old, new = step.inputs[position], step.outputs[position]
        node = new.made_by("map")
        if not node or node["function"] != "add" or old.dtype not in (torch.float32, torch.float64):
            return None
        reads = [*step.outputs, *(value for other in step.nodes for value in other.reads())]
        if old not in node.inputs or reads.count(old) != 1 or reads.count(new) != 1:
            return None
        addend = node.inputs[node.inputs[0] is old]
        return addend if addend.shape == old.shape and addend in self.varying else None

    def _linear(self) -> set[Value]:
        """The values that are linear in a product or a reduction, and so can wait for its sum over time."""
        found = set[Value]()
        for node in self.varying_nodes:
            if len(node.outputs) == 1 and node.outputs[0] not in self._recurrent and self._is_linear(node):
                sums = (x in found or self._summed_rows(x) is not None for x in node.inputs if x in self.varying)
                if node.operator == "matmul" or any(sums):
                    found.add(node.outputs[0])
        return found

    def _summed_rows(self, term: Value) -> "Size | None":
        return summed_rows_of(term.node, self.varying) if term.node and term not in self._recurrent else None

    def _is_linear(self, node: Node) -> bool:
        varies = [x in self.varying for x in node.inputs]
        varies_or_is_zero = [x in self.varying or is_zero(x) for x in node.inputs]
        if self.scan["index"].text in symbols_used(node) or not node.outputs[0].dtype.is_floating_point:
            return False
        match node["function"] if node.operator in ("map", "reduce") else node.operator:
            case "reshape" | "permute" | "slice" | "expand" | "neg" | "sum":
                return True
            case "add" | "sub" | "concat" | "update":
                return all(varies_or_is_zero)
            case "mul" | "matmul":
                return sum(varies) == 1
            case "div":
                return not varies[1]
            case "where":
                return not varies[0] and all(varies_or_is_zero[1:])
        return False


def _count(value: Value) -> int:
    return sizes.estimate(sizes.product(value.shape))


def _is_few(rows: "Size | None") -> bool:
    return rows is not None and sizes.estimate(rows) < _MOST_STEP_ROWS


class _Rebuilt:
    """A loop over stretches, around a loop over their steps."""

    def __init__(self, g: Builder, plan: _Plan) -> None:
        self._g, self._plan, self._fixed = g, plan, Copier(g, {})
        for node in plan.fixed_nodes:
            self._fixed.copy(node)

    def emit(self, first: list[Value]) -> list[Value]:
        g, plan = self._g, self._plan
        count, rows, terms = plan.scan["count"], plan.rows(), [*plan.step_sums, *plan.late_sums]
        starts = [value for at, value in enumerate(first) if at not in plan.addends]
        starts += [ops.full(g, term.shape, 0, term.dtype) for term in terms]
        length = count if rows is None else sizes.maximum(1, _STRETCH_ROWS // rows)
        if sizes.is_at_least(length, count) and (rows is None or g.facts.proves(count - 1)):
            last, outputs, _ = self._stretch(0, count, starts)
        else:
            last, outputs = ops.scan_in_stretches(g, count, length, starts, self._stretch, reverse=plan.scan["reverse"])

        totals = Copier(g, self._fixed.new | dict(zip(terms, last[len(plan.states) :], strict=True)))
        for node in plan.varying_nodes:
            if plan.linear.intersection(node.outputs):
                totals.copy(node)
        states = iter(last)
        for at, start in enumerate(first):
            total = totals[plan.addends[at]] if at in plan.addends else None
            first[at] = (
                next(states) if total is None else total if is_zero(start) else ops.apply(g, "add", start, total)
            )
        return [*first, *outputs]

    def _stretch(self, start: Size, length: Size, carried: Sequence[Value]) -> ops.Step:
        g, plan, kept = self._g, self._plan, len(self._plan.states) + len(self._plan.step_sums)
        batcher = Batcher(g, self._fixed, plan.varying, plan.scan["index"], start, length)
        for node in plan.varying_nodes:
            if node in plan.early_checks or plan.before.intersection(node.outputs):
                batcher.batch(node)

        def step(index: Expression, old: list[Value]) -> ops.Step:
            new = self._fixed.new | dict(zip(plan.states, old, strict=False))
            copier = Copier(g, new, {plan.scan["index"].text: start + index})
            for node in plan.varying_nodes:
                if node.outputs and (value := node.outputs[0]) in plan.early and value in plan.inside:
                    new[value] = ops.step_of(g, batcher[value], index)
                elif node in plan.step_checks or plan.inside.intersection(node.outputs):
                    copier.copy(node)
            pairs = zip(old[len(plan.states) :], plan.step_sums, strict=True)
            sums = [ops.apply(g, "add", total, copier[term]) for total, term in pairs]
            return ops.Step([*(copier[x] for x in plan.states.values()), *sums], [copier[x] for x in plan.stacked])

        last, stacks = ops.scan(g, length, carried[:kept], step, reverse=plan.scan["reverse"])
        batcher.new.update(zip(plan.stacked, stacks, strict=True))
        for node in plan.varying_nodes:
            if any(value in plan.after and value not in batcher.new for value in node.outputs):
                batcher.batch(node)
        pairs = zip(carried[kept:], plan.late_sums, strict=True)
        sums = [ops.apply(g, "add", total, batcher.sum(term)) for total, term in pairs]
        return ops.Step([*last, *sums], [batcher.whole(value) for value in plan.outputs])
