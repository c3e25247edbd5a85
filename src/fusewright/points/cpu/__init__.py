"""The plans of the nearest-neighbour operators on the CPU: what each converts, allocates and launches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.core.operators import Gradients, Results, Saved
from fusewright.core.placeholders import Placeholder, scratch
from fusewright.core.plans import Plan, Plans
from fusewright.points.cpu.clouds import FEW_DIMS as FEW_DIMS
from fusewright.points.cpu.clouds import MOST_TREE_DIMS, Clouds, Matches, Search, plan_clouds, plan_pair
from fusewright.points.cpu.gradient import Side, plan_gradients
from fusewright.points.cpu.lone import Wanted, plan_lone_walks
from fusewright.points.cpu.pairwise import plan_means
from fusewright.points.cpu.ranking import method_for
from fusewright.points.cpu.reduction import Distances, Reduction, reduce, spread
from fusewright.points.cpu.scan import plan_scan
from fusewright.points.cpu.screen import plan_screen
from fusewright.points.cpu.search import plan_packet_walks
from fusewright.points.cpu.single import plan_single
from fusewright.points.cpu.strategy import choose, walks_alone
from fusewright.points.cpu.tree import forest_shape, plan_trees, tree_job

_Lengths = Placeholder | None

_BALLS_PER_THREAD = 128  # fewer are done before a second thread wakes
_SORTED_QUERIES, _CACHED_TARGETS = 1024, 4096  # fewer queries share few leaves, and fewer targets are all in the cache


def plan_chamfer(
    plan: Plan,
    x: Placeholder,
    y: Placeholder,
    x_lengths: _Lengths,
    y_lengths: _Lengths,
    index: Placeholder | None,
    norm: int,
) -> Results:
    pair = plan_pair(plan, x, y, x_lengths, y_lengths)
    there, back = (_results(plan, pair[0].points.dtype, *own.shape[:-1]) for own in (x, y))
    _plan_search(plan, pair, _by_cloud(there, pair[0], 1), _by_cloud(back, pair[1], 1), 1, norm, index)
    return there.distances, back.distances, there.indices, back.indices


def plan_knn(
    plan: Plan,
    x: Placeholder,
    y: Placeholder,
    x_lengths: _Lengths,
    y_lengths: _Lengths,
    index: Placeholder | None,
    k: int,
    norm: int,
) -> Results:
    pair = plan_pair(plan, x, y, x_lengths, y_lengths)
    there = _results(plan, pair[0].points.dtype, *x.shape[:-1], k)
    _plan_search(plan, pair, _by_cloud(there, pair[0], k), None, k, norm, index)
    return tuple(there)


def plan_ball_query(
    plan: Plan,
    x: Placeholder,
    y: Placeholder,
    x_lengths: _Lengths,
    y_lengths: _Lengths,
    index: Placeholder | None,
    limit: float,
    k: int,
    by_index: bool,
) -> Results:
    queries, targets = plan_pair(plan, x, y, x_lengths, y_lengths)
    there = _results(plan, queries.points.dtype, *x.shape[:-1], k)
    workers = max(1, min(plan.threads, x.shape[:-1].numel() // _BALLS_PER_THREAD))
    search = Search(queries, targets, _by_cloud(there, queries, k))
    _plan_lone_search(plan, search, index, Wanted(k, 2, limit, -1, by_index), workers)
    return tuple(there)


def plan_backward(plan: Plan, saved: Saved, k: int, norm: int) -> Gradients:
    """Of `chamfer`, or of a search one way, whose `y` has no matches."""
    inputs = saved.inputs
    pair = plan_pair(plan, inputs.x, inputs.y, getattr(inputs, "x_lengths", None), getattr(inputs, "y_lengths", None))
    matches: list[Matches | None] = [None, None]
    for side, (grad, indices) in enumerate(zip(saved.grads, saved.outputs, strict=True)):
        if grad:
            matches[side] = _by_cloud(Matches(plan.contiguous(grad), plan.contiguous(indices)), pair[side], k)
    return _plan_gradients(plan, saved, pair, matches, k, norm)


def plan_loss(
    plan: Plan,
    x: Placeholder,
    y: Placeholder,
    x_lengths: _Lengths,
    y_lengths: _Lengths,
    index: Placeholder | None,
    norm: int,
    rooted: bool,
    point_reduction: str,
    batch_reduction: str | None,
) -> Results:
    pair = plan_pair(plan, x, y, x_lengths, y_lengths)
    dtype, shape = pair[0].points.dtype, (pair[0].points.shape[0], x.shape[-2] + y.shape[-2])
    loss, indices = plan.empty(() if batch_reduction else x.shape[:-2], dtype), plan.empty(shape, torch.int64)
    distances = plan.empty(shape, dtype) if rooted else scratch(dtype, *shape)
    there, back = map(Matches, _sides(distances, x), _sides(indices, x))
    _plan_search(plan, pair, there, back, 1, norm, index)
    sides = Distances(there.distances, pair[0].lengths), Distances(back.distances, pair[1].lengths)
    plan.launch(reduce, loss.flat(), *sides, _reduction(shape[0], rooted, point_reduction, batch_reduction))
    return loss, indices, distances if rooted else None


def plan_loss_backward(plan: Plan, saved: Saved) -> Gradients:
    inputs, (indices, squares), (grad,) = saved.inputs, saved.outputs, saved.grads
    pair, grads = plan_pair(plan, *inputs[:4]), scratch(grad.dtype, *indices.shape)
    sides = tuple(map(Distances, _sides(grads, inputs.x), (own.lengths for own in pair)))
    reduction = _reduction(indices.shape[0], inputs.rooted, inputs.point_reduction, inputs.batch_reduction)
    squares = plan.contiguous(squares) if inputs.rooted else grads
    plan.launch(spread, sides, _sides(squares, inputs.x), plan.contiguous(grad).flat(), reduction)
    matches = list(map(Matches, _sides(grads, inputs.x), _sides(plan.contiguous(indices), inputs.x)))
    return _plan_gradients(plan, saved, pair, matches, 1, inputs.norm)


def plan_pairwise(
    plan: Plan, xs: Placeholder, ys: Placeholder, x_lengths: _Lengths, y_lengths: _Lengths, squared: bool
) -> Results:
    """For each pair, the mean distance there and the mean distance back. Each cloud is sorted once."""
    pair, is_symmetric = plan_pair(plan, xs, ys, x_lengths, y_lengths), xs is ys and x_lengths is y_lengths
    jobs, dtype = [tree_job(own) for own in pair[: 1 if is_symmetric else 2]], pair[0].points.dtype
    plan_trees(plan, jobs)
    there = back = plan.empty((xs.shape[0], ys.shape[0]), dtype)
    plan_means(plan, there, jobs[0].forest, jobs[-1].forest, squared, xs.shape[2])
    if not is_symmetric:
        back = plan.empty((ys.shape[0], xs.shape[0]), dtype)
        plan_means(plan, back, jobs[1].forest, jobs[0].forest, squared, xs.shape[2])
    return there, plan.copy(plan.empty_like(there), back.transpose(0, 1))


@Plans
def build_index(plan: Plan, y: Placeholder, lengths: _Lengths) -> Placeholder | None:
    clouds = plan_clouds(plan, y, "lengths", lengths, y.dtype)
    if y.shape[2] > MOST_TREE_DIMS:
        return None
    memory = plan.empty(forest_shape(y.shape, y.dtype), y.dtype)
    plan_trees(plan, [tree_job(clouds, memory)])
    return memory


def index_shape(y: Tensor, dtype: torch.dtype) -> tuple[int, ...]:
    return forest_shape(y.shape, dtype)


def _results(plan: Plan, dtype: torch.dtype, *shape: int) -> Matches:
    return Matches(plan.empty(shape, dtype), plan.empty(shape, torch.int64))


def _by_cloud(matches: Matches, queries: Clouds, k: int) -> Matches:
    batch, size, _ = queries.points.shape
    return Matches(*(part.view(batch, size * k) for part in matches))


def _sides(both: Placeholder, x: Placeholder) -> tuple[Placeholder, Placeholder]:
    """The columns for the points of `x`, and those for `y`'s."""
    size = x.shape[-2]
    return both.narrow(1, 0, size), both.narrow(1, size, both.shape[1] - size)


def _reduction(batch: int, rooted: bool, point_reduction: str, batch_reduction: str | None) -> Reduction:
    divisor = max(batch, 1) if batch_reduction == "mean" else 1
    return Reduction(rooted, point_reduction == "mean", batch_reduction is not None, divisor)


def _no_matches(dtype: torch.dtype) -> Matches:
    return Matches(scratch(dtype, 0, 0), scratch(torch.int64, 0, 0))


def _plan_search(
    plan: Plan,
    pair: tuple[Clouds, Clouds],
    there: Matches,
    back: Matches | None,
    k: int,
    norm: int,
    index: Placeholder | None,
) -> None:
    x, y = pair
    (batch, queries, dims), targets = x.points.shape, y.points.shape[1]
    searches = Search(x, y, there), Search(y, x, back or _no_matches(x.points.dtype))
    wanted, method = searches if back else searches[:1], method_for(dims, norm, k)
    strategy, workers = choose(batch, (queries, targets), dims, k, norm, bool(back), bool(index), plan.threads)
    if strategy == "screen":
        for search in wanted:
            plan_screen(plan, search, k, workers)
    elif strategy == "scan":
        plan_scan(plan, searches, method, workers)
    elif strategy != "trees":
        plan_single(plan, searches, method, workers, sorts=strategy == "sort")
    elif not back and walks_alone(queries, targets, k):
        _plan_lone_search(plan, searches[0], index, Wanted(k, norm), workers)
    else:
        jobs = tree_job(x), tree_job(y, index)
        alone = walks_alone(queries, targets, k), bool(back) and walks_alone(targets, queries, k)
        first, second = (
            search._replace(matches=_no_matches(x.points.dtype)) if lone else search
            for search, lone in zip(searches, alone, strict=True)
        )
        plan_packet_walks(plan, (first, second), jobs, bool(index), method, workers)
        for side in (side for side in (0, 1) if alone[side]):
            plan_lone_walks(plan, searches[side], jobs[side].forest, jobs[1 - side].forest, Wanted(k, norm), workers)


def _plan_lone_search(plan: Plan, search: Search, index: Placeholder | None, wanted: Wanted, workers: int) -> None:
    queries, targets = tree_job(search.queries), tree_job(search.targets, index)
    is_sorted = search.queries.points.shape[1] >= _SORTED_QUERIES and search.targets.points.shape[1] > _CACHED_TARGETS
    if jobs := [queries] * is_sorted + [targets] * (not index):
        plan_trees(plan, jobs)
    plan_lone_walks(plan, search, queries.forest if is_sorted else None, targets.forest, wanted, workers)


def _plan_gradients(
    plan: Plan, saved: Saved, pair: tuple[Clouds, Clouds], matches: Sequence[Matches | None], k: int, norm: int
) -> Gradients:
    """In the place of distances, `matches` hold their gradients. None stands for distances that went unused."""
    dtype, gradients, sides = pair[0].points.dtype, {}, []
    for name, own, found in zip("xy", pair, matches, strict=True):
        gradient = scratch(dtype, 0, 0, 0)
        if getattr(saved.wanted, name):
            gradients[name] = plan.empty(getattr(saved.inputs, name).shape, dtype)
            gradient = gradients[name].view(*own.points.shape)
        grads, indices = found or _no_matches(dtype)
        sides.append(Side(own, indices, grads, gradient))
    plan_gradients(plan, sides[0], sides[1], k, norm)
    return gradients
