"""Array functions that combine elements along axes."""

import builtins
import math

from ...dialects.sizes import bound, varies
from ...dialects.ten import CumulateOp
from ...dialects.types import BOOL, F32, I64, U64, DType
from ..dtypes import element_type
from ..eager import staged
from ..locations import error
from ..tensor import ArrayLike, Axes, DTypeLike, Tensor
from ..tracing import Tracer, builder, operand, value_of
from .creation import astype, full
from .elementwise import maximum, sqrt, truth, where
from .manipulation import concat, reshaped
from .positions import reduce_over, reduced_axes
from .sizes import axes_of, axis_of, integer


def _reduce(name: str, kind: str, x: ArrayLike, axis: Axes, keepdims: bool) -> Tensor:
    x = operand(x)
    if (symbolic := reduced_axes(axis)) is not None:
        return reduce_over(name, kind, Tracer(value_of(x)), symbolic)
    axes = sorted(axes_of(name, x, axis))
    result = Tracer(builder().reduce(kind, value_of(x), axes))
    if keepdims:
        return reshaped(result, [1 if n in axes else size for n, size in enumerate(x.shape)])
    return result


def _count(name: str, x: Tracer, axis: Axes) -> int:
    """How many elements each result combines."""
    if (symbolic := reduced_axes(axis)) is not None:
        return math.prod(variable.extent for variable in symbolic)
    return math.prod(x.shape[n] for n in axes_of(name, x, axis))


def _to_total(x: ArrayLike, dtype: DTypeLike) -> Tensor:
    """`x` in the type of its sum: `dtype`, or else 64 bits for integers."""
    x = operand(x)
    default = {"f": x.settled, "u": U64}.get(x.element.kind, I64)
    return astype(x, default if dtype is None else element_type(dtype))


@staged
def sum(
    x: ArrayLike, /, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The sum. Integers give 64 bits, and 16-bit floats are added in float32."""
    return _reduce("sum", "add", _to_total(x, dtype), axis, keepdims)


@staged
def prod(
    x: ArrayLike, /, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The product, with the types of `sum`."""
    return _reduce("prod", "mul", _to_total(x, dtype), axis, keepdims)


def _extreme(name: str, x: ArrayLike, axis: Axes, keepdims: bool) -> Tensor:
    x = operand(x)
    if _count(name, x, axis) == 0:
        raise error(f"{name} of {x.type} over no elements has no value")
    return _reduce(name, name, x, axis, keepdims)


@staged
def max(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element; NaN if any is. Ties share the gradient equally."""
    return _extreme("max", x, axis, keepdims)


@staged
def min(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element; NaN if any is. Ties share the gradient equally."""
    return _extreme("min", x, axis, keepdims)


def _position_of(name: str, x: ArrayLike, axis: int | None, keepdims: bool) -> Tensor:
    x = operand(x)
    if axis is None:
        return reshaped(_extreme(name, reshaped(x, [x.size]), 0, False), [1] * x.ndim * keepdims)
    return _extreme(name, x, axis_of(name, x, axis), keepdims)


@staged
def argmax(x: ArrayLike, /, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, or of the first NaN."""
    return _position_of("argmax", x, axis, keepdims)


@staged
def argmin(x: ArrayLike, /, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, or of the first NaN."""
    return _position_of("argmin", x, axis, keepdims)


@staged
def all(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return _reduce("all", "min", truth(x), axis, keepdims)


@staged
def any(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return _reduce("any", "max", truth(x), axis, keepdims)


@staged
def count_nonzero(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return sum(truth(x), axis, keepdims=keepdims)


def _wide_floats(x: ArrayLike) -> tuple[Tracer, DType]:
    """`x` in floats of at least 32 bits, and the type to round a statistic of it to."""
    x = operand(x)
    dtype = x.settled if x.element.is_float else F32
    return operand(astype(x, dtype.accumulator)), dtype


@staged
def mean(
    x: ArrayLike, /, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The mean, computed in float32 or wider. Integers give float32."""
    wide, result = _wide_floats(x if dtype is None else astype(x, dtype))
    total = _reduce("mean", "add", wide, axis, keepdims)
    return astype(total / _count("mean", wide, axis), result)


def _variance(name: str, x: Tracer, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    count = _count(name, x, axis)
    freedom = (maximum if varies(count) else builtins.max)(count - correction, 0)
    centered = x - mean(x, axis, keepdims=True)
    return sum(centered * centered, axis, keepdims=keepdims) / freedom


@staged
def var(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """The sum of squared distances from the mean, divided by the count less `correction`."""
    wide, dtype = _wide_floats(x)
    return astype(_variance("var", wide, axis, correction, keepdims), dtype)


@staged
def std(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """The square root of `var`. Where that is 0 its gradient is 0, as in PyTorch."""
    wide, dtype = _wide_floats(x)
    variance = _variance("std", wide, axis, correction, keepdims)
    return astype(where(variance == 0, 0, sqrt(variance)), dtype)


def _cumulate(
    name: str, kind: str, x: ArrayLike, axis: int | None, dtype: DTypeLike, initial: bool
) -> Tensor:
    x = operand(_to_total(x, dtype))
    if axis is None:
        if x.ndim > 1:
            raise error(f"{name} needs an axis for {x.type}")
        x, axis = reshaped(x, [x.size]), 0
    axis = axis_of(name, x, axis)
    result = Tracer(builder().value(CumulateOp(kind, x.value, axis)))
    if not initial:
        return result
    shape = [1 if n == axis else size for n, size in enumerate(x.shape)]
    return concat([full(shape, kind == "mul", x.element), result], axis)


@staged
def cumulative_sum(
    x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """Running sums along `axis`; with `include_initial`, after a 0."""
    return _cumulate("cumulative_sum", "add", x, axis, dtype, include_initial)


@staged
def cumulative_prod(
    x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """Running products along `axis`; with `include_initial`, after a 1."""
    return _cumulate("cumulative_prod", "mul", x, axis, dtype, include_initial)


@staged
def cumsum(x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike = None) -> Tensor:
    """NumPy's spelling of `cumulative_sum`. Without an axis, it flattens."""
    return cumulative_sum(operand(x).flatten() if axis is None else x, axis, dtype)


@staged
def cumprod(x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike = None) -> Tensor:
    """NumPy's spelling of `cumulative_prod`. Without an axis, it flattens."""
    return cumulative_prod(operand(x).flatten() if axis is None else x, axis, dtype)


@staged
def diff(
    x: ArrayLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: ArrayLike = None,
    append: ArrayLike = None,
) -> Tensor:
    """The differences between neighbours along `axis`, taken `n` times."""
    axis = axis_of("diff", x := operand(x), axis)
    if integer("diff", n) < 0:
        raise error(f"diff got n={n}", hint="pass 0 or more")
    result = operand(concat([part for part in (prepend, x, append) if part is not None], axis))
    for _ in range(builtins.min(n, bound(result.shape[axis]))):
        before = (slice(None),) * axis
        later, earlier = result[*before, 1:], result[*before, :-1]
        result = operand(later != earlier if result.element is BOOL else later - earlier)
    return result
