import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusewright.formats import lzf, read_points
from fusewright.formats.source import BadFile
from tests.formats.samples import POINTS, lzf_literals, pcd, table


@pytest.mark.parametrize(
    ("packed", "unpacked"),
    [
        (b"\3abcd\x20\3", b"abcdabc"),
        (b"\1ab\x60\1", b"abababa"),
        (b"\0a\xe0\xff\0", b"a" * 265),
        (b"\2xyz\0a\xe0\xff\0\x21\x0b", b"xyz" + b"a" * 265 + b"xyz"),
    ],
    ids=["match", "overlap", "long", "far"],
)
def test_lzf(packed, unpacked):
    assert lzf.decompress(packed, len(unpacked), 0).tobytes() == unpacked


@pytest.mark.parametrize("why_no_kernels", [None, "asked"])
def test_lzf_repeats_every_short_period(why_no_kernels, monkeypatch):
    monkeypatch.setattr(lzf, "WHY_NO_KERNELS", why_no_kernels)
    for period in range(1, 70):
        pattern = bytes(range(period))
        for length in (9, 31, 32, 33, 65, 264):
            packed = lzf_literals(pattern) + bytes([0xE0, length - 9, period - 1])
            assert lzf.decompress(packed, period + length, 0).tobytes() == (pattern * 265)[: period + length]


@pytest.mark.kernels
@given(st.lists(st.binary(min_size=1, max_size=32) | st.tuples(st.integers(3, 264), st.integers(0, 8191))))
def test_lzf_undoes_any_runs_and_refuses_any_cut(runs):
    packed, unpacked = bytearray(b"\0a"), bytearray(b"a")
    for run in runs:
        if isinstance(run, bytes):
            packed += bytes([len(run) - 1]) + run
            unpacked += run
            continue
        length, back = run[0], run[1] % len(unpacked)
        packed += bytes([min(length - 2, 7) << 5 | back >> 8, *[length - 9] * (length >= 9), back & 255])
        for _ in range(length):
            unpacked.append(unpacked[-1 - back])
    assert lzf.decompress(bytes(packed), len(unpacked), 0).tobytes() == unpacked
    for data, size in ((packed[:-1], len(unpacked)), (packed, len(unpacked) - 1), (packed, 1 << 40)):
        with pytest.raises(BadFile, match="doesn't unpack"):
            lzf.decompress(bytes(data), size, 0)


@pytest.mark.parametrize(
    ("packed", "size"), [(b"\3ab", 4), (b"\3ab", 2), (b"\0a\x20\5", 4), (b"\0a\xe0\1", 11), (b"\0a\x20\0", 2)]
)
def test_damaged_lzf(packed, size):
    with pytest.raises(BadFile, match="the compressed data"):
        lzf.decompress(packed, size, 0)


def test_the_oldest_header(save):
    assert (
        read_points(save("a.pcd", f"COLUMNS x y z\nPOINTS 5\nDATA ascii\n{table(POINTS)}")).tolist() == POINTS.tolist()
    )


def test_padding_to_a_page(save):
    assert read_points(save("a.pcd", pcd("binary").ljust(4096, b"\0"))).tolist() == POINTS.tolist()


def test_windows_spellings_of_nan(save):
    with pytest.warns(UserWarning, match="dropped 2 of 3"):
        points = read_points(save("a.pcd", "FIELDS x y z\nWIDTH 3\nDATA ascii\n1.#QNAN 0 0\n1 2 3\n0 -nan(ind) 0\n"))
    assert points.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"label x y z", b"label x y w", "line 3: expected one each of x, y and z"),
        (b"SIZE 2 4 4 4", b"SIZE 2 4 4", "line 4: SIZE has 3 values for 4 fields"),
        (b"SIZE 2 4 4 4", b"SIZE 2 4 4 3", "line 5: no field has TYPE 'F' and SIZE '3'"),
        (b"COUNT 2 1", b"COUNT 1 2", "line 6: x, y and z must each have a COUNT of 1"),
        (b"COUNT 2 1", b"COUNT 2000000000000 1", "line 12: expected 2000000000003 numbers"),
        (b"HEIGHT 1", b"HEIGHT 2", "line 10: POINTS is 5, but WIDTH times HEIGHT is 10"),
        (b"ascii", b"zip", "line 11: DATA is ascii"),
    ],
)
def test_errors_name_the_line(refuse, old, new, cause):
    refuse("bad.pcd", pcd("ascii").replace(old, new), cause)
