"""Attention in a nest. The score region has become ordinary scalar ops before it.

kern.nest (i: 512, j: 512, d: 64, e: 64) {
  ...
  %product = kern.dot %q, %k over (d: 64) : f32
  %score = ten.tanh %product : f32
  %out, %peak, %total = kern.attention %score, %one, %v (i: 512, j: 512, d: 64, e: 64)
      : f32, f32, f32
  kern.store %out into %y[64 * i + e]
}
"""

from xdsl.dialects.builtin import UnitAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def

from ..base import Int, Ints, require
from ..types import BOOL, dtype_of
from .composite import Composite

_OPTIONS = "$axes{ band $band}{ blocks $live of $tile}{ $tf32}"
MIN_TILE = 16


class Attending(Composite):
    """Its axes are the queries, the keys, the features of both, and those of the values.

    `band` and `blocks` promise where every weight is 0, so that a strategy may skip it.
    """

    band = opt_prop_def(Ints)
    tile = opt_prop_def(Int)
    tf32 = opt_prop_def(UnitAttr)

    def verify_parts(self, scalars: int, results: int) -> None:
        """The operands are `scalars` values of the scores' type, a matrix, and perhaps `live`."""
        dtype, live = dtype_of(self.operands[scalars]), self.operands[scalars + 1 :]
        require(len(set(self.axes.data)) == 4, "it needs four axes: i, j, d and e")
        require(not self.band or len(self.band.data) == 2, "a band is [low, high]")
        require(bool(live) == bool(self.tile), "'blocks' needs a condition and a tile's size")
        require(all(dtype_of(x) is BOOL for x in live), "the condition of 'blocks' must be an i1")
        tile = self.tile.data if self.tile else MIN_TILE
        is_power = tile >= MIN_TILE and tile.bit_count() == 1
        require(is_power, f"a tile's size must be a power of two from {MIN_TILE}")
        is_wide = all(dtype_of(x) is dtype.accumulator for x in self.operands[:scalars])
        require(dtype.is_float and is_wide, f"beside {dtype}, it needs {dtype.accumulator} scalars")
        self.expect(*[dtype.accumulator.type] * results)


@irdl_op_definition
class AttentionOp(Attending):
    """The sum over j of softmax(score) * factor * value; each row's largest score; its total.

    `band [low, high]` promises weights of 0 outside low <= i - j < high. `blocks %live of 64`
    promises them in each tile of 64 by 64 scores at whose first corner `%live` is false.
    """

    name = "kern.attention"
    score = operand_def()
    factor = operand_def()
    value = operand_def()
    live = opt_operand_def()
    zeroing = opt_prop_def(UnitAttr)
    SYNTAX = f"$score, $factor, $value {_OPTIONS}{{ $zeroing}}{{ flops $flops}}"

    def verify_(self) -> None:
        self.verify_parts(scalars=2, results=3)


@irdl_op_definition
class AttentionGradOp(Attending):
    """One gradient: the sum of weight * operand over i or j, whichever the operand varies along.

    Those of one nest share their scores, and have the same axes, band and blocks.
    """

    name = "kern.attention_grad"
    weight = operand_def()
    operand = operand_def()
    live = opt_operand_def()
    SYNTAX = f"$weight, $operand {_OPTIONS}{{ flops $flops}}"

    def verify_(self) -> None:
        self.verify_parts(scalars=1, results=1)
