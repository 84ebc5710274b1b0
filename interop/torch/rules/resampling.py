"""The table's rules for interpolation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ....frontend import api as bl
from ....nn.resampling import Taps, picked, resampled
from ..operators import along, nearest, nearest_backward, probe
from .table import in_memory_order, rule, widened


def _range_sums(x: Any, axis: int, lengths: Any) -> Any:
    """Cuts an axis into consecutive ranges of `lengths`, and sums each."""
    if (lengths == lengths[0]).all():
        shape = *x.shape[:axis], len(lengths), int(lengths[0]), *x.shape[axis + 1 :]
        return bl.sum(bl.reshape(x, shape), axis=axis + 1)
    steps, starts = np.arange(lengths.max()), lengths.cumsum() - lengths
    places = np.where(steps < lengths[:, None], starts[:, None] + steps, -1)
    return resampled(x, axis, Taps(places, np.ones(places.shape)))


# Interpolation by the nearest element. Which one that is depends on the kernel that PyTorch picks
# for the device, the layout and the sizes, so these rules run that kernel on a probe.


@rule("backlit::nearest")
def _nearest(out: Tensor, x: Any, size: Sequence[int], *options: Any) -> Any:
    image, (x, axes) = x.shape[2:], in_memory_order(x, out)
    for axis in range(len(image)):
        with unset_fake_temporarily():
            places = np.array(
                along(nearest(probe(out, image, axis), size, *options), axis).tolist()
            )
        x = picked(x, axes[2 + axis], places)
    return bl.permute_dims(x, axes)


@rule("backlit::nearest_backward")
def _nearest_backward(out: Tensor, grad: Any, size: Sequence[int], *options: Any) -> Any:
    """A gradient of ones tells how many neighbours each element collects, and they are in order."""
    with unset_fake_temporarily():
        counts = nearest_backward(probe(out, grad.shape[2:], None), size, *options)
        counts = np.array(counts[0, 0].long().tolist())
    sums, axes = in_memory_order(widened(grad, out.dtype), out)
    for axis, length in enumerate(grad.shape[2:]):
        totals = np.moveaxis(counts, axis, 0).reshape(size[axis], -1).sum(axis=1)
        lengths = totals * length // totals.sum()
        sums = _range_sums(sums, axes[2 + axis], lengths)
    return bl.permute_dims(sums, axes)
