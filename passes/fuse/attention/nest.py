"""The nests of attention and of its gradient."""

from __future__ import annotations

from typing import cast

from xdsl.ir import SSAValue

from ....dialects import ten
from ....dialects.diagnostics import CompileError
from ....dialects.index import Var, flatten
from ....dialects.sizes import bound
from ....dialects.types import BOOL, dtype_of, shape_of
from ...nests import Apply, Dot, Nest, Node, Result, Store, ancestors
from ...nests.attention import Attend, Options, exp_below, reciprocal
from ..lowerings import nest_rule, output_permute
from ..nest_builder import NestBuilder, indices_of
from .operands import source_of, transposed_arrays
from .region import Scores
from .sparsity import Sparsity


@nest_rule(
    ten.AttentionOp,
    ten.AttentionGradOp,
    in_memory=lambda op: [*map(source_of, op.tensors), *transposed_arrays(op)],
    permutes=True,
)
def attention_nests(b: NestBuilder, op: ten.Attending) -> list[Nest]:
    """Those of the block mask, if any, and then one over the batch and the axes i, j, d and e."""
    if op.is_degenerate:
        problem = f"'{op.name}' has a length or head size below 2"
        raise CompileError(op, problem, hint="run decompose-attention first")
    writer = _Writer(b, op)
    stores = writer.forward() if isinstance(op, ten.AttentionOp) else writer.backward()
    batch = (axis for axis in writer.batch if axis.high)
    return [*writer.sparsity.nests, Nest((*batch, *writer.roles), tuple(stores))]


class _Writer:
    def __init__(self, b: NestBuilder, op: ten.Attending) -> None:
        self.b, self.op, self.wide = b, op, dtype_of(op.operands[0]).accumulator
        self.batch = [Var(f"b{n}", extent) for n, extent in enumerate(op.score_shape[:-2])]
        i, j, d, e = self.roles = tuple(map(Var, "ijde", (*op.score_shape[-2:], *op.widths)))
        q, k, v = op.operands[:3]
        self.q, self.k, self.v = self._at(q, i, d), self._at(k, j, d), self._at(v, j, e)
        self.sparsity = Sparsity(b, op, (*self.batch, i, j))
        self.scores = Scores(b, op, indices_of((*self.batch, i, j)))
        self.score = self._output(0, self._scaled(self._dot(self.q, self.k, d)))
        self.factor = self.scores.factor()

    def forward(self) -> list[Store]:
        b, (i, _, _, e) = self.b, self.roles
        factor = self.factor or b.const(1, self.wide)
        attend = self._attend(self.scores.causal(self.score), factor, self.v, width=e)
        out, *statistics = self.op.results
        return [self._store(out, b.add(Result(attend, 0)), i, e)] + [
            self._store(result, b.add(Result(attend, number)), i)
            for number, result in enumerate(statistics, 1)
            if result.first_use is not None
        ]

    def backward(self) -> list[Store]:
        b, (i, j, d, e), causal = self.b, self.roles, self.scores.causal
        dout = self._at(self.op.operands[3], i, e)
        peak, total, delta = (self._at(value, i) for value in self.op.tensors[4:])
        p = b.apply("mul", exp_below(b, self.score, peak), reciprocal(b, total, zeroing=True))
        dweights = self._dropped(self._dot(dout, self.v, e))
        ds = causal(self._output(1, b.apply("mul", p, b.apply("sub", dweights, delta))), 0)

        def gradient(weights: Node, operand: Node, width: Var) -> Node:
            return b.add(Result(self._attend(weights, operand, width=width), 0))

        dq, dk, dv = self.op.results
        stores = [
            self._store(dq, self._scaled(gradient(ds, self.k, d)), i, d),
            self._store(dk, self._scaled(gradient(ds, self.q, d)), j, d),
            self._store(dv, gradient(causal(self._dropped(p), 0), dout, e), j, e),
        ]
        used = [s for s, result in zip(stores, self.op.results, strict=True) if result.first_use]
        return used or stores

    def _output(self, number: int, input: Node) -> Node:
        """An output of the region. It reads its input in any case, to keep the nest's form."""
        node = self.scores.output(number, input)
        if input in ancestors([node]):
            return node
        return self.b.add(Apply(ten.SelectOp, (self.b.const(True, BOOL), node, input), node.dtype))

    def _attend(self, *args: Node, width: Var) -> Attend:
        op, live = self.op, self.sparsity.live
        tile = self.sparsity.tile if live else None
        options = Options(self.sparsity.band, tile, bool(op.tf32), "zeroing" in op.properties)
        operands = (*args, live) if live else args
        return self.b.add(Attend(operands, self.roles, options, self._flops(width)))

    def _dropped(self, node: Node) -> Node:
        return node if self.factor is None else self.b.apply("mul", node, self.factor)

    def _scaled(self, node: Node) -> Node:
        scale = self.op.scale.data
        return node if scale == 1 else self.b.apply("mul", node, self.b.const(scale, self.wide))

    def _dot(self, lhs: Node, rhs: Node, over: Var) -> Node:
        return self.b.add(Dot(lhs, rhs, (over,), self._flops(over), bool(self.op.tf32)))

    def _flops(self, width: Var) -> int:
        return 2 * self.op.points * bound(width.extent)

    def _at(self, value: SSAValue, *axes: Var) -> Node:
        return self.b.element(value, indices_of((*self.batch, *axes)))

    def _store(self, result: SSAValue, node: Node, *axes: Var) -> Store:
        """Into the result's own memory, or into that of the permute that stands for it."""
        b, at = self.b, [axis.index for axis in (*self.batch, *axes)]
        if b.chosen[result] is not None:
            permute = cast(ten.PermuteOp, output_permute(result))
            result, at = permute.result, [at[axis] for axis in permute.order.data]
        offset = flatten(at, shape_of(result))
        return b.store(b.buffer_of(result), offset, b.cast(node, dtype_of(result)))
