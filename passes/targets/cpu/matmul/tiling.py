"""The fields of the CPU's `product` strategy. BLIS's names for them are in parentheses."""

from __future__ import annotations

from dataclasses import dataclass

from .....dialects.sizes import minimum, varies
from ....rounding import ceil_div
from ...matrices import Matrices
from ..base import Lanes


@dataclass(frozen=True)
class Tiling:
    swap: bool
    """Whether the operands change places, so that the columns are the result's contiguous axis."""
    lanes: Lanes
    """Elements of a vector, along the columns."""
    tile_rows: int
    """Rows of the register tile (MR)."""
    tile_vectors: int
    """Vectors across the register tile, for all the nest's dots together (NR, in vectors)."""
    rounds: int
    """Times that the microkernel runs for one tile, where several dots do not fit the registers."""
    rows: int
    """Rows of a block (MC): a multiple of `tile_rows`."""
    columns: int
    """Columns of a block (NC): a multiple of the tile's."""
    strip: int
    """Rows of the left operand that are packed or prefetched at once: a multiple of `tile_rows`."""
    depth: int
    """Length of a step along K (KC)."""
    terms: int
    """Products summed in registers before they join the earlier ones. It fixes a sum's order.

    It equals `depth`, or is less where `depth` is all of K.
    """
    packs_left: bool
    """Whether the left operand is packed, or read where it is."""
    packs_right: bool
    """Whether the right operand is packed into panels as wide as a tile, or is so already."""
    copies_left: bool
    """Whether a transposed left operand is instead copied into panels as tall as a tile."""
    by_rows: bool
    """Whether a task's consecutive blocks have the same rows, or the same columns."""

    def panel(self, matrices: Matrices) -> int:
        """The columns of a tile."""
        return self.tile_vectors // len(matrices.dots) * self.lanes

    def block_rows(self, height: int) -> int:
        """The rows of a block. A height that varies is cut into equal blocks in each call."""
        if not varies(height):
            return self.rows
        tiles = ceil_div(height, self.tile_rows)
        most = self.rows // self.tile_rows
        return minimum(ceil_div(tiles, ceil_div(tiles, most)), most) * self.tile_rows

    def padded(self, extent: int) -> int:
        """`extent` in an odd number of vectors, so that rows fall into different cache sets."""
        return (ceil_div(extent, self.lanes) | 1) * self.lanes

    @property
    def left_panel(self) -> int:
        """The elements of one panel of `copies_left`, with room for its last vector."""
        return self.padded(self.tile_rows * self.depth + self.lanes)

    def scratch_layout(self, matrices: Matrices) -> tuple[int, int, int]:
        """Where, in a thread's scratch, the panels, the left operand and the partial sums end."""
        columns = self.columns * len(matrices.rights)
        right = self.packs_right * columns * (self.padded(self.depth))
        left = self.packs_left * self.padded(self.strip) * self.padded(self.depth)
        left = self.strip // self.tile_rows * self.left_panel if self.copies_left else left
        sums = self.rows * columns if self.depth < matrices.length else 0
        return right, right + left, right + left + sums
