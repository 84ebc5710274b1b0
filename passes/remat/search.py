"""Finds a program that fits a budget.

`eviction` proposes candidates from a simulation that knows no scratch space and no fragmentation.
The real `fuse`, `schedule` and memory planner then say whether one fits.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Region, SSAValue

from ...dialects import ten
from ...dialects.budget import format_size
from ...dialects.diagnostics import BudgetError
from ...dialects.interfaces import (
    bodies_of,
)
from ...dialects.target import Target, target_of
from ...dialects.types import bytes_of
from ..editing import barrier_ids, terminator
from ..fuse import Fuse
from ..loops.prune import prune
from ..plan_memory import Layout, lay_out
from ..schedule import ScheduleKernels
from .cheap import recompute_cheap
from .control_flow import recompute_in_branches, whiles_as_scans
from .eviction import RunOrder, leanest, schedule_within, unlimited
from .rewrite import write
from .tasks import Tasks
from .tiling import tilings

# These are tuned: each try takes as long as the back half of a compile.
MAX_TRIES = 4
MARGIN = 0.02
"""The share of a budget that the simulation leaves for scratch space and gaps, at first."""
SPARE = 0.15
"""The share of a budget that may stay unused, without a try at recomputing less."""
INSIDE_SHARES = (0.6, 0.35, 0.2, 0)
"""The shares of its own memory that the inside of a loop is cut to, in turn."""
LARGE_INSIDE = 0.25
"""That is tried where the inside takes more than this share of what the loops' results take."""
WORTH_PLANNING = 1.25
"""The simulation may be too high, so a program that it puts this far over is still planned."""
NEAR_LEANEST = 1.2
"""An order for this many times the lowest limit is tried too. It recomputes less, and may fit."""


def fit(ctx: Context, function: FuncOp, budget: int) -> None:
    """Rewrites `function` to fit, or else raises.

    The last candidates do not depend on the budget, so the least that they need is always met.
    """
    variants: list[_Variant] = []
    for region in _bodies(function):
        variants.append(_Variant(ctx, function, region))
        if (fitting := variants[-1].aim_at(budget)) is not None:
            return _replace(function.body, fitting)
    layouts: list[Layout] = []
    for variant in variants:
        for candidate in variant.leanest():
            layouts.append(variant.plan(candidate))
            if layouts[-1].arena_bytes <= budget:
                return _replace(function.body, candidate)
    least = min(layouts, key=lambda layout: layout.arena_bytes)
    raise BudgetError(
        function,
        f"the program needs {format_size(least.arena_bytes)} of working memory even with "
        f"recomputation, and the budget is {format_size(budget)}; {least.describe_peak()}",
        minimum_bytes=least.arena_bytes,
        hint=f"raise the budget to {least.arena_bytes} bytes, or use smaller shapes",
    )


def _bodies(function: FuncOp) -> Iterator[Region]:
    """The body; then with ever leaner insides of branches and loops; then with loops in chunks."""
    body = start = function.body
    yield body.clone()
    if recompute_in_branches((merged := body.clone()).block):
        body = start = merged
        yield body.clone()
    sizes = [bytes_of(y) for op in body.block.ops if op.regions for y in op.results]
    for share in INSIDE_SHARES if sizes else ():
        lean, is_changed = start.clone(), False
        for block in [each.block for op in lean.block.ops for each in bodies_of(op)]:
            region = block.parent
            assert region is not None
            recompute_cheap(block, barrier_ids(region))
            tasks = Tasks(block, {}, _target(function))
            peak = unlimited(tasks).peak
            if peak > LARGE_INSIDE * sum(sizes):
                schedule = schedule_within(tasks, share * peak) or leanest(tasks)
                _replace(region, _written(tasks, schedule))
                is_changed |= schedule.peak < peak
        if not is_changed:
            break
        body = lean
        yield body.clone()
    yield from tilings(whiles_as_scans(body))


def _target(function: FuncOp) -> Target:
    module = function.parent_op()
    return (target_of(module) if isinstance(module, ModuleOp) else None) or Target()


def _written(tasks: Tasks, schedule: RunOrder) -> Region:
    block = write(tasks.block, schedule.runs)
    prune(block)
    return Region(block)


def _replace(old: Region, new: Region) -> None:
    old.erase_block(0, safe_erase=False)
    new.move_blocks(old)


class _Variant:
    """One way to write the function's body, from which eviction makes candidates."""

    def __init__(self, ctx: Context, function: FuncOp, body: Region) -> None:
        self.ctx, self.function, self.body, block = ctx, function, body, body.block
        recompute_cheap(block, barrier_ids(body))
        arguments, results = list[SSAValue](block.args), terminator(block).operands
        replaced = {arguments[a]: results[r] for a, r in ten.replaced_by(function).items()}
        self.tasks = Tasks(block, replaced, _target(function))
        self.unlimited = unlimited(self.tasks)
        self.layouts: dict[Region, Layout] = {}

    def plan(self, body: Region) -> Layout:
        """What the rest of the pipeline will make of `body`."""
        if body not in self.layouts:
            function = self.function.clone_without_regions()
            body.clone_into(function.body)
            module = ModuleOp([function])
            self.tasks.target.attach(module)
            Fuse().apply(self.ctx, module)
            ScheduleKernels().apply(self.ctx, module)
            self.layouts[body] = lay_out(function)
        return self.layouts[body]

    def aim_at(self, budget: int) -> Region | None:
        """Lowers the simulation's limit by what the real plan is over, until that fits.

        If that leaves much of the budget unused, it bisects back up.
        """
        if (
            self.unlimited.peak <= WORTH_PLANNING * budget
            and self.plan(self.body).arena_bytes <= budget
        ):
            return self.body
        limit, too_high = budget * (1 - MARGIN), 0
        best: tuple[RunOrder, Region] | None = None
        for attempt in range(1, MAX_TRIES + 1):
            if (schedule := schedule_within(self.tasks, limit)) is None:
                break
            candidate = _written(self.tasks, schedule)
            excess = self.plan(candidate).arena_bytes - budget
            if excess > 0:
                too_high = schedule.peak
            elif best is None or schedule.cost < best[0].cost:
                best = schedule, candidate
            if excess <= 0 and (not too_high or -excess <= SPARE * budget):
                break
            lower = too_high - excess - attempt * MARGIN * budget
            limit = lower if best is None else (best[0].peak + too_high) / 2
        return best and best[1]

    def leanest(self) -> Iterator[Region]:
        """The body as it is, and the orders at and near the simulation's lowest limit."""
        yield self.body
        best = leanest(self.tasks)
        if (limit := best.peak * NEAR_LEANEST) < self.unlimited.peak:
            yield _written(self.tasks, schedule_within(self.tasks, limit) or best)
        yield _written(self.tasks, best)
