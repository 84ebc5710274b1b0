"""The CPU's `selection` and `radix_sort` strategies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

from .....dialects import simd
from .....dialects.base import require
from .....dialects.index import Index
from .....dialects.sizes import bound
from .....dialects.target import Target
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Buffer, Form, Nest, extent_of, volume
from ....nests.sorting import Argsort, Sort
from ....rounding import round_up
from ...fields import Between, PowerOfTwo
from ...ordering import spread
from ...strategy import Choice
from ..base import CACHE_LINE, CpuStrategy, require_scratch
from ..loops import task_loop
from ..sizing import most_tasks
from .pairs import Pairs
from .rows import Row

CACHED_KEYS = 1 << 15
"""More keys than this, with their positions and on both sides, do not fit into L2."""
TASK_KEYS = 1 << 12
"""Keys whose sort is worth waking a thread for."""
PART_KEYS = 1 << 14
"""The fewest keys in a part of a row, which must also pay for finding its splitters."""
MAX_PARTS = 16
"""Each part reads the whole row. With more, that would take far longer than the part's sort."""
SPARE_CANDIDATES = 16
"""The fewest candidates that a selection takes in between two sorts."""
SCAN_SPEEDUP = 8
"""A selection looks at so many keys in the time that sorting one takes."""


@dataclass(frozen=True)
class _Sorting(CpuStrategy):
    takes_varying_sizes = True

    lanes: Annotated[int, PowerOfTwo(2, 64)]
    """Keys in a vector."""
    splits: Annotated[int, Between(0, 3)]
    """Passes by the highest digit (MSD) that first cut the keys into ever smaller buckets."""

    def _most_pairs(self, sort: Sort) -> int:
        raise NotImplementedError

    def _room(self, sort: Sort) -> int:
        """In an odd number of cache lines, so that the four arrays fall into different sets."""
        line = CACHE_LINE // sort.key.dtype.bytes
        return round_up(self._most_pairs(sort) + self.lanes, line) | line

    def _with_scratch(self, sort: Sort, target: Target) -> Choice:
        slots = min(volume(sort.batch), target.threads)
        scratch = Buffer(slots * 4 * self._room(sort), sort.key.dtype)
        return Choice([self.apply(replace(sort.nest, scratch=scratch))])

    def verify(self, nest: Nest, target: Target) -> None:
        sort = Sort.of(nest)
        require_scratch(nest, min(volume(sort.batch), target.threads) * 4 * self._room(sort))
        assert nest.scratch is not None
        require(nest.scratch.dtype is sort.key.dtype, "the scratch must have the keys' type")
        require(volume([sort.j]) < sort.key.dtype.highest // 2, "so long a row needs i64 keys")

    def _slots(self, sort: Sort) -> int:
        assert sort.nest.scratch is not None
        return sort.nest.scratch.count // (4 * self._room(sort))

    @contextmanager
    def _rows(
        self, start: Point, sort: Sort, task: Index, parts: int = 1
    ) -> Iterator[tuple[Row, Index]]:
        """A loop over the task's rows, or parts of rows. Scratch goes by row if there is enough."""
        code, room, slots = start.code, self._room(sort), self._slots(sort)
        assert sort.nest.scratch is not None
        rows = extent_of(sort.batch)
        with task_loop(code, rows * parts, task, self.tasks) as number:
            row = number // parts
            slot = row if bound(rows) <= slots else code.identifier(simd.WorkerOp, slots)
            pairs = Pairs(code, start.memory[sort.nest.scratch], slot * 4 * room, room, self.lanes)
            point = start.at(spread(sort.batch, row))
            yield Row(point, sort, pairs, self.splits), number % parts


def _common_fields(sort: Sort, pairs: int, target: Target) -> tuple[int, int]:
    lanes = target.vector_bytes // sort.key.dtype.bytes
    # Two splits leave few enough keys for counting, which spares wide keys their other six passes.
    return lanes, (2 if sort.key.dtype.bytes == 8 else 1) if pairs > CACHED_KEYS else 0


def _tasks(sort: Sort, keys: int, target: Target) -> int:
    return max(1, min(volume(sort.batch), most_tasks(target), keys // TASK_KEYS))


@dataclass(frozen=True)
class Selection(_Sorting):
    """A top-k in one pass over each row, which skips every vector that holds no candidate.

    A candidate beats the worst of the best k so far. Now and then the candidates are sorted, as by
    `radix_sort`, and the best k stay. The time is linear in the row's length for any input.
    """

    name = "selection"
    example = "bl.top_k(f32[8, 50257], 50)"

    capacity: int
    """Candidates at which they are sorted: more than k."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For the first positions of a sort, where they are a small part of the row."""
        if not isinstance(nest.composite, Argsort):
            return None
        sort = Sort.of(nest)
        capacity = bound(sort.ranks) + max(bound(sort.ranks), SPARE_CANDIDATES)
        if 2 * capacity > bound(sort.length):
            return None
        keys = volume(sort.batch) * (2 * capacity + bound(sort.length) // SCAN_SPEEDUP)
        fields = _common_fields(sort, capacity, target)
        return cls(*fields, capacity, tasks=_tasks(sort, keys, target))._with_scratch(sort, target)

    def _most_pairs(self, sort: Sort) -> int:
        return self.capacity + self.lanes

    def verify(self, nest: Nest, target: Target) -> None:
        require(self.capacity > bound(Sort.of(nest).ranks), "capacity must be more than k")
        super().verify(nest, target)

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        with self._rows(start, Sort.of(nest), task) as (row, _):
            row.select(self.capacity)


@dataclass(frozen=True)
class RadixSort(_Sorting):
    """An LSD radix sort of each row, which skips the digits that all its keys share.

    A short row is ranked by counting instead. Where rows are fewer than threads, a long one is cut
    into parts by value, as in a sample sort.
    """

    name = "radix_sort"
    example = "bl.sort(f32[1000000])"

    parts: Annotated[int, Between(1, MAX_PARTS)]
    """Parts of a row that different tasks may sort. More than 1 need scratch for every row."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For all other sorts."""
        if not isinstance(nest.composite, Argsort):
            return None
        sort = Sort.of(nest)
        rows, length = volume(sort.batch), bound(sort.length)
        parts = max(1, min(target.threads // rows, length // PART_KEYS, MAX_PARTS))
        tasks = rows * parts if parts > 1 else _tasks(sort, rows * length, target)
        fields = _common_fields(sort, length // parts, target)
        return cls(*fields, parts, tasks=tasks)._with_scratch(sort, target)

    def _most_pairs(self, sort: Sort) -> int:
        return bound(sort.length) + self.parts

    def verify(self, nest: Nest, target: Target) -> None:
        super().verify(nest, target)
        sort = Sort.of(nest)
        is_shared = volume(sort.batch) <= self._slots(sort)
        require(self.parts == 1 or is_shared, "parts need scratch for every row")

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        with self._rows(start, Sort.of(nest), task, self.parts) as (row, part):
            if self.parts > 1:
                row.sort_part(part, self.parts)
            else:
                row.sort_whole()
