"""Decides which tensors get a nest of their own. All others are computed where they are used.

This is only a first cut: a tensor whose users all end up in its kernel is not stored after all.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.ten.movement import Movement
from ...dialects.types import bytes_of, count_of, dtype_of, shape_of
from ..editing import before_barrier
from ..virtual import virtual_values
from .operands import home_of, source_of

CHEAP = 10
"""Instructions that may be repeated for each use, to save a trip through memory."""
NEARLY_FREE = 2
"""Instructions that may be repeated for each element of a broadcast."""
LARGE = 1 << 20
"""Bytes that no longer stay in a fast cache."""
HUGE = 1 << 26
"""Bytes that stay in no cache, so that halving them is worth twice as many instructions."""
MAX_DEPTH = 48
MAX_SIZE = 96
"""Bounds on an expression, which keep long chains linear in time and off Python's stack."""

_MOVES = (Movement, ten.PadOp, ten.BarrierOp)
_ROOTS = (ten.ReduceOp, ten.CumulateOp, ten.ContractOp, ten.ConcatOp, ten.ScatterOp, ten.ComputeOp)


@dataclass(frozen=True)
class Expression:
    """What it takes to compute one element of a tensor from stored ones."""

    reads: frozenset[SSAValue] = frozenset()
    cost: int = 0
    size: int = 0
    depth: int = 0


def is_opaque(op: Operation) -> bool:
    """Whether `op` stays as it is, with its operands and results in memory."""
    if isinstance(op, ten.ConstantOp):
        return not op.is_splat
    fused = (*_MOVES, *_ROOTS, ten.Elementwise, ten.IotaOp, ten.GatherOp, ten.Attending)
    return not isinstance(op, fused)


def underlying(value: SSAValue) -> SSAValue:
    """The tensor whose memory `value` is another view of."""
    while isinstance(op := value.owner, ten.ReshapeOp | ten.BarrierOp):
        value = op.input if isinstance(op, ten.ReshapeOp) else before_barrier(value)
    return value


def is_one_hot(op: ten.ScatterOp) -> bool:
    """Whether a scatter puts one element in each row of a constant, and so is a select."""
    source = op.input.owner
    while isinstance(source, ten.BroadcastOp | ten.ReshapeOp):
        source = source.input.owner
    one_each = math.prod(shape_of(op.indices[0])[len(op.batch_axes) :]) == 1
    return one_each and isinstance(source, ten.ConstantOp) and source.is_splat


def _is_root(op: Operation) -> bool:
    if isinstance(op, ten.ScatterOp):
        return not is_one_hot(op)
    if isinstance(op, ten.ComputeOp):
        return bool(op.over.data)
    return isinstance(op, _ROOTS)


def _cost(op: Operation) -> int:
    if isinstance(op, ten.Elementwise):
        return op.COST
    if isinstance(op, ten.ComputeOp):
        return sum(map(_cost, op.body.ops))
    return 3 if isinstance(op, ten.GatherOp | ten.ScatterOp) else 0


def _repeats(op: Operation, operand: SSAValue) -> bool:
    """Whether `op` reads elements of `operand` more than once."""
    if isinstance(op, ten.ComputeOp):
        return math.prod(axis.extent for axis in op.axes.data + op.over.data) > count_of(operand)
    if isinstance(op, ten.ContractOp):
        return op.flops > 2 * count_of(operand)
    spreads = isinstance(op, ten.BroadcastOp | ten.GatherOp) and count_of(operand) > 1
    return spreads and count_of(op.results[0]) > count_of(operand)


def _pads_rows(value: SSAValue) -> bool:
    """Whether `value` lengthens rows, as `pad-products` does so that they are aligned in memory."""
    return isinstance(op := value.owner, ten.PadOp) and op.high.data[-1:] > (0,)


def choose_stored(block: Block) -> dict[SSAValue, Expression | None]:
    """For each tensor in `block`, None if it is stored, or else its expression."""
    uses: Counter[SSAValue] = Counter()
    repeated: set[SSAValue] = set()
    wanted: set[SSAValue] = set()  # stored unless that would be a mere copy
    needed: set[SSAValue] = set()
    virtual = virtual_values(block.ops)
    for op in reversed(block.ops):
        if is_opaque(op):
            needed.update(map(underlying, op.operands))
            continue
        if isinstance(op, ten.Attending):
            needed.update(map(source_of, op.tensors))
        for position, operand in enumerate(op.operands):
            if position == 0 and isinstance(op, ten.ScatterOp) and _is_root(op):
                needed.add(underlying(operand))
            if isinstance(op, ten.PadOp) and op.result in needed:
                uses[operand] += 1
            elif isinstance(op, _MOVES):
                result = op.results[position if isinstance(op, ten.BarrierOp) else 0]
                uses[operand] += max(uses[result], result in needed)
                if result in repeated:
                    repeated.add(operand)
                if result in wanted and not isinstance(op, ten.PadOp):
                    wanted.add(operand)
            elif (
                isinstance(op, ten.ComputeOp | ten.ConcatOp)
                or operand not in op.operands[:position]
            ):
                uses[operand] += 1
            if _repeats(op, operand):
                repeated.add(operand)
                if isinstance(op, ten.ContractOp) and _pads_rows(operand):
                    needed.add(operand)
            is_product = isinstance(op, ten.ContractOp | ten.ComputeOp) and op.flops
            if isinstance(op, ten.BarrierOp) or (is_product and _repeats(op, operand)):
                wanted.add(operand)

    chosen: dict[SSAValue, Expression | None] = dict.fromkeys(block.args)
    for op in block.ops:
        chosen |= dict.fromkeys(op.results)
        for position, result in enumerate(() if is_opaque(op) or _is_root(op) else op.results):
            if result in needed:
                continue
            if isinstance(op, ten.Attending):
                if (home := home_of(result)) is not None:
                    chosen[result] = Expression(frozenset([home.result]))
                    needed.add(home.result)
                continue
            operands = [op.operands[position]] if isinstance(op, ten.BarrierOp) else op.operands
            parts = [chosen[x] or Expression(frozenset([x])) for x in dict.fromkeys(operands)]
            expression = Expression(
                frozenset[SSAValue]().union(*(part.reads for part in parts)),
                _cost(op) + sum(part.cost for part in parts),
                1 + sum(part.size for part in parts),
                1 + max((part.depth for part in parts), default=0),
            )
            if expression.depth > MAX_DEPTH or expression.size > MAX_SIZE:
                continue
            if isinstance(op, _MOVES) or not expression.cost or result in virtual:
                chosen[result] = expression
                continue
            if result in wanted or (
                result in repeated and _too_dear(result, expression, NEARLY_FREE)
            ):
                continue
            if uses[result] <= 1 or not _too_dear(result, expression, CHEAP):
                chosen[result] = expression
    return chosen


def _too_dear(value: SSAValue, expression: Expression, cost: int) -> bool:
    """Whether computing `value` again takes more work, or more bytes, than reading it."""
    own = count_of(value) * max(dtype_of(value).bytes, 4 * (dtype_of(value).kind == "b"))
    read = sum(map(bytes_of, expression.reads))
    is_much_smaller = 0 < 4 * read <= own and bytes_of(value) > LARGE
    if cost == CHEAP and 1.9 * read <= own and bytes_of(value) > HUGE:
        cost *= 2
    return expression.cost > max(cost, CHEAP * is_much_smaller) or read > 1.3 * own
