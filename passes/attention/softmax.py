"""Recognizes a softmax in plain ops, or in a body of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from xdsl.dialects.func import CallOp
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import grad, ten
from ...dialects.types import dtype_of
from ..editing import terminator
from .constants import number_of
from .labels import MOVES, Labels, numbered, of_operand


class Softmax(NamedTuple):
    """output = softmax(input) along `axis`, by `ops`. With `zeroing`, a row of -inf gives 0."""

    input: SSAValue
    output: SSAValue
    axis: int
    ops: list[Operation]
    zeroing: bool = False


def softmax_of(op: Operation, functions: Mapping[str, Block]) -> Softmax | None:
    """The softmax that ends in `op`. `functions` are those that have no rule of their own."""
    if isinstance(op, ten.DivOp | ten.MulOp):
        return _plain(op)
    if isinstance(op, grad.CustomOp):
        body = op.block
    elif not isinstance(op, CallOp) or (body := functions.get(op.callee.string_value())) is None:
        return None
    if len(op.operands) != 1 or len(op.results) != 1:
        return None
    last = terminator(body).operands[0].owner
    inner = _plain(last) if isinstance(last, ten.DivOp | ten.MulOp) else None
    if inner is None or inner.input is not body.args[0]:
        return None
    if any(isinstance(each, grad.OfOp) for each in body.ops):
        return None
    if (
        isinstance(op, grad.CustomOp)
        and op.wrt.data
        and not _is_gradient(op.rule.block, inner.axis)
    ):
        return None
    return Softmax(op.operands[0], op.results[0], inner.axis, [op], inner.zeroing)


def _plain(op: Operation) -> Softmax | None:
    """exp(x - max(x)) / sum(exp(x - max(x)))"""
    divides = isinstance(op, ten.DivOp)
    for exps, divisor in (op.operands, *([] if divides else [op.operands[::-1]])):
        if not isinstance(exps.owner, ten.ExpOp):
            continue
        if not isinstance(shifted := exps.owner.operands[0].owner, ten.SubOp):
            continue
        x, shift = shifted.operands
        total, peak = _Row.of(divisor, "add", exps), _Row.of(shift, "max", x)
        if total is None or peak is None or total.axis != peak.axis:
            continue
        if total.is_inverse != divides and not peak.is_inverse and not total.is_stopped:
            ops = [op, exps.owner, shifted, *total.ops, *peak.ops]
            return Softmax(x, op.results[0], peak.axis, ops, total.is_safe and peak.is_safe)
    return None


class _Row:
    """The way from a reduction along one axis to its result repeated along that axis."""

    def __init__(self) -> None:
        self.ops: list[Operation] = []
        self.axis = 0
        self.is_inverse = self.is_stopped = False
        self.is_safe = False
        """Whether the reduction's identity, 0 or -inf, is replaced by 1 or 0."""

    @staticmethod
    def of(value: SSAValue, kind: str, source: SSAValue) -> _Row | None:
        row, labels = _Row(), numbered(value)
        whole: Labels = labels
        while not isinstance(op := value.owner, ten.ReduceOp):
            if isinstance(op, MOVES) and (moved := of_operand(op, labels)) is not None:
                value, labels = op.input, moved
            elif isinstance(op, Operation) and (operand := row._before(op, kind)) is not None:
                value = operand
            else:
                return None
            row.ops.append(op)
        row.ops.append(op)
        row.axis, value = op.axes.data[0] if op.axes.data else 0, op.input
        while value is not source:
            if not isinstance(step := value.owner, grad.StopOp | ten.CastOp) or not _keeps(step):
                return None
            row.ops.append(step)
            row.is_stopped |= isinstance(step, grad.StopOp)
            value = step.operands[0]
        aligned = len(op.axes.data) == 1 and labels == whole[: row.axis] + whole[row.axis + 1 :]
        return row if aligned and op.kind.data == kind and whole[row.axis] is not None else None

    def _before(self, op: Operation, kind: str) -> SSAValue | None:
        if isinstance(op, grad.StopOp | ten.CastOp) and _keeps(op):
            self.is_stopped |= isinstance(op, grad.StopOp)
            return op.operands[0]
        if isinstance(op, ten.MaxOp):
            return next((x for x, y in _both(op) if number_of(y) == -math.inf), None)
        if isinstance(op, ten.DivOp) and not (self.is_inverse or self.is_safe):
            self.is_inverse = True
            return op.operands[1] if number_of(op.operands[0]) == 1 else None
        if isinstance(op, ten.SelectOp) and isinstance(test := op.operands[0].owner, ten.EqOp):
            _, safe, x = op.operands
            numbers = (0, 1) if kind == "add" else (-math.inf, 0)
            if test.operands[0] is x and (number_of(test.operands[1]), number_of(safe)) == numbers:
                self.ops.append(test)
                self.is_safe = True
                return x
        return None


def _keeps(op: Operation) -> bool:
    """Whether a stop or a cast keeps a float's value, but for rounding."""
    return dtype_of(op.operands[0]).is_float and dtype_of(op.results[0]).is_float


def _both(op: Operation) -> tuple[tuple[SSAValue, SSAValue], ...]:
    x, y = op.operands
    return (x, y), (y, x)


def _is_gradient(rule: Block, axis: int) -> bool:
    """Whether a custom rule is softmax's own: y * (dy - sum(dy * y))."""
    _, y, dy = rule.args
    if not isinstance(product := terminator(rule).operands[0].owner, ten.MulOp):
        return False
    centered = next((other.owner for x, other in _both(product) if x is y), None)
    if not isinstance(centered, ten.SubOp) or centered.operands[0] is not dy:
        return False
    for op in rule.ops:
        if isinstance(op, ten.MulOp) and set(op.operands) == {y, dy}:
            row = _Row.of(centered.operands[1], "add", op.result)
            if row and row.axis == axis and not (row.is_inverse or row.is_safe or row.is_stopped):
                return True
    return False
