"""The table's rules for gathers and scatters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....dialects.ten import ScatterOp
from ....frontend import api as bl
from ....frontend.tracing import Tracer, builder, value_of
from .table import Unsupported, converted, rule


@rule("embedding")
def _embedding(out: Tensor, table: Any, ids: Any, *_: Any, **options: Any) -> Any:
    return bl.take(table, ids, 0, mode="strict")


@rule("embedding_dense_backward")
def _embedding_backward(
    out: Tensor, grad: Any, ids: Any, count: int, skip: int, scale: bool
) -> Any:
    if scale:
        grad = grad / bl.zeros(count, grad.dtype).at[ids].add(1)[ids][..., None]
    rows = bl.where(ids == skip, -1, ids)
    return bl.zeros(out.shape, grad.dtype).at[rows].add(grad, mode="drop")


def with_axis(x: Any) -> Any:
    """PyTorch indexes a scalar as a vector of one element."""
    return x if not isinstance(x, Tracer) or x.ndim else x[None]


@rule("index_select")
def _index_select(out: Tensor, x: Any, dim: int, index: Any) -> Any:
    taken = bl.take(with_axis(x), bl.reshape(index, (index.size,)), dim, mode="strict")
    return bl.reshape(taken, out.shape)


@rule("take")
def _take(out: Tensor, x: Any, index: Any) -> Any:
    return bl.take(x, index) if index.size else bl.zeros(out.shape, x.dtype)


def _key(indices: Sequence[Any]) -> tuple[Any, ...]:
    if any(index is not None and index.element.name in ("i1", "ui8") for index in indices):
        raise Unsupported("with a mask")
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index.Tensor", "_unsafe_index.Tensor")
def _index(out: Tensor, x: Any, indices: Sequence[Any]) -> Any:
    return x[_key(indices)]


@rule("index_put", "_unsafe_index_put")
def _index_put(out: Tensor, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if not x.size:
        return x
    place = x.at[_key(indices)]
    return place.add(values) if accumulate else place.set(values)


def _corner(x: Any, shape: Sequence[int], but: int | None = None) -> Any:
    return x[tuple(slice(None if axis == but else size) for axis, size in enumerate(shape))]


@rule("gather")
def _gather(out: Tensor, x: Any, dim: int, index: Any, **options: Any) -> Any:
    if not index.size:  # it may then have any rank
        return bl.zeros(out.shape, x.dtype)
    x, index = with_axis(x), with_axis(index)
    picked = bl.take_along_axis(_corner(x, index.shape, dim % x.ndim), index, dim, mode="strict")
    return bl.reshape(picked, out.shape)


def scatter(kind: str, x: Any, dim: int, index: Any, source: Any) -> Any:
    if not index.size:
        return x
    if not x.ndim:
        return scatter(kind, x[None], dim, index, source)[0]
    dim, index = dim % x.ndim, with_axis(index)
    source = converted(source, x.element)
    source = _corner(source, index.shape) if source.ndim else bl.broadcast_to(source, index.shape)
    part, others = _corner(x, index.shape, dim), [axis for axis in range(x.ndim) if axis != dim]
    values, index = (value_of(bl.moveaxis(each, dim, -1)) for each in (source, index))
    op = ScatterOp(kind, value_of(part), values, [index], [dim], others, "strict")
    return x.at[tuple(map(slice, part.shape))].set(Tracer(builder().value(op)))


@rule("scatter.src", "scatter.value", takes_numbers=True)
def _scatter_set(out: Tensor, *args: Any) -> Any:
    return scatter("set", *args)


@rule("scatter_add")
def _scatter_add(out: Tensor, *args: Any) -> Any:
    return scatter("add", *args)
