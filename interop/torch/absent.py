"""Removes from a backward pass the work for results that the loss ignores.

Eager autograd never visits what only such a result leads to. Running that work on zeros would
not be the same: 0 * inf is NaN, and a weight with no gradient is skipped by optimizers.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import Graph, Node

from .nodes import aten, fake, is_number, is_view, tensors_of
from .sizes import evaluated, is_symbolic


def pass_absent_gradients_as_none(tensors: Sequence[Any], first_number: int) -> None:
    """Tells the autograd node of a compiled call not to fill absent gradients with zeros.

    `tensors` are the call's results and arguments. Views and writes put other nodes between those
    and the one that we look for. All nodes of the call are numbered from `first_number` on.
    """
    pending = [x.grad_fn for x in reversed(tensors) if isinstance(x, torch.Tensor)]
    while pending:
        node: Any = pending.pop()
        if node is None or node._sequence_nr() < first_number:
            continue
        if type(node).__name__ == "CompiledFunctionBackward":
            # PyTorch cannot take None apart into the inner tensors of a subclass.
            gradients = node._forward_cls.metadata.subclass_tangent_meta
            node.set_materialize_grads(any(hasattr(each, "attrs") for each in gradients))
            return
        pending += [each for each, _ in node.next_functions]


def with_hooks(arguments: Sequence[Any]) -> set[int]:
    """The positions of the tensors that have hooks on their gradients."""
    return {
        position
        for position, x in enumerate(arguments)
        if isinstance(x, torch.Tensor) and (x._backward_hooks or x._post_accumulate_grad_hooks)
    }


def is_gradient(node: Node) -> bool:
    """Whether the node is the input that holds the gradient of one of the function's results."""
    return node.op == "placeholder" and "tangents" in str(node.target)


def mark_zero_gradients(joint: Graph, output_count: int) -> set[Node]:
    """Finds the gradients that are zeros whatever arrives, as that of `x ** 0` is.

    No edge leads to one from the results' gradients, so each gets their names as `follows`.
    A node of the backward pass has the `seq_nr` of the forward node that it differentiates.
    """
    *nodes, output = joint.nodes
    results = dict(zip(output.meta["desc"][:output_count], output.args[0]))
    leads_to: dict[Node, set[str]] = {node: set() for node in nodes}
    for node in filter(is_gradient, nodes):
        if (result := results.get(getattr(node.meta["desc"], "output", None))) in leads_to:
            leads_to[result].add(node.name)
    forward = [node for node in nodes if not partitioners._has_tag_is_backward(node)]
    first: dict[int | None, Node] = {}
    for node in reversed(forward):
        first[node.meta.get("seq_nr")] = node
        if any(x.is_floating_point() for x in tensors_of(node)):
            for each in node.all_input_nodes:
                leads_to[each] |= leads_to[node]
    flowing = set(filter(is_gradient, nodes))
    for node in nodes:
        if not flowing.isdisjoint(node.all_input_nodes):
            flowing.add(node)
    marked: set[Node] = set()
    for node in set(nodes) - flowing - set(forward):
        if node.target is aten.full_like.default and node.args[1] == 0:
            number = node.meta.get("seq_nr")
            own = (x for x in node.users if x in flowing and x.meta.get("seq_nr") == number)
            # Other zeros are only what the op's own gradient is scattered into.
            if number in first and all(user.target is aten.add.Tensor for user in own):
                node.meta["follows"] = leads_to[first[number]]
                marked.add(node)
    return marked


def without_absent(graph: Graph, positions: Collection[int], hooked: Collection[int]) -> Graph:
    """A copy of a backward graph for calls whose arguments at `positions` are None.

    A value is absent if all the gradients that it follows from are. Where it meets one that is
    present, as in a sum or a concatenation, it is zeros. An absent result is None, except for
    the function's arguments at `hooked`: autograd would call their hooks with that None.
    """
    inputs = graph.find_nodes(op="placeholder")
    absent = {inputs[position] for position in positions}
    present = set(filter(is_gradient, inputs)) - absent
    copy, made = Graph(), dict[Node, Node]()

    def value(node: Node) -> Node:
        if node in absent and node not in zeros:
            is_part = is_view(node) or not isinstance(fake(node), torch.Tensor)
            zeros[node] = copy.node_copy(node, value) if is_part else _zeros(copy, fake(node))
        return zeros[node] if node in absent else made[node]

    zeros: dict[Node, Node] = {}
    by_name = {node.name: node for node in inputs}
    *nodes, output = graph.nodes
    for node in nodes:
        sources = [*node.all_input_nodes, *map(by_name.get, node.meta.get("follows", ()))]
        if not present.isdisjoint(sources) and not is_number(node):
            present.add(node)
        elif not absent.isdisjoint(sources) and not is_number(node):
            absent.add(node)
            continue
        made[node] = copy.node_copy(node, value)

    def may_be_none(kind: Any) -> bool:
        """The gradient of a subclass is put together from several tensors, which must exist."""
        argument = getattr(getattr(kind, "grad_of", None), "idx", None)
        return not hasattr(kind, "attr") and argument not in hooked

    kinds = output.meta.get("desc") or [None] * len(output.args[0])
    copy.output(
        [
            None if x in absent and may_be_none(kind) else torch.fx.map_arg(x, value)
            for x, kind in zip(output.args[0], kinds, strict=True)
        ]
    )
    copy.eliminate_dead_code()
    return copy


def _zeros(graph: Graph, like: torch.Tensor) -> Node:
    options = {"dtype": like.dtype, "device": like.device}
    if not is_symbolic(like):
        node = graph.call_function(aten.full.default, (list(like.shape), 0), options)
    else:  # data decided its size
        numbers = [x for x in graph.find_nodes(op="placeholder") if is_number(x)]

        def zeros(*values: int) -> torch.Tensor:
            known = {fake(x).node.expr: value for x, value in zip(numbers, values)}
            return torch.zeros([evaluated(size, known) for size in like.shape], **options)

        node = graph.call_function(zeros, tuple(numbers))
    node.meta["val"] = like
    return node
