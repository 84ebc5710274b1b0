"""How the microkernel reads the left operand: in place, packed, or from a panel for each tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from xdsl.ir import SSAValue

from .....dialects.index import Index
from ....lowering import Code
from ....lowering.points import Point
from ....rounding import ceil_div
from ...matrices import Matrices
from ...ordering import spread
from ..packing import Packer, Span, runs_along
from .tiling import Tiling

Readers = Sequence[Callable[[Index], SSAValue]]
"""For each row of a tile, the left operand's element at a position along K."""


class Left(NamedTuple):
    """The left operand in one step along K."""

    point: Point
    matrices: Matrices
    tiling: Tiling
    base: Index
    """Where this thread's scratch starts."""
    summed: Span

    @property
    def code(self) -> Code:
        return self.point.code

    @property
    def scratch(self) -> SSAValue:
        assert self.matrices.nest.scratch is not None
        return self.point.memory[self.matrices.nest.scratch]

    def readers(self, strip: Span) -> Callable[[Index], Readers]:
        """Prepares a strip. The result gives the readers of the tile that starts at a row."""
        tiling = self.tiling
        if tiling.copies_left:
            return self._in_panels(strip)
        read = (self._packed if tiling.packs_left else self._in_place)(strip)

        def of_tile(first: Index) -> Readers:
            """A row past the end repeats the last one, and is not stored."""
            rows = [first + n for n in range(tiling.tile_rows)]
            if self.matrices.real.height % tiling.tile_rows:
                rows[1:] = (self.code.minimum(each, strip.count - 1) for each in rows[1:])
            return [partial(read, each) for each in rows]

        return of_tile

    def _packed(self, strip: Span) -> Callable[[Index, Index], SSAValue]:
        """Packs a strip in the order that it has in memory, and gives a function that reads it."""
        code, tiling, left = self.code, self.tiling, self.matrices.left
        start = self.base + tiling.scratch_layout(self.matrices)[0]
        by_rows = runs_along(left, strip.axes) <= runs_along(left, self.summed.axes)
        line = tiling.padded(tiling.depth if by_rows else tiling.strip)
        Packer(self.point, left, tiling.lanes).copy(
            *((strip, self.summed) if by_rows else (self.summed, strip)),
            lambda outer, inner, x: code.store(x, self.scratch, start + outer * line + inner),
        )
        down, along = (line, 1) if by_rows else (1, line)
        return lambda row, k: code.load(self.scratch, start + row * down + k * along)

    def _in_place(self, strip: Span) -> Callable[[Index, Index], SSAValue]:
        def read(row: Index, k: Index) -> SSAValue:
            indices = spread(strip.axes, strip.start + row)
            indices |= spread(self.summed.axes, self.summed.start + k)
            return self.point.at(indices).value(self.matrices.left)

        return read

    def _in_panels(self, strip: Span) -> Callable[[Index], Readers]:
        """Copies a strip of a transposed operand into a panel for each tile, as BLIS packs A."""
        code, tiling, rows, lanes = self.code, self.tiling, self.tiling.tile_rows, self.tiling.lanes
        start = self.base + tiling.scratch_layout(self.matrices)[0]
        height = self.matrices.real.height

        def place(row: Index, k: Index) -> Index:
            return start + row // rows * tiling.left_panel + k * rows

        def copy(count: Index | int, is_masked: bool) -> None:
            """A vector may be longer than a tile's rows. The next k overwrites the surplus."""
            unroll = None if is_masked else ceil_div(tiling.strip, rows)
            with (
                code.loop(self.summed.count) as k,
                code.loop(count, step=rows, unroll=unroll) as row,
            ):
                for at in range(0, rows, lanes):
                    position = strip.start + row.index + at + code.lane(lanes)
                    indices = spread(strip.axes, position)
                    indices |= spread(self.summed.axes, self.summed.start + k.index)
                    mask = code.below(position, height) if is_masked else None
                    vector = self.point.at(indices, mask).value(self.matrices.left)
                    code.store(vector, self.scratch, place(row.index, k.index) + at)

        code.choose(
            code.below(strip.start + tiling.strip + lanes - 1, height),
            partial(copy, tiling.strip, False),
            partial(copy, strip.count, True),
        )
        return lambda row: [
            lambda k, n=n: code.load(self.scratch, place(row, k) + n) for n in range(rows)
        ]
