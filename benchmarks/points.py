"""Nearest neighbours against their peers."""

import itertools
import statistics
from functools import partial

import faiss
import numpy as np
import torch

import fusewright as fw
from benchmarks import point_peers as peers
from benchmarks import point_shapes as shapes
from benchmarks.harness import THREADS, Race, duration, header, main, peak_bytes, ratio
from benchmarks.point_peers import SPIN_SECONDS, Answer, threads

_LARGE = 1_000_000  # points from which only the winner of the heats is raced, and for fewer rounds
_TREE_DIMS = 16  # beyond this the peers' trees are hopeless
_CDIST_PAIRS = 8192**2  # above this one matrix is 256 MB, and cdist has lost long before
_BATCHED_PAIRS = 512**2  # up to here one call for the whole batch may beat a loop over its clouds


def _searches(x, y):
    return list(zip(x.numpy(), y.numpy(), strict=True))


def _races(x, y, k):
    """One for each thread count. `k` of None is Chamfer's two directions."""
    searches = _searches(x, y) if k else _searches(x, y) + _searches(y, x)
    large = x.shape[1] >= _LARGE
    for count in THREADS:
        with threads(count):
            calls = {"ours": lambda: Answer(fw.knn(x, y, k)[:1] if k else fw.chamfer(x, y)[:2], True)}
            if x.shape[2] <= _TREE_DIMS:
                for peer in peers.finalists(searches, k or 1, count, 1 if large else 2):
                    calls[peer.name] = partial(peer, searches, k or 1)
            if x.shape[1] * y.shape[1] <= _CDIST_PAIRS:
                calls["torch.cdist"] = partial(peers.cdist, x, y, k)
            if x.shape[1] * y.shape[1] <= _BATCHED_PAIRS and not k:
                calls["torch.cdist, batched"] = partial(peers.batched_cdist, x, y)
            race = Race(calls, peers.agree, seconds=0.5, least_rounds=2 if large else 3, rest=SPIN_SECONDS)
        yield race


def _cells(races):
    for race in races:
        yield duration(race.seconds())
        yield f"{ratio(race.speedup())} {race.fastest_peer}"


def _against_peers(x, y, k):
    return _cells(_races(x, y, k))


def chamfer_speed():
    yield header("clouds")
    work = {
        "32 × 2048 on surfaces": partial(shapes.surfaces, 32, 2048),
        "8 × 16,384 on surfaces": partial(shapes.surfaces, 8, 16384),
        "32 × 2048 in a cube": partial(shapes.cubes, 32, 2048),
        "1 × 1M on a surface": partial(shapes.surfaces, 1, 10**6),
        "a blob inside a sphere, 4096 each": partial(shapes.blob_in_sphere, 4096),
        "64 × 256 on surfaces": partial(shapes.surfaces, 64, 256),
        "1 × 64 on a surface": partial(shapes.surfaces, 1, 64),
        "the bunny pair, 40,000 each": shapes.bunnies,
        "a KITTI sweep, 115,000, moved": shapes.moved_sweep,
    }
    rows = []
    for name, make in work.items():
        rows.append(list(_races(*make(), None)))
        yield name, *_cells(rows[-1])
    means = (statistics.geometric_mean(race.speedup() for race in column) for column in zip(*rows, strict=True))
    yield "geometric mean", *(cell for mean in means for cell in ("", ratio(mean)))
    doubles = [cloud.double() for cloud in shapes.surfaces(1, 10**6)]
    yield "1 × 1M on a surface, float64", *_against_peers(*doubles, None)


def chamfer_hard_cases():
    yield header("clouds")
    work = {
        "two depth frames in scan order, 90,000 each": partial(shapes.range_images, 300),
        "32 × 2048, Gaussian": partial(shapes.gaussians, 32, 2048),
        "1 × 100,000, Gaussian": partial(shapes.gaussians, 1, 10**5),
    }
    for name, make in work.items():
        yield name, *_against_peers(*make(), None)


def _gradient(loss, x, y):
    return torch.autograd.grad(loss(x, y), x)[0]


def _gradients_agree(ours, theirs):
    """Nearly all of them: a peer may take the other of two neighbours that are equally near within its rounding."""
    assert torch.isclose(ours, theirs, rtol=1e-3, atol=1e-5 * ours.abs().max()).float().mean() > 0.99


def chamfer_training():
    yield header("clouds")
    for batch, points in ((32, 2048), (64, 256), (1, 64)):
        x, y = shapes.surfaces(batch, points)
        searches, races = _searches(x, y) + _searches(y, x), []
        x.requires_grad_()
        for count in THREADS:
            with threads(count):
                losses = {"ours": fw.chamfer_distance, "torch.cdist": partial(peers.loss, peers.cdist_matches)}
                for peer in peers.finalists(searches, 1, count, 2):
                    losses[peer.name] = partial(peers.loss, partial(peer.matches, searches))
                calls = {name: partial(_gradient, loss, x, y) for name, loss in losses.items()}
                races.append(Race(calls, _gradients_agree, seconds=0.5, least_rounds=3, rest=SPIN_SECONDS))
        yield f"{batch} × {points} on surfaces", *_cells(races)


def chamfer_error():
    yield "4096 points each, in a unit cube", "ours", "`torch.cdist`"
    for place, offset in (("at the origin", 0), ("100 away", 100), ("10,000 away", 10_000)):
        x, y = (cloud + offset for cloud in shapes.cubes(1, 4096))
        exact = torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist").amin(2).square()
        found = fw.chamfer(x, y).dist1, torch.cdist(x, y).amin(2).square()
        yield place, *(f"{(squares - exact).abs().max() / exact.max():.1e}" for squares in found)


def knn_speed():
    yield header("points", "k")
    for points in (10**5, 10**6):
        for k in (8, 32):
            yield [f"{points:,} on a surface", k, *_against_peers(*shapes.surfaces(1, points), k)]
    yield ["100,000 in a cube", 32, *_against_peers(*shapes.cubes(1, 10**5), 32)]
    yield ["8 × 1024 in 64 dimensions", 20, *_against_peers(*torch.randn(2, 8, 1024, 64), 20)]


def index_speed():
    """Each call takes the next queries, so that no contender finds its leaves still in the cache."""

    def cycling(search, batches):
        turns = itertools.cycle(batches)
        return lambda: search(next(turns))

    yield header("queries")
    x, y = (cloud[0] for cloud in shapes.surfaces(1, 200_000))
    index, trees = fw.PointIndex(y), {leaf: peers.KDTree(y.numpy(), leaf) for leaf in peers.LEAF_SIZES}
    for size in (1, 16, 256):
        batches, races = x[: 256 * 200].split(size), []
        for count in THREADS:
            calls = {"ours": cycling(index.query, batches)}
            for leaf, tree in trees.items():
                search = partial(tree.query, sqr_dists=True)
                calls[f"pykdtree, leaves of {leaf}"] = cycling(search, [batch.numpy() for batch in batches])
            with threads(count):
                agree = lambda ours, theirs: np.testing.assert_allclose(ours.dist[:, 0], theirs[0], rtol=1e-5)  # noqa: E731
                races.append(Race(calls, agree, seconds=0.5, rest=SPIN_SECONDS))
        yield size, *_cells(races)


def _with_faiss(x, y, k):
    return Answer([torch.from_numpy(faiss.knn(x[0].numpy(), y[0].numpy(), k)[0])], True)


def knn_hard_cases():
    yield header("points", "k")
    for features in (5, 6, 13):
        x, y = (shapes.with_features(cloud, features) for cloud in shapes.surfaces(1, 50_000))
        yield f"50,000 on a surface, in {3 + features} coordinates", 1, *_against_peers(x, y, 1)
    cloud = shapes.surface(1, 10_000)
    yield "10,000 on a surface, against themselves", 256, *_against_peers(cloud, cloud, 256)
    for dims in (256, 768):
        x, y = torch.randn(2, 1, 2048, dims) / dims**0.5
        calls = {"ours": lambda x=x, y=y: Answer(fw.knn(x, y, 10)[:1], True), "faiss": partial(_with_faiss, x, y, 10)}
        calls["torch.cdist"], races = partial(peers.cdist, x, y, 10), []
        for count in THREADS:
            with threads(count):
                races.append(Race(calls, peers.agree, seconds=0.5, rest=SPIN_SECONDS))
        yield f"2048 Gaussian, in {dims} coordinates", 10, *_cells(races)


def pairwise_speed():
    """The peers compute one row in twenty, on trees that are already built, and their time is scaled up."""
    yield header("clouds")
    xs, ys, step = shapes.surface(100, 2048), shapes.surface(100, 2048), 20
    rows = xs[::step].contiguous()
    searches = [(rows.flatten(0, 1).numpy(), y) for y in ys.numpy()]
    searches += [(ys.flatten(0, 1).numpy(), x) for x in rows.numpy()]

    def agree(matrix, answer):
        there, back = answer.squares().reshape(2, -1, 2048).mean(2)
        np.testing.assert_allclose(there.reshape(len(ys), -1).T + back.reshape(-1, len(ys)), matrix[::step], rtol=1e-5)

    cells = []
    for count in THREADS:
        with threads(count):
            calls = {"ours": partial(fw.pairwise_chamfer, xs, ys)}
            for peer in peers.finalists(searches, 1, count, 2, built=True):
                calls[peer.name] = partial(peer, searches, 1, peer.trees(searches))
            race = Race(calls, agree, least_rounds=2, rest=SPIN_SECONDS)
        cells += [duration(race.seconds()), f"{ratio(race.speedup() * step)} {race.fastest_peer}"]
    yield ["100 against 100, of 2048 each", *cells]


def awkward_clouds():
    yield ["200,000 points each", *(f"time against two cubes', {count} thread{'s' * (count > 1)}" for count in THREADS)]
    work = {"ours": shapes.cubes(1, 200_000), **shapes.awkward(200_000)}
    races = []
    for count in THREADS:
        with threads(count):
            calls = {name: partial(fw.chamfer, *pair) for name, pair in work.items()}
            races.append(Race(calls, lambda *_: None))  # the inputs differ; the tests check these answers
    for name in races[0].peers:
        yield [name, *(f"{race.speedup(name):.2f}×" for race in races)]


def _prepare_chamfer(count, batch, points):
    torch.set_num_threads(count)
    fw.chamfer(*shapes.cubes(1, 5000))
    return partial(fw.chamfer, *shapes.surfaces(batch, points))


def chamfer_memory():
    yield ["clouds", "beyond the inputs", "bytes a point"]
    for batch, points in ((32, 2048), (8, 16384), (1, 40_000), (1, 10**6), (1, 30 * 10**6)):
        peak = peak_bytes(_prepare_chamfer, max(THREADS), batch, points)
        yield [f"{batch} × {points:,}", f"{peak / 1e6:,.1f} MB", round(peak / (2 * batch * points))]


def chamfer_scaling():
    yield ["threads", "3M against 3M", "30M against 30M", "time for a point, 30M over 3M"]
    calls = {points: partial(fw.chamfer, *shapes.surfaces(1, points)) for points in (3 * 10**6, 30 * 10**6)}
    for count in THREADS:
        with threads(count):
            race = Race(calls, lambda *_: None, least_rounds=1)
        yield [count, *(duration(race.seconds(points)) for points in calls), f"{race.speedup() / 10:.2f}×"]


if __name__ == "__main__":
    main(
        chamfer_speed,
        chamfer_hard_cases,
        chamfer_training,
        chamfer_error,
        knn_speed,
        knn_hard_cases,
        index_speed,
        pairwise_speed,
        awkward_clouds,
        chamfer_memory,
        chamfer_scaling,
    )
