"""The ops that PyTorch's graphs are brought down to: its core set, and a few of our own.

Ours keep attention whole, and make random numbers a pure function of a seed that PyTorch's
generator draws. So `torch.manual_seed` holds, and a dropout mask can be made again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx import GraphModule

aten: Any = torch.ops.aten
ours: Any = torch.ops.backlit

_ATTENTION = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, "
_ATTENTION += "float rate, bool causal, float? scale"
LIBRARY = torch.library.Library("backlit", "DEF")
LIBRARY.define("seed() -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
LIBRARY.define("random(Tensor seed, SymInt[] size, bool normal, Device device) -> Tensor")
LIBRARY.define(f"attention({_ATTENTION}) -> Tensor")
LIBRARY.define(f"attention_backward(Tensor grad, {_ATTENTION}) -> (Tensor, Tensor, Tensor, Tensor)")
LIBRARY.impl("seed", lambda: torch.randint(1 << 62, (), device="cpu"), "CompositeExplicitAutograd")


def _heads_last(like: Tensor, features: int) -> Tensor:
    """An empty result of attention, laid out as the queries are, which spares models a copy."""
    result = like.new_empty((*like.shape[:-1], features))
    if like.dim() == 4 and like.stride(1) < like.stride(2):
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result


@torch.library.register_fake("backlit::seed", lib=LIBRARY, allow_override=True)
def _() -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


@torch.library.register_fake("backlit::random", lib=LIBRARY)
def _(seed: Tensor, size: list[int], normal: bool, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device=device)


@torch.library.register_fake("backlit::attention", lib=LIBRARY)
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return _heads_last(q, v.shape[-1])


@torch.library.register_fake("backlit::attention_backward", lib=LIBRARY)
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> tuple:
    has_bias = mask is not None and mask.is_floating_point()
    bias = mask.new_empty(mask.shape) if mask is not None and has_bias else q.new_empty(())
    return (*(_heads_last(x, x.shape[-1]) for x in (q, k, v)), bias)


def _save_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _attention_backward(ctx: Any, grad: Tensor) -> tuple:
    *gradients, bias = ours.attention_backward(grad, *ctx.saved_tensors, *ctx.options)
    return *gradients, bias if ctx.needs_input_grad[3] else None, None, None, None, None


torch.library.register_autograd(
    "backlit::attention", _attention_backward, setup_context=_save_inputs, lib=LIBRARY
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, which PyTorch would split up where it has dropout."""
    inputs = [query, key, value]
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        inputs = [x.to(torch.get_autocast_dtype(query.device.type)) for x in inputs]
    if enable_gqa:
        inputs = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in inputs]
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in inputs))
    inputs = [x.expand(*batch, *x.shape[-2:]) for x in inputs]
    seed, scale = ours.seed() if dropout_p else None, None if scale is None else float(scale)
    return ours.attention(*inputs, attn_mask, seed, float(dropout_p), bool(is_causal), scale)


def keep_attention_whole(module: GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, GraphModule):
            for node in each.graph.nodes:
                if node.target is torch.nn.functional.scaled_dot_product_attention:
                    node.target = attention
            each.recompile()


_FURTHER = """
    _native_batch_norm_legit _native_batch_norm_legit_functional _batch_norm_no_update
    _native_batch_norm_legit_no_training _batch_norm_with_update_functional batch_norm_backward
    native_batch_norm native_batch_norm_backward native_layer_norm native_layer_norm_backward
    native_group_norm native_group_norm_backward _softmax _log_softmax gelu gelu_backward
    hardtanh leaky_relu elu linalg_vector_norm norm var_mean baddbmm addmv dot mv repeat
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d upsample_nearest1d
    upsample_nearest2d upsample_bilinear2d
"""
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = dict(core_aten_decompositions())
DECOMPOSITIONS |= get_decompositions([getattr(aten, name) for name in _FURTHER.split()])
for _whole in (aten.embedding_dense_backward.default, aten.nll_loss_forward.default):
    DECOMPOSITIONS.pop(_whole, None)


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


@_decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _flash(q, k, v, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None) -> tuple:
    """This is how attention arrives from inside PyTorch's own layers."""
    result = ours.attention(q, k, v, attn_mask, None, 0.0, is_causal, scale)
    unused = q.new_zeros(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    return result, unused


@_decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _flash_backward(grad, q, k, v, out, logsumexp, dropout_p, is_causal, **options) -> tuple:
    mask, scale = options.get("attn_mask"), options.get("scale")
    return ours.attention_backward(grad, q, k, v, mask, None, 0.0, is_causal, scale)[:3]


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


DECOMPOSITIONS |= {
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
        each = each * weight[torch.where(counted, labels, 0)]
    classes = torch.arange(scores.shape[-1], device=scores.device)
    return torch.where(classes == labels[..., None], torch.where(counted, each, 0)[..., None], 0)
