"""Rules for `torch.cond` and `torch.while_loop`, whose operands include graphs.

They translate those graphs as a segment does its own, and so stand above it and not in `rules/`.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ...frontend import api as bl
from ...frontend.tracing import Tracer, operand
from .nodes import aten, tensors_of
from .rules.table import Unsupported, rule, rule_for
from .segment import Untranslatable, trace_node
from .steps import main_gpu, obstacle


@dataclass(frozen=True, eq=False)
class Body:
    """A branch, or a part of a loop. PyTorch calls it if the op is left to PyTorch."""

    module: GraphModule
    graph: Graph

    def __call__(self, *args: Any) -> Any:
        return self.module(*args)

    def trace(self, *args: Any) -> list[Any]:
        own = (operand(x) if isinstance(x, Tracer) else x for x in args)  # values of this body
        values: dict[Node, Any] = dict(zip(self.graph.find_nodes(op="placeholder"), own))
        gpu = main_gpu(self.graph.nodes)
        for node in self.graph.nodes:
            if node.op == "get_attr" and tensors_of(node):
                raise Unsupported("with a constant tensor inside")
            if node.op != "call_function" or node.target is aten._assert_tensor_metadata.default:
                continue
            if (why := obstacle(node, gpu)) is not None:
                raise Unsupported(f"with {node.target} inside {why}".strip())
            try:
                if trace_node(node, values) is not None:
                    raise Unsupported("with a division of integers inside")
            except Untranslatable as error:
                raise error.__cause__ or error from None
        return tree_leaves(map_arg(self.graph.output_node().args[0], values.__getitem__))


def with_bodies(graph: Graph, module: GraphModule, prepare: Callable[[Graph], Graph]) -> Graph:
    """`graph`, or a copy in which these ops have a `Body` in place of each node that names one.

    `prepare` is what has been done to `graph` for the sizes of a call.
    """
    is_ours = lambda op: isinstance(op, torch._ops.HigherOrderOperator) and rule_for(op)
    if not any(is_ours(node.target) for node in graph.nodes):
        return graph

    def body_or_value(node: Node) -> Any:
        inner = node.op == "get_attr" and operator.attrgetter(str(node.target))(module)
        if not isinstance(inner, GraphModule):
            return made[node]
        return Body(inner, with_bodies(prepare(inner.graph), inner, prepare))

    copy, made = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        made[node] = copy.node_copy(
            node, body_or_value if is_ours(node.target) else made.__getitem__
        )
    return copy


@rule("higher_order::cond")
def _cond(out: Any, pred: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    branches = (lambda body=body: body.trace(*operands) for body in (if_true, if_false))
    return bl.cond(_scalar(pred), *branches)


@rule("higher_order::while_loop")
def _while_loop(
    out: Any, cond: Body, body: Body, carries: Sequence[Any], others: Sequence[Any]
) -> Any:
    if not all(isinstance(each, torch.Tensor) for each in out):
        raise Unsupported("that carries a Python number")
    return bl.while_loop(
        lambda carries: _scalar(*cond.trace(*carries, *others)),
        lambda carries: body.trace(*carries, *others),
        list(carries),
    )


def _scalar(x: Any) -> Any:
    """PyTorch takes any tensor of one element as a condition."""
    return bl.reshape(x, ()) if getattr(x, "ndim", 0) else x
