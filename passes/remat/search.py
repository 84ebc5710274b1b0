"""Finds a program that fits a budget, for the fewest flops.

Each variant of the body proposes candidates, from a simulation that knows no scratch space and no
fragmentation. The real `fuse`, `schedule` and memory planner then say whether one fits.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Region

from ...dialects import ten
from ...dialects.budget import format_size
from ...dialects.diagnostics import BudgetError
from ...dialects.interfaces import bodies_of
from ...dialects.lean import all_ops, copy_into, discard, ops_of
from ...dialects.target import Target, target_of
from ...dialects.types import bytes_of
from ..editing import barrier_ids, copy_region
from ..fuse import Fuse
from ..loops.prune import prune
from ..plan_memory import Layout, lay_out
from ..schedule import ScheduleKernels
from ..simplify import simplify
from .cheap import recompute_cheap
from .control_flow import recompute_in_branches, whiles_as_scans
from .eviction import leanest, schedule_within, unlimited
from .rows import cut_all, cut_large
from .tiling import tilings
from .updates import update_early, waiting_gradients
from .variant import Candidate, Variant, replace_region, tasks_of, written

# These are tuned: each try takes as long as the back half of a compile.
MAX_TRIES = 4
"""For each variant."""
MARGIN = 0.01
"""The share of a budget that the simulation leaves for scratch space and gaps, at first."""
TENSOR_SHARE, MICROBATCH_SHARE = 0.55, 0.95
"""The shares of a budget that one chunk of a large tensor and one microbatch may take, at first."""
MINOR_SHARE = 1 / 256
"""A tensor with less than this share of the peak without a budget is never cut."""
NEAR_FINEST = 4
"""Chunks of up to this many times that are not worth a try of their own."""
DEEP_CUT = 1 / 32
"""Below this share of it, the whole batch would need a loop for each layer, and long to compile.
Microbatches alone are then tried, if they leave little outside."""
LEAN_SHARE = 0.02
"""Microbatches are taken to be the leanest, if they may need less than this share of it."""
INSIDE_SHARES = (0.6, 0.35, 0.2, 0)
"""The shares of its own memory that the inside of a loop is cut to, in turn."""
LARGE_INSIDE = 0.25
"""That is tried where the inside takes more than this share of what the loops' results take."""
WORTH_PLANNING = 1.25
"""The simulation may be too high, so a program that it puts this far over is still planned."""
FLOOR_SHARE = 0.5
"""A refusal blames the gradients that wait for a norm if they are this share of the least need."""
FEW_THREADS = 2
"""Each CPU thread has its own scratch space. A program gives up threads, down to this many, rather
than miss its budget. The simulation always takes this many, so that all see the same candidates."""


def fit(ctx: Context, function: FuncOp, budget: int) -> None:
    """Rewrites `function` to fit, or else raises.

    The last candidates do not depend on the budget, so the least that they need is always met.
    """
    module = function.parent_op()
    machine = (target_of(module) if isinstance(module, ModuleOp) else None) or Target()
    search = _Search(ctx, function, budget, machine)
    found = search.cheapest() or search.in_loops()
    if found is None and search.machine != search.target:
        search.machine = search.target
        found = search.cheapest() or search.in_loops()
    if (found := found or search.leanest()) is not None:
        if search.machine != machine and isinstance(module, ModuleOp):
            search.with_most_threads(found, machine).attach(module)
        replace_region(function.body, found.body)
        return search.discard()
    least = min(search.last_resorts, key=lambda layout: layout.arena_bytes)
    problem = (
        f"the program needs {format_size(least.arena_bytes)} of working memory even with "
        f"recomputation, and the budget is {format_size(budget)}; "
    )
    hint = f"raise the budget to {least.arena_bytes} bytes, or use smaller shapes"
    if (waiting := waiting_gradients(function.body.block)) >= FLOOR_SHARE * least.arena_bytes:
        problem += (
            f"{format_size(waiting)} of gradients set the floor: no weight is updated before their "
            "global norm is known, as clip_by_global_norm and LossScale ask; "
        )
        hint += ", or clip each gradient by its own norm"
    raise BudgetError(
        function, problem + least.describe_peak(), minimum_bytes=least.arena_bytes, hint=hint
    )


class _Search:
    def __init__(self, ctx: Context, function: FuncOp, budget: int, machine: Target) -> None:
        self.ctx, self.function, self.budget = ctx, function, budget
        self.machine = self.target = machine
        """Candidates are planned for the first, and made for the second."""
        if not machine.is_cuda:
            self.target = replace(machine, threads=min(machine.threads, FEW_THREADS))
        self.plain = self.early = Variant(function, copy_region(function.body), self.target)
        self.least_limit = MINOR_SHARE * self.plain.unlimited.peak
        self.start = function.body
        """The body with early updates, once those have been tried."""
        self.cut: dict[Hashable, Variant] = {}
        self.looped: list[Variant] = []
        self.layouts: dict[tuple[Candidate, Target], Layout] = {}
        self.last_resorts: list[Layout] = []
        self.planned: list[ModuleOp] = []

    def cheapest(self) -> Candidate | None:
        """The first candidate that fits with no more flops, or else the one with the fewest."""
        aims: list[_Aim] = []
        for variant in self._variants():
            if all(aim.variant is not variant for aim in aims):
                aims.append(_Aim(variant, self.budget))
                if variant.floor > self.budget:  # it hardly fits, so the others go first
                    continue
                if (found := self._first_to_fit(aims[-1:], self.plain.flops)) is not None:
                    return found
        return self._first_to_fit(aims)

    def in_loops(self) -> Candidate | None:
        self.looped.clear()
        for body in _leaner_loops(self.start, self.target):
            self.looped.append(Variant(self.function, body, self.target))
            if (found := self._first_to_fit([_Aim(self.looped[-1], self.budget)])) is not None:
                return found
        return None

    def leanest(self) -> Candidate | None:
        """Plans the leanest candidates of those variants that may be the leanest of all."""
        lowest, hopeful = math.inf, list[Variant]()
        for variant in sorted([self.early, *self.finest], key=lambda each: each.floor):
            if variant.floor < lowest and variant.leanest.peak < lowest:
                lowest, hopeful = variant.leanest.peak, [variant]
        # The simulation does not look inside the program's own loops, so it cannot rank these.
        for variant in [*hopeful, *self.looped]:
            for candidate in variant.near_leanest():
                self.last_resorts.append(self._plan(candidate))
                if self.last_resorts[-1].arena_bytes <= self.budget:
                    return candidate
        return None

    def with_most_threads(self, candidate: Candidate, machine: Target) -> Target:
        """Halves the machine's threads until a candidate fits that does so with few."""
        self.machine = machine
        while self._plan(candidate).arena_bytes > self.budget:
            threads = max(self.machine.threads // 2, self.target.threads)
            self.machine = replace(machine, threads=threads)
        return self.machine

    def discard(self) -> None:
        """Frees the copies of the function, now that it has taken the ops of the best."""
        variants = {self.plain, self.early, *self.cut.values(), *self.looped}
        bodies = {self.start, *(each.body for each in variants)} - {self.function.body}
        discard(
            [*self.planned, *(op for x in bodies for block in x.blocks for op in ops_of(block))]
        )

    def _variants(self) -> Iterator[Variant]:
        """The body; then with early updates; then in ever smaller chunks of rows."""
        yield self.plain
        if self.early is self.plain:
            body = copy_region(self.function.body)
            if update_early(body.block, ten.replaced_by(self.function)):
                self.start, self.early = (
                    body,
                    Variant(self.function, copy_region(body), self.target),
                )
        yield self.early
        # Down to the finest, so that a budget sees all that a smaller one does.
        limit, room = TENSOR_SHARE * self.budget, MICROBATCH_SHARE * self.budget
        while limit > NEAR_FINEST * self.least_limit:
            is_deep_cut = limit < DEEP_CUT * self.plain.unlimited.peak
            if not is_deep_cut:
                yield from self._in_chunks(limit)
            microbatched = list(self._in_microbatches(limit, room))
            if is_deep_cut and not any(each.outside < limit for each in microbatched):
                yield from self._in_chunks(limit)
            yield from microbatched
            limit, room = limit / 2, room / 2
        yield from self.finest

    @cached_property
    def finest(self) -> list[Variant]:
        """The variants with the smallest chunks, whatever the budget."""
        found = list(self._in_microbatches(self.least_limit, 0))
        if found and found[0].floor < LEAN_SHARE * self.plain.unlimited.peak:
            return found
        return [*self._in_chunks(self.least_limit), *found]

    def _in_chunks(self, limit: float) -> Iterator[Variant]:
        """With tensors of at most `limit` bytes, if any is larger and can be cut."""
        body = copy_region(self.start)
        if cut_large(body.block, limit, self.target):
            yield self._variant(body, None)

    def _in_microbatches(self, limit: float, room: float) -> Iterator[Variant]:
        """Likewise, inside a loop over microbatches that fit `room`."""
        body = copy_region(self.function.body)
        outside = cut_all(body.block, self.plain.unlimited.peak, room, self.target)
        if outside is not None:
            cut_large(body.block, limit, self.target)
            yield self._variant(body, outside)

    def _variant(self, body: Region, outside: int | None) -> Variant:
        key = outside, *((op.name, *op.result_types) for op in all_ops(body))
        if key not in self.cut:
            prune(body.block)
            simplify(body.block)
            self.cut[key] = Variant(self.function, body, self.target, outside)
        return self.cut[key]

    def _first_to_fit(self, aims: Sequence[_Aim], most_flops: float = math.inf) -> Candidate | None:
        while hopeful := [(aim.next, aim) for aim in aims if aim.next is not None]:
            candidate, aim = min(hopeful, key=lambda each: each[0].flops)
            if candidate.flops > most_flops:
                break
            if (excess := self._plan(candidate).arena_bytes - self.budget) <= 0:
                return candidate
            aim.missed(candidate, excess)
        return None

    def _plan(self, candidate: Candidate) -> Layout:
        """What the rest of the pipeline will make of a candidate."""
        if (key := (candidate, self.machine)) not in self.layouts:
            function = self.function.clone_without_regions()
            copy_into(candidate.body, function.body, {})
            self.planned.append(module := ModuleOp([function]))
            self.machine.attach(module)
            Fuse().apply(self.ctx, module)
            ScheduleKernels().apply(self.ctx, module)
            self.layouts[key] = lay_out(function)
        return self.layouts[key]


class _Aim:
    """Lowers the simulation's limit for one variant by what its real plans are over the budget."""

    def __init__(self, variant: Variant, budget: int) -> None:
        self.variant, self.limit, self.misses = variant, budget * (1 - MARGIN), 0
        is_near = variant.as_it_is.peak <= WORTH_PLANNING * budget
        self.next = variant.as_it_is if is_near else variant.within(self.limit)

    def missed(self, candidate: Candidate, excess: int) -> None:
        if candidate.order is not None:
            self.misses += 1
            # Gaps differ from plan to plan, so the first miss may be bad luck.
            self.limit = candidate.peak - 1 - excess * self.misses / 2
        self.next = self.variant.within(self.limit) if self.misses < MAX_TRIES else None


def _leaner_loops(body: Region, target: Target) -> Iterator[Region]:
    """With ever leaner insides of branches and loops; then with loops in chunks of time."""
    start = body
    if not any(map(bodies_of, body.block.ops)):
        return
    if recompute_in_branches((merged := copy_region(body)).block):
        body = start = merged
        yield copy_region(body)
    sizes = [bytes_of(y) for op in body.block.ops if op.regions for y in op.results]
    for share in INSIDE_SHARES if sizes else ():
        lean, is_changed = copy_region(start), False
        for block in [each.block for op in lean.block.ops for each in bodies_of(op)]:
            region = block.parent
            assert region is not None
            recompute_cheap(block, barrier_ids(region))
            tasks = tasks_of(block, target)
            peak = unlimited(tasks).peak
            if peak > LARGE_INSIDE * sum(sizes):
                schedule = schedule_within(tasks, share * peak) or leanest(tasks)
                replace_region(region, written(tasks, schedule))
                is_changed |= schedule.peak < peak
        if not is_changed:
            break
        body = lean
        yield copy_region(body)
    yield from tilings(whiles_as_scans(body))
