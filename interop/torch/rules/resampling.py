"""The table's rules for interpolation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ....dialects.sizes import exact_quotient, varies
from ....frontend import api as bl
from ....nn.resampling import Taps, picked, resampled
from ..operators import along, nearest, nearest_backward, probe
from .table import in_memory_order, rule, widened


def _even_sums(x: Any, axis: int, count: int, length: int) -> Any:
    shape = *x.shape[:axis], count, length, *x.shape[axis + 1 :]
    return bl.sum(bl.reshape(x, shape), axis=axis + 1)


def _range_sums(x: Any, axis: int, lengths: Any) -> Any:
    """Cuts an axis into consecutive ranges of `lengths`, and sums each."""
    if (lengths == lengths[0]).all():
        return _even_sums(x, axis, len(lengths), int(lengths[0]))
    steps, starts = np.arange(lengths.max()), lengths.cumsum() - lengths
    places = np.where(steps < lengths[:, None], starts[:, None] + steps, -1)
    return resampled(x, axis, Taps(places, np.ones(places.shape)))


# Interpolation by the nearest element. Which one that is depends on the kernel that PyTorch picks
# for the device, the layout and the sizes, so these rules run that kernel on a probe.


def _repeats(image: Sequence[int], size: Sequence[int], scales: Any, exact: bool) -> list[int]:
    """The factors, if all are powers of two, for which no kernel rounds and no probe is needed."""
    factors = [exact_quotient(count, length) or 0 for length, count in zip(image, size)]
    is_plain = all(not varies(n) and n.bit_count() == 1 for n in factors)
    return factors if is_plain and list(scales or factors) == factors else []


@rule("backlit::nearest")
def _nearest(out: Tensor, x: Any, size: Sequence[int], *options: Any) -> Any:
    image, (x, axes) = x.shape[2:], in_memory_order(x, out)
    if factors := _repeats(image, size, *options):
        for axis, times in zip(axes[2:], factors):
            x = bl.repeat(x, times, axis=axis)
        return bl.permute_dims(x, axes)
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
    sums, axes = in_memory_order(widened(grad, out.dtype), out)
    if factors := _repeats(size, grad.shape[2:], *options):
        for axis, count, times in zip(axes[2:], size, factors):
            sums = _even_sums(sums, axis, count, times)
        return bl.permute_dims(sums, axes)
    with unset_fake_temporarily():
        counts = nearest_backward(probe(out, grad.shape[2:], None), size, *options)
        counts = np.array(counts[0, 0].long().tolist())
    for axis, length in enumerate(grad.shape[2:]):
        totals = np.moveaxis(counts, axis, 0).reshape(size[axis], -1).sum(axis=1)
        lengths = totals * length // totals.sum()
        sums = _range_sums(sums, axes[2 + axis], lengths)
    return bl.permute_dims(sums, axes)
