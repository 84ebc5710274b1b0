"""The CPU's `attention` strategy. Its fields are in `blocking.py`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .....dialects.base import require
from .....dialects.index import Index
from .....dialects.target import Target
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Buffer, Form, Nest, volume
from ....nests.attention import Attention, attention_in, is_attention
from ....rounding import ceil_div, round_up
from ...strategy import Choice
from ..base import CpuStrategy, require_scratch
from ..sizing import lanes_for, most_tasks
from .blocking import Blocking
from .lowering import lower_attention
from .prefetch import operands_of

TASK_WORK = 300_000
"""Multiplications that are worth waking another thread for."""
SPLIT_WORK = 8 * TASK_WORK
"""Multiplications of one matrix from which more threads pay for computing the scores twice."""
MAX_TILE_ROWS = 8
"""Each row takes an address register, as in a matmul's tile."""
ROWS, SHORT_ROWS = 64, 32
"""Queries in a block. A tall one reads the keys less often; a short one hugs a band."""
LONG = 1024
"""Keys of one query beyond which the edge of a band counts for little."""
ROWS_PER_PART = 64
"""Each part packs the keys again, so it needs this many rows to pay for that."""

NARROW = 4
"""A band is narrow if the keys are this many times its width."""


@dataclass(frozen=True)
class FlashAttention(Blocking, CpuStrategy):
    """Attention and its gradient in memory that is linear in the length, as in flash attention.

    A task goes through blocks of queries. It holds one block's scores against all the keys that the
    block can see, so the softmax need not be online. Keys that a band or a block mask rules out are
    skipped.
    """

    name = "attention"
    example = "bl.nn.attention(f32[4, 512, 64], f32[4, 512, 64], f32[4, 512, 64])"
    takes_varying_sizes = True

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For all attention. With few matrices for the threads, a gradient becomes two nests."""
        if not is_attention(nest):
            return None
        view = attention_in(nest)
        by_queries = tuple(store for store in nest.stores if view.i in store.axes)
        by_keys = tuple(store for store in nest.stores if view.j in store.axes)
        work = volume((view.i, view.j, view.d))
        if (
            by_queries
            and by_keys
            and 2 * volume(view.batch) <= target.threads
            and work > SPLIT_WORK
        ):
            # In one nest, a task must own a whole matrix. In two, which both compute the scores,
            # the queries' gradient splits by queries and the other gradients by keys.
            halves = [replace(nest, stores=stores) for stores in (by_queries, by_keys)]
            return Choice([cls._blocked(half, attention_in(half), target) for half in halves])
        return Choice([cls._blocked(nest, view, target)])

    @classmethod
    def _blocked(cls, nest: Nest, view: Attention, target: Target) -> Nest:
        lanes = min(lanes_for(nest, axis, target) for axis in (view.d, view.e))
        score_lanes = min(lanes, lanes_for(nest, view.j, target))
        tile_rows = max(4, min((target.registers - 3) // 4 * 2, MAX_TILE_ROWS, 2 * lanes))
        queries, keys = volume([view.i]), volume([view.j])
        seen = min(keys, view.band.high - view.band.low) if view.band else keys
        rows = SHORT_ROWS if view.band and seen <= LONG else ROWS
        rows = min(rows, view.blocks.tile) if view.blocks else rows
        if not (view.band or view.blocks):  # blocks of one size, unless they must follow a mask's
            rows = round_up(ceil_div(queries, ceil_div(queries, rows)), 2)
        rows = min(rows, round_up(queries, 2))
        matrices, work = volume(view.batch), volume((view.i, view.j, view.d))
        parts = 1
        if len({each.summed for each in view.outer}) == 1:
            longest = min(queries, keys) // ROWS_PER_PART
            # A narrow band gives all parts the same work, and little of it beside their packing.
            wanted = target.threads if NARROW * seen <= keys else most_tasks(target)
            parts = max(1, min(ceil_div(wanted, matrices), longest, work // TASK_WORK))
        tasks = max(1, min(matrices * parts, matrices * work // TASK_WORK))
        each = sum(volume(x.axes - {*view.batch}) * x.dtype.bytes for x in operands_of(view))
        looks_ahead = matrices >= 2 * most_tasks(target) and 2 * each <= target.l2_bytes
        tasks = min(tasks, most_tasks(target)) if looks_ahead else tasks
        vectors = (target.registers - 1) // (tile_rows + 1)
        strategy = cls(
            lanes, score_lanes, tile_rows, vectors, rows, parts, looks_ahead, tasks=tasks
        )
        size = sum(strategy.scratch_sizes(view).values())
        scratch = Buffer(size * target.threads, view.inner[0].dot.dtype)
        return strategy.apply(replace(nest, scratch=scratch))

    def verify(self, nest: Nest, target: Target) -> None:
        require(self.score_lanes <= self.lanes, "score_lanes cannot be more than lanes")
        require(self.tile_rows <= self.panel, "tile_rows cannot be more than twice the lanes")
        require_scratch(nest, sum(self.scratch_sizes(attention_in(nest)).values()))

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        lower_attention(self, start, nest, task, self.tasks)
