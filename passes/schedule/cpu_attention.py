"""The CPU's rule for attention.

A task takes one of `parts` of one matrix of the batch. It goes through blocks of `rows` queries,
and holds the scores of one block against all keys, so its memory is linear in the length.
"""

from __future__ import annotations

from dataclasses import replace

from ...dialects.target import Target
from ..nests import Buffer, Nest, form_of, volume
from ..nests.attention import Attention
from ..nests.attention_blocks import Blocking
from ..rounding import ceil_div, round_up
from .cpu_sizes import TASKS_PER_THREAD, lanes_for

TASK_WORK = 300_000
"""Multiplications that are worth waking another thread for."""
LONG = 1024


def schedule_attention(nest: Nest, view: Attention, target: Target) -> list[Nest]:
    """Independent nests that do the work of `nest`."""
    by_queries = tuple(s for each in view.outer if each.summed == view.j for s in each.stores)
    by_keys = tuple(s for each in view.outer if each.summed == view.i for s in each.stores)
    work = volume((view.i, view.j, view.d))
    if by_queries and by_keys and 2 * volume(view.batch) <= target.threads and work > 8 * TASK_WORK:
        # One task would own a whole matrix. Apart, at the price of a second round of scores,
        # the gradient of the queries splits by rows and the others by columns.
        halves = [replace(nest, stores=stores) for stores in (by_queries, by_keys)]
        views = [form.attention for form in map(form_of, halves) if not isinstance(form, str)]
        if len(views) == 2 and views[0] and views[1]:
            return [
                _scheduled(halves[0], views[0], target),
                _scheduled(halves[1], views[1], target),
            ]
    return [_scheduled(nest, view, target)]


def _scheduled(nest: Nest, view: Attention, target: Target) -> Nest:
    lanes = min(lanes_for(nest, axis, target) for axis in (view.j, view.d, view.e))
    tile_rows = min(target.registers // 4, 8, 2 * lanes)
    rows = 64 if view.j.extent > LONG else 32
    rows = min(rows, round_up(view.i.extent, tile_rows))
    matrices, work = volume(view.batch), volume((view.i, view.j, view.d))
    most = target.threads * TASKS_PER_THREAD if target.threads > 1 else 1
    parts = 1
    if len({each.summed for each in view.outer}) == 1:
        # Each part packs the keys again, so it needs enough rows to pay for that.
        longest = min(view.i.extent, view.j.extent) // 64
        parts = max(1, min(ceil_div(most, matrices), longest, work // TASK_WORK))
    tasks = max(1, min(matrices * parts, matrices * work // TASK_WORK))
    vectors = (target.registers - 1) // (tile_rows + 1)
    blocking = Blocking(lanes, tile_rows, vectors, rows, parts, tasks)
    size = sum(blocking.scratch_sizes(view).values())
    scratch = Buffer(size * target.threads, view.inner[0].dot.dtype)
    return replace(nest, scratch=scratch).scheduled(nest.axes, "attention", **vars(blocking))
