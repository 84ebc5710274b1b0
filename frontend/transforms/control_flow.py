"""Branches and loops whose course depends on the elements of arrays."""

from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Integral
from typing import Any

from xdsl.ir import SSAValue

from ...dialects.sizes import Size, as_extent, maximum, varies
from ...dialects.ten import SwitchOp, WhileOp, YieldOp
from ...dialects.types import BOOL, I32, DType
from .. import tree
from ..dtypes import join, join_weak
from ..eager import staged
from ..locations import error
from ..tracing import Trace, Tracer, builder, cast, operand
from .bodies import argument_like, as_tracers, describe_tree, flatten, is_operand, next_carry
from .scan import scan


@staged
def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if the scalar `pred` is true, and else `if_false(*operands)`.

    Only that branch runs. Both are traced, and must return trees of the same shapes and types.
    """
    index = _truth(pred, "cond's predicate")
    return _branch("cond", index, {"if_false": if_false, "if_true": if_true}, operands)


@staged
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, with the integer scalar `index` clamped to their range.

    Only that branch runs. All are traced, and must return trees of the same shapes and types.
    """
    if not isinstance(branches, Sequence) or not branches:
        problem = f"switch's branches are {describe_tree(branches)}"
        raise error(problem, hint="give a list of one function or more")
    chosen, b = _integer(index, "switch's index"), builder()
    value = chosen.value
    if chosen.element is not I32:
        last = min(len(branches) - 1, int(chosen.element.highest))
        value = b.cast(b.apply("min", b.apply("max", value, 0), last), I32)
    return _branch("switch", value, {f"branch {n}": f for n, f in enumerate(branches)}, operands)


@staged
def while_loop(
    cond: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    *,
    max_steps: int | None = None,
) -> Any:
    """Runs `carry = body(carry)` for as long as `cond(carry)` is true, and returns the last one.

    A gradient needs `max_steps`, for which it reserves memory. A call that needs more raises.
    """
    _check_functions("while_loop", {"cond": cond, "body": body})
    if max_steps is not None and not (isinstance(max_steps, Integral) and int(max_steps) >= 0):
        raise error(f"max_steps is {max_steps!r}", hint="give a fixed integer, 0 or more")
    carries, structure = flatten(tree.map(operand, init))
    test = lambda leaves: _truth(cond(structure.unflatten(leaves)), "while_loop's condition")
    while True:  # again when a carry that starts as a Python number learns its type
        with Trace() as step:
            step.argument((), BOOL)
            carry = structure.unflatten([argument_like(step, c) for c in carries])
            following = _following("while_loop", carries, body(carry), init)
            builder().insert(YieldOp(test(following), *(n.value for n in following)))
        if all((c.element, c.weak) == (n.element, n.weak) for c, n in zip(carries, following)):
            break
        carries = [Tracer(cast(c, n.element), n.weak) for c, n in zip(carries, following)]
    starts = [test(carries), *(c.value for c in carries)]
    limit = None if max_steps is None else int(max_steps)
    results = builder().insert(WhileOp(starts, step.captures, step.block, limit)).results
    return structure.unflatten(as_tracers(results[1:], carries))


@staged
def fori_loop(
    lower: Any,
    upper: Any,
    body: Callable[[Any, Any], Any],
    init: Any,
    *,
    max_steps: int | None = None,
) -> Any:
    """Runs `carry = body(i, carry)` for `i` from `lower` up to `upper`, and returns the last one.

    Between integers or sizes it is a `scan`. Else it is a `while_loop`, and takes `max_steps`.
    """
    _check_functions("fori_loop", {"body": body})
    first, end = _integer(lower, "fori_loop's lower"), _integer(upper, "fori_loop's upper")
    element, weak = _common_type([first, end])
    start = Tracer(cast(first, element), weak), init

    def step(pair: Any) -> tuple[Any, Any]:
        i, carry = pair
        carries, structure = flatten(carry)
        return i + 1, structure.unflatten(_following("fori_loop", carries, body(i, carry), init))

    if isinstance(lower, Integral | Size) and isinstance(upper, Integral | Size):
        length = maximum(as_extent(upper) - as_extent(lower), 0)
        return scan(lambda pair, _: (step(pair), None), start, length=length)[0][1]
    return while_loop(lambda pair: pair[0] < end, step, start, max_steps=max_steps)[1]


def _check_functions(name: str, functions: dict[str, Any]) -> None:
    for role, fn in functions.items():
        if not callable(fn):
            problem = f"{name} needs a function for {role}, not {describe_tree(fn)}"
            raise error(problem, hint="pass `lambda ...: value`, so that it runs only when needed")


def _scalar(x: Any, what: str) -> Tracer:
    if not is_operand(x) or (found := operand(x)).shape:
        hint = "reduce it with bl.any or bl.all, or choose for each element with bl.where"
        raise error(f"{what} is {describe_tree(x)}, not a scalar", hint=hint)
    return found


def _truth(x: Any, what: str) -> SSAValue:
    found = _scalar(x, what)
    return found.value if found.element is BOOL else builder().apply("ne", found.value, 0)


def _integer(x: Any, what: str) -> Tracer:
    if not (found := _scalar(x, what)).element.is_integer:
        raise error(f"{what} is {found.type}, not an integer", hint="convert it with bl.astype")
    return found


def _following(name: str, carries: Sequence[Tracer], new: Any, init: Any) -> list[Tracer]:
    leaves = tree.leaves(new, like=init, name="the new carry")
    return [next_carry(name, c, n, init, at) for at, (c, n) in enumerate(zip(carries, leaves))]


def _common_type(values: Sequence[Tracer]) -> tuple[DType, bool]:
    """The element type that they promote to, and whether it is still that of a Python number."""
    strong, weak = ([x.element for x in values if x.weak == kind] for kind in (False, True))
    if not strong:
        return reduce(join, weak), True
    return reduce(join_weak, weak, reduce(join, strong)), False


def _branch(name: str, index: SSAValue, branches: dict[str, Any], operands: Any) -> Any:
    _check_functions(name, branches)
    operands = tree.map(lambda x: operand(x) if is_operand(x) and not varies(x) else x, operands)
    traces, returned, roles = list[Trace](), list[list[Tracer]](), list(branches)
    first: Any = None
    for role, fn in branches.items():
        with Trace() as trace:  # its inputs are whatever it uses, operands or not
            result = fn(*operands)
            first = first if traces else result
            leaves = tree.leaves(result, like=first, name=f"the result of {role}")
            returned.append([operand(leaf) for leaf in leaves])
        traces.append(trace)

    types = [_common_type(column) for column in zip(*returned)]
    for at, (column, (element, _)) in enumerate(zip(zip(*returned), types)):
        for role, x in zip(roles, column):
            if x.shape != column[0].shape or not (x.weak or x.element is element):
                other = next(n for n, y in enumerate(column) if y.type != x.type)
                raise error(
                    f"{name}'s result{tree.paths(first)[at]} is {x.type} in {role}, "
                    f"but {column[other].type} in {roles[other]}",
                    hint="all branches must return the same shapes and types",
                )
    inputs = list(dict.fromkeys(x for trace in traces for x in trace.captures))
    for trace, leaves in zip(traces, returned):
        with trace:
            builder().insert(YieldOp(*(cast(x, element) for x, (element, _) in zip(leaves, types))))
        _take_all(trace, inputs)
    results = builder().insert(SwitchOp(index, inputs, [each.block for each in traces])).results
    return flatten(first)[1].unflatten([Tracer(y, weak) for y, (_, weak) in zip(results, types)])


def _take_all(trace: Trace, inputs: Sequence[SSAValue]) -> None:
    """Gives a branch an argument for each of `inputs`, in place of those that it captured."""
    block, old = trace.block, trace.block.args
    for x in inputs:
        argument = block.insert_arg(x.type, len(block.args))
        if x in trace.captured:
            trace.captured[x].replace_all_uses_with(argument)
    for argument in reversed(old):
        block.erase_arg(argument)
