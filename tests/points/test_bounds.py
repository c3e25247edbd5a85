"""No kernel reads or writes outside its arrays, whatever is left over after the last whole packet, leaf or node."""

import pytest
import torch

import fusewright as fw
from fusewright.points import cpu
from fusewright.points.cpu.strategy import Choice
from tests.guarded import SIDES, guarded, guarded_allocations
from tests.points.oracle import assert_same, nearest

pytestmark = pytest.mark.kernels

SIZES = [*range(1, 35), 255, 256, 257, 271, 273, 4095, 4097]


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("strategy", ["single", "sort", "scan", "screen", "trees"])
def test_every_tail(strategy, side, monkeypatch, set_threads):
    monkeypatch.setattr(cpu, "choose", lambda *call: Choice(strategy, call[-1]))
    for size in SIZES:
        set_threads(1 + size % 3)
        batch, k = 1 + size % 2, 2 + size % 19
        x, y = (guarded(torch.rand(batch, count, 3), side) for count in (size, 36 - size % 35))
        lengths = guarded(torch.randint(size + 1, (batch,)), side)
        with guarded_allocations(side):
            both, some = fw.chamfer(x, y), fw.knn(y, x, k, y_lengths=lengths)
            indexed = fw.PointIndex(x).query(y, k)
        assert_same((both.dist1[..., None], both.idx1[..., None]), nearest(x, y, 1))
        assert_same((both.dist2[..., None], both.idx2[..., None]), nearest(y, x, 1))
        assert_same(some, nearest(y, x, k, None, lengths))
        assert_same(indexed, nearest(y, x, k))


@pytest.mark.parametrize("side", SIDES)
def test_every_tail_of_many_coordinates(side, monkeypatch):
    monkeypatch.setattr(cpu, "choose", lambda *call: Choice("screen", call[-1]))
    for dims in range(1, 67):
        x, y = (guarded(torch.rand(1, count, dims), side) for count in (1 + dims % 7, 70 - dims))
        with guarded_allocations(side):
            found = fw.knn(x, y, 3)
        assert_same(found, nearest(x, y, 3))


@pytest.mark.parametrize("side", SIDES)
def test_gradients_and_all_pairs(side):
    def results(x, y):
        matrix = fw.pairwise_chamfer(x.detach(), y.detach())
        return matrix, *torch.autograd.grad(fw.chamfer_distance(x, y), (x, y))

    for size in SIZES:
        clouds = [torch.rand(2, count, 3, requires_grad=True) for count in (size, 36 - size % 35)]
        expected = results(*clouds)
        with guarded_allocations(side):
            found = results(*(guarded(cloud, side) for cloud in clouds))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_more_points_than_an_index_can_name():
    x, vast = torch.zeros(1, 3), torch.zeros(1, 3).expand(2**31 - 1, 3)
    for call in (fw.chamfer, fw.chamfer_distance, fw.cloud_metrics, lambda x, y: fw.knn(x, y, 1)):
        with pytest.raises(ValueError, match="at most 2,147,483,646 points"):
            call(x, vast)
    with pytest.raises(ValueError, match="at most"):
        fw.PointIndex(vast)
    with pytest.raises(ValueError, match="at most"):
        fw.pairwise_chamfer([x], [vast])
