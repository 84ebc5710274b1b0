"""A grouped matmul in a nest. An earlier nest has turned the groups' sizes into their ends.

kern.nest (g: 8, m: 512, k: 64, n: 128) {
  %x = kern.load %rows[64 * m + k] : f32
  %w = kern.load %weights[8192 * g + 128 * k + n] : f32
  %end = kern.load %ends[g] : i64
  %sum = kern.ragged_dot %x, %w, %end (g: 8, m: 512, k: 64, n: 128) : f32
  kern.store %sum into %y[128 * m + n]
}
"""

from xdsl.dialects.builtin import UnitAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def

from ..base import require
from ..types import F32, I64, dtype_of
from .composite import Composite


@irdl_op_definition
class RaggedDotOp(Composite):
    """The sum over k of lhs * rhs, at the group g of each row m; with `outer`, over a group's rows.

    Its axes are g, m, k and n. A group has the rows from the `end` of the one before to its own.
    """

    name = "kern.ragged_dot"
    lhs = operand_def()
    rhs = operand_def()
    end = operand_def()
    outer = opt_prop_def(UnitAttr)
    tf32 = opt_prop_def(UnitAttr)
    SYNTAX = "$lhs, $rhs, $end $axes{ $outer}{ $tf32}{ flops $flops}"

    def verify_(self) -> None:
        dtype, axes = dtype_of(self.lhs), self.axes.data
        require(len(set(axes)) == len(axes) == 4, "it needs four axes: g, m, k and n")
        require(dtype.is_float and dtype_of(self.rhs) is dtype, "it multiplies floats of one type")
        require(dtype_of(self.end) is I64, "an end is an i64")
        require(self.tf32 is None or dtype is F32, "tf32 needs f32 operands")
        self.expect(dtype.accumulator.type)
