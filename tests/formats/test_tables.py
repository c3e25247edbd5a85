"""Which columns are x, y and z, and which way a table lies: alike in text and in arrays."""

import numpy as np
import pytest

from fusewright.formats import read_frame, read_points
from tests.formats.samples import FILES, POINTS, UTM, npy, table

RNG = np.random.default_rng(0)
CLOUD = RNG.normal(size=(150, 3)).round(3)
COLOURS = RNG.integers(256, size=(150, 3))
NUMBERS = np.arange(150) * 3 // 2 + 1
GRID = np.mgrid[:3, :150].reshape(2, -1).T


@pytest.fixture(params=["a.csv", "a.xyz", "a.npy"])
def write(request, tmp_path):
    def write(array):
        path = tmp_path / request.param
        if path.suffix == ".npy":
            np.save(path, array)
        else:
            np.savetxt(path, array, delimiter="," if path.suffix == ".csv" else " ")
        return path

    return write


@pytest.mark.parametrize(
    "leading",
    [NUMBERS, RNG.permutation(NUMBERS), NUMBERS % 4, 0 * NUMBERS, 1.7e9 + NUMBERS / 7, GRID[100:250]],
    ids=["numbers with gaps", "shuffled numbers", "classes", "a frame's number", "times", "row and column"],
)
@pytest.mark.parametrize("trailing", [0, 1])
def test_leading_columns_that_may_not_be_x(write, leading, trailing):
    array = np.column_stack([leading, CLOUD + UTM, COLOURS[:, :trailing]])
    with pytest.raises(ValueError, match=r"the columns are ambiguous: .*`columns`"):
        read_points(write(array))
    start = leading.ndim
    assert np.array_equal(read_points(write(array), columns=(start + 1, start, start + 2)), (CLOUD + UTM)[:, [1, 0, 2]])


def test_shuffled_numbers_before_whole_millimetres(write):
    with pytest.raises(ValueError, match="a point's number"):
        read_points(write(np.c_[NUMBERS[::-1], (CLOUD * 1000).round()]))


@pytest.mark.parametrize("code", ["TREE", "101", "", "CP 1"])
def test_a_survey_with_point_numbers_and_codes(save, refuse, code):
    content = table([[number, *point, code] for number, point in zip([1, 2, 3, 5, 8], POINTS + UTM, strict=True)], ",")
    refuse("a.csv", content, "line 1: .*`columns`")
    assert np.array_equal(read_points(save("a.csv", content), columns=[1, 2, 3]), POINTS + UTM)


@pytest.mark.parametrize(
    "array",
    [
        np.c_[CLOUD, COLOURS],
        np.c_[CLOUD, CLOUD],
        np.c_[np.sort(CLOUD, axis=0), COLOURS],
        np.c_[GRID, RNG.random((450, 2))],
        np.c_[GRID / 10, RNG.random((450, 4))],
        np.c_[0 * NUMBERS, CLOUD[:, :2], COLOURS],
        np.c_[NUMBERS, CLOUD[:, :2]],
    ],
    ids=["colours", "normals", "sorted", "whole grid", "grid that starts at 0", "flat", "three columns"],
)
def test_first_columns_that_are_x(write, array):
    assert np.array_equal(read_points(write(array)), array[:, :3])


@pytest.mark.parametrize("shape", [(3, 17), (3, 2048), (3, 45_000), (4, 100), (6, 2048)])
def test_a_table_on_its_side(write, shape):
    array = np.random.default_rng(0).normal(size=shape)
    assert np.array_equal(read_points(write(array)), array[:3].T)
    assert np.array_equal(read_points(write(array), columns=(2, 0, 1)), array[[2, 0, 1]].T)


@pytest.mark.parametrize("shape", [(3, 4), (3, 16), (1, 300), (2, 300), (6, 40), (200, 100)])
def test_a_table_that_may_lie_either_way(write, shape):
    array = np.random.default_rng(0).normal(size=shape)
    with pytest.raises(ValueError, match=r"`columns`|the names x, y and z"):
        read_points(write(array))
    assert np.array_equal(read_points(write(array), columns=(0, 1, 2)), array[:, :3])


@pytest.mark.parametrize(
    "content",
    [
        "# x y z\n" + table(CLOUD.T),
        "150\n" + table(CLOUD.T),
        table(CLOUD.T, ";").replace(".", ","),
        table([[name, *row] for name, row in zip("ZIXY", [CLOUD[:, 2], NUMBERS, *CLOUD.T[:2]], strict=True)], ","),
        table([["", *range(150)], *([name, *row] for name, row in zip("xyz", CLOUD.T, strict=True))], ","),
    ],
    ids=["comment", "count", "decimal commas", "named rows", "pandas"],
)
def test_text_on_its_side_as_people_save_it(save, content):
    assert np.array_equal(read_points(save("a.txt", content)), CLOUD)


@pytest.mark.parametrize("index", [False, True])
def test_a_frame_on_its_side_loses_its_numbers(save, refuse, index):
    rows = [["", *range(150)], *([number, *row] for number, row in enumerate(CLOUD.T))]
    content = table([row[not index :] for row in rows], ",")
    refuse("a.csv", content, "numbers for the columns")
    assert np.array_equal(read_points(save("a.csv", content), columns=(0, 1, 2)), CLOUD)


def test_rows_that_are_named_with_units(save):
    rows = [[name, *row] for name, row in zip(["z (mm)", "y (m)", "x (m)"], CLOUD[:5, ::-1].T, strict=True)]
    path = save("a.csv", table(rows, ";"))
    assert np.array_equal(read_points(path), CLOUD[:5])
    assert [unit.name for unit in read_frame(path).units] == ["m", "m", "mm"]


def test_points_that_are_named_like_axes(save, refuse):
    content = table([name, *point] for name, point in zip("OXYZ", CLOUD, strict=False))
    refuse("a.txt", content, "x, y and z may name points")
    assert np.array_equal(read_points(save("a.txt", content), columns=(1, 2, 3)), CLOUD[:4])


def test_a_cut_table_on_its_side(refuse):
    refuse("a.txt", table(CLOUD.T)[:-50], "line 3: each column is a point, but this row has")


def test_columns_overrule_names(save):
    for header in ("x,y,z,w\n", "a,b,c,d\n", "x,x,y,z\n"):
        path = save("a.csv", header + table(POINTS, ",", prefix="9,"))
        assert np.array_equal(read_points(path, columns=np.array([1, 2, 3])), POINTS)
    fields = np.rec.fromarrays(POINTS.T, names="east,north,up")
    assert np.array_equal(read_points(save("a.npy", npy(fields)), columns=range(3)), POINTS)


@pytest.mark.parametrize("format", ["ply", ".PLY"])
@pytest.mark.parametrize("name", ["scan", "scan.dat", "scan.bin"])
def test_format_overrules_the_suffix(save, name, format):
    assert np.array_equal(read_points(save(name, FILES["little.ply"]), format=format), POINTS)


@pytest.mark.parametrize(
    ("name", "options", "error", "cause"),
    [
        ("house.xyz", {"format": "doc"}, ValueError, "the format 'doc' is not one of"),
        ("house.xyz", {"format": 3}, TypeError, "format must be a suffix"),
        ("house.xyz", {"columns": 3}, ValueError, "is for a raw .bin"),
        ("house.xyz", {"columns": (1, 2, 3)}, ValueError, "the table's are 0 to 2"),
        ("house.npy", {"columns": (1, 2, 3)}, ValueError, "the table's are 0 to 2"),
        ("house.xyz", {"columns": (0, 1, 1)}, ValueError, "three different positions"),
        ("house.xyz", {"columns": (0, 1, -1)}, ValueError, "three different positions"),
        ("house.xyz", {"columns": "xyz"}, TypeError, "three different positions"),
        ("house.bin", {"columns": 2}, ValueError, "from 3 up"),
        ("house.bin", {"columns": 6}, ValueError, "doesn't have 6 float32 values"),
        ("text.ply", {"columns": (0, 1, 2)}, ValueError, "This format says where"),
    ],
)
def test_wrong_options(save, name, options, error, cause):
    with pytest.raises(error, match=cause):
        read_points(save(name, FILES[name]), **options)


def test_colours_before_a_normalised_cloud_are_told_from_voxels_before_normals(write):
    with pytest.raises(ValueError, match="or colours"):
        read_points(write(np.c_[COLOURS, CLOUD / 5]))
    normals = (CLOUD / np.linalg.norm(CLOUD, axis=1, keepdims=True)).round(2)
    assert np.array_equal(read_points(write(np.c_[COLOURS // 8, normals])), COLOURS // 8)


@pytest.mark.parametrize("scale", [(1, 1, 1), (1, 1, 0), (9, 0, 9)], ids=["unit cube", "unit square", "flat"])
def test_colours_before_a_cloud_that_could_pass_for_colours(write, scale):
    cloud = np.random.default_rng(1).random((150, 3)).round(3) * scale
    path = write(np.c_[COLOURS, cloud])
    with pytest.raises(ValueError, match=r"may be x, y and z, or colours.*`columns`"):
        read_points(path)
    assert np.array_equal(read_points(path, columns=(3, 4, 5)), cloud)
    assert np.array_equal(read_points(path, columns=(0, 1, 2)), COLOURS)


@pytest.mark.parametrize("decimals", [3, 6, 15])
def test_colours_from_0_to_1_are_told_from_a_cloud_in_the_unit_cube(write, decimals):
    colours, cloud = (COLOURS / 255).round(decimals), np.random.default_rng(0).random((150, 3)).round(decimals)
    with pytest.raises(ValueError, match="or colours"):
        read_points(write(np.c_[colours, cloud]))
    assert np.array_equal(read_points(write(np.c_[cloud, colours])), cloud)
    grid = np.indices((6, 6, 6)).reshape(3, -1).T / 5  # whose steps are 51 over 255
    assert np.array_equal(read_points(write(np.c_[grid, grid[::-1]])), grid)


def test_an_empty_column_does_not_hide_the_points_after_colours(refuse):
    refuse("a.csv", table([[*rgb, "", *xyz] for rgb, xyz in zip(COLOURS, CLOUD, strict=True)], ","), "or colours")


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_voxels_in_the_order_of_their_grid_are_not_colours(write, axes):
    random = np.random.default_rng(1)
    voxels = np.argwhere(random.random((8, 8, 8)) < 0.3)[:, axes]
    assert np.array_equal(read_points(write(np.c_[voxels, random.random(voxels.shape)])), voxels)


@pytest.mark.parametrize("leading", ["colours", "a time", "the index of two columns"])
def test_other_columns_in_front_are_not_taken_for_axes(leading, tmp_path):
    random = np.random.default_rng(0)
    points = 5 * random.normal(size=(50, 3))
    front, header = {
        "colours": (random.integers(0, 256, (50, 3)), ""),
        "a time": (np.full(50, 1.7e9 + 0.5), ""),
        "the index of two columns": (np.arange(50), ",0,1"),
    }[leading]
    table = np.column_stack([front, points[:, : 2 if header else 3]])
    np.savetxt(tmp_path / "scan.csv", table, "%.12g", ",", header=header, comments="")
    with pytest.raises(ValueError, match="columns"):
        read_points(tmp_path / "scan.csv")
