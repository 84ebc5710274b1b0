"""The instructions that multiply: an FMA, a product of integers, or one of pairs of 16-bit numbers.

The last does two products in each 32-bit lane: `vdpbf16ps` for bf16, and for integers `vpdpwssd`,
or else `vpmaddwd` and an addition. A dot is rewritten for it, so that packing builds the pairs:

    dot(a[k], b[k] over k)  ->  dot of pairs((a[2h], a[2h + 1]), (b[2h], b[2h + 1]) over h)

A pair has the type of the sums, i32 or f32, but is only bits: nothing else computes with it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from xdsl.ir import SSAValue

from ....dialects import simd, ten
from ....dialects.index import ZERO, Guard, Var
from ....dialects.registers import element_of
from ....dialects.target import Target
from ....dialects.types import BF16, F32, I16, I32, U32, buffer
from ...lowering import Code
from ...lowering.points import Point
from ...nests import Apply, Buffer, Check, Dataflow, Dot, Load, Nest, Node, Store, ancestors
from ...rounding import ceil_div

Engine = Callable[[Code, SSAValue, SSAValue, SSAValue], SSAValue]
"""Gives `sums` plus the products of `left` and `right`."""


def multiply_add(code: Code, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    if (dtype := element_of(sums)).is_float:
        return code.fma(left, right, sums)
    return code.apply("add", dtype, sums, code.apply("mul", dtype, left, right))


def multiply_add_pairs(code: Code, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    operands = code.matched(code.bitcast(left, I32), code.bitcast(right, I32), sums)
    return code.pure(simd.DotPairsOp, operands, sums.type)


class _DotOfPairs(Dot):
    """Each half of an operand is a signed integer, or a bf16."""


@dataclass(eq=False)
class _Pairs(Buffer):
    """The memory of a buffer of bf16, read two elements at a time."""

    source: Buffer


def engine_of(dot: Dot) -> Engine:
    return multiply_add_pairs if isinstance(dot, _DotOfPairs) else multiply_add


def can_pair(nest: Nest) -> bool:
    """Whether `in_pairs` takes the nest."""
    operands = [arg for dot in nest.of_type(Dot) for arg in dot.args]
    is_narrow = all(map(_fits_16_bits, operands)) or all(x.dtype is BF16 for x in operands)
    if not is_narrow or (last := _paired_axis(nest)).high < 2:
        return False
    # Past the end of an odd K, an index that is read from data could fail its check.
    checks = (node for node in ancestors(operands) if isinstance(node, Check))
    return not (last.extent % 2 and any(last in check.axes for check in checks))


def pairs_pay(nest: Nest, target: Target) -> bool:
    return can_pair(nest) and (nest.of_type(Dot)[0].dtype is I32 or bool(target.bf16_pairs))


def in_pairs(nest: Nest) -> Nest:
    """The nest rewritten for `multiply_add_pairs`. The last pair of an odd K ends in a zero."""
    dots, last, flow = nest.of_type(Dot), _paired_axis(nest), Dataflow()
    half = Var(f"{last.name}_", ceil_div(last.extent, 2))
    inside = [Guard(0, 2 * half.index + 1, last.extent)] if last.extent % 2 else []

    def guarded(node: Node) -> Node:
        if not (isinstance(node, Load) and half in node.axes):
            return node
        return flow.load(node.buffer, node.offset, [*node.access.guards, *inside])

    operands = ancestors(arg for dot in dots for arg in dot.args)
    evens = flow.copy(operands, {last: 2 * half.index})
    odds = flow.copy(operands, {last: 2 * half.index + 1}, guarded)
    views: dict[Buffer, _Pairs] = {}

    def pair(node: Node) -> Node:
        even, odd = evens[node], odds[node]
        if isinstance(even, Load) and _are_one_word(even, odd):
            view = views.setdefault(even.buffer, _Pairs(even.buffer.count // 2, F32, even.buffer))
            return flow.load(view, even.offset // 2, even.access.guards)
        if not (isinstance(odd, Load) and half in odd.axes):
            odd = flow.apply("select", flow.within(inside), odd, flow.const(0, odd.dtype))
        return _joined(flow, even, odd)

    paired: dict[Node, Node] = {}
    for dot in dots:
        over = tuple(half if axis == last else axis for axis in dot.over)
        node = _DotOfPairs(pair(dot.args[0]), pair(dot.args[1]), over, dot.flops)
        paired[dot] = flow.add(node.shared(dot.per) if dot.per else node)
    copies = flow.copy(ancestors(nest.stores, paired), {}, given=paired)
    stores = tuple(cast(Store, copies[store]) for store in nest.stores)
    return replace(nest, axes=tuple(half if x == last else x for x in nest.axes), stores=stores)


def with_views(start: Point, nest: Nest) -> Point:
    """The point with the memory of the buffers that `in_pairs` gave the nest."""
    code, memory = start.code, dict(start.memory)
    for view in (load.buffer for load in nest.loads if isinstance(load.buffer, _Pairs)):
        memory[view] = code.pure(simd.ViewOp, (memory[view.source],), buffer(view.count, F32))
    return Point(code, memory, start.indices, start.mask, start.known)


def _paired_axis(nest: Nest) -> Var:
    return [axis for axis in nest.axes if axis in nest.of_type(Dot)[0].over][-1]


def _are_one_word(even: Load, odd: Node) -> bool:
    """Whether they are the two halves of 32 aligned bits."""
    if not isinstance(odd, Load) or even.access.guards != odd.access.guards:
        return False
    return odd.offset == even.offset + 1 and even.offset % 2 == ZERO


def _joined(flow: Dataflow, low: Node, high: Node) -> Node:
    if low.dtype is I32:
        low = flow.apply("and", low, flow.const(0xFFFF, I32))
        return flow.apply("or", low, flow.apply("shl", high, flow.const(16, I32)))
    # A bf16 is the high half of an f32.
    low, high = (flow.apply("bitcast", flow.cast(x, F32), dtype=U32) for x in (low, high))
    bits = flow.apply("or", flow.apply("shr", low, flow.const(16, U32)), high)
    return flow.apply("bitcast", bits, dtype=F32)


def _fits_16_bits(node: Node) -> bool:
    if not (isinstance(node, Apply) and node.op is ten.CastOp and node.dtype is I32):
        return False
    source = node.args[0].dtype
    return I16.lowest <= source.lowest and source.highest <= I16.highest
