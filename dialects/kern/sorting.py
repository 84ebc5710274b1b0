"""A sort in a nest. The key has become a signed integer, by ordinary scalar ops before it.

kern.nest (b0: 8, j: 1000, r: 5) {
  %key = kern.load %x[1000 * b0 + j] : i32
  %position = kern.argsort %key (j: 1000, r: 5) : i64
  kern.store %position into %y[5 * b0 + r]
}
"""

from xdsl.irdl import irdl_op_definition, operand_def

from ..base import require
from ..sizes import surely
from ..types import I32, I64, dtype_of
from .composite import Composite


@irdl_op_definition
class ArgsortOp(Composite):
    """At each rank r, the position j of the key that a stable ascending sort puts there.

    Its axes are j and r. Without r, it gives the position of the first least key.
    """

    name = "kern.argsort"
    key = operand_def()
    SYNTAX = "$key $axes"

    def verify_(self) -> None:
        axes = self.axes.data
        require(len(set(axes)) == len(axes) in (1, 2), "it needs the axis j, and perhaps r")
        require(surely(axes[-1].extent <= axes[0].extent), "it has more ranks than keys")
        require(dtype_of(self.key) in (I32, I64), "a key is an i32 or an i64")
        self.expect(I64.type)
