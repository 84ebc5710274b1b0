"""Lowerings of `ten.transform`, and of a `ten.conv` that `lower-convolutions` has not replaced."""

import itertools
from collections.abc import Sequence
from functools import reduce

from ....dialects import ten
from ....dialects.index import Guard, Index, flatten
from ....dialects.ten.convolution import ROLES, Matrix
from ....dialects.types import dtype_of, shape_of
from ...nests import Nest, Node
from ..lowerings import nest_rule
from ..nest_builder import NestBuilder, indices_of

Term = tuple[float, Node]


@nest_rule(ten.ConvOp)
def conv_nests(b: NestBuilder, op: ten.ConvOp) -> list[Nest]:
    """One sum as in the op's definition. For the input, each tap finds its own position."""
    (x, w, y), groups, gives = op.shapes, op.groups.data, op.gives.data
    n, g, c, o = b.axes([x[0], groups, w[1], w[0] // groups])
    taps, image = b.axes(w[2:]), b.axes((x if gives == "input" else y)[2:])
    pixel, position, guards = list[Index](), list[Index](), list[Guard]()
    steps = zip(op.stride.data, op.dilation.data, op.low.data)
    for k, at, size, count, (stride, gap, low) in zip(taps, image, x[2:], y[2:], steps):
        offset = k.index * gap - low
        h, i = at.index * stride + offset, at.index
        if gives == "input":
            h, i = at.index, (at.index - offset) // stride
            guards.append(Guard(0, (h - offset) % stride, 1))
        guards += [Guard(0, h, size), Guard(0, i, count)]
        pixel.append(h)
        position.append(i)
    channel, output = g.index * c.extent + c.index, g.index * o.extent + o.index
    place = lambda f, at: (n.index, *at, f) if op.channels_last else (n.index, f, *at)
    places = place(channel, pixel), (output, c.index, *indices_of(taps)), place(output, position)
    at, dtype = dict(zip(ROLES, places)), dtype_of(op.result)
    zero, wide = b.const(0, dtype_of(op.lhs)), dtype.accumulator
    lhs, rhs = (
        b.cast(b.guarded(value, at[role], tuple(guards), (), zero), wide)
        for role, value in zip(op.given, op.operands)
    )
    over = {"input": (o, *taps), "weight": (n, *image), "output": (c, *taps)}[gives]
    total = b.cast(b.fold("add", b.apply("mul", lhs, rhs), over, op.flops), dtype)
    store = b.store(b.buffer_of(op.result), flatten(at[gives], shape_of(op.result)), total)
    axes = [axis for axis in (n, g, c, o, *image, *taps) if axis not in over]
    return [b.nest_around(store, [*axes, *(over if all(k.extent for k in over) else ())])]


@nest_rule(ten.TransformOp)
def transform_nests(b: NestBuilder, op: ten.TransformOp) -> list[Nest]:
    """One nest that loads a whole tile, transforms it axis by axis, and stores it."""
    along, shape, dtype = op.axes.data, shape_of(op.result), dtype_of(op.result)
    axes = b.axes(1 if axis in along else extent for axis, extent in enumerate(shape))

    def at(place: Sequence[int]) -> tuple[Index, ...]:
        fixed = dict(zip(along, map(Index.of, place)))
        return tuple(fixed.get(number, axis.index) for number, axis in enumerate(axes))

    places = itertools.product(*(range(len(matrix[0])) for matrix in op.matrices.data))
    tile = {place: b.cast(b.element(op.input, at(place)), dtype.accumulator) for place in places}
    for matrix in op.matrices.data:  # each step moves its axis of the tile from first to last
        tile = {
            (*rest, row): node
            for rest in dict.fromkeys(place[1:] for place in tile)
            for line in [[tile[column, *rest] for column in range(len(matrix[0]))]]
            for row, node in enumerate(_multiplied(b, matrix, line))
        }
    result = b.buffer_of(op.result)
    stores = (b.store(result, flatten(at(p), shape), b.cast(x, dtype)) for p, x in tile.items())
    return [Nest(tuple(axis for axis in axes if axis.extent != 1), tuple(stores)).normalized()]


def _multiplied(b: NestBuilder, matrix: Matrix, line: Sequence[Node]) -> list[Node]:
    """Rows that differ only in the sign of every other entry share their even and odd halves."""
    results: list[Node] = []
    for row in matrix:
        terms = list(zip(row, line))
        twin = tuple(-m if column % 2 else m for column, m in enumerate(row))
        if twin != row and twin in matrix:
            terms = [_combined(b, terms[::2]), _combined(b, terms[1::2])]
        sign, node = _combined(b, terms)
        results.append(
            b.apply("neg", node) if sign < 0 else node if sign else b.const(0, node.dtype)
        )
    return results


def _combined(b: NestBuilder, terms: Sequence[Term]) -> Term:
    """A sign and a node. Terms with factors of one size are added before they are scaled."""

    def add(first: Term, second: Term) -> Term:
        return first[0], b.apply("add" if first[0] == second[0] else "sub", first[1], second[1])

    parts: list[Term] = []
    for size in dict.fromkeys(abs(m) for m, _ in terms if m):
        sign, node = reduce(add, [(m / size, x) for m, x in terms if abs(m) == size])
        parts.append((sign, node if size == 1 else b.apply("mul", node, b.const(size, node.dtype))))
    return reduce(add, parts) if parts else (0, terms[0][1])
