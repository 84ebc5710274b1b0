"""The instructions that multiply: an FMA, a product of integers, or one of pairs of 16-bit ones.

The last is VNNI's `vpdpwssd`, or else `vpmaddwd` and an addition: two products in each 32-bit lane.
A dot of narrow integers is rewritten for it, so that packing builds the pairs and halves K:

    dot(a[k], b[k] over k)  ->  dot of pairs((a[2h], a[2h + 1]), (b[2h], b[2h + 1]) over h)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from xdsl.ir import SSAValue

from ....dialects import simd, ten
from ....dialects.index import Var
from ....dialects.registers import element_of
from ....dialects.types import I16, I32
from ...lowering import Code
from ...nests import Apply, Dataflow, Dot, Nest, Node, Store, ancestors

Engine = Callable[[Code, SSAValue, SSAValue, SSAValue], SSAValue]
"""Gives `sums` plus the products of `left` and `right`."""


def multiply_add(code: Code, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    if (dtype := element_of(sums)).is_float:
        return code.fma(left, right, sums)
    return code.apply("add", dtype, sums, code.apply("mul", dtype, left, right))


def multiply_add_pairs(code: Code, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    return code.pure(simd.DotPairsOp, code.matched(left, right, sums), sums.type)


class _DotOfPairs(Dot):
    """Each half of an operand is a signed number."""


def engine_of(dot: Dot) -> Engine:
    return multiply_add_pairs if isinstance(dot, _DotOfPairs) else multiply_add


def in_pairs(nest: Nest) -> Nest:
    """The nest rewritten for `multiply_add_pairs`, or as it is if it does not suit that."""
    dots = nest.of_type(Dot)
    if not all(_fits_16_bits(arg) for dot in dots for arg in dot.args):
        return nest
    last = [axis for axis in nest.axes if axis in dots[0].over][-1]
    if last.extent % 2 or last.high < 2:
        return nest
    flow, half = Dataflow(), Var(f"{last.name}_", last.extent // 2)
    operands = ancestors(arg for dot in dots for arg in dot.args)
    evens, odds = (flow.copy(operands, {last: 2 * half.index + n}) for n in (0, 1))

    def pair(node: Node) -> Node:
        low = flow.apply("and", evens[node], flow.const(0xFFFF, I32))
        return flow.apply("or", low, flow.apply("shl", odds[node], flow.const(16, I32)))

    paired: dict[Node, Node] = {}
    for dot in dots:
        over = tuple(half if axis == last else axis for axis in dot.over)
        node = _DotOfPairs(pair(dot.args[0]), pair(dot.args[1]), over, dot.flops)
        paired[dot] = flow.add(node.shared(dot.per) if dot.per else node)
    copies = flow.copy(ancestors(nest.stores, paired), {}, given=paired)
    stores = tuple(cast(Store, copies[store]) for store in nest.stores)
    return replace(nest, axes=tuple(half if x == last else x for x in nest.axes), stores=stores)


def _fits_16_bits(node: Node) -> bool:
    if not (isinstance(node, Apply) and node.op is ten.CastOp and node.dtype is I32):
        return False
    source = node.args[0].dtype
    return I16.lowest <= source.lowest and source.highest <= I16.highest
