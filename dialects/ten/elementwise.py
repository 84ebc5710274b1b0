"""The elementwise ops: one base class, and one table that gives each its NumPy meaning.

Operands have one shape. Ops on f16 and bf16 compute in f32 and round to their result type.
In a kernel's body the same ops work on scalars.
"""

# ruff: noqa: E501 (the table has one row for each op)

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, result_def, traits_def, var_operand_def
from xdsl.traits import Commutative, OpTrait, Pure
from xdsl.utils.exceptions import VerifyException

from ..base import Op, listed
from ..interfaces import (
    AxisMap,
    HasAxisMaps,
    Linear,
    PerElement,
    ZeroGradient,
    same_axes,
)
from ..types import BOOL, F32, U32, DType, dtype_of, layout_of, shape_of, tensor

Array = NDArray[Any]
Signature = Literal["same", "compare", "select", "cast", "bitcast", "hash"]
_KINDS = {"b": "bool", "i": "signed integer", "u": "unsigned integer", "f": "float"}


class Elementwise(Op, PerElement, HasAxisMaps):
    """An op that computes each element of its result from the same element of its operands."""

    inputs = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())
    SYNTAX = "$inputs"
    PRINTS_OPERAND_TYPES = False

    MNEMONIC: ClassVar[str]
    ARITY: ClassVar[int]
    KINDS: ClassVar[str]
    """The kinds of element type that it takes, out of "biuf"."""
    SIGNATURE: ClassVar[Signature]
    COST: ClassVar[int]
    """Rough count of machine instructions."""
    MEANING: ClassVar[Callable[..., Array]]

    def __init__(self, *inputs: SSAValue, dtype: DType | None = None) -> None:
        """`dtype` is the result's, and only casts need it."""
        self.setup(inputs, [self.infer([each.type for each in inputs], dtype)])

    def verify_(self) -> None:
        self.expect(self.infer(self.operand_types, dtype_of(self.result)))

    @classmethod
    def infer(cls, types: Sequence[Attribute], dtype: DType | None) -> Attribute:
        if len(types) != cls.ARITY:
            raise VerifyException(f"'{cls.name}' takes {cls.ARITY} operands, not {len(types)}")
        shape, element = layout = layout_of(types[-1])
        for position, type in enumerate(types[:-1]):
            is_condition = cls.SIGNATURE == "select" and position == 0
            wanted = (shape, BOOL) if is_condition else layout
            if layout_of(type) != wanted or _is_tensor(type) != _is_tensor(types[-1]):
                need = "an i1 condition and " if cls.SIGNATURE == "select" else ""
                problem = f"'{cls.name}' needs {need}operands of one shape and element type"
                raise VerifyException(f"{problem}, but has {listed(types)}")
        if element.kind not in cls.KINDS or (cls.SIGNATURE == "hash" and element is not U32):
            kinds = "ui32" if cls.SIGNATURE == "hash" else " or ".join(_KINDS[k] for k in cls.KINDS)
            raise VerifyException(f"'{cls.name}' needs {kinds} elements, but has {types[-1]}")
        if cls.SIGNATURE == "compare":
            dtype = BOOL
        elif cls.SIGNATURE not in ("cast", "bitcast"):
            return types[-1]
        assert dtype is not None, "a cast needs its result's element type"
        if cls.SIGNATURE == "bitcast" and dtype.bits != element.bits:
            raise VerifyException(f"'{cls.name}' needs types of one width, not {element}, {dtype}")
        return tensor(shape_of(types[-1]), dtype) if _is_tensor(types[-1]) else dtype.type

    @classmethod
    def evaluate(cls, inputs: Sequence[Array], source: DType, result: DType) -> Array:
        """The op on arrays that broadcast together. `source` is the last operand's type."""
        if cls.SIGNATURE == "bitcast":
            return np.asarray(inputs[0]).view(result.numpy)
        if source.accumulator is not source and cls.SIGNATURE != "select":
            inputs = [each.astype(np.float32) for each in inputs]
        with np.errstate(all="ignore"):
            extra = (result,) if cls.SIGNATURE == "cast" else ()
            return np.asarray(cls.MEANING(*inputs, *extra)).astype(result.numpy, copy=False)

    @property
    def instructions(self) -> int:
        return self.COST

    def axis_maps(self) -> list[AxisMap]:
        return same_axes(self, range(len(shape_of(self.result))))

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        return type(self)(*operands, dtype=dtype_of(self.result))


def _is_tensor(type: Attribute) -> bool:
    return type.name == TensorType.name


ELEMENTWISE: dict[str, type[Elementwise]] = {}
"""Every elementwise op, by its name without the dialect."""


def _define(
    mnemonic: str,
    arity: int,
    kinds: str,
    meaning: Callable[..., Array],
    doc: str,
    signature: Signature = "same",
    cost: int = 1,
    traits: Sequence[OpTrait] = (),
) -> type[Elementwise]:
    members = {
        "name": f"ten.{mnemonic}",
        "MNEMONIC": mnemonic,
        "ARITY": arity,
        "KINDS": kinds,
        "SIGNATURE": signature,
        "COST": cost,
        "traits": traits_def(*traits),
        "PRINTS_OPERAND_TYPES": signature in ("cast", "bitcast"),
        "__doc__": doc,
        "__module__": __name__,
    }
    op: Any = type(f"{mnemonic.title()}Op", (Elementwise,), members)
    ELEMENTWISE[mnemonic] = irdl_op_definition(op)
    op.MEANING = staticmethod(meaning)
    return op


def _divide(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return x / y
    safe = np.where(y == 0, np.ones_like(y), y)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, safe)) // safe)


def _remainder(x: Array, y: Array) -> Array:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _power(x: Array, y: Array) -> Array:
    """For a scalar or broadcast 0.5 NumPy takes the square root, which differs at -inf and -0."""
    return np.power(np.where((y == 0.5) & (np.isinf(x) | (x == 0)), np.abs(x), x), y)


def ordering_zeros(extreme: Callable[..., Array]) -> Callable[..., Array]:
    """`extreme`, which takes maxima or minima of its arguments, with -0 less than 0.

    NumPy gives either zero. The sign of a maximum is the maximum of the signs.
    """

    def function(*inputs: Array) -> Array:
        result = np.asarray(extreme(*inputs))
        if result.dtype.kind != "f" or result.all():
            return result
        return np.copysign(result, extreme(*(np.copysign(np.ones_like(x), x) for x in inputs)))

    return function


def _sign(x: Array) -> Array:
    return np.where(x == 0, x, np.sign(x))


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1 / (1 + small), small / (1 + small))


def _by_element(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return np.vectorize(function, otypes=[np.float64])


def _unsigned(x: Array) -> Array:
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def _leading_zeros(x: Array) -> Array:
    smeared = _unsigned(x)
    for step in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> step
    return 8 * x.dtype.itemsize - np.bitwise_count(smeared)


def _cast(x: Array, to: DType) -> Array:
    if to.is_integer and x.dtype.kind == "f":
        too_high, too_low = x >= float(to.highest + 1), x <= float(to.lowest)
        inside = np.where(too_high | too_low | np.isnan(x), 0, x).astype(to.numpy)
        highest, lowest = np.array(to.highest, to.numpy), np.array(to.lowest, to.numpy)
        return np.where(too_high, highest, np.where(too_low, lowest, inside))
    return x.astype(np.float32) if to.accumulator is F32 else x


THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
THREEFRY_PARITY = 0x1BD11BDA


def _threefry(key0: Array, key1: Array, count0: Array, count1: Array) -> Array:
    keys = key0, key1, key0 ^ key1 ^ np.uint32(THREEFRY_PARITY)
    x, y = count0 + key0, count1 + key1
    for round in range(20):
        rotation = THREEFRY_ROTATIONS[round % 8]
        x = x + y
        y = (y << rotation | y >> 32 - rotation) ^ x
        if round % 4 == 3:
            injection = round // 4 + 1
            x, y = x + keys[injection % 3], y + keys[(injection + 1) % 3] + np.uint32(injection)
    return x ^ y


# fmt: off
NegOp = _define("neg", 1, "iuf", np.negative, "-x. Integers wrap.", traits=[Linear()])
AbsOp = _define("abs", 1, "iuf", np.abs, "|x|. The lowest signed integer stays as it is.")
SignOp = _define("sign", 1, "iuf", _sign, "-1 or 1; a zero or NaN stays as it is.", cost=3, traits=[ZeroGradient()])
FloorOp = _define("floor", 1, "f", np.floor, "Rounds down.", traits=[ZeroGradient()])
CeilOp = _define("ceil", 1, "f", np.ceil, "Rounds up.", traits=[ZeroGradient()])
TruncOp = _define("trunc", 1, "f", np.trunc, "Rounds toward zero.", traits=[ZeroGradient()])
RoundOp = _define("round", 1, "f", np.rint, "Rounds to the nearest integer, ties to even.", traits=[ZeroGradient()])
SqrtOp = _define("sqrt", 1, "f", np.sqrt, "The square root.", cost=8)
RsqrtOp = _define("rsqrt", 1, "f", lambda x: 1 / np.sqrt(x), "1 / sqrt(x).", cost=14)
CbrtOp = _define("cbrt", 1, "f", np.cbrt, "The cube root.", cost=100)
ExpOp = _define("exp", 1, "f", np.exp, "e to the x.", cost=14)
Expm1Op = _define("expm1", 1, "f", np.expm1, "exp(x) - 1, accurate near 0.", cost=30)
LogOp = _define("log", 1, "f", np.log, "The natural logarithm.", cost=22)
Log1pOp = _define("log1p", 1, "f", np.log1p, "log(1 + x), accurate near 0.", cost=30)
SinOp = _define("sin", 1, "f", np.sin, "The sine.", cost=30)
CosOp = _define("cos", 1, "f", np.cos, "The cosine.", cost=30)
TanOp = _define("tan", 1, "f", np.tan, "The tangent.", cost=100)
TanhOp = _define("tanh", 1, "f", np.tanh, "The hyperbolic tangent.", cost=20)
SigmoidOp = _define("sigmoid", 1, "f", _sigmoid, "1 / (1 + exp(-x)).", cost=20)
ErfOp = _define("erf", 1, "f", _by_element(math.erf), "The error function.", cost=24)
ErfcOp = _define("erfc", 1, "f", _by_element(math.erfc), "1 - erf(x), accurate far out.", cost=30)

AddOp = _define("add", 2, "iuf", np.add, "x + y. Integers wrap.", traits=[Commutative(), Linear()])
SubOp = _define("sub", 2, "iuf", np.subtract, "x - y. Integers wrap.", traits=[Linear()])
MulOp = _define("mul", 2, "iuf", np.multiply, "x * y. Integers wrap.", traits=[Commutative()])
DivOp = _define("div", 2, "iuf", _divide, "x / y. Integers round toward zero; by 0, all bits are set.", cost=6)
RemOp = _define("rem", 2, "iuf", _remainder, "The remainder, with x's sign. An integer by 0 gives x.", cost=100)
PowOp = _define("pow", 2, "f", _power, "x to the y, as in C.", cost=100)
Atan2Op = _define("atan2", 2, "f", np.arctan2, "The angle of the point (second, first).", cost=100)
MaxOp = _define("max", 2, "biuf", ordering_zeros(np.maximum), "The larger; NaN if either is. -0 is less than 0.", cost=2)
MinOp = _define("min", 2, "biuf", ordering_zeros(np.minimum), "The smaller; NaN if either is. -0 is less than 0.", cost=2)
ChainOp = _define("chain", 2, "f", lambda g, x: np.where(g == 0, 0, g * x), "g * x, but 0 where g is 0, whatever x is.", cost=2)

NotOp = _define("not", 1, "biu", np.invert, "Flips every bit.")
AndOp = _define("and", 2, "biu", np.bitwise_and, "Bitwise and.", traits=[Commutative()])
OrOp = _define("or", 2, "biu", np.bitwise_or, "Bitwise or.", traits=[Commutative()])
XorOp = _define("xor", 2, "biu", np.bitwise_xor, "Bitwise exclusive or.", traits=[Commutative()])
ShlOp = _define("shl", 2, "iu", np.left_shift, "x << y. A count outside the width shifts every bit out.", cost=2)
ShrOp = _define("shr", 2, "iu", np.right_shift, "x >> y, keeping a sign. A count outside the width shifts every bit out.", cost=2)
PopcountOp = _define("popcount", 1, "iu", lambda x: np.bitwise_count(_unsigned(x)), "The number of bits set.", cost=12)
ClzOp = _define("clz", 1, "iu", _leading_zeros, "The number of leading zero bits.", cost=24)
ThreefryOp = _define("threefry", 4, "u", _threefry, "Threefry-2x32-20 of a key and a counter, two words each; the xor of its two words.", "hash", 80)

EqOp = _define("eq", 2, "biuf", np.equal, "x == y.", "compare", traits=[Commutative()])
NeOp = _define("ne", 2, "biuf", np.not_equal, "x != y; true for NaN.", "compare", traits=[Commutative()])
LtOp = _define("lt", 2, "biuf", np.less, "x < y.", "compare")
LeOp = _define("le", 2, "biuf", np.less_equal, "x <= y.", "compare")
GtOp = _define("gt", 2, "biuf", np.greater, "x > y.", "compare")
GeOp = _define("ge", 2, "biuf", np.greater_equal, "x >= y.", "compare")
SelectOp = _define("select", 3, "biuf", np.where, "The second operand where the first is true, else the third.", "select")
CastOp = _define("cast", 1, "biuf", _cast, "Converts. Integers wrap; a float saturates, NaN to 0; f16 and bf16 are reached through f32.", "cast")
BitcastOp = _define("bitcast", 1, "biuf", np.asarray, "The same bits as another type of that width.", "bitcast", 0)
# fmt: on
