"""One element of a tensor as a dataflow graph, which the element rules of its ops build."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.index import Guard, Index, flatten
from ...dialects.types import I32, I64, DType, dtype_of, shape_of
from ..nests import Apply, Buffer, Check, Const, Dataflow, Load, Node, Position, ancestors
from .lowerings import lowering_of, output_permute
from .stored import Expression

Indices = tuple[Index, ...]
Guards = tuple[Guard, ...]


class Element(NamedTuple):
    """What an element rule is asked for. Where a guard fails, any value will do."""

    result: SSAValue
    at: Indices
    guards: Guards


class Elements(Dataflow):
    """Builds the graph of one nest. Under `guards`, an element's indices may be out of range."""

    def __init__(
        self,
        chosen: Mapping[SSAValue, Expression | None],
        buffer_of: Callable[[SSAValue], Buffer],
    ) -> None:
        super().__init__()
        self.chosen, self.buffer_of = chosen, buffer_of
        self.known: dict[tuple[SSAValue, Indices, Guards], Node] = {}
        self.barriers: set[ten.BarrierOp] = set()
        """The barriers that the graph reads through."""
        self.checks: list[Check] = []

    def element(self, value: SSAValue, at: Indices, guards: Guards = ()) -> Node:
        if 0 in shape_of(value) or any(guard.never for guard in guards):
            return self.const(0, dtype_of(value))
        if self.chosen[value] is None:
            return self.load(self.buffer_of(value), flatten(at, shape_of(value)), guards)
        if (node := self.known.get((value, at, guards))) is None:
            node = self.known[value, at, guards] = self.computed(value, at, guards)
        return node

    def computed(self, value: SSAValue, at: Indices, guards: Guards = ()) -> Node:
        """The element from its op's operands, even if `value` is stored."""
        op, outer = value.owner, self.location
        assert isinstance(op, Operation)
        self.location, pending, self.checks = op.location, self.checks, []
        node = self.with_checks(self._computed(op, Element(value, at, guards)))
        self.location, self.checks = outer, pending
        return node

    def _computed(self, op: Operation, element: Element) -> Node:
        lowering = lowering_of(op)
        if lowering.permutes:  # it wrote a permute of its result
            permute = output_permute(element.result)
            assert permute is not None
            at = tuple(element.at[axis] for axis in permute.order.data)
            return self.element(permute.result, at, element.guards)
        rule = lowering.element
        assert rule is not None, f"the result of '{op.name}' is stored"
        return rule(self, op, element)

    def guarded(self, value: SSAValue, at: Indices, own: Guards, outer: Guards, fill: Node) -> Node:
        """An element where the `own` guards hold, and `fill` elsewhere."""
        own = tuple(guard for guard in own if not guard.always)
        node = self.element(value, at, outer + own)
        fills_zero = isinstance(fill, Const) and not any(fill.data)
        if fills_zero and isinstance(node, Load) and set(own) <= set(node.access.guards):
            return node
        return self.apply("select", self.within(own), node, fill)

    def checked(self, node: Node, extent: int, mode: str) -> Index:
        """An integer that is read from data, made safe as an index below `extent`."""
        check = self.add(Check(node, extent, mode))
        self.checks += [check] if mode != "clamp" else []
        return check.symbol.index

    def with_checks(self, node: Node, others: Iterable[Node] = ()) -> Node:
        """`node`, made to need every index check so far that neither it nor `others` need.

        An index into an axis of size 1, or into a broadcast, is in no address but can be wrong.
        """
        needed = set(ancestors([node, *others])) if self.checks else ()
        for check in dict.fromkeys(self.checks):
            if check not in needed:
                node = self.apply("select", self.apply("eq", check, check), node, node)
        self.checks = []
        return node

    def as_index(self, node: Node) -> Index | None:
        """An integer as an index expression, if it is one that never overflows its type."""
        if not node.dtype.is_integer:
            return None
        index: Index | None = None
        if isinstance(node, Const):
            index = Index.of(int(node.value))
        elif isinstance(node, Position):
            index = node.offset
        elif isinstance(node, Apply) and node.op in (ten.MinOp, ten.MaxOp):
            index = self._as_clamp(node)
        elif isinstance(node, Apply) and node.op in (ten.AddOp, ten.SubOp, ten.MulOp, ten.CastOp):
            first = self.as_index(node.args[0])
            last = first if node.args[0] is node.args[-1] else first and self.as_index(node.args[1])
            if first is None or last is None:
                return None
            if node.op is ten.CastOp:
                index = first
            elif node.op is not ten.MulOp:
                index = first + last if node.op is ten.AddOp else first - last
            elif not (first.terms and last.terms):
                index = first * last.constant if first.terms else last * first.constant
        return index if index is not None and fits(index, node.dtype) else None

    def _as_clamp(self, node: Apply) -> Index | None:
        """min(max(x, 0), n) or max(min(x, n), 0), as a checked index."""
        limits: dict[object, int] = {}
        inner: Node = node
        while (
            isinstance(inner, Apply)
            and inner.op in (ten.MinOp, ten.MaxOp)
            and inner.op not in limits
        ):
            rest, limit = sorted(inner.args, key=lambda arg: isinstance(arg, Const))
            if not isinstance(limit, Const):
                return None
            limits[inner.op], inner = int(limit.value), rest
        if limits.get(ten.MaxOp) != 0 or not 0 <= limits.get(ten.MinOp, -1) < 1 << 40:
            return None
        return self.checked(inner, limits[ten.MinOp] + 1, "clamp")


def fits(index: Index, dtype: DType) -> bool:
    return dtype.lowest <= index.low and index.high <= dtype.highest


def narrowest(index: Index) -> DType:
    """i32 if it holds `index`, else i64."""
    return I32 if fits(index, I32) else I64
