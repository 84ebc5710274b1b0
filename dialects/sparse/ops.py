"""The ops that move values to and from the entries of a pattern. They form two adjoint pairs."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from .. import ten
from ..base import Int, Word, flag, require, require_word
from ..extension import ExtensionOp
from ..interfaces import AxisMap, HasAxisMaps, HasCost, PerElement
from ..ten.movement import check_axes
from ..ten.reductions import check_combiner
from ..types import BOOL, count_of, dtype_of, layout_of, shape_of, tensor
from .patterns import SIDES, Line, column_order, entry_count, line_of, masked


def to_front(b: ten.Builder, x: SSAValue, *axes: int) -> SSAValue:
    return b.permute(x, [*axes, *(n for n in range(len(shape_of(x))) if n not in axes)])


def from_front(b: ten.Builder, x: SSAValue, *axes: int) -> SSAValue:
    """The inverse of `to_front`."""
    order = [*axes, *(n for n in range(len(shape_of(x))) if n not in axes)]
    return b.permute(x, ten.inverse_order(order))


class AtEntries(ExtensionOp, HasCost, HasAxisMaps):
    input = operand_def(TensorType)
    pattern = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @property
    def instructions(self) -> int:
        return 3  # to check an index and to make an address of it

    @property
    def whole_axes(self) -> Sequence[int]:
        """Those that `input` and the result have alike."""
        raise NotImplementedError

    def axis_maps(self) -> list[AxisMap]:
        return [AxisMap((axis, None), (axis,)) for axis in self.whole_axes]

    def needs_batch_axis(self, varies: Sequence[bool]) -> Sequence[bool] | None:
        return None if varies[1] else varies

    def require_entries(self, axis: int) -> None:
        shape = shape_of(self.input)
        if not 0 <= axis < len(shape) or shape[axis] != entry_count(self.pattern):
            problem = f"{self.input.type} needs a value for each entry of {self.pattern.type}"
            raise VerifyException(problem)


@irdl_op_definition
class MatrixOp(AtEntries):
    """The matrix with the values `input[..., entries]` at the entries, and zeros elsewhere.

    Those zeros are exact: `ten.mul`, `ten.div` and `ten.contract` make 0 of them even beside an
    infinity or a NaN. With `dense`, the matrix is stored whole, at any size, and is like any other.
    """

    name = "sparse.matrix"
    dense = opt_prop_def(UnitAttr)
    SYNTAX = "$input at $pattern{ $dense}"

    def __init__(
        self, input: SSAValue, pattern: SSAValue, sides: Sequence[int], dense: bool = False
    ) -> None:
        shape, dtype = layout_of(input)
        self.setup([input, pattern], [tensor((*shape[:-1], *sides), dtype)], dense=flag(dense))
        self.verify_()

    def verify_(self) -> None:
        shape, dtype = layout_of(self.input)
        self.require_entries(len(shape) - 1)
        require(len(shape_of(self.result)) > 1, "a matrix has two axes")
        self.expect(tensor((*shape[:-1], *self.sides), dtype))

    @property
    def sides(self) -> tuple[int, ...]:
        return shape_of(self.result)[-2:]

    @property
    def whole_axes(self) -> Sequence[int]:
        return range(len(shape_of(self.input)) - 1)

    @property
    def points(self) -> int:
        return count_of(self.input)

    @property
    def combiner(self) -> None:
        return None

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return MatrixOp(operands[0], operands[1], self.sides, self.dense is not None)

    def expand(self, b: ten.Builder, *operands: SSAValue) -> Sequence[SSAValue]:
        (values, pattern), last = operands, len(self.whole_axes)
        zeros = b.full_like(self.result, 0)
        if 0 in self.sides:
            return [zeros]
        updates = to_front(b, masked(b, values, pattern, last), last)
        where = [line_of(b, pattern, side) for side in range(2)], [last, last + 1], (), "strict"
        kind = "max" if dtype_of(values) is BOOL else "add"
        return [b.value(ten.ScatterOp(kind, zeros, updates, *where))]


@irdl_op_definition
class SampleOp(AtEntries, PerElement):
    """The elements of the matrix `input[..., m, n]` at the entries."""

    name = "sparse.sample"
    SYNTAX = "$input at $pattern"

    def __init__(self, input: SSAValue, pattern: SSAValue) -> None:
        self.setup([input, pattern], [self.infer(input, pattern)])

    def verify_(self) -> None:
        self.expect(self.infer(self.input, self.pattern))

    @staticmethod
    def infer(input: SSAValue, pattern: SSAValue) -> TensorType:
        shape, dtype = layout_of(input)
        require(len(shape) > 1, "a matrix has two axes")
        return tensor((*shape[:-2], entry_count(pattern)), dtype)

    @property
    def whole_axes(self) -> Sequence[int]:
        return range(len(shape_of(self.input)) - 2)

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return SampleOp(*operands)

    def expand(self, b: ten.Builder, *operands: SSAValue) -> Sequence[SSAValue]:
        (x, pattern), last = operands, len(self.whole_axes)
        if 0 in shape_of(x):
            return [b.full_like(self.result, 0)]
        indices = [line_of(b, pattern, side) for side in range(2)]
        values = b.value(ten.GatherOp(x, indices, [last, last + 1], (), "strict"))
        return [masked(b, from_front(b, values, last), pattern, last)]


class BySide(AtEntries):
    """An op between the entries and the rows, or the columns, both of which lie along `axis`."""

    side = prop_def(Word)
    axis = prop_def(Int)

    @property
    def side_number(self) -> int:
        return SIDES.index(self.side.data)

    @property
    def whole_axes(self) -> Sequence[int]:
        return [axis for axis in range(len(shape_of(self.input))) if axis != self.axis.data]

    @staticmethod
    def infer(input: SSAValue, side: str, axis: int, extent: int) -> TensorType:
        shape, dtype = layout_of(input)
        require_word(side, SIDES, "side of a matrix")
        check_axes([axis], input)
        return tensor((*shape[:axis], extent, *shape[axis + 1 :]), dtype)


@irdl_op_definition
class TakeOp(BySide, PerElement):
    """For each entry, what `input` has for its row, or for its column."""

    name = "sparse.take"
    SYNTAX = "$input at $pattern by $side along $axis"

    def __init__(self, input: SSAValue, pattern: SSAValue, side: str, axis: int = 0) -> None:
        type = self.infer(input, side, axis, entry_count(pattern))
        self.setup([input, pattern], [type], side=Word(side), axis=Int(axis))

    def verify_(self) -> None:
        count = entry_count(self.pattern)
        self.expect(self.infer(self.input, self.side.data, self.axis.data, count))

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return TakeOp(operands[0], operands[1], self.side.data, self.axis.data + 1)

    def gathered(self, b: ten.Builder, x: SSAValue, index: SSAValue) -> SSAValue:
        """`x` at `index`, with the entries first."""
        if 0 in shape_of(x):
            return to_front(b, b.full_like(self.result, 0), self.axis.data)
        return b.value(ten.GatherOp(to_front(b, x, self.axis.data), [index], [0], (), "strict"))

    def expand(self, b: ten.Builder, *operands: SSAValue) -> Sequence[SSAValue]:
        (x, pattern), axis = operands, self.axis.data
        values = self.gathered(b, x, line_of(b, pattern, self.side_number))
        return [from_front(b, masked(b, values, pattern, 0), axis)]


@irdl_op_definition
class FoldOp(BySide):
    """Combines the values of each row's entries, or of each column's, by add, max or min.

    A row with no entries gives 0, the lowest value or the highest. Absent entries do not count.
    """

    name = "sparse.fold"
    kind = prop_def(Word)
    SYNTAX = "$kind $input at $pattern by $side along $axis"

    def __init__(
        self, kind: str, input: SSAValue, pattern: SSAValue, side: str, extent: int, axis: int = 0
    ) -> None:
        type = self.infer(input, side, axis, extent)
        self.setup([input, pattern], [type], kind=Word(kind), side=Word(side), axis=Int(axis))
        self.verify_()

    def verify_(self) -> None:
        require_word(self.kind.data, ("add", "max", "min"), "way to combine entries")
        check_combiner(self.kind.data, dtype_of(self.input))
        self.require_entries(self.axis.data)
        check_axes([self.axis.data], self.result)
        self.expect(self.infer(self.input, self.side.data, self.axis.data, self.extent))

    @property
    def extent(self) -> int:
        return shape_of(self.result)[self.axis.data]

    @property
    def points(self) -> int:
        return count_of(self.input)

    @property
    def combiner(self) -> str:
        return self.kind.data

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        (input, pattern), axis = operands, self.axis.data + 1
        return FoldOp(self.kind.data, input, pattern, self.side.data, self.extent, axis)

    def expand(self, b: ten.Builder, *operands: SSAValue) -> Sequence[SSAValue]:
        """A sorted scatter. For the columns, a gather first puts the values in their order."""
        (values, pattern), kind, axis = operands, self.kind.data, self.axis.data
        nothing = ten.identity(kind, dtype_of(values))
        start = to_front(b, b.full_like(self.result, nothing), axis)
        if self.extent == 0 or entry_count(pattern) == 0:
            return [from_front(b, start, axis)]
        updates, line = masked(b, to_front(b, values, axis), pattern, 0, nothing), Line.ROWS
        if self.extent == 1:
            total = b.reshape(b.reduce(kind, updates, [0]), shape_of(start))
            return [from_front(b, total, axis)]
        if self.side_number:
            order, line = column_order(b, pattern), Line.COLUMNS_IN_ORDER
            updates = b.value(ten.GatherOp(updates, [order], [0], (), "strict"))
        where = [line_of(b, pattern, line)], [0], (), "strict"
        total = b.value(ten.ScatterOp(kind, start, updates, *where, sorted=True))
        return [from_front(b, total, axis)]
