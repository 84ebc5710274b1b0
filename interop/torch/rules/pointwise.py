"""The table's rules for elementwise ops."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....dialects.sizes import bound, lowest
from ....frontend import api as bl
from ....frontend.tracing import Tracer, builder, value_of
from .table import converted, element, rule, widened


def _operand(x: Any, out: torch.Tensor, is_factor: bool) -> Any:
    """An operand as PyTorch's kernels take it: rounded to the result's type, then widened.

    A scalar is not rounded if it is a factor or a divisor, nor on a GPU.
    """
    if x is None or isinstance(x, str):
        return x
    is_exact = (is_factor or not out.is_cpu) and not (isinstance(x, Tracer) and x.ndim)
    return widened(x if is_exact else converted(x, element(out.dtype)), out.dtype)


_WITH_FACTORS = ("mul", "div", "prims::fma")


def pointwise(name: str, function: Callable[..., Any]) -> None:
    @rule(name, takes_numbers=True)
    def _(out: torch.Tensor, *args: Any, **options: Any) -> Any:
        take = functools.partial(_operand, out=out, is_factor=name in _WITH_FACTORS)
        return function(*map(take, args), **{key: take(x) for key, x in options.items()})


def _add(x: Any, y: Any, alpha: Any = None) -> Any:
    return bl.add(x, y if alpha is None else y * alpha)


def _subtract(x: Any, y: Any, alpha: Any = None) -> Any:
    return bl.subtract(x, y if alpha is None else y * alpha)


def _truncated_remainder(x: Any, y: Any) -> Any:
    return Tracer(builder().apply("rem", *map(value_of, bl.broadcast_arrays(x, y))))


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return bl.trunc(Tracer(builder().div(*map(value_of, bl.broadcast_arrays(x, y)))))
    return bl.floor_divide(x, y) if rounding_mode else bl.divide(x, y)


_DIVISIONS = ("aten::div", "aten::fmod", "aten::remainder", "prims::div")


def may_divide_by_zero(op: Any, out: Any) -> bool:
    if not (isinstance(op, torch._ops.OpOverload) and op._schema.name in _DIVISIONS):
        return False
    return out.is_cpu and out.numel() != 0 and not out.is_floating_point()


def divides_by_zero(op: Any, out: Any, args: Sequence[Any]) -> Any:
    """Whether a division of integers fails, as it does on a CPU; None for an op that cannot."""
    if not may_divide_by_zero(op, out):
        return None
    if not isinstance(args[1], Tracer) and _is_never_zero(args[1], out):
        return None
    return bl.any(widened(args[1], out.dtype) == 0)


def _is_never_zero(number: int, out: Any) -> bool:
    """After it has wrapped to the type of `out`."""
    return lowest(number % (1 << 8 * out.element_size())) > 0


@rule("pow", takes_numbers=True)
def _power(out: torch.Tensor, x: Any, y: Any) -> Any:
    x = widened(x, out.dtype)
    if isinstance(y, int | float) and y in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(y))
    special = {0.5: bl.sqrt, -0.5: bl.rsqrt, -1: bl.reciprocal}
    if isinstance(y, int | float) and y in special and out.is_floating_point():
        return special[y](x)
    return bl.pow(x, widened(y, out.dtype))


_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor ceil copysign cos
    cosh erf erfc exp expm1 floor hypot log log10 log1p log2 maximum minimum reciprocal remainder
    bitwise_left_shift bitwise_right_shift rsqrt sin sinh sqrt tan tanh trunc
"""
_POINTWISE: dict[str, Callable[..., Any]] = {name: getattr(bl, name) for name in _SAME_NAME.split()}
_POINTWISE |= {
    "add": _add,
    "sub": _subtract,
    "mul": bl.multiply,
    "div": _divide,
    "prims::div": lambda x, y: _divide(x, y, None if x.element.is_float else "trunc"),
    "prims::fma": lambda x, y, z: x * y + z,
    "fmod": _truncated_remainder,
    "neg": bl.negative,
    "exp2": lambda x: bl.pow(2.0, x),
    "round.default": bl.round,
    "sign": lambda x: bl.where(bl.isnan(x), 0, bl.sign(x)),
    "sigmoid": bl.logistic,
    "relu": lambda x: bl.maximum(x, 0),
    "clamp": lambda x, min=None, max=None: bl.clip(x, min, max),
    "bitwise_not": bl.bitwise_invert,
}
for _name, _function in _POINTWISE.items():
    pointwise(_name, _function)


def _for_promotion(x: Any) -> Any:
    """A value that `torch.result_type` treats as it would treat `x`."""
    if not isinstance(x, Tracer):
        return bound(x)
    if x.weak:
        return x.element.numpy.type(0).item()
    return torch.empty([1] * x.ndim, dtype=getattr(torch, x.element.numpy_name), device="meta")


def _comparison(name: str, function: Callable[..., Any]) -> None:
    @rule(name, takes_numbers=True)
    def _(out: torch.Tensor, *pair: Any) -> Any:
        dtype = element(torch.result_type(*map(_for_promotion, pair)))
        return function(*(converted(x, dtype) for x in pair))


def _predicate(name: str) -> None:
    rule(name)(lambda out, *args: getattr(bl, name)(*args))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name, getattr(operator, _name))
for _name in ("isnan", "isinf", "signbit"):
    _predicate(_name)
for _name in ("and", "or", "xor", "not"):
    _predicate(f"logical_{_name}")


@rule("where.self")
def _where(out: torch.Tensor, condition: Any, x: Any, y: Any) -> Any:
    return bl.where(condition, bl.astype(x, element(out.dtype)), bl.astype(y, element(out.dtype)))
