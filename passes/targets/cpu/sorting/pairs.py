"""Stable sorts of pairs of a key and a position, in one thread's memory.

Neither has a branch that depends on the order of the keys. Few pairs are ranked by counting, for
a vector of keys at a time, those that come before. Many go through an LSD radix sort.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xdsl.dialects.arith import ShRUIOp
from xdsl.ir import SSAValue

from .....dialects.index import ZERO, Index
from .....dialects.types import BOOL, I64, DType, dtype_of
from ....lowering import Code

COUNTED_VECTORS = 12
"""Up to so many vectors of keys, comparing all pairs is faster than the radix sort's passes."""
DIGIT_BITS = 8
BUCKETS = 1 << DIGIT_BITS
"""Of one pass. They are few enough for the lines that are being filled to stay in L1."""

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
    is_flipped: bool = False
    """Whether side 1 lies before side 0."""

    @property
    def dtype(self) -> DType:
        """Of the keys and the positions."""
        return dtype_of(self.memory)

    def _place(self, side: Index | int, at: Index) -> Index:
        return self.start + side * ((-2 if self.is_flipped else 2) * self.room) + at

    def key(self, side: Index | int, at: Index, lanes: int = 1) -> SSAValue:
        return self.code.load(self.memory, self._place(side, at), lanes)

    def position(self, side: Index | int, at: Index) -> SSAValue:
        return self.code.load(self.memory, self._place(side, at) + self.room)

    def get(self, side: Index | int, at: Index) -> Pair:
        return self.key(side, at), self.position(side, at)

    def put(self, side: Index | int, at: Index, pair: Pair) -> None:
        self.code.store(pair[0], self.memory, self._place(side, at))
        self.code.store(pair[1], self.memory, self._place(side, at) + self.room)

    def sort(self, count: Index) -> Index:
        """Sorts the first `count` pairs of side 0 by their keys. Gives the side they end on."""
        code = self.code

        def few() -> list[SSAValue]:
            self.sort_by_counting(count)
            return [code.constant(1, I64)]

        is_few = code.below(count, COUNTED_VECTORS * self.lanes + 1)
        (side,) = code.choose(is_few, few, lambda: self._sort_by_radix(count))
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

    @contextmanager
    def buckets(self, count: Index) -> Iterator[tuple[Pairs, Index, Index]]:
        """Splits the pairs by their highest digit (MSD), so that the other passes stay in a cache.

        It is a loop over the buckets, which gives each one's pairs, first rank and count.
        """
        code, dtype = self.code, self.dtype
        least, spread = self._range(count)
        below = code.apply(
            "sub",
            dtype,
            code.constant(dtype.bits - DIGIT_BITS, dtype),
            code.apply("clz", dtype, spread),
        )
        shift = code.apply("max", dtype, below, code.constant(0, dtype))
        ends = self._pass(ZERO, count, least, shift)
        with code.loop(BUCKETS, [code.constant(0, dtype)]) as loop:
            start, end = loop.values[0], code.load(ends, loop.index)
            first = code.variable(start, self.room)
            size = code.variable(code.apply("sub", dtype, end, start), self.room)
            with code.when(code.below(0, size)):
                other_side = self._place(1, first)
                yield self._replace(start=other_side, is_flipped=not self.is_flipped), first, size
            loop.values = [end]

    def _sort_by_radix(self, count: Index) -> Sequence[SSAValue]:
        """One pass for each digit of key - least key, unless that digit is 0 in all the keys.

        So small integers take one pass whatever their type, and 16-bit floats two.
        """
        code, dtype = self.code, self.dtype
        least, spread = self._range(count)
        with code.loop(dtype.bits, [code.constant(0, I64)], step=DIGIT_BITS) as turn:
            shift, side = code.index(turn.index, dtype), code.variable(turn.values[0], 2)
            differs = code.compare("ne", self._digit(spread, shift), code.constant(0, dtype))
            with code.when(differs, turn.values) as needed:
                self._pass(side, count, least, shift)
                needed.values = [code.index(1 - side, I64)]
            turn.values = needed.values
        return turn.values

    def _digit(self, x: SSAValue, shift: SSAValue) -> SSAValue:
        code, dtype = self.code, self.dtype
        mask = code.constant(BUCKETS - 1, dtype)
        return code.apply("and", dtype, code.op(ShRUIOp, x, shift), mask)

    def _pass(self, side: Index, count: Index, least: SSAValue, shift: SSAValue) -> SSAValue:
        """A counting sort by one digit, to the other side. Gives where each digit's pairs end."""
        code, dtype = self.code, self.dtype
        places, zero = code.local(BUCKETS, dtype), code.constant(0, dtype)

        def take_place(key: SSAValue) -> SSAValue:
            digit = self._digit(code.apply("sub", dtype, key, least), shift)
            place = code.load(places, at := code.variable(digit, BUCKETS))
            code.store(code.apply("add", dtype, place, code.constant(1, dtype)), places, at)
            return place

        with code.loop(BUCKETS, step=self.lanes) as loop:
            code.store(code.splat(zero, self.lanes), places, loop.index)
        with code.loop(count, unroll=2) as loop:
            take_place(self.key(side, loop.index))
        with code.loop(BUCKETS, [zero], unroll=4) as loop:
            size = code.load(places, loop.index)
            code.store(loop.values[0], places, loop.index)
            loop.values = [code.apply("add", dtype, loop.values[0], size)]
        with code.loop(count) as loop:
            pair = self.get(side, loop.index)
            self.put(1 - side, code.variable(take_place(pair[0]), self.room), pair)
        return places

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
