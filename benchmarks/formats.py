"""File reading against its peers."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import plyfile
import torch

import fusewright as fw
from benchmarks.harness import THREADS, Race, duration, header, main, ratio, threads
from benchmarks.outside import shared_file


def _race(path, peer, read):
    cells = []
    for count in THREADS:
        with threads(count):
            calls = {"ours": partial(fw.read_points, path), peer: partial(read, path)}
            race = Race(calls, lambda a, b: np.testing.assert_array_equal(a.numpy(), b), least_rounds=9)
        cells += [duration(race.seconds()), ratio(race.speedup())]
    return cells


def _read_with_plyfile(path):
    vertices = plyfile.PlyData.read(path)["vertex"]
    return np.stack([vertices[axis] for axis in "xyz"], axis=1)


def reading_speed():
    yield header("5M points", "peer")
    points = 100 * torch.rand(5 * 10**6, 3).numpy()
    with tempfile.TemporaryDirectory() as folder:
        ply, xyz = Path(folder, "cloud.ply"), Path(folder, "cloud.xyz")
        plyfile.PlyData([plyfile.PlyElement.describe(points.view([(a, "<f4") for a in "xyz"])[:, 0], "vertex")]).write(
            ply
        )
        xyz.write_text("".join(map("{:.6f} {:.6f} {:.6f}\n".format, *points.T.tolist())))
        for name, path, peer, read in (
            ("binary PLY", ply, "plyfile", _read_with_plyfile),
            ("text XYZ", xyz, "numpy.loadtxt", np.loadtxt),
        ):
            yield [name, peer, *_race(path, peer, read)]


def compressed_pcd_speed():
    import open3d  # the other table runs where this has no wheel

    def with_arrays(path):
        return np.asarray(open3d.io.read_point_cloud(str(path), remove_nan_points=True).points)

    def with_tensors(path):
        return open3d.t.io.read_point_cloud(str(path)).remove_non_finite_points()[0].point.positions.numpy()

    yield header("compressed PCD", "peer")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        lidar = Path(folder, "lidar.pcd")
        sweep = open3d.core.Tensor(fw.read_points(shared_file("clouds/000000.bin")).numpy())
        open3d.t.io.write_point_cloud(str(lidar), open3d.t.geometry.PointCloud(sweep), compressed=True)
        stereo = shared_file("clouds/table_scene_mug_stereo_textured.pcd")
        for name, path in (("640 × 480 stereo, a third not finite", stereo), ("a KITTI sweep", lidar)):
            for peer, read in (("open3d.io", with_arrays), ("open3d.t.io", with_tensors)):
                yield [name, peer, *_race(path, peer, read)]


if __name__ == "__main__":
    main(reading_speed, compressed_pcd_speed)
