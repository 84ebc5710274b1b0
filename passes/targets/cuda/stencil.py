"""CUDA's `stencil` strategy: depthwise convolutions and pooling, with a thread for each sum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from ....dialects.base import require
from ....dialects.index import Index, Var
from ....dialects.sizes import varies
from ....dialects.target import Target
from ...lowering.points import Point
from ...nests import Form, Load, Nest, Reduce, ancestors, extent_of, volume
from ...rounding import ceil_div
from ..fields import Between
from ..ordering import by_stride, spread
from ..strategy import Choice, cut_axes
from .base import CudaStrategy
from .sizing import BLOCK, MAX_UNROLL
from .threads import Threads

MAX_TERMS = 1024
"""The longest sum that one thread takes. A longer one would lose accuracy."""
TILE = 4
"""Sums of a thread. They share its weights, and most of the pixels that they load."""
FILLING_BLOCKS = 4
"""Blocks for each multiprocessor. With fewer, a thread takes one sum."""


@dataclass(frozen=True)
class Stencil(CudaStrategy):
    """A reduction over a sliding window, with its sums in registers and no barrier or shuffle.

    Neighbouring threads take neighbouring results, so that their loads coalesce, and L1 serves the
    overlap of their windows. Each has a tile of results down the image.
    """

    name = "stencil"
    example = "bl.nn.conv2d(f32[2, 32, 20, 20], f32[32, 1, 3, 3], padding=1, groups=32)"
    takes_varying_sizes = True
    wants_registers = False

    inner: Annotated[int, Between(1)]
    """How many of the nest's last axes make up the window. Threads run along the one before."""
    tile: Annotated[int, Between(1, MAX_UNROLL)]
    """Sums of a thread, along the axis before that of the threads."""
    taps: Annotated[int, Between(0, MAX_UNROLL)]
    """Values of the window's last axis that are written out, or 0 for a loop."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For one short reduction over windows that overlap, and elementwise work around it."""
        if (reduction := _lone_reduction(nest)) is None or volume(reduction.over) > MAX_TERMS:
            return None
        kept = by_stride((axis for axis in nest.axes if axis not in reduction.over), nest.stores)
        loads = (node for node in ancestors([reduction]) if isinstance(node, Load))
        images = [x for x in loads if not x.symbols and volume(x.axes) > x.buffer.count]
        if not images or len(kept) < 2 or volume(reduction.over) > volume(kept[-2:]):
            return None  # a weight's gradient has few sums of many terms, for which `rows` is made
        window = by_stride(reduction.over, images)[::-1]  # the last one slides with the tile
        last = window[-1].extent
        taps = 0 if varies(last) or last > MAX_UNROLL else last
        is_large = volume(kept) >= TILE * BLOCK * FILLING_BLOCKS * target.multiprocessors
        tile = min(TILE, volume(kept[-2:-1])) if is_large else 1
        return Choice([cls(len(window), tile, taps).apply(nest, [*kept, *window])])

    def verify(self, nest: Nest, target: Target) -> None:
        (kept, window), reduction = cut_axes(nest, self.inner), _lone_reduction(nest)
        require(reduction, "it needs one whole reduction, and stores only after it")
        assert reduction is not None
        require(set(window) == set(reduction.over), "the last 'inner' axes must be those reduced")
        require(len(kept) >= 2, "it needs two axes beside the window")
        require(self.taps in (0, window[-1].extent), f"taps must be 0 or {window[-1].extent}")

    def _tiled(self, nest: Nest) -> list[Var]:
        """The axes of the results, with the last but one counted in tiles."""
        *outer, down, along = cut_axes(nest, self.inner)[0]
        return [*outer, Var(down.name, ceil_div(down.extent, self.tile)), along]

    def grid(self, nest: Nest) -> int:
        return ceil_div(extent_of(self._tiled(nest)), BLOCK)

    def lower(self, code: Threads, start: Point, nest: Nest, block: Index) -> None:
        (kept, window), (reduction,) = cut_axes(nest, self.inner), nest.of_type(Reduce)
        tiled, number = self._tiled(nest), block * code.size + code.thread
        with code.when(code.below(number, extent_of(tiled))):
            at = spread(tiled, code.within(number, extent_of(tiled)))
            top, down = at.pop(tiled[-2]) * self.tile, kept[-2]
            column = start.at(at)
            column.hoist(nest.stores)
            rows = [{down: top + n} for n in range(self.tile)]
            masks = [code.below(row[down], down.extent) for row in rows]
            looped = window[:-1] if self.taps else window
            taps = [{window[-1]: Index.of(n)} for n in range(self.taps)] or [{}]
            nothing = code.identity(reduction.kind, reduction.dtype)
            with code.loop(extent_of(looped), [nothing] * self.tile) as loop:
                for tap in taps:
                    shared = column.at(spread(looped, loop.index) | tap)
                    shared.hoist(reduction.args)
                    terms = (shared.at(*each).value(reduction.args[0]) for each in zip(rows, masks))
                    loop.values = code.combine_each([reduction] * self.tile, loop.values, [*terms])
            for row, mask, total in zip(rows, masks, loop.values, strict=True):
                result = code.rounded(total, reduction.dtype)
                column.at(row, mask, {reduction: result}).store(nest.stores)


def _lone_reduction(nest: Nest) -> Reduce | None:
    """The nest's only folding, if it is a whole reduction that all stores follow."""
    if len(nest.foldings) != 1 or nest.is_ordered:
        return None
    (reduction,) = nest.foldings
    kept = frozenset(nest.axes).difference(reduction.over)
    is_last = not reduction.per and all(store.axes == kept for store in nest.stores)
    return reduction if isinstance(reduction, Reduce) and is_last else None
