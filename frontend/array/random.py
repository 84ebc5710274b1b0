"""Counter-based random numbers: the Threefry hash of a key and an index, equal on every target.

A key is an array of two uint32. Nothing is stateful: the same key gives the same numbers, so
derive a new one for each use with `split` or `fold_in`.
"""

import math

import numpy as np

from ...dialects.sizes import surely
from ...dialects.types import F32, F64, I32, I64, U32, U64, DType, Shape
from ..dtypes import element_type
from ..eager import staged
from ..locations import error
from ..tensor import ArrayLike, DTypeLike, Tensor
from ..tracing import Tracer, builder, operand
from .creation import ShapeLike, astype
from .elementwise import apply, cos, log, maximum, sqrt, where
from .manipulation import moveaxis, reshaped
from .promotion import broadcast, described
from .reductions import argmax
from .sizes import sizes
from .type_queries import finfo, iinfo

__all__ = ["bernoulli", "categorical", "fold_in", "key", "normal", "randint", "split", "uniform"]

# The second word of a counter keeps the uses of one key apart. Its low byte extends the first.
_WORD, _SPLIT, _FOLD = 1 << 8, 1 << 30, 1 << 31


def _hash(key: ArrayLike, low: Tensor, high: ArrayLike) -> Tensor:
    key = operand(key)
    if (key.shape, key.element) != ((2,), U32):
        raise error(
            f"a random key is a tensor<2xui32>, but this is {key.type}",
            hint="make one with bl.random.key(seed), and pass it first",
        )
    return apply("random", "threefry", key[0], key[1], low, high)


def _words(key: ArrayLike, shape: Shape, stream: int = 0) -> Tensor:
    """32 random bits for each element. Different streams are independent."""
    count = math.prod(shape)
    low = reshaped(Tracer(builder().iota([count], 0, U32)), shape)
    if surely(count <= 1 << 32):
        return _hash(key, low, stream)
    high = astype(reshaped(Tracer(builder().iota([count], 0, I64)), shape) >> 32, U32)
    return _hash(key, low, high + stream)


def _halves(name: str, number: ArrayLike) -> tuple[Tensor, Tensor]:
    """The high and the low word of an integer."""
    number = operand(number)
    if number.shape or not number.element.is_integer:
        raise error(f"random.{name} needs one integer, but got {number.type}")
    wide = astype(Tracer(number.value), U64)  # a negative number wraps
    return astype(wide >> 32, U32), astype(wide, U32)


@staged
def key(seed: ArrayLike) -> Tensor:
    """The key of an integer seed."""
    high, low = _halves("key", seed)
    return where(np.array([True, False]), high, low)


@staged
def split(key: ArrayLike, num: int = 2) -> Tensor:
    """`num` independent keys, along the first axis."""
    return _words(key, (*sizes("random.split", num), 2), _SPLIT)


@staged
def fold_in(key: ArrayLike, data: ArrayLike) -> Tensor:
    """An independent key for each integer `data`, such as the number of a step."""
    high, low = _halves("fold_in", data)
    return _hash(key, low, (high << 1) | _FOLD | Tracer(builder().iota([2], 0, U32)))


def _unit(key: ArrayLike, shape: Shape, dtype: DType, bits: int = 0, draw: int = 0) -> Tensor:
    """Multiples of 2 ** -bits from 0 to below 1; by default, as fine as `dtype` can hold."""
    first = _words(key, shape, 2 * draw * _WORD)
    if dtype is F64:
        second = _words(key, shape, (2 * draw + 1) * _WORD)
        return astype(astype(first, I64) << 21 | astype(second >> 11, I64), F64) * 2.0**-53
    bits = bits or 24
    return astype(astype(first >> 32 - bits, I32), F32) * 2.0**-bits


def _floats(name: str, dtype: DTypeLike) -> DType:
    if not (element := F32 if dtype is None else element_type(dtype)).is_float:
        raise error(f"random.{name} makes floats, not {element}", hint="use random.randint")
    return element


def _covering(name: str, shape: ShapeLike, *parameters: ArrayLike) -> Shape:
    shape = sizes(f"random.{name}", shape)
    arrays = [operand(x) for x in parameters if not isinstance(x, int | float)]
    if broadcast([shape, *(x.shape for x in arrays)]) != shape:
        raise error(f"random.{name} cannot broadcast {described(*arrays)} to the shape {shape}")
    return shape


@staged
def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: DTypeLike = "float32",
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Tensor:
    """Floats from `minval` to below `maxval`."""
    shape, dtype = _covering("uniform", shape, minval, maxval), _floats("uniform", dtype)
    numbers = isinstance(minval, int | float) and isinstance(maxval, int | float)
    if numbers and (minval, maxval) == (0, 1):
        return astype(_unit(key, shape, dtype, 1 - round(math.log2(finfo(dtype).eps))), dtype)
    low, high = astype(minval, dtype.accumulator), astype(maxval, dtype.accumulator)
    values = astype(low + _unit(key, shape, dtype) * (high - low), dtype)
    return where(values == astype(high, dtype), astype(low, dtype), values)  # if it rounded up


@staged
def normal(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = "float32") -> Tensor:
    """Floats from the standard normal distribution."""
    shape, dtype = _covering("normal", shape), _floats("normal", dtype)
    radius = sqrt(-2 * log(1 - _unit(key, shape, dtype)))  # Box and Muller's transform
    return astype(radius * cos(2 * math.pi * _unit(key, shape, dtype, draw=1)), dtype)


@staged
def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Tensor:
    """Booleans that are true with probability `p`."""
    p = operand(p)
    return _unit(key, _covering("bernoulli", p.shape if shape is None else shape, p), F32) < p


@staged
def randint(
    key: ArrayLike,
    shape: ShapeLike,
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DTypeLike = "int64",
) -> Tensor:
    """Integers from `minval` to below `maxval`; `minval` where that range is empty."""
    shape, limits = _covering("randint", shape, minval, maxval), iinfo(dtype)
    if isinstance(minval, int) and isinstance(maxval, int):
        if not limits.min <= minval < maxval <= limits.max + 1:
            raise error(f"random.randint has no {limits.dtype} from {minval} to below {maxval}")
        low, span = _signed(minval)[0], maxval - minval
    else:
        (low, low_wraps), (high, high_wraps) = _signed(minval), _signed(maxval)
        ascends = where(low_wraps == high_wraps, high > low, high_wraps)
        span = where(ascends, astype(high - low, U64), 1)
    bits = astype(_words(key, shape), U64) << 32 | astype(_words(key, shape, _WORD), U64)
    if not (isinstance(span, int) and span == 1 << 64):
        bits = apply("randint", "rem", bits, span)
    return astype(low + astype(bits, I64), dtype)


def _signed(bound: ArrayLike) -> tuple[Tensor, Tensor | bool]:
    """A bound as int64, and whether it wraps on the way, as it does from 2 ** 63 up."""
    given = Tracer(operand(bound).value)
    signed = astype(given, I64)
    return signed, signed < 0 if given.element is U64 else False


@staged
def categorical(
    key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: ShapeLike | None = None
) -> Tensor:
    """Indices along `axis`, drawn with the probabilities softmax(logits)."""
    logits = moveaxis(logits, axis, -1)
    if shape is None:
        shape = logits.shape[:-1]
    full_shape = _covering("categorical", (*sizes("categorical", shape), logits.shape[-1]), logits)
    unit = maximum(_unit(key, full_shape, F32), 2.0**-25)
    return argmax(logits - log(-log(unit)), axis=-1)  # Gumbel's trick
