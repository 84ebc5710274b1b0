"""The fields of the CPU's `thin` strategy, and the layout of its scratch."""

from __future__ import annotations

from dataclasses import dataclass

from ....rounding import round_up
from ...matrices import Matrices
from ..base import Lanes

LONGEST_RUN = 2048
"""Terms that are summed in one place before they join a total. More would lose accuracy."""


@dataclass(frozen=True)
class Blocking:
    swap: bool
    """Whether the large matrix is the first operand."""
    along_k: bool
    """Whether vectors run along K, or along the columns: the way the matrix lies in memory."""
    lanes: Lanes
    """Elements of a vector."""
    rows: int
    """The most rows that the few may be."""
    tile_rows: int
    """Rows of the register tile."""
    tile_vectors: int
    """Vectors of the matrix in the register tile: each of one column, or side by side."""
    columns: int
    """Columns of a block, which is a task's unit of work: a multiple of the tile's."""

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return self.tile_vectors * (1 if self.along_k else self.lanes)

    def line(self, extent: int) -> int:
        """The distance between rows in the scratch: odd in vectors, against cache set conflicts."""
        return (round_up(extent, self.lanes) // self.lanes | 1) * self.lanes

    @property
    def sums_size(self) -> int:
        """Of one dot's sums for a block."""
        return round_up(self.rows, self.tile_rows) * self.line(self.columns)

    def scratch_size(self, matrices: Matrices) -> int:
        """A thread has each dot's sums, room for those of one run, and then the few rows."""
        return (len(matrices.dots) + 1) * self.sums_size + self.rows * self.line(matrices.length)
