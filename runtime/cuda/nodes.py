"""Turns a plan's steps into launches whose arguments never change, and gates around them.

What differs between calls or between steps is in words of the call's table, after the plan's slots:

- A *base* is a slot plus an offset that varies with the sizes. The host writes it.
- A *cursor* is a slot that moves with a loop on the device. That loop's `bl_step` writes it.
- The rest are the structs of control.cu.

A kernel finds its operands through bases and cursors as it does through any other slot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...dialects.sizes import bound, varies
from ..plan import (
    SLOT_SHIFT,
    Copy,
    Launch,
    Loop,
    Plan,
    Ref,
    Send,
    Step,
    Switch,
    Wait,
    While,
    walk,
)

CONTROL_KERNELS = ("bl_step", "bl_choose")
MOST_UNROLLED = 4096
"""A loop of up to so many launches in all is written out, which saves a `bl_step` in each step."""
_NO_LIMIT = (1 << 63) - 1
_GATE_WORDS = 3
_STEP_THREADS = 32  # as `bl_step` has it


class Run(NamedTuple):
    kernel: str
    shape: tuple[int, int, int]  # blocks, threads, shared bytes
    arguments: tuple[int, ...]  # those after the table
    is_control: bool = False  # whether the kernel is one of control.cu
    is_cooperative: bool = False


class Gate(NamedTuple):
    """Runs `body` if word `at` of the table is not 0, or while it is not."""

    at: int
    body: list[Node]
    repeats: bool


class Exchange(NamedTuple):
    step: Send | Wait
    ends: tuple[int, ...]  # the source and the destination of a `Send`, as launch operands


Node = Run | Gate | Exchange

_Cursors = dict[tuple[int, int, int], int]
"""The slot of each cursor of one loop, by its parent slot, its stride and its swap."""
_Around = tuple[int | _Cursors, ...]
"""For each enclosing loop: its iteration if it is unrolled, and else its cursors."""


class Nodes:
    def __init__(self, plan: Plan, has_conditionals: bool) -> None:
        self._plan, self._has_conditionals = plan, has_conditionals
        self.words: list[int] = []
        """What a call's table starts with after the plan's slots. Some may be sizes."""
        self.bases: dict[tuple[int, int], int] = {}
        """By a slot and an offset: the word that holds the offset. The host adds the slot to it."""
        self.nodes = self._nodes(plan.steps, ())

    def words_with(self, handles: Mapping[int, int]) -> list[int]:
        """`words`, in which the gates at these places set the conditions with these handles."""
        words = list(self.words)
        for at, handle in handles.items():
            start = at - self._plan.slots
            words[start : start + _GATE_WORDS] = 0, 1, handle
        return words

    def _add_words(self, *words: int) -> int:
        self.words += words
        return self._plan.slots + len(self.words) - len(words)

    def _nodes(self, steps: Sequence[Step], around: _Around) -> list[Node]:
        nodes: list[Node] = []
        for step in steps:
            match step:
                case Launch(name, refs):
                    if (kernel := self._plan.kernels[name]).tasks:
                        shape = bound(kernel.tasks), kernel.block, kernel.shared_bytes
                        operands = self._operands(refs, around)
                        nodes.append(Run(name, shape, operands, False, kernel.is_cooperative))
                case Copy():
                    raise AssertionError("lower-to-simt turns copies into kernels")
                case Send():
                    ends = self._operands([step.source, step.destination], around)
                    nodes.append(Exchange(step, ends))
                case Wait():
                    nodes.append(Exchange(step, ()))
                case Loop(count, body, after) if self._is_unrolled(step):
                    for i in range(count):
                        nodes += self._nodes(body, (*around, i))
                    nodes += self._nodes(after, (*around, count))
                case Loop() | While():
                    nodes += self._loop(step, around)
                case Switch():
                    nodes += self._switch(step, around)
        return nodes

    def _is_unrolled(self, loop: Loop) -> bool:
        if varies(loop.count):
            return False
        if not self._has_conditionals or any(isinstance(x, Send) for x in walk(loop.body)):
            return True
        launches = _plain_launches([loop])
        return launches is not None and launches <= MOST_UNROLLED

    def _loop(self, step: Loop | While, around: _Around) -> list[Node]:
        cursors: _Cursors = {}
        body, after = (self._nodes(part, (*around, cursors)) for part in (step.body, step.after))
        if isinstance(step, Loop):
            limit, failure, (condition,) = step.count, 0, (0,)
        else:
            limit, failure = _NO_LIMIT if step.max_steps is None else step.max_steps, step.failure
            (condition,) = self._operands([step.condition], around)
        fields = 0, limit, failure, self._plan.stops_at_failure, len(cursors)
        moves = (word for key, slot in cursors.items() for word in (slot, *key))
        at = self._add_words(*[0] * _GATE_WORDS, *fields, *moves)
        first, again = (
            Run("bl_step", (1, _STEP_THREADS, 0), (at, is_first, condition), True)
            for is_first in (1, 0)
        )
        return [first, Gate(at, [*body, again], True), *after]

    def _switch(self, step: Switch, around: _Around) -> list[Node]:
        """One IF node for each branch: a SWITCH node would need CUDA 12.8."""
        at = self._add_words(step.nbytes, len(step.branches))
        gates = [self._add_words(*[0] * _GATE_WORDS) for _ in step.branches]
        choose = Run("bl_choose", (1, 1, 0), (at, *self._operands([step.selector], around)), True)
        bodies = [self._nodes(branch, around) for branch in step.branches]
        return [choose, *(Gate(gate, body, False) for gate, body in zip(gates, bodies) if body)]

    def _operands(self, refs: Sequence[Ref], around: _Around) -> tuple[int, ...]:
        return tuple(self._operand(ref, around) for ref in refs)

    def _operand(self, ref: Ref, around: _Around) -> int:
        slot, offset = ref.slot, ref.offset
        moves = [(move, loop) for move, loop in zip(ref.moves, around) if any(move)]
        for (stride, swap), i in moves:
            offset += 0 if isinstance(i, dict) else i * stride + (i & 1) * swap
        if varies(offset):
            slot, offset = self._slot_for(self.bases, (slot, offset), offset), 0
        for move, cursors in moves:
            if isinstance(cursors, dict):
                slot = self._slot_for(cursors, (slot, *move), 0)
        return (slot << SLOT_SHIFT) + offset

    def _slot_for(self, known: dict[Any, int], key: tuple[int, ...], word: int) -> int:
        if key not in known:
            known[key] = self._add_words(word)
        return known[key]


def _plain_launches(steps: Sequence[Step]) -> int | None:
    """How many there are, unrolled. None if each would also need its own words in the table."""
    total = 0
    for step in steps:
        if isinstance(step, Launch):
            if any(varies(stride) for ref in step.refs for stride, _ in ref.moves):
                return None
            total += 1
            continue
        if not isinstance(step, Loop) or varies(step.count) or step.after:
            return None
        if (inner := _plain_launches(step.body)) is None:
            return None
        total += step.count * max(inner, 1)
    return total
