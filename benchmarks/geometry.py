"""Sampling, ball query, matching and the distance to a mesh, against their peers."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import fpsample
import igl
import numpy as np
import ot
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import fusewright as fw
from benchmarks import point_peers as peers
from benchmarks import point_shapes as shapes
from benchmarks.harness import THREADS, Race, duration, header, main, ratio

_BALL = 32  # points wanted from each
_TOLERANCE = 1e-3


def _against(ours, field, agree, rounds=3):
    """`field(threads)` gives `(library, call)` for every setting. Each library's best is raced."""
    for count in THREADS:
        with peers.threads(count):
            calls = {"ours": ours, **peers.best_settings(field(count))}
            race = Race(calls, agree, seconds=0.3, least_rounds=rounds, rest=peers.SPIN_SECONDS)
        yield duration(race.seconds())
        yield f"{ratio(race.speedup())} {race.fastest_peer}"


def _samplers(clouds, k, count):
    depth = int(math.log2(clouds.shape[1]))
    for height in range(max(2, depth - 10), depth - 5):  # buckets of about 64 to 1024 points
        sample = partial(fpsample.bucket_fps_kdline_sampling, n_samples=k, h=height, start_idx=0)
        for workers in {1, min(count, len(clouds))}:
            yield "fpsample", partial(peers.each, workers, sample, clouds.numpy())


def _same_cover(clouds, _, theirs):
    """fpsample starts from a point of its own, and may round a near tie the other way. So compare the widest gaps."""
    theirs = torch.from_numpy(np.stack(theirs).astype(np.int64))
    ours = fw.farthest_points(clouds, theirs.shape[1], start=theirs[:, 0])
    gaps = (fw.knn(clouds, clouds.take_along_dim(own[..., None], 1), 1).dist.amax(1) for own in (ours, theirs))
    torch.testing.assert_close(*gaps, rtol=0.01, atol=0)


def sampling_speed():
    yield header("clouds", "sample")
    for batch, points, k in ((32, 2048, 512), (1, 16_384, 2048), (1, 200_000, 20_000)):
        for name, clouds in (
            ("on a surface", shapes.surface(batch, points)),
            ("in a cube", torch.rand(batch, points, 3)),
        ):
            ours, agree = partial(fw.farthest_points, clouds, k), partial(_same_cover, clouds)
            yield f"{batch} × {points:,} {name}", f"{k:,}", *_against(ours, partial(_samplers, clouds, k), agree)


def _ball_finders(x, y, radius, count):
    def find(name, leaf, workers, pair):
        library = peers.LIBRARIES[name]
        return library.ball(library.build(pair[1], leaf), pair[0], radius, _BALL, workers)

    def answer(name, leaf, spread):
        pairs = zip(x.numpy(), y.numpy(), strict=True)
        found = peers.each(count if spread else 1, partial(find, name, leaf, 1 if spread else count), pairs)
        return peers.Answer(found, peers.LIBRARIES[name].squared)

    for name in peers.LIBRARIES:
        for leaf in peers.LEAF_SIZES:
            for spread in {False, count > 1 and len(x) > 1}:
                yield name, partial(answer, name, leaf, spread)


def _same_balls(radius, ours, theirs):
    """Each library fills the empty places in its own way."""
    found = theirs.squares()
    found = np.where((found >= 0) & (found < radius**2), found, radius**2)
    np.testing.assert_allclose(found, ours.dist.flatten().clamp(max=radius**2), rtol=1e-4)


def ball_query_speed():
    yield header("centres", "radius", "points in a ball")
    for batch, queries, points, radii in ((32, 512, 2048, (0.1, 0.2, 0.4)), (1, 100_000, 10**6, (0.01,))):
        y = shapes.sphere(batch, points)
        x = y[:, :queries].contiguous()
        for radius in radii:
            ours, field = partial(fw.ball_query, x, y, radius, _BALL), partial(_ball_finders, x, y, radius)
            cells = _against(ours, field, partial(_same_balls, radius), rounds=3 if batch > 1 else 2)
            work = f"{batch} × {queries:,} in {points:,}", radius, round(points * radius**2 / 4)
            yield *work, *cells


def _with_pot(pair):
    return ot.emd2([], [], cdist(*pair), numItermax=10**9)


def _with_scipy(pair):
    costs = cdist(*pair)
    return costs[linear_sum_assignment(costs)].mean()


def _matchers(x, y, count):
    pairs = list(zip(x.numpy(), y.numpy(), strict=True))
    return [
        (name, partial(peers.each, count, solve, pairs)) for name, solve in (("POT", _with_pot), ("SciPy", _with_scipy))
    ]


def _within_tolerance(ours, least):
    excess = ours.dist.double().mean(1).numpy() / least - 1
    assert ((excess > -1e-6) & (excess < _TOLERANCE)).all(), excess


def emd_speed():
    yield header("two pairs of", "shapes")
    for points in (1024, 2048):
        work = {
            "like: two samples of a surface": shapes.surfaces(2, points),
            "unlike: a surface and a cube": (shapes.surface(2, points), torch.rand(2, points, 3) * 2 - 1),
        }
        for name, (x, y) in work.items():
            ours = partial(fw.emd, x, y, tolerance=_TOLERANCE)
            yield points, name, *_against(ours, partial(_matchers, x, y), _within_tolerance, rounds=2)


def _mesh_races(count):
    torch.manual_seed(0)
    vertices, faces = shapes.bumpy_torus(200)
    on_it = (vertices[faces[torch.randint(len(faces), (200_000,))]] * torch.rand(200_000, 3, 1).softmax(1)).sum(1)
    cells = {}
    for name, points in (
        ("near: within about 0.01", on_it + 0.005 * torch.randn_like(on_it)),
        ("far: all over a cube of side 6", 6 * torch.rand_like(on_it) - 3),
    ):
        calls = {
            "ours": partial(fw.mesh_distance, points, vertices, faces),
            "libigl": partial(
                igl.point_mesh_squared_distance, points.double().numpy(), vertices.double().numpy(), faces.numpy()
            ),
        }
        with peers.threads(count):
            race = Race(calls, lambda a, b: np.testing.assert_allclose(a.dist, b[0], 1e-5, 1e-12), 0, least_rounds=2)
        cells[name] = duration(race.seconds()), f"{ratio(race.speedup())} libigl"
    return cells


def mesh_speed():
    yield header("200,000 points, 80,000 triangles")
    columns = []
    for count in THREADS:  # libigl reads its thread count once in a process
        spawn = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, IGL_NUM_THREADS=str(count)), ProcessPoolExecutor(1, spawn) as pool:
            columns.append(pool.submit(_mesh_races, count).result())
    for name in columns[0]:
        yield name, *(cell for column in columns for cell in column[name])


if __name__ == "__main__":
    main(sampling_speed, ball_query_speed, emd_speed, mesh_speed)
