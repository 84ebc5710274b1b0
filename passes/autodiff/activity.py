"""Activity analysis: the values that vary, differentiably, with those of a request."""

from collections.abc import Iterable

from xdsl.ir import Operation, SSAValue

from ...dialects.interfaces import Forwarding, HasRegionFlow, ZeroGradient, has_trait
from ...dialects.types import dtype_of


def active_values(ops: Iterable[Operation], wrt: Iterable[SSAValue]) -> set[SSAValue]:
    """It includes the values inside the bodies of `ops` that are active in some run."""
    active = set(wrt)
    _spread(ops, active)
    return active


def _spread(ops: Iterable[Operation], active: set[SSAValue]) -> None:
    for op in ops:
        if active.isdisjoint(op.operands) or has_trait(op, ZeroGradient):
            continue
        if op.regions and isinstance(op, HasRegionFlow):
            _spread_through(op, active)
        elif isinstance(op, Forwarding):
            active.update(y for x, y in zip(op.operands, op.results, strict=True) if x in active)
        else:
            active.update(y for y in op.results if dtype_of(y).is_float)


def _spread_through(op: HasRegionFlow, active: set[SSAValue]) -> None:
    """To a fixed point: in a loop, a carry may become active only after some steps."""
    flows = [flow for flow in op.flows if dtype_of(flow.target).is_float]
    while grown := {target for source, target in flows if source in active} - active:
        active |= grown
        for block, _ in op.bodies:
            if not grown.isdisjoint(block.args):
                _spread(block.ops, active)
