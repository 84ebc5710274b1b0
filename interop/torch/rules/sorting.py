"""The table's rules for sorts, searches and histograms."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ....dialects.sizes import surely, varies
from ....dialects.types import F64
from ....frontend import api as bl
from ....frontend.array.sorting import places
from ....frontend.tracing import Tracer
from .table import Unsupported, converted, element, rule, widened


def _rows(x: Any) -> Any:
    """PyTorch sorts a scalar as a vector of one element."""
    return x if x.ndim else x[None]


def _shaped(out: Any, results: Any) -> list[Any]:
    return [bl.reshape(x, like.shape) for x, like in zip(results, out, strict=True)]


def _picked(x: Any, order: Any, dim: int) -> tuple[Any, Any]:
    return bl.take_along_axis(x, order, dim, mode="clamp"), order


@rule("sort.default", "sort.stable")
def _sort(out: Any, x: Any, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    x = _rows(x)
    return _shaped(out, _picked(x, bl.argsort(x, dim, descending=descending), dim))


@rule("topk")
def _topk(
    out: Any, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    return _shaped(out, bl.top_k(_rows(x), k if x.ndim else 1, dim, largest=largest))


@rule("kthvalue")
def _kthvalue(out: Any, x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    """It is selected from the nearer end."""
    x = _rows(x)
    from_top = not varies(x.shape[dim]) and surely(2 * k > x.shape[dim] + 1)
    count = x.shape[dim] + 1 - k if from_top else k
    nearest = bl.top_k(x, count, dim, largest=from_top)
    return _shaped(out, [bl.take(each, count - 1, dim) for each in nearest])


def _median(name: str, skips_nans: bool) -> None:
    """The lower of the two middle elements. Unless NaNs are skipped, the first one wins."""

    @rule(f"{name}.dim")
    def along(out: Any, x: Any, dim: int, keepdim: bool = False) -> Any:
        x = _rows(x)
        numbers = bl.sum(~bl.isnan(x), axis=dim, keepdims=True)
        middle = bl.maximum(numbers - 1, 0) // 2
        _, lower_half = bl.top_k(x, (x.shape[dim] + 1) // 2, dim, largest=False)
        order = bl.take_along_axis(lower_half, middle, dim, mode="clamp")
        if not skips_nans and x.element.is_float:
            first_nan = bl.argmax(x, axis=dim, keepdims=True)
            order = bl.where(numbers < x.shape[dim], first_nan, order)
        return _shaped(out, _picked(x, order, dim))

    @rule(f"{name}.default")
    def of_all(out: Tensor, x: Any) -> Any:
        if not x.size:
            raise Unsupported("of no elements")
        return along([out, out], x.flatten(), 0)[0]


_median("median", skips_nans=False)
_median("nanmedian", skips_nans=True)


@rule("mode.default")
def _mode(out: Any, x: Any, dim: int = -1, keepdim: bool = False) -> Any:
    """The least of the most frequent values, and its last position."""
    values, order = _picked(x := bl.moveaxis(_rows(x), dim, -1), bl.argsort(x), -1)
    lengths = bl.arange(x.shape[-1]) - places(values, values, "left")
    last = bl.argmax(bl.where(bl.isnan(values), 0, lengths), axis=-1, keepdims=True)
    return _shaped(out, [bl.take_along_axis(each, last, mode="clamp") for each in (values, order)])


@rule("searchsorted.Tensor", "searchsorted.Scalar")
def _searchsorted(
    out: Tensor, table: Any, values: Any, *, right: bool = False, side: Any = None, **options: Any
) -> Any:
    """PyTorch puts a NaN last on either side."""
    if (sorter := options.get("sorter")) is not None:
        table = bl.take_along_axis(table, sorter, mode="strict")
    table, values = _promoted(table, values)
    found = places(table, values, side or ("right" if right else "left"))
    return bl.where(bl.isnan(values), table.shape[-1], found)


@rule("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(out: Tensor, values: Any, table: Any, **options: Any) -> Any:
    return _searchsorted(out, table, values, **options)


@rule("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def _isin(out: Tensor, values: Any, table: Any, *, invert: bool = False, **options: Any) -> Any:
    return bl.isin(*_promoted(values, table), invert=invert)


def _promoted(*operands: Any) -> list[Any]:
    """Tensors and numbers in the type in which PyTorch compares them."""
    likes = (
        torch.empty([1] * min(x.ndim, 1), dtype=getattr(torch, x.element.numpy_name), device="meta")
        if isinstance(x, Tracer)
        else x
        for x in operands
    )
    with unset_fake_temporarily():
        dtype = element(torch.result_type(*likes))
    return [converted(x, dtype) for x in operands]


@rule("histc")
def _histc(out: Tensor, x: Any, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    """Equal bins between two limits, which if they are equal are taken from the data."""
    if not x.size:
        return bl.zeros(bins, x.dtype)
    x = converted(x, F64) if x.element.is_integer else widened(x, out.dtype)
    if min == max:
        low, high = bl.min(x), bl.max(x)
        low, high = bl.where(low == high, low - 1, low), bl.where(low == high, high + 1, high)
    else:
        low, high = converted(min, x.element), converted(max, x.element)
    at = bl.minimum(bl.astype((x - low) * bins / (high - low), bl.int64), bins - 1)
    at = bl.where((low <= x) & (x <= high), at, -1)
    return bl.zeros(bins, bl.int64).at[at.flatten()].add(1, mode="drop")
