"""Split reductions (for a matmul, split-K): shares that run at once, added by a second launch.

    y[j] = f(sum(x[i, j] over i))   ->   partial[s, j] = sum(x[i, j] over the i of share s)
                                         y[j] = f(sum(partial[s, j] over s))

The shares are added in a fixed order, so the result does not depend on who ran which.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from ...dialects.index import ZERO, Var, row_major
from ..nests import Buffer, Dataflow, Folding, Nest, Node, Reduce, Store, ancestors, volume


def is_terminal(nest: Nest) -> bool:
    """Whether what follows the nest's reductions has no more axes than their results."""
    reduced = {axis for node in nest.foldings for axis in node.over}
    later = _dependents(nest, nest.foldings)
    return not any(
        node.axes & reduced or (isinstance(node, Folding) and node.args[0] in later)
        for node in later
    )


def split(nest: Nest, foldings: Sequence[Folding], shares: int) -> tuple[Nest, list[Nest]]:
    """A nest that stores two or more shares of each of `foldings`, and the nests that finish.

    The axis of shares comes first in the former and last in the latter, where it is the only one
    that is reduced. Nothing but elementwise work and stores may follow `foldings`.
    """
    assert shares > 1
    share, flow = Var("share", shares), Dataflow()
    later = _dependents(nest, foldings)
    partials: list[Store] = []
    totals: dict[Node, Node] = {}
    for node in foldings:
        # Partial sums cover the axes of the stores that they stand for, even those along which they
        # do not vary, so that no two points write one element.
        users = _dependents(nest, [node])
        kept = node.axes.union(*(store.axes for store in nest.stores if store in users))
        axes = [share, *(axis for axis in nest.axes if axis in kept)]
        offset = row_major(axes)
        memory, flow.location = Buffer(volume(axes), node.dtype), node.location
        partials.append(flow.store(memory, offset, node.shared(share)))
        first = offset.substitute(dict.fromkeys(kept - node.axes, ZERO))
        totals[node] = flow.add(Reduce(node.kind, flow.load(memory, first), (share,)))
    # A store that is fused beside the sums, and has none of their axes, belongs to no share.
    reduced = {axis for node in foldings for axis in node.over}
    early = [store for store in nest.stores if store not in later and store.axes & reduced]
    finishing: dict[frozenset[Var], list[Store]] = {}
    for store in nest.stores:
        if store not in early:
            finishing.setdefault(store.axes, []).append(store)
    return Nest((share, *nest.axes), (*early, *partials)), [
        Nest((*(a for a in nest.axes if a in axes), share), _with_totals(stores, totals))
        for axes, stores in finishing.items()
    ]


def _with_totals(stores: Sequence[Store], totals: dict[Node, Node]) -> tuple[Store, ...]:
    nodes = ancestors(stores, totals)
    copies = Dataflow().copy(nodes, {}, given=totals)
    return tuple(cast(Store, copies[store]) for store in stores)


def _dependents(nest: Nest, roots: Sequence[Node]) -> set[Node]:
    """`roots`, and all that needs one of them."""
    found = set(roots)
    for node in nest.nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found
