"""Attention and its gradient in plain `ten` ops, which store the scores."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from ...dialects import ten
from ...dialects.types import I64, dtype_of, shape_of
from ..editing import inline, mark_recomputed
from ..flops import RECOMPUTED


@dataclass(frozen=True)
class DecomposeAttention(ModulePass):
    """Expands attention into plain ops where a length or a head size is below 2.

    With `all`, it does so everywhere.
    """

    name = "decompose-attention"
    all: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in [each for each in op.walk() if isinstance(each, ten.Attending)]:
            if self.all or each.is_degenerate:
                ops = inline(each, decomposed(each))
                if RECOMPUTED in each.attributes:
                    mark_recomputed(ops)


def decomposed(op: ten.Attending) -> Block:
    """A body that takes the op's operands, and yields its results."""
    block = Block(arg_types=op.operand_types)
    b, tensors = ten.Builder(block, op.location), block.args[: len(op.ROLES)]
    extras = dict(zip(op.extras, block.args[len(op.ROLES) :], strict=True))
    plain = PlainAttention(b, tensors[:3], replace(op.scoring, **extras))
    if isinstance(op, ten.AttentionOp):
        results = plain.forward(bool(op.zeroing))
    else:
        results = filter(None, plain.backward(*tensors[3:])[:3])
    b.insert(ten.YieldOp(*results))
    return block


class PlainAttention:
    """Writes the formulas, in f32 or wider."""

    def __init__(self, b: ten.Builder, qkv: Sequence[SSAValue], scoring: ten.Scoring) -> None:
        self.b, self.scoring, self.dtype = b, scoring, dtype_of(qkv[0])
        self.q, self.k, self.v = (b.cast(x, self.dtype.accumulator) for x in qkv)
        self.shape = (*shape_of(self.q)[:-1], shape_of(self.k)[-2])
        self.last = len(self.shape) - 1

    def forward(self, zeroing: bool) -> list[SSAValue]:
        """out, peak and total."""
        b, scores = self.b, self._scores()
        peak = b.reduce("max", scores, [self.last])
        exps = self._exps(scores, peak)
        total = b.reduce("add", exps, [self.last])
        mixed = self._product("ij,je->ie", self._dropped(exps), self.v)
        divisor = self._nonzero(total) if zeroing else total
        return [b.cast(b.div(mixed, self._along_rows(divisor, mixed)), self.dtype), peak, total]

    def backward(
        self, dout: SSAValue, peak: SSAValue, total: SSAValue, delta: SSAValue
    ) -> list[SSAValue | None]:
        """The gradients of q, k and v, then of each extra."""
        b, scoring = self.b, self.scoring
        dout, exps = b.cast(dout, self.dtype.accumulator), self._exps(self._scores(), peak)
        p = b.div(exps, self._along_rows(self._nonzero(total), exps))
        dweights = self._product("ie,je->ij", dout, self.v)
        dscores = b.mul(p, b.sub(self._dropped(dweights), self._along_rows(delta, p)))
        dscores = self._causal(dscores, 0)
        dbias = dscores if scoring.mask is None else b.select(scoring.mask, dscores, 0)
        gradients = (
            b.mul(self._product("ij,jd->id", dbias, self.k), scoring.scale),
            b.mul(self._product("ij,id->jd", dbias, self.q), scoring.scale),
            self._product("ij,ie->je", self._dropped(p), dout),
        )
        extras = {"bias": dbias}
        if scoring.mask is not None and scoring.fill is not None:
            extras["fill"] = b.select(scoring.mask, 0, dscores)
        if scoring.dropout is not None:
            extras["dropout"] = b.mul(p, dweights)
        return [*(b.cast(x, self.dtype) for x in gradients), *map(extras.get, scoring.extras)]

    def _scores(self) -> SSAValue:
        b, scoring = self.b, self.scoring
        scores = b.mul(self._product("id,jd->ij", self.q, self.k), scoring.scale)
        if scoring.bias is not None:
            scores = b.add(scores, scoring.bias)
        if scoring.mask is not None:
            scores = b.select(scoring.mask, scores, scoring.fill or -math.inf)
        return self._causal(scores, -math.inf)

    def _causal(self, x: SSAValue, fill: float) -> SSAValue:
        if not self.scoring.causal:
            return x
        i, j = (self.b.iota(self.shape, axis, I64) for axis in (self.last - 1, self.last))
        return self.b.select(self.b.apply("ge", i, j), x, fill)

    def _exps(self, scores: SSAValue, peak: SSAValue) -> SSAValue:
        b = self.b
        shift = b.select(b.apply("eq", peak, -math.inf), 0, peak)
        return b.apply("exp", b.sub(scores, self._along_rows(shift, scores)))

    def _nonzero(self, total: SSAValue) -> SSAValue:
        return self.b.select(self.b.apply("eq", total, 0), 1, total)

    def _dropped(self, x: SSAValue) -> SSAValue:
        return x if self.scoring.dropout is None else self.b.mul(x, self.scoring.dropout)

    def _along_rows(self, x: SSAValue, like: SSAValue) -> SSAValue:
        return self.b.broadcast(x, shape_of(like), range(self.last))

    def _product(self, spec: str, lhs: SSAValue, rhs: SSAValue) -> SSAValue:
        batch = string.ascii_uppercase[: self.last - 1]
        spec = batch + spec.replace(",", f",{batch}").replace(">", f">{batch}")
        return self.b.contract(spec, lhs, rhs, tf32=self.scoring.tf32)
