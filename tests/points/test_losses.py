"""Conventions, gradients and errors of `chamfer` and `chamfer_distance`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import inf, nan, tensor

import fusewright as fw
from fusewright.points import cpu
from tests.points import oracle
from tests.points.oracle import assert_same, gradients

BOTH_STRATEGIES = pytest.mark.parametrize("size", [20, 400], ids=["scan", "tree"])


def test_an_exact_match_that_is_not_first():
    got = fw.chamfer(tensor([[1.0, 1, 1]]), tensor([[2.0, 2, 2], [1, 1, 1]]))
    assert_same(got, (tensor([0.0]), tensor([3.0, 0]), tensor([1]), tensor([0, 0])))


def test_large_coordinates_do_not_cancel():
    assert fw.chamfer_distance(tensor([[512695.0]]), tensor([[512804.0]]), squared=False, one_way=True) == 109


@BOTH_STRATEGIES
@pytest.mark.parametrize("squared", [True, False])
def test_a_cloud_against_itself(size, squared):
    x = (1000 * torch.randn(2, size, 3)).requires_grad_()
    loss = fw.chamfer_distance(x, x, squared=squared)
    loss.backward()
    assert loss == 0
    assert_same(x.grad, torch.zeros_like(x))


def test_conventions_on_two_points():
    x, y = tensor([[0.0, 0]]), tensor([[3.0, 0]])
    assert fw.chamfer_distance(x, y) == 18
    assert fw.chamfer_distance(x, y, one_way=True) == 9
    assert fw.chamfer_distance(x, y, squared=False) == 6


@pytest.mark.parametrize("one_way", [False, True])
@pytest.mark.parametrize("batch_reduction", ["mean", "sum", None])
@pytest.mark.parametrize("point_reduction", ["mean", "sum", "max"])
@pytest.mark.parametrize(("norm", "squared"), [(2, True), (2, False), (1, True), (1, False)])
def test_reductions_and_their_gradients(norm, squared, point_reduction, batch_reduction, one_way):
    x, y, x_lengths, y_lengths = torch.randn(3, 9, 3), torch.randn(3, 12, 3), [9, 4, 1], [5, 12, 7]
    settings = {"point_reduction": point_reduction, "batch_reduction": batch_reduction, "one_way": one_way}

    def ours(x, y):
        return fw.chamfer_distance(
            x, y, x_lengths=x_lengths, y_lengths=y_lengths, norm=norm, squared=squared, **settings
        )

    def by_hand(x, y):
        losses = []
        for a, b, n, m in zip(x, y, x_lengths, y_lengths, strict=True):
            table = oracle.table(a[:n], b[:m], norm) ** (0.5 if norm == 2 and not squared else 1)
            ways = torch.stack([getattr(table.amin(axis), point_reduction)() for axis in (1, 0)[: 2 - one_way]])
            losses.append(ways.max() if point_reduction == "max" else ways.sum())
        return getattr(torch.stack(losses), batch_reduction or "clone")()

    torch.testing.assert_close(ours(x, y), by_hand(x, y))
    weights = torch.rand_like(ours(x, y))
    torch.testing.assert_close(*(gradients(lambda *xy, f=f: (f(*xy) * weights).sum(), x, y) for f in (ours, by_hand)))


def test_no_point_reduction():
    x, y = torch.randn(7, 3), torch.randn(5, 3)
    table = oracle.table(x, y)
    torch.testing.assert_close(fw.chamfer_distance(x, y, point_reduction=None), (table.amin(1), table.amin(0)))
    torch.testing.assert_close(fw.chamfer_distance(x, y, point_reduction=None, one_way=True), table.amin(1))
    assert fw.chamfer_distance(x, y, batch_reduction=None).shape == ()


@pytest.mark.kernels
@given(st.integers(1, 3), st.integers(1, 300), st.integers(1, 300), st.integers(0, 999))
def test_gradients_equal_autograds(batch, n, m, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(batch, n, 3), torch.randn(batch, m, 3)
    torch.testing.assert_close(gradients(fw.chamfer_distance, x, y), gradients(oracle.loss, x, y))


@BOTH_STRATEGIES
def test_views_give_the_bits_of_copies(size):
    y = torch.randn(2, size, 3)
    views = [torch.randn(2, 3, size).mT, torch.randn(2, 2 * size + 1, 6)[:, 1::2, ::2], y[:1].expand(2, -1, -1) + 0.5]
    for view in [*views, torch.randn(1, size, 3).expand(2, -1, -1), torch.randn(2, size, 1).expand(-1, -1, 3)]:
        assert_same(fw.chamfer(view, y), fw.chamfer(view.contiguous(), y))
        assert_same(*(gradients(fw.chamfer_distance, y, cloud) for cloud in (view, view.contiguous())))


@pytest.mark.parametrize(
    ("x_dtype", "y_dtype", "wide"),
    [
        (torch.float32, torch.float64, torch.float64),
        (torch.float16, torch.float32, torch.float32),
        (torch.float16, torch.bfloat16, torch.float32),
    ],
)
def test_mixed_dtypes_use_the_wider_arithmetic(x_dtype, y_dtype, wide):
    x, y = torch.randn(30, 3, dtype=x_dtype), torch.randn(20, 3, dtype=y_dtype)
    with torch.autocast("cpu"):
        torch.testing.assert_close(fw.chamfer_distance(x, y), oracle.loss(x.to(wide), y.to(wide)))
    expected = gradients(oracle.loss, x.to(wide), y.to(wide))
    torch.testing.assert_close(gradients(fw.chamfer_distance, x, y), (expected[0].to(x_dtype), expected[1].to(y_dtype)))


def test_float16_clouds_300_apart():
    x, y = torch.zeros(4, 3, dtype=torch.float16), tensor([[300, 0, 0]], dtype=torch.float16)
    assert_same(fw.chamfer(x, y).dist1, torch.full((4,), 90000.0))


@BOTH_STRATEGIES
def test_padding_has_no_effect(size):
    x, y = torch.randn(1, size, 3), torch.randn(1, size, 3)
    garbage = tensor([nan, inf, 0, 1e30])[None, :, None].expand(1, 4, 3)
    padded, lengths = (
        (torch.cat([x, garbage], 1), torch.cat([y, garbage], 1)),
        {"x_lengths": [size], "y_lengths": [size]},
    )

    def pad(results, values):
        return [
            torch.cat([result, torch.full_like(result[:, :4], value)], 1)
            for result, value in zip(results, values, strict=True)
        ]

    assert_same(fw.chamfer(*padded, **lengths), pad(fw.chamfer(x, y), (0, 0, -1, -1)))
    for options in ({}, {"squared": False}, {"one_way": True}):
        got = gradients(lambda x, y, options=options: fw.chamfer_distance(x, y, **lengths, **options), *padded)
        expected = gradients(lambda x, y, options=options: fw.chamfer_distance(x, y, **options), x, y)
        torch.testing.assert_close(got, pad(expected, (0, 0)))


@BOTH_STRATEGIES
@pytest.mark.parametrize("squared", [True, False])
def test_points_with_nothing_to_match(size, squared):
    x, y = torch.randn(1, size, 3), torch.randn(1, size, 3)
    got = fw.chamfer(x, y, y_lengths=[0])
    assert (got.dist1 == inf).all()
    assert (got.idx1 == -1).all()
    for found in gradients(lambda x, y: fw.chamfer_distance(x, y, y_lengths=[0], squared=squared), x, y):
        assert_same(found, torch.zeros_like(x))
    assert fw.chamfer_distance(x, y, x_lengths=[0], one_way=True) == 0
    assert fw.chamfer_distance(x[:, :0], y, one_way=True) == 0
    assert fw.chamfer_distance(x[:0], y[:0]) == 0


@BOTH_STRATEGIES
@pytest.mark.parametrize("flaw", [nan, inf, -inf])
@pytest.mark.parametrize("squared", [True, False])
def test_a_non_finite_point_stays_visible_and_alone(size, flaw, squared):
    clean, y = torch.randn(2, size, 3), torch.randn(2, size, 3)
    x = clean.clone()
    x[0, 5, 1] = flaw
    got = fw.chamfer(x, y)
    assert got.dist1.isnan().nonzero().tolist() == [[0, 5]]
    assert got.idx1[0, 5] == -1
    assert got.dist2.isfinite().all()
    assert (got.idx2[0] != 5).all()
    for one_way in (False, True):
        for reduction in ("mean", "sum", "max"):

            def loss(x, y, one_way=one_way, reduction=reduction):
                options = {"one_way": one_way, "squared": squared, "point_reduction": reduction}
                return fw.chamfer_distance(x, y, batch_reduction=None, **options)

            assert_same(loss(x, y), torch.stack([tensor(nan), loss(clean, y)[1]]))
            assert_same(loss(y, x), torch.stack([tensor(nan), loss(y, clean)[1]]))
    x_grad, y_grad = gradients(lambda x, y: fw.chamfer_distance(x, y, squared=squared), x, y)
    assert x_grad.isnan().nonzero().tolist() == [[0, 5, 0], [0, 5, 1], [0, 5, 2]]
    assert y_grad.isfinite().all()


@BOTH_STRATEGIES
def test_squares_that_overflow_keep_valid_indices(size):
    got = fw.chamfer(1e20 * (1 + torch.rand(size, 3)), -1e20 * (1 + torch.rand(size, 3)))
    assert_same(got, (*[torch.full((size,), inf)] * 2, *[torch.zeros(size, dtype=torch.int64)] * 2))


def test_no_work_is_done_for_unused_gradients(monkeypatch):
    launches, differentiate = [], cpu.plan_gradients
    monkeypatch.setattr(cpu, "plan_gradients", lambda *call: (launches.append(call), differentiate(*call)))
    x, y = torch.randn(2, 30, 3), torch.randn(2, 20, 3)
    got = gradients(lambda x: fw.chamfer(x, y).dist1.sum(), x)
    torch.testing.assert_close(got, gradients(lambda x: oracle.table(x, y).amin(2).sum(), x))
    ((_, _, y_side, *_),) = launches
    assert y_side.gradient.numel() == y_side.grads.numel() == 0
    got = gradients(lambda y: fw.chamfer(x, y).dist1.sum(), y)
    torch.testing.assert_close(got, gradients(lambda y: oracle.table(x, y).amin(2).sum(), y))


X = torch.zeros(2, 5, 3)


@pytest.mark.parametrize(
    ("x", "y", "options", "error", "message"),
    [
        (X.mT, X, {}, ValueError, r"5 coordinates and y has 3: got \(2, 3, 5\) and \(2, 5, 3\).*transpose x"),
        (X, X.mT, {}, ValueError, r"3 coordinates and y has 5.*transpose y"),
        (X, X[:1], {}, ValueError, r"batch of 2 clouds and y of 1: got \(2, 5, 3\) and \(1, 5, 3\)"),
        (X, X.long(), {}, TypeError, r"y has dtype torch.int64.*\(2, 5, 3\) and \(2, 5, 3\)"),
        (X, X.to("meta"), {}, ValueError, r"x is on cpu and y is on meta: got \(2, 5, 3\) and \(2, 5, 3\)"),
        (X[0], X, {}, ValueError, r"must both be.*\(5, 3\) and \(2, 5, 3\)"),
        (X[..., :0], X[..., :0], {}, ValueError, "at least one coordinate"),
        (X.numpy(), X, {}, TypeError, "x must be a tensor: got ndarray"),
        (X, X.to_sparse(), {}, TypeError, "y must be a dense tensor"),
        (X, X, {"x_lengths": [5, -1]}, ValueError, r"x_lengths\[1\] is -1"),
        (X, X, {"y_lengths": tensor([6, 0])}, ValueError, r"y_lengths\[0\] is 6.*padded size, 5"),
        (X, X, {"y_lengths": [1]}, ValueError, "one length for each cloud"),
        (X, X, {"y_lengths": [1.0, 2.0]}, TypeError, "must hold integers"),
        (X, X, {"norm": 3}, ValueError, "norm must be"),
        (X, X, {"point_reduction": "min"}, ValueError, "point_reduction must be"),
        (X, X, {"batch_reduction": "none"}, ValueError, "batch_reduction must be"),
    ],
)
def test_errors_name_their_cause(x, y, options, error, message):
    for one_way in (False, True):
        with pytest.raises(error, match=message):
            fw.chamfer_distance(x, y, one_way=one_way, **options)
