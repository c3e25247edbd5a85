"""XYZ, PTS, TXT and CSV: tables of text, as programs, people and spreadsheets save them."""

import re
from itertools import takewhile

import numpy as np

from fusewright.formats.cells import (
    filled,
    is_ambiguous,
    is_comment,
    is_number,
    join_quoted,
    split,
    to_count,
    to_number,
)
from fusewright.formats.faces import Mesh, join
from fusewright.formats.rows import Row, batches, encoding_of, load_columns, read_rows
from fusewright.formats.source import Array, Request, Source, at_line, quote
from fusewright.formats.tables import ASK_FOR_COLUMNS, doubt_first_column, is_whole
from fusewright.formats.text_layout import Count, Layout, find_layout

_TAIL_BYTES = 4096
_DOUBTED_ROWS = 100
_SUMMARY = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)


def read(source: Source, request: Request) -> Mesh:
    layout = find_layout(source, request.axes)
    if layout.is_transposed:
        points = np.array([_parse_point(cells, layout.first_line, layout) for cells in layout.rows])
        if layout.announced:
            _check_count(layout.announced, len(points))
    else:
        _refuse_summary_row(source, layout)
        clean = _read_clean(source, layout)
        points = _read_in_batches(source, layout) if clean is None else clean
    if layout.is_assumed and (doubt := _doubt_axes(points, layout)):
        raise at_line(layout.first_line, f"the columns are ambiguous: {doubt}. {ASK_FOR_COLUMNS}")
    return Mesh(points)


def read_with_attributes(source: Source, request: Request) -> Mesh:
    """XYZN, XYZRGB and PWN, whose suffix says that x, y and z come first."""
    return read(source, request._replace(axes=request.axes or (0, 1, 2)))


def read_asc(source: Source, request: Request) -> Mesh:
    number, line = next(read_rows(source), (1, ""))
    if line.lower().split()[:1] in (["ncols"], ["nrows"]):
        raise at_line(number, "this is an Esri raster, not a table of points. Export it as XYZ")
    return read(source, request)


def _doubt_axes(points: Array, layout: Layout) -> str | None:
    columns = zip(*(cells[max(layout.axes) + 1 :] for cells in layout.rows[:_DOUBTED_ROWS]), strict=True)
    numeric = takewhile(lambda column: any(map(is_number, column)), filter(any, columns))
    further = np.array([list(map(to_number, column)) for column in numeric], np.float64).T
    if doubt := doubt_first_column(points, further):
        return doubt
    if len(points) == 3 and further.size and not layout.announced:
        # Colours, classes and flags show that each row is a point. More numbers like the first would not.
        are_attributes = all(is_whole(column) or (column == column[0]).all() for column in further.T)
        if is_whole(points) or not are_attributes:
            return f"these may be 3 points, or {layout.width} in rows that should start with the names x, y and z"
    return None


def _refuse_summary_row(source: Source, layout: Layout) -> None:
    """A spreadsheet's closing total has its label in a column that isn't parsed, and would pass for a point."""
    # The first four bytes hold any byte-order mark, and a multiple of four starts a character in UTF-16 and UTF-32.
    tail = source.data[:4] + source.data[max(4, (source.size - _TAIL_BYTES) // 4 * 4) :]
    lines = tail.decode(encoding_of(source), "replace").splitlines()
    rows = (split(line, layout.delimiter) for line in reversed(lines) if not is_comment(line))
    last = next(filter(any, rows), [])
    if len(last) == layout.width and (label := next(filter(_SUMMARY.fullmatch, last), None)):
        number = max((number for number, line in read_rows(source) if label in line), default=1)
        raise at_line(number, f"it is ambiguous whether the row {quote(label)} is a point. Delete or rename it")


def _read_clean(source: Source, layout: Layout) -> Array | None:
    """Hand the whole file to NumPy. None if anything in it is odd."""
    # A comment could hide in a first column that NumPy doesn't parse.
    if layout.decimal_mark != "." or 0 not in layout.axes:
        return None
    # A quoted cell may hold a delimiter or a line break.
    if source.data.rfind(b'"') >= sum(len(line) for _, line in layout.above):
        return None
    points = load_columns(
        source.path.absolute(),
        layout.axes,
        layout.width,
        delimiter=layout.delimiter,
        skiprows=layout.first_line - 1,
        encoding=encoding_of(source),
    )
    return None if points is None or (layout.announced and layout.announced.points != len(points)) else points


def _read_in_batches(source: Source, layout: Layout) -> Array:
    """Let NumPy try each batch of rows, and read those that it refuses cell by cell."""
    parts = []
    count, found = layout.announced, 0
    rows = join_quoted(read_rows(source, after=layout.first_line - 1))
    for batch in batches(row for row in rows if not is_comment(row[1])):
        if (points := _load_batch(batch, layout)) is not None:
            parts.append(points)
            found += len(points)
            continue
        parsed = []
        for number, line in batch:
            cells = split(line, layout.delimiter)
            if count and (announced := to_count(cells)) is not None:  # The next scan of a PTS file.
                _check_count(count, found)
                count, found = Count(number, announced), 0
            elif any(cells):
                parsed.append(_parse_row(cells, (number, line), layout))
                found += 1
        parts.append(np.array(parsed).reshape(-1, 3))
    if count:
        _check_count(count, found)
    return join(parts)


def _load_batch(batch: list[Row], layout: Layout) -> Array | None:
    lines = [line for _, line in batch]
    if layout.decimal_mark == ",":
        if layout.delimiter == ",":
            return None
        # Swapped, so that a point among decimal commas gets a closer look.
        lines = "".join(lines).translate(str.maketrans(",.", ".,")).removesuffix("\n").split("\n")
    points = load_columns(lines, layout.axes, layout.width, delimiter=layout.delimiter, quotechar='"')
    # An unclosed quote swallows the rows after it.
    return points if points is not None and len(points) == len(batch) else None


def _parse_row(cells: list[str], row: Row, layout: Layout) -> list[float]:
    number, line = row
    is_ragged = len(cells) < layout.min_cells or filled(cells) > layout.width
    # A closing remark may have any number of words. A row that is cut or shifted has its last number elsewhere.
    if is_ragged and not (
        line.endswith("\n") and max(layout.axes) < _numbers_end(cells) == _numbers_end(layout.rows[0])
    ):
        raise at_line(number, f"{quote(line)} has {len(cells)} cells, but line {layout.first_line} has {layout.width}")
    return _parse_point(cells, number, layout)


def _numbers_end(cells: list[str]) -> int:
    return max((position for position, cell in enumerate(cells, 1) if is_number(cell)), default=0)


def _parse_point(cells: list[str], number: int, layout: Layout) -> list[float]:
    point = []
    for cell in (cells[axis] for axis in layout.axes):
        if is_ambiguous(cell, layout.decimal_mark):
            raise at_line(
                number,
                f"{quote(cell)} is ambiguous: its mark may group thousands or start the decimals. "
                "Save the file with decimal points and no grouping",
            )
        if (value := to_number(cell)) is None:
            advice = f". {ASK_FOR_COLUMNS}" if layout.is_assumed and layout.width > 3 else ""
            raise at_line(number, f"{quote(cell)} is not a number{advice}")
        point.append(value)
    return point


def _check_count(count: Count, found: int) -> None:
    if found != count.points:
        raise at_line(
            count.line,
            f"the file is cut short or this count is wrong: it announces {count.points:,} points, and {found:,} follow",
        )
