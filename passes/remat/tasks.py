"""The graph that rematerialization works on: the stored values, and the kernels between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import Block, Operation, OpResult, SSAValue

from ...dialects import ten
from ...dialects.interfaces import (
    HasAxisMaps,
    HasCost,
    bodies_of,
    is_pure,
)
from ...dialects.target import Target
from ...dialects.types import bytes_of, dtype_of
from ..costs import cycles, is_heavy, is_view, viewed, work_of
from ..editing import ancestors, sources_of, splat_of, terminator
from ..fuse import Partition
from ..fuse.lowerings import lowering_of, output_permute

NEXT_TO_NOTHING = 64
"""A step whose results are this many times smaller than its inputs may run early. Tuned."""


@dataclass(frozen=True, eq=False)
class Task:
    """`ops` compute `outputs` from `inputs`, which are all stored values."""

    ops: list[Operation]
    inputs: list[SSAValue]
    outputs: list[SSAValue]
    cost: float
    """In cycles."""
    streamed: list[SSAValue]
    """The inputs that an output can probably overwrite."""
    flops: int
    inside: int
    """The working memory of its bodies."""


class Tasks:
    """`steps` are the launches in order, and the terminator. A recipe makes one value again."""

    def __init__(
        self,
        block: Block,
        replaced: Mapping[SSAValue, SSAValue],
        target: Target,
        inside: Mapping[Operation, int],
    ) -> None:
        _read_from_homes(block)
        partition = Partition(block, replaced, target)
        self.block, self.target, self._inside = block, target, inside
        launches = [
            (launch, [partition.values[each] for each in launch.writes if each in partition.values])
            for launch in partition.launches
        ]
        self.size = {value: bytes_of(value) for _, values in launches for value in values}
        """The working memory of each stored value."""
        for value in self.size:
            if isinstance(value.owner, ten.ConstantOp) and not value.owner.is_splat:
                self.size[value] = 0
        for buffer in partition.launches[-1].reads:
            self.size[partition.values[buffer]] = 0
        self.size |= {x: 0 for x in free_values(block) if x in self.size}
        self.size |= dict.fromkeys(block.args, 0)

        made: set[SSAValue] = set(block.args)
        self.steps: list[Task] = []
        # A value that several launches write, such as a concat, is made by the last of them.
        last = {value: launch for launch, values in launches for value in values}
        for launch, values in launches[:-1]:
            self._make([x for x in dict.fromkeys(values) if last[x] is launch], made)
        end = self._task([], terminator(block).operands)
        for value in end.inputs:  # no launch writes an empty result
            self._make([value], made)
        self.steps.append(end)
        self._order(
            {
                argument: partition.values[partition.buffer_of(result)]
                for argument, result in replaced.items()
            }
        )
        self._ties = {op for op in block.ops if self._finds_ties(op)}
        compared = (x for op in self._ties for x in self._task([], op.operands).inputs)
        self._recipes: dict[SSAValue, Task | None] = dict.fromkeys(compared)

    @cached_property
    def floor(self) -> int:
        """What the largest step needs on its own. No order needs less."""
        total = lambda values: sum(self.size[x] for x in values)
        return max(
            total(step.inputs) + max(total(step.outputs) - total(step.streamed), 0) + step.inside
            for step in self.steps
        )

    def recipe(self, value: SSAValue) -> Task | None:
        if value not in self._recipes:
            task = self._task([value])
            # An op with several results, such as a loop, gives all of them for one price.
            several = [op for op in task.ops if len(op.results) > 1 and is_heavy(op)]
            siblings = [y for op in several for x in op.results for y in self._homes(x)]
            task = self._task(list(dict.fromkeys([value, *siblings]))) if siblings else task
            can_repeat = all(map(_is_repeatable, task.ops)) and self._ties.isdisjoint(task.ops)
            self._recipes[value] = task if can_repeat else None
        return self._recipes[value]

    def _make(self, values: list[SSAValue], made: set[SSAValue]) -> None:
        """Adds the step for `values`, after those for any inputs that are not `made` yet.

        A launch does not wait for an operand that it never reads, such as a sliced-off part of a
        concat. Its op has that operand all the same.
        """
        wanted = [values]
        while wanted:
            if not (outputs := [x for x in wanted[-1] if x not in made]):
                wanted.pop()
                continue
            step = self._task(outputs)
            if early := [[x] for x in step.inputs if x not in made]:
                wanted += early
            else:
                self.steps.append(step)
                made.update(outputs)

    def _finds_ties(self, op: Operation) -> bool:
        """Whether `op` compares floats with their maximum or minimum, as its gradient does.

        Neither it nor what it reads is repeated. A sum before it could be taken in another order
        the second time, and a value that is off in its last bit no longer equals the maximum.
        """
        if not compares_floats(op):
            return False
        task = self._task([], op.operands)
        return any(map(_takes_extremum, (*task.ops, *(viewed(x).owner for x in task.inputs))))

    def _homes(self, value: SSAValue) -> list[SSAValue]:
        views = (use.operation.results[0] for use in value.uses if is_view(use.operation))
        return [value] if value in self.size else [x for x in views if x in self.size]

    def _task(self, outputs: list[SSAValue], wanted: Iterable[SSAValue] = ()) -> Task:
        own, read = set(outputs), dict[SSAValue, None]()

        def is_input(x: SSAValue) -> bool:
            if x in self.size and x not in own:
                read[x] = None
            return x in read

        ops, inputs = ancestors([*outputs, *wanted], is_input, sources_of), list(read)
        traffic = sum(map(bytes_of, (*inputs, *outputs)))
        work = work_of(ops)
        cost = cycles(work._replace(bytes=traffic, launches=1), self.target)
        reread: set[SSAValue] = set()
        for op in reversed(ops):
            if is_heavy(op) or not reread.isdisjoint(op.results):
                carried = len(op.carried) if isinstance(op, ten.ScanOp) else 0
                reread.update(op.operands[carried:])
        streamed = [x for x in inputs if x not in reread]
        inside = max((self._inside.get(op, 0) for op in ops), default=0)
        return Task(ops, inputs, outputs, cost, streamed, int(work.flops + work.half_flops), inside)

    def _order(self, replaced: Mapping[SSAValue, SSAValue]) -> None:
        """Runs a step that frees more than it takes, such as a weight's update, once it can.

        So does one that takes next to nothing, such as the norm that the update waits for.
        """
        readers: dict[SSAValue, list[Task]] = {x: [] for x in self.size}
        for step in self.steps:
            for x in step.inputs:
                readers[x].append(step)
        donor = {result: argument for argument, result in replaced.items()}
        rank = {step: (at, 0) for at, step in enumerate(self.steps)}
        writer = {x: step for step in self.steps for x in step.outputs}
        for at, step in enumerate(self.steps[:-1]):
            dying = [x for x in step.inputs if self.size[x] and readers[x][-1] is step]
            freed, taken, read = (
                sum(self.size[x] for x in values) for values in (dying, step.outputs, step.inputs)
            )
            if any(_is_in_flight(x) for x in step.inputs):
                continue
            if (taken < freed or NEXT_TO_NOTHING * taken < read) and all(map(is_pure, step.ops)):
                overwritten = [*dying, *(donor[x] for x in step.outputs if x in donor)]
                earlier = [writer[x] for x in step.inputs if x in writer]
                earlier += (each for x in overwritten for each in readers[x] if each is not step)
                rank[step] = min(rank[step], (max(rank[each][0] for each in earlier), at))
        self.steps.sort(key=rank.__getitem__)


def _is_repeatable(op: Operation) -> bool:
    return is_pure(op) or (isinstance(op, ten.ExchangeOp) and op.repeatable is not None)


def _is_in_flight(value: SSAValue) -> bool:
    """Whether `value` comes from a scatter, whose sum stands where it has had time to arrive."""
    return isinstance(value.owner, ten.ExchangeOp) and value.owner.scatter is not None


def free_values(block: Block) -> set[SSAValue]:
    """What takes no working memory: arguments, results, and what is updated into a result."""
    free: set[SSAValue] = set(block.args)
    pending = list(terminator(block).operands)
    while pending:
        if (value := viewed(pending.pop())) in free or not isinstance(value, OpResult):
            continue
        free.add(value)
        op, at = value.op, None
        if isinstance(op, ten.ScanOp):
            at = op.carried.get(value.index)
        elif isinstance(op, HasAxisMaps):
            at = op.updated_operand
        if at is not None and op.operands[at].has_one_use():
            pending.append(op.operands[at])
    return free


def compares_floats(op: Operation) -> bool:
    """Whether `op` asks if two computed floats are equal."""
    return any(
        isinstance(each, ten.EqOp)
        and dtype_of(each.inputs[0]).is_float
        and all(splat_of(x) is None for x in each.inputs)
        for each in (() if bodies_of(op) else op.walk())
    )


def _takes_extremum(op: object) -> bool:
    inner = op.walk() if isinstance(op, Operation) else ()
    return any(isinstance(each, HasCost) and each.combiner in ("max", "min") for each in inner)


def _read_from_homes(block: Block) -> None:
    """Where an op writes a permute of its result, makes the other users read that too."""
    for result in [x for op in block.ops if lowering_of(op).permutes for x in op.results]:
        if (permute := output_permute(result)) is not None and not result.has_one_use():
            back = ten.PermuteOp(permute.result, ten.inverse_order(permute.order.data))
            assert isinstance(result.owner, Operation)
            block.insert_ops_after([block.detach_op(permute), back], result.owner)
            back.location = permute.location
            result.replace_uses_with_if(
                back.result, lambda use, op=permute: use.operation is not op
            )
