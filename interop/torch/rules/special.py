"""The table's rules for special functions, for the parts of a float, and for running extremes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....dialects.ten import CumulateOp
from ....dialects.ten.special import SPECIAL
from ....dialects.types import F64, I64
from ....frontend import api as bl
from ....frontend.array import gamma
from ....frontend.array.bessel import bessel_i
from ....frontend.tracing import Tracer, builder, value_of
from .pointwise import pointwise
from .table import Unsupported, converted, element, rule, widened

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
    "special_zeta": gamma.zeta,
    "i0": partial(bessel_i, 0, scaled=False),
    "special_i0e": partial(bessel_i, 0, scaled=True),
    "special_i1": partial(bessel_i, 1, scaled=False),
    "special_i1e": partial(bessel_i, 1, scaled=True),
    "erfinv": lambda x: Tracer(SPECIAL["erf_inv"](builder(), x.value)),
    "angle": lambda x: bl.where(bl.isnan(x), x, bl.where(x < 0, math.pi, bl.zeros_like(x))),
    "fmax": lambda x, y: bl.where(bl.isnan(y) | (x > y), x, y),
    "fmin": lambda x, y: bl.where(bl.isnan(y) | (x < y), x, y),
}
for _name, _function in _FUNCTIONS.items():
    pointwise(_name, _function)


@rule("polygamma")
def _polygamma(out: Tensor, n: int, x: Any) -> Any:
    return gamma.polygamma(n, widened(x, out.dtype))


def _incomplete_gamma(out: Tensor, a: Any, x: Any, *, upper: bool) -> Any:
    if out.dtype == torch.float64:
        raise Unsupported("on torch.float64")
    return gamma.incomplete_gamma(widened(a, out.dtype), widened(x, out.dtype), upper=upper)


rule("igamma")(partial(_incomplete_gamma, upper=False))
rule("igammac")(partial(_incomplete_gamma, upper=True))


# The parts of a float


@rule("round.decimals")
def _round(out: Tensor, x: Any, *, decimals: int) -> Any:
    x, unit = widened(x, out.dtype), 10.0 ** abs(decimals)
    return bl.round(x / unit) * unit if decimals < 0 else bl.round(x * unit) / unit


@rule("nextafter")
def _nextafter(out: Tensor, *pair: Any) -> Any:
    return bl.nextafter(*(converted(x, element(out.dtype)) for x in pair))


@rule("ldexp")
def _ldexp(out: Tensor, x: Any, exponent: Any) -> Any:
    """A whole exponent is applied in halves, so that only the result can overflow."""
    if exponent.element.is_float:
        return widened(x, out.dtype) * bl.pow(2.0, widened(exponent, out.dtype))
    exponent = bl.clip(converted(exponent, I64), -2046, 2046)
    halves = exponent // 2, exponent - exponent // 2
    first, second = (_power_of_two(half) for half in halves)
    return converted(x, F64) * first * second


def _power_of_two(n: Any) -> Any:
    """For n from -1023 to 1023."""
    return bl.where(n == -1023, 2.0**-1023, bl.bitcast((n + 1023) << 52, bl.float64))


@rule("frexp.Tensor")
def _frexp(out: Any, x: Any) -> Any:
    x = converted(x, F64)
    lift = bl.where(bl.abs(x) < 1, 64, bl.zeros((), bl.int64))  # out of the subnormal numbers
    bits = bl.bitcast(x * _power_of_two(lift), bl.int64)
    above_half = ((bits >> 52) & 0x7FF) - 1022
    is_plain = bl.isfinite(x) & (x != 0)
    mantissa = bl.bitcast(bits - (above_half << 52), bl.float64)
    return bl.where(is_plain, mantissa, x), bl.where(is_plain, above_half - lift, 0)


@rule("hash_tensor")
def _hash(out: Tensor, x: Any, dim: Any = (), *, keepdim: bool = False, mode: int = 0) -> Any:
    """The exclusive or of the elements, widened to 64 bits: the parity of each bit's count."""
    if mode:
        raise Unsupported(f"in mode {mode}")
    words = bl.bitcast(converted(x, F64 if x.element.is_float else I64), bl.uint64)
    axes = [axis % x.ndim for axis in dim or range(x.ndim)] if x.ndim else []
    places = bl.arange(64, dtype=bl.uint64)
    parities = bl.sum(words[..., None] >> places, axis=tuple(axes)) & 1
    return bl.reshape(bl.sum(parities << places, axis=-1), out.shape)


# Running extremes


def _running(kind: str, x: Any, axis: int) -> Any:
    return Tracer(builder().value(CumulateOp(kind, value_of(x), axis)))


def _running_extreme(kind: str, out: Any, x: Any, dim: int) -> Any:
    """With the place of the latest element that equals it."""
    if not (x.ndim and x.size):
        return x, bl.zeros(x.shape, bl.int64)
    best = _running(kind, x, dim := dim % x.ndim)
    places = bl.reshape(bl.arange(x.shape[dim]), (x.shape[dim], *[1] * (x.ndim - dim - 1)))
    return best, _running("max", bl.where((x == best) | bl.isnan(x), places, 0), dim)


rule("cummax")(partial(_running_extreme, "max"))
rule("cummin")(partial(_running_extreme, "min"))


@rule("logcumsumexp")
def _logcumsumexp(out: Tensor, x: Any, dim: int) -> Any:
    """A scan by doubling, since no one offset keeps all of the running sums in range."""
    if not x.ndim:
        return x
    total, distance = bl.moveaxis(widened(x, out.dtype), dim, 0), 1
    while distance < x.shape[dim]:
        amounts = [(distance, 0)] + [(0, 0)] * (x.ndim - 1)
        total = bl.logaddexp(total, bl.pad(total[:-distance], amounts, constant_values=-math.inf))
        distance *= 2
    return bl.moveaxis(total, 0, dim)
