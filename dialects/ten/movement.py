"""Ops that move elements and compute nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..base import Int, Ints, Op, listed, require
from ..interfaces import (
    AxisMap,
    Forwarding,
    HasAxisMaps,
    Rearranging,
    later,
    same_axes,
)
from ..sizes import VaryingSizeError, lowest, maximum, ranges_of, surely, varies
from ..types import count_of, dtype_of, layout_of, real_count_of, shape_of, tensor

STORED = "ten.stored"
"""A unit attribute on a barrier, whose operands `fuse` then writes to memory as they are."""


def check_axes(axes: Sequence[int], of: SSAValue) -> None:
    """Verifies that `axes` are distinct axes of a value."""
    rank = len(shape_of(of))
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise VerifyException(f"{list(axes)} are not distinct axes of {of.type}")


def _check_lengths(of: SSAValue, *lists: Sequence[int]) -> None:
    for each in lists:
        if len(each) != len(shape_of(of)):
            raise VerifyException(f"{list(each)} needs one number for each axis of {of.type}")


def inverse_order(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def _axes_but(op: Operation, *busy: int) -> list[AxisMap]:
    return same_axes(op, (axis for axis in range(len(shape_of(op.results[0]))) if axis not in busy))


def _whole_axes(op: Operation) -> list[int]:
    """The axes that have one extent in the first operand and in the result."""
    pairs = zip(shape_of(op.operands[0]), shape_of(op.results[0]), strict=True)
    return [axis for axis, (before, after) in enumerate(pairs) if before == after]


class Movement(Op, Rearranging, HasAxisMaps):
    """A view: an op that rearranges one tensor, and only changes the indices of its loads."""

    input = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())


@irdl_op_definition
class BroadcastOp(Movement):
    """Repeats: input axis `i` is result axis `axes[i]`, and has that size or 1. `axes` ascend."""

    name = "ten.broadcast"
    axes = prop_def(Ints)
    SYNTAX = "$input as $axes"

    def __init__(self, input: SSAValue, shape: Sequence[int], axes: Sequence[int]) -> None:
        self.setup([input], [self.infer(input, shape, axes)], axes=Ints.of(axes))

    def verify_(self) -> None:
        self.expect(self.infer(self.input, shape_of(self.result), self.axes.data))

    @staticmethod
    def infer(input: SSAValue, shape: Sequence[int], axes: Sequence[int]) -> TensorType:
        result = tensor(shape, dtype_of(input))
        _check_lengths(input, axes)
        ascending = all(a < b for a, b in zip((-1, *axes), (*axes, len(shape)), strict=True))
        pairs = zip(shape_of(input), axes, strict=True)
        if not ascending or any(extent not in (1, shape[axis]) for extent, axis in pairs):
            raise VerifyException(f"cannot broadcast {input.type} as axes {list(axes)} of {result}")
        return result

    def rereads(self, operand: SSAValue) -> bool:
        return self.points > count_of(operand) > 1

    def axis_maps(self) -> list[AxisMap]:
        shape, pairs = shape_of(self.result), enumerate(zip(self.axes.data, shape_of(self.input)))
        sources = {axis: source for source, (axis, extent) in pairs if extent == shape[axis]}
        return [AxisMap((sources.get(axis),), (axis,)) for axis in range(len(shape))]

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return BroadcastOp(operands[0], (size, *shape_of(self.result)), (0, *later(self.axes.data)))


@irdl_op_definition
class ReshapeOp(Movement):
    """The same elements in row-major order, in another shape."""

    name = "ten.reshape"
    SYNTAX = "$input"

    def __init__(self, input: SSAValue, shape: Sequence[int]) -> None:
        self.setup([input], [self.infer(input, shape)])

    def verify_(self) -> None:
        self.expect(self.infer(self.input, shape_of(self.result)))

    @staticmethod
    def infer(input: SSAValue, shape: Sequence[int]) -> TensorType:
        result = tensor(shape, dtype_of(input))
        if math.prod(shape) - real_count_of(input):  # 0 also where only the bounds make it so
            raise VerifyException(f"cannot reshape {input.type} to {result}: the sizes differ")
        return result

    def axis_maps(self) -> list[AxisMap]:
        """Axes match if as many rows lie before each: t in (t, b, n) and t * b in (t * b, n)."""
        source, shape = shape_of(self.input), shape_of(self.result)
        starts = {
            math.prod(source[:axis]): axis for axis, n in enumerate(source) if n not in (0, 1)
        }
        pairs = ((starts.get(math.prod(shape[:axis])), axis) for axis in range(len(shape)))
        return [AxisMap((old,), (new,)) for old, new in pairs if old is not None]

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return ReshapeOp(operands[0], (size, *shape_of(self.result)))


@irdl_op_definition
class PermuteOp(Movement):
    """Reorders axes: result axis `i` is input axis `order[i]`."""

    name = "ten.permute"
    order = prop_def(Ints)
    SYNTAX = "$input by $order"

    def __init__(self, input: SSAValue, order: Sequence[int]) -> None:
        self.setup([input], [self.infer(input, order)], order=Ints.of(order))

    def verify_(self) -> None:
        self.expect(self.infer(self.input, self.order.data))

    @staticmethod
    def infer(input: SSAValue, order: Sequence[int]) -> TensorType:
        _check_lengths(input, order)
        check_axes(order, input)
        shape, dtype = layout_of(input)
        return tensor((shape[axis] for axis in order), dtype)

    def axis_maps(self) -> list[AxisMap]:
        return [AxisMap((source,), (axis,)) for axis, source in enumerate(self.order.data)]

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return PermuteOp(operands[0], (0, *later(self.order.data)))


@irdl_op_definition
class ReverseOp(Movement):
    """Reverses the order along each of `axes`."""

    name = "ten.reverse"
    axes = prop_def(Ints)
    SYNTAX = "$input along $axes"
    PRINTS_OPERAND_TYPES = False

    def __init__(self, input: SSAValue, axes: Sequence[int]) -> None:
        check_axes(axes, input)
        self.setup([input], [input.type], axes=Ints.of(axes))

    def verify_(self) -> None:
        check_axes(self.axes.data, self.input)
        self.expect(self.input.type)

    def axis_maps(self) -> list[AxisMap]:
        return _axes_but(self, *self.axes.data)

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return ReverseOp(operands[0], later(self.axes.data))


@irdl_op_definition
class SliceOp(Movement):
    """`input[start:stop:step]` on every axis, with 0 <= start <= stop <= size and step >= 1."""

    name = "ten.slice"
    start = prop_def(Ints)
    stop = prop_def(Ints)
    step = prop_def(Ints)
    SYNTAX = "$input from $start to $stop step $step"

    def __init__(
        self, input: SSAValue, start: Sequence[int], stop: Sequence[int], step: Sequence[int]
    ) -> None:
        type = self.infer(input, start, stop, step)
        self.setup([input], [type], start=Ints.of(start), stop=Ints.of(stop), step=Ints.of(step))

    def verify_(self) -> None:
        self.expect(self.infer(self.input, self.start.data, self.stop.data, self.step.data))

    @staticmethod
    def infer(
        input: SSAValue, start: Sequence[int], stop: Sequence[int], step: Sequence[int]
    ) -> TensorType:
        _check_lengths(input, start, stop, step)
        shape: list[int] = []
        for extent, first, end, stride in zip(shape_of(input), start, stop, step, strict=True):
            if not all(map(surely, (first >= 0, first <= end, end <= extent, stride >= 1))):
                problem = f"the slice {first}:{end}:{stride} does not fit {input.type}"
                if varying := [n for n in (extent, first, end, stride) if varies(n)]:
                    raise VaryingSizeError(f"{problem} in every call ({ranges_of(varying)})")
                raise VerifyException(problem)
            shape.append((end - first + stride - 1) // stride)
        return tensor(shape, dtype_of(input))

    def axis_maps(self) -> list[AxisMap]:
        return same_axes(self, _whole_axes(self))

    def resized(self, operands: Sequence[SSAValue], types: Sequence[Attribute]) -> Operation:
        extents = zip(self.stop.data, shape_of(self.result), shape_of(types[0]), strict=True)
        stop = [end if old == new else new for end, old, new in extents]
        return SliceOp(operands[0], self.start.data, stop, self.step.data)

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        start, stop, step = self.start.data, self.stop.data, self.step.data
        return SliceOp(operands[0], (0, *start), (size, *stop), (1, *step))


@irdl_op_definition
class PadOp(Op, Rearranging, HasAxisMaps):
    """Puts copies of the rank-0 `value` before, after and between the elements on each axis."""

    name = "ten.pad"
    input = operand_def(TensorType)
    value = operand_def(TensorType)
    low = prop_def(Ints)
    high = prop_def(Ints)
    interior = prop_def(Ints)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX = "$input with $value low $low high $high interior $interior"

    def __init__(
        self,
        input: SSAValue,
        value: SSAValue,
        low: Sequence[int],
        high: Sequence[int],
        interior: Sequence[int],
    ) -> None:
        type = self.infer(input, value, low, high, interior)
        self.setup(
            [input, value], [type], low=Ints.of(low), high=Ints.of(high), interior=Ints.of(interior)
        )

    def verify_(self) -> None:
        amounts = self.low.data, self.high.data, self.interior.data
        self.expect(self.infer(self.input, self.value, *amounts))

    @staticmethod
    def infer(input: SSAValue, value: SSAValue, *amounts: Sequence[int]) -> TensorType:
        shape, dtype = layout_of(input)
        _check_lengths(input, *amounts)
        require(all(lowest(n) >= 0 for each in amounts for n in each), "padding cannot be negative")
        if layout_of(value) != ((), dtype):
            raise VerifyException(f"{input.type} is padded with tensor<{dtype}>, not {value.type}")
        sizes = zip(shape, *amounts, strict=True)
        return tensor(
            (low + n + maximum(n - 1, 0) * gap + high for n, low, high, gap in sizes), dtype
        )

    def axis_maps(self) -> list[AxisMap]:
        return [AxisMap((axis, None), (axis,)) for axis in _whole_axes(self)]

    def needs_batch_axis(self, varies: Sequence[bool]) -> Sequence[bool] | None:
        return None if varies[1] else (True, False)

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        low, high, interior = ((0, *each.data) for each in (self.low, self.high, self.interior))
        return PadOp(operands[0], operands[1], low, high, interior)


@irdl_op_definition
class ConcatOp(Op, Rearranging, HasAxisMaps):
    """Joins tensors that differ only in their size along `axis`."""

    name = "ten.concat"
    inputs = var_operand_def(TensorType)
    axis = prop_def(Int)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX = "$inputs along $axis"

    def __init__(self, inputs: Sequence[SSAValue], axis: int) -> None:
        self.setup(inputs, [self.infer(inputs, axis)], axis=Int(axis))

    def verify_(self) -> None:
        self.expect(self.infer(self.inputs, self.axis.data))

    @staticmethod
    def infer(inputs: Sequence[SSAValue], axis: int) -> TensorType:
        require(inputs, "'ten.concat' needs at least one operand")
        for input in inputs:
            check_axes([axis], input)
        shape, dtype = layout_of(inputs[0])
        before, after = shape[:axis], shape[axis + 1 :]
        for input in inputs:
            if layout_of(input) != ((*before, shape_of(input)[axis], *after), dtype):
                types = listed((inputs[0].type, input.type))
                raise VerifyException(f"cannot concatenate {types} along axis {axis}")
        return tensor((*before, sum(shape_of(input)[axis] for input in inputs), *after), dtype)

    def axis_maps(self) -> list[AxisMap]:
        return _axes_but(self, self.axis.data)

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return ConcatOp(operands, self.axis.data + 1)


@irdl_op_definition
class BarrierOp(Op, Forwarding, HasAxisMaps):
    """Gives its operands back, once all of them exist. No rewrite looks through it.

    It keeps a recomputation apart from its original, and `id` keeps it apart from other barriers.
    With the attribute `ten.stored`, its operands are written to memory even if they are mere views.
    """

    name = "ten.barrier"
    inputs = var_operand_def(TensorType)
    id = prop_def(Int)
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX = "$inputs id $id"
    PRINTS_OPERAND_TYPES = False

    def __init__(self, inputs: Sequence[SSAValue], id: int) -> None:
        self.setup(inputs, [input.type for input in inputs], id=Int(id))

    def verify_(self) -> None:
        self.expect(*self.operand_types)

    def axis_maps(self) -> list[AxisMap]:
        return same_axes(self, range(min((len(shape_of(x)) for x in self.inputs), default=0)))

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return BarrierOp(operands, self.id.data)
