"""Plans a scan as a loop. Its slices are views, and a carry is kept in one of three ways.

- **In the stack.** A carry that is also stacked, before or after the step, lives in that stack,
  which gets one more slice for the first value. Each step reads one slice and writes the next.
- **In place**, when the next value can overwrite the present one.
- **Double-buffered** otherwise: two temporaries change roles at each step.
"""

from __future__ import annotations

import math
from collections import Counter

from xdsl.ir import Operation, SSAValue

from ...dialects.host import ALIGNMENT
from ...dialects.ten import ScanOp
from ...dialects.types import bytes_of
from .assign import Assigner, Planner
from .order import Order
from .places import Alternate, Loop, Part, Place, Same


def plan_scan(outer: Assigner, op: ScanOp, inputs: list[Place]) -> None:
    _Scan(outer, op, inputs).plan()


PLANNERS: dict[type[Operation], Planner] = {ScanOp: plan_scan}


class _Scan:
    def __init__(self, outer: Assigner, op: ScanOp, inputs: list[Place]) -> None:
        self.outer, self.op, self.inputs = outer, op, inputs
        self.length, self.carries = op.length.data, op.carry_count.data
        self.arguments = op.body.block.args
        self.body = Assigner(Order(op.body.block), outer.depth + 1, outer.kernels)
        self.yielded = self.body.order.yielded
        self.homes: dict[int, Place] = {}  # by position among the yielded values
        self.last_slices: dict[int, Place] = {}  # of the carries that live in a stack

    def plan(self) -> None:
        outer, op, body = self.outer, self.op, self.body
        for at in range(self.carries, len(self.arguments)):
            argument, whole = self.arguments[at], self.inputs[at]
            is_sequence = at < self.carries + op.sequence_count.data
            place = self._slice(argument, whole) if is_sequence else body.new_place(argument)
            place.where, place.writable = place.where or Same(whole), False
            body.bind(argument, place)

        unplaced: dict[SSAValue, list[int]] = {}  # outputs whose stack may hold a carry
        for at in range(self.carries, len(self.yielded)):
            if op.results[at] not in outer.homes:
                unplaced.setdefault(self.yielded[at], []).append(at)
        shared: set[int] = set()
        for at, argument in enumerate(self.arguments[: self.carries]):
            if stacked := self._try_stack(at, unplaced):
                shared.update(stacked)
            else:
                self.homes[at] = body.bind(argument, body.new_place(argument))
        for at in range(self.carries, len(self.yielded)):
            if at not in shared:
                self.homes[at] = self._slice(self.yielded[at], outer.define(op.results[at]))

        # A slice is free all through the step, so it is the better home for a value that has two.
        by_preference = sorted(self.homes, key=lambda at: self.homes[at].where is None)
        body.aim((self.yielded[at], self.homes[at]) for at in by_preference)
        body.run(PLANNERS)
        starts = Counter(self.inputs[: self.carries])
        for at in range(self.carries):
            if at not in self.last_slices:
                self._place_carry(at, starts[self.inputs[at]])
        body.deliver(op, [(body.places[self.yielded[at]], home) for at, home in self.homes.items()])

        if self.length:
            outer.steps.append(Loop(op, self.length, body.steps))
        for at, last in self.last_slices.items():
            if outer.is_used(op.results[at]):  # a copy: a view would keep the whole stack live
                outer.copy(op, last, outer.define(op.results[at]))

    def _slice(self, value: SSAValue, whole: Place, first: int = 0) -> Place:
        """The slice of `whole` for each step, where slice number `first` goes with position 0."""
        place = self.body.new_place(value)
        start, step = (first + self.length - 1, -1) if self.op.reverse else (first, 1)
        place.where = Part(whole, start * place.nbytes, step * place.nbytes)
        return place

    def _try_stack(self, at: int, unplaced: dict[SSAValue, list[int]]) -> list[int]:
        """Puts a carry in a stack if it can. Gives the outputs that are views of that stack."""
        outer, op, argument = self.outer, self.op, self.arguments[at]
        size = bytes_of(argument)
        is_stacked = argument in unplaced or self.yielded[at] in unplaced
        if not (is_stacked and self.length and size):
            return []
        # The output that leaves out the stack's first slice must still be aligned.
        shifted = unplaced.get(argument if op.reverse else self.yielded[at], [])
        is_strict = any(outer.is_in_a_table(op.results[each]) for each in shifted)
        if shifted and size % math.gcd(0 if is_strict else size * self.length, ALIGNMENT):
            return []
        before, after = unplaced.pop(argument, []), unplaced.pop(self.yielded[at], [])
        stack = outer.new_place(op.results[(before + after)[0]])
        stack.count += stack.count // self.length
        stack.writable = False

        def view(value: SSAValue, first: int) -> Place:
            place = outer.new_place(value)
            place.where, place.writable = Part(stack, first * size), False
            return place

        old, new = (1, 0) if op.reverse else (0, 1)
        for outputs, first in ((before, old), (after, new)):
            for output in outputs:
                outer.bind(op.results[output], view(op.results[output], first))
        outer.copy(op, self.inputs[at], view(argument, old * self.length))
        self.last_slices[at] = view(argument, new * self.length)
        self.body.bind(argument, self._slice(argument, stack, old)).writable = False
        self.homes[at] = self._slice(argument, stack, new)
        return before + after

    def _place_carry(self, at: int, harmless_reads: int) -> None:
        """Ties a carry's place in the body, which is now planned, to the enclosing block."""
        outer, op, result = self.outer, self.op, self.op.results[at]
        present, following = self.homes[at], self.body.places[self.yielded[at]]
        is_own = following.is_plain and not following.fixed and not self.body.is_home(following)
        is_own &= not present.fixed  # an inner loop alternates with it, so it is one temporary
        in_arena = is_own or present.fixed
        first = outer.update(op, result, self.inputs[at], harmless_reads, in_arena=in_arena)
        if not is_own:
            present.where = Same(first)
            first.fixed |= present.fixed
            return
        second = outer.new_place(result)
        first.fixed = second.fixed = True
        present.where, following.where = Alternate(first, second), Alternate(second, first)
        self.homes[at] = following
        if self.length % 2:
            outer.bind(result, second)
