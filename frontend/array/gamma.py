"""The gamma function's family, for the importers of PyTorch and StableHLO.

Each moves its argument up by a recurrence until an asymptotic series holds, and reflects a negative
one. There is no loop and no branch, so they fuse and vectorize, and differentiating them gives the
series of their derivatives. They compute in float64, since the terms cancel near the roots.
"""

import math
from typing import Any

from ...dialects.types import F64, I32, I64
from ..tensor import Tensor
from ..transforms.differentiate import stop_gradient
from .creation import astype
from .elementwise import abs, erfc, exp, floor, isinf, isnan, log, log1p, pow, round, sqrt, where
from .special import bitcast, in_float64, polynomial

_SHIFT = 10
"""From here on, the terms of `_BERNOULLI` give all the digits of a float64."""
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B(2), B(4), ..."""
_SINE = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]
"""sin(pi r) / r in powers of r^2, for |r| <= 1/2."""
_ATANH = [2 / (2 * k + 1) for k in range(10)]
"""2 atanh(r) / r in powers of r^2, for |r| <= 0.172."""


def _sin_pi(r: Tensor) -> Tensor:
    return r * polynomial(r * r, _SINE)


def _log(x: Tensor) -> Tensor:
    """The logarithm of x >= 0 in vectors: a CPU's `log` of float64 takes one lane at a time.

    x = 2^k m, with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
    """
    is_small = x < 1
    lifted = where(is_small, x * 2.0**64, x * 2.0**-64)  # away from both ends of the exponents
    biased = bitcast(stop_gradient(lifted) * math.sqrt(2), I64) >> 52
    m = lifted * bitcast((2 * 1023 - biased) << 52, F64)
    k = astype(astype(biased, I32) - where(is_small, 1023 + 64, 1023 - 64), F64)
    r = (m - 1) / (m + 1)
    value = k * math.log(2) + r * polynomial(r * r, _ATANH)
    return where(x == 0, -math.inf, where(isinf(x), x, value))


def _rising(x: Tensor) -> tuple[Tensor, Any]:
    """x (x + 1) ... over `_SHIFT` factors, and its derivative."""
    product, slope = x, 1.0
    for k in range(1, _SHIFT):
        product, slope = product * (x + k), slope * (x + k) + product
    return product, slope


@in_float64
def lgamma(x: Tensor) -> Tensor:
    """log |gamma(x)|, by Stirling's series and gamma(x) gamma(1 - x) = pi / sin(pi x)."""
    is_negative = x < 0
    y = where(is_negative, 1 - x, x)
    is_small = y < _SHIFT
    z, factors = where(is_small, y + _SHIFT, y), _rising(where(is_small, y, 1))[0]
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    stirling = (z - 0.5) * (_log(z) - 1) + polynomial(1 / (z * z), terms) / z
    stirling += (math.log(2 * math.pi) - 1) / 2
    sine = abs(_sin_pi(where(is_negative, x - round(x), 0.5)))
    rest = _log(where(is_small, factors, 1) * where(is_negative, math.pi / sine, 1))
    value = where(is_negative, rest - stirling, stirling - rest)
    value -= where((x == 1) | (x == 2), stop_gradient(value), 0)  # exactly 0, with its slope
    return where(isinf(x), math.inf, value)


@in_float64
def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`: NaN at a negative integer. psi(x) = psi(1 - x) - pi cot(pi x)"""
    is_negative = x < 0
    y = where(is_negative, 1 - x, x)
    is_small = y < _SHIFT
    z, (product, slope) = where(is_small, y + _SHIFT, y), _rising(where(is_small, y, 1))
    terms = [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    value = _log(z) - 0.5 / z - polynomial(1 / (z * z), terms) / (z * z)
    r = where(is_negative, x - round(x), 0.5)
    value -= where(is_small, slope / product, 0) + math.pi * _sin_pi(0.5 - abs(r)) / _sin_pi(r)
    return where(r == 0, math.nan, value)


def _zeta_of_positive(s: Any, q: Tensor) -> Tensor:
    """The first terms, and the Euler-Maclaurin formula for the rest."""
    z = q + _SHIFT
    terms, rising = list[Any](), s
    for k, b in enumerate(_BERNOULLI, 1):
        terms.append(rising * (b / math.factorial(2 * k)))
        rising = rising * (s + 2 * k - 1) * (s + 2 * k)
    rest = pow(1 / z, s - 1) * (1 / (s - 1) + (0.5 + polynomial(1 / (z * z), terms) / z) / z)
    return sum((pow(1 / (q + k), s) for k in reversed(range(_SHIFT))), rest)


def _zeta(s: Any, q: Tensor) -> Tensor:
    """For q < 0, with the fraction f, and a whole s: the negative terms are those from 1 - f."""
    is_negative = q < 0
    negative = where(is_negative, q, -0.5)
    fraction = negative - floor(negative)
    before = _zeta_of_positive(s, 1 - fraction) - _zeta_of_positive(s, 1 - negative)
    value = _zeta_of_positive(s, where(is_negative, fraction, abs(q)))
    return value + where(is_negative, (1 - 2 * (s % 2)) * before, 0)


@in_float64
def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's zeta function: the sum of (q + k)^-s over k = 0, 1, ..."""
    is_undefined = (s < 1) | ((q < 0) & (q != floor(q)) & (s != floor(s)))
    return where(s == 1, math.inf, where(is_undefined, math.nan, _zeta(s, q)))


def polygamma(n: Any, x: Any) -> Tensor:
    """The nth derivative of `digamma`: (-1)^(n + 1) n! zeta(n + 1, x). `n` may be an array."""
    if isinstance(n, int):
        factor = (-1.0) ** (n + 1) * math.factorial(n)
        return in_float64(lambda x: factor * _zeta(n + 1, x))(x) if n else digamma(x)

    def of_arrays(n: Tensor, x: Tensor) -> Tensor:
        order = where(n == 0, 1, n)
        value = (2 * (order % 2) - 1) * exp(lgamma(order + 1)) * _zeta(order + 1, x)
        return where((n < 0) | (n != floor(n)), math.nan, where(n == 0, digamma(x), value))

    return in_float64(of_arrays)(n, x)


_LARGE_SHAPE = 50
"""Above it, three terms of Temme's expansion are good to 1e-9. Below it, these many terms are:"""
_SERIES_TERMS, _FRACTION_TERMS = 64, 32


def incomplete_gamma(a: Any, x: Any, *, upper: bool) -> Tensor:
    """The regularized incomplete gamma function P(a, x), or 1 - P. It is good to 1e-8."""

    def function(a: Tensor, x: Tensor) -> Tensor:
        series, fraction = 1.0, 0.0
        for k in range(_SERIES_TERMS, 0, -1):
            series = 1 + series * (x / (a + k))
        for k in range(_FRACTION_TERMS, 0, -1):  # Legendre's continued fraction
            fraction = k * (a - k) / (x - a + (2 * k + 1) + fraction)
        is_lower = x < a + 1
        part = where(is_lower, series / a, 1 / (x - a + 1 + fraction))
        part *= exp(a * log(x) - x - lgamma(a))
        value = where(is_lower == upper, 1 - part, part)
        value = where(a > _LARGE_SHAPE, _temme(a, x, 1 if upper else -1), value)
        is_none, is_all = (x == 0) | isinf(a), (a == 0) | isinf(x)
        value = where(is_none, float(upper), where(is_all, float(not upper), value))
        return where((a < 0) | (x < 0) | isnan(a + x) | (is_none & is_all), math.nan, value)

    return in_float64(function)(a, x)


def _temme(a: Tensor, x: Tensor, side: int) -> Tensor:
    """The uniform expansion for a large `a`. Near x = a its terms cancel, and are expanded."""
    excess = (x - a) / a
    half_square = abs(excess - log1p(excess))
    eta = where(excess < 0, -1, 1) * sqrt(2 * half_square)
    u, v = 1 / excess, 1 / eta
    exact = [
        u - v,
        v**3 - u * polynomial(u, [1 / 12, 1, 1]),
        u * polynomial(u, [1 / 288, 1 / 12, 25 / 12, 5, 3]) - 3 * v**5,
    ]
    taylor = [
        polynomial(eta, [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835]),
        polynomial(eta, [-1 / 540, -1 / 288, 1 / 378]),
        polynomial(eta, [25 / 6048, -139 / 51840]),
    ]
    terms = where(abs(eta) < 0.05, polynomial(1 / a, taylor), polynomial(1 / a, exact))
    rest = exp(-a * half_square) / sqrt(2 * math.pi * a) * terms
    return erfc(side * eta * sqrt(a / 2)) / 2 + side * rest
