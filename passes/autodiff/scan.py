"""The gradient of a loop is a loop that runs the other way.

    h, ys = scan(carry h0, over xs, with w)
    =>
    h, ys, rs = scan(carry h0, over xs, with w)                  now also stacks residuals
    dh0, dw, dxs = scan reverse(carry dh and 0, over dys, xs and rs, with w)

The residuals are the fewest bytes from which the reverse body can get what it reads without
repeating costly work. Values that are the same at every step are never stacked.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue, SSAValues

from ...dialects import grad, ten
from ...dialects.base import block_of
from ...dialects.types import bytes_of, dtype_of, layout_of, tensor
from ..costs import is_cheap
from ..editing import ancestors, body_ops, copy, erase_dead, rewire, terminator
from ..min_cut import cheapest_to_keep
from .sweep import Backward, Cotangents, pullback

Loop = ten.ScanOp | ten.WhileOp


class ReverseStep(NamedTuple):
    """The body of a reverse loop, and that loop's operands."""

    body: Block
    starts: list[SSAValue]
    sequences: list[SSAValue]
    constants: list[SSAValue]
    wrt: list[SSAValue]
    """The arguments of the forward body whose cotangents the reverse loop gives."""

    def cotangents(self, b: Backward, op: Loop, results: Sequence[SSAValue]) -> Cotangents:
        found = dict(zip(self.wrt, results, strict=True))
        return [b.cast(found[x], dtype_of(x)) if x in found else None for x in op.body.block.args]


@pullback(ten.ScanOp)
def scan_pullback(b: Backward, op: ten.ScanOp, *dys: SSAValue | None) -> Cotangents:
    step = reverse_step(b, op, dys)
    operands = step.starts, step.sequences, step.constants
    loop = ten.ScanOp(op.length.data, *operands, step.body, not op.reverse)
    return step.cotangents(b, op, b.insert(loop).results)


def reverse_step(b: Backward, op: Loop, dys: Cotangents) -> ReverseStep:
    """Also makes `op` stack the residuals."""
    body, count = op.body.block, op.carry_count.data
    ops, yields = body_ops(body), list(terminator(body).operands)
    reached = _reached(op, b.active, list(compress(yields, dys)))
    # A carry that no step reads still hands its last value's cotangent to the last step.
    wanted = reached | set(filter(b.wants, compress(body.args, dys[:count])))
    carries, slices, invariants = (
        [argument for argument in group if argument in wanted] for group in op.split(body.args)
    )
    position: dict[SSAValue, int] = {argument: at for at, argument in enumerate(body.args)}
    outputs = [at for at in range(count, len(dys)) if dys[at] and yields[at] in reached]

    # The reverse body is first written as if it could see the values of the forward one.
    starts = [dys[position[c]] or b.full_like(c, 0) for c in carries]
    starts += [b.full(shape, 0, dtype.accumulator) for shape, dtype in map(layout_of, invariants)]
    back = Block(arg_types=[each.type for each in (*starts, *(yields[at] for at in outputs))])
    d_carries, sums = back.args[: len(carries)], back.args[len(carries) : len(starts)]
    inner = Backward(b.program, back, op.location)
    seeds = [(w, total) for w, total in zip(invariants, sums) if w.type == total.type]
    seeds += zip((yields[position[c]] for c in carries), d_carries)
    seeds += zip((yields[at] for at in outputs), back.args[len(starts) :])
    wrt = [*carries, *invariants, *slices]
    results = inner.or_zeros(inner.pull_back(ops, seeds, wrt), wrt)
    for at, total in enumerate(sums, len(carries)):
        if results[at].type != total.type:
            results[at] = inner.add(total, inner.widen(results[at]))
    inner.insert(ten.YieldOp(*results))
    erase_dead(back)

    sequences, constants = _pass_residuals(op, back)
    sequences = [*filter(None, (dys[at] for at in outputs)), *sequences]
    return ReverseStep(back, starts, sequences, constants, wrt)


def _reached(op: Loop, active: set[SSAValue], seeded: list[SSAValue]) -> set[SSAValue]:
    """The values of the body that get a cotangent at some step."""
    body = op.body.block
    next_of = dict(zip(op.split(body.args)[0], terminator(body).operands))
    reached: set[SSAValue] = set()
    while seeded:
        if (value := seeded.pop()) in active and value not in reached:
            reached.add(value)
            if isinstance(value.owner, Operation):
                seeded += value.owner.operands
            elif value in next_of:
                seeded.append(next_of[value])
    return reached


def _pass_residuals(op: Loop, back: Block) -> tuple[list[SSAValue], list[SSAValue]]:
    """Gives `back` arguments for what it reads of `op`'s body. Returns sequences and invariants."""
    body = op.body.block
    carries, slices, invariants = op.split(body.args)
    varying = {*carries, *slices}
    for each in body.ops:
        if not varying.isdisjoint(each.operands):
            varying.update(each.results)
    count = len(carries)
    stacked = dict(zip(terminator(body).operands[count:], op.results[count:], strict=True))
    passed = dict(zip(body.args[count:], op.inputs[count:], strict=True))

    def cost(value: SSAValue) -> int:
        if value in passed or value not in varying:
            return 0
        return bytes_of(value) * (1 if value in stacked else 2)  # an output is often stored anyway

    needed = [x for each in back.ops for x in each.operands if block_of(x) is body]
    kept = {x: None for x in cheapest_to_keep(needed, made_from, cost) if x in varying}
    again = ancestors(needed, lambda x: x in kept or x in passed)
    read = dict.fromkeys([*needed, *(x for each in again for x in each.operands)])
    sequences = [x for x in kept if x in read]
    constants = [w for w in invariants if w in read]

    sources = stacked | passed
    sources |= _stack(op, [x for x in sequences if x not in sources])
    values = {x: back.insert_arg(x.type, len(back.args)) for x in (*sequences, *constants)}
    for x, argument in values.items():
        argument.name_hint = x.name_hint
    read_through(back, body, dict(values))
    return [sources[x] for x in sequences], [sources[w] for w in constants]


def made_from(value: SSAValue) -> Sequence[SSAValue] | None:
    """What a reverse body can compute `value` from, if that is cheap."""
    op = value.owner
    if not isinstance(op, Operation):
        return None
    return op.operands if is_cheap(op) or isinstance(op, grad.Identity) else None


def read_through(back: Block, body: Block, values: dict[SSAValue, SSAValue]) -> None:
    """Makes `back` get what it reads of `body` from `values`, or compute it from those."""
    readers = list(back.ops)
    needed = [x for each in readers for x in each.operands if block_of(x) is body]
    builder = ten.Builder(readers[0])
    for each in ancestors(needed, values.__contains__):
        copy(builder, each, values)
    for each in readers:
        rewire(each, values)


def _stack(op: Loop, values: Sequence[SSAValue]) -> dict[SSAValue, SSAValue]:
    end = terminator(op.body.block)
    end.operands = [*end.operands, *values]
    types = [tensor((op.length.data, *shape), dtype) for shape, dtype in map(layout_of, values)]
    return dict(zip(values, append_results(op, types), strict=True))


def append_results(op: Operation, types: Sequence[Attribute]) -> list[OpResult]:
    """Adds results to an op in place, so that its other results stay the values they were."""
    results = [OpResult(type, op, at) for at, type in enumerate(types, len(op.results))]
    op.results = SSAValues((*op.results, *results))
    return results
