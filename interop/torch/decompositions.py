"""The ops that PyTorch's graphs are brought down to: its core set, and those of `operators`."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .formulas import FORMULAS
from .lists import LISTS
from .masks import index_put
from .nodes import aten, axis_order, likely_size
from .operators import ours

_FURTHER = """
    _native_batch_norm_legit _native_batch_norm_legit_functional _batch_norm_no_update
    _native_batch_norm_legit_no_training _batch_norm_with_update_functional batch_norm_backward
    native_batch_norm native_batch_norm_backward native_layer_norm native_layer_norm_backward
    native_group_norm native_group_norm_backward _softmax _log_softmax gelu gelu_backward
    hardtanh leaky_relu elu linalg_vector_norm norm var_mean baddbmm addmv dot mv repeat
    upsample_nearest1d upsample_nearest2d upsample_bilinear2d
"""
_TABLE: dict[Any, Callable[..., Any]] = dict(core_aten_decompositions())
_TABLE |= get_decompositions([getattr(aten, name) for name in _FURTHER.split()])
_TABLE |= LISTS | FORMULAS | {aten.index_put.default: index_put}
for _whole in ("detach", "embedding_dense_backward", "nll_loss_forward", "select_scatter", "take"):
    _TABLE.pop(getattr(aten, _whole).default, None)
for _whole in [op for op in _TABLE if re.match(r"aten\.(re\w+tion_pad|col2im)", str(op))]:
    del _TABLE[_whole]


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _TABLE.update(dict.fromkeys(ops, function))
        return function

    return register


@_decomposes(aten.t.default)
def _transpose(x: Tensor) -> Any:
    """Each linear layer has several, so it takes one step where PyTorch's takes two."""
    return aten.permute.default(x, [*reversed(range(x.dim()))])


@_decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _flash(q, k, v, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None) -> tuple:
    """This is how attention arrives from inside PyTorch's own layers."""
    options = attn_mask, None, 0.0, is_causal, scale, axis_order(q)
    out, peak, total = ours.attention(q, k, v, *options)
    return out, peak + total.log()


@_decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _flash_backward(grad, q, k, v, out, logsumexp, dropout_p, is_causal, **options) -> tuple:
    mask, scale = options.get("attn_mask"), options.get("scale")
    forward = q, k, v, mask, None, 0.0, is_causal, scale, out, logsumexp, torch.ones_like(logsumexp)
    return ours.attention_backward(grad, *forward, False)[:3]


def _random(like: Tensor, normal: bool = False) -> Tensor:
    return ours.random(ours.seed(), like.shape, normal, like.device)


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or not rate:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _random(x) >= rate
    return x * kept * (1 / (1 - rate) if rate < 1 else 0), kept


@_decomposes(aten.bernoulli.p, aten.bernoulli.default)
def _bernoulli(x: Tensor, p: float | None = None, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    return (_random(x) < (x if p is None else p)).to(x.dtype)


def _sampler(make: Callable[..., Tensor], normal: bool) -> Callable[..., Any]:
    def sample(size_or_like: Any, **options: Any) -> Any:
        like = make(size_or_like, **options)
        return _random(like, normal) if like.dtype == torch.float32 else NotImplemented

    return sample


_TABLE |= {
    aten.rand.default: _sampler(torch.empty, False),
    aten.randn.default: _sampler(torch.empty, True),
    aten.rand_like.default: _sampler(torch.empty_like, False),
    aten.randn_like.default: _sampler(torch.empty_like, True),
}


@_decomposes(aten.nll_loss_backward.default)
def _nll_loss_backward(grad, scores, labels, weight, reduction, ignored, total_weight) -> Tensor:
    """A comparison, which fuses, in place of a scatter into a tensor of zeros."""
    counted = labels != ignored
    each = -(grad / total_weight if reduction == 1 else grad)
    if weight is not None:
        each = each * aten.index(weight, [torch.where(counted, labels, 0)])
    classes = torch.arange(scores.shape[-1], device=scores.device)
    return torch.where(classes == labels[..., None], torch.where(counted, each, 0)[..., None], 0)


def _with_narrow_places(op: Any) -> Callable[..., Tensor]:
    """The places of the maxima pass through int32, so that half as much of them is saved."""

    def decompose(*args: Any) -> Any:
        *others, places = args
        if getattr(places, "is_narrowed", False):
            return NotImplemented
        (places := places.int().long()).is_narrowed = True
        return op(*others, places)

    return decompose


for _op in (aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward):
    _TABLE[_op.default] = _with_narrow_places(_op.default)


def _keeping_strides(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """A decomposition whose results have the strides of `op`'s own.

    The model may count on those, as `.view` does. Inside a compiled segment they cost nothing.
    """
    reads_data = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags}
    if op.is_view or op is aten._unsafe_view.default or op._schema.is_mutable or reads_data:
        return decomposition

    def decompose(*args: Any, **options: Any) -> Any:
        result = decomposition(*args, **options)
        if result is NotImplemented:
            return result
        with disable_proxy_modes_tracing():
            like = op(*args, **options)
        if isinstance(result, list | tuple):
            return type(like)(list(map(_strided_as, result, like)))
        return _strided_as(result, like)

    return decompose


def _strided_as(x: Any, like: Any) -> Any:
    if not all(isinstance(each, Tensor) and each.layout == torch.strided for each in (x, like)):
        return x
    is_same = all(
        statically_known_true(size <= 1) or likely_size(mine, -1) == likely_size(theirs, -1)
        for size, mine, theirs in zip(x.shape, x.stride(), like.stride())
    )
    if is_same or x.dim() != like.dim() or statically_known_true(x.numel() == 0):
        return x
    return ours.reordered(x, axis_order(like))


DECOMPOSITIONS = {
    op: _keeping_strides(op, each) if isinstance(op, torch._ops.OpOverload) else each
    for op, each in _TABLE.items()
}
_roll_by_indices = DECOMPOSITIONS[aten.roll.default]


def _roll(x: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    """Two slices for each axis, as in PyTorch's kernel, whose strides its fake kernel lacks."""
    if not (dims and x.dim() and all(isinstance(n, int) and n for n in (*x.shape, *shifts))):
        return _roll_by_indices(x, shifts, dims)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat([x.narrow(dim, cut, x.shape[dim] - cut), x.narrow(dim, 0, cut)], dim)
    return x


DECOMPOSITIONS[aten.roll.default] = _roll
