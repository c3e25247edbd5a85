"""From points that lie anywhere in a cloud to vectors that hold one coordinate of each."""

from collections.abc import Sequence

import torch

from fusewright.core.language import Array, staged
from fusewright.core.staging.functions import Code
from fusewright.core.staging.values import Index, Staged, from_lanes
from fusewright.points.cpu.metric import PACKET

QUAD = 4  # floats in 128 bits: a shuffle within those is cheap, and one across them is not

_QUADS = range(0, PACKET, QUAD)
_EVEN = [side + quad + lane for quad in _QUADS for side in (0, PACKET) for lane in (0, 2)]
_ODD = [lane + 1 for lane in _EVEN]


@staged
def gather_columns(code: Code, columns: Array, points: Array, rows: Array, axis: Index, count: int) -> None:
    """`columns[:count] = points[rows, axis : axis + count].T`, for `PACKET` rows and a `count` of 1 or `QUAD`.

    The loads put each quad in its place, which leaves only 4 × 4 transposes, side by side.
    """
    starts = [points.start + rows.start[slot].to(torch.int64) * points.strides[0] + axis for slot in range(PACKET)]
    if count == 1:
        vectors = [from_lanes([start.load() for start in starts])]
    else:
        vectors = [_joined([starts[quad + row].load(QUAD) for quad in _QUADS]) for row in range(QUAD)]
        for _ in range(2):
            vectors = [vectors[i].shuffled(lanes, vectors[i + 1]) for lanes in (_EVEN, _ODD) for i in (0, 2)]
    for column, vector in enumerate(vectors):
        (columns.start + column * columns.strides[0]).store(vector)


def _joined(parts: Sequence[Staged]) -> Staged:
    if (half := len(parts) // 2) == 0:
        return parts[0]
    return _joined(parts[:half]).shuffled(range(len(parts) * parts[0].lanes), _joined(parts[half:]))
