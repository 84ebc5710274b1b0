"""Convolution, and the small constant transforms that its fast algorithms are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..base import Int, Ints, Op, Plain, Word, flag, listed, require, require_word
from ..interfaces import AxisMap, HasAxisMaps, HasCost, Linear, later, same_axes
from ..sizes import bound
from ..types import DType, Shape, count_of, dtype_of, layout_of, shape_of, tensor
from .movement import check_axes

ROLES: tuple[str, ...] = ("input", "weight", "output")
"""The three tensors of a convolution."""
MAX_TILE = 256
"""Elements that a `ten.transform` mixes or makes. Its kernel has code for each."""

Matrix = tuple[tuple[float, ...], ...]


@irdl_op_definition
class ConvOp(Op, HasCost, HasAxisMaps):
    """A convolution over any number of axes, or one of its two gradients.

        output[n, (g, o), i] = sum(c, k) input[n, (g, c), h] * weight[(g, o), c, k]
        where h = stride * i + dilation * k - low

    The op `gives` one of the three tensors from the other two, which are its operands in the order
    input, weight, output. Each is the sum of the products of the other two, over the points that
    name its element. So the one that gives the input is a transposed convolution. The result's type
    says how large it is. A point whose `h` is outside the input adds nothing; whether a value that
    is not finite makes a NaN there in the output or the weight is left open.

    With `channels_last`, the input and the output have the axes (n, h, channels). With `direct`, it
    is never computed by a [faster algorithm](convolutions.md) that rounds otherwise.
    """

    name = "ten.conv"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    gives = prop_def(Word)
    stride = prop_def(Ints)
    dilation = prop_def(Ints)
    low = prop_def(Ints)
    groups = prop_def(Int)
    channels_last = opt_prop_def(UnitAttr)
    direct = opt_prop_def(UnitAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX = (
        "$gives of $lhs, $rhs stride $stride dilation $dilation low $low groups $groups"
        "{ $channels_last}{ $direct}"
    )

    def __init__(
        self,
        gives: str,
        operands: Sequence[SSAValue],
        shape: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        low: Sequence[int],
        groups: int = 1,
        *,
        channels_last: bool = False,
        direct: bool = False,
        dtype: DType | None = None,
    ) -> None:
        self.setup(
            operands,
            [tensor(shape, dtype or dtype_of(operands[0]))],
            gives=Word(gives),
            stride=Ints.of(stride),
            dilation=Ints.of(dilation),
            low=Ints.of(low),
            groups=Int(groups),
            channels_last=flag(channels_last),
            direct=flag(direct),
        )
        self.verify_()

    def changed(
        self, operands: Sequence[SSAValue], type: Attribute, **properties: Attribute
    ) -> ConvOp:
        """The same convolution of other tensors."""
        return ConvOp.create(
            operands=operands, result_types=[type], properties=self.properties | properties
        )

    @property
    def given(self) -> list[str]:
        """The roles of the operands."""
        return [role for role in ROLES if role != self.gives.data]

    @property
    def shapes(self) -> list[Shape]:
        """Of the input, the weight and the output, each with its channels second."""
        values = dict(zip([*self.given, self.gives.data], [*self.operands, self.result]))
        x, w, y = (shape_of(values[role]) for role in ROLES)
        if self.channels_last:
            x, y = ((each[0], each[-1], *each[1:-1]) for each in (x, y))
        return [x, w, y]

    def verify_(self) -> None:
        require_word(self.gives.data, ROLES, "tensor of a convolution")
        rank, groups, dtype = len(self.stride.data), self.groups.data, dtype_of(self.lhs)
        are_alike = len(self.dilation.data) == len(self.low.data) == rank
        require(are_alike, "stride, dilation and low need one number for each axis of the window")
        steps = (*self.stride.data, *self.dilation.data, groups)
        require(min(steps) >= 1, "strides, dilations and groups must be 1 or more")
        types = listed([*self.operand_types, self.result.type])
        if any(len(shape_of(each)) != rank + 2 for each in (*self.operands, self.result)):
            raise VerifyException(f"a window of {rank} axes needs rank {rank + 2}, not {types}")
        x, w, y = self.shapes
        if (x[0], x[1], y[1], w[0] % groups) != (y[0], w[1] * groups, w[0], 0):
            raise VerifyException(f"the batches or channels of {types} do not fit {groups} groups")
        is_kept = dtype_of(self.result) in (dtype, dtype.accumulator)
        if dtype is not dtype_of(self.rhs) or dtype.kind == "b" or not is_kept:
            raise VerifyException(f"a convolution needs numbers of one type, not {types}")

    @property
    def points(self) -> int:
        values = dict(zip([*self.given, self.gives.data], [*self.operands, self.result]))
        return count_of(values["output"]) * bound(math.prod(self.shapes[1][1:]))

    @property
    def instructions(self) -> int:
        return 2

    @property
    def combiner(self) -> str:
        return "add"

    @property
    def flops(self) -> int:
        return 2 * self.points

    def axis_maps(self) -> list[AxisMap]:
        first, second = (None if role == "weight" else 0 for role in self.given)
        if self.gives.data != "weight":
            return [AxisMap((first, second), (0,))]
        dtype = dtype_of(self.result)  # chunks of a 16-bit sum would each be rounded
        return [AxisMap((0, 0), (None,), "add")] if dtype.accumulator is dtype else []

    def needs_batch_axis(self, varies: Sequence[bool]) -> None:
        """A batch joins the images or the groups, which takes reshapes."""

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        raise NotImplementedError


@irdl_attr_definition
class Matrices(Plain[tuple[Matrix, ...]]):
    name = "ten.matrices"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[Matrix, ...]:
        items, square = parser.parse_comma_separated_list, parser.Delimiter.SQUARE
        row = lambda: tuple(items(square, lambda: float(parser.parse_number())))
        return tuple(items(square, lambda: tuple(items(square, row))))

    def print_bare(self, printer: Printer) -> None:
        number = lambda x: np.format_float_positional(x, trim="0")
        spelled = [[list(map(number, row)) for row in matrix] for matrix in self.data]
        printer.print_string(str(spelled).replace("'", ""))


@irdl_op_definition
class TransformOp(Op, HasCost, HasAxisMaps):
    """Multiplies along each of `axes` by a small constant matrix, as in Winograd's algorithm.

    Along one axis, y[a] = sum(r) matrix[a][r] * x[r]. An entry of 0 takes no part.
    """

    name = "ten.transform"
    input = operand_def(TensorType)
    axes = prop_def(Ints)
    matrices = prop_def(Matrices)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Linear())
    SYNTAX = "$input along $axes by $matrices"

    def __init__(self, input: SSAValue, axes: Sequence[int], matrices: Sequence[Matrix]) -> None:
        type = self.infer(input, axes, matrices)
        self.setup([input], [type], axes=Ints.of(axes), matrices=Matrices(tuple(matrices)))

    def verify_(self) -> None:
        self.expect(self.infer(self.input, self.axes.data, self.matrices.data))

    @staticmethod
    def infer(input: SSAValue, axes: Sequence[int], matrices: Sequence[Matrix]) -> TensorType:
        shape, dtype = layout_of(input)
        check_axes(axes, input)
        require(dtype.is_float, "a transform needs floats")
        require(len(axes) == len(matrices), "each axis needs one matrix")
        for axis, matrix in zip(axes, matrices):
            if not matrix or any(not row or len(row) != shape[axis] for row in matrix):
                raise VerifyException(f"a matrix does not fit axis {axis} of {input.type}")
            require(np.isfinite(matrix).all(), "a matrix must be finite")
        tile = math.prod(max(len(matrix), len(matrix[0])) for matrix in matrices)
        require(tile <= MAX_TILE, f"a transform takes tiles of up to {MAX_TILE} elements")
        rows = dict(zip(axes, map(len, matrices)))
        return tensor((rows.get(axis, extent) for axis, extent in enumerate(shape)), dtype)

    @property
    def points(self) -> int:
        return count_of(self.result)

    @property
    def instructions(self) -> int:
        return sum(len(matrix[0]) for matrix in self.matrices.data)

    @property
    def combiner(self) -> str:
        return "add"

    def rereads(self, operand: SSAValue) -> bool:
        return False

    def axis_maps(self) -> list[AxisMap]:
        rank = len(shape_of(self.input))
        return same_axes(self, (axis for axis in range(rank) if axis not in self.axes.data))

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return TransformOp(operands[0], later(self.axes.data), self.matrices.data)
