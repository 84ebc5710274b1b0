"""How a window slides over an image: the arguments that convolution and pooling share."""

from dataclasses import dataclass, replace
from typing import Any

from ..dialects.sizes import bound, maximum, minimum, surely, varies
from ..frontend import api as bl

Sizes = int | tuple[int, ...]
"""One number for all axes of the image, or one for each."""
_IMAGES = {1: "length", 2: "height, width", 3: "depth, height, width"}


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    count: int  # of positions

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def at(self, position: Any, offset: Any) -> Any:
        return position * self.stride + offset * self.dilation - self.before

    def inside(self, index: Any) -> Any:
        return (index >= 0) & (index < self.length)

    def starts(self) -> bl.Tensor:
        return self.at(bl.arange(self.count, dtype=bl.int32), 0)

    def clipped(self) -> "Window":
        """Without the taps that are outside the image at every position."""
        first = max(-(self.at(bound(self.count) - 1, 0) // self.dilation), 0)
        stop = min((bound(self.length) - 1 + self.before) // self.dilation + 1, self.size)
        return replace(self, size=max(stop - first, 1), before=self.before - first * self.dilation)


def image_axes(rank: int) -> str:
    return _IMAGES[rank]


def each_axis(layer: str, name: str, value: Any, least: int, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    values = values * rank if len(values) == 1 else values
    if len(values) != rank or not all(hasattr(n, "__index__") and n >= least for n in values):
        count = {1: "an integer", 2: "one or two integers", 3: "one or three integers"}[rank]
        raise bl.program_error(
            f"{layer} got {name}={value!r}", hint=f"pass {count}, {least} or more"
        )
    return tuple(map(int, values))


def check_image(layer: str, x: bl.Tensor, rank: int) -> None:
    if x.ndim not in (rank + 1, rank + 2):
        raise bl.program_error(
            f"{layer} got the input {x.type}", hint=f"pass (batch, channels, {_IMAGES[rank]})"
        )


def windows_of(
    layer: str,
    x: bl.Tensor,
    rank: int,
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil: bool = False,
) -> list[Window]:
    """One for each of the last `rank` axes of `x`."""
    check_image(layer, x, rank)
    named = {"kernel_size": size, "stride": stride, "dilation": dilation}
    sizes, strides, dilations = (each_axis(layer, *pair, 1, rank) for pair in named.items())
    windows = []
    for axis, length in enumerate(x.shape[-rank:]):
        step, span = strides[axis], dilations[axis] * (sizes[axis] - 1) + 1
        if padding == "same":
            total = maximum((-(-length // step) - 1) * step + span - length, 0)
        else:
            amount = 0 if padding == "valid" else padding
            total = 2 * each_axis(layer, "padding", amount, 0, rank)[axis]
        count = (length + total - span + (step - 1) * ceil) // step + 1
        if ceil:  # the last window may not start in the padding
            count = minimum(count, (length + total // 2 - 1) // step + 1)
        if surely(count < 1):
            raise bl.program_error(
                f"{layer}'s window spans {span} elements, but the input {x.type} "
                f"has {length + total} along that axis with its padding",
                hint="use a smaller window or more padding",
            )
        count = maximum(count, 0) if varies(count) else count
        windows.append(Window(length, sizes[axis], step, dilations[axis], total // 2, count))
    return windows
