"""A traced function of tensors, seen as one of their elements: without shapes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.sizes import bound, varies
from ...dialects.types import DType, dtype_of, real_count_of, tensor
from ...passes.editing import body_ops, terminator


class _Step(NamedTuple):
    """Values are numbered: the arguments, and then the steps."""

    kind: str
    """An elementwise op, "constant", or "fold" and the way to combine."""
    operands: tuple[int, ...]
    dtype: DType


@dataclass
class PerElement:
    """`over`, `each` and `shared` are the arguments in use: tensors, scalars and captures."""

    dtypes: list[DType]
    over: list[int]
    each: list[int]
    shared: dict[int, SSAValue]
    steps: list[_Step]
    ops: list[Operation]
    """The op that each step came from."""
    results: list[int]

    @property
    def key(self) -> Hashable:
        """Equal for functions that differ only in their constants."""
        parts = self.dtypes, self.over, self.each, self.shared.items(), self.steps, self.results
        return tuple(map(tuple, parts))

    @staticmethod
    def of(block: Block, captures: Sequence[SSAValue]) -> PerElement | None:
        """None if some op does more than elementwise work or a reduction of the whole tensor."""
        first_capture = len(block.args) - len(captures)
        used = {n: real_count_of(x) for n, x in enumerate(block.args) if x.first_use is not None}
        counts = (count for n, count in used.items() if n < first_capture)
        size = max(counts, key=lambda count: (varies(count), bound(count)), default=0)
        over = [n for n, count in used.items() if n < first_capture and count == size]
        if not size or any(count != 1 for n, count in used.items() if n not in over):
            return None
        each = [n for n in used if n < first_capture and n not in over]
        shared = {n: captures[n - first_capture] for n in used if n >= first_capture}
        found = PerElement([dtype_of(x) for x in block.args], over, each, shared, [], [], [])
        numbers: dict[SSAValue, int] = {x: n for n, x in enumerate(block.args)}
        varying = set(over)
        for op in body_ops(block):
            operands = tuple(numbers[x] for x in op.operands)
            is_varying = not varying.isdisjoint(operands)
            if isinstance(op, ten.ReshapeOp | ten.BroadcastOp):
                if is_varying and real_count_of(op.result) != size:
                    return None
                numbers[op.result] = operands[0]
                continue
            if (kind := _kind_of(op, size)) is None:
                return None
            numbers[op.results[0]] = number = len(block.args) + len(found.steps)
            found.steps.append(_Step(kind, operands, dtype_of(op.results[0])))
            found.ops.append(op)
            if is_varying and isinstance(op, ten.Elementwise):
                varying.add(number)
        found.results = [numbers[x] for x in terminator(block).operands]
        return found

    def body(
        self, arguments: Sequence[int], rows: Sequence[PerElement]
    ) -> tuple[Block, list[ten.ConstantOp]]:
        """A body that takes `arguments`, and then each constant in which the `rows` differ.

        Also gives those constants, as vectors.
        """
        block = Block(arg_types=[tensor((), self.dtypes[n]) for n in arguments])
        b, vectors = ten.Builder(block), list[ten.ConstantOp]()
        values: dict[int, SSAValue] = dict(zip(arguments, block.args, strict=True))
        for position, (step, op) in enumerate(zip(self.steps, self.ops, strict=True)):
            b.location, type = op.location, tensor((), step.dtype)
            operands = [values[n] for n in step.operands]
            if step.kind in ten.ELEMENTWISE:
                value = b.value(ten.ELEMENTWISE[step.kind](*operands, dtype=step.dtype))
            elif step.kind != "constant":
                value = b.value(ten.FoldOp(step.kind.removeprefix("fold "), *operands))
            elif len(set(data := [_data(row.ops[position]) for row in rows])) == 1:
                value = b.value(ten.ConstantOp(data[0], type))
            else:
                vectors.append(ten.ConstantOp(b"".join(data), tensor([len(rows)], step.dtype)))
                value = block.insert_arg(type, len(block.args))
            values[len(self.dtypes) + position] = value
        b.insert(ten.YieldOp(*(values[n] for n in self.results)))
        return block, vectors


def _kind_of(op: Operation, size: int) -> str | None:
    if isinstance(op, ten.Elementwise):
        return op.MNEMONIC
    if isinstance(op, ten.ConstantOp) and op.is_splat:
        return "constant"
    if isinstance(op, ten.ReduceOp) and op.kind.data in ten.COMBINERS:
        is_whole = (real_count_of(op.input), real_count_of(op.result)) == (size, 1)
        return f"fold {op.kind.data}" if is_whole else None
    return None


def _data(op: Operation) -> bytes:
    assert isinstance(op, ten.ConstantOp)
    return op.value.data
