"""The products of a mixture of experts, in which consecutive rows form groups of any size."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, result_def, traits_def
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..base import Op, flag, require
from ..interfaces import AxisMap, HasAxisMaps, HasCost, position_in
from ..sizes import bound
from ..types import BOOL, F32, DType, dtype_of, shape_of, tensor


def _terms(outer: bool) -> tuple[str, str, str, str]:
    """The axes of the three operands and of the result, behind those of the batch."""
    return ("mk", "mn", "g", "gkn") if outer else ("mk", "gkn", "g", "mn")


@irdl_op_definition
class RaggedDotOp(Op, HasCost, HasAxisMaps):
    """A grouped matmul: `lhs[m, k]` times `rhs[g, k, n]`, each row by the matrix of its group.

    The groups take the rows in order, `sizes[g]` each. A negative size counts as 0, and a group
    ends at the last row. Rows that no group takes give 0. With `outer`, `rhs` is `[m, n]`, and the
    result `[g, k, n]` sums the outer products of each group's rows. Either form has its gradients
    in these two. Further axes in front of all three operands are a batch. The element types and
    `tf32` are as for `ten.contract`.
    """

    name = "ten.ragged_dot"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    sizes = operand_def(TensorType)
    outer = opt_prop_def(UnitAttr)
    tf32 = opt_prop_def(UnitAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX = "$lhs, $rhs by $sizes{ $outer}{ $tf32}"

    def __init__(
        self,
        lhs: SSAValue,
        rhs: SSAValue,
        sizes: SSAValue,
        dtype: DType | None = None,
        *,
        outer: bool = False,
        tf32: bool = False,
    ) -> None:
        operands = lhs, rhs, sizes
        type = self.infer(operands, dtype or dtype_of(lhs), outer)
        self.setup(operands, [type], outer=flag(outer), tf32=flag(tf32))

    def verify_(self) -> None:
        self.expect(self.infer(self.operands, dtype_of(self.result), self.is_outer))
        require(self.tf32 is None or dtype_of(self.lhs) is F32, "tf32 needs f32 operands")

    @staticmethod
    def infer(operands: Sequence[SSAValue], dtype: DType, outer: bool) -> TensorType:
        (lhs, rhs, sizes), terms = operands, _terms(outer)

        def fail(why: str) -> VerifyException:
            types = f"{lhs.type} and {rhs.type} in groups of {sizes.type}"
            return VerifyException(f"cannot multiply {types}: {why}")

        if dtype_of(lhs) is not dtype_of(rhs) or dtype_of(lhs) is BOOL:
            raise fail("they need one numeric element type")
        if dtype not in (dtype_of(lhs), dtype_of(lhs).accumulator):
            raise fail(f"the result cannot be of {dtype}")
        if not dtype_of(sizes).is_integer:
            raise fail("the sizes must be integers")
        batch, extents = shape_of(sizes)[:-1], dict[str, int]()
        for shape, term in zip(map(shape_of, operands), terms):
            own = shape[len(batch) :]
            fits = shape[: len(batch)] == batch and len(own) == len(term)
            if not fits or any(extents.setdefault(a, n) != n for a, n in zip(term, own)):
                wanted = (f"[{', '.join(each)}]" for each in terms[:3])
                raise fail("their shapes must be {}, {} and {}".format(*wanted))
        return tensor((*batch, *(extents[letter] for letter in terms[3])), dtype)

    @property
    def is_outer(self) -> bool:
        return self.outer is not None

    @property
    def batch(self) -> tuple[int, ...]:
        return shape_of(self.sizes)[:-1]

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """g, m, k and n."""
        m, k = shape_of(self.lhs)[-2:]
        return shape_of(self.sizes)[-1], m, k, shape_of(self.rhs)[-1]

    @property
    def points(self) -> int:
        return bound(math.prod((*self.batch, *self.extents[1:])))

    @property
    def instructions(self) -> int:
        return 1

    @property
    def combiner(self) -> str | None:
        return "add"

    @property
    def flops(self) -> int:
        return 2 * self.points

    def rereads(self, operand: SSAValue) -> bool:
        return operand is not self.sizes

    def axis_maps(self) -> list[AxisMap]:
        """The rows and the groups are never cut: data says which belong together."""
        batch = range(len(self.batch))
        *operands, result = ([*batch, *term] for term in _terms(self.is_outer))
        return [
            AxisMap(
                tuple(position_in(term, axis) for term in operands),
                (position_in(result, axis),),
                None if axis in result else "add",
            )
            for axis in (*batch, "k", "n")
        ]

    @property
    def widens(self) -> bool:
        return True

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        (lhs, rhs, sizes), tf32 = operands, self.tf32 is not None
        return RaggedDotOp(lhs, rhs, sizes, dtype_of(self.result), outer=self.is_outer, tf32=tf32)
