"""Replaces calls in Dynamo's graph that PyTorch would take apart before a back end sees them.

Its parts would be slow, as attention's are, or would give other values or strides than its kernel.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_tensor
from torch._C._functorch import peek_interpreter_stack
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from ...dialects.ten import inverse_order
from .masks import replacement_for
from .nodes import axis_order
from .operators import along, ours, probe

_INTERPOLATIONS: dict[Any, dict[str, Any]] = {
    F.interpolate: {},
    F.upsample: {},
    F.upsample_nearest: {},
    F.upsample_bilinear: {"mode": "bilinear", "align_corners": True},
}


def replace_calls(module: GraphModule) -> None:
    graphs = [each for each in module.modules() if isinstance(each, GraphModule)]
    # `torch.autograd.grad` may ask for a second derivative, and a dual level for forward mode.
    names = {_name(node) for each in graphs for node in each.graph.nodes}
    is_first_order = names.isdisjoint({"grad", "_enter_dual_level"})
    for each in graphs:
        for node in each.graph.nodes:
            result = node.meta.get("example_value")
            if node.target is F.scaled_dot_product_attention and result is not None:
                if is_first_order:
                    node.target = attention
                    node.update_kwarg("order", axis_order(result))
            elif node.target in _INTERPOLATIONS:
                node.kwargs = {**_INTERPOLATIONS[node.target], **node.kwargs}
                node.target = interpolate
                node.update_kwarg("is_first_order", is_first_order)
            elif node.target in (F.batch_norm, F.max_unpool2d):
                node.target = _in_memory_format_of_input(node.target)
            elif replacement := replacement_for(node):
                node.op, node.target = "call_function", replacement
        each.recompile()


def needs_writes_in_graph(module: GraphModule) -> bool:
    """Whether AOTAutograd must keep the writes to inputs inside its graphs.

    Most others are better left to its wrapper: with them in the graph, PyTorch 2.13 takes some
    views from the wrong tensor. But the wrapper cannot give a tensor other memory, and its copy
    into an input that has a history is seen by autograd, even if the write was hidden from it.
    Nor can it handle two such inputs that share their memory.
    """
    inputs = (x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder"))
    replacing = {"set_", "resize_storage_bytes_", "_set_data"}
    replaces_memory = not replacing.isdisjoint(map(_name, module.graph.nodes))
    written = [x for x in inputs if isinstance(x, Tensor) and not x.is_leaf and x._version]
    are_aliased = len({id(x if x._base is None else x._base) for x in written}) < len(written)
    return replaces_memory or are_aliased or any(map(_is_write_hidden, written))


def can_update_in_place(module: GraphModule) -> bool:
    """Whether it is safe to keep the writes in the graph, where they need no copy.

    It is if autograd records nothing, and no result or other input is a view of a written input.
    """
    examples = lambda nodes: [
        x for node in nodes for x in tree_leaves(node.meta.get("example_value")) if is_tensor(x)
    ]
    inputs = examples(module.graph.find_nodes(op="placeholder"))
    results = examples(module.graph.output_node().all_input_nodes)
    tensors = [*inputs, *results]
    if not _is_ordinary(*tensors) or any(x.layout != torch.strided for x in tensors):
        return False
    if any(x.requires_grad for x in results) or not all(x.is_leaf for x in inputs):
        return False
    sharing = Counter(StorageWeakRef(x.untyped_storage()) for x in tensors)
    written = (x for x in inputs if x.is_inference() or x._version)
    return all(sharing[StorageWeakRef(x.untyped_storage())] == 1 for x in written)


def _is_write_hidden(x: Tensor) -> bool:
    """The fake of an input has the history `Error`, until a write that autograd sees."""
    history = (x if x._base is None else x._base).grad_fn
    return history is None or type(history).__name__ == "Error"


def _name(node: Node) -> Any:
    """Of the function, the method or the operator that a node calls."""
    target = getattr(node.target, "overloadpacket", node.target)
    return getattr(target, "__name__", target) if node.op.startswith("call") else None


def _is_ordinary(*tensors: Tensor | None) -> bool:
    """Our operators know neither `torch.func`, nor forward mode, nor subclasses of tensors."""
    is_transformed = peek_interpreter_stack() is not None
    is_subclass = any(map(is_traceable_wrapper_subclass, tensors))
    return not (is_transformed or is_subclass or forward_ad._current_level >= 0)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    order: list[int],
) -> Tensor:
    """`scaled_dot_product_attention`, whose result has its axes in memory in `order`."""
    inputs, mask = [query, key, value], attn_mask
    if not _is_ordinary(*inputs, mask):
        arguments = query, key, value, mask, dropout_p, is_causal
        attend = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=enable_gqa)
        if peek_interpreter_stack() is None:
            return attend(*arguments)
        with sdpa_kernel(SDPBackend.MATH):  # the one kernel whose gradient has a gradient
            return attend(*arguments).permute(order).contiguous().permute(inverse_order(order))
    inputs, mask = list(map(_autocast, inputs)), None if mask is None else _autocast(mask)
    if enable_gqa:
        inputs = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in inputs]
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in inputs))
    inputs = [x.expand(*batch, *x.shape[-2:]) for x in inputs]
    torch._check(key.shape[-2] == value.shape[-2])  # PyTorch's own tracing leaves these unsaid
    if mask is not None:
        torch.broadcast_shapes(mask.shape, (*batch, query.shape[-2], key.shape[-2]))
    seed, scale = ours.seed() if dropout_p else None, None if scale is None else float(scale)
    out, *_ = ours.attention(*inputs, mask, seed, float(dropout_p), bool(is_causal), scale, order)
    return out.clone()  # the model may write to it, while the gradient needs it as it is


def _autocast(x: Tensor) -> Tensor:
    is_eligible = x.is_floating_point() and x.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _in_memory_format_of_input(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a CPU kernel whose result is channels-last if its input is, and else contiguous."""

    def in_memory_format(input: Tensor, *args: Any, **options: Any) -> Tensor:
        result = function(input, *args, **options)
        if input.is_cpu and _is_ordinary(input):
            return result.contiguous(memory_format=suggest_memory_format(input))
        return result

    return in_memory_format


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    is_first_order: bool,
) -> Tensor:
    """`F.interpolate` as its kernels do it, where their decompositions do otherwise."""
    options = mode, align_corners, recompute_scale_factor, antialias
    result = F.interpolate(input, size, scale_factor, *options)
    sizes, scales = result.shape[2:], None
    if scale_factor is not None and not recompute_scale_factor:
        each = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(sizes)
        scales = list(map(float, each))
    if mode.startswith("nearest"):
        x, arguments = input.to(result.dtype), (sizes, scales, mode == "nearest-exact")
        if is_first_order and _is_ordinary(input):
            return ours.nearest(x, *arguments)
        for axis in range(len(sizes)):  # our operator then sees only positions, which are constant
            picked = ours.nearest(probe(input, input.shape[2:], axis), *arguments)
            x = x.index_select(2 + axis, along(picked, axis))
        return x
    if mode.endswith("linear") and result.is_floating_point() and not antialias:
        x = input.to(torch.promote_types(result.dtype, torch.float32))
        layout = suggest_memory_format(input) if _is_ordinary(input) else torch.contiguous_format
        channels = 1 if layout == torch.contiguous_format else -1  # where they lie in memory
        x, first = x.movedim(1, channels), 2 if channels == 1 else 1
        for axis in reversed(range(len(sizes))):
            scale = scales and scales[axis]
            x = _stretched(x, first + axis, sizes[axis], scale, bool(align_corners))
        return x.movedim(channels, 1).to(result.dtype, memory_format=layout, copy=True)
    return result


def _stretched(x: Tensor, axis: int, size: int, scale: Any, align_corners: bool) -> Tensor:
    """Linear interpolation along one axis. An axis that keeps its size ignores its scale."""
    length = x.shape[axis]
    if size == length:
        return x
    steps = torch.arange(size, dtype=x.dtype, device=x.device)
    if align_corners:
        places = steps * ((length - 1) / (size - 1) if size > 1 else 0)
    else:
        places = ((steps + 0.5) * (1 / scale if scale else length / size) - 0.5).clamp(min=0)
    below = places.int().clamp(max=length - 1)
    above = (below + 1).clamp(max=length - 1)
    share = (places - below).clamp(0, 1).view(-1, *[1] * (x.dim() - axis - 1))
    # Not a + (b - a) * share, which would turn an infinity into NaN.
    return x.index_select(axis, below) * (1 - share) + x.index_select(axis, above) * share
