"""The nodes of `kern.attention` and `kern.attention_grad`, and the view that strategies lower.

The view writes the ops out in dots and reductions, and names each part:

    forward    s = f(dot(q, k) over d)                  backward   s = f(dot(q, k) over d)
               peak = max(s) over j                                t = dot(dout, v) over e
               exps = exp(s - shift(peak))                         dq = dot(u(s, t), k) over j
               total = sum(exps) over j                            dk = dot(u(s, t), q) over i
               out = dot(exps * factor, v) over j / total          dv = dot(w(s), dout) over i

`shift` is the peak, or 0 where that is -inf.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ...dialects import kern
from ...dialects.base import Int, Ints, flag, require
from ...dialects.index import Guard, Var
from ...dialects.index_syntax import Axes
from .nest import Dataflow, Nest
from .nodes import Composite, Const, Dot, Load, Node, Reduce, Result, Store, ancestors

MOST_TILES = 256
"""Along the queries or the keys. A CUDA block has one thread for each."""


class Options(NamedTuple):
    """The properties of `kern.attention` and `kern.attention_grad`."""

    band: tuple[int, int] | None = None
    tile: int | None = None
    tf32: bool = False
    zeroing: bool = False


class Attend(Composite):
    """Its arguments are the op's operands, and its roles the axes i, j, d and e."""

    def __init__(
        self, args: Sequence[Node], roles: Sequence[Var], options: Options, flops: int
    ) -> None:
        self.args, self.roles, self.options, self.flops = (*args,), (*roles,), options, flops
        self.is_forward = len(args) - bool(options.tile) == 3
        self.title = "attention" if self.is_forward else "attention_grad"
        i, j = roles[:2]
        self.dtype, self.over = args[0].dtype, (i if i in self.matrix.axes else j,)
        self.find_axes()

    @property
    def matrix(self) -> Node:
        """What the weights multiply."""
        return self.args[1 + self.is_forward]

    @property
    def live(self) -> Node | None:
        return self.args[-1] if self.options.tile else None

    @property
    def fields(self) -> tuple[Hashable, ...]:
        return self.roles, self.options, self.flops

    def axes_of(self, result: int) -> frozenset[Var]:
        return self.axes if result == 0 else self.axes.difference(self.roles[2:])

    def fault_in(self, nest: Nest) -> str | None:
        try:
            attention_in(nest)
        except VerifyException as fault:
            return str(fault)
        return None

    def write(self, operands: Sequence[SSAValue]) -> Operation:
        options = self.options
        properties: dict[str, Attribute | None] = {
            "axes": Axes(self.roles),
            "band": Ints(options.band) if options.band else None,
            "tile": Int(options.tile) if options.tile else None,
            "tf32": flag(options.tf32),
            "zeroing": flag(options.zeroing),
            "flops": Int(self.flops) if self.flops else None,
        }
        kind = kern.AttentionOp if self.is_forward else kern.AttentionGradOp
        return kind.create(
            operands=operands,
            result_types=[self.dtype.type] * (3 if self.is_forward else 1),
            properties={name: each for name, each in properties.items() if each is not None},
        )

    @staticmethod
    def read(op: kern.Attending, args: Sequence[Node]) -> Attend:
        band = (op.band.data[0], op.band.data[1]) if op.band else None
        tile = op.tile.data if op.tile else None
        options = Options(band, tile, "tf32" in op.properties, "zeroing" in op.properties)
        return Attend(args, op.axes.data, options, op.flops.data if op.flops else 0)


Composite.READERS[kern.AttentionOp] = Attend.read
Composite.READERS[kern.AttentionGradOp] = Attend.read


def exp_below(flow: Dataflow, score: Node, peak: Node) -> Node:
    """exp(score - peak), but 0 in a row of -inf."""
    is_empty = flow.apply("eq", peak, flow.const(-math.inf, peak.dtype))
    shift = flow.apply("select", is_empty, flow.const(0, peak.dtype), peak)
    return flow.apply("exp", flow.apply("sub", score, shift))


def reciprocal(flow: Dataflow, total: Node, zeroing: bool) -> Node:
    """1 / total. With `zeroing`, 1 for the total of a row of -inf."""
    zero, one = flow.const(0, total.dtype), flow.const(1, total.dtype)
    divisor = flow.apply("select", flow.apply("eq", total, zero), one, total) if zeroing else total
    return flow.apply("div", one, divisor)


class Inner(NamedTuple):
    """A dot over `axis`, d or e, of a load along (i, axis) and one along (j, axis)."""

    dot: Dot
    axis: Var
    i_side: Load
    j_side: Load


class Outer(NamedTuple):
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


class Softmax(NamedTuple):
    """The reductions along a row. `stores` cover the batch and i, and need nothing but them."""

    score: Node
    peak: Reduce
    exps: Node
    total: Reduce
    stores: tuple[Store, ...]


class Blocks(NamedTuple):
    """Block sparsity: a square of `tile` scores matters only if `live` holds at its corner."""

    live: Node
    tile: int


class Attention(NamedTuple):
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
    blocks: Blocks | None

    @property
    def stores(self) -> list[Store]:
        statistics = self.softmax.stores if self.softmax else ()
        return [*statistics, *(store for each in self.outer for store in each.stores)]


def is_attention(nest: Nest) -> bool:
    return isinstance(nest.composite, Attend)


def attention_in(nest: Nest) -> Attention:
    """The view. Raises `VerifyException` for a nest, written or merged, that has none."""
    ops = nest.of_type(Attend)
    require(ops, "the nest is not attention")
    first, (i, j, d, e) = ops[0], ops[0].roles
    shared = {(op.roles, op.options, op.live, op.is_forward) for op in ops}
    require(len(shared) == 1 and not (first.is_forward and ops[1:]), "it holds two attentions")
    dots = nest.of_type(Dot)
    require(len(ops) + len(dots) == len(nest.foldings), "a reduction does not join attention")
    require(not nest.share and not nest.is_ordered, "attention cannot be split or scattered")
    batch = tuple(axis for axis in nest.axes if axis not in first.roles)

    def matrix(node: Node, *axes: Var) -> Load:
        if not isinstance(node, Load) or node.symbols or node.access.guards:
            raise VerifyException("attention multiplies only what is stored")
        fits = node.axes.difference(batch) == set(axes)
        require(fits, f"an operand of attention must vary along {axes}")
        return node

    inner: list[Inner] = []
    for dot in dots:
        require(dot.over in ((d,), (e,)), "a matmul does not join attention")
        (axis,), (left, right) = dot.over, dot.args
        inner.append(Inner(dot, axis, matrix(left, i, axis), matrix(right, j, axis)))
    for op in ops:
        before = ancestors(op.args[: 1 + op.is_forward], dots)
        is_plain = all(node.axes.isdisjoint((d, e)) for node in before)
        require(
            is_plain and not any(isinstance(x, Attend) for x in before), "its scores are no matrix"
        )
        require(not set(dots).isdisjoint(ancestors(op.args[:1])), "its scores need a 'kern.dot'")
    require(not first.is_forward or len(dots) == 1, "a matmul does not join attention")

    flow = Dataflow()
    written = {op: _written_out(flow, op) for op in ops}
    results: dict[Node, Node] = {
        x: written[cast(Attend, x.args[0])][1][x.number] for x in nest.of_type(Result)
    }
    after = ancestors(nest.stores, results)
    require(set(dots).isdisjoint(after), "attention does not store its scores")
    copies = flow.copy(after, {}, given=results)
    pending = [cast(Store, copies[store]) for store in nest.stores]
    outer: list[Outer] = []
    for op, (dot, _) in written.items():
        (summed,), axis = op.over, d if d in op.matrix.axes else e
        kept = j if summed == i else i
        own = [store for store in pending if dot in ancestors([store])]
        others = {each for each, _ in written.values() if each is not dot}
        fits = all(store.axes == {*batch, kept, axis} for store in own)
        is_alone = others.isdisjoint(ancestors(own))
        require(fits and is_alone, "the work after attention must have the shape of one result")
        operand = matrix(op.matrix, summed, axis)
        outer.append(Outer(dot, summed, kept, axis, dot.args[0], operand, tuple(own)))
        pending = [store for store in pending if store not in own]
    is_by_row = all(first.is_forward and store.axes == {*batch, i} for store in pending)
    require(is_by_row, "attention stores only its results and their statistics")

    softmax = None
    if first.is_forward:
        require(first.over == (j,), "the values must vary along the keys")
        peak, total = (cast(Reduce, each) for each in written[first][1][1:])
        softmax = Softmax(first.args[0], peak, total.args[0], total, tuple(pending))
    band = first.options.band and Guard(
        first.options.band[0], i.index - j.index, first.options.band[1]
    )
    blocks = None
    if first.live and (tile := first.options.tile):
        require(max(i.high, j.high) < MOST_TILES * tile, "it has too many tiles in a row")
        is_known = set(nest.foldings).isdisjoint(ancestors([first.live]))
        require(
            is_known and first.live.axes.isdisjoint((d, e)), "'blocks' must follow from i and j"
        )
        blocks = Blocks(first.live, tile)
    return Attention(batch, i, j, d, e, tuple(inner), tuple(outer), softmax, band, blocks)


def _written_out(flow: Dataflow, op: Attend) -> tuple[Dot, list[Node]]:
    """The op's outer dot, and its results."""
    flow.location = op.location

    def mixed(weights: Node) -> Dot:
        weights = flow.cast(weights, op.matrix.dtype)
        return flow.add(Dot(weights, op.matrix, op.over, op.flops, op.options.tf32))

    if not op.is_forward:
        return (dot := mixed(op.args[0])), [dot]
    score, factor = op.args[:2]
    peak = flow.add(Reduce("max", score, op.over))
    exps = exp_below(flow, score, peak)
    total = flow.add(Reduce("add", exps, op.over))
    is_one = isinstance(factor, Const) and factor.value == 1
    dot = mixed(exps if is_one else flow.apply("mul", exps, factor))
    return dot, [flow.apply("mul", dot, reciprocal(flow, total, op.options.zeroing)), peak, total]
