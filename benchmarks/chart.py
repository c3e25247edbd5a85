"""Draws the README's chart from the tables in the docs, so that the two can't disagree."""

import math
import re
from pathlib import Path

CHART = Path(__file__).resolve().parents[1] / "docs" / "speedups.svg"

_LABELS, _DOUBLING, _ROW, _HEADING, _TOP = 330, 84, 22, 34, 34  # pixels
_TICKS = (1, 2, 4, 8, 16, 32)

# Under each heading: what a bar says, its table, and how its row starts.
GROUPS = {
    "Real ONNX models, against the faster of ONNX Runtime and OpenVINO": [
        ("GTCRN, a denoiser: one frame", "real_models", "gtcrn"),
        ("Silero VAD: one frame", "real_models", "silero"),
        ("DTLN, a denoiser: one frame of stage 1", "real_models", "dtln_1"),
        ("all streaming models, geometric mean", "real_models", "`frame` models, geometric mean"),
        ("Kokoro, speech from text", "real_models", "kokoro"),
        ("AECMOS, mostly convolutions", "real_models", "aecmos"),
        ("all whole-sequence models, geometric mean", "real_models", "`sequence` models, geometric mean"),
    ],
    "Training, against torch at its fastest": [
        ("your own cell: a layer-norm LSTM, batch 1", "scan_training", "layer-norm LSTM | 200, 1, 64, 128"),
        ("the same at batch 32, 256 units", "scan_training", "layer-norm LSTM | 100, 32, 128, 256"),
        ("GRU, 64 units", "recurrent_training", "GRU (32, 64)"),
        ("LSTM, 256 units", "recurrent_training", "LSTM (128, 256)"),
        ("weight norm on a middle dim", "weight_norm_operator", "(256, 256, 16) | 1"),
        ("weight norm in a whole HiFi-GAN step", "weight_norm_training", "HiFi-GAN generator, 32 frames | hook"),
    ],
    "Point clouds, against the fastest k-d tree": [
        ("Chamfer distance, geometric mean", "chamfer_speed", "geometric mean"),
        ("8 nearest neighbours, 100,000 points", "knn_speed", "100,000 on a surface | 8"),
    ],
}


def speedup(table, row):
    """The row's first, which is on one thread."""
    pages = "".join(page.read_text(encoding="utf-8") for page in (CHART.parent / "benchmarks").glob("*.md"))
    heading, *rows = re.search(rf"<!-- {table} -->\n(.*?)<!-- end -->", pages, re.DOTALL)[1].splitlines()
    (found,) = (line for line in rows if line.startswith(f"| {row} |"))
    cell = found.split(" | ")[heading.split(" | ").index("speed-up")]
    return float(re.search(r"([\d.]+)×", cell)[1])


def _across(value):
    return round(_LABELS + _DOUBLING * math.log2(value))


def _group(heading, bars, top):
    yield f'<text x="12" y="{top - 8}" font-weight="bold">{heading}</text>'
    for tick in _TICKS:
        yield f'<path d="M{_across(tick)} {top}v{_ROW * len(bars)}" stroke="{"#333" if tick == 1 else "#ddd"}"/>'
    for number, (label, *place) in enumerate(bars):
        value, y = speedup(*place), top + number * _ROW
        left, right = sorted((_across(1), _across(value)))
        colour = "#1f77b4" if value >= 1 else "#d62728"
        yield f'<text x="24" y="{y + 16}">{label}</text>'
        yield f'<rect x="{left}" y="{y + 3}" width="{right - left}" height="16" fill="{colour}"/>'
        yield f'<text x="{right + 6}" y="{y + 16}">{value:.3g}×</text>'


def drawing():
    shapes, bottom = [], _TOP
    for heading, bars in GROUPS.items():
        shapes += _group(heading, bars, bottom + _HEADING)
        bottom += _HEADING + _ROW * len(bars)
    shapes += (f'<text x="{_across(tick)}" y="{bottom + 18}" text-anchor="middle">{tick}×</text>' for tick in _TICKS)
    lines = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_across(_TICKS[-1]) + 30} {bottom + 28}"',
        ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-size="16" font-weight="bold">Speed-up on one CPU thread</text>',
        *shapes,
        "</svg>\n",
    )
    return "\n".join(lines)


def redraw():
    CHART.write_text(drawing(), encoding="utf-8")


if __name__ == "__main__":
    redraw()
