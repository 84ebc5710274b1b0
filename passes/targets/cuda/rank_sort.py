"""The `rank_sort` strategy: a sort in one launch, by counting the keys that come before each."""

from __future__ import annotations

from dataclasses import dataclass

from ....dialects.index import Index
from ....dialects.target import Target
from ....dialects.types import BOOL, I32, I64
from ...lowering.points import Point
from ...nests import Form, Nest, extent_of, volume
from ...nests.sorting import Argsort, Sort
from ...rounding import ceil_div
from ..ordering import spread
from ..strategy import Choice
from .base import CudaStrategy, TeamSize
from .sizing import BLOCK
from .threads import Threads

UNROLL = 8
"""Comparisons in a step of the loop, so that their loads from shared memory overlap."""


@dataclass(frozen=True)
class RankSort(CudaStrategy):
    """Each thread counts the keys that come before its own, and stores its position at that rank.

    The row passes through shared memory a tile at a time. The work is quadratic in the row's
    length, so `decompose-sort` leaves only short rows to it.
    """

    name = "rank_sort"
    example = "bl.top_k(f32[4096, 64], 8)"
    takes_varying_sizes = True

    team: TeamSize
    """Threads of a block that have keys of one row, and keys in a tile."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For every sort."""
        if not isinstance(nest.composite, Argsort):
            return None
        length = volume([Sort.of(nest).j])
        return Choice([cls(min(1 << (length - 1).bit_length(), BLOCK)).apply(nest)])

    def verify(self, nest: Nest, target: Target) -> None:
        Sort.of(nest)

    def _tiles(self, sort: Sort) -> int:
        return ceil_div(sort.length, self.team)

    def grid(self, nest: Nest) -> int:
        sort = Sort.of(nest)
        return ceil_div(extent_of(sort.batch) * self._tiles(sort) * self.team, BLOCK)

    def lower(self, code: Threads, start: Point, nest: Nest, block: Index) -> None:
        sort, member = Sort.of(nest), code.thread % self.team
        team = (block * BLOCK + code.thread) // self.team
        number, own = team // self._tiles(sort), team % self._tiles(sort) * self.team + member
        rows = extent_of(sort.batch)
        row = start.at(spread(sort.batch, number), code.below(number, rows))
        point = row.at({sort.j: own}, code.below(own, sort.length))
        key, tile = point.value(sort.key), code.shared(BLOCK, sort.key.dtype)
        counter = I32 if volume([sort.j]) <= I32.highest else I64
        with code.loop(sort.length, [code.constant(0, counter)], step=self.team) as step:
            at = step.index + member
            other = row.at({sort.j: at}, code.below(at, sort.length)).value(sort.key)
            code.barrier()
            code.store(other, tile, code.thread)
            code.barrier()
            count = code.minimum(self.team, sort.length - step.index)
            with code.loop(count, step.values, unroll=UNROLL) as loop:
                other = code.load(tile, code.thread - member + loop.index)
                is_earlier = code.below(step.index + loop.index, own)
                wins_tie = code.both(is_earlier, code.compare("eq", other, key))
                assert wins_tie is not None
                is_before = code.apply("or", BOOL, code.compare("lt", other, key), wins_tie)
                one = code.convert(is_before, counter)
                loop.values = [code.apply("add", counter, loop.values[0], one)]
            step.values = loop.values
        rank = code.variable(step.values[0], volume([sort.j]) + 1)
        with code.when(code.both(point.mask, code.below(rank, sort.ranks))):
            axes, known = sort.found(rank, code.index(own, I64))
            row.at(axes, known=known).store(nest.stores)
