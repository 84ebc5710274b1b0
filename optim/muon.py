"""Muon: momentum, orthogonalized by a Newton-Schulz iteration."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..frontend import api as bl
from ..frontend.array.sharding import shares_in
from .base import Optimizer, State
from .options import check_decay_rate, check_non_negative, check_switch, is_zero, refusal

_SHAPE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys([None, "original"], lambda rows, columns: math.sqrt(max(1, rows / columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_MOST_STEPS = 99
"""As in PyTorch."""


def _refuse_shares(params: Any) -> None:
    if any(share is not None for share in shares_in(params, "params")):
        raise bl.program_error(
            "Muon multiplies whole matrices, but these parameters are sharded",
            hint="keep its parameters whole, and pass their gradients through bl.all_reduce",
        )


@dataclass(frozen=True)
class Muon(Optimizer):
    """Muon, as in PyTorch, for matrices: the step is the momentum with singular values near 1.

    The iteration runs in bfloat16. `adjust_lr_fn` is "original" or "match_rms_adamw": how the rate
    grows with a matrix's shape. Give biases, norms and embeddings to another optimizer.
    """

    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_decay_rate(self, "momentum")
        check_non_negative(self, "weight_decay", "eps")
        check_switch(self, "nesterov")
        if not (isinstance(self.ns_steps, Integral) and 0 <= self.ns_steps <= _MOST_STEPS):
            raise refusal(self, "ns_steps", self.ns_steps, f"an integer from 0 to {_MOST_STEPS}")
        if not isinstance(self.ns_coefficients, tuple | list) or len(self.ns_coefficients) != 3:
            raise refusal(self, "ns_coefficients", self.ns_coefficients, "three numbers")
        if self.adjust_lr_fn not in list(_SHAPE_FACTORS):
            raise refusal(self, "adjust_lr_fn", self.adjust_lr_fn, "original or match_rms_adamw")

    def init(self, params: Any) -> State:
        """The state before the first step."""
        _refuse_shares(params)
        for path, param in zip(bl.tree.paths(params), bl.tree.leaves(params)):
            if len(shape := getattr(param, "shape", ())) != 2:
                raise bl.program_error(
                    f"Muon updates matrices, but params{path} has shape {tuple(shape)}",
                    hint="give the other parameters to another optimizer, such as AdamW",
                )
        return super().init(params)

    def _columns(
        self, params: Any, weights: list[bl.Tensor], grads: Any, state: State
    ) -> tuple[list[str], list[list[Any]]]:
        _refuse_shares(params)
        return super()._columns(params, weights, grads, state)

    def _moments(self) -> tuple[str, ...]:
        return ("velocity",)

    def _factors(self, lr: bl.Tensor, step: bl.Tensor) -> Sequence[bl.Tensor]:
        return lr, 1 - lr * self.weight_decay

    def _rule(
        self, factors: Sequence[bl.Tensor], decays: bool, w: Any, g: Any, *moments: Any
    ) -> tuple[bl.Tensor, ...]:
        lr, kept = factors
        velocity = moments[0] + (1 - self.momentum) * (g - moments[0])
        if not w.size:
            return w, velocity
        direction = g + self.momentum * (velocity - g) if self.nesterov else velocity
        if decays and not is_zero(self.weight_decay):
            w = w * kept
        rate = lr * _SHAPE_FACTORS[self.adjust_lr_fn](*w.shape)
        return w - rate * bl.astype(self._orthogonalized(direction), w.dtype), velocity

    def _orthogonalized(self, matrix: Any) -> bl.Tensor:
        """x = a x + (b G + c G G) x, where G = x x' is taken along the shorter side."""
        (a, b, c), is_tall = self.ns_coefficients, matrix.shape[0] > matrix.shape[1]
        narrow, wide = lambda x: bl.astype(x, bl.bfloat16), lambda x: bl.astype(x, bl.float32)
        x = wide(narrow(matrix.T if is_tall else matrix))
        x = narrow(x / wide(narrow(bl.maximum(bl.sqrt(bl.sum(x * x)), self.eps))))
        for _ in range(self.ns_steps):
            gram = x @ x.T
            blend = narrow(b * wide(gram) + c * bl.matmul(gram, gram, dtype=bl.float32))
            x = narrow(a * wide(x) + bl.matmul(blend, x, dtype=bl.float32))
        return x.T if is_tall else x
