"""Where x, y and z are in a table that doesn't name them. Text, arrays and raw scans share these rules."""

from itertools import permutations

import numpy as np

from fusewright.formats.source import Array, Axes, at_offset

# A wider array is taken for features or an image, not for points with colours and normals.
MAX_COLUMNS = 16
# Text often carries many fields for each point. Beyond this, a table of a few rows lies on its side.
MAX_TEXT_COLUMNS = 64
ASK_FOR_COLUMNS = "Give the positions of x, y and z as `columns`, counting from 0"
# Fewer rows than this may well be in order by chance.
_ORDERED_ROWS = 10
# Seconds since 1970 are beyond this, and map coordinates in metres or feet are not.
_EPOCH_TIMES = 1e9
# A normal that is written with one decimal has a length this near to 1.
_NORMAL_ROUNDING = 0.1
# A byte over 255 that is written with three decimals is this near to the byte again, when it is multiplied back.
_BYTE_ROUNDING = 0.13


def is_transposed(rows: int, columns: int) -> bool:
    """Whether each column is a point, as in a (3, N) array, or a (6, N) one with colours."""
    return columns > MAX_COLUMNS if rows == 3 else 3 < rows <= MAX_COLUMNS and columns > MAX_TEXT_COLUMNS


def is_whole(values: Array) -> bool:
    """Missing values don't count. The first few usually settle it."""
    return not any((np.abs(part - np.rint(part)) > 0).any() for part in (values[:64], values))


def doubt_first_column(first_three: Array, further: Array) -> str | None:
    """Why a table's first column may not be x, given some rows of the numbers that follow the first three."""
    if not further.size:
        return None
    x, y, z = first_three.T
    if (np.abs(x) > _EPOCH_TIMES).all() and (np.abs(first_three[:, 1:]) < _EPOCH_TIMES).all():
        return "the first column is far larger than the next two, so it may be x or a time"
    if further.shape[1] >= 3 and _are_colours(first_three) and _may_be_positions(further[:, :3]):
        return "the first three columns may be x, y and z, or colours"
    if is_whole(x):
        if len(x) > 2 and _rises(x) and not all(is_whole(axis) and _rises(axis) for axis in (y, z)):
            return "the first column counts the rows, so it may be x or a point's number"
        is_whole_column = [True, is_whole(y), is_whole(z), *map(is_whole, further.T[:2])]
        three_fractions_follow = any(is_whole_column[start : start + 3] == [False] * 3 for start in (1, 2))
        is_dense = len(x) >= _ORDERED_ROWS and np.ptp(x) < 2 * len(x)
        if three_fractions_follow or ((is_dense or not is_whole_column[1]) and 2 < len(x) == len(np.unique(x))):
            return "the first column has only whole numbers, so it may be x, or a point's number or class"
    elif x.itemsize > 4 and len(x) >= _ORDERED_ROWS and _never_falls(x) and not is_whole(further[:, 0]):
        return "the first column only rises, so it may be x or a time"  # float32 is too coarse for times.
    return None


def _are_colours(columns: Array) -> bool:
    """Voxels have such values too, but they show themselves by coming in the order of a grid."""
    if not ((columns >= 0) & (columns <= 255)).all():
        return False
    if not is_whole(columns) and columns.max() <= 1:
        scaled = 255 * columns.astype(np.float64)
        columns = np.rint(scaled) if (np.abs(scaled - np.rint(scaled)) < _BYTE_ROUNDING).all() else columns
    return is_whole(columns) and not _are_in_grid_order(columns)


def _are_in_grid_order(columns: Array) -> bool:
    cells = (columns @ np.array(weights, np.float64) for weights in permutations((1, 256, 256**2)))
    return len(columns) >= _ORDERED_ROWS and any(map(_rises, cells))


def _may_be_positions(columns: Array) -> bool:
    """Fractions that aren't normals. Those from 0 to 1 may be colours, but just as well a cloud in the unit cube."""
    lengths = np.linalg.norm(columns.clip(-1, 1), axis=1)
    are_normals = not ((np.abs(columns) > 1).any() or ((lengths > 0) & (np.abs(lengths - 1) > _NORMAL_ROUNDING)).any())
    return sum(map(is_whole, columns.T)) <= 1 and not are_normals  # a flat cloud has one whole column


def _rises(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all())


def _never_falls(values: Array) -> bool:
    """A grid's slowest axis never falls either, but it seldom moves."""
    return bool((values[1:] >= values[:-1]).all() and (values[1:] > values[:-1]).mean() > 0.5)


def missing_column(axes: Axes, width: int) -> str | None:
    return f"`columns` is {axes}, but the table's are 0 to {width - 1}" if max(axes) >= width else None


def choose_axes(table: Array, axes: Axes | None) -> list[Array]:
    """The given columns of an array that has a point in each row, or else the first three."""
    if axes is None:
        if doubt := doubt_first_column(table[:, :3], table[:, 3:]):
            raise at_offset(0, f"the columns are ambiguous: {doubt}. {ASK_FOR_COLUMNS}")
    elif problem := missing_column(axes, table.shape[1]):
        raise at_offset(0, problem)
    return [table[:, axis] for axis in axes or range(3)]
