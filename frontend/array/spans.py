"""Python's slices, along an axis whose size may vary."""

from __future__ import annotations

from typing import NamedTuple

from ...dialects.sizes import maximum, minimum, surely, varies
from ..locations import error, size_error
from .sizes import extent


class Span(NamedTuple):
    """`[start:stop:step]`, with 0 <= start <= stop <= the axis's size, and step >= 1."""

    start: int
    stop: int
    step: int = 1
    is_backward: bool = False
    """Whether it is a slice of the reversed axis."""

    @property
    def length(self) -> int:
        return (self.stop - self.start + self.step - 1) // self.step

    @staticmethod
    def of(entry: slice, size: int) -> Span:
        """What `entry` picks, with its bounds clipped to the axis as Python clips them."""
        bounds = entry.start, entry.stop, entry.step
        start, stop, step = (n if n is None else extent("a slice", n) for n in bounds)
        step = 1 if step is None else step
        if step == 0:
            raise error("a slice's step cannot be 0")
        is_backward = surely(step < 0)
        if not is_backward and not surely(step > 0):
            raise size_error(f"a slice's step {step} may be 0", [step])
        if is_backward:  # x[n] is x[::-1][-1 - n]
            start, stop = (n if n is None else -1 - n for n in (start, stop))
        first = 0 if start is None else _clipped(start, size)
        end = size if stop is None else maximum(first, _clipped(stop, size))
        span = Span(first, end, abs(step), is_backward)
        if varies(length := span.length):
            return span
        if length > 1:
            return span._replace(stop=first + (length - 1) * span.step + 1)
        if is_backward:
            first = size - 1 - first
        return Span(first, first + 1) if length else Span(0, 0)


def _clipped(position: int, size: int) -> int:
    """A negative position counts from the end."""
    if surely(position >= 0):
        return minimum(position, size)
    if surely(position < 0):
        return maximum(position + size, 0)
    is_negative = minimum(maximum(-position, 0), 1)
    return minimum(maximum(position + is_negative * size, 0), size)
