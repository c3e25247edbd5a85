"""Each operator on a device, against its definition in plain torch on the CPU."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.cli.checking.agreement import Check, assert_close, assert_same_with_gradients, compare
from fusewright.core.dtypes import FLOATS
from fusewright.core.internals import tree_leaves
from fusewright.points import mesh_reference
from fusewright.points import reference as points
from fusewright.reparam import reference as reparam

_CLOUD_SIZES = ((70, 90), (300, 4200))  # one pair is scanned, and one gets a tree, on either kind of device
_NEIGHBOURS = 20  # more than a GPU finds in one pass
_SEARCHES = ((1, 3000, 3), (300, 500, 200))  # queries, targets and coordinates: a lone query, and a matrix product
_WEIGHTS = (((140, 300), 0), ((33, 21, 3), 1), ((50, 70), 1), ((300, 250), None))
_TF32 = 2.0**-10  # torch's recurrent layers may use it on a GPU


def checks(device: torch.device) -> Iterator[tuple[str, Check]]:
    """On the CPU each dtype would take seconds to compile, so the others get only the check that converts them."""
    for dtype in FLOATS if device.type == "cuda" else (torch.float32,):
        of_clouds = (
            _chamfer,
            _chamfer_distance,
            _knn,
            _pairwise_chamfer,
            _ball_query,
            _farthest_points,
            _emd,
            _mesh_distance,
        )
        for check in of_clouds if dtype.itemsize >= 4 else ():  # narrower clouds are widened before the search
            yield _named(check, device, dtype)
        for check in (_weight_norm, _cached_weights):
            yield _named(check, device, dtype)
    for dtype in (torch.float16, torch.bfloat16) if device.type == "cpu" else ():
        yield _named(_cached_weights, device, dtype)
    for layer in ("LSTM", "GRU", "RNN"):
        yield f"{layer}, float32", functools.partial(_recurrent, device, layer)


def _named(
    check: Callable[[torch.device, torch.dtype], None], device: torch.device, dtype: torch.dtype
) -> tuple[str, Check]:
    return f"{check.__name__[1:]}, {str(dtype).removeprefix('torch.')}", functools.partial(check, device, dtype)


def _chamfer(device: torch.device, dtype: torch.dtype) -> None:
    for x, y, lengths in _clouds(dtype):

        def expected(x: Tensor, y: Tensor, lengths: Tensor = lengths) -> Sequence[Tensor]:
            there, back = _nearest(x, y, None, lengths, 1), _nearest(y, x, lengths, None, 1)
            return [result[..., 0] for result in (there[0], back[0], there[1], back[1])]

        compare(functools.partial(fw.chamfer, y_lengths=lengths), expected, device, x, y)


def _chamfer_distance(device: torch.device, dtype: torch.dtype) -> None:
    def expected(x: Tensor, y: Tensor) -> Sequence[Tensor]:
        return [_nearest(x, y, None, None, 1)[0].mean() + _nearest(y, x, None, None, 1)[0].mean()]

    clouds = (torch.randn(2, size, 3, dtype=dtype) for size in _CLOUD_SIZES[0])
    compare(lambda x, y: [fw.chamfer_distance(x, y)], expected, device, *clouds)


def _knn(device: torch.device, dtype: torch.dtype) -> None:
    for x, y, lengths in _clouds(dtype):

        def found(x: Tensor, y: Tensor, lengths: Tensor = lengths) -> Sequence[Tensor]:
            return fw.PointIndex(y, lengths=lengths).query(x, _NEIGHBOURS)

        compare(found, functools.partial(_nearest, x_lengths=None, y_lengths=lengths, k=_NEIGHBOURS), device, x, y)
    for queries, targets, dims in _SEARCHES:
        x, y = (_on_grid(1, size, dims, dtype=dtype) for size in (queries, targets))
        assert_close(fw.knn(x.to(device), y.to(device), 2).idx, points.neighbours(x, y, None, None, 2, 2))


def _pairwise_chamfer(device: torch.device, dtype: torch.dtype) -> None:
    def expected(xs: Tensor, ys: Tensor) -> Sequence[Tensor]:
        table = (xs[:, None, :, None] - ys[None, :, None]).square().sum(-1)
        return [table.amin(3).mean(2) + table.amin(2).mean(2)]

    sets = torch.randn(2, 70, 3, dtype=dtype), torch.randn(3, 50, 3, dtype=dtype)
    compare(lambda xs, ys: [fw.pairwise_chamfer(xs, ys)], expected, device, *sets)


def _ball_query(device: torch.device, dtype: torch.dtype) -> None:
    for (x, y, lengths), order in itertools.product(_clouds(dtype), ("nearest", "index")):
        found = fw.ball_query(x.to(device), y.to(device), 0.75, _NEIGHBOURS, y_lengths=lengths, order=order)  # type: ignore[arg-type]
        assert_close(found.idx, points.within(x, y, None, lengths, 0.75**2, _NEIGHBOURS, order == "index"))


def _farthest_points(device: torch.device, dtype: torch.dtype) -> None:
    for _, y, lengths in _clouds(dtype):
        assert_close(fw.farthest_points(y.to(device), 50, lengths=lengths), points.farthest(y, lengths, None, 50))


def _emd(device: torch.device, dtype: torch.dtype) -> None:
    """The partners are a shuffle of the same points, moved by far less than they are apart."""
    x, order = torch.randn(2, 100, 3, dtype=dtype), torch.randperm(100)
    y, partners = x[:, order] + 1e-3 * torch.randn_like(x), order.argsort().expand(2, -1)

    def expected(x: Tensor, y: Tensor) -> Sequence[Tensor]:
        return (x - y[:, partners[0]]).norm(dim=-1), partners

    compare(fw.emd, expected, device, x, y)


def _mesh_distance(device: torch.device, dtype: torch.dtype) -> None:
    faces = torch.randperm(3 * 1100).view(1, -1, 3)  # they share no corner, so there are no ties

    def expected(x: Tensor, vertices: Tensor) -> Sequence[Tensor]:
        indices = mesh_reference.nearest_triangles(x, vertices, faces)
        return mesh_reference.distances(x, vertices, faces, indices), indices

    x, vertices = torch.randn(1, 100, 3, dtype=dtype), torch.randn(1, faces.numel(), 3, dtype=dtype)
    compare(lambda x, vertices: fw.mesh_distance(x, vertices, faces.to(device)), expected, device, x, vertices)


def _on_grid(*shape: int, dtype: torch.dtype) -> Tensor:
    """So that there are ties, and sums are exact in any order."""
    return (torch.randn(shape, dtype=dtype) * 8).round() / 8


def _clouds(dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """With padding and a point that is not finite."""
    for sizes in _CLOUD_SIZES:
        x, y = (_on_grid(2, size, 3, dtype=dtype) for size in sizes)
        x[0, 5, 1] = torch.nan
        yield x, y, torch.tensor([sizes[1], sizes[1] // 2])


def _nearest(x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, k: int) -> Sequence[Tensor]:
    indices = points.neighbours(x, y, x_lengths, y_lengths, k, 2)
    return points.distances(x, y, x_lengths, y_lengths, indices, 2), indices


def _weight_norm(device: torch.device, dtype: torch.dtype) -> None:
    for shape, dim in _WEIGHTS:
        g = torch.randn([size if axis == dim else 1 for axis, size in enumerate(shape)], dtype=dtype)
        functions = [lambda v, g, f=f, dim=dim: [f(v, g, dim)] for f in (fw.weight_norm, reparam.weight_norm)]
        compare(functions[0], functions[1], device, torch.randn(shape, dtype=dtype), g)


def _cached_weights(device: torch.device, dtype: torch.dtype) -> None:
    model = fw.apply_weight_norm(nn.ModuleList([nn.Linear(30, 7), nn.Conv1d(5, 9, 3), nn.Linear(1100, 3)]))
    here: list[Any] = list(copy.deepcopy(model).to(dtype))
    there: list[Any] = list(model.to(device, dtype))
    expected = [reparam.weight_norm(layer.weight_v, layer.weight_g, 0) for layer in here]
    with fw.cached_weights(model):
        found = [layer.weight for layer in there]
    leaves = [[p for layer in layers for p in (layer.weight_v, layer.weight_g)] for layers in (there, here)]
    assert_same_with_gradients(found, expected, leaves[0], leaves[1])


def _recurrent(device: torch.device, name: str) -> None:
    theirs = getattr(nn, name)(11, 67, num_layers=2, bidirectional=True)
    ours: Any = fw.accelerate(copy.deepcopy(theirs).to(device))
    here = torch.randn(7, 35, 11, requires_grad=True)
    there = here.detach().to(device).requires_grad_()
    found, expected = tree_leaves(ours(there)), tree_leaves(theirs(here))
    unit = 0 if device.type == "cpu" else _TF32
    assert_same_with_gradients(found, expected, [there, *ours.parameters()], [here, *theirs.parameters()], unit)
    with torch.no_grad():  # inference has kernels of its own
        assert_close(ours(there)[0], expected[0], unit)
