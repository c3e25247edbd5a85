"""The kernels' answers: bit for bit against a full sort, and against SciPy where clouds are large."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree

import fusewright as fw
from fusewright.points import cpu, reference
from fusewright.points.cpu.strategy import Choice
from tests.points.oracle import assert_same, gradients, nearest

KINDS = {
    "cube": lambda shape: torch.rand(shape),
    "ties": lambda shape: torch.randint(4, shape).float(),
    "copies": lambda shape: torch.ones(shape),
    "scales": lambda shape: torch.randn(shape) * 10.0 ** torch.randint(-25, 25, (*shape[:2], 1)),
    "clusters": lambda shape: torch.randint(2, shape) * 1e3 + torch.rand(shape) * 1e-3,
    "extremes": lambda shape: (torch.rand(shape) * 2 - 1) * 3.4e38,
    "flawed": lambda shape: torch.rand(shape) / torch.randint(12, shape) * torch.randint(-1, 2, shape),
}
# Either side of a leaf, a node, and the size from which trees pay.
SIZES = st.sampled_from([0, 1, 15, 16, 17, 100, 255, 256, 257, 400, 700, 1100])


@st.composite
def batches(draw, dims=3, dtype=torch.float32):
    torch.manual_seed(draw(st.integers(0, 999)))
    batch, clouds, lengths = draw(st.sampled_from([1, 1, 2, 3, 0])), [], []
    for size in (draw(SIZES), draw(SIZES)):
        clouds.append(KINDS[draw(st.sampled_from(list(KINDS)))]((batch, size, dims)).to(dtype))
        lengths.append(torch.randint(size + 1, (batch,)) if draw(st.booleans()) else None)
    return *clouds, *lengths


def check_chamfer(x, y, x_lengths=None, y_lengths=None, norm=2):
    got = fw.chamfer(x, y, x_lengths=x_lengths, y_lengths=y_lengths, norm=norm)
    assert_same((got.dist1[..., None], got.idx1[..., None]), nearest(x, y, 1, x_lengths, y_lengths, norm))
    assert_same((got.dist2[..., None], got.idx2[..., None]), nearest(y, x, 1, y_lengths, x_lengths, norm))


@pytest.mark.kernels
@given(batches())
def test_chamfer_equals_a_full_sort(pair):
    check_chamfer(*pair)


@pytest.mark.kernels
@given(batches(), st.sampled_from([1, 2, 8, 17, 40]))
def test_an_index_equals_a_full_sort(pair, k):
    x, y, x_lengths, y_lengths = pair
    got = fw.PointIndex(y, lengths=y_lengths).query(x, k, lengths=x_lengths)
    assert_same(got, nearest(x, y, k, x_lengths, y_lengths))


@given(batches(), st.sampled_from([1, 3, 20]))
def test_knn_and_the_reference_equal_a_full_sort(pair, k):
    x, y, x_lengths, y_lengths = pair
    expected = nearest(x, y, k, x_lengths, y_lengths)
    assert_same(fw.knn(x, y, k, x_lengths=x_lengths, y_lengths=y_lengths), expected)
    indices = reference.neighbours(*pair, k, 2)
    assert_same((reference.distances(*pair, indices, 2), indices), expected)


@pytest.mark.kernels
@given(batches(2, torch.float64))
def test_manhattan_in_a_float64_plane(pair):
    x, y, x_lengths, y_lengths = pair
    got = fw.PointIndex(y, lengths=y_lengths, norm=1).query(x, lengths=x_lengths)
    assert_same(got, nearest(x, y, 1, x_lengths, y_lengths, norm=1))


@given(st.sampled_from([9, 16, 67]).flatmap(batches))
def test_many_dimensions(pair):
    check_chamfer(*pair)


@pytest.mark.kernels
@pytest.mark.parametrize(("strategy", "alone"), [("screen", False), ("trees", False), ("trees", True)])
@settings(max_examples=40)
@given(st.sampled_from([9, 16, 31]).flatmap(batches), st.sampled_from([1, 2, 7, 50, 300]))
def test_each_search_of_many_dimensions(strategy, alone, monkeypatch, pair, k):
    monkeypatch.setattr(cpu, "choose", lambda *call: Choice(strategy, call[-1]))
    monkeypatch.setattr(cpu, "walks_alone", lambda *call: alone)
    x, y, x_lengths, y_lengths = pair
    x, x_lengths = x[:, :110], x_lengths if x_lengths is None else x_lengths.clamp(max=110)
    assert_same(fw.knn(x, y, k, x_lengths=x_lengths, y_lengths=y_lengths), nearest(x, y, k, x_lengths, y_lengths))


@pytest.mark.parametrize(
    ("strategy", "dtype"), [("single", torch.float32), ("sort", torch.float32), ("sort", torch.float64)]
)
@settings(max_examples=40)
@given(st.data(), st.sampled_from([1, 2, 50, 2000]))
def test_one_query_at_a_time(strategy, dtype, monkeypatch, data, k):
    monkeypatch.setattr(cpu, "choose", lambda *call: Choice(strategy, call[-1]))
    x, y, _, lengths = data.draw(batches(3, dtype))
    assert_same(fw.knn(x[:, :20], y, k, y_lengths=lengths), nearest(x[:, :20], y, k, None, lengths))


@pytest.mark.kernels
@pytest.mark.parametrize("apart", [0, 30, 1e4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_screen_is_exact_where_its_product_cancels(apart, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "choose", lambda *call: Choice("screen", call[-1]))
    scale = torch.finfo(dtype).eps ** 0.5 * 300
    x, y = (torch.randn(1, n, 70, dtype=dtype) * scale + apart * torch.randint(2, (n, 1)) for n in (40, 4200))
    assert_same(fw.knn(x, y, 5), nearest(x, y, 5))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dims", [11, 67, 771])
def test_the_screen_is_exact_where_all_coordinates_round_one_way(dims, dtype, monkeypatch):
    """Near these diagonals each coordinate loses almost half a unit. Mirror images keep the centre at the origin."""
    monkeypatch.setattr(cpu, "choose", lambda *call: Choice("screen", call[-1]))
    x, y = (1 + 1e-5 * torch.randn(1, n, dims, dtype=dtype) for n in (9, 150))
    y = torch.cat([y, -y], 1)
    for size in (1e-19, 1e-14, 1, 1e16):
        assert_same(fw.knn(x * size, y * size, 3), nearest(x * size, y * size, 3))


@pytest.mark.kernels
def test_the_screen_takes_a_point_whose_length_is_all_in_one_coordinate(monkeypatch):
    monkeypatch.setattr(cpu, "choose", lambda *call: Choice("screen", call[-1]))
    y = torch.cat([torch.eye(40), -torch.eye(40)])[None] * 50
    x = y * (1 + torch.rand(1, 80, 1))
    assert_same(fw.knn(x, y, 1), nearest(x, y, 1))


@pytest.mark.kernels
def test_many_neighbours_and_a_small_cloud_against_a_large_one():
    x, y = torch.rand(1, 1100, 3), (torch.rand(1, 5000, 3) * 30).round() / 30
    assert_same(fw.knn(x, y, 256), nearest(x, y, 256))
    check_chamfer(x[:, :140], y)
    check_chamfer(y, x[:, :140])


@given(batches(8))
def test_the_most_dimensions_that_a_curve_follows(pair):
    x, y, x_lengths, y_lengths = pair
    assert_same(fw.PointIndex(y, lengths=y_lengths).query(x, lengths=x_lengths), nearest(x, y, 1, *pair[2:]))


@pytest.mark.kernels
def test_the_lowest_index_wins_on_a_shifted_grid():
    grid = torch.cartesian_prod(*[torch.arange(11.0)] * 3)[torch.randperm(11**3)][None]
    check_chamfer(grid, grid + 0.5)
    assert_same(fw.knn(grid + 0.5, grid, 5), nearest(grid + 0.5, grid, 5))


def far_point(cloud):
    return cloud.index_fill(0, torch.tensor([7]), 1e9)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "shape",
    [
        lambda cloud: cloud,
        lambda cloud: cloud[:, :1] * torch.tensor([1.0, 2, -3]),
        lambda cloud: cloud * torch.tensor([1.0, 0, 1]),
        far_point,
    ],
    ids=["cube", "line", "plane", "outlier"],
)
def test_200_000_points_against_scipy(shape):
    x, y = shape(torch.rand(200_000, 3)), shape(torch.rand(200_000, 3))
    got = fw.chamfer(x, y)
    some = torch.arange(7, len(x), 20)
    for queries, targets, distances, indices in ((x, y, got.dist1, got.idx1), (y, x, got.dist2, got.idx2)):
        tree = cKDTree(targets.numpy(), balanced_tree=False)
        np.testing.assert_allclose(distances[some].sqrt(), tree.query(queries[some].numpy())[0], rtol=1e-6)
        torch.testing.assert_close(distances, (queries - targets[indices]).square().sum(1), rtol=1e-6, atol=0)


def test_200_000_copies_of_one_point():
    copies = torch.full((200_000, 3), 0.3)
    assert not any(result.any() for result in fw.chamfer(copies, copies.clone()))
    assert (fw.knn(copies, copies, 4).idx == torch.arange(4)).all()


def test_a_blob_at_the_centre_of_a_sphere():
    sphere = torch.nn.functional.normalize(torch.randn(1, 1500, 3), dim=-1)
    check_chamfer(1e-4 * torch.randn(1, 1500, 3), sphere)
    collapsed = 1e-4 * torch.randint(2, (1, 1500, 3))
    check_chamfer(collapsed, sphere)
    torch.testing.assert_close(fw.pairwise_chamfer(collapsed, sphere)[0, 0], fw.chamfer_distance(collapsed, sphere))


@pytest.mark.kernels
@pytest.mark.parametrize("queries", [1, 50, 5000])
def test_few_queries_of_a_deep_tree(queries):
    x, y = torch.rand(queries, 3), torch.rand(70_000, 3)
    expected = cKDTree(y.numpy()).query(x.numpy(), 8)[0]
    np.testing.assert_allclose(fw.PointIndex(y).query(x, 8).dist.sqrt(), expected, rtol=1e-6)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(1, 70_000), (3, 4000), (40, 150)])
def test_threads_change_no_bit(shape, set_threads):
    x, y = (torch.randint(40, (*shape, 3)) / 7 for _ in range(2))
    weights = torch.randn(shape)

    def weighted(x, y):
        dist1, dist2, *_ = fw.chamfer(x, y)
        return ((dist1 + dist2) * weights).sum()

    results = []
    for count in (1, 2, 3):
        set_threads(count)
        results.append([*fw.chamfer(x, y), *fw.PointIndex(y).query(x, 4), *gradients(weighted, x, y)])
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])
