"""The sizes, counts and axes that an array function is given, as checked Python integers."""

import operator
from collections.abc import Sequence
from typing import Any

from ...dialects.types import Shape
from ..locations import error
from ..tensor import Axes
from ..tracing import Tracer


def integer(name: str, value: Any) -> int:
    """A size, a count or an axis, which must be known while tracing."""
    try:
        return operator.index(value)
    except TypeError:
        raise error(f"{name} needs an integer, but got {value!r}") from None


def integers(name: str, values: Any) -> tuple[int, ...]:
    """One integer or a sequence of them."""
    several = isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0
    return tuple(integer(name, value) for value in (values if several else [values]))


def sizes(name: str, shape: Any) -> Shape:
    if min(result := integers(name, shape), default=0) < 0:
        raise error(f"{name} got the shape {result}, which has a negative size")
    return result


def axis_of(name: str, x: Tracer, axis: Any, extra: int = 0) -> int:
    """An axis of `x`, or of `x` with `extra` more, counted from the start."""
    rank, axis = x.ndim + extra, integer(name, axis)
    if not -rank <= axis < rank:
        hint = f"pass an axis from {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise error(f"{name} got axis {axis} for {x.type}", hint=hint)
    return axis % rank


def axes_of(name: str, x: Tracer, axes: Axes, extra: int = 0) -> tuple[int, ...]:
    """Distinct axes of `x`; all of them for None."""
    if axes is None:
        return tuple(range(x.ndim))
    result = tuple(axis_of(name, x, axis, extra) for axis in integers(name, axes))
    if len(set(result)) < len(result):
        raise error(f"{name} got the axes {axes} for {x.type}, which name one axis twice")
    return result
