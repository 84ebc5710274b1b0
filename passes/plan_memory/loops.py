"""Plans a scan or a while. Its slices are views, and a carry is kept in one of three ways.

- **In the stack.** A carry that is also stacked, before or after the step, lives in that stack,
  which gets one more slice for the first value. Each step reads one slice and writes the next.
- **In place**, when the next value can overwrite the present one.
- **Double-buffered** otherwise: two temporaries change roles at each step.

An output that is an updated slice of a sequence is written into that sequence, if it dies here.

Where the number of steps is known only at run time, so is the slice or the temporary in which a
carry ends up. It is copied from there once, after the last step.
"""

from __future__ import annotations

import math
from collections import Counter

from xdsl.ir import SSAValue

from ...dialects.host import ALIGNMENT
from ...dialects.sizes import divisor_of, varies
from ...dialects.ten import ScanOp, WhileOp
from ...dialects.types import real_bytes_of, real_count_of
from .assign import Assigner
from .order import Order
from .places import Alternate, Copy, Loop, Part, Place, Same, Step
from .ties import ties_of


def plan_loop(outer: Assigner, op: ScanOp | WhileOp, inputs: list[Place]) -> None:
    _Loop(outer, op, inputs).plan()


class _Loop:
    def __init__(self, outer: Assigner, op: ScanOp | WhileOp, inputs: list[Place]) -> None:
        self.outer, self.op, self.inputs = outer, op, inputs
        self.length, self.carries = op.length.data, op.carry_count.data
        self.is_while = isinstance(op, WhileOp)
        self.is_reversed = isinstance(op, ScanOp) and op.reverse is not None
        self.arguments = op.body.block.args
        order = Order(op.body.block)
        if self.is_while:
            order.delay_updates(dict(zip(order.yielded, self.arguments[: self.carries])))
        self.body, self.yielded = outer.inner(order), order.yielded
        self.homes: dict[int, Place] = {}  # by position among the yielded values
        self.in_stacks: set[int] = set()
        self.last_places: dict[int, Place] = {}  # of the carries that are copied to their results

    def plan(self) -> None:
        outer, op, body = self.outer, self.op, self.body
        for at in range(self.carries, len(self.arguments)):
            argument, whole = self.arguments[at], self.inputs[at]
            is_sequence = isinstance(op, ScanOp) and at < self.carries + op.sequence_count.data
            place = self._slice(argument, whole) if is_sequence else body.new_place(argument)
            place.where, place.writable = place.where or Same(whole), False
            body.bind(argument, place)

        for at, operand in ties_of(op, outer.kernels).items():
            if at >= self.carries and outer.try_taking(op.results[at], self.inputs[operand]):
                self.homes[at] = body.places[self.arguments[operand]]
                self.homes[at].writable = True

        unplaced: dict[SSAValue, list[int]] = {}  # outputs whose stack may hold a carry
        for at in range(self.carries, len(self.yielded)):
            if op.results[at] not in outer.homes and at not in self.homes:
                unplaced.setdefault(self.yielded[at], []).append(at)
        shared: set[int] = set()
        for at, argument in enumerate(self.arguments[: self.carries]):
            if stacked := self._try_stack(at, unplaced):
                shared.update(stacked)
            else:
                self.homes[at] = body.bind(argument, body.new_place(argument))
        for at in range(self.carries, len(self.yielded)):
            if at not in shared and at not in self.homes:
                self.homes[at] = self._slice(self.yielded[at], outer.define(op.results[at]))

        # A slice is free all through the step, so it is the better home for a value that has two.
        by_preference = sorted(self.homes, key=lambda at: self.homes[at].where is None)
        body.aim((self.yielded[at], self.homes[at]) for at in by_preference)
        body.run()
        starts = Counter(self.inputs[: self.carries])
        for at in range(self.carries):
            if at not in self.in_stacks:
                self._place_carry(at, starts[self.inputs[at]])
        body.deliver(op, [(body.places[self.yielded[at]], home) for at, home in self.homes.items()])

        after: list[Step] = []
        if isinstance(op, WhileOp):
            outer.steps.append(Loop(op, op.limit, outer.places[op.results[0]], body.steps, after))
        elif self.length:
            outer.steps.append(Loop(op, self.length, None, body.steps, after))
        for at, last in self.last_places.items():
            if outer.is_used(op.results[at]):  # a copy: a view would keep the whole stack live
                steps = after if last.depth == body.depth else outer.steps
                steps.append(Copy(op, last, outer.define(op.results[at])))

    def _slice(self, value: SSAValue, whole: Place, first: int = 0) -> Place:
        """The slice of `whole` for each step, where slice number `first` goes with position 0."""
        place = self.body.new_place(value)
        start, step = (first + self.length - 1, -1) if self.is_reversed else (first, 1)
        place.where = Part(whole, start * place.real_bytes, step * place.real_bytes)
        return place

    def _try_stack(self, at: int, unplaced: dict[SSAValue, list[int]]) -> list[int]:
        """Puts a carry in a stack if it can. Gives the outputs that are views of that stack."""
        outer, op, argument = self.outer, self.op, self.arguments[at]
        size = real_bytes_of(argument)
        is_stacked = argument in unplaced or self.yielded[at] in unplaced
        if not (is_stacked and self.length and size) or self._is_condition(at):
            return []
        # The output that leaves out the stack's first slice must still be aligned.
        shifted = unplaced.get(argument if self.is_reversed else self.yielded[at], [])
        is_strict = any(outer.is_in_a_table(op.results[each]) for each in shifted)
        alignment = math.gcd(0 if is_strict else divisor_of(size * self.length), ALIGNMENT)
        if shifted and divisor_of(size) % alignment:
            return []
        before, after = unplaced.pop(argument, []), unplaced.pop(self.yielded[at], [])
        stack = outer.new_place(op.results[(before + after)[0]])
        stack.count += real_count_of(argument)
        stack.writable = False

        def view(value: SSAValue, first: int) -> Place:
            place = outer.new_place(value)
            place.where, place.writable = Part(stack, first * size), False
            return place

        old, new = (1, 0) if self.is_reversed else (0, 1)
        for outputs, first in ((before, old), (after, new)):
            for output in outputs:
                outer.bind(op.results[output], view(op.results[output], first))
        outer.copy(op, self.inputs[at], view(argument, old * self.length))
        self.in_stacks.add(at)
        self.last_places[at] = (
            self._slice(argument, stack) if self.is_while else view(argument, new * self.length)
        )
        self.body.bind(argument, self._slice(argument, stack, old)).writable = False
        self.homes[at] = self._slice(argument, stack, new)
        return before + after

    def _is_condition(self, at: int) -> bool:
        """The condition of a while stays in one place, where the loop reads it."""
        return self.is_while and at == 0

    def _place_carry(self, at: int, harmless_reads: int) -> None:
        """Ties a carry's place in the body, which is now planned, to the enclosing block."""
        outer, op, result = self.outer, self.op, self.op.results[at]
        present, following = self.homes[at], self.body.places[self.yielded[at]]
        is_own = following.is_plain and not following.fixed and not self.body.is_home(following)
        is_own &= not present.fixed  # an inner loop alternates with it, so it is one temporary
        is_own &= not self._is_condition(at)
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
        if self.is_while or varies(self.length):
            outer.release(first)
            self.last_places[at] = self.body.new_place(result)
            self.last_places[at].where = present.where
        elif self.length % 2:
            outer.bind(result, second)
