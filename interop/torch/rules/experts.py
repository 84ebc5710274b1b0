"""The table's rules for grouped matmuls: PyTorch's own, and the op that `transformers` has instead.

PyTorch traces its own in bfloat16 alone. Both are given the row at which each group ends.
"""

from typing import Any

from torch import Tensor

from ....dialects.ten import RaggedDotOp
from ....frontend import api as bl
from ....frontend.tracing import Tracer, builder, value_of
from .table import Unsupported, rule


def _sizes(ends: Any) -> Any:
    return bl.diff(bl.astype(ends, bl.int64), prepend=bl.zeros(1, bl.int64))


def _outer(x: Any, y: Any, ends: Any) -> Any:
    op = RaggedDotOp(value_of(x), value_of(y), value_of(_sizes(ends)), outer=True)
    return Tracer(builder().value(op))


@rule("_grouped_mm.default", "transformers::grouped_mm_fallback")
def _grouped_mm(
    out: Tensor, x: Any, y: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The groups divide the axis that has no matrices: the rows, the columns or the summed one."""
    if bias is not None:
        raise Unsupported("with a bias")
    if x.ndim == y.ndim:
        return x @ y if x.ndim == 3 else _outer(x.mT, y, offs)
    if x.ndim == 2:
        return bl.ragged_dot(x, y, _sizes(offs))
    return bl.ragged_dot(y.mT, x.mT, _sizes(offs)).mT


@rule("transformers::grouped_mm_fallback_backward")
def _grouped_mm_backward(out: Any, x: Any, weights: Any, ends: Any, grad: Any) -> Any:
    return bl.ragged_dot(grad, weights.mT, _sizes(ends)), _outer(x, grad, ends)


GROUPED_PRODUCTS = {_grouped_mm}
"""The rules of forward ops that cost as much as a matmul."""
