"""Attention's microkernel: register tiles of products between areas of the scratch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from .....dialects import simd
from .....dialects.index import ZERO, Index
from .....dialects.types import dtype_of
from ....lowering import Code
from ..matmul.microkernel import hold


@dataclass(frozen=True)
class Tiles:
    """Every index is an address in `scratch`."""

    code: Code
    scratch: SSAValue
    lanes: int
    rows: int

    def strips(self, count: Index | int) -> Iterator[list[Index]]:
        """Opens a loop over whole tiles, and then one over tiles of two rows fewer.

        Each gives its tile's rows. So 32 rows are four tiles of 6 and two of 4, with none to spare.
        """
        code, half = self.code, self.rows // 2
        pairs = (code.maximum(count, 0) + 1) // 2
        tiles = (pairs + (half - 1)) // half
        short = code.maximum(code.minimum(tiles, tiles * half - pairs), 0)
        whole = code.maximum(tiles - short, 0)
        for rows, number, first in (
            (self.rows, whole, ZERO),
            (self.rows - 2, short, whole * self.rows),
        ):
            if number.high > 0:
                with code.loop(number) as loop:
                    yield [first + loop.index * rows + n for n in range(rows)]

    def multiply(
        self,
        depth: Index | int,
        lefts: Callable[[Index], Sequence[Index]],
        right: Callable[[Index], Index],
        width: int,
        run: int | None = None,
    ) -> Sequence[SSAValue]:
        """Row by row, the sums over k of each scalar at `lefts(k)` times the row at `right(k)`.

        With `run`, those rows are one after another only for so many k at a time.
        """
        code, lanes = self.code, self.lanes

        def steps(first: Index, count: Index | int, sums: Sequence[SSAValue]) -> Sequence[SSAValue]:
            start = right(first) if run else ZERO
            with code.loop(count, sums) as loop:
                at = start + loop.index * width if run else right(loop.index)
                vectors = [code.load(self.scratch, at + n, lanes) for n in range(0, width, lanes)]
                vectors = [hold(code, x) for x in vectors]
                olds, news = iter(loop.values), list[SSAValue]()
                for place in lefts(first + loop.index):
                    scalar = code.load(self.scratch, place)
                    news += [code.fma(scalar, vector, next(olds)) for vector in vectors]
                loop.values = news
            return loop.values

        zero = code.constant(0, dtype_of(self.scratch), lanes)
        zeros = [zero] * (len(lefts(ZERO)) * width // lanes)
        code.effect(simd.EvictOp)
        if run is None:
            return steps(ZERO, depth, zeros)
        with code.loop(depth, zeros, step=run) as loop:
            loop.values = steps(loop.index, code.minimum(run, depth - loop.index), loop.values)
        return loop.values

    def put(self, sums: Sequence[SSAValue], rows: Sequence[Index], adds: bool = False) -> None:
        """Stores a tile's rows at these addresses, or adds them to what is there."""
        code, vectors = self.code, len(sums) // len(rows)
        for number, value in enumerate(sums):
            at = rows[number // vectors] + number % vectors * self.lanes
            if adds:
                before = code.load(self.scratch, at, self.lanes)
                value = code.combine("add", dtype_of(self.scratch), before, value)
            code.store(value, self.scratch, at)
