"""Layers that turn indices into vectors."""

from numbers import Integral

from ..frontend import api as bl


def embedding(
    indices: bl.ArrayLike, weight: bl.ArrayLike, padding_idx: int | None = None
) -> bl.Tensor:
    """The rows of `weight` at `indices`, none negative. Row `padding_idx` gets no gradient."""
    indices, weight = bl.asarray(indices), bl.asarray(weight)
    if not bl.isdtype(indices.dtype, "integral") or weight.ndim != 2:
        raise bl.program_error(
            f"embedding got the indices {indices.type} and the weight {weight.type}",
            hint="pass integer indices, then a matrix with one row for each index",
        )
    rows = bl.take(weight, indices, axis=0, mode="strict")
    if padding_idx is None:
        return rows
    if not -weight.shape[0] <= padding_idx < weight.shape[0]:
        raise bl.program_error(
            f"padding_idx is {padding_idx}, but the weight has {weight.shape[0]} rows",
            hint="name one of its rows",
        )
    padding = indices == padding_idx % weight.shape[0]
    return bl.where(padding[..., None], bl.stop_gradient(rows), rows)


def one_hot(indices: bl.ArrayLike, num_classes: int, dtype: bl.DTypeLike = bl.int64) -> bl.Tensor:
    """Adds a last axis that is 1 at each index, and else 0. An index out of range is an error."""
    indices = bl.asarray(indices)
    is_count = isinstance(num_classes, Integral) and num_classes > 0
    if not (is_count and bl.isdtype(indices.dtype, "integral")):
        raise bl.program_error(
            f"one_hot got the indices {indices.type} and num_classes={num_classes!r}",
            hint="pass integers and a positive count: a shape cannot follow from the largest index",
        )
    classes = bl.arange(num_classes)
    checked = bl.take(classes, indices, mode="strict")
    return bl.astype(checked[..., None] == classes, dtype)
