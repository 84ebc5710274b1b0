"""Scalar emission: each elementwise op of `ten` in `arith` and `math`, at any lane count.

A rule gets the builder, the type of the op's last operand, and operands with equal lane counts.
It must give exactly the op's NumPy meaning, and may not trap on any input: pure ops are hoisted,
and masked-off lanes hold anything. The result is rounded to f16 or bf16 for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects import arith, math
from xdsl.ir import Operation, SSAValue

from ...dialects import shared
from ...dialects.base import Word
from ...dialects.registers import held, stored
from ...dialects.ten.elementwise import THREEFRY_PARITY, THREEFRY_ROTATIONS
from ...dialects.types import BOOL, DType
from .values import Values

Rule = Callable[..., SSAValue]
EMISSIONS: dict[str, Rule] = {}
"""The rule of each elementwise op, by its mnemonic."""

# These give a 16-bit float, or no float, from 16-bit floats.
_EXACT = {"neg", "abs", "sign", "floor", "ceil", "trunc", "round", "rem", "max", "min", "select"}
_EXACT |= {"eq", "ne", "lt", "le", "gt", "ge"}


def emit(
    code: Values, mnemonic: str, dtype: DType, operands: Sequence[SSAValue], to: DType | None = None
) -> SSAValue:
    rule = EMISSIONS[mnemonic]
    if mnemonic in ("cast", "bitcast"):
        return operands[0] if to is dtype else rule(code, dtype, operands[0], to)
    result = rule(code, dtype, *code.matched(*operands))
    return result if mnemonic in _EXACT else code.rounded(result, dtype)


def emission(mnemonic: str) -> Callable[[Rule], Rule]:
    """Registers the decorated function as the scalar form of `ten.<mnemonic>`."""

    def register(rule: Rule) -> Rule:
        assert mnemonic not in EMISSIONS, f"{mnemonic} already has an emission"
        EMISSIONS[mnemonic] = rule
        return rule

    return register


def _one_op(**by_kinds: type[Operation]) -> Rule:
    """One op, chosen by the kind of the elements: `_one_op(iu=AddiOp, f=AddfOp)`."""
    ops = {kind: op for kinds, op in by_kinds.items() for kind in kinds}
    return lambda code, dtype, *operands: code.op(ops[dtype.kind], *operands)


def _function(name: str) -> Rule:
    return lambda code, _, *xs: code.pure(shared.MathOp, xs, xs[0].type, function=Word(name))


def _comparison(predicate: str) -> Rule:
    def rule(code: Values, dtype: DType, x: SSAValue, y: SSAValue) -> SSAValue:
        if dtype is not BOOL:
            ordered = dtype.kind == "u" and predicate not in ("eq", "ne")
            return code.compare(f"u{predicate}" if ordered else predicate, x, y)
        if predicate == "ne":
            return code.op(arith.XOrIOp, x, y)
        x, y = (y, x) if predicate in ("gt", "ge") else (x, y)
        kind = {"eq": arith.XOrIOp, "lt": arith.AndIOp, "gt": arith.AndIOp}.get(predicate)
        return code.op(kind or arith.OrIOp, _not(code, BOOL, x), y)

    return rule


EMISSIONS |= {name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
EMISSIONS |= {
    "floor": _one_op(f=math.FloorOp),
    "ceil": _one_op(f=math.CeilOp),
    "trunc": _one_op(f=math.TruncOp),
    "round": _one_op(f=math.RoundEvenOp),
    "sqrt": _one_op(f=math.SqrtOp),
    "cbrt": _one_op(f=math.CbrtOp),
    "exp": _one_op(f=math.ExpOp),
    "expm1": _one_op(f=math.ExpM1Op),
    "log": _one_op(f=math.LogOp),
    "log1p": _one_op(f=math.Log1pOp),
    "sin": _one_op(f=math.SinOp),
    "cos": _one_op(f=math.CosOp),
    "tan": _one_op(f=math.TanOp),
    "tanh": _one_op(f=math.TanhOp),
    "erf": _one_op(f=math.ErfOp),
    "erfc": _function("erfc"),
    "sigmoid": _function("sigmoid"),
    "pow": _one_op(f=math.PowFOp),
    "atan2": _one_op(f=math.Atan2Op),
    "add": _one_op(iu=arith.AddiOp, f=arith.AddfOp),
    "sub": _one_op(iu=arith.SubiOp, f=arith.SubfOp),
    "mul": _one_op(iu=arith.MuliOp, f=arith.MulfOp),
    "max": _one_op(b=arith.OrIOp, i=arith.MaxSIOp, u=arith.MaxUIOp, f=arith.MaximumfOp),
    "min": _one_op(b=arith.AndIOp, i=arith.MinSIOp, u=arith.MinUIOp, f=arith.MinimumfOp),
    "and": _one_op(biu=arith.AndIOp),
    "or": _one_op(biu=arith.OrIOp),
    "xor": _one_op(biu=arith.XOrIOp),
    "select": lambda code, _, mask, x, y: code.select(mask, x, y),
}


@emission("not")
def _not(code: Values, dtype: DType, x: SSAValue) -> SSAValue:
    return code.op(arith.XOrIOp, x, code.constant(-1, dtype))


@emission("neg")
def _neg(code: Values, dtype: DType, x: SSAValue) -> SSAValue:
    if dtype.is_float:
        return code.op(arith.NegfOp, x)
    return code.op(arith.SubiOp, code.constant(0, dtype), x)


@emission("abs")
def _abs(code: Values, dtype: DType, x: SSAValue) -> SSAValue:
    if dtype.is_float:
        return code.op(math.AbsFOp, x)
    return x if dtype.kind == "u" else code.op(arith.MaxSIOp, x, _neg(code, dtype, x))


@emission("sign")
def _sign(code: Values, dtype: DType, x: SSAValue) -> SSAValue:
    zero, one = code.constant(0, dtype), code.constant(1, dtype)
    if dtype.kind == "u":
        return code.op(arith.MinUIOp, x, one)
    not_positive = code.select(code.compare("lt", x, zero), code.constant(-1, dtype), x)
    return code.select(code.compare("gt", x, zero), one, not_positive)


@emission("rsqrt")
def _rsqrt(code: Values, dtype: DType, x: SSAValue) -> SSAValue:
    return code.op(arith.DivfOp, code.constant(1, dtype), code.op(math.SqrtOp, x))


@emission("chain")
def _chain(code: Values, dtype: DType, g: SSAValue, x: SSAValue) -> SSAValue:
    zero = code.constant(0, dtype)
    return code.select(code.compare("ne", g, zero), code.op(arith.MulfOp, g, x), zero)


def _divided(code: Values, dtype: DType, x: SSAValue, y: SSAValue, quotient: bool) -> SSAValue:
    """Divides by 1 in place of 0 and -1, on which machines trap, and then mends the result."""
    signed = dtype.kind == "i"
    kind = ((arith.RemUIOp, arith.RemSIOp), (arith.DivUIOp, arith.DivSIOp))[quotient][signed]
    if code.number(y) not in (None, 0, -1):
        return code.op(kind, x, y)
    one, ones = code.constant(1, dtype), code.constant(-1, dtype)
    by_zero, by_minus_one = (
        code.compare("eq", y, each) for each in (code.constant(0, dtype), ones)
    )
    traps = code.op(arith.OrIOp, by_zero, by_minus_one) if signed else by_zero
    result = code.op(kind, x, code.select(traps, one, y))
    if signed and quotient:
        result = code.select(by_minus_one, _neg(code, dtype, x), result)
    return code.select(by_zero, ones if quotient else x, result)


@emission("div")
def _div(code: Values, dtype: DType, x: SSAValue, y: SSAValue) -> SSAValue:
    return code.op(arith.DivfOp, x, y) if dtype.is_float else _divided(code, dtype, x, y, True)


@emission("rem")
def _rem(code: Values, dtype: DType, x: SSAValue, y: SSAValue) -> SSAValue:
    if dtype.is_float:
        return _function("fmod")(code, dtype, x, y)
    return _divided(code, dtype, x, y, False)


def _shift(code: Values, kind: type[Operation], dtype: DType, x: SSAValue, y: SSAValue) -> SSAValue:
    if (count := code.number(y)) is not None and 0 <= count < dtype.bits:
        return code.op(kind, x, y)
    last = code.constant(dtype.bits - 1, dtype)
    shifted = code.op(kind, x, code.op(arith.MinUIOp, y, last))
    if kind is arith.ShRSIOp:
        return shifted
    return code.select(code.compare("ule", y, last), shifted, code.constant(0, dtype))


@emission("shl")
def _shl(code: Values, dtype: DType, x: SSAValue, y: SSAValue) -> SSAValue:
    return _shift(code, arith.ShLIOp, dtype, x, y)


@emission("shr")
def _shr(code: Values, dtype: DType, x: SSAValue, y: SSAValue) -> SSAValue:
    return _shift(code, arith.ShRSIOp if dtype.kind == "i" else arith.ShRUIOp, dtype, x, y)


def _steps(dtype: DType) -> list[int]:
    return [step for step in (1, 2, 4, 8, 16, 32) if step < dtype.bits]


@emission("popcount")
def _popcount(code: Values, dtype: DType, x: SSAValue) -> SSAValue:
    """Adds neighbouring fields of 1 bit, then of 2, of 4..."""
    for step in _steps(dtype):
        fields = code.constant(((1 << dtype.bits) - 1) // ((1 << step) + 1), dtype)
        upper = code.op(arith.ShRUIOp, x, code.constant(step, dtype))
        x = code.op(arith.AddiOp, *(code.op(arith.AndIOp, each, fields) for each in (x, upper)))
    return x


@emission("clz")
def _clz(code: Values, dtype: DType, x: SSAValue) -> SSAValue:
    """Sets every bit below the highest, and counts the others."""
    for step in _steps(dtype):
        x = code.op(arith.OrIOp, x, code.op(arith.ShRUIOp, x, code.constant(step, dtype)))
    return _popcount(code, dtype, _not(code, dtype, x))


@emission("threefry")
def _threefry(code: Values, dtype: DType, *words: SSAValue) -> SSAValue:
    add = lambda a, b: code.op(arith.AddiOp, a, b)
    xor = lambda a, b: code.op(arith.XOrIOp, a, b)
    number = lambda value: code.constant(value, dtype)
    key0, key1, count0, count1 = words
    keys = key0, key1, xor(xor(key0, key1), number(THREEFRY_PARITY))
    x, y = add(count0, key0), add(count1, key1)
    for injection in range(1, 6):
        for by in THREEFRY_ROTATIONS[:4] if injection % 2 else THREEFRY_ROTATIONS[4:]:
            x = add(x, y)
            up, down = (
                code.op(arith.ShLIOp, y, number(by)),
                code.op(arith.ShRUIOp, y, number(32 - by)),
            )
            y = xor(code.op(arith.OrIOp, up, down), x)
        x = add(x, keys[injection % 3])
        y = add(y, add(keys[(injection + 1) % 3], number(injection)))
    return xor(x, y)


@emission("cast")
def _cast(code: Values, source: DType, x: SSAValue, to: DType) -> SSAValue:
    zero = code.constant(0, source)
    if to is BOOL:
        return code.compare("ne", x, zero)
    if not (source.is_float and to.is_integer):
        return code.rounded(code.convert(x, held(to), unsigned=source.kind == "u"), to)
    floor, ceiling = (code.constant(end, held(source)) for end in (to.lowest, to.highest + 1))
    inside = code.op(arith.AndIOp, code.compare("gt", x, floor), code.compare("lt", x, ceiling))
    result = code.convert(code.select(inside, x, zero), held(to), unsigned=to.kind == "u")
    if to.kind == "i":
        result = code.select(code.compare("le", x, floor), code.constant(to.lowest, to), result)
    return code.select(code.compare("ge", x, ceiling), code.constant(to.highest, to), result)


@emission("bitcast")
def _bitcast(code: Values, source: DType, x: SSAValue, to: DType) -> SSAValue:
    return code.from_stored(code.bitcast(code.to_stored(x, source), stored(to)), to)
