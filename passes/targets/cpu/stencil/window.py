"""Recognizes a reduction over a sliding window, and names the roles of its axes.

    y[n, j, c] = sum(s) x[n, j + s, c] * w[s, c]         j is tiled, and s is the tap
    dw[s, c] = sum(n, j) x[n, j + s, c] * dy[n, j, c]    s is tiled, and j is the tap

Both have sums for several values of the tiled axis in registers, which share their loads of x.
"""

from __future__ import annotations

from dataclasses import dataclass

from .....dialects import ten
from .....dialects.index import Guard, Var
from .....dialects.sizes import bound, varies
from .....dialects.types import BOOL
from ....nests import Addressed, Apply, Const, Load, Nest, Node, Position, Reduce, ancestors, volume

MAX_TERMS = 1280
"""The longest sum that stays in registers. A longer one goes through shares."""
MAX_TAPS = 8
"""As many as are written out in a row, with a register for the weight of each."""


@dataclass(frozen=True)
class Term:
    """What a nest's one reduction combines. Only where the `guards` hold does it count."""

    reduction: Reduce
    value: Node
    guards: tuple[Guard, ...]

    @staticmethod
    def of(nest: Nest) -> Term | None:
        reduction = nest.foldings[0] if len(nest.foldings) == 1 else None
        if not isinstance(reduction, Reduce) or nest.is_ordered:
            return None
        (value,), guards = reduction.args, ()
        if (parts := selected(reduction, value)) and isinstance(parts[0], Position):
            value, guards = parts[1], parts[0].access.guards
        elif isinstance(value, Load) and reduction.kind == "add":
            guards = value.access.guards
        nodes = ancestors([reduction])
        if any(isinstance(node, Addressed) and node.symbols for node in nodes):
            return None
        return Term(reduction, value, guards)

    @property
    def loads(self) -> list[Load]:
        return [node for node in ancestors([self.value]) if isinstance(node, Load)]

    @property
    def factors(self) -> tuple[Node, ...] | None:
        """If this is a contraction, which may use FMAs."""
        value = self.value
        is_product = isinstance(value, Apply) and value.op is ten.MulOp and value.dtype.is_float
        return value.args if is_product and self.reduction.flops else None


def selected(reduction: Reduce, value: Node) -> tuple[Node, Node] | None:
    """The condition and the term, if `value` is a term that counts only under a condition."""
    if isinstance(value, Apply) and value.op is ten.SelectOp and value.dtype is not BOOL:
        condition, term, other = value.args
        if isinstance(other, Const) and other.value == ten.identity(reduction.kind, value.dtype):
            return condition, term
    return None


@dataclass(frozen=True)
class Roles:
    lane: Var
    tiled: Var
    tap: Var | None
    image: Load
    """The load that slides."""


def is_long(term: Term, roles: Roles) -> bool:
    """Whether few sums have many terms each, as a weight's gradient does."""
    is_gradient = roles.tap is not None and volume([roles.tap]) > max(
        volume([roles.tiled]), MAX_TAPS
    )
    return is_gradient or volume(term.reduction.over) > MAX_TERMS


def roles_of(nest: Nest, term: Term) -> Roles | None:
    over = term.reduction.over
    kept = [axis for axis in nest.axes if axis not in over]
    if any(store.axes != frozenset(kept) for store in nest.stores):
        return None
    lane = next((axis for axis in kept if _suits_lanes(nest, term, axis)), None)
    if lane is None:
        return None
    kept.remove(lane)
    for load in term.loads:
        pairs = [(a, b) for a in kept for b in over if _slide_together(load, a, b)]
        others = [each for each in term.loads if each is not load]
        is_broadcast = (
            term.factors and lane not in load.axes and any(lane in x.axes for x in others)
        )
        if not (pairs or is_broadcast):
            continue
        pairs.sort(key=lambda pair: (_step(load, pair[0]), _step(load, pair[1])))
        free = [a for a in kept if _step(load, a) and not any(a in each.axes for each in others)]
        for tiled, tap in pairs:
            if tiled in free and _step(load, tap):
                return Roles(lane, tiled, tap, load)
        if tiled := min(free, key=lambda axis: _step(load, axis), default=None):
            return Roles(lane, tiled, None, load)
    return None


def _suits_lanes(nest: Nest, term: Term, axis: Var) -> bool:
    """The channels, or where a tensor has those first, the pixels of a row."""
    is_contiguous = all(store.offset.stride(axis) == 1 for store in nest.stores)
    are_plain = all(load.offset.stride(axis) in (0, 1) for load in term.loads)
    return is_contiguous and are_plain and not varies(axis.extent)


def _step(load: Load, axis: Var) -> int:
    """How far a step along `axis` moves the load; 0 if that is not constant."""
    return bound(abs(load.offset.stride(axis) or 0))


def _slide_together(load: Load, a: Var, b: Var) -> bool:
    """Whether two axes run along the same axis of a tensor."""
    if any({a, b} <= guard.index.variables for guard in load.access.guards):
        return True
    first, second = _step(load, a), _step(load, b)
    return first < second * volume([b]) and second < first * volume([a])
