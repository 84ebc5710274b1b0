"""An upper bound of a score that follows from the masks and biases alone, without the product.

    select(m, 30 * tanh(s), -1e9) + b   <=   select(m, 30, -1e9) + b

It is -inf, or very low, where a mask rules a score out. What cannot do that is left out of the
bound where possible, so that the bound is cheap, and the same for all heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....dialects import ten
from ....dialects.types import F16
from ...nests import Apply, Const, Dataflow, Load, Node, ancestors

LOW = -2000.0
"""exp(LOW / 2) is 0, even in f64."""
UNKNOWN = 1e30
"""The bound of what is not analyzed. As with an infinity, a skipped block may hide a larger one."""


class Ceiling(NamedTuple):
    node: Node
    masks: bool = False
    """Whether it may be below `LOW`."""
    has_finite_fill: bool = False
    """Whether it may be that without being -inf."""


def ceiling_of(
    flow: Dataflow, score: Node, product: Node, may_mask: Callable[[Load], bool]
) -> Ceiling:
    """`may_mask` tells the arrays of floats that are worth searching for low values."""
    found = {product: _unknown(flow, product)}
    varying = {product}
    for node in ancestors([score], [product]):
        if not varying.isdisjoint(node.args):
            varying.add(node)
        bound = None
        if isinstance(node, Const):
            is_large = node.dtype.is_float and abs(node.value) >= -LOW
            bound = Ceiling(node, is_large, is_large and math.isfinite(node.value))
        elif isinstance(node, Load) and node.dtype.is_float and may_mask(node):
            bound = Ceiling(node, True, True)
        elif isinstance(node, Apply) and node.dtype.is_float:
            bound = _applied(flow, node, [found[x] for x in node.args], varying)
        if node not in varying and not (bound and bound.masks):
            bound = Ceiling(node)
        found[node] = bound or _unknown(flow, node)
    return found[score]


def _applied(
    flow: Dataflow, node: Apply, args: list[Ceiling], varying: set[Node]
) -> Ceiling | None:
    """The bound of an op from those of its operands. `varying` nodes depend on the product."""
    op, first, last = node.op, args[0], args[-1]
    masks, is_finite = any(x.masks for x in args), any(x.has_finite_fill for x in args)
    if op in (ten.TanhOp, ten.SigmoidOp):
        return Ceiling(flow.const(1, node.dtype))
    if _is_increasing(node):
        return Ceiling(_folded(flow, node, *(x.node for x in args)), masks, is_finite)
    if not masks:
        return None
    if op is ten.SelectOp and node.args[0] not in varying:
        sides = (x.node if x.masks else _rough(flow, x.node) for x in args[1:])
        return Ceiling(flow.apply("select", node.args[0], *sides), True, is_finite)
    if op is ten.AddOp or (op is ten.SubOp and node.args[1] not in varying):
        if op is ten.SubOp:
            last = last._replace(node=flow.apply("neg", node.args[1]))
        # Beside -inf, any term will do. Beside a finite fill, its size matters.
        terms = (x.node if x.masks or is_finite else _rough(flow, x.node) for x in (first, last))
        return Ceiling(flow.apply("add", *terms), True, is_finite)
    if op in (ten.MulOp, ten.NegOp, ten.MinOp, ten.MaxOp) and node not in varying:
        return Ceiling(node, True, is_finite)  # such as (1 - m) * -1e9
    return None


def _is_increasing(node: Apply) -> bool:
    """A cast between floats, or a scaling by a positive number."""
    if node.op is ten.CastOp:
        return node.args[0].dtype.is_float
    factors = {ten.MulOp: node.args, ten.DivOp: node.args[1:]}.get(node.op, ())
    return any(isinstance(x, Const) and 0 < x.value < math.inf for x in factors)


def _folded(flow: Dataflow, like: Apply, *args: Node) -> Node:
    if not all(isinstance(x, Const) for x in args):
        return flow.apply(like.op.MNEMONIC, *args, dtype=like.dtype)
    values = [np.frombuffer(x.data, x.dtype.numpy) for x in args if isinstance(x, Const)]
    return flow.add(
        Const(like.op.evaluate(values, args[-1].dtype, like.dtype).tobytes(), like.dtype)
    )


def _rough(flow: Dataflow, node: Node) -> Node:
    return node if isinstance(node, Const) else _unknown(flow, node).node


def _unknown(flow: Dataflow, like: Node) -> Ceiling:
    if not like.dtype.is_float:
        return Ceiling(like)  # no rule takes a bound from an integer or a condition
    return Ceiling(flow.const(math.inf if like.dtype is F16 else UNKNOWN, like.dtype))
