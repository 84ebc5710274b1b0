"""Finds the tensors that may be written between the forward pass and the backward pass.

The caller holds the inputs and the results. It may write those that eager autograd does not save,
and the graph itself writes some inputs. Our backward pass saves other tensors than eager's does,
so where it wants one of these, it saves a copy.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._functorch import partitioners
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import Graph, GraphModule, Node

from .nodes import aten, base_of, fake, is_number, is_view, tensors_of, writes
from .operators import ours


def exposed(joint: Graph, output_count: int, constant: Collection[int]) -> set[Node]:
    """`constant` has the positions of the inputs that the caller is trusted not to write."""
    *nodes, output = joint.nodes
    results = [x for x in output.args[0][:output_count] if isinstance(x, Node)]
    inputs = {node.meta.get("desc"): node for node in joint.find_nodes(op="placeholder")}
    held = {base_of(x) for x in results}
    held.update(x for kind, x in inputs.items() if _position(kind) not in constant)
    for node in nodes:
        if _is_eager_backward(node) and not (is_view(node) or is_number(node)):
            held.difference_update(map(base_of, node.all_input_nodes))
    # An input's new value is either copied into it by the graph, or a result that PyTorch copies.
    kinds = output.meta["desc"][:output_count]
    mutated = (x.mutated_input for x in kinds if isinstance(x, InputMutationAOTOutput))
    held.update(inputs[kind] for kind in mutated if kind in inputs)
    written = {base_of(x.all_input_nodes[0]): x for x in nodes if writes(x)}
    held.update(written)
    # What the backward pass writes has to be the tensor itself.
    held.difference_update(x for x, by in written.items() if partitioners._must_be_in_backward(by))
    return {node for node in held if tensors_of(node)}


def _position(kind: Any) -> int | None:
    """The argument that an input is, or is an inner tensor of."""
    while hasattr(kind, "base"):
        kind = kind.base
    return getattr(kind, "idx", None)


def _is_eager_backward(node: Node) -> bool:
    """Whether eager autograd keeps what the node reads until the backward pass."""
    if node.target is ours.attention_backward.default:  # only a fused kernel saves its operands
        grad, rate = node.all_input_nodes[0], node.args[6]
        return fake(grad).dim() == 4 and not rate
    return partitioners._has_tag_is_backward(node) or partitioners.must_recompute(node)


def mark_saved(forward: GraphModule, output_count: int, copied: Collection[str]) -> None:
    """Makes the forward graph save copies of the nodes whose names are in `copied`.

    Saved tensors that are not also results get the mark `is_only_saved`.
    """
    graph = forward.graph
    output = graph.output_node()
    outputs: Sequence[Any] = output.args[0]  # pyright: ignore[reportAssignmentType]
    results, saved = outputs[:output_count], list(outputs[output_count:])
    first_write = next(filter(writes, graph.nodes), output)
    for at, node in enumerate(saved):
        if node.name in copied:
            with graph.inserting_before(first_write if node < first_write else output):
                saved[at] = graph.call_function(aten.clone.default, (node,))
            like: torch.Tensor = fake(node)
            with like.fake_mode:  # pyright: ignore[reportAttributeAccessIssue]
                saved[at].meta["val"] = like.clone()
        if saved[at] not in results:
            saved[at].meta = {**saved[at].meta, "is_only_saved": True}
    output.args = ((*results, *saved),)
    forward.recompile()
