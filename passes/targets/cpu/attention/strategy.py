"""The CPU's `attention` strategy. Its fields are in `blocking.py`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .....dialects.index import Index
from .....dialects.target import Target
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Buffer, Form, Nest, form_of, volume
from ....nests.attention import Attention
from ....rounding import ceil_div, round_up
from ...strategy import Choice, attention_in
from ..base import CpuStrategy, require_scratch
from ..sizing import lanes_for, most_tasks
from .blocking import Blocking
from .lowering import lower_attention

TASK_WORK = 300_000
"""Multiplications that are worth waking another thread for."""
SPLIT_WORK = 8 * TASK_WORK
"""Multiplications of one matrix from which more threads pay for computing the scores twice."""
MAX_TILE_ROWS = 8
"""Each row takes an address register, as in a matmul's tile."""
ROWS, ROWS_IF_LONG = 32, 64
"""Queries in a block. Where the keys outgrow the cache, a taller block reads them less often."""
LONG = 1024
"""Keys beyond which that is so."""
ROWS_PER_PART = 64
"""Each part packs the keys again, so it needs this many rows to pay for that."""


@dataclass(frozen=True)
class FlashAttention(Blocking, CpuStrategy):
    """Attention and its gradient in memory that is linear in the length, as in flash attention.

    A task goes through blocks of queries. It holds one block's scores against all the keys that the
    block can see, so the softmax need not be online.
    """

    name = "attention"
    example = "bl.nn.attention(f32[4, 512, 64], f32[4, 512, 64], f32[4, 512, 64])"

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For all attention. With few matrices for the threads, a gradient becomes two nests."""
        if (view := form.attention) is None:
            return None
        by_queries = tuple(s for each in view.outer if each.summed == view.j for s in each.stores)
        by_keys = tuple(s for each in view.outer if each.summed == view.i for s in each.stores)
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
            views = [form.attention for form in map(form_of, halves) if not isinstance(form, str)]
            if len(views) == 2 and views[0] and views[1]:
                first = cls._blocked(halves[0], views[0], target)
                return Choice([first, cls._blocked(halves[1], views[1], target)])
        return Choice([cls._blocked(nest, view, target)])

    @classmethod
    def _blocked(cls, nest: Nest, view: Attention, target: Target) -> Nest:
        lanes = min(lanes_for(nest, axis, target) for axis in (view.j, view.d, view.e))
        tile_rows = min(target.registers // 4, MAX_TILE_ROWS, 2 * lanes)
        rows = ROWS_IF_LONG if view.j.extent > LONG else ROWS
        rows = min(rows, round_up(view.i.extent, tile_rows))
        matrices, work = volume(view.batch), volume((view.i, view.j, view.d))
        parts = 1
        if len({each.summed for each in view.outer}) == 1:
            longest = min(view.i.extent, view.j.extent) // ROWS_PER_PART
            parts = max(1, min(ceil_div(most_tasks(target), matrices), longest, work // TASK_WORK))
        tasks = max(1, min(matrices * parts, matrices * work // TASK_WORK))
        vectors = (target.registers - 1) // (tile_rows + 1)
        strategy = cls(lanes, tile_rows, vectors, rows, parts, tasks=tasks)
        size = sum(strategy.scratch_sizes(view).values())
        scratch = Buffer(size * target.threads, view.inner[0].dot.dtype)
        return strategy.apply(replace(nest, scratch=scratch))

    def verify(self, nest: Nest, target: Target) -> None:
        require_scratch(nest, sum(self.scratch_sizes(attention_in(nest)).values()))

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        lower_attention(self, start, nest, task, self.tasks)
