"""Rewrites of `ten.switch` and `ten.while` that let the rest of `remat` save memory in them."""

from xdsl.ir import Block, OpResult, Region, SSAValue

from ...dialects import ten
from ...dialects.interfaces import bodies_of, is_pure
from ...dialects.types import shape_of
from ..editing import copy_body, mark_recomputed, replace, terminator
from ..loops.prune import prune


def recompute_in_branches(block: Block) -> bool:
    """Where a switch reads the results of an earlier one on the same index, repeats that inside.

    So the gradient of a branch keeps no residuals, and has its forward pass in its own body, where
    eviction can reach it. Returns whether there was any such switch.
    """
    is_changed = False
    for op in list(block.ops):
        for body in bodies_of(op):
            is_changed |= recompute_in_branches(body.block)
        if isinstance(op, ten.SwitchOp):
            for source in dict.fromkeys(x.owner for x in op.inputs):
                if isinstance(source, ten.SwitchOp) and _can_repeat_in(source, op):
                    _repeat_in(source, op)
                    is_changed = True
    if is_changed:
        prune(block)
    return is_changed


def _can_repeat_in(source: ten.SwitchOp, op: ten.SwitchOp) -> bool:
    return source.index is op.index and len(source.blocks) == len(op.blocks) and is_pure(source)


def _repeat_in(source: ten.SwitchOp, op: ten.SwitchOp) -> None:
    for earlier, block in zip(source.blocks, op.blocks):
        assert block.first_op is not None
        pairs = list(zip(op.inputs, block.args))
        arguments = [block.insert_arg(x.type, len(block.args)) for x in source.inputs]
        ops, values = copy_body(ten.Builder(block.first_op), earlier, arguments)
        mark_recomputed(ops)
        for x, argument in pairs:
            if isinstance(x, OpResult) and x.op is source:
                argument.replace_all_uses_with(values[x.index])
    op.operands = [*op.operands, *source.inputs]


def whiles_as_scans(body: Region) -> Region:
    """A copy in which each `while` that stacks outputs is a scan, which `tiling` can cut.

    The scan takes all of `max_steps`, and a switch skips those after the condition has failed.
    """
    copy = body.clone()
    for op in list(copy.block.ops):
        if isinstance(op, ten.WhileOp) and len(op.results) > op.carry_count.data:
            replace(op, _as_scan(op))
    return copy


def _as_scan(op: ten.WhileOp) -> list[SSAValue]:
    count, taken, b = op.carry_count.data, op.body.detach_block(0), ten.Builder(op)
    skipped, step = Block(arg_types=taken.arg_types), Block(arg_types=taken.arg_types)
    inside = ten.Builder(skipped, op.location)
    rows = [inside.value(ten.UndefinedOp(y.type)) for y in terminator(taken).operands[count:]]
    inside.insert(ten.YieldOp(*skipped.args[:count], *rows))
    inside = ten.Builder(step, op.location)
    branch = inside.insert(ten.SwitchOp(step.args[0], step.args, [skipped, taken]))
    inside.insert(ten.YieldOp(*branch.results))
    scan = b.insert(ten.ScanOp(op.length.data, op.inputs[:count], [], op.inputs[count:], step))

    # A loop that would go on has failed. One that does so, and nothing else, raises the error.
    goes_on, endless = scan.results[0], Block(arg_types=[op.inputs[0].type])
    ten.Builder(endless, op.location).insert(ten.YieldOp(*endless.args))
    has_failed = b.value(ten.WhileOp([goes_on], [], endless, op.limit))
    lasts = [  # they read its result, so that it is not dead
        b.select(b.broadcast(has_failed, shape_of(y)), 0, y) for y in scan.results[:count]
    ]
    return [*lasts, *scan.results[count:]]
