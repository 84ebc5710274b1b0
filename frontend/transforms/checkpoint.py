"""Activation checkpointing: regions whose gradient keeps only their inputs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from itertools import pairwise
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

from ...dialects.grad import CheckpointOp
from ...dialects.ten import YieldOp
from ..locations import error
from ..tracing import Trace, Tracer, builder, is_tracing, operand
from .bodies import as_tracers, describe_tree, flatten

P = ParamSpec("P")
R = TypeVar("R")


def checkpoint(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, of which a gradient saves only the inputs, and computes the inside again."""
    if not callable(fn):
        problem = f"checkpoint needs a function, not {describe_tree(fn)}"
        raise error(problem, hint="write checkpoint(f)(x)")

    @wraps(fn, updated=())
    def checkpointed(*args: P.args, **options: P.kwargs) -> Any:
        if not is_tracing():
            return fn(*args, **options)
        with Trace() as body:  # its inputs are whatever it uses, arguments or not
            leaves, structure = flatten(fn(*args, **options))
            inside = {at: operand(x) for at, x in enumerate(leaves) if isinstance(x, Tracer)}
            builder().insert(YieldOp(*(x.value for x in inside.values())))
        if inside:
            op = builder().insert(CheckpointOp(body.captures, body.block))
            for at, output in zip(inside, as_tracers(op.results, list(inside.values()))):
                leaves[at] = output
        return structure.unflatten(leaves)

    return checkpointed


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int | Sequence[int],
    x: Any,
    checkpoint_last: bool = False,
) -> Any:
    """Applies `functions` to `x` in turn, with a checkpoint round each segment of them.

    `segments` is their count, or the position at which each starts. The last segment's gradient
    comes first, so that a checkpoint there seldom saves memory: it gets one only on request.
    """
    functions = list(functions)
    for start, stop in pairwise([*_starts(segments, len(functions)), len(functions)]):
        segment = partial(_apply_in_turn, functions[start:stop])
        x = checkpoint(segment)(x) if checkpoint_last or stop < len(functions) else segment(x)
    return x


def _apply_in_turn(functions: Iterable[Callable[[Any], Any]], x: Any) -> Any:
    for fn in functions:
        x = fn(x)
    return x


def _starts(segments: Any, count: int) -> list[int]:
    if isinstance(segments, Integral) and 1 <= int(segments) <= max(count, 1):
        return [count * n // int(segments) for n in range(int(segments))]
    if isinstance(segments, Sequence) and all(isinstance(at, Integral) for at in segments):
        starts = [int(at) for at in segments]
        if all(a < b for a, b in pairwise([-1, *starts, count + 1])):
            return sorted({0, *starts} - {count})
    raise error(
        f"cannot cut {count} functions into the segments {segments!r}",
        hint=f"give a count from 1 to {count}, or increasing starts below {count}",
    )
