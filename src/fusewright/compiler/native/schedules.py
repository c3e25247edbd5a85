"""A loop nest with all choices made, and with no buffer or symbol in it. Equal ones share their machine code."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch

from fusewright.core.staging.values import smaller

TICKS_PER_CYCLE = 64  # a tick is small enough that each step of a loop takes a whole number of them
FETCHING_ROWS = 4  # fetching a weight takes as long as using it for this many rows of a product


@dataclass(frozen=True, slots=True)
class Parameter:
    """A size that the nest's function is given."""

    position: int


Extent: TypeAlias = int | Parameter


class Access(NamedTuple):
    """A view, with a stride for each axis of the shape and then of the depth."""

    pointer: int | None  # its position among the function's pointers, or None for an `index`
    offset: Extent
    strides: tuple[Extent, ...]


class Instruction(NamedTuple):
    """A `Term`, whose operands are earlier instructions."""

    operation: str
    dtype: torch.dtype
    operands: tuple[int, ...]
    access: Access | None
    detail: Any


Expression: TypeAlias = tuple[Instruction, ...]


class Vectors(NamedTuple):
    axis: int  # of the shape and then the depth
    lanes: int


class Pairing(NamedTuple):
    """One step along the axis `taps` is `dilation` steps along the axis `rows`."""

    rows: int
    taps: int
    dilation: int


def pairs_in(rows: Any, dilation: int) -> Any:
    """Those whose second row is beyond the last count too."""
    rest = rows - rows // (2 * dilation) * (2 * dilation)
    return (rows + 1) // 2 if dilation == 1 else (rows - rest) // 2 + smaller(rest, dilation)


@dataclass(frozen=True)
class Scratch:
    """One thread's memory for a block of cells: their factors, their sums for one panel, and the rows' totals."""

    cells: int
    rank: int
    factors: int  # of a cell
    width: int  # of a panel, at most
    spare_rows: int

    GAP: ClassVar[int] = 16  # elements after each sum's share, or they would all start in one of the cache's sets

    @property
    def sums_start(self) -> int:
        return -(-self.cells * self.factors // self.GAP) * self.GAP + 4**self.rank * self.GAP

    @property
    def totals_start(self) -> int:
        return self.sums_start + 4**self.rank * (self.cells * self.width + self.GAP)

    @property
    def size(self) -> int:
        return self.totals_start + (2**self.rank * self.cells + self.spare_rows) * self.width


class Cells(NamedTuple):
    """A nest's `Winograd`."""

    pairings: tuple[Pairing, ...]
    cost: float
    fewest: int
    layout: Scratch
    scratch: Access
    weights: Access


class Windows(NamedTuple):
    """A nest's `Pooling`."""

    function: str
    term: Expression
    axes: int


class Tiles(NamedTuple):
    """The shape's axes are the batch, the rows, a pooling's window, and the columns."""

    batch_axes: int
    registers: int
    block_rows: int  # are kept in cache while each panel passes by
    panel_stride: Extent
    prefetches: bool  # the next panel
    prefetches_body: bool


class Schedule(NamedTuple):
    pointers: tuple[torch.dtype, ...]
    parameters: int
    shape: tuple[Extent, ...]
    depth: tuple[Extent, ...]
    target: Access
    body: Expression
    function: str | None
    summand: Expression
    displacement: Expression
    loops: Vectors | Tiles
    grain: int | None  # the steps that are worth a thread; None keeps it on one
    windows: Windows | None
    cells: Cells | None
