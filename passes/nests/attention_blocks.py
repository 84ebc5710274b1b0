"""The CPU's blocking of attention, which its schedule and its lowering both work from."""

from __future__ import annotations

from dataclasses import dataclass

from ...dialects.index import Var
from ..rounding import ceil_div, round_up
from .attention import Attention
from .nodes import Node

Area = tuple[str, Node | int]
"""A part of a thread's scratch: its kind, and the node or the number that it is for."""


@dataclass(frozen=True)
class Blocking:
    """The numbers of the CPU's `attention` strategy."""

    lanes: int
    tile_rows: int
    tile_vectors: int
    """The most that a tile of results may have. One of scores has two."""
    rows: int
    parts: int
    tasks: int

    @property
    def panel(self) -> int:
        """The keys of a tile of scores."""
        return 2 * self.lanes

    def vectors(self, axis: Var) -> int:
        """Of each of the equal tiles that cover a head."""
        count = ceil_div(axis.extent, self.lanes)
        return ceil_div(count, ceil_div(count, self.tile_vectors))

    def head(self, axis: Var) -> int:
        """A head's size in whole tiles."""
        width = self.vectors(axis) * self.lanes
        return round_up(axis.extent, width)

    def keys(self, view: Attention) -> int:
        """The number of keys in whole panels."""
        return round_up(view.j.extent, self.panel)

    def line(self, view: Attention) -> int:
        """The distance between two rows of scores: an odd number of vectors, to spread the sets."""
        return self.keys(view) + self.lanes

    def scratch_sizes(self, view: Attention) -> dict[Area, int]:
        """The areas of one thread's scratch, in order."""
        rows, keys = round_up(self.rows, self.lanes), self.keys(view)
        sizes: dict[Area, int] = {}
        for inner in view.inner:
            sizes["panels", inner.j_side] = keys * self.head(inner.axis)
            sizes["rows", inner.i_side] = rows * self.head(inner.axis)
        for outer in view.outer:
            head = self.head(outer.axis)
            sizes["rows", outer.operand] = (keys if outer.summed == view.j else rows) * head
            if outer.summed == view.i:
                sizes["sums", outer.dot] = keys * head
        for number in range(max(len(view.inner), len({each.weights for each in view.outer}))):
            sizes["scores", number] = self.rows * self.line(view)
        return sizes
