"""The table from ATen ops to backlit's array functions: elementwise ops and movement.

A rule takes `out`, the fake tensor of the op's result, and then the op's arguments. Its result is
converted to the type of `out`. The rest of the table is in `reductions`, `indexing` and `layers`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...dialects.types import BY_NUMPY_NAME, DType
from ...frontend import api as bl
from ...frontend.tracing import Tracer, builder, value_of

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By the op's name, which is looked up first with its overload and then without."""


class Unsupported(Exception):
    """This use of an op has no translation, so PyTorch runs it."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule. A name without a namespace is ATen's."""

    def register(function: Rule) -> Rule:
        RULES.update({name if "::" in name else f"aten::{name}": function for name in names})
        return function

    return register


def rule_for(target: Any) -> Rule | None:
    if not isinstance(target, torch._ops.OpOverload):
        return None
    name = target._schema.name
    return RULES.get(f"{name}.{target._overloadname}") or RULES.get(name)


def element(dtype: torch.dtype) -> DType:
    if (found := BY_NUMPY_NAME.get(str(dtype).removeprefix("torch."))) is None:
        raise Unsupported(f"on {dtype}")
    return found


def widened(x: Any, dtype: torch.dtype) -> Any:
    """A tensor in the type in which PyTorch computes a result of `dtype`. Numbers stay."""
    return bl.astype(x, element(dtype).accumulator) if isinstance(x, Tracer) else x


def _pointwise(name: str, function: Callable[..., Any]) -> None:
    @rule(name)
    def _(out: torch.Tensor, *args: Any, **options: Any) -> Any:
        return function(*(widened(x, out.dtype) for x in args), **options)


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


def _truncated_remainder(x: Any, y: Any) -> Any:
    return Tracer(builder().apply("rem", *map(value_of, _alike(x, y))))


def _alike(x: Any, y: Any) -> Sequence[Any]:
    dtype = bl.result_type(x, y)
    return bl.broadcast_arrays(bl.asarray(x, dtype), bl.asarray(y, dtype))


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return bl.trunc(Tracer(builder().div(*map(value_of, _alike(x, y)))))
    return bl.floor_divide(x, y) if rounding_mode else bl.divide(x, y)


def _power(x: Any, y: Any) -> Any:
    if isinstance(y, int | float) and y in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(y))
    special = {0.5: bl.sqrt, -0.5: bl.rsqrt, -1: bl.reciprocal}
    return special[y](x) if isinstance(y, int | float) and y in special else bl.pow(x, y)


_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor ceil copysign cos
    cosh erf erfc exp expm1 floor hypot log log10 log1p log2 maximum minimum reciprocal remainder
    bitwise_left_shift bitwise_right_shift rsqrt sin sinh sqrt tan tanh trunc
"""
_POINTWISE: dict[str, Callable[..., Any]] = {name: getattr(bl, name) for name in _SAME_NAME.split()}
_POINTWISE |= {
    "add": lambda x, y, alpha=1: bl.add(x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: bl.subtract(x, _scaled(y, alpha)),
    "mul": bl.multiply,
    "div": _divide,
    "prims::div": lambda x, y: _divide(x, y, None if x.element.is_float else "trunc"),
    "fmod": _truncated_remainder,
    "pow": _power,
    "neg": bl.negative,
    "exp2": lambda x: bl.pow(2.0, x),
    "round.default": bl.round,
    "sign": lambda x: bl.where(bl.isnan(x), 0, bl.sign(x)),
    "sigmoid": bl.logistic,
    "relu": lambda x: bl.maximum(x, 0),
    "clamp": lambda x, min=None, max=None: bl.clip(x, min, max),
    "bitwise_not": bl.bitwise_invert,
}
for _name, _function in _POINTWISE.items():
    _pointwise(_name, _function)


def _unconverted(name: str, function: Callable[..., Any]) -> None:
    rule(name)(lambda out, *args, **options: function(*args, **options))


def _comparison(name: str, function: Callable[..., Any]) -> None:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, Tracer):
            return x
        return torch.empty(x.shape, dtype=getattr(torch, x.element.numpy_name), device="meta")

    @rule(name)
    def _(out: torch.Tensor, *pair: Any) -> Any:
        dtype = element(torch.result_type(*map(stand_in, pair)))
        return function(*(bl.astype(x, dtype) if isinstance(x, Tracer) else x for x in pair))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name, getattr(operator, _name))
for _name in (
    "isnan",
    "isinf",
    "signbit",
    "logical_and",
    "logical_or",
    "logical_xor",
    "logical_not",
):
    _unconverted(_name, getattr(bl, _name))


@rule("where.self")
def _where(out: torch.Tensor, condition: Any, x: Any, y: Any) -> Any:
    return bl.where(condition, bl.astype(x, element(out.dtype)), bl.astype(y, element(out.dtype)))


# Making tensors


@rule("empty", "empty_like", "empty_strided", "new_empty_strided", "empty_permuted")
def _empty(out: torch.Tensor, *_: Any, **options: Any) -> Any:
    return bl.zeros(out.shape, element(out.dtype))


@rule("full", "full_like", "fill", "scalar_tensor")
def _full(out: torch.Tensor, *args: Any, **options: Any) -> Any:
    return bl.full(out.shape, args[-1], element(out.dtype))


@rule("arange.start_step")
def _arange(out: torch.Tensor, start: float, end: float, step: float = 1, **options: Any) -> Any:
    steps = bl.arange(len(out), dtype=bl.float64 if out.is_floating_point() else bl.int64)
    return steps if (start, step) == (0, 1) else start + steps * step


@rule("prims::iota")
def _iota(out: torch.Tensor, length: int, *, start: int, step: int, **options: Any) -> Any:
    return _arange(out, start, 0, step)


# Movement


@rule("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "prims::convert_element_type")
def _same(out: torch.Tensor, x: Any, *_: Any, **options: Any) -> Any:
    """On the way to a small integer type, PyTorch wraps a float where backlit would saturate."""
    return bl.astype(x, bl.int64) if element(out.dtype).is_integer and x.element.is_float else x


@rule("view.default", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(out: torch.Tensor, x: Any, *_: Any) -> Any:
    return bl.reshape(x, out.shape)


@rule("expand")
def _expand(out: torch.Tensor, x: Any, *_: Any, **options: Any) -> Any:
    return bl.broadcast_to(x, out.shape)


@rule("copy")
def _copy(out: torch.Tensor, x: Any, source: Any, non_blocking: bool = False) -> Any:
    return bl.broadcast_to(_same(out, source), out.shape)


@rule("prims::broadcast_in_dim")
def _broadcast_in_dim(out: torch.Tensor, x: Any, shape: Sequence[int], axes: Sequence[int]) -> Any:
    return Tracer(builder().broadcast(x.value, shape, axes))


_unconverted("permute", bl.permute_dims)
_unconverted("flip", bl.flip)
_unconverted("view.dtype", lambda x, dtype: bl.bitcast(x, element(dtype)))


def _along(x: Any, dim: int, entry: Any) -> tuple[Any, ...]:
    """The key that has `entry` on one axis."""
    return (*[slice(None)] * (dim % x.ndim), entry)


@rule("slice.Tensor")
def _slice(out: torch.Tensor, x: Any, dim=0, start=None, end=None, step=1) -> Any:
    return x[_along(x, dim, slice(start, end, step))]


@rule("slice_scatter")
def _slice_scatter(
    out: torch.Tensor, x: Any, part: Any, dim=0, start=None, end=None, step=1
) -> Any:
    return x.at[_along(x, dim, slice(start, end, step))].set(part)


@rule("select.int")
def _select(out: torch.Tensor, x: Any, dim: int, index: int) -> Any:
    return x[_along(x, dim, index)]


@rule("select_scatter")
def _select_scatter(out: torch.Tensor, x: Any, part: Any, dim: int, index: int) -> Any:
    index %= x.shape[dim]
    return _slice_scatter(out, x, bl.expand_dims(part, dim), dim, index, index + 1)


@rule("split_with_sizes")
def _split(out: Any, x: Any, sizes: Sequence[int], dim: int = 0) -> Any:
    return bl.split(x, [sum(sizes[:at]) for at in range(1, len(sizes))], dim)


@rule("cat")
def _cat(out: torch.Tensor, parts: Sequence[Any], dim: int = 0) -> Any:
    parts = [bl.astype(x, element(out.dtype)) for x in parts if x.size]
    return bl.concat(parts, dim) if parts else _empty(out)


@rule("constant_pad_nd")
def _pad(out: torch.Tensor, x: Any, pad: Sequence[int], value: float = 0) -> Any:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    x = bl.pad(x, [(max(low, 0), max(high, 0)) for low, high in pairs], constant_values=value)
    return x[tuple(slice(max(-low, 0), high if high < 0 else None) for low, high in pairs)]


@rule("diagonal")
def _diagonal(out: torch.Tensor, x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    steps = bl.arange(out.shape[-1])
    return bl.moveaxis(x, (dim1, dim2), (-2, -1))[
        ..., steps + max(-offset, 0), steps + max(offset, 0)
    ]


@rule("unfold")
def _unfold(out: torch.Tensor, x: Any, dim: int, size: int, step: int) -> Any:
    dim %= x.ndim
    places = bl.arange(out.shape[dim])[:, None] * step + bl.arange(size)
    return bl.moveaxis(bl.take(x, places, dim), dim + 1, -1)
