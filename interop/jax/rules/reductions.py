"""Rules for reductions and contractions."""

from collections.abc import Sequence
from math import prod
from string import ascii_letters

from xdsl.ir import BlockArgument, Operation, Region, SSAValue

from ....dialects import ten
from ....dialects.sizes import bound, lowest, varies
from ....dialects.types import BOOL, I32, DType, dtype_of, shape_of
from ....passes.editing import splat_of
from ..attributes import Fields, ints, text
from ..importer import Importer, returned, rule

_COMBINERS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
_ON_BOOLS = {"add": "max", "or": "max", "multiply": "min", "and": "min"}


def combiner(body: Region, position: int) -> str | None:
    """`ten`'s name for the way in which a body combines its two arguments of this position."""
    results = returned(body)
    op, pair = results[position].owner, body.block.args[position :: len(results)]
    if not isinstance(op, Operation) or set(op.operands) != set(pair):
        return None
    table = _COMBINERS | _ON_BOOLS if dtype_of(results[position]) is BOOL else _COMBINERS
    return table.get(op.name.removeprefix("stablehlo."))


def with_start(b: Importer, kind: str, start: SSAValue, total: SSAValue) -> SSAValue:
    """Combines a reduction's initial value into its result, unless that changes nothing."""
    if splat_of(start) == ten.identity(kind, dtype_of(total)):
        return total
    return b.apply(kind, b.broadcast(start, shape_of(total)), total)


def in_body_types(b: Importer, op: Operation, operands: Sequence[SSAValue]) -> list[list[SSAValue]]:
    """The inputs and the initial values, in the types that the body may have widened them to."""
    pairs = zip(operands, op.regions[0].block.args, strict=True)
    values = [b.cast(value, dtype_of(argument)) for value, argument in pairs]
    return [values[: len(op.results)], values[len(op.results) :]]


@rule("reduce")
def _reduce(b: Importer, op: Operation, *operands: SSAValue) -> Sequence[SSAValue]:
    inputs, starts = in_body_types(b, op, operands)
    body, axes = op.regions[0], sorted(ints(op, "dimensions"))
    kinds = [kind for position in range(len(inputs)) if (kind := combiner(body, position))]
    if len(kinds) == len(inputs):
        triples = zip(kinds, starts, inputs, strict=True)
        return [with_start(b, kind, start, b.reduce(kind, x, axes)) for kind, start, x in triples]
    if kind := _arg_reduction(body, inputs, starts, axes):
        index = b.cast(b.reduce(f"arg{kind}", inputs[0], axes), dtype_of(inputs[1]))
        return [b.reduce(kind, inputs[0], axes), index]
    return reduce_by_body(b, body, inputs, starts, axes)


def reduce_by_body(
    b: Importer,
    body: Region,
    inputs: Sequence[SSAValue],
    starts: Sequence[SSAValue],
    axes: list[int],
) -> list[SSAValue]:
    """Any reduction, in order, as a tree: each level combines neighbours."""
    shape = shape_of(inputs[0])
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    result = [shape[axis] for axis in kept]
    length, rows = prod(shape[axis] for axis in axes), prod(result)
    level = [b.reshape(b.permute(x, kept + axes), (rows, length)) for x in inputs]
    if varies(length):  # the initial values are neutral, so they can fill each row to its bound
        room, length = [0, bound(length) - length], bound(length)
        level = [b.pad(x, [0, 0], room, None, start) for x, start in zip(level, starts)]
    totals = [b.broadcast(start, (rows, 1)) for start in starts]
    while length:
        columns = lambda *run, level=level: [
            b.slice(x, *zip((0, rows, 1), run, strict=True)) for x in level
        ]
        if odd := length % 2:
            totals = b.lift(body, *totals, *columns(0, 1, 1))
        if length > 1:
            level = b.lift(body, *columns(odd, length, 2), *columns(odd + 1, length, 2))
        length //= 2
    return [b.reshape(total, result) for total in totals]


def _formula(value: SSAValue, depth: int = 5) -> str:
    """The expression that gives `value`, with a body's arguments as their numbers."""
    if isinstance(value, BlockArgument) or not depth:
        return str(getattr(value, "index", "")) if depth else "?"
    op = value.owner
    assert isinstance(op, Operation)
    is_total = text(op, "compare_type") == "TOTALORDER"
    name = text(op, "comparison_direction") * (not is_total) or op.name.partition(".")[2]
    return f"{name}({','.join(_formula(operand, depth - 1) for operand in op.operands)})"


def _arg_reduction(
    body: Region, inputs: Sequence[SSAValue], starts: Sequence[SSAValue], axes: list[int]
) -> str | None:
    """ "max" or "min", if this is how JAX spells argmax or argmin."""
    iota = inputs[-1].owner
    if len(inputs) != 2 or not isinstance(iota, ten.IotaOp) or axes != [iota.axis.data]:
        return None
    length, index = shape_of(inputs[0])[axes[0]], dtype_of(inputs[1])
    if (
        not (index.is_integer and lowest(length) > 0 and bound(length) <= index.highest)
        or splat_of(starts[1]) != 0
    ):
        return None
    for kind, direction in (("max", "GT"), ("min", "LT")):
        wins = f"or({direction}(0,2),NE(0,0))"
        wanted = [f"select({wins},0,2)", f"select(or({wins},and(EQ(0,2),LT(1,3))),1,3)"]
        is_neutral = splat_of(starts[0]) == ten.identity(kind, dtype_of(inputs[0]))
        if is_neutral and [_formula(result) for result in returned(body)] == wanted:
            return kind
    return None


@rule("map")
def _map(b: Importer, op: Operation, *inputs: SSAValue) -> Sequence[SSAValue]:
    return b.lift(op.regions[0], *inputs)


def product_type(lhs: SSAValue, rhs: SSAValue, result: DType) -> DType:
    """The type in which to multiply, so that nothing is lost before the result is formed."""
    types = (dtype_of(lhs), dtype_of(rhs))
    if types[0] is types[1] and types[0].accumulator is result.accumulator is not BOOL:
        return types[0]
    if floats := [each.accumulator for each in (*types, result) if each.is_float]:
        return max(floats, key=lambda each: each.bits)
    return I32 if result is BOOL else result


@rule("dot_general", "dot")
def _dot(b: Importer, op: Operation, lhs: SSAValue, rhs: SSAValue) -> SSAValue:
    ranks, fields = (len(shape_of(lhs)), len(shape_of(rhs))), Fields(op, "dot_dimension_numbers")
    left, right = list(ascii_letters[: ranks[0]]), list(ascii_letters[ranks[0] :][: ranks[1]])
    batch, summed = (
        list(zip(fields[f"lhs_{kind}_dimensions"], fields[f"rhs_{kind}_dimensions"], strict=True))
        for kind in ("batching", "contracting")
    )
    for mine, theirs in [(ranks[0] - 1, 0)] if op.name == "stablehlo.dot" else batch + summed:
        right[theirs] = left[mine]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    spec = f"{''.join(left)},{''.join(right)}->{''.join([left[axis] for axis, _ in batch] + free)}"
    result = dtype_of(op.results[0])
    dtype = product_type(lhs, rhs, result)
    total = result if result is dtype else dtype.accumulator
    return b.cast(b.contract(spec, b.cast(lhs, dtype), b.cast(rhs, dtype), total), result)
