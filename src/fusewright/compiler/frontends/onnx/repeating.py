"""Chooses the plainest `scan` for a loop, from a trial of its step: a known count, and states of steady shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.compiler.frontends.onnx import integers
from fusewright.compiler.frontends.onnx.cases import Cases, Condition, RanksDiffer, Undecided, condition_of
from fusewright.compiler.graph import ops, sizes
from fusewright.compiler.graph.nodes import Type, Value
from fusewright.compiler.graph.sizes import Expression, Size

ENDLESS = sizes.LARGEST

Stepper = Callable[[Size, Sequence[Value]], ops.Step]


class Run(NamedTuple):
    states: Sequence[Value]
    outputs: Sequence[Value]
    steps: Value  # how many there were


class _Trial(NamedTuple):
    """A step that is not kept."""

    made: ops.Step
    position: Expression
    own_symbols: set[str]

    @property
    def types(self) -> list[Type]:
        return [state.type for state in self.made.states]


def repeat(g: Cases, count: Size, states: Sequence[Value], step: Stepper, starts: Size = 1) -> Run:
    """At most `count` steps, and none unless `starts` is 1."""
    types = [state.type for state in states]
    trial = _try(g, types, step)
    if trial.types == types:
        return _with_steady_states(g, count, states, step, starts, trial)
    is_own = sizes.symbols_in(size for _, shape in trial.types for size in shape) & trial.own_symbols
    if not is_own and _try(g, trial.types, step).types == trial.types:
        return _with_first_step_apart(g, count, states, step, starts, trial)
    return _counted(g, count * starts, states, step, may_resize=True)


def _try(g: Cases, types: Sequence[Type], step: Stepper) -> _Trial:
    with g.nested() as graph:
        index = g.symbol("step")
        made = step(index, [g.input("", *state) for state in types])
    return _Trial(made, index, {index.text, *(symbol.text for node in graph.walk() for symbol in node.defines)})


def _with_steady_states(
    g: Cases, count: Size, states: Sequence[Value], step: Stepper, starts: Size, trial: _Trial
) -> Run:
    last = ENDLESS if trial.made.goes_on is None else _last_step(condition_of(trial.made.goes_on), trial)
    if last is None:
        return _counted(g, count * starts, states, step)
    if count == last == ENDLESS and starts != 0:
        raise ValueError("it never ends")
    if starts == g.facts.simplified(sizes.less(0, last + 1)):  # the test before the first step is that of the others
        needed = sizes.maximum(last + 1, 0)
    else:
        needed = (sizes.maximum(last, 0) + 1) * starts
    count = count * starts if last == ENDLESS else needed if count == ENDLESS else sizes.minimum(count, needed)
    results = ops.scan(g, count, states, lambda index, old: step(index, old)._replace(goes_on=None))
    return Run(*results, g.sizes([count], ()))


def _last_step(condition: Condition, trial: _Trial) -> "Size | None":
    """`last`, if the condition is `index < last` for a `last` that the loop doesn't change."""
    if isinstance(condition, int):
        return ENDLESS if condition else 0
    if isinstance(condition, Value) or not (atom := sizes.atom_of(condition)) or atom.kind != "min":
        return None
    if 1 not in atom.operands:  # an `And`
        lasts = [_last_step(operand, trial) for operand in atom.operands]
        return None if None in lasts else functools.reduce(sizes.minimum, lasts)  # type: ignore[arg-type]
    gap = next(operand for operand in atom.operands if operand != 1)
    if (inner := sizes.atom_of(gap)) and inner.kind == "max" and 0 in inner.operands:
        gap = next(operand for operand in inner.operands if operand != 0)
    last = gap + trial.position
    return None if sizes.symbols_in([last]) & trial.own_symbols else last


def _counted(g: Cases, count: Size, states: Sequence[Value], step: Stepper, may_resize: bool = False) -> Run:
    def counting(index: Size, old: list[Value]) -> ops.Step:
        made = step(index, old[:-1])
        return made._replace(states=[*made.states, g.sizes([index + 1], ())])

    (*last, steps), outputs = ops.scan(g, count, [*states, g.sizes([0], ())], counting, may_resize=may_resize)
    return Run(last, outputs, steps)


def _with_first_step_apart(
    g: Cases, count: Size, states: Sequence[Value], step: Stepper, starts: Size, trial: _Trial
) -> Run:
    """For a state that the first step broadcasts, as a sum that starts at a scalar 0."""

    def side(runs: bool) -> list[Value]:
        if not runs:
            shapes = (
                [0 if sizes.symbols_in([size]) & trial.own_symbols else size for size in value.shape]
                for value in trial.made.outputs
            )
            empty = (ops.full(g, (0, *shape), 0, y.dtype) for shape, y in zip(shapes, trial.made.outputs, strict=True))
            return [g.sizes([0], ()), *map(unchanged, states, trial.types), *empty]
        first = step(0, states)
        goes_on = 1 if first.goes_on is None else integers.read_count(g, first.goes_on)
        left = count if count == ENDLESS else count - 1
        rest = repeat(g, left, first.states, lambda index, old: step(index + 1, old), goes_on)
        pairs = zip(first.outputs, rest.outputs, strict=True)
        outputs = [ops.concat(g, [ops.unsqueeze(g, y, [0]), later], 0) for y, later in pairs]
        return [ops.apply(g, "add", rest.steps, 1), *rest.states, *outputs]

    def unchanged(state: Value, later: Type) -> Value:
        """Two inputs' batch sizes have different symbols, and only their broadcast is known to be steady."""
        pairs = zip(state.shape, later.shape, strict=False)
        is_alike = state.rank == len(later.shape) and all(old in sizes.broadcast_parts(new) for old, new in pairs)
        return ops.assume(g, state, later.shape, "a loop of no steps") if is_alike else state

    condition = g.facts.simplified(sizes.minimum(sizes.less(0, count), starts))
    try:
        steps, *results = g.either(condition, side)
    except RanksDiffer:
        raise Undecided(condition) from None
    return Run(results[: len(states)], results[len(states) :], steps)
