"""Gradients of attention."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import Block, SSAValue

from ...dialects import ten
from ...dialects.sizes import bound
from ...dialects.types import I64, dtype_of, shape_of, tensor
from ..attention.decomposition import PlainAttention, decomposed
from ..editing import copy_body, erase_dead
from ..rounding import ceil_div
from .sweep import Backward, Cotangents, pullback

FEWEST_ROWS, MOST_ROWS = 8, 64
"""Queries in a chunk. With the most, its scores are about as large as the keys."""
FEWEST_CHUNKS = 8


@pullback(ten.AttentionOp)
def attention_pullback(
    b: Backward,
    op: ten.AttentionOp,
    dout: SSAValue | None,
    dpeak: SSAValue | None,
    dtotal: SSAValue | None,
) -> Cotangents:
    """dq, dk, dv = attention_grad(...), with delta = rowsum(dout * out) - dtotal * total"""
    if dout is None and dtotal is None:
        return [None] * len(op.operands)
    out, peak, total = op.results
    dout = dout or b.full_like(out, 0)
    delta = b.reduce("add", b.chain(b.widen(dout), b.widen(out)), [len(shape_of(total))])
    if dtotal is not None:
        delta = b.sub(delta, b.chain(dtotal, total))
    by_row, region = [dout, peak, total, delta], op.score_region
    scoring = replace(op.scoring, region=region and _with_cotangent(b, region))
    gradient = b.insert(ten.AttentionGradOp([*op.tensors, *by_row], scoring))
    return [*gradient.results, *_array_gradients(b, op, by_row)]


@pullback(ten.AttentionGradOp)
def attention_grad_pullback(
    b: Backward, op: ten.AttentionGradOp, *dys: SSAValue | None
) -> Cotangents:
    """Higher derivatives of attention store its scores."""
    return b.through(decomposed(op), op.operands, dys, [b.wants(x) for x in op.operands])


def _with_cotangent(b: Backward, region: ten.ScoreRegion) -> ten.ScoreRegion:
    """s -> score, factor  =>  s, dscore -> score, ds, factor"""
    block = Block(arg_types=[region.inputs[0].type, *region.block.arg_types])
    s, dscore, *others = block.args
    for new, old in zip((s, *others), region.block.args, strict=True):
        new.name_hint = old.name_hint
    inner = Backward(b.program, block, b.location)
    ops, (score, *factor) = copy_body(inner, region.block, [s, *others])
    (ds,) = inner.or_zeros(inner.pull_back(ops, [(score, dscore)], [s]), [s])
    inner.insert(ten.YieldOp(score, ds, *factor))
    erase_dead(block)
    return replace(region, block=block)


def _array_gradients(b: Backward, op: ten.AttentionOp, by_row: Sequence[SSAValue]) -> Cotangents:
    """Those of the arrays that the region reads, by a loop over chunks of the queries.

    Each step computes its scores again in plain ops, pulls back through the region, and adds to
    the carries. So the order of every sum is fixed, and only one chunk's scores exist at a time.
    """
    wanted = [at for at, x in enumerate(op.arrays) if b.wants(x)]
    if not wanted or 0 in op.score_shape:
        return [None] * len(op.arrays)
    queries, axis = op.score_shape[-2], len(op.score_shape) - 2
    most = bound(queries)
    size = min(most, max(FEWEST_ROWS, min(MOST_ROWS, ceil_div(most, FEWEST_CHUNKS))))
    steps = ceil_div(queries, size)
    arrays = [b.widen(x) if at in wanted else x for at, x in enumerate(op.arrays)]
    starts = [b.full_like(arrays[at], 0) for at in wanted]
    fixed = [*op.tensors, *by_row, *arrays]
    body = Block(
        arg_types=[*(x.type for x in starts), tensor([size], I64), *(x.type for x in fixed)]
    )
    sums = body.args[: len(wanted)]
    positions, q, k, v, dout, peak, total, delta, *parameters = body.args[len(wanted) :]
    inner = Backward(b.program, body, b.location)
    # Without the barrier, `optimize-loops` may compute the scores of all chunks before the loop.
    (positions,) = inner.insert(ten.BarrierOp([positions], next(b.program.barrier_ids))).results
    rows = inner.apply("min", positions, queries - 1)

    def chunk(x: SSAValue) -> SSAValue:
        picked = inner.value(ten.GatherOp(x, [rows], [axis], mode="clamp"))
        return inner.permute(picked, [*range(1, axis + 1), 0, *range(axis + 1, len(shape_of(x)))])

    plain = PlainAttention(inner, op, (chunk(q), k, v), parameters, rows)
    ops = list(body.ops)
    p, dweights, dscores = plain.cotangents(*map(chunk, (dout, peak, total, delta)))
    seeds = [(plain.scores, dscores)]
    if plain.factor is not None:
        seeds.append((plain.factor, inner.mul(p, dweights)))
    if queries % size:  # the last chunk repeats the last query, which must count once
        is_new = inner.broadcast(inner.apply("lt", positions, queries), plain.shape, [axis])
        seeds = [(x, inner.select(is_new, dx, 0)) for x, dx in seeds]
    wrt = [parameters[at] for at in wanted]
    totals = inner.or_zeros(inner.pull_back(ops, [*zip(wrt, sums), *seeds], wrt), wrt)
    inner.insert(ten.YieldOp(*totals))
    erase_dead(body)

    sequence = b.reshape(b.iota([steps * size], 0, I64), [steps, size])
    found = dict(zip(wanted, b.insert(ten.ScanOp(steps, starts, [sequence], fixed, body)).results))
    return [b.cast(found[n], dtype_of(x)) if n in found else None for n, x in enumerate(op.arrays)]
