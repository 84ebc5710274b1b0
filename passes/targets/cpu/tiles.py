"""The `tiles` strategy: elementwise work that loads and stores many elements at each point."""

from __future__ import annotations

from dataclasses import dataclass

from ....dialects.base import require
from ....dialects.index import ZERO, Guard, Index
from ....dialects.sizes import varies
from ....dialects.target import Target
from ...lowering import Code
from ...lowering.points import Point
from ...nests import Buffer, Form, Load, Nest, Store, extent_of, volume
from ...rounding import ceil_div
from ..ordering import by_stride, spread
from ..strategy import Choice
from .base import CpuStrategy, Lanes
from .lookahead import fetch_run, large
from .loops import task_loop
from .sizing import lanes_for, tasks_for

MANY = 8
"""Loads or stores in one tensor, from which the hardware's prefetchers lose track."""


@dataclass(frozen=True)
class Tiles(CpuStrategy):
    """Elementwise work on a tile of pixels, a vector of channels at a time, as in `ten.transform`.

    While it walks the channels of one tile, it prefetches the next tile in the order of memory.
    """

    name = "tiles"
    example = "bl.nn.conv2d(f32[2, 64, 16, 16], f32[64, 64, 3, 3], padding=1)"
    takes_varying_sizes = True

    lanes: Lanes
    """Channels in a vector, along the last axis."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For many contiguous loads or stores of one tensor, as in a transform or in pooling."""
        accesses = [*nest.loads, *nest.stores]
        if form.kind != "cells" or len(nest.axes) < 2:
            return None
        *outer, lane = by_stride(nest.axes, nest.stores)
        counts = sorted(sum(x.buffer is y.buffer for y in accesses) for x in accesses)
        is_contiguous = all(each.offset.stride(lane) in (0, 1) for each in accesses)
        lanes = lanes_for(nest, lane, target)
        if counts[-1] < MANY or not is_contiguous or varies(lane.extent) or lane.extent % lanes:
            return None
        tasks = min(tasks_for(nest, lanes, target), volume(outer))
        if tasks < min(target.threads, tasks_for(nest, lanes, target)):
            return None
        return Choice([cls(lanes, tasks=tasks).apply(nest, [*outer, lane])])

    def verify(self, nest: Nest, target: Target) -> None:
        require(not nest.foldings and not nest.is_ordered, "it does only elementwise work")
        require(nest.axes and not varies(nest.axes[-1].extent), "it needs a fixed last axis")

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        *outer, lane = nest.axes
        start.hoist(nest.stores)
        with task_loop(code, extent_of(outer), task, self.tasks) as unit:
            point, following = start.at(spread(outer, unit)), spread(outer, unit + 1) | {lane: ZERO}
            point.hoist(nest.stores)
            with code.loop(lane.extent, step=self.lanes) as loop:
                turn, turns = loop.index // self.lanes, ceil_div(lane.extent, self.lanes)
                for access, length in _runs(nest, lane.extent):
                    fetch_run(
                        point, access, access.offset.substitute(following), length, turn, turns
                    )
                channel = loop.index + code.lane(self.lanes)
                inside = code.holds([Guard(0, channel, lane.extent)])
                point.at({lane: channel}, inside).store(nest.stores)


def _runs(nest: Nest, channels: int) -> list[tuple[Load | Store, int]]:
    """The stretches of memory that one tile touches: the first access of each, and its length."""
    found: dict[tuple[Buffer, Index], tuple[Load | Store, int]] = {}
    accesses = [x for x in large(nest.nodes) if nest.axes[-1] in x.axes]
    for access in sorted(accesses, key=lambda each: each.offset.low):
        own = access.buffer, access.offset
        first, length = found.pop(own, (access, 0))
        found[access.buffer, access.offset + channels] = first, length + channels
    return list(found.values())
