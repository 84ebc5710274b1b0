"""The `cumulate` strategy: a prefix scan along each line."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from ....dialects.base import require
from ....dialects.index import Index
from ....dialects.simt import WARP
from ....dialects.target import Target
from ...lowering.points import Point
from ...nests import Cumulate, Form, Nest, contiguous_axis, extent_of, volume
from ...rounding import ceil_div, power_at_least
from ..fields import OneOf
from ..strategy import Choice
from .base import CudaStrategy, TeamSize, require_ordered
from .sizing import BLOCK, in_memory_order
from .teams import Team, Term
from .threads import Threads, at_position

LONG_LINE = 4 * BLOCK
"""A shorter line does not pay for the barriers of a scan across warps."""


@dataclass(frozen=True)
class Cumulation(CudaStrategy):
    """A team of threads scans a line, an element for each at a time, and carries the total on."""

    name = "cumulate"
    example = "bl.cumulative_sum(f32[512, 1000], axis=1)"
    takes_varying_sizes = True

    inner: Annotated[int, OneOf((1,))]
    """How many of the nest's last axes make up a line."""
    team: TeamSize
    """Threads for each line."""
    along: bool
    """Whether neighbouring threads are on the same line, or on neighbouring lines."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For every running reduction. A few long lines get a block each."""
        if not nest.of_type(Cumulate):
            return None
        axis = form.row[0]
        free = in_memory_order((each for each in nest.axes if each != axis), nest)
        lines, along = volume(free), not free or contiguous_axis(nest) == axis
        # The order of the sums depends on the shape alone.
        is_long = volume([axis]) > LONG_LINE and lines < target.multiprocessors * WARP
        if along:
            team = BLOCK if is_long else min(WARP, power_at_least(volume([axis])))
        else:
            team = BLOCK // min(WARP, power_at_least(lines)) if is_long else 1
        return Choice([cls(1, team, along).apply(nest, [*free, axis])])

    def verify(self, nest: Nest, target: Target) -> None:
        require(len(nest.of_type(Cumulate)) == 1, "it needs exactly one running reduction")
        require_ordered(nest, self.inner)

    def grid(self, nest: Nest) -> int:
        return ceil_div(extent_of(nest.axes[:-1]), BLOCK // self.team)

    def lower(self, code: Threads, start: Point, nest: Nest, block: Index) -> None:
        (*free, axis), (node,) = nest.axes, nest.of_type(Cumulate)
        size, along = self.team, self.along
        team = Team(code, size, 1 if along else code.size // size)
        peers = Team(code, code.size // size, size if along else 1)
        line = at_position(start, free, block * peers.size + peers.rank)
        line.hoist(nest.stores)
        nothing = code.identity(node.kind, node.dtype)
        with code.loop(axis.extent, [nothing], step=size) as loop:
            step = loop.index + team.rank
            place = axis.extent - 1 - step if node.reverse else step
            point = line.at({axis: place}, code.below(step, axis.extent))
            value = code.select(point.mask, point.value(node.args[0]), nothing)
            point.known[node], carry = team.cumulate(
                Term(node.kind, node.dtype, value), *loop.values
            )
            point.store(nest.stores)
            loop.values = [carry]
