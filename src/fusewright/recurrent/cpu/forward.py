"""A stack of layers, forward through time. The kernel divides the work itself, so one launch serves any sizes.

The input's share of the gates doesn't wait for the state, so it is computed for a chunk of steps in one large
product. A step is then one product with the state, and the cell.
"""

from typing import NamedTuple

from fusewright.core.kernel import Kernel
from fusewright.core.language import (
    Array,
    ceil_div,
    inline,
    lane_bits,
    lanes_in,
    local,
    native,
    parallel_for,
    reshape,
    share,
)
from fusewright.linalg.products import linear, linear_columns, tasks_for
from fusewright.linalg.rounding import is_quantised, round_rows
from fusewright.linalg.tile import PANEL
from fusewright.linalg.weights import IN_ORDER, Interleaving, Matrix, copy_row, pack_transposed
from fusewright.recurrent.cpu.cells import REGISTERS, Cell, Step
from fusewright.recurrent.cpu.groups import (
    Batch,
    Group,
    States,
    count_live,
    form_group,
    gather,
    load_state,
    row_at,
    store_state,
)
from fusewright.recurrent.cpu.lone import sweep_block
from fusewright.recurrent.cpu.schedule import (
    L1_BYTES,
    LARGEST_GROUP,
    LONE_BYTES_PER_THREAD,
    Schedule,
    Sizes,
    chunk_rows,
    padded,
    pipeline,
    saved_layout,
    schedule,
    units_in_block,
)


class Stack(NamedTuple):
    """The first axis of each array counts layers and directions, as that of a state does. Biases may be empty."""

    lowest_ih: Array  # the lowest layer alone has an input of its own size, and may have its own format
    upper_ih: Array
    weight_hh: Array
    weight_hr: Array  # empty without a projection
    bias_ih: Array
    bias_hh: Array
    roundings: Array  # three rows, `rounding_for` each of `weight_ih`, `weight_hh` and `weight_hr` that is quantised
    packed: bool  # in panels; or else, each is as torch stores it
    units: int
    outputs: int
    directions: int
    reverse: bool  # whether the first direction runs from the last step


class Call(NamedTuple):
    x: Array
    y: Array  # may be empty
    first: States  # may be the same memory as `last`
    last: States
    batch: Batch
    between: Array  # two arrays like `y`, which the layers below the highest write in turn
    saved: Array  # for each layer and direction, `saved_layout` over time; or empty


class Direction(NamedTuple):
    input: Matrix
    hidden: Matrix
    projection: Matrix


class Workspace(NamedTuple):
    """A worker's padded rows: a chunk of them in the first two, and a group in the others."""

    inputs: Array
    from_input: Array
    from_hidden: Array  # a lone sequence has a second row, for what a sweep sums for the next
    states: Array  # the group's rows twice: h before a step, and then the cell's new h
    c: Array
    operand: Array  # h as its product reads it: the first rows of `states`, or those rounded to bytes


@Kernel
def pack_direction(packed: Direction, stored: Direction, by_units: Interleaving, threads: int) -> None:
    for part, order in enumerate((IN_ORDER, by_units, IN_ORDER)):
        pack_transposed(packed[part], stored[part], order, threads)


@native
def work_size(sizes: Sizes) -> int:
    """The values of working memory for one thread. It stops growing with the steps and the batch."""
    group, itemsize = min(sizes.batch, LARGEST_GROUP), sizes.itemsize
    chunk = min(sizes.steps * group, max(chunk_rows(sizes), group))
    gates, units = padded(sizes.gates, itemsize), padded(sizes.units, itemsize)
    return chunk * (padded(sizes.inputs, itemsize) + gates) + (group + 1) * gates + 4 * group * units


@Kernel
def run(stack: Stack, call: Call, work: Array, threads: int, cell: Cell) -> None:
    """`work` has the largest of the layers' `work_size` for each thread. A lone layer needs it only for each worker."""
    sizes, layers = _sizes(stack, call.x, call, cell), stack.weight_hh.shape[0] // stack.directions
    is_plain = stack.directions == 1 and not (
        stack.reverse or call.batch.lengths.shape[0] or call.batch.offsets.shape[0]
    )
    stages, stretch = pipeline(sizes, layers, threads if is_plain else 1)
    stretches = max(1, ceil_div(sizes.steps, stretch))
    # Jobs are numbered along the diagonals of layer by stretch, where `layers` in a row don't wait for each other.
    job = 0
    while job < (stretches + layers - 1) * layers:
        if 0 <= job // layers - job % layers < stretches:
            parallel_for(stages, _run_job, job, layers, stages, stretch, stretches, stack, call, work, threads, cell)
            job += stages
        else:
            job += 1


@inline
def _sizes(stack: Stack, x: Array, call: Call, cell: Cell) -> Sizes:
    steps = call.batch.offsets.shape[0] - 1 if call.batch.offsets.shape[0] else x.shape[0]
    batch, itemsize = call.last.h.shape[1], lane_bits(x) // 8
    return Sizes(
        steps, batch, x.shape[2], stack.units, stack.outputs, stack.directions, cell.gates * stack.units, itemsize
    )


@inline
def _run_job(
    stage: int,
    first_job: int,
    layers: int,
    stages: int,
    stretch: int,
    stretches: int,
    stack: Stack,
    whole: Call,
    work: Array,
    threads: int,
    cell: Cell,
) -> None:
    """One layer, over one stretch of time."""
    diagonal, layer = divmod(first_job + stage, layers)
    if 0 <= diagonal - layer < stretches:
        start = (diagonal - layer) * stretch
        x = (whole.between[(layer - 1) & 1] if layer else whole.x)[start : start + stretch]
        y = (whole.between[layer & 1] if layer < layers - 1 else whole.y)[start : start + stretch]
        call = Call(x, y, whole.last if start else whole.first, whole.last, whole.batch, whole.between, whole.saved)
        sizes = _sizes(stack, x, call, cell)
        plan, memory = schedule(sizes, threads if stages == 1 else 1), work[stage * (work.shape[0] // threads) :]
        parallel_for(plan.workers, _run_groups, stack, layer, call, sizes, plan, memory, cell)


@inline
def _rounded_linear(
    result: Array, inputs: Array, matrix: Matrix, rounding: Array, threads: int, descending: bool
) -> None:
    """It may use up its inputs."""
    round_rows(inputs, inputs, rounding, matrix.values)
    linear(result, inputs, matrix, threads, descending)


@inline
def _take(memory: Array, rows: int, columns: int) -> tuple[Array, Array]:
    """Padded rows, and the memory that is left."""
    width = padded(columns, lane_bits(memory) // 8)
    return reshape(memory, rows, width)[:, :columns], memory[rows * width :]


@inline
def _workspace(memory: Array, sizes: Sizes, plan: Schedule, rounds: bool) -> Workspace:
    group, gates = plan.group_size, sizes.gates
    chunk = min(sizes.steps, plan.chunk_steps) * group
    inputs, memory = _take(memory, chunk, sizes.inputs)
    from_input, memory = _take(memory, chunk, gates)
    from_hidden, memory = _take(memory, group + 1, gates)
    states, memory = _take(memory, 2 * group, sizes.units)
    c, memory = _take(memory, group, sizes.units)
    operand = _take(memory, group, sizes.units)[0] if rounds else states
    return Workspace(inputs, from_input, from_hidden, states, c, operand)


@native
def _run_groups(
    worker: int, stack: Stack, layer: int, call: Call, sizes: Sizes, plan: Schedule, memory: Array, cell: Cell
) -> None:
    rounds, room = is_quantised(stack.weight_hh), local(worker, 2, LARGEST_GROUP)
    work = _workspace(memory[worker * work_size(sizes) :], sizes, plan, rounds)
    h, unprojected = work.states[: plan.group_size, : sizes.outputs], work.states[plan.group_size :]
    projects, recurrent = sizes.outputs < sizes.units, sizes.gates * sizes.outputs
    is_lone, weight_bytes = plan.group_size == 1 and sizes.steps > 1, recurrent * sizes.itemsize
    # A sweep uses new units before all are known, so they can't be projected, nor rounded to the whole row's range.
    sweeps = is_lone and stack.packed and weight_bytes > L1_BYTES and not projects and not rounds
    helpers = min(plan.helpers, weight_bytes // LONE_BYTES_PER_THREAD) if is_lone else plan.helpers
    unprojected_at, activations_at, _ = saved_layout(sizes, cell.activations)

    for task in range(worker, sizes.directions * plan.groups, plan.workers):
        first, direction = divmod(task, sizes.directions)
        members = range(first, sizes.batch, plan.groups)  # dealt out like cards, so that sorted lengths spread evenly
        group = form_group(room, call.batch, sizes.steps, members, direction != stack.reverse)
        number = layer * sizes.directions + direction
        saved, bias_ih, roundings = call.saved[number], stack.bias_ih[number], stack.roundings[number]
        hidden = Matrix(stack.weight_hh[number], stack.bias_hh[number], stack.packed)
        y = call.y[:, :, direction * sizes.outputs : (direction + 1) * sizes.outputs]
        load_state(h, call.first.h[number], group)
        load_state(work.c, call.first.c[number], group)

        for start in range(0, group.lengths[0], plan.chunk_steps):
            stop, row = min(start + plan.chunk_steps, group.lengths[0]), 0
            inputs = gather(work.inputs, call.x, group, start, stop)
            gates = work.from_input[: inputs.shape[0]]
            if layer:
                upper = Matrix(stack.upper_ih[number - sizes.directions], bias_ih, stack.packed)
                _rounded_linear(gates, inputs, upper, roundings[0], plan.helpers, False)
            else:
                lowest = Matrix(stack.lowest_ih[number], bias_ih, stack.packed)
                _rounded_linear(gates, inputs, lowest, roundings[0], plan.helpers, False)
            for turn in range(start, stop):
                live = count_live(group, turn)
                tasks = tasks_for(live, recurrent, ceil_div(sizes.units, lanes_in(PANEL, h)), helpers)
                own = Workspace(inputs, gates[row : row + live], work.from_hidden, work.states, work.c, work.operand)
                round_rows(work.operand, h[:live], roundings[1], hidden.values)
                step = own, hidden, sweeps, saved[:, :, activations_at:], group, turn, sizes, cell
                if tasks == 1:  # a small step is as short as the copying of its arguments
                    _step(0, 1, *step)
                else:
                    parallel_for(tasks, _step, tasks, *step)
                for i in range(live if saved.shape[2] else 0):
                    copy_row(row_at(saved, group, i, turn)[:unprojected_at], h[i])
                    if projects:
                        copy_row(row_at(saved, group, i, turn)[unprojected_at:][: sizes.units], unprojected[i])
                if projects:
                    projection = Matrix(stack.weight_hr[number], bias_ih[:0], stack.packed)
                    operands = h[:live], unprojected[:live], projection, roundings[2]
                    _rounded_linear(*operands, plan.helpers, turn & 1 == 1)
                for i in range(live):
                    if not projects:
                        copy_row(h[i], unprojected[i])
                    copy_row(row_at(y, group, i, turn), h[i])
                row += live

        for i in range(group.members.shape[0] if call.batch.lengths.shape[0] else 0):
            for time in range(group.lengths[i], sizes.steps):
                copy_row(y[time, group.members[i]], h[i, :0])
        store_state(call.last.h[number], h, group)
        store_state(call.last.c[number], work.c, group)


@inline
def _step(
    task: int,
    tasks: int,
    work: Workspace,
    matrix: Matrix,
    sweeps: bool,
    saved: Array,
    group: Group,
    turn: int,
    sizes: Sizes,
    cell: Cell,
) -> None:
    """The state's product and the cell, for one thread's share of the units."""
    live, width, gates = work.from_input.shape[0], lanes_in(PANEL, work.c), cell.gates
    first, last = share(ceil_div(sizes.units, width), task, tasks)
    low, high, h = first * width, min(last * width, sizes.units), work.operand[:live, : sizes.outputs]
    block = units_in_block(gates, lane_bits(h) // 8) if matrix.packed else high - low
    span, count = (block, ceil_div(high - low, block)) if sweeps else (high - low, 1)
    for done in range(count):
        start = low + span * (count - 1 - done if turn & 1 else done)
        stop = min(start + span, high)
        if sweeps:
            sweep_block(work.from_hidden, work.states, matrix, gates, (start, stop), (low, high), turn)
        elif matrix.packed:
            linear_columns(work.from_hidden[:live, gates * low : gates * high], h, matrix, gates * low, turn & 1 == 1)
        else:
            for gate in range(gates):
                columns = work.from_hidden[:live, gates * low + gate * span :][:, :span]
                linear_columns(columns, h, matrix, gate * sizes.units + low, False)
        for i in range(live):
            _apply_cell(work, i, start, stop, block, row_at(saved, group, i, turn), sizes, cell)


@inline
def _apply_cell(
    work: Workspace, i: int, low: int, high: int, block: int, saved: Array, sizes: Sizes, cell: Cell
) -> None:
    activations = reshape(saved, cell.activations, saved.shape[0] // cell.activations)
    from_input, h = reshape(work.from_input[i], cell.gates, sizes.units), work.states[work.c.shape[0] + i]
    start = low
    while start < high:
        units = min(block, high - start)
        from_hidden = reshape(work.from_hidden[i, cell.gates * start :], cell.gates, units)
        step = Step(
            from_input[:, start:],
            from_hidden,
            work.states[i, start:],
            h[start:],
            work.c[i, start:],
            activations[:, start:],
        )
        for unit in range(0, units, lanes_in(REGISTERS, h)):
            cell.forward(step, unit)
        start += block
    for unit in range(low, high, lanes_in(REGISTERS, h)):
        cell.finish(h, work.c[i], unit)
