"""The table's rules for interpolation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ....frontend import api as bl
from ....nn.resampling import picked
from ..operators import along, nearest, nearest_backward, probe
from .table import rule, widened


def _range_sums(x: Any, axis: int, starts: Any, lengths: Any) -> Any:
    """Element `i` along `axis` is the sum of `lengths[i]` elements of `x` from `starts[i]` on."""
    x, steps = bl.moveaxis(x, axis, -1), np.arange(lengths.max(initial=0))
    places, inside = starts[:, None] + steps, steps < lengths[:, None]
    if inside.all() and np.array_equal(places.ravel(), np.arange(x.shape[-1])):
        sums = bl.sum(bl.reshape(x, (*x.shape[:-1], *places.shape)), axis=-1)
    elif len(steps) == 1 and inside.all():
        sums = picked(x, -1, starts)
    else:  # a selection, since a factor of 0 would spread a NaN
        parts = bl.take(x, np.where(inside, places, 0), -1, mode="clamp")
        sums = bl.sum(bl.where(inside, parts, 0), axis=-1)
    return bl.moveaxis(sums, -1, axis)


# Interpolation by the nearest element. Which one that is depends on the kernel that PyTorch picks
# for the device, the layout and the sizes, so these rules run that kernel on a probe.


@rule("backlit::nearest")
def _nearest(out: Tensor, x: Any, size: Sequence[int], *options: Any) -> Any:
    image = x.shape[2:]
    for axis in range(len(image)):
        with unset_fake_temporarily():
            places = np.array(
                along(nearest(probe(out, image, axis), size, *options), axis).tolist()
            )
        x = picked(x, 2 + axis, places)
    return x


@rule("backlit::nearest_backward")
def _nearest_backward(out: Tensor, grad: Any, size: Sequence[int], *options: Any) -> Any:
    """A gradient of ones tells how many neighbours each element collects, and they are in order."""
    with unset_fake_temporarily():
        counts = nearest_backward(probe(out, grad.shape[2:], None), size, *options)
        counts = np.array(counts[0, 0].long().tolist())
    sums = widened(grad, out.dtype)
    for axis, length in enumerate(grad.shape[2:]):
        totals = np.moveaxis(counts, axis, 0).reshape(size[axis], -1).sum(axis=1)
        lengths = totals * length // totals.sum()
        sums = _range_sums(sums, 2 + axis, lengths.cumsum() - lengths, lengths)
    return sums
