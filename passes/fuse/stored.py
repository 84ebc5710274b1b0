"""Decides which tensors get a nest of their own. All others are computed where they are used.

This is only a first cut: a tensor whose users all end up in its kernel is not stored after all.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.interfaces import (
    Forwarding,
    HasAxisMaps,
    HasCost,
    Rearranging,
)
from ...dialects.target import Target
from ...dialects.types import bytes_of, count_of, dtype_of, shape_of
from ..costs.storing import CHEAP, is_worth_storing
from .lowerings import lowering_of, output_permute
from .updates import Updates, underlying

MAX_DEPTH = 48
MAX_SIZE = 96
"""Bounds on an expression, which keep long chains linear in time and off Python's stack."""
REGATHERED = 4
"""A transposed table is copied first if a gather reads each row this many times. Tuned."""


class Expression(NamedTuple):
    """What it takes to compute one element of a tensor from stored ones."""

    reads: frozenset[SSAValue] = frozenset()
    cost: int = 0
    size: int = 0
    depth: int = 0
    is_transposed: bool = False
    """Whether it has the axes of some tensor that it reads in another order."""


def _reads_like_an_earlier_operand(op: Operation, position: int) -> bool:
    """Whether `op` also has that operand earlier, and reads both at one index, as in x * x."""
    if not position:
        return False
    operand = op.operands[position]
    earlier = [at for at, x in enumerate(op.operands[:position]) if x is operand]
    if not (earlier and isinstance(op, HasAxisMaps)):
        return False
    maps = [each.operands for each in op.axis_maps()]
    alike = ({axes[at] for axes in maps if axes[at] == axes[position]} for at in earlier)
    return any(axes.issuperset(range(len(shape_of(operand)))) for axes in alike)


def _pads_rows(value: SSAValue) -> bool:
    """Whether `value` lengthens rows, as `pad-products` does so that they are aligned in memory."""
    return isinstance(op := value.owner, ten.PadOp) and any(op.high.data[-1:])


def _widens_integers(op: Operation) -> bool:
    if not isinstance(op, ten.CastOp):
        return False
    source, result = dtype_of(op.operands[0]), dtype_of(op.result)
    return source.is_integer and result.is_integer and source.bytes < result.bytes


def _only_feeds_dots(op: Operation) -> bool:
    """Whether it gathers rows for an SDDMM and an SpMM. Stored, they would keep those two apart."""
    users = (use.operation for use in op.results[0].uses)
    return isinstance(op, ten.GatherOp) and all(isinstance(x, ten.ContractOp) for x in users)


def _regathers_rows(op: Operation) -> bool:
    if not isinstance(op, ten.GatherOp) or len(shape_of(op.input)) - 1 not in op.other_axes:
        return False
    return op.points >= REGATHERED * count_of(op.input)


def _transposes(op: Operation) -> bool:
    if not isinstance(op, ten.PermuteOp):
        return False
    long = [axis for axis in op.order.data if shape_of(op.input)[axis] != 1]
    return long != sorted(long)


def _widens_floats(op: Operation) -> bool:
    if not isinstance(op, ten.CastOp):
        return False
    source = dtype_of(op.operands[0])
    return source.is_float and source.bytes == 2 and source.accumulator is dtype_of(op.result)


def choose_stored(block: Block, target: Target) -> dict[SSAValue, Expression | None]:
    """For each tensor in `block`, None if it is stored, or else its expression."""
    uses: Counter[SSAValue] = Counter()
    repeated: set[SSAValue] = set()
    wanted: set[SSAValue] = set()  # stored unless that would be a mere copy
    serial: set[SSAValue] = set()  # read in order, which may be without vectors or threads
    needed: set[SSAValue] = set()
    tables: set[SSAValue] = set()  # their rows are gathered many times
    lowerings = {op: lowering_of(op) for op in block.ops}
    moves: set[Operation] = set()  # they only change the indices of a load
    for op, lowering in reversed(lowerings.items()):
        if lowering.is_kept:
            needed.update(map(underlying, op.operands))
            continue
        assert isinstance(op, HasCost)
        needed.update(lowering.in_memory(op))
        if lowering.element and isinstance(op, Rearranging | Forwarding):
            moves.add(op)
        if _regathers_rows(op):
            tables.add(op.operands[0])
        if lowering.in_order or (op in moves and not serial.isdisjoint(op.results)):
            serial.update(op.operands)
        if _widens_integers(op) and op.results[0] in wanted and not target.is_cuda:
            wanted.remove(op.results[0])  # a product reads the narrow ones, and may pair them
            wanted.add(op.operands[0])
        is_pad, is_barrier = isinstance(op, ten.PadOp), isinstance(op, ten.BarrierOp)
        if is_barrier and ten.STORED in op.attributes:
            needed.update(map(underlying, op.operands))
        for position, operand in enumerate(op.operands):
            if is_pad and op.results[0] in needed:
                uses[operand] += 1
            elif op in moves:
                result = op.results[position if is_barrier else 0]
                uses[operand] += max(uses[result], result in needed)
                if result in repeated:
                    repeated.add(operand)
                if is_barrier or (result in wanted and not is_pad):
                    wanted.add(operand)
            elif target.is_cuda and _widens_floats(op):  # if either is stored, the narrow one
                uses[operand] += max(uses[op.results[0]], 1)
            elif not _reads_like_an_earlier_operand(op, position):
                uses[operand] += 1
            if op.rereads(operand):
                repeated.add(operand)
                if op.flops:
                    wanted.add(operand)
                if isinstance(op, ten.ContractOp) and _pads_rows(operand):
                    needed.add(operand)

    chosen: dict[SSAValue, Expression | None] = dict.fromkeys(block.args)
    updates = Updates(block)
    for op, lowering in lowerings.items():
        chosen |= dict.fromkeys(op.results)
        if lowering.permutes:
            for result in op.results:
                if result not in needed and (permute := output_permute(result)) is not None:
                    chosen[result] = Expression(frozenset([permute.result]))
                    needed.add(permute.result)
        for position, result in enumerate(op.results if lowering.element else ()):
            if result in needed:
                continue
            assert isinstance(op, HasCost)
            operands = [op.operands[position]] if isinstance(op, ten.BarrierOp) else op.operands
            parts = [chosen[x] or Expression(frozenset([x])) for x in dict.fromkeys(operands)]
            expression = Expression(
                frozenset[SSAValue]().union(*(part.reads for part in parts)),
                op.instructions + sum(part.cost for part in parts),
                1 + sum(part.size for part in parts),
                1 + max((part.depth for part in parts), default=0),
                _transposes(op) or any(part.is_transposed for part in parts),
            )
            if expression.is_transposed and result in tables:
                continue
            if expression.depth > MAX_DEPTH or expression.size > MAX_SIZE:
                continue
            if updates.would_spoil(result, map(underlying, expression.reads)):
                continue
            if op in moves or not expression.cost:
                chosen[result] = expression
                continue
            if result in wanted or (result in serial and expression.cost > CHEAP):
                continue
            if result in repeated or (uses[result] > 1 and not _only_feeds_dots(op)):
                read, is_broadcast = sum(map(bytes_of, expression.reads)), result in repeated
                if is_worth_storing(result, expression.cost, read, is_broadcast, target):
                    continue
            chosen[result] = expression
    return chosen
