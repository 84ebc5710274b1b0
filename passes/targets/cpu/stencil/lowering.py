"""The loops around a stencil's register tile: for windows, and for the shares of a long sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.ir import SSAValue

from .....dialects.index import ZERO, Guard, Index, Var
from .....dialects.sizes import bound
from ....lowering.points import Point
from ....nests import Load, Nest, Node, Store, ancestors, extent_of, volume
from ....rounding import ceil_div
from ...ordering import spread
from ..lookahead import fetch_run, large
from ..loops import task_loop
from .tile import Span, Tile, by_block, lines, whole
from .window import MAX_TAPS

BUSY_SUMS = 8
"""A core starts two FMAs a cycle, and each takes four cycles."""
RUN = 512
"""Terms of a long sum that are added in registers, and runs that are added in a share."""


@dataclass(frozen=True)
class Loops:
    nest: Nest
    tile: Tile
    outer: Sequence[Var]
    tiled: Var
    rows: Sequence[Var]
    """The reduced axes that get loops."""
    tap: Var
    size: int
    """Values of the tiled axis in a tile."""

    @property
    def width(self) -> int:
        return self.tile.lanes * self.tile.vectors

    @property
    def order(self) -> Callable[[tuple[int, int]], int]:
        """Terms go in the order of the elements that they share, so that each is live briefly."""
        pair = self.tiled, self.tap
        image = next((load for load in self.tile.term.loads if {*pair} <= load.axes), None)
        if image is None or min(volume([axis]) for axis in pair) > MAX_TAPS:
            return lambda term: term[1]  # the weights would not fit the registers
        along, across = (bound(image.offset.stride(axis) or 0) for axis in pair)
        return lambda term: term[0] * along + term[1] * across

    def _strided(self, nodes: Sequence[Node], along: Var) -> list[tuple[Load | Store, int]]:
        """The accesses that are worth prefetching, and the pixel by which each jumps."""
        found = [(each, bound(each.offset.stride(along) or 0)) for each in large(nodes)]
        return [
            (each, stride) for each, stride in found if self.tile.lane in each.axes and stride > 0
        ]

    def over_windows(self, start: Point, task: Index, tasks: int) -> None:
        """For each tile along a row, for each vector of channels: the sums, then the epilogue."""
        code, tile, tiled, lane = start.code, self.tile, self.tiled, self.tile.lane
        count, taps = ceil_div(tiled.extent, self.size), whole(self.tap)
        results = code.local(self.size * self.width, tile.term.reduction.dtype)
        with (
            task_loop(code, extent_of(self.outer) * count, task, tasks) as unit,
            code.loop(lane.extent, step=self.width) as channel,
        ):
            point, number = start.at(spread(self.outer, unit // count)), unit % count
            fetch = partial(self._fetch_tile, (number + 1) * self.size, channel.index)
            fetch(point, ancestors(self.nest.stores, [tile.term.reduction]))

            def block(span: Span, holding: Sequence[Guard]) -> list[SSAValue]:
                sums, known = tile.zeros(point, self.size), list(holding)
                with lines(point, tile.term, self.rows, sums, known) as line:
                    fetch(line, tile.term.loads)
                    sums[:] = tile.added(line, channel.index, span, taps, known, sums, self.order)
                for at, value in enumerate(sums):
                    code.store(value, results, at * tile.lanes)
                return []

            across = taps if self.tap in self.nest.axes else whole(self.rows[-1])
            by_block(point, tile.term, tiled, self.size, number, across, block)
            # A masked store is slow on some CPUs, so only the last vector gets one.
            finish = partial(self._finish, point, results, number * self.size, channel.index)
            is_whole = code.below(channel.index + self.width, lane.extent + 1)
            code.choose(is_whole, partial(finish, False), partial(finish, True))

    def _fetch_tile(
        self, first: Index, channel: Index, point: Point, nodes: Sequence[Node]
    ) -> None:
        lane, tap = self.tile.lane, self.tap
        at = point.indices | {self.tiled: first, tap: ZERO, lane: ZERO}
        turn = channel // self.width, ceil_div(lane.extent, self.width)
        for each, stride in self._strided(nodes, self.tiled):
            run = min(stride, lane.extent * (tap.extent if tap in each.axes else 1))
            if stride > self.width:  # else the tile is one run already
                start = each.offset.substitute(at)
                fetch_run(point, each, start, self.size * run, *turn, (run, stride))

    def _finish(
        self, point: Point, results: SSAValue, first: Index, channel: Index, is_masked: bool
    ) -> None:
        """The epilogue, as a loop over the sums on the stack."""
        code, tile, extent = point.code, self.tile, self.tiled.extent
        vectors = [tile.at_vector(point, channel, n, is_masked) for n in range(tile.vectors)]
        for each in vectors:
            each.hoist(self.nest.stores)
        length = code.minimum(self.size, extent - first) if extent % self.size else self.size
        with code.loop(length) as place:
            for number, each in enumerate(vectors):
                total = code.load(
                    results, place.index * self.width + number * tile.lanes, tile.lanes
                )
                known: dict[Node, SSAValue] = {tile.term.reduction: total}
                each.at({self.tiled: first + place.index}, known=known).store(self.nest.stores)

    def over_shares(self, start: Point, task: Index, tasks: int, taps: int) -> None:
        """Each row of the image is read once, in blocks of `taps`, and adds to a share's sums."""
        code, share, lane = start.code, self.nest.share, self.tile.lane
        assert share is not None
        runs = ceil_div(ceil_div(self.tap.extent, taps), ceil_div(RUN, taps))
        starts = range(0, self.tiled.extent, self.size)
        spans = [Span(self.tiled, Index.of(n), min(self.size, starts.stop - n)) for n in starts]
        with task_loop(code, share.extent, task, tasks) as number:
            own, known = start.at({share: number}), list[Guard]()
            with (
                code.loop(extent_of(self.outer)) as each,
                code.loop(lane.extent, step=self.width) as channel,
            ):
                self._update(
                    own.at(spread(self.outer, each.index)), channel.index, whole(self.tiled)
                )
            with task_loop(code, extent_of(self.rows) * runs, number, share.extent) as unit:
                row = own.at(spread(self.rows, unit // runs))
                with (
                    lines(row, self.tile.term, self.outer, [], known) as point,
                    code.loop(lane.extent, step=self.width) as channel,
                ):
                    for span in spans:
                        sums = self._run(point, channel.index, span, unit, runs, taps, known)
                        self._update(point, channel.index, span, sums)

    def _run(
        self,
        point: Point,
        channel: Index,
        span: Span,
        unit: Index,
        runs: int,
        taps: int,
        known: Sequence[Guard],
    ) -> Sequence[SSAValue]:
        """The sums of one run of a row, while the next run is prefetched."""
        code, tap, lane = point.code, self.tap, self.tile.lane
        tile = replace(
            self.tile, ways=min(ceil_div(BUSY_SUMS, span.count * self.tile.vectors), taps)
        )
        blocks, most = ceil_div(tap.extent, taps), ceil_div(RUN, taps)
        first, longest = unit % runs * most, min(most, bound(blocks))
        ahead = point.indices | spread(self.rows, (unit + 1) // runs)
        ahead |= {self.tiled: ZERO, lane: ZERO, tap: (unit + 1) % runs * (most * taps)}
        count = blocks if runs == 1 else code.minimum(most, blocks - first)
        with code.loop(count, tile.zeros(point, span.count)) as loop:
            turn = channel // self.width * longest + loop.index
            turns, sums = ceil_div(lane.extent, self.width) * longest, loop.values
            for each, stride in self._strided(tile.term.loads, tap):
                start = each.offset.substitute(ahead)
                fetch_run(point, each, start, longest * taps * stride, turn, turns)

            def block(some: Span, holding: Sequence[Guard]) -> list[SSAValue]:
                return tile.added(point, channel, span, some, [*known, *holding], sums, self.order)

            loop.values = by_block(point, tile.term, tap, taps, first + loop.index, span, block)
        return loop.values

    def _update(
        self, point: Point, channel: Index, span: Span, sums: Sequence[SSAValue] | None = None
    ) -> None:
        """Adds `sums` to the share's, or without any, clears those."""
        code, tile, (store,) = point.code, self.tile, self.nest.stores
        reduction, count = tile.term.reduction, span.count * tile.vectors
        for place in range(count):
            at = point.at({self.tiled: span.start + place // tile.vectors})
            at = tile.at_vector(at, channel, place % tile.vectors)
            memory, offset = at.memory[store.buffer], at.offset(store)
            total = code.identity(reduction.kind, reduction.dtype, tile.lanes)
            if sums is not None:
                total = code.load(memory, offset, mask=at.mask)
                for each in sums[place::count]:
                    total = code.combine(reduction.kind, reduction.dtype, total, each)
            code.store(total, memory, offset, at.mask)
