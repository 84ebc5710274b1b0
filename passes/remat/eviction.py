"""Dynamic tensor rematerialization (DTR), simulated at compile time in a memory of limited size.

When a step does not fit, a stored value is evicted, and its recipe runs before its next use. The
victim is the one with the least cost for the bytes and the time that it frees. Its cost includes
its evicted neighbours', which must be recomputed with it. That spreads checkpoints along a chain.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from xdsl.ir import SSAValue

from .tasks import Task, Tasks

MAX_GROWTH, SPARE_RUNS = 6, 64
"""An order may have this many times the program's steps, and so many more for short programs."""
LONG, LONG_GROWTH, LONG_PARTS = 100, 2, 6
"""The steps past this many may grow less, and the lowest limit of such a program is sought more
coarsely: a simulation near that limit takes as long as a compile."""
MAX_CANDIDATES = 96
MAX_NEIGHBOURS = 200
"""These two bound the time of one choice."""
BISECTION_PARTS = 50
"""The lowest limit is sought to one part in this many."""
IMMINENT = 0.01
"""The steps until its next use, for a value that is needed now. It only avoids a division by 0."""


@dataclass(frozen=True)
class Run:
    task: Task
    outputs: list[SSAValue]
    is_repeat: bool


@dataclass(frozen=True)
class RunOrder:
    runs: list[Run]
    peak: int

    @property
    def cost(self) -> float:
        return sum(run.task.cost for run in self.runs)

    @property
    def repeated_flops(self) -> int:
        return sum(run.task.flops for run in self.runs if run.is_repeat)


def schedule_within(tasks: Tasks, limit: float) -> RunOrder | None:
    if limit < tasks.floor:
        return None
    try:
        return _Memory(tasks, limit).play()
    except _DoesNotFit:
        return None


def unlimited(tasks: Tasks) -> RunOrder:
    return _Memory(tasks, math.inf).play()


def leanest(tasks: Tasks) -> RunOrder:
    """The order for the lowest limit that bisection finds."""
    failed, best = max(tasks.floor - 1, 0), unlimited(tasks)
    parts = LONG_PARTS if len(tasks.steps) > LONG else BISECTION_PARTS
    while best.peak - failed > best.peak // parts + 1:
        limit = max(math.isqrt(failed * best.peak), failed + 1)
        schedule = schedule_within(tasks, limit)
        failed, best = (failed, schedule) if schedule else (limit, best)
    return best


class _DoesNotFit(Exception):
    pass


class _Memory:
    def __init__(self, tasks: Tasks, limit: float) -> None:
        self.tasks, self.size, self.limit = tasks, tasks.size, limit
        self.uses: dict[SSAValue, list[int]] = {x: [] for x in tasks.size}
        """The steps that are still to read each value, last first."""
        for at, step in reversed(list(enumerate(tasks.steps))):
            for x in step.inputs:
                self.uses[x].append(at)
        self.held: dict[SSAValue, None] = {}
        self.permanent: set[SSAValue] = set(tasks.block.args)  # arguments, constants and results
        self.locks: Counter[SSAValue] = Counter()
        self.awaited: Counter[SSAValue] = Counter()  # by the recipes that the next step needs
        self.dependents: defaultdict[SSAValue, dict[SSAValue, None]] = defaultdict(dict)
        self.runs: list[Run] = []
        first = min(len(tasks.steps), LONG)
        self.most_runs = MAX_GROWTH * first + LONG_GROWTH * (len(tasks.steps) - first) + SPARE_RUNS
        self.now = self.used = self.peak = 0

    def play(self) -> RunOrder:
        for step in self.tasks.steps:
            self._run_with_inputs(step)
            self.now += 1
        return RunOrder(self.runs, self.peak)

    def _has(self, value: SSAValue) -> bool:
        return value in self.held or value in self.permanent

    def _run_with_inputs(self, step: Task) -> None:
        planned, first = self._plan(step), len(self.runs)
        stack: list[tuple[Task, list[SSAValue]]] = [(step, [])]
        while stack:
            task, locked = stack[-1]
            if (missing := next((x for x in task.inputs if not self._has(x)), None)) is not None:
                recipe = self.tasks.recipe(missing)
                if recipe is None or len(self.runs) > self.most_runs:
                    raise _DoesNotFit
                # Lock the inputs that are present, or two could evict each other for ever.
                present = [x for x in task.inputs if x in self.held]
                self.locks.update(present)
                locked += present
                stack.append((recipe, []))
                continue
            stack.pop()
            self.locks.subtract(locked)
            if (key := task.outputs[0] if stack else None) in planned:
                self.awaited.subtract(planned.pop(key))
            if not stack:
                self.awaited.clear()
                for x in step.inputs:
                    self.uses[x].pop()
            self._run(task, is_repeat=bool(stack))
        if len(self.runs) > first + 1:
            for value in [x for x in self.held if self._is_done(x)]:
                self._drop(value)

    def _plan(self, step: Task) -> dict[SSAValue | None, list[SSAValue]]:
        """The inputs of each recipe that `step` needs, so that one made for two is not dropped."""
        planned: dict[SSAValue | None, list[SSAValue]] = {}
        pending = [x for x in step.inputs if not self._has(x)]
        while pending:
            if (value := pending.pop()) not in planned and (recipe := self.tasks.recipe(value)):
                planned[value] = recipe.inputs
                self.awaited.update(recipe.inputs)
                pending += (x for x in recipe.inputs if not self._has(x))
        self.awaited.update(step.inputs)
        return planned

    def _is_done(self, value: SSAValue) -> bool:
        return not self.uses[value] and self.awaited[value] <= 0 and self.locks[value] <= 0

    def _run(self, task: Task, is_repeat: bool) -> None:
        outputs = [x for x in task.outputs if not self._has(x)]
        if is_repeat:
            outputs = [x for x in outputs if x is task.outputs[0] or not self._is_done(x)]
        dying = [x for x in task.inputs if x in self.held and self._is_done(x)]
        reused = Counter(self.size[x] for x in dying if x in task.streamed)
        fresh = sum((Counter(self.size[x] for x in outputs) - reused).elements()) + task.inside
        self.locks.update(task.inputs)
        while self.used + fresh > self.limit:
            self._drop(self._victim())
        self.locks.subtract(task.inputs)
        self.peak = max(self.peak, self.used + fresh)
        self.runs.append(Run(task, outputs, is_repeat))
        for x in outputs:
            if not self.size[x]:
                self.permanent.add(x)
            elif not self._is_done(x) or (is_repeat and x is task.outputs[0]):
                self.held[x] = None
                self.used += self.size[x]
        for x in dying:
            self._drop(x)

    def _drop(self, value: SSAValue) -> None:
        del self.held[value]
        self.used -= self.size[value]

    def _victim(self) -> SSAValue:
        candidates = [x for x in self.held if self.locks[x] <= 0]
        stride = len(candidates) // MAX_CANDIDATES + 1
        sample = candidates[len(self.runs) % stride :: stride]
        for choices in (sample, candidates):
            scores = [self._score(x) for x in choices]
            if (least := min(scores, default=math.inf)) < math.inf:
                victim = choices[scores.index(least)]
                self._cost_of_sources(victim, record=True)
                return victim
        raise _DoesNotFit

    def _next_use(self, value: SSAValue) -> int:
        uses = self.uses[value]
        return self.now if self.awaited[value] > 0 or not uses else uses[-1]

    def _score(self, value: SSAValue) -> float:
        cost = self._cost_of_sources(value) + self._cost_of_dependents(value)
        # The square root, which tempers the preference for a far use, is tuned.
        return cost / (self.size[value] * math.sqrt(self._next_use(value) - self.now + IMMINENT))

    def _cost_of_sources(self, value: SSAValue, record: bool = False) -> float:
        """What it will take to make `value` again, from what is then still held."""
        when, cost = self._next_use(value), 0
        seen, pending = {value}, [value]
        while pending:
            if (recipe := self.tasks.recipe(made := pending.pop())) is None:
                return math.inf
            cost += recipe.cost
            for x in recipe.inputs:
                if record:
                    self.dependents[x][made] = None
                lasts = x in self.held and (when == self.now or self.uses[x][:1] >= [when])
                if not (lasts or x in self.permanent or x in seen):
                    seen.add(x)
                    pending.append(x)
            if len(seen) > MAX_NEIGHBOURS:
                return 2 * cost  # a guess for the neighbours that were not visited
        return cost

    def _cost_of_dependents(self, value: SSAValue) -> float:
        """The cost of the dropped values that are to be made from `value`."""
        cost, seen, pending = 0, {value}, [value]
        while pending and len(seen) < MAX_NEIGHBOURS:
            for x in self.dependents.get(pending.pop(), ()):
                if x not in seen and x not in self.held and (recipe := self.tasks.recipe(x)):
                    seen.add(x)
                    pending.append(x)
                    cost += recipe.cost if self.uses[x] else 0
        return cost
