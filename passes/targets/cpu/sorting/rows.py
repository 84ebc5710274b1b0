"""The keys of one row, and three ways to pick the pairs that a task sorts and then stores.

Each appends pairs in the order of their positions, so a stable sort of them is stable in the row.
"""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from .....dialects.index import ZERO, Index
from .....dialects.types import BOOL, I64
from ....lowering.points import Point
from ....nests.sorting import Sort
from .pairs import Pair, Pairs, plus

SAMPLES = 256
"""Keys from which a row's splitters are picked. Two parts then differ by about a tenth."""


class Row(NamedTuple):
    point: Point
    """At which the batch is bound."""
    sort: Sort
    pairs: Pairs
    splits: int
    """Times that the pairs are first split into buckets by their highest digit."""

    def sort_whole(self) -> None:
        code, pairs = self.point.code, self.pairs
        with code.loop(self.sort.length, step=pairs.lanes) as loop:
            pairs.put(0, loop.index, self._vector(loop.index))
        self._sort_and_store(Index.of(self.sort.length), ZERO)

    def sort_part(self, part: Index, parts: int) -> None:
        """A sample sort with no exchange: each task finds the same splitters, and reads all keys.

        It counts those before its part, which tells it its place in the scratch and the result.
        """
        code, dtype, lanes = self.point.code, self.pairs.dtype, self.pairs.lanes
        low, high = self._splitters(part, parts)
        with code.loop(self.sort.length, [code.constant(0, dtype, lanes)], step=lanes) as loop:
            is_lower = self._is_before(self._vector(loop.index), low)
            loop.values = [plus(code, dtype, loop.values[0], is_lower)]
        skipped = code.combine_lanes("add", dtype, loop.values[0])
        first = code.variable(skipped, self.pairs.room)
        # `_append` may write one pair too many, so the parts are one apart.
        own = self._replace(pairs=self.pairs._replace(start=self.pairs.start + first + part))
        with code.loop(self.sort.length, [code.constant(0, I64)], step=lanes) as loop:
            vector = self._vector(loop.index)
            is_above = code.apply("not", BOOL, self._is_before(vector, low))
            is_own = code.apply("and", BOOL, is_above, self._is_before(vector, high))
            loop.values = [own._append(loop.values[0], loop.index, vector[0], is_own)]
        own._sort_and_store(code.variable(loop.values[0], self.pairs.room), first)

    def select(self, capacity: int) -> None:
        """Keeps the candidates that beat the worst of the best so far, which most vectors do not.

        At `capacity` candidates it sorts them, keeps the best and so tightens the limit. That
        bounds the work for each key, even if each is better than all before it.
        """
        code, pairs, dtype = self.point.code, self.pairs, self.pairs.dtype
        start = code.constant(0, I64), code.constant(dtype.highest, dtype)
        with code.loop(self.sort.length, start, step=pairs.lanes) as loop:
            (count, limit), (keys, _) = loop.values, self._vector(loop.index)
            is_candidate = code.compare("le", keys, limit)
            with code.when(code.any(is_candidate), loop.values) as found:
                count = self._append(count, loop.index, keys, is_candidate)
                is_full = code.compare("ge", count, code.constant(capacity, I64))
                with code.when(is_full, [count, limit]) as full:
                    full.values = self._keep_best(code.variable(count, pairs.room))
                found.values = full.values
            loop.values = found.values
        self._sort_and_store(code.variable(loop.values[0], pairs.room), ZERO)

    def _keep_best(self, count: Index) -> list[SSAValue]:
        """Gives the new count, and the largest key that is still a candidate."""
        code, pairs, dtype = self.point.code, self.pairs, self.pairs.dtype
        side = pairs.sort(count)
        with code.loop(self.sort.ranks) as loop:
            pairs.put(0, loop.index, pairs.get(side, loop.index))
        worst = pairs.key(0, code.maximum(self.sort.ranks - 1, 0))
        # A later key that ties with the worst loses. Below the least integer there is no limit.
        worst = code.apply("max", dtype, worst, code.constant(dtype.lowest + 1, dtype))
        limit = code.apply("sub", dtype, worst, code.constant(1, dtype))
        return [code.index(self.sort.ranks, I64), limit]

    def _vector(self, first: Index) -> Pair:
        """Keys and their positions. A lane past the end of the row has the largest key."""
        code, dtype, lanes = self.point.code, self.pairs.dtype, self.pairs.lanes
        at, length = first + code.lane(lanes), self.sort.length

        def keys(mask: SSAValue | None = None) -> list[SSAValue]:
            value = self.point.at({self.sort.j: at}, mask).value(self.sort.key)
            return [
                code.splat(code.select(mask, value, code.constant(dtype.highest, dtype)), lanes)
            ]

        is_whole = code.below(first + (lanes - 1), length)
        (vector,) = code.choose(is_whole, keys, lambda: keys(code.below(at, length)))
        return vector, code.index(at, dtype)

    def _append(self, count: SSAValue, first: Index, keys: SSAValue, wanted: SSAValue) -> SSAValue:
        """Adds the wanted lanes to the `count` pairs, without a branch. Gives the new count."""
        code, pairs, dtype, lanes = self.point.code, self.pairs, self.pairs.dtype, self.pairs.lanes
        held = code.local(2 * lanes, dtype)
        code.store(keys, held, 0)
        code.store(code.convert(wanted, dtype), held, lanes)
        with code.loop(code.minimum(lanes, self.sort.length - first), [count]) as loop:
            pair = code.load(held, loop.index), code.index(first + loop.index, dtype)
            pairs.put(0, code.variable(loop.values[0], pairs.room), pair)
            step = code.convert(code.load(held, loop.index + lanes), I64)
            loop.values = [code.apply("add", I64, loop.values[0], step)]
        return loop.values[0]

    def _splitters(self, part: Index, parts: int) -> list[Pair]:
        """The first pair of this part and of the next. With positions, equal keys are split too."""
        code, dtype, length = self.point.code, self.pairs.dtype, self.sort.length
        samples = Pairs(code, code.local(4 * SAMPLES, dtype), ZERO, SAMPLES, self.pairs.lanes)
        with code.loop(SAMPLES) as loop:
            at = loop.index * length // SAMPLES
            key = self.point.at({self.sort.j: at}, code.below(0, length)).value(self.sort.key)
            samples.put(0, loop.index, (key, code.index(at, dtype)))
        samples.sort_by_counting(Index.of(SAMPLES))
        before_all = code.constant(dtype.lowest, dtype), code.constant(0, dtype)
        after_all = code.constant(dtype.highest, dtype), code.index(length, dtype)

        def splitter(number: Index, is_inner: SSAValue | None, end: Pair) -> Pair:
            key, position = samples.get(1, number * SAMPLES // parts % SAMPLES)
            return code.select(is_inner, key, end[0]), code.select(is_inner, position, end[1])

        return [
            splitter(part, code.below(0, part), before_all),
            splitter(part + 1, code.below(part + 1, parts), after_all),
        ]

    def _is_before(self, pair: Pair, other: Pair) -> SSAValue:
        code = self.point.code
        is_tied, is_earlier = (
            code.compare("eq", pair[0], other[0]),
            code.compare("lt", pair[1], other[1]),
        )
        wins_tie = code.apply("and", BOOL, is_tied, is_earlier)
        return code.apply("or", BOOL, code.compare("lt", pair[0], other[0]), wins_tie)

    def _sort_and_store(self, count: Index, first_rank: Index) -> None:
        code, sort = self.point.code, self.sort
        if self.splits:
            with self.pairs.buckets(count) as (pairs, first, size):
                bucket = self._replace(pairs=pairs, splits=self.splits - 1)
                with code.when(code.below(first_rank + first, sort.ranks)):
                    bucket._sort_and_store(size, first_rank + first)
            return
        side = self.pairs.sort(count)
        with code.loop(code.minimum(count, sort.ranks - first_rank)) as loop:
            position = code.convert(self.pairs.position(side, loop.index), I64)
            axes, known = sort.found(first_rank + loop.index, position)
            self.point.at(axes, known=known).store(sort.nest.stores)
