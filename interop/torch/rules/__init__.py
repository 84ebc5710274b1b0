"""The translation of ATen ops into array functions. Each module adds its rules to `table`."""

from . import attention, convolution, indexing, layers, movement, pointwise, reductions, resampling  # noqa: F401
