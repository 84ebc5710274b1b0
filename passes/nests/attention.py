"""The attention form: dots that give a matrix over (i, j), and dots that sum it away again.

The last four axes of such a nest are always i, j, d and e; all before them are the batch.

    forward    s = f(dot(q, k) over d)                  backward   s = f(dot(q, k) over d)
               peak = max(s) over j                                t = dot(dout, v) over e
               exps = exp(s - shift(peak))                         dq = dot(u(s, t), k) over j
               total = sum(exps) over j                            dk = dot(u(s, t), q) over i
               out = g(dot(w(exps), v) over j, total)              dv = dot(w(s), dout) over i

`shift` is the peak, or 0 where that is -inf, and `w` is linear in `exps`. A backward nest lacks
the dots that only unused gradients need, and a forward one may not store its statistics.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...dialects import ten
from ...dialects.index import Guard, Var
from .nest import Nest
from .nodes import Apply, Const, Dot, Load, Node, Position, Reduce, Store, ancestors


@dataclass(frozen=True)
class Inner:
    """A dot over `axis`, d or e, of a load along (i, axis) and one along (j, axis)."""

    dot: Dot
    axis: Var
    i_side: Load
    j_side: Load


@dataclass(frozen=True)
class Outer:
    """A dot over `summed`, i or j, of `weights` and a load along (summed, axis).

    Each of `stores` covers the batch, `kept` and `axis`, and needs no other outer dot.
    """

    dot: Dot
    summed: Var
    kept: Var
    axis: Var
    weights: Node
    operand: Load
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Softmax:
    """The reductions along a row. `stores` cover the batch and i, and need nothing but them."""

    score: Node
    peak: Reduce
    exps: Node
    total: Reduce
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Attention:
    """The parts of an attention nest. The loads of its dots have no guards and no checks.

    They may repeat along a batch axis, and need not be linear in any axis.
    """

    batch: tuple[Var, ...]
    i: Var
    j: Var
    d: Var
    e: Var
    inner: tuple[Inner, ...]
    outer: tuple[Outer, ...]
    softmax: Softmax | None
    """None in a backward nest."""
    band: Guard | None
    """low <= i - j < high. Outside it every weight is 0, and a forward score is -inf.

    The graph selects by it too, so a lowering may skip any points that lie outside.
    """


def is_attention(nest: Nest) -> bool:
    """Whether one of the nest's dots needs another."""
    dots = nest.of_type(Dot)
    return len(dots) > 1 and any(isinstance(x, Dot) for x in ancestors(dots[-1].args[:1]))


def attention_of(nest: Nest) -> Attention | str:
    """The parts of a nest that `is_attention`, or the reason why it cannot be seen so."""
    if len(nest.axes) < 4 or nest.share:
        return "one matmul needs the whole result of the other"
    *batch, i, j, d, e = nest.axes
    needs: dict[Node, frozenset[Node]] = {}  # the nearest foldings among a node's ancestors
    for node in nest.nodes:
        own = frozenset[Node]().union(*(needs[arg] for arg in node.args))
        needs[node] = frozenset([node]) if node in nest.foldings else own

    def along(node: Node, *axes: Var) -> bool:
        return node.axes.difference(batch) == set(axes)

    def is_matrix(load: Load, *axes: Var) -> bool:
        return along(load, *axes) and not load.symbols and not load.access.guards

    reductions = nest.of_type(Reduce)
    inner: list[Inner] = []
    outer: list[Outer] = []
    for dot in nest.of_type(Dot):
        (left, right), over = dot.args, dot.over[0]
        if len(dot.over) > 1 or not isinstance(right, Load):
            return "attention multiplies only what is stored"
        axis = d if d in right.axes else e
        if over == axis and isinstance(left, Load) and is_matrix(left, i, axis):
            inner.append(Inner(dot, axis, left, right))
        elif over in (i, j) and along(left, i, j):
            kept = j if over == i else i
            stores = tuple(store for store in nest.stores if dot in needs[store])
            allowed = {dot, *reductions}
            if any(s.axes != {*batch, kept, axis} or needs[s] - allowed for s in stores):
                return "the work after attention must have the shape of one of its results"
            outer.append(Outer(dot, over, kept, axis, left, right, stores))
        else:
            return "a matmul does not join attention"
        if not is_matrix(right, j if over == axis else over, axis):
            return "attention multiplies only what is stored"
    rest = tuple(s for s in nest.stores if not any(s in each.stores for each in outer))
    if any(s.axes != {*batch, i} or not reductions or needs[s] - {*reductions} for s in rest):
        return "attention stores only its results and their statistics"
    if any(needs[each.weights] - {*reductions, *(x.dot for x in inner)} for each in outer):
        return "a matmul does not join attention"
    softmax = None
    if reductions:
        softmax = _softmax(reductions, j, rest)
        if softmax is None or len(inner) > 1 or [each.summed for each in outer] != [j]:
            return "a reduction does not join attention"
        bands = {_band(softmax.score, -math.inf, i, j)}
    else:
        bands = {_band(each.weights, 0, i, j) for each in outer}
    band = bands.pop() if len(bands) == 1 else None
    return Attention(tuple(batch), i, j, d, e, tuple(inner), tuple(outer), softmax, band)


def _softmax(reductions: list[Reduce], j: Var, stores: tuple[Store, ...]) -> Softmax | None:
    if [(each.kind, each.over) for each in reductions] != [("max", (j,)), ("add", (j,))]:
        return None
    peak, total = reductions
    (score,), (exps,) = peak.args, total.args
    if not (_applies(exps, ten.ExpOp) and _applies(exps.args[0], ten.SubOp)):
        return None
    return Softmax(score, peak, exps, total, stores) if exps.args[0].args[0] is score else None


def _band(node: Node, outside: float, i: Var, j: Var) -> Guard | None:
    """The guard on i - j outside which `node` is the constant `outside`."""
    while _applies(node, ten.CastOp):
        node = node.args[0]
    if not _applies(node, ten.SelectOp):
        return None
    condition, _, other = node.args
    if not (isinstance(condition, Position) and isinstance(other, Const)):
        return None
    guards = (guard for guard in condition.access.guards if guard.index == i.index - j.index)
    return next(guards, None) if other.value == outside else None


def _applies(node: Node, op: type[ten.Elementwise]) -> bool:
    return isinstance(node, Apply) and node.op is op
