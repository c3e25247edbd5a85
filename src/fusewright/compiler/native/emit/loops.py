"""The code of a nest that is no product: loops with one axis in vectors, around a reduction if it has one."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence

from fusewright.compiler.graph.operators import identity_of
from fusewright.compiler.native.emit import elementwise
from fusewright.compiler.native.emit.operands import Operands, Place, share, strip_widths, strips
from fusewright.compiler.native.schedules import Vectors
from fusewright.core.staging.functions import Variable
from fusewright.core.staging.values import Index, Staged, choose, dot, larger, smaller

_LONGEST_CHAIN = 128  # additions to one running total; a longer sum goes in stages, so that its rounding stays small
_MOST_UNROLLED = 48  # instructions, of a small window's reduction
_SHARES_PER_TASK = 4  # an axis with fewer would divide unevenly

Range = tuple[Index, Index]


def emit_loops(operands: Operands, vectors: Vectors, task: Index, tasks: Index) -> None:
    shape, axis = operands.extents(operands.schedule.shape), vectors.axis
    ranges = _divided(shape, vectors, task, tasks)

    def element(indices: list[Index], lanes: int) -> None:
        total = _Reduction(operands, vectors, indices, lanes).emit() if operands.schedule.summand else None
        operands.finish(_place(operands, indices), axis, lanes, total)

    _nest(operands, ranges, axis, strip_widths(shape[axis], vectors.lanes) if axis < len(shape) else [], element)


def _nest(
    operands: Operands, ranges: Sequence[Range], axis: int, widths: list[int], body: Callable[[list[Index], int], None]
) -> None:
    """The axis of vectors goes innermost, if it is among these."""
    with contextlib.ExitStack() as stack:
        indices = [
            0 if at == axis else stack.enter_context(operands.code.loop(*ends)) for at, ends in enumerate(ranges)
        ]
        if 0 <= axis < len(ranges):
            strips(
                operands.code,
                *ranges[axis],
                widths,
                lambda first, lanes: body([*indices[:axis], first, *indices[axis + 1 :]], lanes),
            )
        else:
            body(indices, 1)


def _place(operands: Operands, indices: Sequence[Index]) -> Place:
    return lambda access: dot(indices, operands.extents(access.strides[: len(indices)]))


def _divided(shape: Sequence[Index], vectors: Vectors, task: Index, tasks: Index) -> list[Range]:
    """A task's ranges. It takes a share of the outermost axis that is long enough, or else of the longest."""
    ranges: list[Range] = [(0, size) for size in shape]
    if isinstance(tasks, int):
        return ranges
    units = [vectors.lanes if axis == vectors.axis else 1 for axis in range(len(shape))]
    counts = [(size + unit - 1) // unit for size, unit in zip(shape, units, strict=True)]
    candidates = next((axis + 1 for axis, n in enumerate(counts) if isinstance(n, int) and n >= 64), len(counts))
    chosen: Index = 0
    best: Index = -1
    for axis in range(candidates):
        worth = smaller(counts[axis], tasks * _SHARES_PER_TASK)
        chosen, best = choose(worth > best, axis, chosen), larger(worth, best)
    for axis in range(candidates):
        first, last = (smaller(end * units[axis], shape[axis]) for end in share(counts[axis], task, tasks))
        ranges[axis] = choose(chosen == axis, first, 0), choose(chosen == axis, last, shape[axis])
    return ranges


class _Reduction:
    """For one element of the result, or one vector of them."""

    def __init__(self, operands: Operands, vectors: Vectors, indices: list[Index], lanes: int) -> None:
        schedule = operands.schedule
        assert schedule.function
        self._operands, self._code, self._indices, self._lanes = operands, operands.code, indices, lanes
        self._function, self._summand, self._vectors = schedule.function, schedule.summand, vectors
        self._depth, self._dtype = operands.extents(schedule.depth), schedule.summand[-1].dtype
        self._axis = vectors.axis - len(indices)  # not negative where the vectors run along the depth

    def emit(self) -> Staged:
        return self._in_stages([(0, count) for count in self._depth], 0)

    def _in_stages(self, ranges: list[Range], axis: int) -> Staged:
        """Cuts each long axis of a float sum into stretches."""
        if axis == len(ranges) or self._function != "sum" or not self._dtype.is_floating_point:
            return self._over(ranges)
        count, stretch = self._depth[axis], _LONGEST_CHAIN * (self._vectors.lanes if axis == self._axis else 1)
        if isinstance(count, int) and count <= 2 * stretch:
            return self._in_stages(ranges, axis + 1)
        total = self._running_total(self._lanes)
        with self._code.loop(0, count, stretch) as start:
            part = [*ranges[:axis], (start, smaller(start + stretch, count)), *ranges[axis + 1 :]]
            total.set(total.get() + self._in_stages(part, axis + 1))
        return total.get()

    def _over(self, ranges: list[Range]) -> Staged:
        is_across = 0 <= self._axis < len(ranges)
        widths = strip_widths(self._depth[self._axis], self._vectors.lanes) if is_across else [self._lanes]
        totals = {width: self._running_total(width) for width in widths or [1]}

        def step(indices: Sequence[Index], lanes: int) -> None:
            lanes, last = lanes if is_across else self._lanes, self._summand[-1]
            place = _place(self._operands, [*self._indices, *indices])
            values, total = self._operands.evaluate(self._summand, place, self._vectors.axis, lanes), totals[lanes]
            if self._function == "sum" and last.operation == "mul" and self._dtype.is_floating_point:
                total.set(values[last.operands[0]].fma(values[last.operands[1]], total.get()))
            else:
                total.set(self._combine(total.get(), values[-1]))

        counts = [count for count in self._depth if isinstance(count, int)]
        if not is_across and len(counts) == len(ranges) and math.prod(counts) * len(self._summand) <= _MOST_UNROLLED:
            for indices in itertools.product(*map(range, counts)):
                step(indices, 1)
        else:
            _nest(self._operands, ranges, self._axis, widths, step)
        result, *others = (
            total.get().across_lanes(self._combine) if is_across else total.get() for total in totals.values()
        )
        for other in others:
            result = self._combine(result, other)
        return result

    def _running_total(self, lanes: int) -> Variable:
        return self._code.variable(self._code.constant(identity_of(self._function, self._dtype), self._dtype, lanes))

    def _combine(self, a: Staged, b: Staged) -> Staged:
        return elementwise.combine(self._code, self._function, a, b)
