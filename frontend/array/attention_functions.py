"""Traces attention's `score_mod` and `mask_mod` into its score region.

What does not depend on the function's arguments moves out of it, and is read as an array.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import grad, ten
from ...dialects.diagnostics import CompileError
from ...dialects.ten.attention_region import is_scalar_op
from ...dialects.types import I64, count_of, dtype_of, shape_of
from ..dtypes import is_number
from ..locations import error
from ..tensor import ArrayLike
from ..tracing import Trace, Tracer, builder, operand
from .closures import with_indexable_arrays


def traced_into(
    b: ten.ScoreBuilder, name: str, fn: Callable[..., ArrayLike], arguments: Mapping[str, SSAValue]
) -> SSAValue:
    """Writes `fn(*arguments)` with `b`. Errors call the function `name`."""
    _check_signature(name, fn, list(arguments))
    block = Block(arg_types=[x.type for x in arguments.values()])
    with Trace(isolated=False, block=block):
        returned = with_indexable_arrays(fn)(*map(Tracer, block.args))
        if not (is_number(returned) or hasattr(returned, "dtype")):
            found = "None" if returned is None else f"a {type(returned).__name__}"
            raise error(f"{name} must return a scalar, but returns {found}")
        result = operand(returned)
    if result.shape:
        hint = "it is called for one score at a time: index each array down to one element"
        raise error(f"{name} must return a scalar, but returns {result.type}", hint=hint)
    copier = _Copier(b, name, dict(zip(block.args, arguments.values(), strict=True)))
    for op in list(block.ops):
        copier.add(op)
    return copier.scalar(result.value)


def _check_signature(name: str, fn: object, parameters: Sequence[str]) -> None:
    problem = f"{name} must be a function of ({', '.join(parameters)})"
    if not callable(fn):
        hint = "pass an array as mask=... or bias=..."
        raise error(f"{problem}, but is a {type(fn).__name__}", hint=hint)
    try:
        inspect.signature(fn).bind(*parameters)
    except TypeError:
        raise error(f"{problem}, but takes {inspect.signature(fn)}") from None
    except ValueError:  # it has no signature
        pass


@dataclass(frozen=True)
class _Part:
    """An array with some of its axes indexed, such as `table[h]` on the way to `table[h][i]`."""

    array: SSAValue
    indices: Mapping[int, SSAValue]
    axes: Sequence[int]
    """The array's axis for each of the part's."""
    mode: str


class _Copier:
    def __init__(self, b: ten.ScoreBuilder, name: str, scalars: dict[SSAValue, SSAValue]) -> None:
        self.b, self.name, self.scalars = b, name, scalars
        self.parts: dict[SSAValue, _Part] = {}
        self.constants: dict[SSAValue, NDArray[Any]] = {}

    def scalar(self, value: SSAValue) -> SSAValue:
        if value in self.constants:
            return self.b.value(ten.ConstantOp.of(self.constants[value]))
        return self.scalars.get(value) or self.b.read(value)

    def add(self, op: Operation) -> None:
        if not any(x in self.scalars or x in self.parts for x in op.operands):
            op.detach()
            builder().block.add_op(op)
            self._fold(op)
        elif (part := self._part(op)) is not None:
            if part.axes:
                self.parts[op.results[0]] = part
            else:
                self.b.location = op.location
                indices = [part.indices[axis] for axis in sorted(part.indices)]
                self.scalars[op.results[0]] = self.b.read(part.array, indices, part.mode)
        elif is_scalar_op(op) and not any(map(shape_of, op.operands)):
            self.scalars[op.results[0]] = self.b.copy(op, [*map(self.scalar, op.operands)])
        elif isinstance(op, grad.CustomOp):
            raise CompileError(
                op,
                f"{self.name} calls a function with a custom gradient",
                hint="write it out in elementwise functions, such as bl.where(x > 0, x, 0)",
            )
        else:
            raise CompileError(
                op,
                f"{self.name} applies '{op.name}' to a value that depends on its arguments",
                hint="there, use elementwise functions on scalars, and read single elements",
            )

    def _fold(self, op: Operation) -> None:
        """Work on literals stays a literal, so that the compiler sees a window's width."""
        if isinstance(op, ten.ConstantOp) and is_scalar_op(op):
            self.constants[op.result] = op.array()
        elif isinstance(op, ten.Elementwise) and all(x in self.constants for x in op.inputs):
            inputs, types = [self.constants[x] for x in op.inputs], (op.inputs[-1], op.result)
            self.constants[op.result] = op.evaluate(inputs, *map(dtype_of, types))

    def _part(self, op: Operation) -> _Part | None:
        """What `op` selects, if it indexes an array or a part by scalars."""
        if not isinstance(op, ten.GatherOp | ten.SliceOp | ten.ReshapeOp):
            return None
        shape, part = shape_of(op.input), self.parts.get(op.input)
        if isinstance(op, ten.GatherOp):
            part = part or _Part(op.input, {}, range(len(shape)), op.mode.data)
            if shape_of(op.indices[0]) or part.mode != op.mode.data:
                return None
            if any(part.axes[axis] in part.indices for axis in op.axes.data):
                return None
            picks = {part.axes[a]: self.scalar(x) for a, x in zip(op.axes.data, op.indices)}
            left = [part.axes[axis] for axis in op.other_axes]
        elif part is None:
            return None
        elif isinstance(op, ten.SliceOp):
            sizes = list(zip(shape, shape_of(op.result), strict=True))
            if any(new not in (1, old) for old, new in sizes):
                return None
            starts = zip(part.axes, op.start.data, sizes, strict=True)
            picks = {a: self.b.full((), at, I64) for a, at, (old, new) in starts if new < old}
            left = part.axes
        else:
            left = [axis for axis, n in zip(part.axes, shape, strict=True) if n != 1]
            if shape_of(op.result) != tuple(n for n in shape if n != 1) or not count_of(op.input):
                return None
            dropped = (a for a in part.axes if a not in left and a not in part.indices)
            picks = {axis: self.b.full((), 0, I64) for axis in dropped}
        return _Part(part.array, {**part.indices, **picks}, left, part.mode)
