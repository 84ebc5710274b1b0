"""The table's rules for reductions, products and losses."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....dialects.sizes import bound
from ....frontend import api as bl
from .table import Rule, element, rule, widened

REDUCTIONS: set[Rule] = set()
"""The rules whose work follows from the size of their input, not of their result."""


def _axes(x: Any, dim: Any) -> Any:
    """No axes, or any axis of a scalar, means all of them."""
    return None if dim is None or dim == [] or dim == () or not x.ndim else dim


def _reduction(names: str, function: Callable[..., Any], converts: bool = False) -> None:
    @rule(*names.split())
    def reduce(out: Tensor, x: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        if function is bl.sum and x.dtype == bl.bool and bound(x.size) < 1 << 31:
            # A count in 64 bits would leave half as many lanes to all that is fused with it.
            return bl.sum(x, _axes(x, dim), bl.int32, keepdim)
        x = widened(x, out.dtype) if converts else x
        return function(x, axis=_axes(x, dim), keepdims=keepdim)

    REDUCTIONS.add(reduce)


_reduction("sum prims::sum", bl.sum, converts=True)
_reduction("prod", bl.prod, converts=True)
_reduction("mean", bl.mean, converts=True)
_reduction("amax max.default", bl.max)
_reduction("amin min.default", bl.min)
_reduction("argmax", bl.argmax)
_reduction("argmin", bl.argmin)
_reduction("any", bl.any)


def _with_position(name: str, value: Callable[..., Any], position: Callable[..., Any]) -> None:
    @rule(name)
    def reduce(out: Any, x: Any, dim: int, keepdim: bool = False) -> Any:
        return [each(x, axis=_axes(x, dim), keepdims=keepdim) for each in (value, position)]

    REDUCTIONS.add(reduce)


_with_position("max.dim", bl.max, bl.argmax)
_with_position("min.dim", bl.min, bl.argmin)


@rule("var.correction", "prims::var")
def _var(
    out: Tensor, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    correction = 1 if correction is None else correction
    return bl.var(x, _axes(x, dim), correction=correction, keepdims=keepdim)


REDUCTIONS.add(_var)


@rule("cumsum")
def _cumsum(out: Tensor, x: Any, dim: int, **options: Any) -> Any:
    return bl.cumsum(widened(x, out.dtype), dim) if x.ndim else x


@rule("cumprod")
def _cumprod(out: Tensor, x: Any, dim: int, **options: Any) -> Any:
    return bl.cumprod(widened(x, out.dtype), dim) if x.ndim else x


@rule("mm.default", "bmm.default")
def _matmul(out: Tensor, x: Any, y: Any) -> Any:
    return x @ y


@rule("_int_mm.default")
def _integer_matmul(out: Tensor, x: Any, y: Any) -> Any:
    return bl.matmul(x, y, dtype=bl.int32)


@rule("addmm.default", takes_numbers=True)
def _addmm(out: Tensor, bias: Any, x: Any, y: Any, *, beta: Any = None, alpha: Any = None) -> Any:
    """With a `beta` of 0, a NaN in the bias is ignored."""
    product = bl.matmul(x, y, dtype=element(out.dtype).accumulator)
    bias, alpha, beta = (widened(each, out.dtype) for each in (bias, alpha, beta))
    product = product if alpha is None else alpha * product
    return product + (bias if beta is None else bl.where(beta == 0, 0, beta * bias))


@rule("nll_loss_forward")
def _nll_loss(out: Any, scores: Any, labels: Any, weight: Any, reduction: int, ignored: int) -> Any:
    counted = labels != ignored
    labels = bl.where(counted, labels, 0)
    picked = bl.take_along_axis(scores, labels[..., None], -1, mode="strict")[..., 0]
    weights = widened(1 if weight is None else weight[labels], out[0].dtype)
    weights = bl.where(counted, weights, 0)
    losses, total = bl.where(counted, -widened(picked, out[0].dtype) * weights, 0), bl.sum(weights)
    if reduction == 0:
        return losses, total if scores.ndim == 1 else bl.zeros_like(total)
    return bl.sum(losses) / (total if reduction == 1 else 1), total
