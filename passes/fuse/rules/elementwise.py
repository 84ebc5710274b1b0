"""Lowerings of the elementwise ops, and of those without operands."""

from collections.abc import Sequence

from ....dialects import ten
from ....dialects.index import Index
from ....dialects.types import I32, I64, dtype_of
from ...nests import Apply, Const, Node, Position
from ..elements import Element, Elements, fits, narrowest
from ..lowerings import element_rule, keep

keep(ten.ConstantOp, when=lambda op: not op.is_splat)


@element_rule(ten.ConstantOp)
def splat_element(flow: Elements, op: ten.ConstantOp, element: Element) -> Node:
    return flow.add(Const(op.value.data, dtype_of(op.result)))


@element_rule(ten.SizeOp)
def size_element(flow: Elements, op: ten.SizeOp, element: Element) -> Node:
    return flow.position(Index.of(op.value.data), I64)


@element_rule(ten.IotaOp)
def iota_element(flow: Elements, op: ten.IotaOp, element: Element) -> Node:
    """y[i, j] = i, or j"""
    index, dtype = element.at[op.axis.data], dtype_of(op.result)
    if not (dtype.is_integer and fits(index, dtype)):
        return flow.cast(flow.position(index, narrowest(index)), dtype)
    return flow.position(index, dtype)


@element_rule(*ten.ELEMENTWISE.values())
def elementwise_element(flow: Elements, op: ten.Elementwise, element: Element) -> Node:
    """y[i] = f(u[i], v[i])"""
    return applied(flow, op, [flow.element(x, element.at, element.guards) for x in op.operands])


def applied(flow: Elements, op: ten.Elementwise, args: Sequence[Node]) -> Node:
    if op.SIGNATURE == "compare" and args[0].dtype is I64:
        # Indices are i64 by default, but vectors of i32 hold twice as many.
        narrow = [_narrowed(flow, arg) for arg in args]
        narrow = [_clamped(flow, x, other) for x, other in zip(narrow, reversed(narrow))]
        args = narrow if all(arg.dtype is I32 for arg in narrow) else args
    elif isinstance(op, ten.CastOp) and args[0].dtype is I64 and dtype_of(op.result).is_float:
        args = [_narrowed(flow, args[0])]
    return flow.apply(op.MNEMONIC, *args, dtype=dtype_of(op.result))


def _narrowed(flow: Elements, node: Node) -> Node:
    if isinstance(node, Apply) and node.op is ten.CastOp and node.args[0].dtype is I32:
        return node.args[0]
    index = flow.as_index(node)
    return flow.position(index, I32) if index and fits(index, I32) else node


def _clamped(flow: Elements, node: Node, other: Node) -> Node:
    """An i64 that is compared with many positions, as a label is, as an i32 that does alike."""
    if node.dtype is I32 or not isinstance(other, Position) or other.axes <= node.axes:
        return node
    low, high = other.offset.low - 1, other.offset.high + 1
    if other.dtype is not I32 or low < I32.lowest or high > I32.highest:
        return node
    above = flow.apply("max", node, flow.const(low, I64))
    return flow.cast(flow.apply("min", above, flow.const(high, I64)), I32)
