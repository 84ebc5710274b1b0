"""Ops that every rank of a job runs together. In a lone process, `all_reduce` changes nothing."""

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

from ..base import Int, Op, Text, Word, flag, require, require_word
from ..interfaces import (
    AxisMap,
    Collective,
    HasAxisMaps,
    HasCost,
    same_axes,
)
from ..sizes import VaryingSizeError
from ..types import BOOL, count_of, dtype_of, is_static, layout_of, shape_of, tensor

RANKS = "host.ranks"
"""A module's attribute: the number of ranks that it is compiled for. It is 1 if absent."""

MOST_RANKS = 1 << 20
REDUCTIONS = ("sum", "mean", "max", "min")
WIRES = ("f16", "bf16", "f32")


@irdl_op_definition
class AllReduceOp(Op, HasCost, HasAxisMaps):
    """Combines a tensor with those of the other ranks. All ranks get the same bits.

    Floats travel as `wire` if it is given, and are summed in f32 or wider, in the order of the
    ranks. `first` gives every rank the tensor of rank 0.

        %g = ten.all_reduce mean %local wire bf16 : tensor<8xf32> -> tensor<8xf32>
    """

    name = "ten.all_reduce"
    input = operand_def(TensorType)
    kind = prop_def(Word)
    wire = opt_prop_def(Word)
    result = result_def(TensorType)
    traits = traits_def(Collective())
    SYNTAX = "$kind $input{ wire $wire}"

    def __init__(self, input: SSAValue, kind: str, wire: str | None = None) -> None:
        self.setup([input], [input.type], kind=Word(kind), wire=Word(wire) if wire else None)
        self.verify_()

    def verify_(self) -> None:
        kind, dtype = self.kind.data, dtype_of(self.input)
        require_word(kind, (*REDUCTIONS, "first"), "way to combine ranks")
        require(kind != "mean" or dtype.is_float, f"a mean over ranks needs floats, not {dtype}")
        require(kind != "sum" or dtype is not BOOL, "booleans have no sum; use max or min")
        if self.wire:
            require_word(self.wire.data, WIRES, "wire type")
            require(dtype.is_float, f"only floats have a wire type, not {dtype}")
        if not is_static(self.input):
            raise VaryingSizeError(
                f"ranks cannot combine a {self.input.type}, whose size may differ between them"
            )
        self.expect(self.input.type)

    @property
    def points(self) -> int:
        return count_of(self.input)

    @property
    def instructions(self) -> int:
        return 1

    @property
    def combiner(self) -> str | None:
        return {"sum": "add", "mean": "add", "max": "max", "min": "min"}.get(self.kind.data)

    def axis_maps(self) -> list[AxisMap]:
        return same_axes(self, range(len(shape_of(self.input))))

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return AllReduceOp(operands[0], self.kind.data, self.wire.data if self.wire else None)


@irdl_op_definition
class ExchangeOp(Op, HasCost):
    """Moves bytes among ranks. Row `r` of the result is the input of rank `r`.

    With `scatter` the input has a row for each rank too, and row `r` of the result is the row
    that rank `r` holds for this rank. All ranks must agree on `contents`. `remat` may run a
    `repeatable` one again, so all ranks must also make the same plan.

        %all = ten.exchange %x among 4 of "mean of f32[8]" : tensor<8xf32> -> tensor<4x8xf32>
    """

    name = "ten.exchange"
    input = operand_def(TensorType)
    ranks = prop_def(Int)
    scatter = opt_prop_def(UnitAttr)
    repeatable = opt_prop_def(UnitAttr)
    contents = prop_def(Text)
    result = result_def(TensorType)
    traits = traits_def(Collective())
    SYNTAX = "$input among $ranks{ $scatter}{ $repeatable} of $contents"

    def __init__(
        self, input: SSAValue, ranks: int, scatter: bool, contents: str, repeatable: bool = False
    ) -> None:
        type = self.infer(input, ranks, scatter)
        self.setup(
            [input],
            [type],
            ranks=Int(ranks),
            scatter=flag(scatter),
            repeatable=flag(repeatable),
            contents=Text(contents),
        )

    @staticmethod
    def infer(input: SSAValue, ranks: int, scatter: bool) -> TensorType:
        shape, dtype = layout_of(input)
        require(ranks > 1, "an exchange is among two ranks or more")
        require(not scatter or shape[:1] == (ranks,), "the input needs a row for each rank")
        return tensor(shape if scatter else (ranks, *shape), dtype)

    def verify_(self) -> None:
        self.expect(self.infer(self.input, self.ranks.data, self.scatter is not None))

    @property
    def points(self) -> int:
        return count_of(self.result)

    @property
    def instructions(self) -> int:
        return 0

    @property
    def combiner(self) -> str | None:
        return None
