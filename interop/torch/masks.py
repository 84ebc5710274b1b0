"""Writes through a mask, without a size that depends on data.

PyTorch's gradient of `x[mask] = values` for the values is `dy[mask]`, and that of `index_fill` for
its value calls `unique`. As a `where`, neither does, so `calls` replaces them before autograd.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8)


def _place_of_mask(x: Tensor, key: Sequence[Any]) -> tuple[int, Tensor] | None:
    """The mask and its first axis, if all else in the key is `:` or `...`."""
    masks = [at for at, entry in enumerate(key) if _is_mask(entry)]
    is_whole = lambda entry: entry is ... or (isinstance(entry, slice) and entry == slice(None))
    if len(masks) != 1 or not all(is_whole(entry) or _is_mask(entry) for entry in key):
        return None
    at, mask = masks[0], key[masks[0]]
    follows_dots = any(entry is ... for entry in key[:at])
    return x.dim() - mask.dim() - len(key[at + 1 :]) if follows_dots else at, mask


def put_through_mask(x: Tensor, key: Sequence[Any], values: Tensor, accumulate: bool) -> Any:
    """`x` after `x[key] = values`, or `NotImplemented` for another key than one mask.

    If there is a value for each selected element, a wrong count is an index out of range.
    """
    if (found := _place_of_mask(x, key)) is None or not found[1].dim():
        return NotImplemented
    if any(free_unbacked_symbols(each.numel()) for each in (x, values)):
        return NotImplemented  # data decides their sizes already
    first, mask = found[0], found[1].to(x.device, torch.bool)
    trailing = x.dim() - first - mask.dim()
    rank = first + 1 + trailing  # of `x[key]`
    values = values.to(x.device, x.dtype)
    values = values.reshape(([1] * rank + [*values.shape])[-rank:])
    if (count := values.shape[first]) == 0 or x.numel() == 0:
        return NotImplemented
    if count == 1:
        values = values.unflatten(first, [1] * mask.dim())
    else:
        ranks = torch.where(mask.sum() == count, (mask.flatten().cumsum(0) - 1).clamp(min=0), count)
        values = values.index_select(first, ranks).unflatten(first, mask.shape)
    return torch.where(mask[(..., *[None] * trailing)], x + values if accumulate else values, x)


def index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """The decomposition of ATen's op, whose key has None for `:`."""
    key = [slice(None) if index is None else index for index in indices]
    return put_through_mask(x, key, values, accumulate)


def _set_item(x: Tensor, key: Any, values: Tensor) -> None:
    result = put_through_mask(x, key if isinstance(key, tuple) else (key,), values, False)
    if result is NotImplemented:
        x[key] = values
    else:
        x.copy_(result)


def _index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    result = index_put(input, indices, values, accumulate)
    if result is NotImplemented:
        return input.index_put(indices, values, accumulate)
    return torch.empty_like(input).copy_(result)


def _index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    shape = [size if axis == dim % input.dim() else 1 for axis, size in enumerate(input.shape)]
    mask = input.new_zeros(shape, dtype=torch.bool).index_fill(dim, index, True)
    return torch.empty_like(input).copy_(torch.where(mask, value.to(input), input))


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def in_place(input: Tensor, *args: Any, **options: Any) -> Tensor:
        return input.copy_(function(input, *args, **options))

    return in_place


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    operator.setitem: _set_item,
    **dict.fromkeys(["index_put", torch.index_put], _index_put),
    **dict.fromkeys(["index_put_", torch.index_put_], _in_place(_index_put)),
    **dict.fromkeys(["index_fill", torch.index_fill], _index_fill),
    "index_fill_": _in_place(_index_fill),
}


def replacement_for(node: Node) -> Callable[..., Any] | None:
    """For a call in Dynamo's graph that writes values which have a gradient."""
    if node.op not in ("call_function", "call_method") or node.target not in _REPLACEMENTS:
        return None
    operands = [x.meta.get("example_value") for x in node.all_input_nodes]
    if not isinstance(operands[0], Tensor) or operands[0].layout != torch.strided:
        return None
    function = _REPLACEMENTS[node.target]
    has_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in operands[1:])
    is_affected = "index_fill" in str(node.target) or any(map(_is_mask, operands[1:]))
    return function if has_gradient and is_affected else None
