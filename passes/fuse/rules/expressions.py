"""Lowerings of tensor expressions."""

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from ....dialects import ten
from ....dialects.index import Index, Var
from ....dialects.ten.regions import yielded
from ....dialects.types import I64, DType, dtype_of, shape_of
from ...nests import Apply, Const, Nest, Node
from ..elements import Element, Elements, Guards
from ..lowerings import element_rule, nest_rule
from ..nest_builder import NestBuilder, indices_of
from .elementwise import applied


@element_rule(ten.ComputeOp, when=lambda op: not op.over.data)
def compute_element(flow: Elements, op: ten.ComputeOp, element: Element) -> Node:
    """y[i] = f(x[a(i)], ...)"""
    return _term(flow, op, dict(zip(op.axes.data, element.at, strict=True)), element.guards)


@nest_rule(ten.ComputeOp)
def compute_nests(b: NestBuilder, op: ten.ComputeOp) -> list[Nest]:
    """y[i] = fold(k) f(x[a(i, k)], ...)"""
    axes, over = b.axes(shape_of(op.result)), b.axes(axis.extent for axis in op.over.data)
    point = dict(zip(op.axes.data + op.over.data, indices_of(axes + over), strict=True))
    return [b.nest(op.result, axes, _folded(b, op, _term(b, op, point), over), over)]


def _term(
    flow: Elements, op: ten.ComputeOp, point: Mapping[Var, Index], guards: Guards = ()
) -> Node:
    """What a tensor expression yields at one point of its axes."""
    nodes: dict[SSAValue, Node] = {}
    for argument, input, read in zip(op.body.block.args, op.inputs, op.accesses, strict=True):
        access, zero = read.substitute(point), flow.const(0, dtype_of(input))
        nodes[argument] = flow.guarded(input, access.indices, access.guards, guards, zero)
    *inner, end = op.body.ops
    for each in inner:
        if isinstance(each, ten.ConstantOp):
            nodes[each.result] = flow.add(Const(each.value.data, dtype_of(each.result)))
        elif isinstance(each, ten.SizeOp):
            nodes[each.result] = flow.position(Index.of(each.value.data), I64)
        else:
            assert isinstance(each, ten.Elementwise)
            nodes[each.result] = applied(flow, each, [nodes[x] for x in each.operands])
    return nodes[end.operands[0]]


def _folded(b: NestBuilder, op: ten.ComputeOp, node: Node, over: Sequence[Var]) -> Node:
    # A product of 16-bit floats rounds before it is added, and that of a dot does not.
    exact = node.dtype.accumulator is node.dtype
    is_clipped = isinstance(yielded(op.body.block)[0].owner, ten.SelectOp)
    if op.flops and exact and not is_clipped and isinstance(node, Apply) and node.op is ten.MulOp:
        lhs, rhs = node.args
        if op.multiplies_reads and (narrow := dtype_of(op.inputs[0])) is not node.dtype:
            # A dot widens its operands itself, and tensor cores need them in 16 bits.
            lhs, rhs = (_before_widening(b, factor, narrow) for factor in node.args)
        return b.sum_of_products(lhs, rhs, over, op.flops)
    assert op.combiner is not None
    return b.fold(op.combiner, node, over, op.flops)


def _before_widening(flow: Elements, node: Node, dtype: DType) -> Node:
    is_cast = isinstance(node, Apply) and node.op is ten.CastOp
    return flow.cast(node.args[0] if is_cast else node, dtype)
