"""Lets the function of a tensor expression index the NumPy arrays that it closes over.

NumPy has no hook for a foreign index, so the function is copied, and its copy sees those arrays
through views that hand such an index to backlit. To everything else they are still NumPy arrays.
"""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import numpy as np
import optree

from ..tracing import is_traced, operand


class _Indexable(np.ndarray):
    def __getitem__(self, key: Any) -> Any:
        return operand(self)[key] if is_traced(key) else super().__getitem__(key)


def _with_views(tree: Any) -> Any:
    """`tree` with a view for each NumPy array; the same object if it has none."""
    try:
        leaves, structure = optree.tree_flatten(tree)
    except RecursionError:  # a container that holds itself
        return tree
    if not any(type(leaf) is np.ndarray for leaf in leaves):
        return tree
    return structure.unflatten([x.view(_Indexable) if type(x) is np.ndarray else x for x in leaves])


def _cell_with_views(cell: CellType) -> CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # it is not assigned yet
        return cell
    viewed = _with_views(value)
    return cell if viewed is value else CellType(viewed)


def with_indexable_arrays(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, in which the NumPy arrays that it names take symbolic indices."""
    if not isinstance(fn, FunctionType):
        return fn
    scope = fn.__globals__
    named = {name: _with_views(scope[name]) for name in fn.__code__.co_names if name in scope}
    if any(value is not scope[name] for name, value in named.items()):
        scope = scope | named
    cells = tuple(map(_cell_with_views, fn.__closure__ or ()))
    copy = FunctionType(fn.__code__, scope, fn.__name__, _with_views(fn.__defaults__), cells)
    copy.__kwdefaults__ = _with_views(fn.__kwdefaults__)
    return copy
