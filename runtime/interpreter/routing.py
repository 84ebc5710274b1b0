"""The meaning in NumPy of `ten.argsort` and `ten.ragged_dot`."""

import numpy as np

from ...dialects import ten
from ...dialects.types import dtype_of
from .numerics import Array, matmul, rounded, widened
from .rules import rule


@rule(ten.ArgsortOp)
def _argsort(op: ten.ArgsortOp, x: Array) -> Array:
    """Descending, it is the reverse of the ascending order of the reversed row."""
    rows = np.moveaxis(widened(x), op.axis.data, -1)
    if op.descending:
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(rows, kind="stable")
    return np.moveaxis(order[..., : op.count], -1, op.axis.data).astype(np.int64)


@rule(ten.RaggedDotOp)
def _ragged_dot(op: ten.RaggedDotOp, lhs: Array, rhs: Array, sizes: Array) -> Array:
    (lhs, rhs), batch = map(widened, (lhs, rhs)), sizes.shape[:-1]
    own = (sizes.shape[-1], lhs.shape[-1]) if op.is_outer else (lhs.shape[-2],)
    result = np.zeros((*batch, *own, rhs.shape[-1]), lhs.dtype)
    for at in np.ndindex(batch):
        start = 0
        for group, size in enumerate(sizes[at].tolist()):
            rows = slice(start, start := min(start + max(size, 0), lhs.shape[-2]))
            if op.is_outer:
                result[at][group] = matmul(lhs[at][rows].T, rhs[at][rows])
            else:
                result[at][rows] = matmul(lhs[at][rows], rhs[at][group])
    return rounded(result, dtype_of(op.result))
