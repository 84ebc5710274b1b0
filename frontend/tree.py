"""Trees of arrays: dicts, lists, tuples, named tuples and `None`, nested in any way."""

from collections.abc import Callable, Iterable
from typing import Any

import optree

from ..runtime.operands import spell_path
from ..runtime.sharded import is_sharded
from .locations import error

__all__ = ["leaves", "map", "paths", "unflatten"]


def paths(tree: Any) -> list[str]:
    """The place of each leaf, such as `['blocks'][0]`."""
    return [spell_path(path) for path in optree.tree_paths(tree)]


def leaves(tree: Any, *, like: Any = ..., name: str = "tree") -> list[Any]:
    """The leaves of `tree`, with those of a dict in the order of its sorted keys.

    With `like`, they are the parts of `tree` at the leaves of `like`. An error then gives the
    first path at which the two differ, and calls `tree` by `name`.
    """
    if like is ...:
        return optree.tree_leaves(tree)
    try:
        return optree.tree_structure(like).flatten_up_to(tree)
    except (ValueError, TypeError):
        problem = _difference(like, tree, name)
    raise error(f"the trees do not match: {problem}", hint="give them the same structure")


def _children(node: Any) -> dict[Any, Any]:
    level = optree.tree_flatten_one_level(node)
    return dict(zip(level.entries, level.children))


def _difference(like: Any, tree: Any, where: str) -> str | None:
    if optree.tree_is_leaf(like):
        return None
    if is_sharded(like) != is_sharded(tree):
        found, wanted = ("sharded", "whole") if is_sharded(tree) else ("whole", "sharded")
        return f"{where} is {found}, but its counterpart is {wanted}"
    if is_sharded(like) and (like.shape, like.ranks) != (tree.shape, tree.ranks):
        found, wanted = (f"{list(x.shape)} among {x.ranks} ranks" for x in (tree, like))
        return f"{where} is a share of {found}, not of {wanted}"
    if type(like) is not type(tree) and not (isinstance(like, dict) and isinstance(tree, dict)):
        return f"{where} has type {type(tree).__name__}, not {type(like).__name__}"
    expected, found = _children(like), _children(tree)
    for key in expected:
        if key not in found:
            return f"{where}[{key!r}] is missing"
    for key in found:
        if key not in expected:
            return f"{where}[{key!r}] is extra"
    inner = (_difference(expected[key], found[key], f"{where}[{key!r}]") for key in expected)
    return next(filter(None, inner), None)


def unflatten(like: Any, leaves: Iterable[Any]) -> Any:
    """A tree with the structure of `like` and the given leaves."""
    return optree.tree_structure(like).unflatten(leaves)


def map(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `fn` to each leaf of `tree` and the matching parts of `others`."""
    columns = [leaves(other, like=tree, name=f"tree {n}") for n, other in enumerate(others, 2)]
    return unflatten(tree, [fn(*row) for row in zip(leaves(tree), *columns)])
