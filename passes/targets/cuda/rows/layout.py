"""The fields of CUDA's `rows` strategy: how threads lie over rows.

thread:   0  1  2  3 | 0  1  2  3 | 0  1  .  .      a team of 4, and 3 chunks
block:    as many teams as fit, each on a row of its own, `steps` times over
"""

from __future__ import annotations

from dataclasses import dataclass

from .....dialects.index import Var
from ....nests import Nest
from ....rounding import ceil_div
from ...strategy import cut_axes
from ..base import Lanes, TeamSize, Unroll
from ..sizing import BLOCK


@dataclass(frozen=True)
class RowLayout:
    inner: int
    """How many of the nest's last axes make up a row."""
    along: bool
    """Whether threads and lanes run along the row, or across rows where that is contiguous."""
    lanes: Lanes
    """Elements of a vector."""
    team: TeamSize
    """Threads for each row."""
    chunks: int
    """Vectors of a row, or of its piece, for each thread."""
    resident: bool
    """Whether the row, of at most 16 chunks, stays in registers, or is read in each pass."""
    steps: int = 1
    """Rows that a team takes, one after another."""
    pieces: int = 1
    """Parts of a row that go to different blocks. If its reductions are split, their shares."""
    unroll: Unroll = 1
    """The unrolling of the innermost loop: over steps if resident, and otherwise over chunks."""

    @property
    def teams(self) -> int:
        """In a block."""
        return BLOCK // self.team

    def groups(self, rows: int) -> int:
        """How many blocks take different ones of `rows` rows."""
        return ceil_div(rows, self.teams * (1 if self.along else self.lanes) * self.steps)

    def axes_of(self, nest: Nest) -> tuple[list[Var], tuple[Var, ...]]:
        """The axes that number the rows, and those of a row."""
        outer, row = cut_axes(nest, self.inner)
        return [axis for axis in outer if axis != nest.share], row
