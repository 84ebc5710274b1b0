"""`ten.foreach` on the `numpy` target: one row after another."""

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.types import dtype_of
from .numerics import Array, reduce, rounded


def evaluate_foreach(op: ten.ForeachOp, *operands: Array) -> list[Array]:
    columns, varying = op.split(operands), op.varying
    *ops, end = op.body.ops
    results: list[list[Array]] = [[] for _ in end.operands]
    for row, first in enumerate(columns.over[0]):
        own = [column[row] for column in columns.over + columns.each]
        shared = [x[row, ...] if x.ndim else x for x in columns.shared]
        values: dict[SSAValue, Array] = dict(zip(op.body.block.args, own + shared, strict=True))
        for each in ops:
            inputs, dtype = [values[x] for x in each.operands], dtype_of(each.results[0])
            if isinstance(each, ten.FoldOp):
                whole = np.broadcast_to(inputs[0], first.shape)
                value = rounded(reduce(each.kind.data, whole, range(whole.ndim)), dtype)
            elif isinstance(each, ten.ConstantOp):
                value = each.array()
            else:
                assert isinstance(each, ten.Elementwise)
                value = each.evaluate(inputs, dtype_of(each.operands[-1]), dtype)
            values[each.results[0]] = value
        for column, value in zip(results, end.operands, strict=True):
            column.append(values[value])
    pairs = zip(results, end.operands, strict=True)
    return [
        x for column, value in pairs for x in (column if value in varying else [np.stack(column)])
    ]
