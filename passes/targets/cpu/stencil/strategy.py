"""The CPU's `stencil` strategy: direct convolution and pooling, channels-last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

from xdsl.ir import SSAValue

from .....dialects.base import require
from .....dialects.index import ZERO, Guard, Index, Var
from .....dialects.sizes import bound, varies
from .....dialects.target import Target
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Form, Load, Nest, Node, Store, ancestors, extent_of, volume
from ....rounding import ceil_div
from ...fields import Between
from ...ordering import by_stride, spread
from ...splitting import split
from ...strategy import Choice
from ..base import CpuStrategy, Lanes
from ..lookahead import fetch_run, large
from ..loops import task_loop
from ..sizing import lanes_for, most_tasks, tasks_for
from .tile import Span, Tile, by_block, lines, whole
from .window import MAX_TAPS, Term, is_long, roles_of

BUSY_SUMS = 8
"""A core starts two FMAs a cycle, and each takes four cycles."""
MAX_SUMS = 12
"""More would save few loads, and lengthen the code."""
MAX_WRITTEN_OUT = 16
"""Of the short axis. A longer one gets a loop."""
RUN = 512
"""Terms of a long sum that are added in registers, and runs that are added in a share."""
NO_TAP = Var("tap", 1)


@dataclass(frozen=True)
class Stencil(CpuStrategy):
    """A reduction over a sliding window, with channels in the lanes and sums in registers.

    A tile of sums runs along a row of the image, so that each element loaded serves several taps.
    Windows are clipped to the image: rows outside are skipped, and the tiles at the ends of a row
    have code of their own. A weight's gradient has a tile of taps, and is split into shares.
    """

    name = "stencil"
    example = "bl.nn.conv2d(f32[2, 32, 20, 20], f32[32, 1, 3, 3], padding=1, groups=32)"
    takes_varying_sizes = True

    lanes: Lanes
    """Channels in a vector, along the last axis."""
    vectors: Annotated[int, Between(1, 8)]
    """Vectors across the tile."""
    tile: Annotated[int, Between(1, 32)]
    """Sums along the tiled axis, which is the last one before those that are reduced."""
    taps: Annotated[int, Between(0, 32)]
    """Values of the last reduced axis that are written out; 0 if it gets a loop like the others."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For a reduction over windows whose channels are contiguous, such as a depthwise one."""
        if form.kind != "rows" or (term := Term.of(nest)) is None:
            return None
        if (roles := roles_of(nest, term)) is None:
            return None
        (lane, tiled, tap), over = (roles.lane, roles.tiled, roles.tap), term.reduction.over
        lanes = lanes_for(nest, lane, target)
        if 2 * lane.extent < lanes:
            return None
        kept = [axis for axis in nest.axes if axis not in (*over, lane, tiled)]
        # Axes with guards go outside, so that a row is tested once.
        guarded = {axis for guard in term.guards for axis in guard.index.variables}
        rows = by_stride((axis for axis in over if axis != tap), [roles.image])
        if is_long(term, roles):
            if tap is None or not volume([tiled]) <= MAX_WRITTEN_OUT or varies(tiled.extent):
                return None
            units = volume(rows) * ceil_div(volume([tap]), RUN)
            shares = max(2, min(units, most_tasks(target)), ceil_div(units, RUN))
            nest, finishing = split(nest, nest.foldings, shares)
            size = _even(volume([tap]), MAX_SUMS)
            strategy = cls(lanes, 1, tiled.extent, size, tasks=min(shares, most_tasks(target)))
            axes = [nest.axes[0], *by_stride(kept, [roles.image]), tiled, *rows, tap, lane]
            return Choice([strategy.apply(nest, axes)], finishing)
        taps = (
            0 if tap is None or varies(tap.extent) or tap.extent > MAX_WRITTEN_OUT else tap.extent
        )
        weights = taps if term.factors and taps <= MAX_TAPS else 1
        tile = _even(volume([tiled]), min(MAX_SUMS, target.registers - 1 - weights))
        is_shared = lane not in roles.image.axes and lane.extent % (2 * lanes) == 0
        vectors = 2 if is_shared and 2 * (tile + weights) <= max(target.registers, 2 * tile) else 1
        kept = by_stride(kept, nest.stores)
        units = volume(kept) * ceil_div(volume([tiled]), tile)
        strategy = cls(lanes, vectors, tile, taps, tasks=min(tasks_for(nest, lanes, target), units))
        rows.sort(key=lambda axis: axis not in guarded)
        return Choice([strategy.apply(nest, [*kept, tiled, *rows, *filter(None, [tap]), lane])])

    def verify(self, nest: Nest, target: Target) -> None:
        term = Term.of(nest)
        require(term, "it needs one reduction, with no index that is read from data")
        assert term is not None
        over, axes = term.reduction.over, nest.axes
        is_ordered = len(axes) >= len(over) + 2 and set(axes[-1 - len(over) : -1]) == set(over)
        require(
            is_ordered, "the axes must end with the tiled one, the reduced ones, and the lanes'"
        )
        _, tiled, _, tap, lane = self._axes(nest, term)
        guarded = any(lane in guard.index.variables for guard in term.guards)
        require(not guarded and not varies(lane.extent), "the lanes' axis must be plain channels")
        kept = frozenset(axes).difference(over)
        require(all(store.axes == kept for store in nest.stores), "it stores only after the sum")
        if nest.share:
            is_whole = self.taps and self.tile == tiled.extent and axes[0] == nest.share != tiled
            require(is_whole, "shares come first, and need taps and the whole tiled axis in a tile")
        else:
            require(self.taps in (0, tap.extent), f"taps must be 0 or {tap.extent}")

    def _axes(self, nest: Nest, term: Term) -> tuple[list[Var], Var, list[Var], Var, Var]:
        """The outer axes, the tiled one, the reduced ones that get loops, the tap, the lanes'."""
        count = len(term.reduction.over)
        *outer, tiled = nest.axes[: -1 - count]
        *rows, lane = nest.axes[-1 - count :]
        tap = rows.pop() if self.taps else NO_TAP
        return [axis for axis in outer if axis != nest.share], tiled, rows, tap, lane

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        term = Term.of(nest)
        assert term is not None
        start.hoist(nest.stores)
        (self._lower_shares if nest.share else self._lower_windows)(start, nest, term, task)

    def _lower_windows(self, start: Point, nest: Nest, term: Term, task: Index) -> None:
        """For each tile along a row, for each vector of channels: the sums, then the epilogue."""
        code, (outer, tiled, rows, tap, lane) = start.code, self._axes(nest, term)
        tile, width = Tile(term, lane, self.lanes, self.vectors), self.lanes * self.vectors
        count, order = ceil_div(tiled.extent, self.tile), _order(term, tiled, tap)
        results = code.local(self.tile * width, term.reduction.dtype)
        with (
            task_loop(code, extent_of(outer) * count, task, self.tasks) as unit,
            code.loop(lane.extent, step=width) as channel,
        ):
            point, number = start.at(spread(outer, unit // count)), unit % count

            turns = channel.index // width, ceil_div(lane.extent, width)

            def fetch_next(here: Point, nodes: Sequence[Node]) -> None:
                at = here.indices | {tiled: (number + 1) * self.tile, tap: ZERO, lane: ZERO}
                for each in _strided(nodes, tiled, lane):
                    stride = bound(each.offset.stride(tiled) or 0)
                    run = min(stride, lane.extent * (tap.extent if tap in each.axes else 1))
                    first = each.offset.substitute(at)
                    fetch_run(here, each, first, self.tile * run, *turns, (run, stride))

            fetch_next(point, ancestors(nest.stores, [term.reduction]))

            def block(span: Span, holding: Sequence[Guard]) -> list[SSAValue]:
                sums, known = tile.zeros(point, self.tile), list(holding)
                with lines(point, term, rows, sums, known) as line:
                    fetch_next(line, term.loads)
                    sums[:] = tile.added(line, channel.index, span, whole(tap), known, sums, order)
                for at, value in enumerate(sums):
                    code.store(value, results, at * self.lanes)
                return []

            by_block(point, term, tiled, self.tile, number, whole(tap), block)
            points = [tile.at_vector(point, channel.index, n) for n in range(self.vectors)]
            for each in points:
                each.hoist(nest.stores)
            is_whole = tiled.extent % self.tile == 0
            length = (
                self.tile
                if is_whole
                else code.minimum(self.tile, tiled.extent - number * self.tile)
            )
            with code.loop(length) as place:
                for vector, each in enumerate(points):
                    total = code.load(
                        results, place.index * width + vector * self.lanes, self.lanes
                    )
                    at = {tiled: number * self.tile + place.index}
                    each.at(at, known={term.reduction: total}).store(nest.stores)

    def _lower_shares(self, start: Point, nest: Nest, term: Term, task: Index) -> None:
        """Each row of the image is read once, and adds to all of a share's sums."""
        code, (outer, tiled, rows, tap, lane) = start.code, self._axes(nest, term)
        share, (store,), reduction = nest.share, nest.stores, term.reduction
        assert share is not None
        ways = min(ceil_div(BUSY_SUMS, self.tile * self.vectors), self.taps)
        tile, width = Tile(term, lane, self.lanes, self.vectors, ways), self.lanes * self.vectors
        blocks, run = ceil_div(tap.extent, self.taps), ceil_div(RUN, self.taps)
        runs, order = ceil_div(blocks, run), _order(term, tiled, tap)

        def update(point: Point, first: Index, sums: Sequence[SSAValue] | None) -> None:
            for place in range(self.tile * self.vectors):
                at = point.at({tiled: Index.of(place // self.vectors)})
                at = tile.at_vector(at, first, place % self.vectors)
                memory, offset = at.memory[store.buffer], at.offset(store)
                total = code.identity(reduction.kind, reduction.dtype, self.lanes)
                if sums is not None:
                    total = code.load(memory, offset, mask=at.mask)
                    for each in sums[place :: self.tile * self.vectors]:
                        total = code.combine(reduction.kind, reduction.dtype, total, each)
                code.store(total, memory, offset, at.mask)

        with task_loop(code, share.extent, task, self.tasks) as number:
            own = start.at({share: number})
            with code.loop(extent_of(outer)) as each, code.loop(lane.extent, step=width) as channel:
                update(own.at(spread(outer, each.index)), channel.index, None)
            known: list[Guard] = []
            with (
                task_loop(code, extent_of(rows) * runs, number, share.extent) as unit,
                lines(own.at(spread(rows, unit // runs)), term, outer, [], known) as point,
                code.loop(lane.extent, step=width) as channel,
            ):
                first = unit % runs * run
                count = blocks if runs == 1 else code.minimum(run, blocks - first)
                with code.loop(count, tile.zeros(point, self.tile)) as loop:
                    sums, span = loop.values, whole(tiled)
                    turn = channel.index // width * min(run, bound(blocks)) + loop.index
                    turns = ceil_div(lane.extent, width) * min(run, bound(blocks))
                    at = (
                        point.indices | spread(rows, (unit + 1) // runs) | {tiled: ZERO, lane: ZERO}
                    )
                    at[tap] = (unit + 1) % runs * (run * self.taps)
                    for each in _strided(term.loads, tap, lane):
                        length = min(volume([tap]), run * self.taps) * bound(
                            each.offset.stride(tap) or 0
                        )
                        fetch_run(point, each, each.offset.substitute(at), length, turn, turns)
                    add = lambda taps, holding: tile.added(
                        point, channel.index, span, taps, [*known, *holding], sums, order
                    )
                    loop.values = by_block(
                        point, term, tap, self.taps, first + loop.index, span, add
                    )
                update(point, channel.index, loop.values)


def _strided(nodes: Sequence[Node], along: Var, lane: Var) -> list[Load | Store]:
    """The accesses that are worth prefetching: vectors that jump by a pixel along an axis."""
    found = (each for each in large(nodes) if lane in each.axes)
    return [each for each in found if bound(each.offset.stride(along) or 0) > 0]


def _even(count: int, most: int) -> int:
    """The size of the fewest equal blocks, of at most `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, max(most, 1)))


def _order(term: Term, tiled: Var, tap: Var) -> Callable[[tuple[int, int]], int]:
    """Terms go in the order of the elements that they share, so that each is live briefly."""
    image = next((load for load in term.loads if {tiled, tap} <= load.axes), None)
    steps = [bound(image.offset.stride(axis) or 0) if image else 0 for axis in (tiled, tap)]
    if min(volume([tiled]), volume([tap])) > MAX_TAPS:  # the weights would not fit the registers
        return lambda pair: pair[1]
    return lambda pair: pair[0] * steps[0] + pair[1] * steps[1]
