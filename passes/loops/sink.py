"""Moves products that no later step reads to after the loop, as one matmul each.

dW += x[t].T @ d    ->  dW = einsum("tbi,tbo->io", x, stack of d)
y[t] = h @ W        ->  y = (stack of h) @ W
"""

import math
import operator
from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.interfaces import (
    Linear,
    has_trait,
)
from ...dialects.sizes import bound
from ...dialects.ten.movement import Movement
from ...dialects.types import dtype_of, shape_of, tensor
from ..editing import ancestors, body_ops, erase_dead, splat_of, users
from .loop import Carry, Loop
from .stacking import WIDE, Stacking, is_stackable, is_thin_product, known_ahead


def sink_products(loop: Loop) -> None:
    sinking = _Sinking(loop)
    if sinking.choose():
        sinking.move()


class _Sinking:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.outside = loop, Stacking(loop, loop.after)
        self.varying = self.outside.varying
        self.ahead = known_ahead(loop, self.varying)
        self.sums = {c: ops for c in loop.carries if (ops := loop.sum_of(c))}
        self.additions = {op for ops in self.sums.values() for op in ops}
        self.sunk: set[SSAValue] = set()
        self.summed: set[SSAValue] = set()  # only their sum over the steps is ever needed

    def choose(self) -> bool:
        loop, ops = self.loop, body_ops(self.loop.body)
        carried = {loop.next_of(carry) for carry in loop.carries}
        free: set[Operation] = {loop.end}  # with all that follows them, these may leave the loop
        for op in reversed(ops):
            if op in self.additions:
                if not isinstance(op, ten.ScatterOp) or not op.batch_axes:
                    free.add(op)
            elif is_stackable(op, self.varying) and (value := op.results[0]) not in carried:
                if all(user in free for user in users(value)):
                    free.add(op)
                if all(map(self._only_sums, users(value))):
                    self.summed.add(value)

        stored = {value for value, _ in loop.stacked()}
        for op in ops:
            is_product = is_thin_product(op, self.varying) or self._is_thin_sum(op)
            if is_product and op in free:
                self.sunk.add(op.results[0])
                stored.update(op.operands)
        for op in ops:
            if op in free and op not in self.additions:
                is_bias = isinstance(op, ten.ReduceOp) and op.input in stored
                if (is_bias and op.results[0] in self.summed) or self.sunk & {*op.operands}:
                    self.sunk.add(op.results[0])
        self.sunk &= self.varying
        return bool(self.sunk)

    def _only_sums(self, op: Operation) -> bool:
        if op in self.additions:
            return isinstance(op, ten.AddOp)
        return bool(self._summands(op)) and op.results[0] in self.summed

    def _summands(self, op: object) -> Sequence[int]:
        """The operands in which `op` is linear, if all that vary are among them."""
        if not isinstance(op, Operation) or not op.results or not dtype_of(op.results[0]).is_float:
            return ()
        varies = [x in self.varying for x in op.operands]
        if isinstance(op, ten.MulOp | ten.ChainOp | ten.DivOp) and varies == [True, False]:
            return [0]
        if isinstance(op, ten.MulOp) and varies == [False, True]:
            return [1]
        if isinstance(op, ten.SelectOp) and not varies[0]:
            return [1, 2]
        is_sum = isinstance(op, ten.ReduceOp) and op.kind.data == "add"
        is_cast = isinstance(op, ten.CastOp) and dtype_of(op.inputs[0]).is_float
        return range(len(varies)) if is_sum or is_cast or has_trait(op, Linear) else ()

    def _is_thin_sum(self, op: Operation) -> bool:
        if not isinstance(op, ten.ContractOp) or not self.varying.issuperset(op.operands):
            return False
        rows = math.prod(n for letter, n in op.extents.items() if letter not in op.terms[2])
        return op.result in self.summed and bound(rows) <= WIDE

    def move(self) -> None:
        loop = self.loop
        outputs = loop.stacked()
        self.outside.stacks |= {value: stack for value, stack in outputs if value not in self.sunk}
        leaving = {
            carry: [op for op in ops if not self.sunk.isdisjoint(op.operands)]
            for carry, ops in self.sums.items()
        }
        for value, stack in outputs:
            if value in self.sunk:
                stack.replace_all_uses_with(self._stack(value))
        for carry, ops in leaving.items():
            if ops:
                self._add_after(carry, ops)
        loop.keep(loop.carries, [y for value, y in loop.stacked() if value not in self.sunk])
        erase_dead(loop.body)

    def _add_after(self, carry: Carry, ops: list[Operation]) -> None:
        b, partial = self.loop.after, {carry.argument, *(op.results[0] for op in self.sums[carry])}
        readers = list(carry.last.uses)
        is_empty = len(ops) == len(self.sums[carry]) and splat_of(carry.start) == 0
        total = None if is_empty else carry.last
        for op in ops:
            terms = [x for x in op.operands if x not in partial]
            if isinstance(op, ten.ScatterOp):
                updates, *indices = map(self._stack, terms)
                where = indices, op.axes.data, (), op.mode.data
                total = b.value(ten.ScatterOp("add", total or carry.start, updates, *where))
            else:
                term = self._sum(terms[0])
                total = term if total is None else b.add(total, term)
        for op in ops:
            op.results[0].replace_all_uses_with(next(x for x in op.operands if x in partial))
        assert total is not None
        for use in readers:
            use.operation.operands[use.index] = total

    def _sum(self, value: SSAValue) -> SSAValue:
        """The sum over the steps, taken before the linear ops that lead to `value`, in f32."""
        b, sums = self.loop.after, dict[SSAValue, SSAValue]()

        def is_leaf(x: SSAValue) -> bool:
            is_bias = isinstance(x.owner, ten.ReduceOp) and x.owner.input not in self.sunk
            return x not in self.sunk or is_bias or not self._summands(x.owner)

        def factor(x: SSAValue) -> SSAValue:
            self.outside.build([x])
            return b.cast(self.outside.fixed[x], dtype_of(x).accumulator)

        def of(x: SSAValue) -> SSAValue:
            if x not in sums:
                sums[x] = self._sum_of_leaf(x)
            return sums[x]

        for op in ancestors([value], is_leaf):
            summands, result = self._summands(op), op.results[0]
            inputs = [of(x) if at in summands else factor(x) for at, x in enumerate(op.operands)]
            if isinstance(op, ten.CastOp):
                sums[result] = b.cast(inputs[0], dtype_of(result).accumulator)
            else:
                type = tensor(shape_of(result), dtype_of(result).accumulator)
                wide = op.create(operands=inputs, result_types=[type], properties=op.properties)
                sums[result] = b.value(wide)
        return of(value)

    def _sum_of_leaf(self, value: SSAValue) -> SSAValue:
        b, op, wide = self.loop.after, value.owner, dtype_of(value).accumulator
        if value in self.sunk and isinstance(op, ten.ContractOp) and self._is_thin_sum(op):
            new = self.outside.summed(op, self._stack(op.lhs), self._stack(op.rhs))
            b.location = op.location
            return b.value(new)
        if value in self.sunk and isinstance(op, ten.ReduceOp) and op.kind.data == "add":
            axes = [0, *(axis + 1 for axis in op.axes.data)]
            return b.reduce("add", b.cast(self._stack(op.input), wide), axes)
        return b.reduce("add", b.cast(self._stack(value), wide), [0])

    def _stack(self, value: SSAValue) -> SSAValue:
        """All steps of `value`. What stays in the loop and is needed for that becomes an output."""
        stacks = self.outside.stacks

        def stays(x: SSAValue) -> bool:
            if x in stacks or x not in self.varying:
                return True
            if x in self.sunk or x in self.ahead or isinstance(x.owner, Movement):
                return False
            # A concat that only the sunk ops read is better made from its pieces.
            return not (isinstance(x.owner, ten.ConcatOp) and self.ahead & {*x.owner.operands})

        for x in (value, *(x for op in ancestors([value], stays) for x in op.operands)):
            if stays(x) and x in self.varying and x not in stacks:
                stacks[x] = self._output(x)
        return self.outside.stack(value)

    def _output(self, value: SSAValue) -> SSAValue:
        """A piece of a product's operand is read from the stack of the whole operand."""
        for whole in users(value):
            if isinstance(whole, ten.ConcatOp) and whole.result not in self.sunk:
                is_operand = any(isinstance(op, ten.ContractOp) for op in users(whole.result))
                if is_operand and self.ahead.isdisjoint(whole.operands):
                    stack, axis = self._stack(whole.result), whole.axis.data
                    before = whole.inputs[: whole.inputs.index(value)]
                    start = [0] * len(shape_of(stack))
                    start[axis + 1] = sum(shape_of(x)[axis] for x in before)
                    extents = self.loop.length, *shape_of(value)
                    return self.loop.after.slice(stack, start, [*map(operator.add, start, extents)])
        return self.loop.add_output(value)
