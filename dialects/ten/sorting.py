"""Sorting. The op gives positions, and a gather moves the values, which gives them a gradient."""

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

from ..base import Int, Op, flag, require
from ..interfaces import AxisMap, HasAxisMaps, HasCost, ZeroGradient, same_axes
from ..sizes import surely
from ..types import I64, count_of, shape_of, tensor
from .movement import check_axes


@irdl_op_definition
class ArgsortOp(Op, HasCost, HasAxisMaps):
    """The positions along `axis` of the elements in ascending order, or in `descending` order.

    It is stable either way: equal elements keep their order. The two zeros are equal, and so are
    all NaNs, which count as largest. A result that is shorter along `axis` has only the first
    positions, which makes a top-k.
    """

    name = "ten.argsort"
    input = operand_def(TensorType)
    axis = prop_def(Int)
    descending = opt_prop_def(UnitAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure(), ZeroGradient())
    SYNTAX = "$input along $axis{ $descending}"
    COST = 200
    """Instructions for each position that it gives. Those move one by one, several times."""
    SCAN_COST = 8
    """Instructions for each key that it looks at."""

    def __init__(
        self, input: SSAValue, axis: int, descending: bool = False, count: int | None = None
    ) -> None:
        type = self.infer(input, axis, count)
        self.setup([input], [type], axis=Int(axis), descending=flag(descending))

    def verify_(self) -> None:
        check_axes([self.axis.data], self.result)
        self.expect(self.infer(self.input, self.axis.data, self.count))

    @staticmethod
    def infer(input: SSAValue, axis: int, count: int | None) -> TensorType:
        check_axes([axis], input)
        shape = list(shape_of(input))
        if count is not None:
            fits = surely(count >= 0) and surely(count <= shape[axis])
            require(fits, f"cannot take {count} of the {shape[axis]} elements along axis {axis}")
            shape[axis] = count
        return tensor(shape, I64)

    @property
    def length(self) -> int:
        return shape_of(self.input)[self.axis.data]

    @property
    def count(self) -> int:
        """How many positions it gives for each row."""
        return shape_of(self.result)[self.axis.data]

    @property
    def points(self) -> int:
        return count_of(self.input)

    @property
    def instructions(self) -> int:
        return self.SCAN_COST + self.COST * count_of(self.result) // max(self.points, 1)

    @property
    def combiner(self) -> None:
        return None

    def axis_maps(self) -> list[AxisMap]:
        axes = range(len(shape_of(self.input)))
        return same_axes(self, (axis for axis in axes if axis != self.axis.data))

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return ArgsortOp(operands[0], self.axis.data + 1, self.descending is not None, self.count)
