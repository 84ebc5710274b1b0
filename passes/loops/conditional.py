"""Simplifies `ten.switch` and `ten.while`, whose bodies may not run at all.

So nothing leaves a branch, and only what cannot fail leaves a `while`.
"""

from collections.abc import Callable, Sequence
from itertools import compress

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from ...dialects import ten
from ...dialects.interfaces import Rearranging, can_erase, is_pure
from ...dialects.types import layout_of, tensor
from ..editing import (
    ancestors,
    body_ops,
    copy,
    erase,
    erase_dead,
    inline,
    replace_uses,
    splat_of,
    terminator,
)

_NEVER_FAIL = (
    *(ten.ConstantOp, ten.IotaOp, ten.SizeOp, ten.Elementwise, Rearranging),
    *(ten.ContractOp, ten.ReduceOp, ten.CumulateOp),
)
_FREE = (ten.ConstantOp, ten.IotaOp, ten.SizeOp, ten.CastOp, Rearranging)
"""A kernel does these as it loads, so outside a loop they would only take memory."""


def prune_switch(op: ten.SwitchOp, prune: Callable[[Block], None]) -> None:
    """Removes the results and operands that it does not need, or all but a known branch."""
    blocks, inputs = op.blocks, list(op.inputs)
    for result, values in zip(op.results, zip(*(terminator(each).operands for each in blocks))):
        sources = {inputs[x.index] if isinstance(x, BlockArgument) else None for x in values}
        if len(sources) == 1 and (source := sources.pop()) is not None:
            result.replace_all_uses_with(source)
    used = [result.first_use is not None for result in op.results]
    for block in blocks:
        terminator(block).operands = list(compress(terminator(block).operands, used))
        _take_in(block, block.args, inputs)
        prune(block)
    read = [any(x.first_use for x in column) for column in zip(*(each.args for each in blocks))]
    for block, region in zip(blocks, op.regions):
        _keep_arguments(block, read)
        region.detach_block(block)
    new = _replace(op, ten.SwitchOp(op.index, list(compress(inputs, read)), blocks), used)
    if (known := 0 if len(blocks) == 1 else splat_of(op.index)) is not None:
        new.operands = new.operands[1:]
        inline(new, blocks[min(max(int(known), 0), len(blocks) - 1)])
    erase(op)


def prune_while(op: ten.WhileOp, prune: Callable[[Block], None]) -> None:
    """Removes the carries, operands and outputs that it does not need."""
    body, count, inputs = op.body.block, op.carry_count.data, list(op.inputs)
    end = terminator(body)
    for at in range(1, count):  # a carry that never changes is an invariant
        if end.operands[at] is body.args[at]:
            op.results[at].replace_all_uses_with(inputs[at])
            body.args[at].replace_all_uses_with(body.insert_arg(inputs[at].type, len(body.args)))
            inputs.append(inputs[at])
    _take_in(body, body.args[count:], inputs[count:])

    next_of: dict[SSAValue, SSAValue] = dict(zip(body.args[:count], end.operands))
    used = [result.first_use is not None for result in op.results]
    pending = [body.args[0], *compress((*next_of, *end.operands[count:]), used)]
    pending += (x for each in body.ops if not can_erase(each) for x in each.operands)
    live: set[SSAValue] = set()
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            if value in next_of:
                pending.append(next_of[value])
            elif isinstance(value.owner, Operation):
                pending += value.owner.operands
    kept = [argument in live for argument in next_of]
    end.operands = list(compress(end.operands, [*kept, *used[count:]]))
    prune(body)
    read = [argument.first_use is not None for argument in body.args[count:]]
    _keep_arguments(body, [*kept, *read])
    op.body.detach_block(body)
    carries, invariants = list(compress(inputs, kept)), list(compress(inputs[count:], read))
    _replace(op, ten.WhileOp(carries, invariants, body, op.limit), [*kept, *used[count:]])
    erase(op)


def hoist_from_while(op: ten.WhileOp) -> None:
    """Moves work that is the same at every step before the loop, if it cannot fail there."""
    body, count = op.body.block, op.carry_count.data
    outside: dict[SSAValue, SSAValue] = dict(zip(body.args[count:], op.inputs[count:]))
    fixed = set(outside)
    for each in body_ops(body):
        if fixed.issuperset(each.operands) and is_pure(each) and not may_fail(each):
            fixed.update(each.results)
    is_read: set[SSAValue] = set(terminator(body).operands)
    hoisted: list[SSAValue] = []
    for each in reversed(body_ops(body)):
        read = [y for y in each.results if y in is_read]
        if fixed.isdisjoint(each.results) or (read and isinstance(each, _FREE)):
            is_read.update(each.operands)
        else:
            hoisted += read
    before = ten.Builder(op)
    for each in ancestors(reversed(hoisted), set(outside).__contains__):
        copy(before, each, outside)
    for value in hoisted:
        value.replace_all_uses_with(body.insert_arg(value.type, len(body.args)))
    op.operands = [*op.operands, *(outside[value] for value in hoisted)]
    erase_dead(body)


def may_fail(op: Operation) -> bool:
    """Whether `op` may raise an error, or never end, where the program does not run it."""
    if isinstance(op, ten.GatherOp | ten.ScatterOp):
        return op.mode.data in ("wrap", "strict")
    return not isinstance(op, _NEVER_FAIL)


def _take_in(block: Block, arguments: Sequence[SSAValue], operands: Sequence[SSAValue]) -> None:
    """Makes a body write its own splat constants, and read a repeated operand as one argument."""
    assert block.first_op is not None
    inside, first = ten.Builder(block.first_op), dict[SSAValue, SSAValue]()
    for argument, operand in zip(arguments, operands, strict=True):
        source, value = operand.owner, first.setdefault(operand, argument)
        if isinstance(source, ten.ConstantOp) and source.is_splat:
            value = inside.value(ten.ConstantOp(source.value.data, tensor(*layout_of(argument))))
        if value is not argument:
            argument.replace_all_uses_with(value)


def _keep_arguments(block: Block, kept: Sequence[bool]) -> None:
    for argument, is_kept in reversed(list(zip(block.args, kept, strict=True))):
        if not is_kept:
            block.erase_arg(argument)


def _replace(old: Operation, new: Operation, kept: Sequence[bool]) -> Operation:
    """Inserts `new`, whose results stand for the `kept` ones of `old`."""
    ten.Builder(old).insert(new).attributes |= old.attributes
    replace_uses(list(compress(old.results, kept)), new.results)
    return new
