"""The translation of ATen ops into array functions. Each module adds its rules to `table`."""

from . import (  # noqa: F401
    attention,
    bags,
    convolution,
    experts,
    filters,
    grids,
    indexing,
    layers,
    movement,
    padding,
    pointwise,
    reductions,
    resampling,
    scattering,
    sorting,
    special,
    strided,
)
