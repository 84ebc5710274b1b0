"""Finds a program that fits a budget. The model proposes, and the real memory planner decides."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Region

from ...dialects import ten
from ...dialects.budget import format_size
from ...dialects.diagnostics import BudgetError
from ...dialects.target import target_of
from ..editing import barrier_ids, terminator
from ..fuse import Fuse
from ..loops.prune import prune
from ..plan_memory import Layout, lay_out
from ..schedule import Schedule as SchedulePass
from .cheap import recompute_cheap
from .eviction import Schedule, schedule_within
from .rewrite import write
from .tasks import Tasks
from .tiling import tilings

MAX_TRIES = 4
MARGIN = 0.02
"""The share of a budget that the model leaves for scratch space and gaps, at first."""


def fit(ctx: Context, function: FuncOp, budget: int) -> None:
    """Rewrites `function` to fit, or else raises.

    The last candidates do not depend on the budget, so the least that they need is always met.
    """
    variants: list[_Variant] = []
    for region in chain([function.body.clone()], tilings(function.body)):
        variants.append(_Variant(ctx, function, region))
        if (fitting := variants[-1].aim_at(budget)) is not None:
            return _adopt(function, fitting)
    layouts: list[Layout] = []
    for variant in variants:
        for candidate in variant.leanest():
            layouts.append(variant.plan(candidate))
            if layouts[-1].arena_bytes <= budget:
                return _adopt(function, candidate)
    least = min(layouts, key=lambda layout: layout.arena_bytes)
    raise BudgetError(
        function,
        f"the program needs {format_size(least.arena_bytes)} of working memory even with "
        f"recomputation, and the budget is {format_size(budget)}; {least.describe_peak()}",
        minimum_bytes=least.arena_bytes,
        hint=f"raise the budget to {least.arena_bytes} bytes, or use smaller shapes",
    )


def _adopt(function: FuncOp, body: Region) -> None:
    function.body.erase_block(0, safe_erase=False)
    body.move_blocks(function.body)


class _Variant:
    """One way to write the function's body, from which eviction makes candidates."""

    def __init__(self, ctx: Context, function: FuncOp, body: Region) -> None:
        module, block = function.parent_op(), body.block
        assert isinstance(module, ModuleOp)
        self.ctx, self.function, self.body, self.target = ctx, function, body, target_of(module)
        recompute_cheap(block, barrier_ids(body))
        results = terminator(block).operands
        replaced = {block.args[a]: results[r] for a, r in ten.replaced_by(function).items()}
        self.tasks = Tasks(block, replaced, self.target is None or not self.target.is_cuda)
        unlimited = schedule_within(self.tasks, math.inf)
        assert unlimited is not None
        self.unlimited = unlimited
        self.layouts: dict[Region, Layout] = {}

    def plan(self, body: Region) -> Layout:
        """What the rest of the pipeline will make of `body`."""
        if body not in self.layouts:
            function = self.function.clone_without_regions()
            body.clone_into(function.body)
            module = ModuleOp([function])
            if self.target is not None:
                self.target.attach(module)
            Fuse().apply(self.ctx, module)
            SchedulePass().apply(self.ctx, module)
            self.layouts[body] = lay_out(function)
        return self.layouts[body]

    def aim_at(self, budget: int) -> Region | None:
        """Lowers the model's limit by what the real plan is over, until that fits."""
        if self.unlimited.peak <= 1.25 * budget and self.plan(self.body).arena_bytes <= budget:
            return self.body
        limit = budget * (1 - MARGIN)
        for attempt in range(1, MAX_TRIES + 1):
            if (schedule := schedule_within(self.tasks, limit)) is None:
                return None
            candidate = self._written(schedule)
            if (excess := self.plan(candidate).arena_bytes - budget) <= 0:
                return candidate
            limit = schedule.peak - excess - attempt * MARGIN * budget
        return None

    def leanest(self) -> Iterator[Region]:
        """The body as it is, and the schedules at and near the model's lowest limit."""
        yield self.body
        failed, best = 0, self.unlimited
        while best.peak - failed > MARGIN * best.peak + 1:
            limit = (failed + best.peak) // 2
            schedule = schedule_within(self.tasks, limit)
            failed, best = (failed, schedule) if schedule else (limit, best)
        if best.peak * 1.2 < self.unlimited.peak:
            yield self._written(schedule_within(self.tasks, best.peak * 1.2) or self.unlimited)
        yield self._written(best)

    def _written(self, schedule: Schedule) -> Region:
        block = write(self.body.block, schedule.runs)
        prune(block)
        return Region(block)
