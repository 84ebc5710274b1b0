"""Stable sorts of pairs of a key and a position, in one thread's memory.

Neither has a branch that depends on the order of the keys. Few pairs are ranked by counting, for
a vector of keys at a time, those that come before. Many go through an LSD radix sort.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.arith import ShRUIOp
from xdsl.ir import SSAValue

from .....dialects.index import ZERO, Index
from .....dialects.types import BOOL, I64, DType, dtype_of
from ....lowering import Code
from ....rounding import ceil_div

COUNTED_VECTORS = 12
"""Up to so many vectors of keys, comparing all pairs is faster than the radix sort's passes."""

Pair = tuple[SSAValue, SSAValue]


class Pairs(NamedTuple):
    """Two sides, which a sort moves the pairs between. Each has `room` keys and then positions.

    A vector that starts at any pair must lie inside `memory`.
    """

    code: Code
    memory: SSAValue
    start: Index
    room: int
    lanes: int

    @property
    def dtype(self) -> DType:
        """Of the keys and the positions."""
        return dtype_of(self.memory)

    def _place(self, side: Index | int, at: Index) -> Index:
        return self.start + side * (2 * self.room) + at

    def key(self, side: Index | int, at: Index, lanes: int = 1) -> SSAValue:
        return self.code.load(self.memory, self._place(side, at), lanes)

    def position(self, side: Index | int, at: Index) -> SSAValue:
        return self.code.load(self.memory, self._place(side, at) + self.room)

    def get(self, side: Index | int, at: Index) -> Pair:
        return self.key(side, at), self.position(side, at)

    def put(self, side: Index | int, at: Index, pair: Pair) -> None:
        self.code.store(pair[0], self.memory, self._place(side, at))
        self.code.store(pair[1], self.memory, self._place(side, at) + self.room)

    def sort(self, count: Index, digit_bits: int) -> Index:
        """Sorts the first `count` pairs of side 0 by their keys. Gives the side they end on."""
        code = self.code

        def few() -> list[SSAValue]:
            self.sort_by_counting(count)
            return [code.constant(1, I64)]

        is_few = code.below(count, COUNTED_VECTORS * self.lanes + 1)
        (side,) = code.choose(is_few, few, lambda: self._sort_by_radix(count, digit_bits))
        return code.variable(side, 2)

    def sort_by_counting(self, count: Index) -> None:
        """From side 0 to side 1. A pair's rank is the number of pairs that come before it."""
        code, dtype, lanes = self.code, self.dtype, self.lanes
        ranks = code.local(lanes, dtype)

        def counted(rank: SSAValue, start: Index, stop: Index, relation: str) -> SSAValue:
            with code.loop(stop, [rank], start=start) as loop:
                other = self.key(0, loop.index)
                is_before = code.compare(relation or "lt", other, own)
                if not relation:  # inside the vector, a tie counts for the later lanes
                    is_earlier = code.compare("lt", code.index(loop.index - start, dtype), lane)
                    is_tied = code.both(is_earlier, code.compare("eq", other, own))
                    is_before = code.apply("or", BOOL, is_before, is_tied or is_before)
                loop.values = [plus(code, dtype, loop.values[0], is_before)]
            return loop.values[0]

        with code.loop(count, step=lanes) as vector:
            first, lane = vector.index, code.index(code.lane(lanes), dtype)
            own, stop = self.key(0, first, lanes), code.minimum(first + lanes, count)
            rank = counted(code.constant(0, dtype, lanes), ZERO, first, "le")
            rank = counted(counted(rank, first, stop, ""), stop, count, "lt")
            code.store(rank, ranks, 0)
            with code.loop(code.minimum(lanes, count - first)) as each:
                at = code.variable(code.load(ranks, each.index), self.room)
                self.put(1, at, self.get(0, first + each.index))

    def _sort_by_radix(self, count: Index, bits: int) -> Sequence[SSAValue]:
        """One counting sort for each digit of key - least key, unless it is 0 in all the keys.

        So small integers take one pass whatever their type, and 16-bit floats two.
        """
        code, dtype = self.code, self.dtype
        least, spread = self._range(count)
        starts, mask = code.local(1 << bits, dtype), code.constant((1 << bits) - 1, dtype)
        zero, one = code.constant(0, dtype), code.constant(1, dtype)
        with code.loop(ceil_div(dtype.bits, bits), [code.constant(0, I64)]) as turn:
            shift, side = code.index(turn.index * bits, dtype), code.variable(turn.values[0], 2)
            digit = lambda x: code.apply("and", dtype, code.op(ShRUIOp, x, shift), mask)
            bucket = lambda key: code.variable(
                digit(code.apply("sub", dtype, key, least)), 1 << bits
            )

            def take_place(key: SSAValue) -> SSAValue:
                place = code.load(starts, at := bucket(key))
                code.store(code.apply("add", dtype, place, one), starts, at)
                return place

            with code.when(code.compare("ne", digit(spread), zero), turn.values) as needed:
                with code.loop(1 << bits, step=self.lanes) as loop:
                    code.store(code.splat(zero, self.lanes), starts, loop.index)
                with code.loop(count, unroll=2) as loop:
                    take_place(self.key(side, loop.index))
                with code.loop(1 << bits, [zero], unroll=4) as loop:
                    size = code.load(starts, loop.index)
                    code.store(loop.values[0], starts, loop.index)
                    loop.values = [code.apply("add", dtype, loop.values[0], size)]
                with code.loop(count) as loop:
                    pair = self.get(side, loop.index)
                    self.put(1 - side, code.variable(take_place(pair[0]), self.room), pair)
                needed.values = [code.index(1 - side, I64)]
            turn.values = needed.values
        return turn.values

    def _range(self, count: Index) -> tuple[SSAValue, SSAValue]:
        """The least key, and the bits that are set in any key's distance from it."""
        code, dtype, lanes = self.code, self.dtype, self.lanes

        def folded(kind: str, start: int, offset: SSAValue) -> SSAValue:
            with code.loop(count, [code.constant(start, dtype, lanes)], step=lanes) as loop:
                keys = code.apply("sub", dtype, self.key(0, loop.index, lanes), offset)
                is_real = code.below(loop.index + code.lane(lanes), count)
                terms = code.select(is_real, keys, code.constant(start, dtype))
                loop.values = [code.apply(kind, dtype, loop.values[0], terms)]
            return code.combine_lanes(kind, dtype, loop.values[0])

        least = folded("min", int(dtype.highest), code.constant(0, dtype))
        return least, folded("or", 0, least)


def plus(code: Code, dtype: DType, total: SSAValue, condition: SSAValue) -> SSAValue:
    """`total`, and 1 more where `condition` holds."""
    return code.apply("add", dtype, total, code.convert(condition, dtype))
