"""Scaling of gradients as a whole: clipping by their norm, and dynamic loss scaling."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from numbers import Real
from typing import Any

from ..frontend import api as bl
from ..frontend.array.sharding import real_elements, shares_in, sums_over_ranks
from .base import Optimizer, State, sum_of_squares, working_type
from .options import check_option


def _widen(x: Any) -> bl.Tensor:
    return bl.astype(x, working_type(x))


def _norm(tree: Any, element: Callable[[Any], bl.Tensor]) -> bl.Tensor:
    pairs = list(zip(bl.tree.leaves(tree), shares_in(tree, "tree"), strict=True))
    whole = [leaf for leaf, share in pairs if share is None]
    totals = [_total(whole, [None] * len(whole), element)] if whole else []
    if shares := [share for _, share in pairs if share is not None]:
        own = _total([x.part for x in shares], [*map(real_elements, shares)], element)
        totals += sums_over_ranks([own], shares[0].ranks)
    return bl.sqrt(reduce(bl.add, totals)) if totals else bl.zeros(())


def _total(leaves: list[Any], masks: list[Any], element: Callable[[Any], bl.Tensor]) -> bl.Tensor:
    """The sum of the squares of the elements, where the masks are true or None."""
    sums = bl.foreach(lambda x, mask: sum_of_squares(element(x), mask), leaves, masks)
    # The sums of leaves of one kind already lie side by side, so stacking those is free.
    kinds: dict[Any, list[bl.Tensor]] = {}
    for leaf, total in zip(leaves, sums):
        kinds.setdefault((bl.result_type(leaf), getattr(leaf, "ndim", 0) == 0), []).append(total)
    return reduce(bl.add, (bl.sum(bl.stack(totals)) for totals in kinds.values()))


def global_norm(tree: Any) -> bl.Tensor:
    """The Euclidean norm of all of the leaves together, in float32 or wider.

    The squares are summed in float64, where those of narrower floats cannot overflow or vanish.
    That of a sharded tree spans the ranks.
    """
    types = map(working_type, bl.tree.leaves(tree))
    return bl.astype(_exact_norm(tree), bl.result_type(bl.float32, *types))


def _exact_norm(tree: Any) -> bl.Tensor:
    return _norm(tree, lambda x: bl.astype(x, bl.float64))


def _shrinkage(norm: bl.Tensor, max_norm: bl.ArrayLike) -> bl.Tensor:
    return bl.where(norm > max_norm, max_norm / norm, 1)


def clip_by_global_norm(grads: Any, max_norm: bl.ArrayLike) -> Any:
    """`grads`, scaled down where necessary so that their `global_norm` is at most `max_norm`."""
    if isinstance(max_norm, Real) and not float(max_norm) > 0:
        raise bl.program_error(f"max_norm is {max_norm}", hint="pass a positive number")
    exact = _shrinkage(_exact_norm(grads), max_norm)
    types = dict.fromkeys(map(working_type, bl.tree.leaves(grads)))
    factors = {dtype: bl.astype(exact, dtype) for dtype in types}
    clipped = lambda g: bl.astype(_widen(g) * factors[working_type(g)], bl.result_type(g))
    return bl.foreach(clipped, grads)


@dataclass(frozen=True)
class LossScale:
    """Wraps an optimizer so that small float16 gradients do not underflow.

    Differentiate `scale(loss, state)`, and pass those gradients to `update`. It unscales them in
    float32 and, with `max_norm`, clips them. If their norm is not finite it skips the step and
    multiplies the scale by `backoff`; after `interval` good steps in a row it multiplies it by
    `growth`. The scale stays between `minimum` and `maximum`.

    The state is a dict of `optimizer`, `scale` and `good_steps`.
    """

    optimizer: Optimizer
    _: KW_ONLY
    initial: float = 2.0**15
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000
    minimum: float = 2.0**-14
    maximum: float = 2.0**40
    max_norm: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise bl.program_error(
                f"LossScale wraps an optimizer, but got {self.optimizer!r}",
                hint="write LossScale(bl.optim.Adam(...), initial=...)",
            )
        for name in ("minimum", "maximum"):
            check_option(self, name, "a number from 1e-30 to 1e30", lambda x: 1e-30 <= x <= 1e30)
        within = f"a number from minimum={self.minimum} to maximum={self.maximum}"
        check_option(self, "initial", within, lambda x: self.minimum <= x <= self.maximum)
        check_option(self, "growth", "a finite number, 1 or more", lambda x: 1 <= x < 1e30)
        check_option(self, "backoff", "a number between 0 and 1", lambda x: 0 < x < 1)
        check_option(self, "interval", "a positive count of steps", lambda x: 1 <= x < 2**31)
        if self.max_norm is not None:
            check_option(self, "max_norm", "a positive number", lambda x: x > 0)

    def init(self, params: Any) -> State:
        """The state before the first step."""
        return {
            "optimizer": self.optimizer.init(params),
            "scale": bl.full((), self.initial, dtype=bl.float32),
            "good_steps": bl.zeros((), dtype=bl.int32),
        }

    def scale(self, loss: bl.ArrayLike, state: State) -> bl.Tensor:
        """The loss to differentiate."""
        self._check(state)
        return _widen(loss) * state["scale"]

    def update(self, params: Any, grads: Any, state: State) -> tuple[Any, State]:
        """Takes one step with the gradients of the scaled loss, and returns `(params, state)`."""
        self._check(state)
        scale = bl.asarray(state["scale"])
        factor = inverse = 1 / scale
        norm = _norm(grads, lambda g: _widen(g) * inverse)
        overflow = ~bl.isfinite(norm)
        if self.max_norm is not None:
            factor = factor * _shrinkage(norm, self.max_norm)
        params, inner = self.optimizer.update(
            params, grads, state["optimizer"], scale=factor, skip=overflow
        )
        good_steps = bl.where(overflow, 0, bl.add(state["good_steps"], 1))
        grows = good_steps >= self.interval
        scale = bl.where(
            overflow, scale * self.backoff, bl.where(grows, scale * self.growth, scale)
        )
        return params, {
            "optimizer": inner,
            "scale": bl.clip(scale, self.minimum, self.maximum),
            "good_steps": bl.where(grows, 0, good_steps),
        }

    def _check(self, state: Any) -> None:
        if not isinstance(state, dict) or set(state) != {"optimizer", "scale", "good_steps"}:
            raise bl.program_error(
                "this is not the state of a LossScale", hint="make it with LossScale.init(params)"
            )
