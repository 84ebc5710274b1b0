"""Lets the forward pass compute an activation's derivative, beside the activation itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .nodes import writes


def repeats(nodes: Sequence[Node]) -> dict[Node, Node]:
    """The elementwise nodes that equal an earlier one, as the erf in GELU's gradient does.

    In the same pass the two are computed once, so it may pay to save a derivative for its input.
    """
    firsts: dict[Any, Node] = {}
    found: dict[Node, Node] = {}
    for node in nodes:
        if _is_elementwise(node) and not node.kwargs:
            key = node.target, map_arg(node.args, lambda x: found.get(x, x))
            if (first := firsts.setdefault(key, node)) is not node:
                found[node] = first
    return found


def move_up_derivatives(forward: Graph) -> None:
    """Puts the gradient's elementwise nodes right after their operands, where they can fuse."""
    for node in list(forward.nodes):
        if _is_elementwise(node) and partitioners._has_tag_is_backward(node):
            last = max(node.all_input_nodes, default=None)
            if last is not None and last.op == "call_function" and last.next is not node:
                last.append(node)


def _is_elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and not writes(node)
