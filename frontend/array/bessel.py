"""The modified Bessel functions I0 and I1, for the importers of PyTorch and StableHLO."""

import math
from itertools import accumulate
from operator import mul
from typing import Any

from ..tensor import Tensor
from .elementwise import abs, exp, sqrt, where
from .special import in_float64, polynomial

_FAR = 20
"""Below it the power series is summed, and above it the asymptotic one, each to 1e-15."""
_POWER_TERMS, _ASYMPTOTIC_TERMS = 36, 20


def bessel_i(order: int, x: Any, *, scaled: bool) -> Tensor:
    """I(order, x) for the order 0 or 1; if `scaled`, times exp(-|x|)."""
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_POWER_TERMS)]
    ratios = (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, _ASYMPTOTIC_TERMS))
    asymptotic = list(accumulate(ratios, mul, initial=1.0))

    def function(x: Tensor) -> Tensor:
        is_near = abs(x) < _FAR
        half, far = where(is_near, x / 2, 0), where(is_near, _FAR, abs(x))
        inner = polynomial(half * half, powers) * (half if order else 1)
        outer = polynomial(1 / far, asymptotic) / sqrt(2 * math.pi * far)
        outer = where(x < 0, -outer, outer) if order else outer
        if scaled:
            return where(is_near, inner * exp(-abs(x)), outer)
        return where(is_near, inner, outer * exp(far))

    return in_float64(function)(x)
