"""The table's rules for padding with a tensor's own elements.

The middle is a plain copy, and only the borders are mirrored or repeated, so no gather is needed.
Negative padding crops afterwards.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ....frontend import api as bl
from .table import in_memory_order, rule, widened


def _axes(places: Sequence[int], padding: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each padded axis, the last first, with its amounts."""
    return zip(reversed(places), padding[::2], padding[1::2])


def _part(x: Any, axis: int, start: Any, stop: Any) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def _pad(reflects: bool, out: Tensor, x: Any, padding: Sequence[int]) -> Any:
    x, places = in_memory_order(x, out)
    for axis, low, high in _axes(places, padding):
        length, before, after = x.shape[axis], max(low, 0), max(high, 0)
        if reflects:
            first = bl.flip(_part(x, axis, 1, 1 + before), axis)
            last = bl.flip(_part(x, axis, length - 1 - after, length - 1), axis)
        else:
            first = bl.repeat(_part(x, axis, 0, 1), before, axis)
            last = bl.repeat(_part(x, axis, length - 1, length), after, axis)
        x = _part(bl.concat([first, x, last], axis), axis, before - low, before + length + high)
    return bl.permute_dims(x, places)


def _pad_backward(reflects: bool, out: Tensor, grad: Any, x: Any, padding: Sequence[int]) -> Any:
    """The gradient of the middle, to which those of the borders are added in place."""
    (grad, axes), (x, _) = (in_memory_order(each, out) for each in (widened(grad, out.dtype), x))
    for axis, low, high in reversed(list(_axes(axes, padding))):
        length, before, after = x.shape[axis], max(low, 0), max(high, 0)
        cropped = [(before - low, after - high) if at == axis else (0, 0) for at in range(x.ndim)]
        grad = bl.pad(grad, cropped)
        borders = [_part(grad, axis, 0, before), _part(grad, axis, before + length, None)]
        depths = [before - bl.arange(before), 1 + bl.arange(after)]
        places = [depths[0] * reflects, length - 1 - depths[1] * reflects]
        middle = _part(grad, axis, before, before + length)
        at = middle.at[(*[slice(None)] * axis, bl.concat(places))]
        grad = at.add(bl.concat(borders, axis), mode="clamp")
    return bl.permute_dims(grad, axes)


for _name, _reflects in [("reflection", True), ("replication", False)]:
    for _count in (1, 2, 3):
        rule(f"{_name}_pad{_count}d")(partial(_pad, _reflects))
        rule(f"{_name}_pad{_count}d_backward")(partial(_pad_backward, _reflects))
