"""One way to write a function's body, and the candidates that eviction makes from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue

from ...dialects import ten
from ...dialects.interfaces import bodies_of
from ...dialects.target import Target
from ..costs import work_of
from ..editing import barrier_ids, terminator
from ..flops import count_flops
from ..loops.prune import prune
from .cheap import recompute_cheap
from .eviction import RunOrder, leanest, schedule_within, unlimited
from .rewrite import write
from .tasks import Tasks

LIMITS_PER_OCTAVE = 16
"""The simulation's limits lie on a fixed ladder, so that near budgets see the same orders."""
LIMITS_TRIED = 3
"""Eviction is greedy, so a lower limit may give a cheaper order. It gets this many."""
NEAR_LEANEST = 1.2
"""An order for this many times the lowest limit is tried too. It recomputes less, and may fit."""


@dataclass(frozen=True, eq=False)
class Candidate:
    variant: Variant
    order: RunOrder | None
    """None for the body as it is."""

    @property
    def peak(self) -> int:
        """By the simulation, which knows no scratch space and no fragmentation."""
        return self.variant.outside + (self.order or self.variant.unlimited).peak

    @cached_property
    def flops(self) -> int:
        repeated = self.order.repeated_flops if self.order else 0
        return self.variant.flops + self.variant.runs * repeated

    @cached_property
    def body(self) -> Region:
        variant = self.variant
        if self.order is None:
            return variant.body
        if variant.loop is None:
            return written(variant.tasks, self.order)
        body = variant.body.clone()
        loop = list(body.block.ops)[variant.body.block.get_operation_index(variant.loop)]
        replace_region(loop.regions[0], written(variant.tasks, self.order))
        return body


class Variant:
    """Eviction works on `body`. If that runs in microbatches, with `outside` bytes beside them, it
    works on the inside of their loop."""

    def __init__(
        self, function: FuncOp, body: Region, target: Target, outside: int | None = None
    ) -> None:
        self.body, self.outside, block = body, outside or 0, body.block
        recompute_cheap(block, barrier_ids(body))
        self.flops = count_flops(block).total
        loops = [op for op in block.ops if outside is not None and ten.CHUNKS in op.attributes]
        self.loop = max(loops, key=lambda op: sum(work_of([op])), default=None)
        if self.loop is None:
            arguments, results = list[SSAValue](block.args), terminator(block).operands
            replaced = {arguments[a]: results[r] for a, r in ten.replaced_by(function).items()}
            self.runs, self.tasks = 1, tasks_of(block, target, replaced)
        else:
            ((inner, self.runs),) = bodies_of(self.loop)
            self.tasks = tasks_of(inner, target)
        self.unlimited = unlimited(self.tasks)
        self.as_it_is = Candidate(self, None)
        self.floor = self.outside + self.tasks.floor
        self._ladder: dict[int, Candidate | None] = {}

    def within(self, limit: float) -> Candidate | None:
        """The order of the fewest flops that the simulation finds for `limit`."""
        room = min(limit - self.outside, 2 * self.unlimited.peak + 1)
        if room < 1:
            return None
        top, found = math.floor(LIMITS_PER_OCTAVE * math.log2(room)), list[Candidate]()
        for rung in range(top, top - LIMITS_TRIED, -1):
            if rung not in self._ladder:
                order = schedule_within(self.tasks, 2 ** (rung / LIMITS_PER_OCTAVE))
                self._ladder[rung] = order and Candidate(self, order)
            if (candidate := self._ladder[rung]) is None:
                break
            found.append(candidate)
            if candidate.flops == self.flops:
                break
        return min(found, key=lambda each: each.flops, default=None)

    @cached_property
    def leanest(self) -> Candidate:
        return Candidate(self, leanest(self.tasks))

    def near_leanest(self) -> list[Candidate]:
        limit = (self.leanest.peak - self.outside) * NEAR_LEANEST
        order = schedule_within(self.tasks, limit) if limit < self.unlimited.peak else None
        return [Candidate(self, order) if order else self.as_it_is, self.leanest]


def tasks_of(
    block: Block, target: Target, replaced: dict[SSAValue, SSAValue] | None = None
) -> Tasks:
    """A loop over chunks of rows is there for its large inside, so that inside is counted."""
    inside: dict[Operation, int] = {
        op: unlimited(tasks_of(op.regions[0].block, target)).peak
        for op in block.ops
        if ten.CHUNKS in op.attributes
    }
    return Tasks(block, replaced or {}, target, inside)


def written(tasks: Tasks, order: RunOrder) -> Region:
    block = write(tasks.block, order.runs)
    prune(block)
    return Region(block)


def replace_region(old: Region, new: Region) -> None:
    old.erase_block(0, safe_erase=False)
    new.move_blocks(old)
