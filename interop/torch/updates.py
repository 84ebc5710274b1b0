"""Horizontal fusion of an optimizer's step: finds the rows of a `foreach` in a segment.

An *update* is the `copy_` with which a graph ends for each input that it writes. A *row* is the
elementwise work that leads to the updates of one parameter and its state. Scalars that are written,
such as each parameter's count of steps, make rows of their own, which run first. Any other scalar
is computed by each row that needs it. `bl.foreach` then gives equal rows one kernel.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from .nodes import aten, fake, is_number
from .operators import ours
from .rules.pointwise import may_divide_by_zero

_FEWEST_UPDATES = 4
"""Fewer are better left to fuse with what computes their operands."""
_UNTAGGED = {
    *(op.default for op in (aten.copy, aten._to_copy, aten.alias, aten.detach, ours.reordered)),
    *(op.default for op in (aten.full, aten.full_like, aten.scalar_tensor)),
    torch.ops.prims.convert_element_type.default,
    torch.ops.prims.fma.default,
}
"""Elementwise ops that PyTorch does not tag as such."""


@dataclass(eq=False)
class Row:
    """Computes `results`, which have one shape, from `inputs` of that shape or of rank 0."""

    inputs: list[Node]
    nodes: list[Node]
    results: list[Node]


def is_update(node: Node) -> bool:
    return node.target is aten.copy_.default and node.all_input_nodes[0].op == "placeholder"


def with_rows(nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node | list[Row]]:
    """An order in which to compute `outputs`. Each step is a node, or the rows of a `foreach`."""
    updates = set(filter(is_update, nodes))
    if len(updates) < _FEWEST_UPDATES:
        return list(nodes)
    place = {node: at for at, node in enumerate(nodes)}
    tail = set(updates)  # the nodes after which there is only elementwise work
    for node in reversed(nodes):
        if _is_elementwise(node) and all(x in tail for x in node.users if x in place):
            tail.add(node)
    free = tail - updates
    sources = {x.all_input_nodes[-1] for x in updates} & free
    wanted = sources | (free & set(outputs))

    def row(results: Collection[Node], known: Collection[Node] = ()) -> Row:
        own = sorted(_ancestors(results, free, known), key=place.__getitem__)
        read = dict.fromkeys(x for node in own for x in node.all_input_nodes if x not in own)
        return Row(list(read), own, [x for x in own if x in results])

    scalars = [row([x]) for x in nodes if x in sources and _is_scalar(x)]
    counted = {x.results[0] for x in scalars}
    groups = _connected([x for x in nodes if x in free and not _is_scalar(x)])
    tensors = [row(group & wanted, counted) for group in groups if group & sources]
    made = {x for each in (*scalars, *tensors) for x in each.results}
    rest = _ancestors([x for x in outputs if x in tail and x not in made], tail, made)
    head = [x for x in nodes if x not in tail]
    return [*head, *filter(None, [scalars, tensors]), *(x for x in nodes if x in rest)]


def _is_scalar(node: Node) -> bool:
    return is_number(node) or not fake(node).dim()


def _is_elementwise(node: Node) -> bool:
    """And broadcasts nothing but scalars."""
    like, tags = fake(node), getattr(node.target, "tags", ())
    if not (torch.Tag.pointwise in tags or node.target in _UNTAGGED):
        return False
    if not isinstance(like, torch.Tensor) or may_divide_by_zero(node.target, like):
        return False
    return all(_is_scalar(x) or fake(x).shape == like.shape for x in node.all_input_nodes)


def _ancestors(roots: Iterable[Node], within: set[Node], known: Collection[Node]) -> set[Node]:
    found = set(waiting := list(roots))
    while waiting:
        new = [x for x in waiting.pop().all_input_nodes if x in within and x not in known]
        waiting += [x for x in new if x not in found]
        found.update(new)
    return found


def _connected(nodes: Sequence[Node]) -> list[set[Node]]:
    """Groups the nodes that read one another, or the same tensor."""
    members, seen, groups = set(nodes), set[Node](), list[set[Node]]()
    for first in nodes:
        waiting, group = [first], set[Node]()
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [x for x in node.users if x in members]
                if node in members:
                    group.add(node)
                    waiting += [x for x in node.all_input_nodes if not _is_scalar(x)]
        groups += [group] if group else []
    return groups
