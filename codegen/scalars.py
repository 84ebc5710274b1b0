"""The C expression of each op that works lane by lane, on scalars. C and CUDA C++ agree on them.

Types have their names in the IR (f32, i64), and u8 to u64 beside them. An integer is held in the
signed type, and cast where an op reads it as unsigned or must wrap.
"""

from __future__ import annotations

import math as python_math
from collections.abc import Sequence

import numpy as np
from xdsl.dialects import arith, math
from xdsl.ir import Operation

from ..dialects import shared
from ..dialects.registers import element_of
from ..dialects.types import BOOL, F32, DType

FLOAT_OPERATORS = {arith.AddfOp: "+", arith.SubfOp: "-", arith.MulfOp: "*", arith.DivfOp: "/"}
LOGIC_OPERATORS = {arith.AndIOp: "&", arith.OrIOp: "|", arith.XOrIOp: "^"}
SIGNED_OPERATORS = {arith.DivSIOp: "/", arith.RemSIOp: "%", arith.ShRSIOp: ">>"}
UNSIGNED_OPERATORS = {arith.DivUIOp: "/", arith.RemUIOp: "%", arith.ShRUIOp: ">>"}
WRAPPING_OPERATORS = {arith.AddiOp: "+", arith.SubiOp: "-", arith.MuliOp: "*", arith.ShLIOp: "<<"}
OPERATORS: dict[type[Operation], str] = {
    **FLOAT_OPERATORS,
    **LOGIC_OPERATORS,
    **SIGNED_OPERATORS,
    **UNSIGNED_OPERATORS,
    **WRAPPING_OPERATORS,
}
EXTREMES: dict[type[Operation], str] = {
    arith.MinSIOp: "lt",
    arith.MaxSIOp: "gt",
    arith.MinUIOp: "ult",
    arith.MaxUIOp: "ugt",
}
"""The comparison under which each picks its first operand."""
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
FUNCTIONS: dict[type[Operation], str] = {
    arith.MaximumfOp: "max",
    arith.MinimumfOp: "min",
    math.AbsFOp: "fabs",
    math.RoundEvenOp: "rint",
    math.PowFOp: "pow",
    **{
        op: op.name.removeprefix("math.")
        for op in (
            *(math.FmaOp, math.CopySignOp, math.FloorOp, math.CeilOp, math.TruncOp, math.SqrtOp),
            *(math.CbrtOp, math.ExpOp, math.Exp2Op, math.ExpM1Op, math.LogOp, math.Log2Op),
            *(math.Log1pOp, math.SinOp, math.CosOp, math.TanOp, math.TanhOp, math.Atan2Op),
            math.ErfOp,
        )
    },
}
"""libm's name for the f64 function. max and min, which keep a NaN, are the header's."""


def function_of(op: Operation) -> str | None:
    """The name of the function that an op is, if it is one."""
    return op.function.data if isinstance(op, shared.MathOp) else FUNCTIONS.get(type(op))


def unsigned(dtype: DType) -> str:
    return f"u{dtype.bits}"


def is_plain(op: Operation) -> bool:
    """Whether C's operator on signed operands means what an op of `OPERATORS` does."""
    if type(op) in WRAPPING_OPERATORS:
        flags = op.properties.get("overflowFlags")
        no_wrap = arith.IntegerOverflowFlag.NSW
        return isinstance(flags, arith.IntegerOverflowAttr) and no_wrap in flags.data
    return type(op) not in UNSIGNED_OPERATORS


def literal(number: float, dtype: DType) -> str:
    """Text that reads back as exactly this number, and can stand beside any operator."""
    if dtype is BOOL:
        return "1" if number else "0"
    if not dtype.is_float:
        text = f"{number}LL" if abs(number) >= 1 << 31 else str(number)
        return f"({number + 1}LL - 1)" if number == -(1 << 63) else _enclosed(text)
    if python_math.isnan(number):
        return "NAN"
    if python_math.isinf(number):
        return "INFINITY" if number > 0 else "(-INFINITY)"
    return _enclosed(f"{np.float32(number)!s}f" if dtype is F32 else repr(number))


def _enclosed(text: str) -> str:
    return f"({text})" if text[0] == "-" else text


def comparison(predicate: str, lhs: str, rhs: str, unsigned_type: str) -> str:
    if predicate in RELATIONS:
        return f"{lhs} {RELATIONS[predicate]} {rhs}"
    return f"({unsigned_type}){lhs} {RELATIONS[predicate[1:]]} ({unsigned_type}){rhs}"


def operator(op: Operation, dtype: DType, lhs: str, rhs: str) -> str:
    """An op of `OPERATORS`."""
    symbol = OPERATORS[type(op)]
    if is_plain(op):
        return f"{lhs} {symbol} {rhs}"
    # C would promote a narrow unsigned product to int, where it may overflow.
    cast = "u32" if type(op) in WRAPPING_OPERATORS and dtype.bits < 32 else unsigned(dtype)
    return f"({dtype})(({cast}){lhs} {symbol} ({cast}){rhs})"


def conversion(op: shared.ConvertOp, operands: Sequence[str]) -> str:
    source, target = element_of(op.input), element_of(op.result)
    if source.accumulator is not source:
        return f"widen_{source}({operands[0]})"
    if target.accumulator is not target:
        return f"narrow_{target}({operands[0]})"
    integer = source if source.is_integer else target
    through = f"({unsigned(integer)})" if op.unsigned and integer.is_integer else ""
    return f"({target}){through}{operands[0]}"
