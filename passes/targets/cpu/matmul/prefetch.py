"""Prefetches what a product needs next, a few lines at a time while it multiplies.

The hardware does not foresee short runs that are each on another page, as a block's rows are.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .....dialects import simd
from .....dialects.index import Index
from ....lowering.points import Point
from ....nests import Load, Node, Store, ancestors, extent_of, volume
from ....rounding import ceil_div
from ...ordering import spread
from ..base import CACHE_LINE
from ..packing import Span

CACHED = 96 << 10
"""Bytes of a buffer that is small enough to be left to the cache."""


@dataclass(frozen=True)
class Prefetch:
    """The block of `access` that two spans cover, fetched over `turns` turns, now at `turn`."""

    point: Point
    access: Load | Store
    across: Span
    along: Span
    turn: Index
    turns: int

    def fetch(self, part: Index, parts: int) -> None:
        """Fetches one of `parts` parts of this turn's lines."""
        code, step = self.point.code, CACHE_LINE // self.access.dtype.bytes
        # A run that does not start on a line touches one more.
        run = ceil_div(self.along.longest, step) + bool(extent_of(self.along.axes) % step)
        runs = ceil_div(self.across.longest, self.turns * parts)
        lines = ceil_div(self.across.longest * run, self.turns * parts)
        slot = self.turn * parts + part

        def line(across: Index, along: Index) -> None:
            indices = spread(self.across.axes, self.across.start + across)
            indices |= spread(self.along.axes, self.along.start + along * step)
            at, offset = code.address(self.access.offset.substitute(self.point.indices | indices))
            code.effect(simd.PrefetchOp, (self.point.memory[self.access.buffer], at), offset=offset)

        if lines >= run:
            is_due = code.below(slot * runs, self.across.longest)
            with code.when(is_due), code.loop(runs) as outer, code.loop(run) as inner:
                line(slot * runs + outer.index, inner.index)
        else:
            is_due = code.below(slot * lines, self.across.longest * run)
            with code.when(is_due), code.loop(lines) as loop:
                line((slot * lines + loop.index) // run, (slot * lines + loop.index) % run)


def prefetches(
    point: Point,
    accesses: Iterable[Node],
    first: Span,
    second: Span,
    turn: Index,
    turns: int,
    smallest: int = CACHED,
) -> list[Prefetch]:
    """One for each large load or store among `accesses` that is contiguous along either span."""
    found: list[Prefetch] = []
    for access in accesses:
        if (
            not isinstance(access, Load | Store)
            or access.symbols
            or access.buffer.bytes <= smallest
        ):
            continue
        if access.axes.isdisjoint(first.axes) or access.axes.isdisjoint(second.axes):
            continue
        if volume(access.axes) > 2 * access.buffer.count:  # windows that overlap
            continue
        for across, along in ((first, second), (second, first)):
            if access.offset.stride(along.axes[-1]) == 1:
                found.append(Prefetch(point, access, across, along, turn, turns))
                break
    return found


def loads_of(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in ancestors(nodes) if isinstance(node, Load)]
