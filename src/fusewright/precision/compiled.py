"""The check on weights under `torch.compile`, whose graphs run none of a guard's Python.

Dynamo asks its own guards before it runs a compiled frame, so the check is one of those. When it fails the frame is
traced again, and that is refused as any first call is.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.core.internals import (
    buffers_of,
    constant_under_dynamo,
    dynamo_trace,
    guard_trace,
    is_changed_in,
    match_forwards_by_type,
    parameters_of,
    traced_input,
    wrap_compiled_graph,
)
from fusewright.precision.accesses import weights_only_read, written_outside_calls
from fusewright.precision.changes import owner
from fusewright.precision.following import fits_any
from fusewright.precision.marks import reader_of
from fusewright.precision.records import recorded_changes, records
from fusewright.precision.replicas import qualified
from fusewright.precision.watching import Watch, check_weights
from fusewright.precision.writers import own_writes, statistics_among


class Premises:
    """What a trace takes for granted of a module's weights."""

    def __init__(self, module: nn.Module, zeros: Iterable[str]) -> None:
        self._module, self._changes, self._zeros = module, recorded_changes(module), [*zeros]
        self._watch: Watch | None = None

    def hold(self, may_mark: bool) -> bool:
        if (watch := self._watch) and watch.has_same_weights(may_mark):
            return True
        self._watch = None
        try:
            check_weights(self._module)
            are_zero = all(fits_any(getattr(*owner(self._module, name))) for name in self._zeros)
        except (ValueError, AttributeError):
            return False
        if not are_zero or self._changes != recorded_changes(self._module):
            return False
        self._watch = Watch(self._module, self._zeros)
        return True


def tie_to_weights(trace: Any, premises: Premises, keeper: set[Premises]) -> None:
    """The trace, which may be of a refusal, lasts while they hold or fail as they do now.

    Dynamo's cache must not keep the model alive. So the model's own `keeper` holds them, until the trace is dropped.
    """
    may_mark = not torch.is_grad_enabled()  # or the graph takes them off, and two threads must not take off one mark
    held, alive, kept = premises.hold(may_mark), weakref.ref(premises), weakref.ref(keeper)

    def check() -> bool:
        return (found := alive()) is not None and found.hold(may_mark) == held

    keeper.add(premises)
    weakref.finalize(check, lambda: (kept() or set()).discard(alive()))
    guard_trace(trace, check, "the weights that `rescale` scaled are unchanged")


def check_trace(trace: Any, module: nn.Module, zeros: Iterable[str], written: Iterable[str]) -> None:
    """The model has yet to see what the frame has done to it so far, as `functional_call` does.

    Where the graph may break, this error makes Dynamo run that part in Python, and the call is checked after it.
    """
    scaled = [qualified(path, name) for path, _, record in records(module) for name in (*record.after, *record.eps)]
    rewritten = {id(traced_input(node)) for node in written_outside_calls(trace.graph)}
    for full_name in sorted({*scaled, *zeros}):
        part, name = owner(module, full_name)
        holders = [part, *(table for table in (parameters_of(part), buffers_of(part), vars(part)) if name in table)]
        is_replaced = full_name not in written and any(is_changed_in(trace, holder, name) for holder in holders)
        if is_replaced or id(getattr(part, name)) in rewritten:
            raise ValueError(
                f"This graph changes {full_name} and then calls the rescaled model, so that call can't be checked. "
                "Make the change outside the compiled function."
            )


@constant_under_dynamo
def adapt_trace(guard_type: type) -> None:
    """Of any frame that has a guard in it, the outermost or not."""

    def finish(graph: torch.fx.GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
        match_forwards_by_type(trace, guard_type)  # or like layers would each be compiled
        return _with_readers(graph.graph, _with_statistics(graph.graph, compiled))

    if trace := dynamo_trace():
        wrap_compiled_graph(trace, finish)


def _with_statistics(graph: torch.fx.Graph, compiled: Callable[..., Any]) -> Callable[..., Any]:
    inputs, foreign = graph.find_nodes(op="placeholder"), written_outside_calls(graph)
    own = [at for at, node in enumerate(inputs) if node not in foreign]

    def run(*args: Any) -> Any:
        with own_writes(statistics_among(args[at] for at in own)):
            return compiled(*args)

    return run if statistics_among(map(traced_input, inputs)) else compiled


def _with_readers(graph: torch.fx.Graph, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's kernels take the writable address of all that they read, which would take the weights' marks off."""
    only_read = weights_only_read(graph)

    def run(*args: Tensor) -> Any:
        given = list(args)
        for at in only_read:
            given[at] = reader_of(given[at])
        return compiled(*given)

    return run if only_read else compiled
