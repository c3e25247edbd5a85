"""Compiles a library for this process's target. Run as a program, it does that for its parent, which has another."""

import pickle
import sys
from typing import NamedTuple

import torch

from fusewright.compiler.errors import InputError, printable
from fusewright.compiler.exporting import functions
from fusewright.compiler.exporting.archive import archive
from fusewright.compiler.exporting.exportable import Exportable, refusal
from fusewright.compiler.exporting.header import header
from fusewright.compiler.graph import sizes
from fusewright.compiler.native import building
from fusewright.compiler.native.emit.entry import Entry, NeedMemory, NeedOutput
from fusewright.compiler.native.lowering import why_in_torch
from fusewright.compiler.native.memory import ENTRY, plan_memory
from fusewright.compiler.native.program import THREADS
from fusewright.compiler.native.weights import DistinctWeights
from fusewright.compiler.passes import PASSES
from fusewright.core.staging.functions import Module
from fusewright.core.standalone import Standalone
from fusewright.core.target import TARGET


class Library(NamedTuple):
    header: str
    archive: bytes


def build(model: Exportable, name: str) -> Library:
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        graph = model.graph
        for each in PASSES:
            graph = each(graph)
        reasons = ((node.attributes.get("function", node.operator), why_in_torch(node)) for node in graph.walk())
        obstacles = [f"{printable(called)} is a call into torch, because {why}" for called, why in reasons if why]
        if obstacles:
            raise refusal(obstacles)

        program, module, linked = building.to_program(graph), Module(), Standalone()
        plan = plan_memory(program)
        entry = Entry(program, plan, DistinctWeights(), linked.add_kernel)
        entry.emit(module)
        if entry.interface.requests:
            raise refusal([_why_requested(request, model) for request in entry.interface.requests])
        conditions = _conditions(model, entry)

        exported = functions.emit(module, name, model, program, entry.weights)
        entry.nests.emit(module)
        code = linked.compile(module, exported, functions.WEIGHTS, entry.weights.gather().data)
    known = model.fixed | {THREADS.text: 1}
    workspace = None if model.open_sizes else plan.starts(ENTRY, lambda size: sizes.evaluate(size, known))[-1]
    return Library(
        header(name, model, conditions, workspace and workspace + functions.SLACK),
        archive(f"{name[:13]}.o", code, exported, is_darwin="darwin" in TARGET.triple),
    )


def _why_requested(request: object, model: Exportable) -> str:
    if isinstance(request, NeedOutput):
        return f"the shape of the output {model.outputs[request.position]!r} depends on the inputs' values"
    if isinstance(request, NeedMemory):
        return "the size of a value inside it depends on the inputs' values"
    return "an output has a dtype that only torch computes in"


def _conditions(model: Exportable, entry: Entry) -> list[sizes.Expression]:
    """What the open sizes must keep from being negative. Fixed ones are checked here."""
    conditions = []
    for check in entry.interface.early_checks:
        left = sizes.substitute(check.at_least_zero, model.fixed)
        if not isinstance(left, int):
            conditions.append(left)
        elif left < 0:
            shown = (sizes.substitute(size, model.fixed) for size in check.shown)
            raise InputError(f"the model can't run at these shapes: {check.message.format(*shown)}")
    return conditions


if __name__ == "__main__":
    try:
        answer: Library | ValueError = build(*pickle.load(sys.stdin.buffer))
    except ValueError as error:
        answer = error
    with open(sys.argv[1], "wb") as file:  # noqa: PTH123, as start-up code may print
        pickle.dump(tuple(answer) if isinstance(answer, Library) else answer, file)
