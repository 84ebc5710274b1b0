"""The order of a nest's axes in memory, which every target's strategies start from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...dialects.index import Index, Var, magnitude, unflatten
from ..nests import Addressed


def by_stride(axes: Iterable[Var], accesses: Sequence[Addressed]) -> list[Var]:
    """`axes` from the longest stride to the shortest, in the first of `accesses` that has each."""

    def stride(axis: Var) -> int:
        return next(
            filter(None, (magnitude(each.offset.stride(axis) or 0) for each in accesses)), 0
        )

    return sorted(axes, key=stride, reverse=True)


def spread(axes: Sequence[Var], position: Index) -> dict[Var, Index]:
    """The point of `axes` that has a row-major `position`."""
    return dict(zip(axes, unflatten(position, tuple(axis.extent for axis in axes)), strict=True))
