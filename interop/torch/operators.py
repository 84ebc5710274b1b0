"""backlit's own PyTorch operators: their types, gradients and eager kernels.

`attention` keeps attention whole, and gives the statistics of `ten.attention` for its gradient.
`random` makes random numbers a pure function of a `seed` that PyTorch's generator draws,
so that `torch.manual_seed` holds and a dropout mask can be made again.
`nearest` is interpolation by the nearest element, whose decomposition in PyTorch picks other
elements than its kernels do. `reordered` is a copy whose axes lie in memory in a given order.

The eager kernels run where a node cannot be compiled, as inside `torch.cond`. They give the same
random numbers as compiled code, since one pass may be compiled and the other not.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ...frontend import api as bl
from .nodes import aten, axis_order
from .tensors import default_target

ours: Any = torch.ops.backlit

_ATTENTION = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, "
_ATTENTION += "float rate, bool causal, float? scale"
_NEAREST = "SymInt[] size, float[]? scales, bool exact"
LIBRARY = torch.library.Library("backlit", "DEF")
LIBRARY.define("seed() -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
LIBRARY.define("random(Tensor seed, SymInt[] size, bool normal, Device device) -> Tensor")
LIBRARY.define(f"attention({_ATTENTION}, int[] order) -> (Tensor, Tensor, Tensor)")
LIBRARY.define(
    f"attention_backward(Tensor grad, {_ATTENTION}, Tensor out, Tensor peak, Tensor total, "
    "bool of_mask) -> (Tensor, Tensor, Tensor, Tensor)"
)
LIBRARY.define("reordered(Tensor x, int[] order) -> Tensor")
LIBRARY.define(f"nearest(Tensor x, {_NEAREST}) -> Tensor")
LIBRARY.define(f"nearest_backward(Tensor grad, {_NEAREST}) -> Tensor")


def _kernel(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        return function

    return register


def _empty_result(name: str) -> Any:
    return torch.library.register_fake(f"backlit::{name}", lib=LIBRARY, allow_override=True)


@_empty_result("reordered")
def _empty_in_order(x: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


@_kernel("reordered")
def _reordered(x: Tensor, order: list[int]) -> Tensor:
    return _empty_in_order(x, order).copy_(x)


# Random numbers


@_kernel("seed")
def _seed() -> Tensor:
    return torch.randint(1 << 62, (), device="cpu")


@_empty_result("seed")
def _() -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


def random_numbers(seed: Any, shape: tuple[int, ...], normal: bool) -> Any:
    return (bl.random.normal if normal else bl.random.uniform)(bl.random.key(seed), shape)


@functools.cache
def _generator(target: str, count: int, normal: bool) -> Callable[[int], Any]:
    return bl.jit(functools.partial(random_numbers, shape=(count,), normal=normal), target=target)


@_kernel("random")
def _random(seed: Tensor, size: Sequence[int], normal: bool, device: torch.device) -> Tensor:
    """A number depends on its index alone, so a few lengths serve for every size."""
    count = math.prod(size)
    enough = max(1 << (count - 1).bit_length(), 1 << 12)
    numbers = _generator(default_target(device), enough, normal)(int(seed))
    return torch.from_dlpack(numbers)[:count].view(tuple(size)).to(device, copy=True)


@_empty_result("random")
def _(seed: Tensor, size: Sequence[int], normal: bool, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device=device)


# Attention


@_empty_result("attention")
def _empty_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple:
    shape, order = (*q.shape[:-1], v.shape[-1]), rest[-1]
    out = torch.empty_permuted(shape, order, dtype=q.dtype, device=q.device)
    wide = torch.promote_types(q.dtype, torch.float32)
    return out, q.new_empty(q.shape[:-1], dtype=wide), q.new_empty(q.shape[:-1], dtype=wide)


@_empty_result("attention_backward")
def _empty_gradients(_: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, *rest: Any) -> tuple:
    """Each is laid out as its tensor is, which spares models a copy."""
    bias = mask if rest[-1] else q.new_empty(())
    return *map(_empty_like, (q, k, v)), bias.new_empty(bias.shape)


def _empty_like(x: Tensor) -> Tensor:
    """With the features innermost, and the heads inside the positions if they are so in `x`."""
    heads_inside = x.dim() == 4 and axis_order(x) == [0, 2, 1, 3]
    order = [0, 2, 1, 3] if heads_inside else list(range(x.dim()))
    return _empty_in_order(x, order)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scores(
    q: Tensor, k: Tensor, mask: Any, seed: Any, rate: float, causal: bool, scale: float | None
) -> tuple[Tensor, Any, float]:
    """The scores, the factors of dropout, and the scale."""
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    scores = _widened(q) @ _widened(k).mT * scale
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    if causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = scores.where(seen, -math.inf)
    factors: Any = 1
    if seed is not None:
        kept = _random(seed, scores.shape, False, q.device) >= rate
        factors = kept.to(scores.dtype) * (1 / (1 - rate) if rate < 1 else 0)
    return scores, factors, scale


@_kernel("attention")
def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple:
    out, peak, total = _empty_attention(q, k, v, *rest)
    with torch.autocast(q.device.type, enabled=False):
        scores, factors, _ = _scores(q, k, *rest[:-1])
        out.copy_((aten._safe_softmax(scores, -1) * factors) @ _widened(v))
        peak.copy_(torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1))
        total.copy_((scores - peak.where(peak != -math.inf, 0)[..., None]).exp().sum(-1))
    return out, peak, total


@_kernel("attention_backward")
def _attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple:
    """o = (p f) v, p = softmax(s)  =>  dp = (do v') f, ds = p (dp - sum(p dp))"""
    dq, dk, dv, d_bias = _empty_gradients(grad, q, k, v, *rest)
    with torch.autocast(q.device.type, enabled=False):
        scores, factors, scale = _scores(q, k, *rest[:5])
        weights = aten._safe_softmax(scores, -1)
        d_weights = _widened(grad) @ _widened(v).mT * factors
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
        dq.copy_(d_scores @ _widened(k) * scale)
        dk.copy_(d_scores.mT @ _widened(q) * scale)
        dv.copy_((weights * factors).mT @ _widened(grad))
    return dq, dk, dv, d_bias.copy_(d_scores.sum_to_size(d_bias.shape))


def _save_for_attention(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.options = inputs[5:-1]


def _attention_gradients(ctx: Any, grad: Tensor, *_: Any) -> tuple:
    saved, of_mask = ctx.saved_tensors, ctx.needs_input_grad[3]
    *gradients, bias = ours.attention_backward(grad, *saved[:5], *ctx.options, *saved[5:], of_mask)
    return *gradients, bias if of_mask else None, *[None] * 5


torch.library.register_autograd(
    "backlit::attention", _attention_gradients, setup_context=_save_for_attention, lib=LIBRARY
)


# Interpolation by the nearest element. `size` is that of the op's own result, so for the gradient,
# that of the image.


def _upsampling(axes: int, exact: bool) -> str:
    return f"_upsample_nearest_exact{axes}d" if exact else f"upsample_nearest{axes}d"


@_kernel("nearest")
def nearest(x: Tensor, size: Sequence[int], scales: Any, exact: bool) -> Tensor:
    return getattr(aten, _upsampling(len(size), exact)).default(x, size, *scales or ())


@_kernel("nearest_backward")
def nearest_backward(grad: Tensor, size: Sequence[int], scales: Any, exact: bool) -> Tensor:
    op = getattr(aten, f"{_upsampling(len(size), exact)}_backward").default
    return op(grad, grad.shape[2:], (*grad.shape[:2], *size), *scales or ())


def probe(like: Tensor, image: Sequence[int], axis: int | None) -> Tensor:
    """One image for which PyTorch picks the same kernel as for `like`; four channels suffice.

    It holds each element's position along a spatial axis, or without one, ones.
    """
    options: Any = {"dtype": torch.promote_types(like.dtype, torch.float32), "device": like.device}
    values = torch.ones((), **options)
    if axis is not None:
        values = torch.arange(image[axis], **options).view(-1, *[1] * (len(image) - axis - 1))
    shape: Any = 1, torch.sym_min(torch.sym_max(like.shape[1], 1), 4), *image
    return values.expand(shape).clone(memory_format=suggest_memory_format(like))


def along(image: Tensor, axis: int) -> Tensor:
    """A line of a probe's result along a spatial axis, as integers."""
    return image[
        (0, 0, *(slice(None) if at == axis else 0 for at in range(image.dim() - 2)))
    ].long()


def _empty_image(x: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    shape, layout = (*x.shape[:2], *size), suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


_empty_result("nearest")(_empty_image)
_empty_result("nearest_backward")(_empty_image)


def _save_for_nearest(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.options = inputs[0].shape[2:], *inputs[2:]


def _nearest_gradients(ctx: Any, grad: Tensor) -> tuple:
    return ours.nearest_backward(grad, *ctx.options), None, None, None


torch.library.register_autograd(
    "backlit::nearest", _nearest_gradients, setup_context=_save_for_nearest, lib=LIBRARY
)
