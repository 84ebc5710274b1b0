"""The nests of attention and of its gradient, and the little that may join them."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import cast

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.diagnostics import CompileError
from ...dialects.index import Guard, Var, flatten
from ...dialects.types import dtype_of, shape_of
from ..nests import Apply, Buffer, Dataflow, Dot, Nest, Node, Reduce, Store, volume
from ..nests.attention import attention_of
from .elements import Elements
from .operands import output_permute


def attention_nest(flow: Elements, op: ten.Attending) -> Nest:
    if op.is_degenerate:
        problem = f"'{op.name}' has a length or head size below 2"
        raise CompileError(op, problem, hint="run decompose-attention first")
    flow.location = op.location
    writer = _Writer(flow, op)
    stores = writer.forward() if isinstance(op, ten.AttentionOp) else writer.backward()
    batch = (axis for axis in writer.batch if axis.extent > 1)
    return Nest((*batch, writer.i, writer.j, writer.d, writer.e), tuple(stores))


class _Writer:
    def __init__(self, flow: Elements, op: ten.Attending) -> None:
        self.flow, self.op = flow, op
        self.dtype = dtype_of(op.operands[0])
        self.batch = [Var(f"b{n}", extent) for n, extent in enumerate(op.score_shape[:-2])]
        i, j, d, e = map(Var, "ijde", (*op.score_shape[-2:], *op.widths))
        self.i, self.j, self.d, self.e = i, j, d, e
        q, k, v = op.operands[:3]
        self.q, self.k, self.v = self._at(q, i, d), self._at(k, j, d), self._at(v, j, e)
        self.extras = {name: self._at(value, i, j) for name, value in op.extras.items()}

    def forward(self) -> list[Store]:
        flow, i, j = self.flow, self.i, self.j
        score = self._causal(self._score(), -math.inf)
        peak = flow.add(Reduce("max", score, (j,)))
        exps = self._exps(score, peak)
        total = flow.add(Reduce("add", exps, (j,)))
        mixed = self._dot(self._dropped(exps), self.v, j, self.e)
        divisor = self._nonzero(total) if "zeroing" in self.op.properties else total
        out, *statistics = self.op.results
        scaled = flow.apply("mul", mixed, flow.apply("div", self._number(1), divisor))
        return [self._store(out, scaled, i, self.e)] + [
            self._store(result, node, i)
            for result, node in zip(statistics, (peak, total), strict=True)
            if result.first_use is not None
        ]

    def backward(self) -> list[Store]:
        flow, i, j, d, e = self.flow, self.i, self.j, self.d, self.e
        dout = self._at(self.op.operands[3], i, e)
        peak, total, delta = (self._at(value, i) for value in self.op.tensors[4:])
        inverse = flow.apply("div", self._number(1), self._nonzero(total))
        p = flow.apply("mul", self._exps(self._score(), peak), inverse)
        dweights = self._dropped(self._dot(dout, self.v, e, e))
        ds = self._causal(self._masked(flow.apply("mul", p, flow.apply("sub", dweights, delta))), 0)
        dq, dk, dv = self.op.results
        stores = [
            self._store(dq, self._scaled(self._dot(ds, self.k, j, d)), i, d),
            self._store(dk, self._scaled(self._dot(ds, self.q, i, d)), j, d),
            self._store(dv, self._dot(self._causal(self._dropped(p), 0), dout, i, e), j, e),
        ]
        used = [s for s, result in zip(stores, self.op.results, strict=True) if result.first_use]
        return used or stores

    def _score(self) -> Node:
        score = self._scaled(self._dot(self.q, self.k, self.d, self.d))
        if "bias" in self.extras:
            score = self.flow.apply("add", score, self.extras["bias"])
        if "mask" not in self.extras:
            return score
        fill = self.extras.get("fill") or self._number(-math.inf)
        return self._select(self.extras["mask"], score, fill)

    def _masked(self, node: Node) -> Node:
        mask = self.extras.get("mask")
        return node if mask is None else self._select(mask, node, self._number(0))

    def _causal(self, node: Node, outside: float) -> Node:
        if not self.op.causal:
            return node
        seen = self.flow.within([Guard(0, self.i.index - self.j.index, self.i.extent)])
        return self._select(seen, node, self._number(outside))

    def _exps(self, score: Node, peak: Node) -> Node:
        flow = self.flow
        is_empty = flow.apply("eq", peak, self._number(-math.inf))
        shift = self._select(is_empty, self._number(0), peak)
        return flow.apply("exp", flow.apply("sub", score, shift))

    def _nonzero(self, total: Node) -> Node:
        return self._select(self.flow.apply("eq", total, self._number(0)), self._number(1), total)

    def _dropped(self, node: Node) -> Node:
        dropout = self.extras.get("dropout")
        return node if dropout is None else self.flow.apply("mul", node, dropout)

    def _scaled(self, node: Node) -> Node:
        scale = self.op.scale.data
        return node if scale == 1 else self.flow.apply("mul", node, self._number(scale))

    def _select(self, condition: Node, x: Node, y: Node) -> Node:
        """Unlike the flow's own, it keeps both sides of a constant mask, and so the nest's form."""
        return self.flow.add(Apply(ten.SelectOp, (condition, x, y), x.dtype))

    def _number(self, value: float) -> Node:
        return self.flow.const(value, self.dtype.accumulator)

    def _dot(self, lhs: Node, rhs: Node, over: Var, width: Var) -> Node:
        flops = 2 * math.prod(self.op.score_shape) * width.extent
        lhs = self.flow.cast(lhs, self.dtype)
        return self.flow.add(Dot(lhs, rhs, (over,), flops, bool(self.op.tf32)))

    def _at(self, value: SSAValue, *axes: Var) -> Node:
        return self.flow.element(value, tuple(axis.index for axis in (*self.batch, *axes)))

    def _store(self, result: SSAValue, node: Node, *axes: Var) -> Store:
        """Into the result's own memory, or into that of the permute that stands for it."""
        flow, at = self.flow, [axis.index for axis in (*self.batch, *axes)]
        if flow.chosen[result] is not None:
            permute = cast(ten.PermuteOp, output_permute(result))
            result, at = permute.result, [at[axis] for axis in permute.order.data]
        offset = flatten(at, shape_of(result))
        return flow.store(flow.buffer_of(result), offset, flow.cast(node, dtype_of(result)))


def with_epilogue(attention: Nest, after: Nest, dead: Container[Buffer]) -> Nest | str:
    """Attention that also does the elementwise work `after` on one of its results."""
    written = {store.buffer for store in attention.stores}
    loads = [load for load in after.loads if load.buffer in written]
    if len(loads) != 1 or after.foldings or after.is_ordered:
        return "attention joins only elementwise work on one of its results"
    (load,) = loads
    store = next(store for store in attention.stores if store.buffer is load.buffer)
    strides = {axis: load.offset.stride(axis) or 0 for axis in after.axes}
    whole = volume(after.axes) == volume(store.axes) == load.buffer.count
    if not whole or load.access.guards or load.symbols or not _is_dense(strides):
        return "it does not read each element of attention's result once"
    point = {axis: store.offset // stride % axis.extent for axis, stride in strides.items()}
    flow = Dataflow()
    flow.copy(attention.nodes, {})
    nodes = [node for node in after.nodes if node is not load]
    copies = flow.copy(nodes, point, given={load: store.value})
    added = [cast(Store, copies[each]) for each in after.stores]
    if any(each.offset.stride(axis) is None for each in added for axis in attention.axes[-4:]):
        return "it would scatter attention's result"
    kept = (each for each in attention.stores if each.buffer not in dead)
    nest = Nest(attention.axes, (*kept, *added))
    return view if isinstance(view := attention_of(nest), str) else nest


def _is_dense(strides: dict[Var, int]) -> bool:
    """Whether the strides are those of the axes in some row-major order."""
    expected = 1
    for axis in sorted(strides, key=strides.__getitem__):
        if strides[axis] != expected:
            return False
        expected *= axis.extent
    return True
