"""Evaluates the integer arithmetic on shapes, once it is `ten`, to integers and `Size`s."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.sizes import Condition, bound, compare, lowest, maximum, minimum, varies
from ...dialects.types import BOOL, MAX_RANK, DType, count_of, dtype_of, is_static, shape_of

MOST_ELEMENTS = 2 * MAX_RANK
"""Of a tensor that describes a shape: a low and a high padding for each axis."""

Elements = NDArray[np.object_]
"""Each is an integer, a `Size` or a boolean; or None, where the sizes do not decide it."""


def _compared(relation: str, x: int, y: int) -> bool | None:
    answer = compare(relation, x, y)
    return None if isinstance(answer, Condition) else answer


def _truncated(x: int, y: int) -> int | None:
    if lowest(y) < 1 or lowest(x) < 0 < bound(x):
        return None
    return x // y if lowest(x) >= 0 else -(-x // y)


def _remainder(x: int, y: int) -> int | None:
    return None if (quotient := _truncated(x, y)) is None else x - quotient * y


_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: partial(_compared, relation) for name, relation in _RELATIONS.items()},
    "max": maximum,
    "min": minimum,
    "div": _truncated,
    "rem": _remainder,
    "sign": lambda x: maximum(minimum(x, 1), -1),
    "cast": lambda x: x,
}


def _element(mnemonic: str, dtype: DType, *xs: Any) -> Any:
    if mnemonic == "select":
        return None if xs[0] is None else xs[1 if xs[0] else 2]
    if dtype is BOOL and mnemonic in ("and", "or"):
        decisive = mnemonic == "or"
        return decisive if decisive in xs else None if None in xs else not decisive
    if any(x is None for x in xs):
        return None
    if dtype is BOOL and mnemonic in ("not", "cast"):
        return _compared("==" if mnemonic == "not" else "!=", xs[0], 0)
    y = _ARITHMETIC[mnemonic](*xs) if mnemonic in _ARITHMETIC else None
    return y if y is not None and dtype.lowest <= lowest(y) and bound(y) <= dtype.highest else None


def made_by(value: SSAValue | None, mnemonic: str) -> tuple[SSAValue, ...]:
    """The operands of the elementwise op that gives `value`; none if it is another op."""
    op = value and value.owner
    return tuple(op.inputs) if isinstance(op, ten.Elementwise) and mnemonic == op.MNEMONIC else ()


class Known:
    def __init__(self) -> None:
        self._elements: dict[SSAValue, Elements] = {}
        self._spellings: dict[int, int] = {}

    def spelling(self, n: int) -> int:
        """The first size that was met and is `n` in every call, as t is t // 2 + (t + 1) // 2.

        JAX and the rules may reach one size by different steps, and types must be equal as written.
        """
        if varies(n) and n not in self._spellings:
            alike = (m for m in self._spellings.values() if bound(m) == bound(n))
            self._spellings[n] = next((m for m in alike if m - n == 0), n)
        return self._spellings.get(n, n)

    def __call__(self, value: SSAValue) -> list[Any]:
        """The elements in row-major order. A tensor that can be no shape has the one None."""
        pending = [value] if _is_small(value) else []
        while pending:  # a chain of ops may be longer than Python's stack is deep
            op = (x := pending[-1]).owner
            operands = op.operands if isinstance(op, Operation) else ()
            if x in self._elements:
                pending.pop()
            elif not isinstance(op, Operation) or not all(map(_is_small, operands)):
                self._elements[x] = np.full(shape_of(x), None)
            elif missing := [each for each in operands if each not in self._elements]:
                pending += missing
            else:
                self._elements[x] = self._evaluated(op, x, *map(self._elements.get, operands))
        return list(self._elements[value].flat) if _is_small(value) else [None]

    def _evaluated(self, op: Operation, result: SSAValue, *xs: Any) -> Elements:
        shape = shape_of(result)
        match op:
            case ten.ConstantOp():
                return op.array().astype(object)
            case ten.SizeOp():
                return _shaped([op.value.data], ())
            case ten.ReshapeOp():
                return xs[0].reshape(shape)
            case ten.BroadcastOp():
                extents = dict(zip(op.axes.data, xs[0].shape))
                spread = xs[0].reshape([extents.get(axis, 1) for axis in range(len(shape))])
                return np.broadcast_to(spread, shape)
            case ten.ConcatOp():
                return np.concatenate(xs, op.axis.data)
            case ten.SliceOp() if all(type(n) is int for n in op.start.data + op.step.data):
                return xs[0][tuple(map(slice, op.start.data, op.stop.data, op.step.data))]
            case ten.Elementwise():
                if (rounded := self._rounded_down(op)) is not None:
                    return _shaped([rounded], ())
                each = partial(_element, op.MNEMONIC, dtype_of(result))
                return _shaped(list(map(each, *(x.flat for x in xs))), shape)
            case _:
                return np.full(shape, None)

    def _rounded_down(self, op: ten.Elementwise) -> int | None:
        """x // d or x % d, if this ends JAX's correction of a division that rounds toward 0.

        x // d = select(sign(x) != sign(d) and rem(x, d) != 0, div(x, d) - 1, div(x, d))
        x % d = select((rem(x, d) < 0) != (d < 0) and rem(x, d) != 0, rem(x, d) + d, rem(x, d))
        """
        if op.MNEMONIC != "select" or shape_of(op.result):
            return None
        test, corrected, plain = op.inputs
        number = lambda value: self._elements[value].item()
        is_quotient = bool(made_by(plain, "div"))
        if not (pair := made_by(plain, "div") or made_by(plain, "rem")):
            return None
        x, d = map(number, pair)
        if x is None or d is None or lowest(d) < 1:
            return None

        def formula(value: SSAValue) -> Any:
            if value is pair[0]:
                return "x"
            if isinstance(inner := value.owner, ten.Elementwise) and depends(value, 4):
                return (inner.MNEMONIC, *map(formula, inner.inputs))
            return number(value)

        def depends(value: SSAValue, depth: int) -> bool:
            inputs = inner.inputs if isinstance(inner := value.owner, ten.Elementwise) else ()
            return value is pair[0] or (depth > 0 and any(depends(y, depth - 1) for y in inputs))

        rest = ("rem", "x", d)
        differ = ("ne", ("sign", "x"), 1) if is_quotient else ("ne", ("lt", rest, 0), False)
        step = ("sub", ("div", "x", d), 1) if is_quotient else ("add", rest, d)
        if (formula(test), formula(corrected)) != (("and", differ, ("ne", rest, 0)), step):
            return None
        return x // d if is_quotient else x % d


def _is_small(value: SSAValue) -> bool:
    return is_static(value) and not dtype_of(value).is_float and count_of(value) <= MOST_ELEMENTS


def _shaped(elements: list[Any], shape: tuple[int, ...]) -> Elements:
    return np.fromiter(elements, object, len(elements)).reshape(shape)
