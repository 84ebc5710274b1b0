"""The translation of ATen ops into array functions. Each module adds its rules to `table`."""

from . import (  # noqa: F401
    attention,
    convolution,
    experts,
    indexing,
    layers,
    movement,
    pointwise,
    reductions,
    resampling,
    sorting,
)
