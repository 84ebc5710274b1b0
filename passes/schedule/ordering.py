"""The order of a nest's axes in memory, which every target's rules start from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...dialects.index import Var
from ..nests import Addressed, Nest, Product


def by_stride(axes: Iterable[Var], accesses: Sequence[Addressed]) -> list[Var]:
    """`axes` from the longest stride to the shortest, in the first of `accesses` that has each."""

    def stride(axis: Var) -> int:
        return next(filter(None, (abs(each.offset.stride(axis) or 0) for each in accesses)), 0)

    return sorted(axes, key=stride, reverse=True)


def oriented(nest: Nest, product: Product) -> tuple[Nest, bool]:
    """A product with its axes in the order of memory, and whether its columns are the left side's.

    The columns hold the result's contiguous axis; or with several dots, what tells those apart.
    """
    summed = product.dots[0].over
    kept = by_stride((axis for axis in nest.axes if axis not in summed), nest.stores)
    swap = [axis for axis in kept if axis not in product.batch][-1] in product.left
    if len(product.dots) > 1:
        swap = len({dot.args[0] for dot in product.dots}) > 1
    return replace(nest, axes=(*kept, *by_stride(summed, nest.loads))), swap
