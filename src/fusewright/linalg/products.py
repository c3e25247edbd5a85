"""The matrix product, in the three forms that a linear map and its gradients need.

`linear` and `multiply` write whole panels, so their result needs that much room behind its last column. Threads share
them by columns, so each keeps its own weights in cache. With `descending` they go through the weights from the end: a
caller that alternates starts on those that are still in cache.
"""

from fusewright.core.language import (
    Array,
    ceil_div,
    full,
    inline,
    lanes_in,
    load_clipped,
    local,
    native,
    parallel_for,
    prefetch_far,
    reshape,
    share,
    store,
)
from fusewright.core.target import TARGET
from fusewright.linalg.dots import dot_products
from fusewright.linalg.rounding import is_quantised
from fusewright.linalg.tile import PANEL, QUANTISED_TILE_ROWS, TILE_ROWS, Tile, multiply_tile
from fusewright.linalg.weights import Matrix, copy_row

WORK_PER_THREAD = 49_152  # multiply-adds, about the time that it takes to wake a thread and wait for it
_HALF_PANEL, _TWO_PANELS = PANEL // 2, 2 * PANEL
_REGISTERS_IN_LINE = TARGET.cache_line // TARGET.vector_bytes
_STRIPE = 4 * TILE_ROWS  # rows of an unpacked matrix at a time: few enough to go through it nearly in its own order


@inline
def tasks_for(rows: int, weights: int, parts: int, threads: int) -> int:
    """How many threads a product repays, where it can be cut in so many `parts`."""
    work = max(rows, 2) * weights // 2  # a lone row waits for memory half of the time
    return max(1, min(threads, parts, work // WORK_PER_THREAD))


@native
def linear(result: Array, inputs: Array, matrix: Matrix, threads: int, descending: bool) -> None:
    """`result = inputs @ weight.T + bias`. If the matrix is quantised, the inputs are from `round_rows`."""
    panels = ceil_div(result.shape[1], lanes_in(PANEL, result))
    tasks = tasks_for(inputs.shape[0], result.shape[1] * inputs.shape[1], panels, threads)
    parallel_for(tasks, _linear_share, result, inputs, matrix, panels, tasks, descending)


@inline
def _linear_share(
    task: int, result: Array, inputs: Array, matrix: Matrix, panels: int, tasks: int, descending: bool
) -> None:
    width = lanes_in(PANEL, result)
    first, last = share(panels, task, tasks)
    linear_columns(result[:, first * width : last * width], inputs, matrix, first * width, descending)


@native
def linear_columns(result: Array, inputs: Array, matrix: Matrix, start: int, descending: bool) -> None:
    """One thread's part of `linear`: its columns from `start`, which in a packed matrix is the start of a panel."""
    columns, width = result.shape[1], lanes_in(PANEL, result)
    if not matrix.packed and not is_quantised(matrix.values):
        dot_products(result, inputs, matrix.values[start : start + columns], matrix.bias[start:])
        return
    panels = matrix.values[start // width : ceil_div(start + columns, width)]
    if is_quantised(panels) and result.shape[0] == 1:
        paired = panels.shape[0] // 2 * 2
        _two_panels_at_a_time(result, inputs, panels[:paired], matrix.bias[start:], descending)
        result, panels, start = result[:, paired * width :], panels[paired:], start + paired * width
    bias = local(result, 1, width)
    for done in range(panels.shape[0]):
        panel, upcoming = _in_turn(done, panels.shape[0], descending)
        store(bias[0], 0, load_clipped(matrix.bias, start + panel * width, width))
        right = reshape(panels[panel], panels.shape[1] // width, width)
        _tiles(False, Tile(result[:, panel * width :], inputs, right, bias, 0, panels[upcoming]))


@inline
def _two_panels_at_a_time(result: Array, row: Array, panels: Array, bias: Array, descending: bool) -> None:
    """A lone row waits for its weights, and the caches deliver two streams faster than one."""
    width, addend = lanes_in(PANEL, result), local(result, 1, lanes_in(_TWO_PANELS, result))
    for done in range(panels.shape[0] // 2):
        panel = 2 * _in_turn(done, panels.shape[0] // 2, descending)[0]
        store(addend[0], 0, load_clipped(bias, panel * width, lanes_in(_TWO_PANELS, result)))
        right = reshape(panels[panel], panels.shape[1] // width, width)
        multiply_tile(1, _TWO_PANELS, False, Tile(result[:, panel * width :], row, right, addend, 0, panels[panel]))


@native
def multiply(result: Array, left: Array, matrix: Matrix, add: bool, threads: int, descending: bool) -> None:
    """`result = left @ weight`, or `+=`. If the matrix is packed, `pack` did it."""
    panels = ceil_div(result.shape[1], lanes_in(PANEL, result))
    tasks = tasks_for(left.shape[0], result.shape[1] * left.shape[1], panels, threads)
    parallel_for(tasks, _multiply_share, result, left, matrix, add, panels, tasks, descending)


@native
def _multiply_share(
    task: int, result: Array, left: Array, matrix: Matrix, add: bool, panels: int, tasks: int, descending: bool
) -> None:
    depth, width, values = left.shape[1], lanes_in(PANEL, result), matrix.values
    first, last = share(panels, task, tasks)
    if matrix.packed:
        for done in range(last - first):
            panel, upcoming = _in_turn(done, last - first, descending)
            right = reshape(values[first + panel], depth, width)
            _multiply_panel(result[:, (first + panel) * width :], left, right, add, values[first + upcoming])
        return
    edge = local(result, _STRIPE, width)
    for top in range(0, depth, _STRIPE):
        stripe, factors = values[top : top + _STRIPE], left[:, top:]
        for column in range(first * width, last * width, width):
            _prefetch_panel(values[top + _STRIPE : top + 2 * _STRIPE], column)
            if column + width <= stripe.shape[1]:
                _multiply_panel(result[:, column:], factors, stripe[:, column:], add or top > 0, stripe[0])
            else:
                for row in range(stripe.shape[0]):
                    store(edge[row], 0, load_clipped(stripe[row], column, width))
                _multiply_panel(result[:, column:], factors, edge[: stripe.shape[0]], add or top > 0, edge[0])


@native
def _multiply_panel(result: Array, left: Array, right: Array, add: bool, upcoming: Array) -> None:
    zeros = local(result, 1, lanes_in(PANEL, result))
    store(zeros[0], 0, full(result, 0, lanes_in(PANEL, result)))
    _tiles(False, Tile(result, left, right, result if add else zeros, int(add), upcoming))


@native
def outer_products(result: Array, left: Array, right: Array, add: bool, threads: int) -> None:
    """`result = left.T @ right`, or `+=`. Here it is `right` that needs room for whole panels, and not the result.

    Threads share this one by rows, since a gradient has more of those.
    """
    tasks = tasks_for(left.shape[0], result.shape[0] * right.shape[1], ceil_div(result.shape[0], TILE_ROWS), threads)
    parallel_for(tasks, _outer_share, result, left, right, add, tasks)


@native
def _outer_share(task: int, result: Array, left: Array, right: Array, add: bool, tasks: int) -> None:
    width = lanes_in(PANEL, result)
    edge = local(result, _STRIPE, width)
    first, last = share(result.shape[0], task, tasks)
    for top in range(first, last, _STRIPE):
        stripe, factors = result[top : min(top + _STRIPE, last)], left[:, top:]
        for column in range(0, right.shape[1], width):
            _prefetch_panel(result[top + _STRIPE : min(top + 2 * _STRIPE, last)], column)
            if column + width <= stripe.shape[1]:
                _outer_panel(stripe[:, column : right.shape[1]], factors, right[:, column:], add)
                continue
            for row in range(stripe.shape[0] if add else 0):
                copy_row(edge[row], stripe[row, column:])
            _outer_panel(edge[: stripe.shape[0], : right.shape[1] - column], factors, right[:, column:], add)
            for row in range(stripe.shape[0]):
                copy_row(stripe[row, column:], edge[row])


@native
def _outer_panel(result: Array, left: Array, right: Array, add: bool) -> None:
    zeros = local(result, 1, lanes_in(PANEL, result))
    store(zeros[0], 0, full(result, 0, lanes_in(PANEL, result)))
    _tiles(True, Tile(result, left, right, result if add else zeros, int(add), right[0]))


@inline
def _prefetch_panel(stripe: Array, column: int) -> None:
    """The processor's own prefetcher can't follow so many rows."""
    for row in range(stripe.shape[0]):
        for part in range(0, PANEL, _REGISTERS_IN_LINE):
            prefetch_far(stripe[row], column + part * lanes_in(1, stripe))


@inline
def _in_turn(done: int, count: int, descending: bool) -> tuple[int, int]:
    """The panel whose turn it is, and the next."""
    if descending:
        return count - 1 - done, max(count - 2 - done, 0)
    return done, min(done + 1, count - 1)


@inline
def _tiles(transposed: bool, panel: Tile) -> None:
    """All rows of one panel of a result, in tiles. The last two share their rows evenly.

    Only the first tile could find the panel missing from the cache. So the first few each fetch a part of the next.
    """
    result, left, right, addend, addend_step, upcoming = panel
    rows, top, fetched = result.shape[0], 0, 0
    tallest = QUANTISED_TILE_ROWS if is_quantised(right) else TILE_ROWS
    for remaining in range(ceil_div(rows, tallest), 0, -1):
        height = min(tallest, rows - top) if remaining != 2 else ceil_div(rows - top, 2)
        part = upcoming[min(fetched, PANEL - 1) * right.shape[0] * lanes_in(1, result) :]
        factors = left[:, top:] if transposed else left[top:]
        tile = Tile(result[top:], factors, right, addend[top * addend_step :], addend_step, part)
        if height == TILE_ROWS and result.shape[1] <= lanes_in(_HALF_PANEL, result):
            multiply_tile(TILE_ROWS, _HALF_PANEL, transposed, tile)
        elif TILE_ROWS >= 6 and height == 6:
            multiply_tile(6, PANEL, transposed, tile)
        elif TILE_ROWS >= 5 and height == 5:
            multiply_tile(5, PANEL, transposed, tile)
        elif TILE_ROWS >= 4 and height == 4:
            multiply_tile(4, PANEL, transposed, tile)
        elif height == 3:
            multiply_tile(3, PANEL, transposed, tile)
        elif height == 2:
            multiply_tile(2, PANEL, transposed, tile)
        else:
            multiply_tile(1, PANEL, transposed, tile)
        top, fetched = top + height, fetched + 1
