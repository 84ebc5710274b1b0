"""Convolution and pooling over (batch, channels, height, width), as tensor expressions."""

import math
from dataclasses import dataclass
from typing import Any

from ..frontend import api as bl
from ._precision import round_like, widen

Pair = int | tuple[int, int]


@dataclass(frozen=True)
class _Window:
    """How a window slides along one axis."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    count: int  # of positions

    def at(self, position: Any, offset: Any) -> Any:
        return position * self.stride + offset * self.dilation - self.before

    def inside(self, index: Any) -> Any:
        return (index >= 0) & (index < self.length)

    def first_offsets(self) -> bl.Tensor:
        """For each position, the first offset that is not in the leading padding."""
        start = self.at(bl.arange(self.count, dtype=bl.int32), 0)
        return bl.maximum(self.dilation - 1 - start, 0) // self.dilation


def pair_of(layer: str, name: str, value: Any, least: int) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value,)
    pair = pair * 2 if len(pair) == 1 else pair
    if len(pair) != 2 or not all(hasattr(n, "__index__") and n >= least for n in pair):
        raise bl.program_error(
            f"{layer} got {name}={value!r}", hint=f"pass one or two integers, {least} or more"
        )
    return int(pair[0]), int(pair[1])


def _windows(
    layer: str, x: bl.Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> list[_Window]:
    if x.ndim not in (3, 4):
        raise bl.program_error(
            f"{layer} got the input {x.type}", hint="pass (batch, channels, height, width)"
        )
    sizes, strides = pair_of(layer, "kernel_size", size, 1), pair_of(layer, "stride", stride, 1)
    dilations = pair_of(layer, "dilation", dilation, 1)
    windows = []
    for axis, length in enumerate(x.shape[-2:]):
        step, span = strides[axis], dilations[axis] * (sizes[axis] - 1) + 1
        if padding == "same":
            total = max((-(-length // step) - 1) * step + span - length, 0)
        else:
            total = 2 * pair_of(layer, "padding", 0 if padding == "valid" else padding, 0)[axis]
        count = (length + total - span + (step - 1) * ceil) // step + 1
        if ceil and (count - 1) * step >= length + total // 2:
            count -= 1  # the last window may not start in the padding
        if count < 1:
            raise bl.program_error(
                f"{layer}'s window spans {span} elements, but the input {x.type} "
                f"has {length + total} along that axis with its padding",
                hint="use a smaller window or more padding",
            )
        windows.append(_Window(length, sizes[axis], step, dilations[axis], total // 2, count))
    return windows


def conv2d(
    x: bl.ArrayLike,
    weight: bl.ArrayLike,
    bias: bl.ArrayLike = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> bl.Tensor:
    """Cross-correlates `x` with `weight`, which is (outputs, channels / groups, height, width).

    `padding` is a count of zeros on each side, "valid" or "same".
    """
    x, weight = bl.asarray(x), bl.asarray(weight)
    if x.ndim == 3:
        return conv2d(x[None], weight, bias, stride, padding, dilation, groups)[0]
    if (
        (x.ndim, weight.ndim) != (4, 4)
        or groups < 1
        or x.shape[1] != weight.shape[1] * groups
        or weight.shape[0] % groups
    ):
        raise bl.program_error(
            f"conv2d got the input {x.type} and the weight {weight.type}, with groups={groups}",
            hint="pass (batch, channels, height, width) and (outputs, channels / groups, height, "
            "width), where groups divides outputs",
        )
    batch, (outputs, channels) = len(x), weight.shape[:2]
    if bias is not None and (bias := bl.asarray(bias)).shape != (outputs,):
        raise bl.program_error(
            f"conv2d got the weight {weight.type} and the bias {bias.type}",
            hint=f"give the bias the shape {(outputs,)}",
        )
    rows, columns = _windows("conv2d", x, weight.shape[2:], stride, padding, dilation, False)
    dtype = bl.result_type(x, weight)
    is_float = bl.isdtype(dtype, "real floating")
    images = bl.reshape(bl.astype(x, dtype), (batch, groups, channels, *x.shape[2:]))
    filters = bl.reshape(bl.astype(weight, dtype), (groups, outputs // groups, *weight.shape[1:]))
    c, r, s = (bl.reduce_axis(n) for n in weight.shape[1:])

    def output(n: Any, g: Any, o: Any, i: Any, j: Any) -> bl.Tensor:
        h, w = rows.at(i, r), columns.at(j, s)
        pixel = bl.where(rows.inside(h) & columns.inside(w), images[n, g, c, h, w], 0)
        tap = filters[g, o, c, r, s]
        # As in a matmul, a product of 16-bit floats is added without being rounded.
        return bl.sum(widen(pixel) * widen(tap) if is_float else pixel * tap, axis=(c, r, s))

    y = bl.compute((batch, groups, outputs // groups, rows.count, columns.count), output)
    y = bl.reshape(round_like(y, images), (batch, outputs, rows.count, columns.count))
    return y if bias is None else y + bl.reshape(bias, (outputs, 1, 1))


def _pooling_windows(
    layer: str, x: bl.Tensor, size: Pair, stride: Any, padding: Pair, dilation: Pair, ceil: bool
) -> list[_Window]:
    windows = _windows(layer, x, size, size if stride is None else stride, padding, dilation, ceil)
    if any(2 * window.before > window.size for window in windows):
        raise bl.program_error(
            f"{layer} got padding={padding} with kernel_size={size}",
            hint="pad by at most half of the window",
        )
    return windows


def max_pool2d(
    x: bl.ArrayLike,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> bl.Tensor:
    """The maximum of each window. The gradient goes to the first maximum."""
    x = bl.asarray(x)
    rows, columns = _pooling_windows(
        "max_pool2d", x, kernel_size, stride, padding, dilation, ceil_mode
    )
    lowest = -math.inf if bl.isdtype(x.dtype, "real floating") else bl.iinfo(x.dtype).min
    shape = (*x.shape[:-2], rows.count, columns.count)

    def element(*indices: Any) -> bl.Tensor:
        *image, i, j, r, s = indices
        h, w = rows.at(i, r), columns.at(j, s)
        return bl.where(rows.inside(h) & columns.inside(w), x[(*image, h, w)], lowest)

    size = rows.size * columns.size
    window = rows.size, columns.size

    def forward(windows: bl.Tensor) -> tuple[bl.Tensor, bl.Tensor]:
        flat = bl.reshape(windows, (*shape, size))
        first = bl.astype(bl.argmax(flat, axis=-1), bl.int32)
        if rows.before or columns.before:  # the padding ties with a window of -inf
            corner = rows.first_offsets()[:, None] * columns.size + columns.first_offsets()
            first = bl.maximum(first, corner)
        first = bl.astype(first, bl.uint8 if size <= 256 else bl.int32)  # all that is saved
        return bl.max(flat, axis=-1), first

    def backward(first: bl.Tensor, dy: bl.Tensor) -> tuple[bl.Tensor]:
        offsets = bl.reshape(bl.arange(size, dtype=first.dtype), window)
        return (bl.where(offsets == first[..., None, None], dy[..., None, None], 0),)

    pool = bl.custom_vjp(lambda windows: bl.max(windows, axis=(-2, -1)))
    pool.defvjp(forward, backward)
    return pool(bl.compute((*shape, *window), element))


def avg_pool2d(
    x: bl.ArrayLike,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> bl.Tensor:
    """The mean of each window. The padding counts as zeros unless `count_include_pad` is false."""
    wide = widen(x)
    rows, columns = _pooling_windows("avg_pool2d", wide, kernel_size, stride, padding, 1, ceil_mode)
    r, s = bl.reduce_axis(rows.size), bl.reduce_axis(columns.size)

    def total(*indices: Any) -> bl.Tensor:
        *image, i, j = indices
        h, w = rows.at(i, r), columns.at(j, s)
        inside = rows.inside(h) & columns.inside(w)
        return bl.sum(bl.where(inside, wide[(*image, h, w)], 0), axis=(r, s))

    def counted(window: _Window) -> bl.Tensor:
        margin = window.before * count_include_pad
        start = window.at(bl.arange(window.count, dtype=bl.int32), 0)
        return bl.minimum(start + window.size, window.length + margin) - bl.maximum(start, -margin)

    totals = bl.compute((*wide.shape[:-2], rows.count, columns.count), total)
    if count_include_pad and not ceil_mode:
        return round_like(totals / (rows.size * columns.size), x)
    return round_like(totals / (counted(rows)[:, None] * counted(columns)), x)
