"""The CPU's tiling of a product, which its schedule and its lowering both work from."""

from __future__ import annotations

from dataclasses import dataclass

from ..rounding import ceil_div
from .matrices import Matrices


@dataclass(frozen=True)
class Tiling:
    """The numbers of the CPU's `product` strategy."""

    swap: int
    lanes: int
    tile_rows: int
    tile_vectors: int
    rounds: int
    rows: int
    columns: int
    strip: int
    depth: int
    terms: int
    packs_left: int
    packs_right: int
    copies_left: int
    by_rows: int
    tasks: int

    def padded(self, extent: int) -> int:
        """`extent` in an odd number of vectors, so that rows fall into different cache sets."""
        return (ceil_div(extent, self.lanes) | 1) * self.lanes

    def scratch_layout(self, matrices: Matrices) -> tuple[int, int, int]:
        """Where, in a thread's scratch, the panels, the left operand and the partial sums end."""
        columns = self.columns * len(matrices.rights)
        right = self.packs_right * columns * (self.padded(self.depth))
        left = self.packs_left * self.padded(self.strip) * self.padded(self.depth)
        sums = self.rows * columns if self.depth < matrices.length else 0
        return right, right + left, right + left + sums
