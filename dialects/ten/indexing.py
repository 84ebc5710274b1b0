"""Ops whose addresses are data: gather and scatter.

Both take index tensors of one shape, one for each of `axes`. The first axes of that shape run
along the `batch` axes of the indexed tensor. The values moved have the indices' shape, followed
by the axes that are in neither list:

    x[i]                      axes [0]             x: VxD, i: BxT      values: BxTxD
    take_along_axis(x, i, 1)  axes [1] batch [0]   x: NxC, i: Nx1      values: Nx1
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..base import Ints, Op, Word, listed, require, require_word
from ..types import dtype_of, layout_of, shape_of, tensor
from .movement import check_axes
from .reductions import check_combiner

MODES = {
    "wrap": "a negative index counts from the end; one still out of range is an IndexError",
    "strict": "any index out of range, negative ones too, is an IndexError",
    "clamp": "an index out of range moves to the nearer end",
    "drop": "an index out of range reads 0 and writes nothing",
}


def _values_type(
    input: SSAValue,
    indices: Sequence[SSAValue],
    axes: Sequence[int],
    batch: Sequence[int],
    mode: str,
) -> TensorType:
    shape, dtype = layout_of(input)
    require_word(mode, MODES, "mode")
    require(indices and len(indices) == len(axes), "each indexed axis needs one index tensor")
    check_axes([*batch, *axes], input)
    common = shape_of(indices[0])
    if any(shape_of(each) != common or not dtype_of(each).is_integer for each in indices):
        types = listed(each.type for each in indices)
        raise VerifyException(f"indices must be integers of one shape, but are {types}")
    if common[: len(batch)] != tuple(shape[axis] for axis in batch):
        raise VerifyException(
            f"{indices[0].type} must start with axes {list(batch)} of {input.type}"
        )
    if 0 not in common and any(shape[axis] == 0 for axis in axes):
        raise VerifyException(f"cannot index an empty axis of {input.type}")
    rest = (extent for axis, extent in enumerate(shape) if axis not in axes and axis not in batch)
    return tensor((*common, *rest), dtype)


class Indexing(Op):
    axes = prop_def(Ints)
    batch = opt_prop_def(Ints)
    mode = prop_def(Word)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return self.batch.data if self.batch else ()

    @property
    def other_axes(self) -> tuple[int, ...]:
        """The axes of `input` that move whole."""
        named = self.axes.data + self.batch_axes
        return tuple(axis for axis in range(len(shape_of(self.operands[0]))) if axis not in named)


@irdl_op_definition
class GatherOp(Indexing):
    """Reads `input` at `indices`."""

    name = "ten.gather"
    input = operand_def(TensorType)
    indices = var_operand_def(TensorType)
    SYNTAX = "$input[$indices] axes $axes{ batch $batch} $mode"

    def __init__(
        self,
        input: SSAValue,
        indices: Sequence[SSAValue],
        axes: Sequence[int],
        batch: Sequence[int] = (),
        mode: str = "wrap",
    ) -> None:
        self.setup(
            [input, *indices],
            [_values_type(input, indices, axes, batch, mode)],
            axes=Ints.of(axes),
            batch=Ints.of(batch) if batch else None,
            mode=Word(mode),
        )

    def verify_(self) -> None:
        self.expect(
            _values_type(self.input, self.indices, self.axes.data, self.batch_axes, self.mode.data)
        )


@irdl_op_definition
class ScatterOp(Indexing):
    """`input` with `updates` combined into it at `indices`, by set, add, mul, max or min.

    Updates apply in row-major order, so of several that `set` one element the last stays.
    Those of f16 and bf16 are added or multiplied in f32, and rounded once.
    """

    name = "ten.scatter"
    input = operand_def(TensorType)
    updates = operand_def(TensorType)
    indices = var_operand_def(TensorType)
    kind = prop_def(Word)
    SYNTAX = "$kind $updates into $input[$indices] axes $axes{ batch $batch} $mode"
    PRINTS_OPERAND_TYPES = False

    def __init__(
        self,
        kind: str,
        input: SSAValue,
        updates: SSAValue,
        indices: Sequence[SSAValue],
        axes: Sequence[int],
        batch: Sequence[int] = (),
        mode: str = "wrap",
    ) -> None:
        self.setup(
            [input, updates, *indices],
            [input.type],
            kind=Word(kind),
            axes=Ints.of(axes),
            batch=Ints.of(batch) if batch else None,
            mode=Word(mode),
        )
        self.verify_()

    def verify_(self) -> None:
        check_combiner(self.kind.data, dtype_of(self.input), ["set"])
        wanted = _values_type(
            self.input, self.indices, self.axes.data, self.batch_axes, self.mode.data
        )
        if layout_of(self.updates) != layout_of(wanted):
            raise VerifyException(f"the updates are {self.updates.type}, but must be {wanted}")
        self.expect(self.input.type)
