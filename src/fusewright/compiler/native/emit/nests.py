"""The functions that the entry calls: one for each distinct schedule, and one for each distinct tile."""

import functools

from fusewright.compiler.native.emit.loops import emit_loops
from fusewright.compiler.native.emit.operands import Operands
from fusewright.compiler.native.emit.products import Product, Tile, emit_tile
from fusewright.compiler.native.emit.winograd import WinogradProduct
from fusewright.compiler.native.schedules import FETCHING_ROWS, Schedule, Tiles
from fusewright.core.staging.functions import Module, Parameter
from fusewright.core.staging.values import Index, larger, smaller


class Nests:
    """Each function takes its schedule's pointers and parameters, and then the thread count if it has a grain."""

    def __init__(self) -> None:
        self.names: dict[Schedule, str] = {}
        self._inlined: set[Schedule] = set()

    def name_of(self, schedule: Schedule, in_loop: bool) -> str:
        if in_loop and schedule.grain is None:  # a small step is bound by latency, which calls and memory would add to
            self._inlined.add(schedule)
        return self.names.setdefault(schedule, f"nest_{len(self.names)}")

    def description(self) -> str:
        return repr([(schedule, schedule in self._inlined) for schedule in self.names])

    def emit(self, module: Module) -> None:
        tiles: dict[Tile, str] = {}

        def name_of(tile: Tile) -> str:
            return tiles.setdefault(tile, f"tile_{len(tiles)}")

        def body(operands: Operands, task: Index, tasks: Index) -> None:
            loops = operands.schedule.loops
            if not isinstance(loops, Tiles):
                emit_loops(operands, loops, task, tasks)
            elif cells := operands.schedule.cells:
                WinogradProduct(operands, loops, name_of, cells).emit(task, tasks)
            else:
                Product(operands, loops, name_of).emit(task, tasks)

        for schedule, name in self.names.items():
            parameters: list[Parameter] = [*schedule.pointers, *[int] * schedule.parameters]
            if schedule.grain is None:
                inlining = "alwaysinline" if schedule in self._inlined else "noinline"
                with module.define(name, parameters, inlining) as (code, arguments):
                    body(Operands(code, schedule, arguments), 0, 1)
                continue
            with module.define(f"{name}.share", [*parameters, int, int], "noinline") as (
                code,
                (*arguments, task, tasks),
            ):
                body(Operands(code, schedule, arguments), task, tasks)
            with module.define(name, [*parameters, int], "noinline") as (code, (*arguments, threads)):
                tasks = code.constant(smaller(_steps(Operands(code, schedule, arguments)) // schedule.grain, threads))
                shared = functools.partial(code.call_in_parallel, f"{name}.share", tasks, *arguments)
                code.branch(tasks > 1, shared, functools.partial(code.call, f"{name}.share", *arguments, 0, 1))
        for tile, name in tiles.items():
            emit_tile(module, name, tile)


def _steps(operands: Operands) -> Index:
    schedule = operands.schedule
    counts = operands.extents(schedule.shape)
    if isinstance(schedule.loops, Tiles):
        rows = slice(schedule.loops.batch_axes, -1)
        counts[rows] = [larger(functools.reduce(lambda a, b: a * b, counts[rows], 1), FETCHING_ROWS)]
    return functools.reduce(lambda a, b: a * b, [*counts, *operands.extents(schedule.depth)], 1)
