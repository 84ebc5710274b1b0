"""`scan`: a loop that stays a loop in the compiled program."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from ...dialects.sizes import Size, as_extent, lowest, varies
from ...dialects.ten import ScanOp, YieldOp
from .. import tree
from ..eager import staged
from ..locations import error
from ..tracing import Trace, Tracer, builder, cast, known_size, operand, value_of
from .bodies import argument_like, as_tracers, describe_tree, flatten, next_carry


@staged
def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = fn(carry, x)` for each `x` along the first axis of the tree `xs`.

    Returns the last carry, and each leaf of `y` stacked along a new first axis. With `reverse`
    the steps go from the last position to the first, and each `y` stays beside its `x`.
    """
    carries, carry_structure = flatten(tree.map(operand, init))
    sequences, structure = flatten(tree.map(operand, xs))
    length = _length(sequences, xs, length)
    while True:  # again when a carry that starts as a Python number learns its type
        with Trace() as body:
            carry = carry_structure.unflatten([argument_like(body, c) for c in carries])
            x = structure.unflatten([body.argument(s.shape[1:], s.element) for s in sequences])
            pair = fn(carry, x)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                problem = f"scan's function returns {describe_tree(pair)}, not a pair"
                raise error(problem, hint="return (carry, y); y may be None")
            following = tree.leaves(pair[0], like=init, name="the new carry")
            following = [
                next_carry("scan", c, n, init, at)
                for at, (c, n) in enumerate(zip(carries, following))
            ]
            outputs, output_structure = flatten(pair[1])
            builder().insert(YieldOp(*(n.value for n in following), *map(value_of, outputs)))
        if all((c.element, c.weak) == (n.element, n.weak) for c, n in zip(carries, following)):
            break
        carries = [Tracer(cast(c, n.element), n.weak) for c, n in zip(carries, following)]

    operands = [c.value for c in carries], [s.value for s in sequences], body.captures
    results = builder().insert(ScanOp(length, *operands, body.block, bool(reverse))).results
    last = carry_structure.unflatten(as_tracers(results[: len(carries)], carries))
    return last, output_structure.unflatten([Tracer(y) for y in results[len(carries) :]])


def _length(sequences: Sequence[Tracer], xs: Any, length: Any) -> int:
    if varies(length):
        length = known_size(length)
    if length is not None and (
        not isinstance(length, Integral | Size) or lowest(as_extent(length)) < 0
    ):
        raise error(f"scan's length is {length!r}", hint="give an integer or a size, 0 or more")
    source = "length is"
    for sequence, path in zip(sequences, tree.paths(xs)):
        if not sequence.shape:
            problem = f"scan's xs{path} is {sequence.type}, which has no axis to run along"
            raise error(problem, hint="close over it, or stack one for each step")
        if length is None:
            length, source = sequence.shape[0], f"xs{path} has"
        if sequence.shape[0] != length:
            raise error(
                f"scan's xs{path} has {sequence.shape[0]} steps, but {source} {length}",
                hint="the first axis is time, and must be the same in all",
            )
    if length is None:
        raise error("scan has nothing to run along", hint="pass xs or length")
    return as_extent(length)
