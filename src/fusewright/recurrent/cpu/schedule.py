"""How a layer's work is divided among threads, and cut to fit the caches. Kernels and Python both ask."""

from typing import NamedTuple

from fusewright.core.language import ceil_div, inline, native
from fusewright.core.target import TARGET
from fusewright.linalg.products import WORK_PER_THREAD
from fusewright.linalg.tile import PANEL
from fusewright.linalg.weights import Interleaving
from fusewright.recurrent.cpu.cells import REGISTERS

VECTOR_BYTES, CACHE_LINE, L1_BYTES, L2_BYTES = TARGET.vector_bytes, TARGET.cache_line, TARGET.l1_bytes, TARGET.l2_bytes
LARGEST_GROUP = 96  # sequences; more would push their gates out of the cache
LONE_BYTES_PER_THREAD = 1 << 20  # of weights; fewer don't repay meeting at every step, where the cores are far apart
# With fewer rows for each weight that it loads, a thread waits for memory. Wider vectors finish a row sooner.
_LEAST_GROUP = 4 if VECTOR_BYTES > 32 else 2
_SHARED_BYTES = 3 << 20  # of weights, beyond which threads do better to divide them than each to read them all
_LARGE_STEP = 8 * WORK_PER_THREAD  # it hides a meeting, so a few such steps divide the weights, and read them once
_CALL_PER_THREAD = 1 << 20  # multiply-adds; with fewer, a thread mostly fetches what another core last touched
_ROWS_PER_FETCH = 8  # fetching a weight takes as long as using it for this many rows
_WORK_TO_WAKE_A_SLEEPER = 32 << 20  # a thread that can help only with the input's product sleeps through the steps
_CHUNK_BYTES = L2_BYTES  # of gates, which wait in cache between the input's product and their step
_LEAST_CHUNK = 64  # rows; they pay for bringing the input's weights back from afar

_STRETCHES = 8  # with more a pipeline fills sooner, and each layer's weights come back from afar more often
_LEAST_STRETCH = 16  # steps
_STRETCH_WORK = 1 << 20  # multiply-adds, which pay for the meeting after a stretch
_PIPELINED_BYTES = 2 << 20  # a larger layer does better to spread its weights over the threads' caches


class Sizes(NamedTuple):
    """Of one layer, in one call."""

    steps: int
    batch: int
    inputs: int
    units: int
    outputs: int  # of one direction; fewer than `units` under a projection
    directions: int
    gates: int  # values in a row of them: the cell's gates times the units
    itemsize: int  # of the arithmetic


class Schedule(NamedTuple):
    workers: int  # threads that run tasks side by side
    helpers: int  # or else, threads that share each product of the one running task
    teams: int  # tasks in each direction
    groups: int
    group_size: int
    chunk_steps: int


@native
def schedule(sizes: Sizes, threads: int) -> Schedule:
    """Threads go to directions, then to sequences, and only then to hidden units, which meet at every step."""
    steps, batch, inputs, _, outputs, directions, gates, itemsize = sizes
    recurrent = gates * outputs
    weights = directions * (recurrent + gates * inputs)
    work = steps * batch * weights
    threads = max(1, min(threads, max(work, _ROWS_PER_FETCH * weights) // _CALL_PER_THREAD))
    teams = threads // directions if threads % directions == 0 else threads
    least = _LEAST_GROUP if recurrent >= 2 * WORK_PER_THREAD else _LEAST_GROUP // 2
    teams = max(1, min(teams, batch // least if recurrent * itemsize <= _SHARED_BYTES else 1))
    if batch * recurrent >= _LARGE_STEP:
        teams = max(1, min(teams, steps * batch // _LEAST_CHUNK))
    workers = min(threads, teams * directions)
    if 2 * workers <= threads and recurrent >= 2 * workers * WORK_PER_THREAD:
        workers = teams = 1
    groups = teams * max(1, ceil_div(batch, teams * LARGEST_GROUP))
    group_size = ceil_div(batch, groups)
    chunks = max(1, ceil_div(steps, max(1, chunk_rows(sizes) // max(1, group_size))))
    shares_steps = batch * recurrent >= 2 * (
        LONE_BYTES_PER_THREAD // itemsize if batch == 1 < steps else WORK_PER_THREAD
    )
    helped = workers == 1 and (shares_steps or work - steps * batch * directions * recurrent >= _WORK_TO_WAKE_A_SLEEPER)
    return Schedule(workers, threads if helped else 1, teams, groups, group_size, max(1, ceil_div(steps, chunks)))


@native
def pipeline(sizes: Sizes, layers: int, threads: int) -> tuple[int, int]:
    """How many layers run side by side, each a stretch of time behind the one below, and the steps in a stretch.

    It is for a batch too small to divide evenly. Threads that share one layer meet at every step, and these between
    stretches.
    """
    stages, weights = min(threads, layers), sizes.gates * sizes.outputs
    # Each side is the rows that the busiest thread takes. A pipeline also has to fill.
    is_sooner = sizes.batch * (_STRETCHES + 1) < schedule(sizes, threads).group_size * stages * _STRETCHES
    if is_sooner and weights * sizes.itemsize <= _PIPELINED_BYTES:
        least = max(_LEAST_STRETCH, ceil_div(_STRETCH_WORK, max(1, 2 * weights * sizes.batch)))
        stretches = min(_STRETCHES, sizes.steps // least)
        if stretches >= 4:
            return min(stages, stretches // 2), ceil_div(sizes.steps, stretches)
    return 1, max(1, sizes.steps)


@inline
def chunk_rows(sizes: Sizes) -> int:
    """The rows whose input's product is taken at once. A chunk has more only where one step of its group does."""
    row = padded(sizes.gates, sizes.itemsize) + padded(sizes.inputs, sizes.itemsize)
    return max(_LEAST_CHUNK, _CHUNK_BYTES // (row * sizes.itemsize))


@inline
def padded(columns: int, itemsize: int) -> int:
    """Room for whole panels and a cell's last vector. An odd number of lines spreads rows over the cache's sets."""
    panel = max(PANEL * VECTOR_BYTES, 2 * CACHE_LINE)
    return (ceil_div(columns * itemsize, panel) * panel + (REGISTERS | 1) * CACHE_LINE) // itemsize


@inline
def units_in_block(gates: int, itemsize: int) -> int:
    """A packed `weight_hh` has all gates of a block of units side by side, in whole panels.

    A lone sequence reads less with small blocks, and spends less on starting each with large ones.
    """
    return (2 if gates == PANEL else PANEL) * VECTOR_BYTES // itemsize


def by_units(gates: int, itemsize: int) -> Interleaving:
    return Interleaving(gates, units_in_block(gates, itemsize))


@inline
def saved_layout(sizes: Sizes, activations: int) -> tuple[int, int, int]:
    """A step saves the state before it, its output before any projection, and the cell's activations, in one row.

    This gives where the second and third start, and the row's size.
    """
    lanes = REGISTERS * VECTOR_BYTES // sizes.itemsize
    state, size = ceil_div(sizes.outputs, lanes) * lanes, ceil_div(sizes.units, lanes) * lanes
    start = state + (size if sizes.outputs < sizes.units else 0)
    return state, start, start + activations * size
