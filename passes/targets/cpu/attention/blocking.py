"""The fields of the CPU's `attention` strategy, and the layout of its scratch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated

from .....dialects.index import Var
from ....nests import Node, volume
from ....nests.attention import Attention
from ....rounding import ceil_div, round_up
from ...fields import OneOf
from ..base import Lanes

Area = tuple[str, Node | int]
"""A part of a thread's scratch: its kind, and the node or the number that it is for."""


@dataclass(frozen=True)
class Blocking:
    lanes: Lanes
    """Elements of a vector."""
    score_lanes: Lanes
    """The same for the elementwise work on the scores, which may have wider types."""
    tile_rows: Annotated[int, OneOf((4, 6, 8))]
    """Rows of a register tile. The last tiles of a block may have two fewer."""
    tile_vectors: int
    """The most vectors across a register tile of results. A tile of scores has two."""
    rows: int
    """Queries in a block, whose scores against all keys are held at once."""
    parts: int
    """Parts of one matrix of the batch that go to different tasks."""
    looks_ahead: bool
    """Whether a task prefetches its next matrix."""

    @property
    def panel(self) -> int:
        """The keys of a tile of scores."""
        return 2 * self.lanes

    def width(self, axis: Var) -> int:
        """Of each of the equal tiles that cover a head."""
        count = ceil_div(volume([axis]), self.lanes)
        return ceil_div(count, ceil_div(count, self.tile_vectors)) * self.lanes

    def head(self, axis: Var) -> int:
        """A head's size in whole tiles."""
        return round_up(volume([axis]), self.width(axis))

    def keys(self, view: Attention) -> int:
        """The most keys, in whole panels."""
        return round_up(volume([view.j]), self.panel)

    def line(self, view: Attention) -> int:
        """The distance between two rows of scores: odd in panels, against cache set conflicts."""
        return (self.keys(view) // self.panel | 1) * self.panel

    def scratch_sizes(self, view: Attention) -> dict[Area, int]:
        """The areas of one thread's scratch, in order."""
        rows, keys = round_up(self.rows, math.lcm(self.lanes, self.tile_rows)), self.keys(view)
        sizes: dict[Area, int] = {}
        for inner in view.inner:
            sizes["panels", inner.j_side] = keys * self.head(inner.axis)
            sizes["rows", inner.i_side] = rows * self.head(inner.axis)
        for outer in view.outer:
            head = self.head(outer.axis)
            if outer.summed == view.j:
                sizes["strips", outer.operand], sizes["sums", outer.dot] = keys * head, rows * head
            else:
                sizes["rows", outer.operand], sizes["sums", outer.dot] = rows * head, keys * head
        for number in range(max(len(view.inner), len({each.weights for each in view.outer}))):
            sizes["scores", number] = round_up(self.rows, self.tile_rows) * self.line(view)
        if view.blocks:
            sizes["live", 0] = round_up(keys // self.panel, self.panel)
        return sizes
