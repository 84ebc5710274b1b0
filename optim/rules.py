"""The update rules, each written for one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field
from numbers import Real
from typing import Any

from ..frontend import api as bl
from .base import Optimizer
from .options import (
    check_decay_rate,
    check_non_negative,
    check_option,
    check_switch,
    is_zero,
    refusal,
)


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent with PyTorch's momentum: v = momentum * v + g, then w -= lr * v."""

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_decay_rate(self, "momentum")
        check_non_negative(self, "weight_decay")
        check_switch(self, "nesterov")
        if self.nesterov:
            check_option(self, "momentum", "a positive momentum with nesterov", lambda x: x > 0)

    def _moments(self) -> tuple[str, ...]:
        return () if is_zero(self.momentum) else ("velocity",)

    def _factors(self, lr: bl.Tensor, step: bl.Tensor) -> Sequence[bl.Tensor]:
        return (lr,)

    def _rule(
        self, factors: Sequence[bl.Tensor], decays: bool, w: Any, g: Any, *moments: Any
    ) -> tuple[bl.Tensor, ...]:
        (lr,) = factors
        if decays and not is_zero(self.weight_decay):
            g = g + self.weight_decay * w
        if not moments:
            return (w - lr * g,)
        velocity = self.momentum * moments[0] + g
        return w - lr * (g + self.momentum * velocity if self.nesterov else velocity), velocity


@dataclass(frozen=True)
class _TwoMoments(Optimizer):
    """Keeps running means of the gradient and of its square."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    betas: InitVar[tuple[float, float] | None] = field(default=None, kw_only=True)

    def __post_init__(self, betas: tuple[float, float] | None) -> None:  # pyright: ignore
        super().__post_init__()
        if betas is not None:
            if not isinstance(betas, tuple | list) or len(betas) != 2:
                raise refusal(self, "betas", betas, "(beta1, beta2)")
            object.__setattr__(self, "beta1", betas[0])
            object.__setattr__(self, "beta2", betas[1])
        check_decay_rate(self, "beta1", "beta2")
        check_non_negative(self, "eps", "weight_decay")

    def _moments(self) -> tuple[str, ...]:
        return "m", "v"

    def _factors(self, lr: bl.Tensor, step: bl.Tensor) -> Sequence[bl.Tensor]:
        return lr, 1 / (1 - self.beta1**step), 1 / (1 - self.beta2**step)

    def _average(self, g: Any, m: Any, v: Any) -> tuple[bl.Tensor, bl.Tensor]:
        return self.beta1 * m + (1 - self.beta1) * g, self.beta2 * v + (1 - self.beta2) * (g * g)

    def _direction(self, corrections: Sequence[bl.Tensor], m: Any, v: Any) -> bl.Tensor:
        if corrections:
            m, v = m * corrections[0], v * corrections[1]
        return m / (bl.sqrt(v) + self.eps)


@dataclass(frozen=True)
class Adam(_TwoMoments):
    """Adam, as in PyTorch: weight decay is added to the gradient. `betas` sets both rates."""

    def _rule(
        self, factors: Sequence[bl.Tensor], decays: bool, w: Any, g: Any, *moments: Any
    ) -> tuple[bl.Tensor, ...]:
        lr, *corrections = factors
        if decays and not is_zero(self.weight_decay):
            g = g + self.weight_decay * w
        m, v = self._average(g, *moments)
        return w - lr * self._direction(corrections, m, v), m, v


@dataclass(frozen=True)
class AdamW(_TwoMoments):
    """Adam with decoupled weight decay, as in PyTorch. `betas` sets both rates."""

    weight_decay: float = 1e-2

    def _rule(
        self, factors: Sequence[bl.Tensor], decays: bool, w: Any, g: Any, *moments: Any
    ) -> tuple[bl.Tensor, ...]:
        lr, *corrections = factors
        m, v = self._average(g, *moments)
        u = self._direction(corrections, m, v)
        if decays and not is_zero(self.weight_decay):
            u = u + self.weight_decay * w
        return w - lr * u, m, v


@dataclass(frozen=True)
class LAMB(_TwoMoments):
    """AdamW with each tensor's step scaled to that tensor's norm.

        g = clip(g * grad_scale, ±clip_value)
        u = m / (sqrt(v) + eps) + weight_decay * w
        w -= lr * clip(|w|, lower_bound, upper_bound) / |u| * u

    The ratio of the norms is 1 if either is 0. With `multi_tensor=False` each tensor is compiled
    apart; the state is the same, so a run can switch at any step.
    """

    eps: float = 1e-6
    bias_correction: bool = True
    lower_bound: float | None = None
    upper_bound: float | None = None
    grad_scale: float = 1
    clip_value: float | None = None
    multi_tensor: bool = True

    def __post_init__(self, betas: tuple[float, float] | None) -> None:
        super().__post_init__(betas)
        check_switch(self, "bias_correction", "multi_tensor")
        check_non_negative(self, "grad_scale")
        if self.lower_bound is not None:
            check_non_negative(self, "lower_bound")
        for name in ("grad_scale", "upper_bound", "clip_value"):
            if getattr(self, name) is not None:
                check_option(self, name, "a positive number", lambda x: x > 0)
        if isinstance(lower := self.lower_bound, Real) and self.upper_bound is not None:
            check_option(self, "upper_bound", f"lower_bound={lower} or more", lambda x: x >= lower)

    def _factors(self, lr: bl.Tensor, step: bl.Tensor) -> Sequence[bl.Tensor]:
        return super()._factors(lr, step) if self.bias_correction else (lr,)

    def _apply(self, fn: Callable[..., Any], *columns: list[Any]) -> Sequence[Sequence[Any]]:
        if self.multi_tensor and len(columns[0]) > 1:
            return super()._apply(fn, *columns)
        return list(zip(*map(fn, *columns)))

    def _step(
        self, factors: Sequence[bl.Tensor], decays: bool, w: Any, g: Any, *moments: Any
    ) -> tuple[bl.Tensor, ...]:
        """u, and the new moments."""
        corrections = factors[1:3] if self.bias_correction else ()
        if not is_zero(self.grad_scale - 1):
            g = g * self.grad_scale
        if self.clip_value is not None:
            g = bl.clip(g, -self.clip_value, self.clip_value)
        m, v = self._average(g, *moments)
        u = self._direction(corrections, m, v)
        if decays and not is_zero(self.weight_decay):
            u = u + self.weight_decay * w
        return u, m, v

    def _normed(
        self, factors: Sequence[bl.Tensor], decays: bool, w: Any, g: Any, *moments: Any
    ) -> tuple[bl.Tensor, ...]:
        return w, self._step(factors, decays, w, g, *moments)[0]

    def _rule(
        self, factors: Sequence[bl.Tensor], decays: bool, w: Any, g: Any, *moments: Any
    ) -> tuple[bl.Tensor, ...]:
        lr, squares = factors[0], factors[3 if self.bias_correction else 1 :]
        u, m, v = self._step(factors, decays, w, g, *moments)
        r1 = bl.sqrt(squares[0] if squares else bl.sum(w * w))
        r1 = bl.clip(r1, self.lower_bound, self.upper_bound)
        r2 = bl.sqrt(squares[1] if squares else bl.sum(u * u))
        return w - lr * bl.where((r1 == 0) | (r2 == 0), 1, r1 / r2) * u, m, v
