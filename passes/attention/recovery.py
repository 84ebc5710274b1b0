"""The `recover-attention` pass: from matmul, softmax and matmul to `ten.attention`.

Whatever scales, shifts and masks the scores is folded, step by step, into one normal form:

    select(mask, scale * product + bias, fill) * c
        = select(mask, scale * c * product + bias * c, fill * c)

Masks keep their own fill, so that a row in which all is masked gives what it gave before.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import grad, ten
from ...dialects.index import ZERO, Var
from ...dialects.types import F32, DType, dtype_of, shape_of
from .. import editing
from ..virtual import virtual_values
from .constants import Diagonals, number_of
from .labels import MOVES, Labels, arranged, numbered
from .pattern import D, E, Labelled, Pattern, Step, factor_of, pattern_around, unrepeated
from .softmax import softmax_of

NEGLIGIBLE = -1e8
"""A score this low has no weight beside one that is not masked."""


@dataclass(frozen=True)
class RecoverAttention(ModulePass):
    """Finds attention in plain matmul-softmax-matmul code, so that its scores are never stored.

    It runs before `autodiff`, and only where nothing else uses the scores or the weights.
    """

    name = "recover-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ruled = {each.function.string_value() for each in op.ops if isinstance(each, grad.RuleOp)}
        functions = editing.defined_functions(op)
        plain = {f.sym_name.data: f.body.block for f in functions if f.sym_name.data not in ruled}
        for function in functions:
            _recover(function.body.block, plain)


def _recover(block: Block, functions: Mapping[str, Block]) -> bool:
    """Whether it found any."""
    found = False
    for op in block.ops:
        for inner in editing.inner_blocks(op):
            if _recover(inner, functions):
                _drop_unused_operands(op)
                found = True
    softmaxes = [each for op in block.ops if (each := softmax_of(op, functions)) is not None]
    if softmaxes:
        editing.erase_dead(block)
    for softmax in softmaxes:
        # An earlier rewrite may have replaced its input, or taken it as its own.
        last = softmax.ops[0]
        again = softmax_of(last, functions) if last.parent is block else None
        pattern = again and pattern_around(again)
        if pattern is not None and _Rewrite.is_possible(pattern):
            editing.replace(pattern.second, [_Rewrite(pattern).result()])
            for each in (*(step.op for step in reversed(pattern.weighing)), last):
                editing.erase(each)
            found = True
    if found:
        editing.erase_dead(block)
    return found


def _drop_unused_operands(op: Operation) -> None:
    """A mask that has become the causal flag need no longer be made and passed in."""
    if not isinstance(op, ten.ScanOp | grad.CheckpointOp):
        return
    block = op.regions[0].block
    unused = op.split(block.args)[2] if isinstance(op, ten.ScanOp) else block.args
    for position in reversed([block.args.index(x) for x in unused if x.first_use is None]):  # pyright: ignore[reportArgumentType]
        block.erase_arg(block.args[position])
        op.operands = [x for n, x in enumerate(op.operands) if n != position]


class _Rewrite:
    """Writes the op, with the axes (batch..., i, j), before the second product."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.b = pattern, ten.Builder(pattern.second)
        i, j, scores = pattern.i, pattern.softmax.axis, pattern.softmax.input
        self.batch = [label for label in numbered(scores) if label not in (i, j)]
        self.labels: Labels = (*self.batch, i, j)
        self.extents: dict[int | None, int] = {None: 1}
        for x in (pattern.q, pattern.k, pattern.v):
            self.extents |= zip(x.labels, shape_of(x.value), strict=True)
        self.scoring = ten.Scoring(tf32=bool(pattern.first.tf32 and pattern.second.tf32))
        q, k = (self._unscaled(x) for x in (pattern.q, pattern.k))
        self.dtype = _joined(q.value, k.value, pattern.v.value)
        self.wide = self.dtype.accumulator
        self.q, self.k, self.v = (
            self._arranged(x, (*self.batch, *axes), self.dtype)
            for x, axes in ((q, (i, D)), (k, (j, D)), (pattern.v, (j, E)))
        )

    @staticmethod
    def is_possible(pattern: Pattern) -> bool:
        """A factor of the scores that is known only at run time must be one of the queries."""
        return all(
            factor_of(step.op, step.position) is not None
            or pattern.softmax.axis not in unrepeated(step.others[0]).labels
            for step in pattern.scoring
            if isinstance(step.op, ten.MulOp | ten.DivOp)
        )

    def result(self) -> SSAValue:
        b, pattern = self.b, self.pattern
        for number, step in enumerate(pattern.scoring):
            if not self._absorb_causal(
                step, pattern.scoring[:number], pattern.scoring[number + 1 :]
            ):
                self._score(step)
        kept = self._weigh()
        scoring = replace(self.scoring, tf32=self.scoring.tf32 and self.dtype is F32)
        op = ten.AttentionOp(self.q, self.k, self.v, scoring, pattern.softmax.zeroing)
        out = b.insert(op).results[0]
        fill = scoring.fill and number_of(scoring.fill)
        can_be_nan = scoring.bias or (scoring.mask and not (fill and math.isfinite(fill)))
        is_random = any(isinstance(x.owner, ten.ThreefryOp) for x in virtual_values([op]))
        if kept is not None and can_be_nan and not is_random:
            # select(kept, weights, 0) clears even the NaN of a row of -inf.
            rows = range(len(self.labels) - 1)
            any_kept = b.broadcast(b.reduce("max", kept, [len(rows)]), shape_of(out), rows)
            out = b.select(any_kept, out, 0)
        labelled = Labelled(out, (*self.batch, pattern.i, E))
        return self._arranged(labelled, pattern.out.labels, dtype_of(pattern.out.value))

    def _unscaled(self, x: Labelled) -> Labelled:
        """Takes a constant factor of q or k into the scale."""
        value = x.value
        while value.has_one_use() and isinstance(op := _uncast(value).owner, ten.MulOp | ten.DivOp):
            positions = (0, 1) if isinstance(op, ten.MulOp) else (0,)
            factors = [(n, factor) for n in positions if (factor := factor_of(op, n))]
            if not factors:
                break
            scaled = op.operands[factors[0][0]]
            if op.result is not value:  # 16-bit floats are scaled in f32
                scaled = _uncast(scaled)
            if dtype_of(scaled) is not dtype_of(value):
                break
            value = scaled
            self.scoring = replace(self.scoring, scale=self.scoring.scale * factors[0][1])
        return Labelled(value, x.labels)

    def _score(self, step: Step) -> None:
        b, op, s = self.b, step.op, self.scoring
        if isinstance(op, ten.SelectOp):
            seen, fill = self._seen(step), self._extra(step.others[1])
            fill = None if number_of(fill) == -math.inf else fill
            if s.mask is not None and (fill or s.fill):
                fill = b.select(seen, s.fill or self._minus_infinity(), fill or -math.inf)
            mask = seen if s.mask is None else b.apply("and", s.mask, seen)
            self.scoring = replace(s, mask=mask, fill=fill)
        elif isinstance(op, ten.AddOp | ten.SubOp):
            term = self._extra(step.others[0])
            term = b.apply("neg", term) if isinstance(op, ten.SubOp) else term
            bias = term if s.bias is None else b.add(s.bias, term)
            self.scoring = replace(s, bias=bias, fill=s.fill and b.add(s.fill, term))
        elif isinstance(op, ten.MulOp | ten.DivOp):
            self._scale(op, step)
        elif isinstance(op, ten.CastOp) and s.fill is not None:
            self.scoring = replace(s, fill=b.cast(b.cast(s.fill, dtype_of(op.result)), self.wide))

    def _scale(self, op: ten.Elementwise, step: Step) -> None:
        b, s, factor = self.b, self.scoring, factor_of(op, step.position)
        if factor is None:
            per_query = unrepeated(step.others[0])
            wide = self._arranged(per_query, (*self.labels[:-1], D), self.wide)
            self.q = b.cast(b.apply(op.MNEMONIC, b.cast(self.q, self.wide), wide), self.dtype)
        fill = s.fill
        if s.mask is not None and fill is None and (factor or 0) <= 0:
            fill = self._minus_infinity()
        bias, fill = (
            x and b.apply(op.MNEMONIC, x, self._extra(step.others[0])) for x in (s.bias, fill)
        )
        self.scoring = replace(s, scale=s.scale * (factor or 1), bias=bias, fill=fill)

    def _absorb_causal(self, step: Step, before: list[Step], after: list[Step]) -> bool:
        """Sets the flag if `step` leaves no weight above the diagonal. True if it does no more."""
        is_mask = isinstance(step.op, ten.SelectOp)
        if not (is_mask or isinstance(step.op, ten.AddOp)):
            return False
        i, j = (Var(name, self.extents[x]) for name, x in zip("ij", self.labels[-2:], strict=True))
        axes = {x: Var(f"b{x}", self.extents[x]).index for x in self.batch}
        axes |= {None: ZERO, self.labels[-2]: i.index, self.labels[-1]: j.index}
        diagonals = Diagonals(step.others[0].value, [axes[x] for x in step.labels], i, j)
        values, below = diagonals.values, diagonals.differences >= 0
        if is_mask:
            hidden = (
                number_of(step.others[1].value) if diagonals.is_causal(step.position == 1) else 0
            )
            is_whole = values is not None and (values[below] == (step.position == 1)).all()
        elif values is None:
            return False
        else:
            hidden, is_whole = float(values[~below].max()), not values[below].any()
        for later in after:
            if isinstance(later.op, ten.MulOp | ten.DivOp):
                hidden = (hidden or 0) * max(factor_of(later.op, later.position) or 0, 0)
            elif isinstance(later.op, ten.SelectOp):
                hidden = hidden if number_of(later.others[1].value) == -math.inf else 0
        # Beside another mask, a finite fill can be all that a row has.
        masks = (ten.SelectOp, ten.AddOp, ten.SubOp)
        is_alone = is_whole and not any(isinstance(each.op, masks) for each in before + after)
        if hidden != -math.inf and not (is_alone and (hidden or 0) <= NEGLIGIBLE):
            return False
        self.scoring = replace(self.scoring, causal=True)
        return bool(is_whole)

    def _weigh(self) -> SSAValue | None:
        """Sets the multiplier of the weights, and returns where selects keep them."""
        b, multiplier, kept = self.b, None, None
        for step in self.pattern.weighing:
            if not step.others:
                continue
            multiplier = multiplier or b.full([self.extents[x] for x in self.labels], 1, self.wide)
            if isinstance(step.op, ten.SelectOp):
                seen = self._seen(step)
                multiplier = b.select(seen, multiplier, 0)
                kept = seen if kept is None else b.apply("and", kept, seen)
            else:
                mnemonic = "mul" if isinstance(step.op, ten.MulOp) else "div"
                multiplier = b.apply(mnemonic, multiplier, self._extra(step.others[0]))
        self.scoring = replace(self.scoring, dropout=multiplier)
        return kept

    def _seen(self, select: Step) -> SSAValue:
        """Where a select passes the scores or the weights on."""
        condition = arranged(
            self.b, select.op.operands[0], select.labels, self.labels, self.extents
        )
        return condition if select.position == 1 else self.b.apply("not", condition)

    def _minus_infinity(self) -> SSAValue:
        return self.b.full([self.extents[x] for x in self.labels], -math.inf, self.wide)

    def _extra(self, x: Labelled) -> SSAValue:
        return self._arranged(x, self.labels, self.wide)

    def _arranged(self, x: Labelled, labels: Labels, dtype: DType) -> SSAValue:
        return self.b.cast(arranged(self.b, x.value, x.labels, labels, self.extents), dtype)


def _uncast(value: SSAValue) -> SSAValue:
    return value.owner.inputs[0] if isinstance(value.owner, ten.CastOp) else value


def _joined(q: SSAValue, k: SSAValue, v: SSAValue) -> DType:
    """The type of the operands: v's if q and k were only cast from it, or else the widest."""
    if _first_type(q) is _first_type(k) is dtype_of(v) or dtype_of(q) is dtype_of(v):
        return dtype_of(v)
    return max(F32, dtype_of(q), dtype_of(v), key=lambda dtype: dtype.bytes)


def _first_type(value: SSAValue) -> DType:
    while isinstance(op := value.owner, MOVES):
        value = op.input
    return dtype_of(op.operands[0] if isinstance(op, ten.CastOp) else value)
