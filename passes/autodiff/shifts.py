"""Stops the gradient of a maximum that is subtracted only for safety, as in a stable softmax.

    m = max(x);  e = exp(x - m);  y = e / sum(e)

y does not depend on m, so the gradient through m is a sum that cancels. To see that, add some d to
m and follow it: x - m moves by -d, e and sum(e) grow by the factor exp(-d), and y stays.
"""

import heapq
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import grad, ten
from ...dialects.types import dtype_of, shape_of
from ..editing import users


class _Change(NamedTuple):
    """A value gains `times` * d, or if `is_factor` is multiplied by exp(times * d)."""

    times: int
    is_factor: bool
    axes: tuple[int, ...]  # those of the value along which d varies


_NONE = _Change(0, False, ())


def stop_shifts(block: Block) -> None:
    maxima = [op for op in block.ops if isinstance(op, ten.ReduceOp) and op.kind.data == "max"]
    position = {op: at for at, op in enumerate(block.ops)} if maxima else {}
    for op in maxima:
        if dtype_of(op.result).is_float and _cancels(op.result, position):
            op.operands[0] = ten.Builder(op).value(grad.StopOp(op.input))


def _cancels(shift: SSAValue, position: dict[Operation, int]) -> bool:
    changes = {shift: _Change(1, False, _long_axes(shift))}
    ops = {position.get(op, -1): op for op in users(shift)}
    pending = sorted(ops)
    while pending:
        op = ops[heapq.heappop(pending)]
        if (change := _follow(op, [changes.get(x, _NONE) for x in op.operands])) is None:
            return False
        if change.times:
            changes[op.results[0]] = change
            for user in users(op.results[0]):
                if (at := position.get(user, -1)) not in ops:
                    ops[at] = user
                    heapq.heappush(pending, at)
    return True


def _long_axes(value: SSAValue) -> tuple[int, ...]:
    return tuple(axis for axis, extent in enumerate(shape_of(value)) if extent != 1)


def _follow(op: Operation, operands: list[_Change]) -> _Change | None:
    """How the result changes; None if in no simple way."""
    first = next(each for each in operands if each.times)
    times, is_factor, axes = first
    if any(each.times and each[1:] != first[1:] for each in operands):
        return None
    if isinstance(op, (ten.MulOp, ten.DivOp) if is_factor else (ten.AddOp, ten.SubOp)):
        sign = 1 if isinstance(op, ten.MulOp | ten.AddOp) else -1
        return first._replace(times=operands[0].times + sign * operands[1].times)
    if isinstance(op, ten.LogOp if is_factor else ten.ExpOp):
        return first._replace(is_factor=not is_factor)
    match op:
        case ten.NegOp():
            return first if is_factor else first._replace(times=-times)
        case ten.CastOp() if dtype_of(op.result).is_float:
            return first
        case ten.BroadcastOp():
            return first._replace(axes=tuple(op.axes.data[axis] for axis in axes))
        case ten.ReshapeOp():
            old, new = _long_axes(op.input), _long_axes(op.result)
            if [shape_of(op.input)[at] for at in old] == [shape_of(op.result)[at] for at in new]:
                return first._replace(axes=tuple(new[old.index(axis)] for axis in axes))
        case ten.ReduceOp() if (
            is_factor and op.kind.data == "add" and not {*axes} & {*op.axes.data}
        ):
            kept = [axis for axis in range(len(shape_of(op.input))) if axis not in op.axes.data]
            return first._replace(axes=tuple(map(kept.index, axes)))
        case ten.GatherOp() if {*axes} <= {*op.batch_axes} and op.mode.data != "drop":
            return first._replace(axes=tuple(map(op.batch_axes.index, axes)))
        case _:
            pass
    return None
