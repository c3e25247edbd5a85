import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from fusewright.formats import SUFFIXES, read_geometry, read_mesh, read_points
from tests.formats import samples
from tests.formats.samples import FILES, POINTS, TRIANGLES, UTM
from tests.outside import cloud_file, expected

FLOAT32 = {"text.ply", "little.ply", "text.pcd", "binary.pcd", "compressed.pcd", "binary.stl", "house.bin", "house.glb"}


def test_every_suffix_has_a_sample():
    assert {Path(name).suffix for name in FILES} == SUFFIXES


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_house(save, name):
    path = save(name.upper(), FILES[name])
    points, geometry = read_points(str(path)), read_geometry(path)
    assert points.tolist() == (POINTS[TRIANGLES].reshape(-1, 3) if name.endswith("stl") else POINTS).tolist()
    assert points.dtype == (torch.float32 if name in FLOAT32 else torch.float64)
    assert points.is_contiguous()
    assert torch.equal(geometry.points, points)
    assert geometry.triangles.dtype == torch.int64
    if name.endswith(("ply", "obj", "off", "stl", "glb")):
        assert points[geometry.triangles].tolist() == POINTS[TRIANGLES].tolist()
        mesh = read_mesh(path)
        assert torch.equal(mesh.vertices, points)
        assert torch.equal(mesh.faces, geometry.triangles)
    else:
        with pytest.raises(ValueError, match="has 5 points but no faces"):
            read_mesh(path)
        assert geometry.triangles.shape == (0, 3)
    points += 1
    assert path.read_bytes() == FILES[name]


def test_real_files_match_other_readers():
    for name, facts in expected()["files"].items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            points = read_points(cloud_file(name)).double().numpy()
            assert np.array_equal(read_geometry(cloud_file(name)).points, points), name
        assert len(points) == facts["points"], name
        assert [f"dropped {facts['non_finite']} of" in str(w.message) for w in caught] == [True] * 2 * bool(
            facts["non_finite"]
        )
        for statistic in ("min", "max", "mean"):
            found = getattr(points, statistic)(axis=0)
            np.testing.assert_allclose(found, facts[statistic], rtol=1e-12, atol=1e-15, err_msg=name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("double.ply", samples.ply(kind="double", points=POINTS + UTM)),
        ("declared-float.ply", samples.ply("ascii", "float", points=POINTS + UTM)),
        ("double.pcd", samples.pcd("binary_compressed", 8, POINTS + UTM)),
        ("declared-float.pcd", samples.pcd("ascii", 4, POINTS + UTM)),
        ("survey.laz", samples.las(compress=True, points=POINTS + UTM)),
        ("survey.xyz", samples.table(POINTS + UTM)),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_georeferenced_points_keep_their_precision(save, name, content):
    np.testing.assert_allclose(read_points(save(name, content)), POINTS + UTM, rtol=0, atol=1e-8)


def test_large_numbers_printed_from_float32_stay_float32(save):
    stored = (POINTS * 1000.3 + UTM).astype(np.float32)
    shortest = np.array([[float(str(value)) for value in point] for point in stored])
    points = read_points(save("far.ply", samples.ply("ascii", points=shortest)))
    assert points.dtype == torch.float32
    assert np.array_equal(points, stored)


def test_non_finite_points_go_with_their_faces(save):
    points = np.insert(POINTS, [0, 2], [[np.nan, 0, 0], [0, 0, -np.inf]], axis=0)
    path = save("holes.ply", samples.ply(points=points, faces=[[0, 1, 2], [1, 2, 6], [4, 3, 5], [4, 5, 6]]))
    with pytest.warns(UserWarning, match=r"holes\.ply: dropped 2 of 7 points") as caught:
        geometry = read_geometry(path)
    assert [warning.filename for warning in caught] == [__file__]
    assert geometry.points.tolist() == POINTS.tolist()
    assert geometry.triangles.tolist() == [[0, 1, 4], [2, 3, 4]]


def test_a_file_with_no_finite_point_is_refused(refuse):
    refuse("void.npy", samples.npy(POINTS * np.nan), "without a finite point among its 5")


@pytest.mark.parametrize("suffix", sorted(SUFFIXES))
def test_empty_blank_and_missing_files(refuse, tmp_path, suffix):
    refuse(f"empty{suffix}", b"", "the file is empty")
    refuse(f"blank{suffix}", b" \n\n", ".")
    with pytest.raises(FileNotFoundError):
        read_points(tmp_path / f"missing{suffix}")


def test_an_unknown_suffix_lists_the_known_ones(save, tmp_path):
    with pytest.raises(ValueError, match=r"scan\.fbx: the suffix '\.fbx' is not one of .*\.ply"):
        read_points(save("scan.fbx", b"Kaydara"))
    with pytest.raises(FileNotFoundError):
        read_points(tmp_path / "missing.fbx")
