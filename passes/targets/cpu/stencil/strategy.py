"""The CPU's `stencil` strategy: direct convolution and pooling, channels-last."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from .....dialects.base import require
from .....dialects.index import Index, Var
from .....dialects.sizes import varies
from .....dialects.target import Target
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Form, Nest, volume
from ....rounding import ceil_div
from ...fields import Between
from ...ordering import by_stride
from ...splitting import split
from ...strategy import Choice
from ..base import CpuStrategy, Lanes
from ..sizing import lanes_for, most_tasks, tasks_for
from .lowering import RUN, Loops
from .tile import Tile
from .window import MAX_TAPS, Term, is_long, roles_of

MAX_SUMS = 12
"""More would save few loads, and lengthen the code."""
MAX_WRITTEN_OUT = 16
"""Of the short axis. A longer one gets a loop."""
MAX_GRADIENT_TAPS = 64
"""Along a row. Each tile of them has code of its own."""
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
        if 2 * lane.extent < lanes and lane in roles.image.axes:
            return None
        kept = [axis for axis in nest.axes if axis not in (*over, lane, tiled)]
        # Axes with guards go outside, so that a row is tested once.
        guarded = {axis for guard in term.guards for axis in guard.index.variables}
        rows = by_stride((axis for axis in over if axis != tap), [roles.image])
        if is_long(term, roles):
            if tap is None or volume([tiled]) > MAX_GRADIENT_TAPS or varies(tiled.extent):
                return None
            units = volume(rows) * ceil_div(volume([tap]), RUN)
            shares = max(2, min(units, most_tasks(target)), ceil_div(units, RUN))
            nest, finishing = split(nest, nest.foldings, shares)
            sizes = (_even(volume([axis]), MAX_SUMS) for axis in (tiled, tap))
            strategy = cls(lanes, 1, *sizes, tasks=min(shares, most_tasks(target)))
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
        loops = self._loops(nest, term)
        tiled, tap, lane = loops.tiled, loops.tap, loops.tile.lane
        require(not varies(lane.extent), "the lanes' axis must have a fixed size")
        kept = frozenset(axes).difference(over)
        require(all(store.axes == kept for store in nest.stores), "it stores only after the sum")
        if nest.share:
            is_short = not varies(tiled.extent) and tiled.extent <= MAX_GRADIENT_TAPS
            fits = self.taps and is_short and axes[0] == nest.share != tiled
            require(fits, "shares come first, and need taps and a short tiled axis")
        else:
            require(self.taps in (0, tap.extent), f"taps must be 0 or {tap.extent}")

    def _loops(self, nest: Nest, term: Term) -> Loops:
        count = len(term.reduction.over)
        *outer, tiled = nest.axes[: -1 - count]
        *rows, lane = nest.axes[-1 - count :]
        tap, tile = rows.pop() if self.taps else NO_TAP, Tile(term, lane, self.lanes, self.vectors)
        return Loops(nest, tile, outer[bool(nest.share) :], tiled, rows, tap, self.tile)

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        term = Term.of(nest)
        assert term is not None
        start.hoist(nest.stores)
        if nest.share:
            self._loops(nest, term).over_shares(start, task, self.tasks, self.taps)
        else:
            self._loops(nest, term).over_windows(start, task, self.tasks)


def _even(count: int, most: int) -> int:
    """The size of the fewest equal blocks, of at most `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, max(most, 1)))
