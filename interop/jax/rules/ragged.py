"""The rule for `chlo.ragged_dot`, which JAX writes for a GPU or a TPU."""

import math
from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from ....dialects import ten
from ....dialects.types import dtype_of, shape_of
from ..attributes import Fields
from ..importer import Importer, Unsupported, rule
from .reductions import product_type


@rule("chlo.ragged_dot")
def _ragged_dot(b: Importer, op: Operation, x: SSAValue, y: SSAValue, sizes: SSAValue) -> SSAValue:
    """The ragged axis is the one free axis of `x`, or else the one that is summed."""
    fields, result = Fields(op, "ragged_dot_dimension_numbers"), dtype_of(op.results[0])
    ragged, group = fields["lhs_ragged_dimensions"], fields["rhs_group_dimensions"]
    (x_batch, x_summed), (y_batch, y_summed) = (
        (fields[f"{side}_batching_dimensions"], fields[f"{side}_contracting_dimensions"])
        for side in ("lhs", "rhs")
    )
    x_free = [at for at in range(len(shape_of(x))) if at not in x_batch + x_summed]
    y_free = [at for at in range(len(shape_of(y))) if at not in y_batch + y_summed + group]
    outer = ragged == x_summed
    if len(ragged) != 1 or not (outer or ragged == x_free):
        raise Unsupported("along a batch axis, or along one of several free or summed axes")
    dtype, batch = product_type(x, y, result), [shape_of(x)[at] for at in x_batch]

    def joined(value: SSAValue, kept: Sequence[int], *parts: Sequence[int]) -> SSAValue:
        sides = (math.prod(shape_of(value)[at] for at in part) for part in parts)
        moved = b.permute(b.cast(value, dtype), [*kept, *(at for part in parts for at in part)])
        return b.reshape(moved, [*batch, *sides])

    lhs = joined(x, x_batch, ragged, x_free if outer else x_summed)
    rhs = joined(y, y_batch, *([] if outer else [group]), y_summed, y_free)
    sizes = b.broadcast(sizes, [*batch, shape_of(sizes)[-1]])
    total = result if result is dtype else dtype.accumulator
    product = b.value(ten.RaggedDotOp(lhs, rhs, sizes, total, outer=outer))
    if outer:  # the groups come before the batch
        rank = len(batch)
        product = b.permute(product, [rank, *range(rank), rank + 1, rank + 2])
    return b.cast(b.reshape(product, shape_of(op.results[0])), result)
