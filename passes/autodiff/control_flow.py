"""The gradient of a branch is a branch on the same index. That of a `while` is a scan.

    y = switch i of(x)
    =>
    y, rs = switch i of(x)              each branch now also yields its residuals
    dx = switch i of(dy, rs, x)

    h = while(carry h0, with w)
    =>
    h, n, rs = while(carry h0 and 0, with w)                     counts, and stacks residuals
    dh0, dw = scan reverse(carry dh and 0, over rs, with w)      skips the rows from n on

Both have only ops with gradients, so they can be differentiated again.
"""

from collections.abc import Sequence
from itertools import compress

from xdsl.ir import Attribute, Block, OpResult, SSAValue, SSAValues

from ...dialects import ten
from ...dialects.base import Int, block_of
from ...dialects.diagnostics import CompileError
from ...dialects.types import BOOL, I32, I64, DType, bytes_of, dtype_of, tensor
from ..editing import ancestors, body_ops, erase_dead, terminator
from ..min_cut import cheapest_to_keep
from .scan import append_results, made_from, read_through, reverse_step
from .sweep import Backward, Cotangents, pullback


@pullback(ten.SwitchOp)
def switch_pullback(b: Backward, op: ten.SwitchOp, *dys: SSAValue | None) -> Cotangents:
    given, wanted = [dy for dy in dys if dy], [b.wants(x) for x in op.inputs]
    backs = [Block(arg_types=[dy.type for dy in given]) for _ in op.blocks]
    gradients: list[Cotangents] = []
    # Each reverse branch is first written as if it could see the values of the forward one.
    for block, back in zip(op.blocks, backs):
        seeds = zip(compress(terminator(block).operands, dys), back.args)
        inner, wrt = Backward(b.program, back, op.location), list(compress(block.args, wanted))
        gradients.append(inner.pull_back(body_ops(block), list(seeds), wrt))
    reached = [any(column) for column in zip(*gradients)]
    if not any(reached):
        return [None] * len(op.operands)
    inputs = list(compress(compress(op.inputs, wanted), reached))
    for back, own in zip(backs, gradients):
        inner = Backward(b.program, back, op.location)
        inner.insert(ten.YieldOp(*inner.or_zeros(list(compress(own, reached)), inputs)))
        erase_dead(back)

    operands = _pass_residuals(op, backs)
    results = iter(b.insert(ten.SwitchOp(op.index, [*given, *operands], backs)).results)
    is_reached = iter(reached)
    return [None, *(next(results) if wants and next(is_reached) else None for wants in wanted)]


def _pass_residuals(op: ten.SwitchOp, backs: Sequence[Block]) -> list[SSAValue]:
    """Gives `backs` arguments for what they read of `op`'s branches. Returns their operands.

    Only one branch runs, so residuals of one type in different branches share a result.
    """
    count = len(op.results)
    sources: list[dict[SSAValue, SSAValue]] = []  # for each branch, where its residuals are found
    for block, back in zip(op.blocks, backs):
        at_hand: dict[SSAValue, SSAValue] = dict(
            zip(terminator(block).operands, op.results[:count])
        )
        at_hand |= zip(block.args, op.inputs, strict=True)
        residuals = _residuals(block, back, at_hand)
        free = list[SSAValue](op.results[count:])
        for x in (x for x in residuals if x not in at_hand):
            if (slot := next((y for y in free if y.type == x.type), None)) is None:
                slot = _add_slot(op, x.type)
            else:
                free.remove(slot)
            assert isinstance(slot, OpResult)
            terminator(block).operands[slot.index] = x
            at_hand[x] = slot
        sources.append({x: at_hand[x] for x in residuals})

    operands = list(dict.fromkeys(y for each in sources for y in each.values()))
    for block, back, found in zip(op.blocks, backs, sources):
        arguments = {y: back.insert_arg(y.type, len(back.args)) for y in operands}
        read_through(back, block, {x: arguments[y] for x, y in found.items()})
    return operands


def _residuals(block: Block, back: Block, at_hand: dict[SSAValue, SSAValue]) -> list[SSAValue]:
    """The fewest bytes of `block` from which `back` gets what it reads without costly work."""
    needed = [x for each in back.ops for x in each.operands if block_of(x) is block]
    cost = lambda x: 0 if x in at_hand else bytes_of(x)
    kept = {*cheapest_to_keep(needed, made_from, cost), *block.args}
    again = ancestors(needed, kept.__contains__)
    read = dict.fromkeys([*needed, *(x for each in again for x in each.operands)])
    return [x for x in read if x in kept]


def _add_slot(op: ten.SwitchOp, type: Attribute) -> SSAValue:
    """Adds a result that no branch defines yet."""
    for end in map(terminator, op.blocks):
        end.operands = [*end.operands, ten.Builder(end).value(ten.UndefinedOp(type))]
    return append_results(op, [type])[0]


@pullback(ten.WhileOp)
def while_pullback(b: Backward, op: ten.WhileOp, *dys: SSAValue | None) -> Cotangents:
    if (limit := op.limit) is None:
        raise CompileError(
            op,
            "the gradient of a loop with a condition needs a bound on its steps",
            hint="pass max_steps= to while_loop or fori_loop, or use stop_gradient on its result",
        )
    step = reverse_step(b, op, dys)
    steps = _count_steps(op, I32 if limit <= I32.highest else I64)
    was_run = b.apply("lt", b.iota([limit], 0, dtype_of(steps)), b.broadcast(steps, [limit]))

    count, types = len(step.starts), list(step.body.arg_types)
    skipped, body = Block(arg_types=types), Block(arg_types=types)
    ten.Builder(skipped, op.location).insert(ten.YieldOp(*skipped.args[:count]))
    inputs, inside = list(body.args), ten.Builder(body, op.location)
    index = body.insert_arg(tensor((), BOOL), count)
    inside.insert(
        ten.YieldOp(*inside.insert(ten.SwitchOp(index, inputs, [skipped, step.body])).results)
    )
    loop = ten.ScanOp(limit, step.starts, [was_run, *step.sequences], step.constants, body, True)
    return step.cotangents(b, op, b.insert(loop).results)


def _count_steps(op: ten.WhileOp, dtype: DType) -> SSAValue:
    """Adds a counter to a loop in place, so that its other results stay the values they were."""
    body, at = op.body.block, op.carry_count.data
    zero, end = ten.Builder(op).full((), 0, dtype), terminator(body)
    following = ten.Builder(end).add(body.insert_arg(zero.type, at), 1)
    end.operands = [*end.operands[:at], following, *end.operands[at:]]
    op.operands = [*op.operands[:at], zero, *op.operands[at:]]
    op.results = SSAValues((*op.results[:at], OpResult(zero.type, op, at), *op.results[at:]))
    for index, result in enumerate(op.results):
        result.index = index
    op.carry_count = Int(at + 1)
    return op.results[at]
