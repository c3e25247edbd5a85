"""Draws the README's chart from the tables in the docs, so that the two can't disagree."""

import math
import re
from pathlib import Path

_DOCS = Path(__file__).resolve().parents[1] / "docs"
_LABELS, _DOUBLING, _ROW, _TOP = 250, 84, 30, 44  # pixels
_TICKS = (1, 2, 4, 8, 16, 32)

# What each bar says, its peer, and its table and row.
BARS = [
    ("Real streaming models, mean", "ONNX Runtime, OpenVINO", "real_models_on_one_thread", "`frame` models"),
    ("Real whole-sequence models, mean", "ONNX Runtime, OpenVINO", "real_models_on_one_thread", "`sequence` models"),
    ("Chamfer distance, mean of all shapes", "k-d trees, cdist", "chamfer_speed", "geometric mean"),
    ("8 nearest neighbours, 1M points", "k-d trees", "knn_speed", "1,000,000 on a surface | 8"),
    ("GRU (32, 64), training", "torch", "recurrent_training", "GRU (32, 64)"),
    ("LSTM (128, 256), training", "torch", "recurrent_training", "LSTM (128, 256) |"),
    (
        "Compiled layers, mean of all shapes",
        "ONNX Runtime, OpenVINO, torch",
        "compiled_on_one_thread",
        "geometric mean",
    ),
    ("Weight norm, first dim", "torch", "weight_norm_operator", "(1024, 1024) | 0 | float32"),
    ("Weight norm, middle dim", "torch", "weight_norm_operator", "(256, 256, 16) | 1"),
]


def speedup(table, row):
    """The row's first, which is on one thread."""
    pages = "".join(page.read_text(encoding="utf-8") for page in (_DOCS / "benchmarks").glob("*.md"))
    rows = re.search(rf"<!-- {table} -->\n(.*?)<!-- end -->", pages, re.DOTALL)[1].splitlines()
    heading, found = rows[0].split("|"), next(line for line in rows if line.startswith(f"| {row}")).split("|")
    cell = next(cell for title, cell in zip(heading, found, strict=True) if re.search("speed-up|against", title))
    return float(re.search(r"([\d.]+)×", cell)[1])


def drawing():
    def across(value):
        return round(_LABELS + _DOUBLING * (0.5 + math.log2(value)))

    bottom = _TOP + _ROW * len(BARS)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {across(_TICKS[-1]) + 50} {bottom + 28}"'
    yield ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    yield '<text x="12" y="24" font-size="15" font-weight="bold">Speed-up over the fastest peer, on one thread</text>'
    for tick in _TICKS:
        yield f'<path d="M{across(tick)} {_TOP}V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>'
        yield f'<text x="{across(tick)}" y="{bottom + 18}" text-anchor="middle">{tick}×</text>'
    for number, (label, peer, *place) in enumerate(BARS):
        value, top = speedup(*place), _TOP + number * _ROW
        left, right = sorted((across(1), across(value)))
        colour = "#1f77b4" if value >= 1 else "#d62728"
        yield f'<text x="12" y="{top + 13}">{label}</text>'
        yield f'<text x="12" y="{top + 25}" font-size="10" fill="#666">against {peer}</text>'
        yield f'<rect x="{left}" y="{top + 6}" width="{right - left}" height="18" fill="{colour}"/>'
        yield f'<text x="{right + 6}" y="{top + 20}">{value:.3g}×</text>'
    yield "</svg>\n"


if __name__ == "__main__":
    (_DOCS / "speedups.svg").write_text("\n".join(drawing()), encoding="utf-8")
