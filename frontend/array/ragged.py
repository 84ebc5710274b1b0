"""The product of a mixture of experts."""

from ...dialects.ten import RaggedDotOp
from ...dialects.types import BOOL, F32, I64
from ..dtypes import element_type
from ..eager import staged
from ..locations import error
from ..tensor import ArrayLike, DTypeLike, Tensor
from ..tracing import Tracer, builder, operand
from .creation import astype
from .promotion import common_type, converted, described


@staged
def ragged_dot(
    x: ArrayLike,
    weights: ArrayLike,
    group_sizes: ArrayLike,
    precision: str | None = None,
    preferred_element_type: DTypeLike = None,
) -> Tensor:
    """Multiplies consecutive groups of the rows of `x[m, k]`, each by one of `weights[g, k, n]`.

    Group `i` has `group_sizes[i]` rows, and only those products are computed. A negative size
    counts as 0, a group ends at the last row, and rows that no group takes give 0. `precision` is
    as for `matmul`, and `preferred_element_type` as its `dtype`.
    """
    x, weights, sizes = map(operand, (x, weights, group_sizes))
    fits = (x.ndim, weights.ndim, sizes.ndim) == (2, 3, 1)
    if not (fits and weights.shape[:2] == (*sizes.shape, x.shape[1]) and sizes.element.is_integer):
        raise error(
            f"ragged_dot got {described(x, weights, sizes)}",
            hint="pass rows [m, k], weights [g, k, n] and integer sizes [g]",
        )
    if precision not in (None, "highest", "tf32"):
        raise error(f"ragged_dot has no precision {precision!r}", hint='pass "highest" or "tf32"')
    common = common_type([x, weights])
    result = common if preferred_element_type is None else element_type(preferred_element_type)
    inner = I64 if result is BOOL else common if result is common.accumulator else result
    operands = converted(x, inner), converted(weights, inner), sizes.value
    total, tf32 = result if result is inner.accumulator else inner, precision == "tf32"
    op = RaggedDotOp(*operands, total, tf32=tf32 and inner is F32)
    return astype(Tracer(builder().value(op)), result)
