"""A `ten.scan` taken apart, so that operands and results are easy to add and remove."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from ...dialects import ten
from ...dialects.interfaces import (
    bodies_of,
    is_pure,
)
from ...dialects.sizes import lowest
from ...dialects.types import dtype_of, layout_of, tensor
from ..editing import body_ops, erase, erase_dead, terminator, users
from .conditional import may_fail


@dataclass(eq=False)
class Carry:
    start: SSAValue
    argument: SSAValue
    last: SSAValue


class Loop:
    """While it is open, the body's terminator yields the next carries and then the outputs.

    The old op keeps its place, with ops built `before` and `after` it, until `commit`.
    """

    def __init__(self, op: ten.ScanOp) -> None:
        assert op.next_op is not None
        self.op, self.body, self.length = op, op.body.block, op.length.data
        arguments, operands = op.split(self.body.args), op.split(op.inputs)
        self.carries = [Carry(*row) for row in zip(operands[0], arguments[0], op.results)]
        self.sequences = dict(zip(arguments[1], operands[1], strict=True))
        self.invariants = dict(zip(arguments[2], operands[2], strict=True))
        self.outputs: list[SSAValue] = list(op.results[len(self.carries) :])
        self.before = ten.Builder(op)
        self.after = ten.Builder(op.next_op, op.location)
        self._placeholders = Block()

    @property
    def end(self) -> Operation:
        return terminator(self.body)

    def next_of(self, carry: Carry) -> SSAValue:
        return self.end.operands[self.carries.index(carry)]

    def stacked(self) -> list[tuple[SSAValue, SSAValue]]:
        """Each output, as the value of one step and the stack of them all."""
        return list(zip(self.end.operands[len(self.carries) :], self.outputs, strict=True))

    def add_carry(self, start: SSAValue, following: SSAValue) -> SSAValue:
        argument = self.body.insert_arg(start.type, len(self.body.args))
        last = self._placeholders.insert_arg(start.type, len(self._placeholders.args))
        yields, count = list(self.end.operands), len(self.carries)
        self.end.operands = [*yields[:count], following, *yields[count:]]
        self.carries.append(Carry(start, argument, last))
        return argument

    def add_sequence(self, sequence: SSAValue) -> SSAValue:
        argument = self.body.insert_arg(ten.ScanOp.slice_type(sequence), len(self.body.args))
        self.sequences[argument] = sequence
        return argument

    def add_invariant(self, value: SSAValue) -> SSAValue:
        argument = self.body.insert_arg(value.type, len(self.body.args))
        self.invariants[argument] = value
        return argument

    def add_output(self, value: SSAValue) -> SSAValue:
        shape, dtype = layout_of(value)
        stack = self._placeholders.insert_arg(
            tensor((self.length, *shape), dtype), len(self._placeholders.args)
        )
        self.end.operands = [*self.end.operands, value]
        self.outputs.append(stack)
        return stack

    def keep(self, carries: Iterable[Carry], outputs: Iterable[SSAValue]) -> None:
        """Drops the other carries and outputs."""
        yields = dict(zip([*self.carries, *self.outputs], self.end.operands, strict=True))
        self.carries, self.outputs = list(carries), list(outputs)
        self.end.operands = [yields[each] for each in (*self.carries, *self.outputs)]

    def dependents(self, sources: Iterable[SSAValue]) -> set[SSAValue]:
        """`sources`, and the values that are computed from them within one step."""
        values, may_not_run = set(sources), lowest(self.length) == 0
        for op in body_ops(self.body):
            # An op with effects, such as a collective, must run at every step.
            stays = not is_pure(op) or (may_not_run and may_fail(op))
            if stays or not values.isdisjoint(op.operands):
                values.update(op.results)
        return values

    def recurrent(self) -> set[SSAValue]:
        return self.dependents(carry.argument for carry in self.carries)

    def varying(self) -> set[SSAValue]:
        return self.dependents([*self.sequences, *(carry.argument for carry in self.carries)])

    def sum_of(self, carry: Carry) -> list[Operation] | None:
        """If the steps only add to a carry and never read it, the ops that do so, in order."""
        ops: list[Operation] = []
        value, dtype = carry.argument, dtype_of(carry.argument)
        while value.has_one_use():
            (op,) = users(value)
            if op is self.end:
                # A 16-bit sum is rounded at each step, so its order is part of its meaning.
                return ops if value is self.next_of(carry) and dtype.accumulator is dtype else None
            scatters = isinstance(op, ten.ScatterOp) and op.kind.data == "add" and op.input is value
            if not (scatters or isinstance(op, ten.AddOp)):
                return None
            ops.append(op)
            value = op.results[0]
        return None

    def commit(self) -> None:
        """Replaces the old op. Sequences and invariants that the body does not read are dropped."""
        erase_dead(self.body)
        sequences, invariants = (
            {argument: x for argument, x in group.items() if argument.first_use is not None}
            for group in (self.sequences, self.invariants)
        )
        old = list(self.body.args)
        for argument in (*(carry.argument for carry in self.carries), *sequences, *invariants):
            argument.replace_all_uses_with(self.body.insert_arg(argument.type, len(self.body.args)))
        for argument in reversed(old):
            assert isinstance(argument, BlockArgument)
            self.body.erase_arg(argument)
        self.op.body.detach_block(self.body)
        starts, is_reversed = [carry.start for carry in self.carries], self.op.reverse is not None
        operands = starts, list(sequences.values()), list(invariants.values())
        new = self.before.insert(ten.ScanOp(self.length, *operands, self.body, is_reversed))
        new.attributes |= self.op.attributes
        results = [*(carry.last for carry in self.carries), *self.outputs]
        for result, value in zip(results, new.results, strict=True):
            result.replace_all_uses_with(value)
        erase(self.op)


def outermost_loops(block: Block) -> Iterator[ten.ScanOp]:
    """Those of `block`, and those in the bodies of its other ops. Each may be replaced."""
    for op in list(block.ops):
        if isinstance(op, ten.ScanOp):
            yield op
        else:
            for body in bodies_of(op):
                yield from outermost_loops(body.block)
