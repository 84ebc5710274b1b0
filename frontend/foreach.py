"""`foreach`: one function over many tensors."""

from collections.abc import Callable
from typing import Any

import optree

from . import tree
from .tracing import error, staged


@staged
def foreach(fn: Callable[..., Any], *trees: Any) -> Any:
    """Applies `fn`, made of elementwise ops and whole-tensor reductions, leaf by leaf.

    The trees after the first may hold `None` or a Python number in place of a tensor. If `fn`
    returns a tuple, the result is a tuple of trees.
    """
    if not trees:
        raise error("foreach got no tree", hint="pass the function, then one tree per argument")
    leaves, structure = optree.tree_flatten(trees[0])
    others = [tree.leaves(t, like=trees[0], name=f"tree {n}") for n, t in enumerate(trees[1:], 2)]
    results = [fn(*row) for row in zip(leaves, *others)]
    if results and isinstance(results[0], tuple):
        return tuple(structure.unflatten(column) for column in zip(*results, strict=True))
    return structure.unflatten(results)
