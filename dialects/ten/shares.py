"""Tensors that lie in shares, one on each rank: all-gather and reduce-scatter.

A tensor's elements, in row-major order, are cut into equal runs. Zeros fill up the last ones.
"""

from __future__ import annotations

import math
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
)

from ..base import Int, Op, Word, require, require_word
from ..interfaces import Collective, HasCost
from ..sizes import VaryingSizeError, varies
from ..types import BY_NAME, DType, Shape, count_of, dtype_of, shape_of, tensor
from .collectives import MOST_RANKS, WIRES


def share_shape(shape: Sequence[int], ranks: int) -> Shape:
    """Whole rows if the ranks divide them, and else one run. The number of axes stays."""
    require(1 <= ranks <= MOST_RANKS, "a job has from 1 to 2^20 ranks")
    require(bool(shape), "a scalar has no shares")
    if any(map(varies, shape)):
        raise VaryingSizeError(
            f"ranks cannot share a tensor {list(shape)}, whose size may differ between them"
        )
    if shape[0] % ranks == 0:
        return (shape[0] // ranks, *shape[1:])
    return (*[1] * (len(shape) - 1), -(-math.prod(shape) // ranks))


class ShareOp(Op, HasCost):
    """Goes between a whole tensor and this rank's share of it."""

    input = operand_def(TensorType)
    ranks = prop_def(Int)
    wire = opt_prop_def(Word)
    result = result_def(TensorType)

    def check_wire(self) -> None:
        if self.wire:
            require_word(self.wire.data, WIRES, "wire type")
            require(
                (dtype := dtype_of(self.input)).is_float,
                f"{dtype} is no float, and has no wire type",
            )

    @property
    def wire_name(self) -> str | None:
        return self.wire.data if self.wire else None

    @property
    def sent_type(self) -> DType:
        """The wire type, unless that is wider than the tensor's own."""
        own = dtype_of(self.input)
        wire = BY_NAME[self.wire.data] if self.wire else own
        return wire if wire.bytes <= own.bytes else own

    @property
    def points(self) -> int:
        return max(count_of(self.input), count_of(self.result))

    @property
    def instructions(self) -> int:
        return 1

    @property
    def combiner(self) -> str | None:
        return None


@irdl_op_definition
class AllGatherOp(ShareOp):
    """The whole tensor of which each rank gives its share. All ranks get the same bits.

    A share is a run of the elements in row-major order, filled up at the end if the ranks do not
    divide them. Floats travel as `wire` if it is given. The gradient is a `reduce_scatter mean`.

        %w = ten.all_gather %share among 4 wire bf16 : tensor<2x3xf32> -> tensor<8x3xf32>
    """

    name = "ten.all_gather"
    traits = traits_def(Collective())
    SYNTAX = "$input among $ranks{ wire $wire}"

    def __init__(
        self, input: SSAValue, shape: Sequence[int], ranks: int, wire: str | None = None
    ) -> None:
        type = tensor(shape, dtype_of(input))
        self.setup([input], [type], ranks=Int(ranks), wire=Word(wire) if wire else None)
        self.verify_()

    def verify_(self) -> None:
        self.check_wire()
        share = tensor(share_shape(shape_of(self.result), self.ranks.data), dtype_of(self.result))
        require(self.input.type == share, f"a share of the result is {share}")


@irdl_op_definition
class ReduceScatterOp(ShareOp):
    """This rank's share of the `mean` of a tensor over the ranks, or of its `own` tensor.

    The mean is taken as in `all_reduce`. The gradient is an `all_gather`.

        %g = ten.reduce_scatter mean %local among 4 : tensor<5x3xf32> -> tensor<1x4xf32>
    """

    name = "ten.reduce_scatter"
    kind = prop_def(Word)
    traits = traits_def(Collective())
    SYNTAX = "$kind $input among $ranks{ wire $wire}"

    def __init__(self, input: SSAValue, kind: str, ranks: int, wire: str | None = None) -> None:
        type = tensor(share_shape(shape_of(input), ranks), dtype_of(input))
        wire_word = Word(wire) if wire else None
        self.setup([input], [type], kind=Word(kind), ranks=Int(ranks), wire=wire_word)
        self.verify_()

    def verify_(self) -> None:
        self.check_wire()
        kind, dtype = self.kind.data, dtype_of(self.input)
        require_word(kind, ("mean", "own"), "way to make a share")
        require(kind != "mean" or dtype.is_float, f"a mean over ranks needs floats, not {dtype}")
        require(kind == "mean" or not self.wire, "a rank's own share does not travel")
        self.expect(tensor(share_shape(shape_of(self.input), self.ranks.data), dtype))
