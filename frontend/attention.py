"""Fused attention, on operands that already agree. `bl.nn.attention` is its public face."""

from ..dialects import ten
from .tensor import ArrayLike, Tensor
from .tracing import Tracer, builder, staged, value_of


@staged
def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, **extras: ArrayLike
) -> Tensor:
    """The first result of `ten.attention`, with 0 for a query that attends to nothing."""
    given = {name: value_of(x) for name, x in extras.items()}
    scoring = ten.Scoring(scale, causal, False, **given)
    op = ten.AttentionOp(value_of(q), value_of(k), value_of(v), scoring, zeroing=True)
    return Tracer(builder().insert(op).results[0])
