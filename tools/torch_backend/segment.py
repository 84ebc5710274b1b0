"""A run of FX nodes that all have rules, as one compiled function.

Tensors cross by DLPack, uncopied. One whose axes lie in memory in another order, such as a
transposed weight, crosses in that order, and the permutation is part of the compiled function.
So results also have the strides that PyTorch expects.
"""

import operator
import re
import time
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr
from xdsl.ir import Operation

from ...dialects.diagnostics import Error
from ...dialects.ten import inverse_order
from ...frontend import api as bl
from ...frontend.driver import compile_module
from ...frontend.tracing import Spec, Tracer, current_trace, trace_module
from ...runtime.executable import Convention, Executable
from . import indexing, layers, reductions  # noqa: F401 (they register their rules)
from .rules import Unsupported, element, rule, rule_for


class Untranslatable(Exception):
    def __init__(self, node: Node, reason: str) -> None:
        self.node, self.reason = node, reason


def fake(node: Node) -> Any:
    """What PyTorch knows of a node's value: a tensor without elements, a number, or a list."""
    return node.meta.get("val")


def likely_size(size: int | torch.SymInt, otherwise: int) -> int:
    """A size as it was when PyTorch traced, with no guard on it; `otherwise` if data decides it."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return otherwise if hint is None else int(hint)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def _memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost, if the tensor is dense."""
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    stride = 1
    for axis in reversed(order):
        if tensor.shape[axis] != 1 and tensor.stride(axis) != stride:
            return list(range(tensor.dim()))
        stride *= tensor.shape[axis]
    return list(range(tensor.dim())) if tensor.is_contiguous() else order


@rule("as_strided")
def _as_strided(
    out: torch.Tensor, x: Any, size: Any, stride: Any, storage_offset: Any = None, *, base: Any
) -> Any:
    """Only as another name for all of a contiguous tensor, as PyTorch's own norms use it."""
    is_reshape = base.is_contiguous() and out.is_contiguous() and base.numel() == out.numel()
    if not is_reshape or storage_offset is not None:
        raise Unsupported("other than as a reshape")
    return bl.reshape(x, out.shape)


class Segment:
    """Computes `outputs` from `inputs` through `nodes`. The nodes in `zeros` hold only zeros."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        zeros: Collection[Node],
    ) -> None:
        self.nodes, self.inputs, self.outputs, self.zeros = nodes, inputs, outputs, zeros
        self._orders = {node: _memory_order(fake(node)) for node in (*inputs, *outputs)}
        self._started = time.perf_counter()
        specs = [
            Spec(tuple(fake(x).shape[axis] for axis in self._orders[x]), element(fake(x).dtype))
            for x in inputs
        ]
        self.module: ModuleOp = trace_module(self._trace, specs)[0]
        self.executable: Executable | None = None

    def compile(self, target: str, budget: int | None) -> None:
        self.executable = compile_module(self.module, target, budget, Convention(), self._started)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        assert self.executable is not None
        pairs = zip(tensors, self.inputs, strict=True)
        results = self.executable(*(_lent(tensor, self._orders[node]) for tensor, node in pairs))
        pairs = zip(results if isinstance(results, tuple) else [results], self.outputs, strict=True)
        return [_received(result, fake(node)) for result, node in pairs]

    def _trace(self, *arguments: Tracer) -> list[Any]:
        values: dict[Node, Any] = {
            node: bl.zeros(fake(node).shape, element(fake(node).dtype)) for node in self.zeros
        }
        for node, argument in zip(self.inputs, arguments, strict=True):
            values[node] = bl.permute_dims(argument, inverse_order(self._orders[node]))
        block = current_trace().block
        for node in self.nodes:
            before = block.last_op
            values[node] = _translate(node, *map_arg((node.args, node.kwargs), values.__getitem__))
            _locate(node, block.first_op if before is None else before.next_op)
        return [bl.permute_dims(values[node], self._orders[node]) for node in self.outputs]


def _lent(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return tensor.detach().resolve_neg().permute(order)


def _received(result: Any, like: torch.Tensor) -> torch.Tensor:
    if not like.numel():
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    tensor = torch.from_dlpack(result).to(like.device)
    if _memory_order(like) == list(range(like.dim())) and not like.is_contiguous():  # it has gaps
        return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor)
    # Autograd forbids writing to a view that a function returns, so this must not look like one.
    return tensor.as_strided(like.shape, like.stride()).detach()


def _translate(node: Node, args: Any, options: Any) -> Any:
    if node.target is operator.getitem:
        return args[0][args[1]]
    function = rule_for(node.target)
    assert function is not None
    if function is _as_strided:  # the one op whose meaning depends on its input's layout
        options = {**options, "base": fake(node.all_input_nodes[0])}
    try:
        return conform(function(fake(node), *args, **options), fake(node))
    except Unsupported as error:
        raise Untranslatable(node, str(error)) from None
    except (Error, TypeError, ValueError, ArithmeticError, LookupError) as error:
        raise Untranslatable(node, f"in this form ({getattr(error, 'problem', error)})") from None


def conform(value: Any, like: Any) -> Any:
    """A rule's result, in the type and the shape that PyTorch gives it."""
    if isinstance(like, list | tuple):
        return [conform(*pair) for pair in zip(value, like, strict=True)]
    if like is None:
        return None
    if tuple(value.shape) != tuple(like.shape):
        raise Unsupported(f"with a result of shape {list(like.shape)}")
    return bl.astype(value, element(like.dtype))


def _locate(node: Node, op: Operation | None) -> None:
    """Gives `op` and those after it the model's line that `node` came from."""
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    if not frames:
        return
    location = FileLineColLoc(StringAttr(frames[-1][0]), IntAttr(int(frames[-1][1])), IntAttr(1))
    while op is not None:
        for each in op.walk():
            each.location = location
        op = op.next_op
