"""The lowering of `ten.ragged_dot`.

A first nest turns the groups' sizes into the rows at which they end. The product is then a
`kern.ragged_dot`, or where tiles of a matmul would gain nothing, ordinary loads and sums.
"""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ....dialects import ten
from ....dialects.index import Guard, Index, Var, flatten, row_major
from ....dialects.sizes import bound
from ....dialects.types import I64, U64, count_of, dtype_of, shape_of
from ...nests import Buffer, Cumulate, Nest, Node, Result, long_axes, volume
from ...nests.ragged import RaggedDot
from ..lowerings import nest_rule
from ..nest_builder import NestBuilder, indices_of
from ..stored import underlying


def _is_tiled(op: ten.RaggedDotOp) -> bool:
    """With no more rows than groups, as in decoding, hardly any matrix is used twice."""
    g, m, k, n = map(bound, op.extents)
    return dtype_of(op.lhs).is_float and min(g, m, k, n) > 1 and (op.is_outer or m > g)


def _in_memory(op: ten.RaggedDotOp) -> list[SSAValue]:
    """Those with the ragged axis. The weights may be read through a permute or a slice."""
    return [underlying(x) for x in op.operands[: 1 + op.is_outer]] if _is_tiled(op) else []


@nest_rule(ten.RaggedDotOp, in_memory=_in_memory)
def ragged_dot_nests(b: NestBuilder, op: ten.RaggedDotOp) -> list[Nest]:
    if 0 in op.extents:
        return [b.nest(op.result, b.axes(shape_of(op.result)), b.const(0, dtype_of(op.result)))]
    ends = Buffer(count_of(op.sizes), I64)
    first = _ends(b, op, ends)
    if _is_tiled(op):
        return [first, _tiled(b, op, ends)]
    return [first, *(_masked if op.is_outer else _row_by_row)(b, op, ends)]


def _ends(b: NestBuilder, op: ten.RaggedDotOp, ends: Buffer) -> Nest:
    """ends[g] = min(sum(i <= g) clamp(sizes[i], 0, m), m), in which nothing overflows"""
    axes, rows = b.axes(shape_of(op.sizes)), b.position(Index.of(op.extents[1]), I64)
    size = b.element(op.sizes, indices_of(axes))
    if size.dtype is U64:
        size = b.apply("min", size, b.const(I64.highest, U64))
    end = b.apply("min", b.apply("max", b.cast(size, I64), b.const(0, I64)), rows)
    if long_axes(axes[-1:]):
        end = b.apply("min", b.add(Cumulate("add", end, axes[-1], reverse=False)), rows)
    return b.nest_around(b.store(ends, row_major(axes), end), axes)


def _at(b: NestBuilder, value: SSAValue, *axes: Var) -> Node:
    return b.element(value, indices_of(axes))


def _tiled(b: NestBuilder, op: ten.RaggedDotOp, ends: Buffer) -> Nest:
    batch = [Var(f"b{at}", extent) for at, extent in enumerate(op.batch)]
    g, m, k, n = roles = tuple(map(Var, "gmkn", op.extents))
    right, result = ((m, n), (g, k, n)) if op.is_outer else ((g, k, n), (m, n))
    rhs = _at(b, op.rhs, *batch, *right)
    if missing := [axis for axis in right if axis not in rhs.axes]:
        # Weights that are a broadcast must still name their axes, to keep the nest's form.
        where = b.position(row_major(missing), I64)
        rhs = b.apply("select", b.apply("eq", where, where), rhs, rhs)
    args = _at(b, op.lhs, *batch, m, k), rhs, b.load(ends, row_major([*batch, g]))
    sums = b.add(Result(b.add(RaggedDot(args, roles, op.is_outer, bool(op.tf32), op.flops)), 0))
    offset = flatten(indices_of((*batch, *result)), shape_of(op.result))
    store = b.store(b.buffer_of(op.result), offset, b.cast(sums, dtype_of(op.result)))
    return Nest((*long_axes(batch), *roles), (store,))


def _row_by_row(b: NestBuilder, op: ten.RaggedDotOp, ends: Buffer) -> Sequence[Nest]:
    """group[m] = count(g) ends[g] <= m;  y[m, n] = sum(k) x[m, k] w[group[m], k, n]"""
    batch, (g, m) = b.axes(op.batch), b.axes(op.extents[:2])
    groups = Buffer(volume([*batch, m]), I64)
    is_past = b.apply("le", b.load(ends, row_major([*batch, g])), b.position(m.index, I64))
    count = b.store(groups, row_major([*batch, m]), b.fold("add", b.cast(is_past, I64), [g]))
    first = b.nest_around(count, (*batch, m, g))

    batch, (m, k, n) = b.axes(op.batch), b.axes(op.extents[1:])
    group = b.load(groups, row_major([*batch, m]))
    matrix = (*indices_of(batch), b.checked(group, g.extent, "clamp"))
    weight = b.element(op.rhs, (*matrix, k.index, n.index))
    sums = b.sum_of_products(_at(b, op.lhs, *batch, m, k), weight, [k], op.flops, bool(op.tf32))
    is_taken = b.apply("lt", group, b.position(Index.of(g.extent), I64))
    value = b.apply("select", is_taken, sums, b.const(0, sums.dtype))
    return first, b.nest(op.result, (*batch, m, n), value, [k])


def _masked(b: NestBuilder, op: ten.RaggedDotOp, ends: Buffer) -> Sequence[Nest]:
    """y[g, k, n] = sum(m) u[m, k] v[m, n], with both 0 outside the group"""
    batch, (g, m, k, n) = b.axes(op.batch), b.axes(op.extents)
    at, row = row_major([*batch, g]), b.position(m.index, I64)
    start = b.load(ends, at - 1, [Guard(1, g.index, g.extent)])
    is_inside = b.apply("and", b.apply("le", start, row), b.apply("lt", row, b.load(ends, at)))
    u, v = (
        b.apply("select", is_inside, _at(b, x, *batch, m, axis), b.const(0, dtype_of(x)))
        for x, axis in ((op.lhs, k), (op.rhs, n))
    )
    sums = b.sum_of_products(u, v, [m], op.flops, bool(op.tf32))
    return [b.nest(op.result, (*batch, g, k, n), sums, [m])]
