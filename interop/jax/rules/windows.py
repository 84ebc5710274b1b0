"""Rules for the ops that slide a window: convolution, pooling, and pooling's gradient."""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from xdsl.ir import Block, Operation, Region, SSAValue

from ....dialects import ten
from ....dialects.index import Guard, Index, Var
from ....dialects.index_syntax import Access
from ....dialects.sizes import bound
from ....dialects.ten.convolution import ROLES
from ....dialects.types import BOOL, I32, count_of, dtype_of, shape_of, tensor
from ....passes.editing import splat_of
from ....passes.rounding import ceil_div
from ..attributes import integer, ints, text
from ..importer import Importer, Unsupported, returned, rule
from .elementwise import bitcast, integer_type
from .movement import pad
from .reductions import combiner, in_body_types, product_type, reduce_by_body, with_start

LARGEST_UNROLLED_WINDOW = 16


def _compute(
    b: Importer,
    axes: Sequence[Var],
    reads: Sequence[tuple[SSAValue, Access]],
    body: Callable[..., SSAValue] = lambda x: x,
    kind: str | None = None,
    over: Sequence[Var] = (),
) -> SSAValue:
    block = Block(arg_types=[tensor((), dtype_of(x)) for x, _ in reads])
    with b.inside(block):
        b.insert(ten.YieldOp(body(*block.args)))
    return b.value(ten.ComputeOp(axes, reads, block, kind, over))


def _axes(prefix: str, extents: Sequence[int]) -> list[Var]:
    return [Var(f"{prefix}{number}", extent) for number, extent in enumerate(extents)]


def _access(indices: Sequence[Index], guards: Sequence[Guard] = ()) -> Access:
    return Access(tuple(indices), tuple(guard for guard in guards if not guard.always))


def _count(size: int, window: int, stride: int, dilation: int) -> int:
    """How many windows fit in `size` elements."""
    span = (window - 1) * dilation + 1 if window else 0
    return max((size - span) // stride + 1, 0) if size > 0 else 0


@rule("convolution")
def _convolution(b: Importer, op: Operation, lhs: SSAValue, rhs: SSAValue) -> SSAValue:
    """One `ten.conv`. JAX spells the gradients as convolutions too; they become gradients again.

    That of the input has a dilated `lhs`. That of the weight has the batch and the features
    exchanged, and a window that is larger than its result.
    """
    layouts = re.findall(r"\[(.*?)\]", text(op, "dimension_numbers"))
    left, right, result = (re.findall(r"\w+", layout) for layout in layouts)
    rank, ones, dtype = len(left) - 2, [1] * (len(left) - 2), dtype_of(op.results[0])
    image, narrow = list(map(str, range(rank))), product_type(lhs, rhs, dtype)
    x, w = (
        b.permute(b.cast(value, narrow), [names.index(name) for name in (*first, *image)])
        for value, names, first in ((lhs, left, "bf"), (rhs, right, "oi"))
    )
    (batch, features, *sizes), (outputs, channels, *taps) = shape_of(x), shape_of(w)
    groups, batch_groups = (integer(op, f"{k}_group_count", 1) for k in ("feature", "batch"))
    if features != channels * groups or batch % batch_groups or min(groups, batch_groups) > 1:
        raise ValueError("the features do not fit")
    padding = ints(op, "padding", [0] * 2 * rank)
    strides, spreads, dilations = (
        ints(op, name, ones) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    low, spans = padding[::2], [max((n - 1) * gap + 1, 0) for n, gap in zip(sizes, spreads)]
    counts = list(map(_count, map(sum, zip(low, spans, padding[1::2])), taps, strides, dilations))
    shape = [batch // batch_groups, outputs, *counts]
    to_result = [["b", "f", *image].index(name) for name in result]
    if not count_of(lhs) or not count_of(rhs) or 0 in shape:
        return b.full([shape[axis] for axis in to_result], 0, dtype)
    flips = ints(op, "window_reversal", [0] * rank)
    w = _reversed(b, w, [2 + axis for axis in range(rank) if flips[axis]])
    swapped = lambda value: b.permute(value, [1, 0, *range(2, rank + 2)])
    conv = partial(_conv, b, direct="HIGHEST" in str(op.properties | op.attributes))
    if spreads != ones and strides == ones and batch_groups == 1:
        w = b.reshape(w, [groups, outputs // groups, channels, *taps])
        w = b.reshape(
            b.permute(w, [0, 2, 1, *range(3, rank + 3)]), [features, outputs // groups, *taps]
        )
        w = _reversed(b, w, range(2, rank + 2))
        low = [(k - 1) * gap - n for k, gap, n in zip(taps, dilations, low)]
        y = conv("input", [w, x], shape, left[-1] == "f", spreads, dilations, low, groups)
        return b.cast(b.permute(y, to_result), dtype)
    x = b.pad(x, [0] * (rank + 2), [0] * (rank + 2), [0, 0, *(n - 1 for n in spreads)])
    if batch_groups > 1 or (
        groups == 1 and bound(prod(taps)) > bound(prod(counts)) and left[-1] != "f"
    ):
        operands, shape = [swapped(x), swapped(w)], [shape[1], shape[0], *counts]
        y = swapped(
            conv("weight", operands, shape, left[-1] == "b", dilations, strides, low, batch_groups)
        )
    else:
        y = conv("output", [x, w], shape, left[-1] == "f", strides, dilations, low, groups)
    return b.cast(b.permute(y, to_result), dtype)


def _reversed(b: Importer, x: SSAValue, axes: Sequence[int]) -> SSAValue:
    return b.value(ten.ReverseOp(x, axes)) if axes else x


def _conv(
    b: Importer,
    gives: str,
    operands: Sequence[SSAValue],
    shape: Sequence[int],
    is_last: bool,
    *window: Any,
    direct: bool,
) -> SSAValue:
    """On tensors with their channels second. With `is_last`, the op itself has them last."""
    same = list(range(len(shape)))
    order = lambda role: [0, *same[2:], 1] if is_last and role != "weight" else same
    given = (role for role in ROLES if role != gives)
    operands = [b.permute(x, order(role)) for x, role in zip(operands, given)]
    shape, wide = [shape[axis] for axis in order(gives)], dtype_of(operands[0]).accumulator
    op = ten.ConvOp(
        gives, operands, shape, *window, channels_last=is_last, direct=direct, dtype=wide
    )
    return b.permute(b.value(op), ten.inverse_order(order(gives)))


class _Pooling:
    """The windows of a `reduce_window` or a `select_and_scatter` on a tensor of `shape`."""

    def __init__(self, op: Operation, shape: Sequence[int]) -> None:
        ones, padding = [1] * len(shape), ints(op, "padding", [0] * 2 * len(shape))
        self.sizes, self.strides, self.dilations, spreads = (
            ints(op, name, ones)
            for name in (
                "window_dimensions",
                "window_strides",
                "window_dilations",
                "base_dilations",
            )
        )
        self.low, self.high, self.gaps = padding[::2], padding[1::2], [n - 1 for n in spreads]
        amounts = zip(shape, self.low, self.high, self.gaps, strict=True)
        padded = [low + n + max(n - 1, 0) * gap + high for n, low, high, gap in amounts]
        self.shape, self.size = tuple(shape), prod(self.sizes)
        self.counts = list(map(_count, padded, self.sizes, self.strides, self.dilations))
        self.axes, self.offsets = _axes("y", self.counts), _axes("k", self.sizes)
        steps = zip(self.axes, self.strides, self.offsets, self.dilations, strict=True)
        self.access = _access([y.index * stride + k.index * gap for y, stride, k, gap in steps])

    def padded(self, b: Importer, x: SSAValue, value: SSAValue) -> SSAValue:
        return pad(b, x, value, self.low, self.high, self.gaps)

    def reduce(self, b: Importer, kind: str, padded: SSAValue) -> SSAValue:
        over = [k for k in self.offsets if k.extent > 1]
        return _compute(b, self.axes, [(padded, self.access)], kind=kind, over=over)

    def windows(self, b: Importer, padded: SSAValue) -> SSAValue:
        """The elements of each window, along one last axis."""
        spread = _compute(b, self.axes + self.offsets, [(padded, self.access)])
        return b.reshape(spread, (*self.counts, self.size))

    def running(self) -> tuple[int, bool] | None:
        """The axis, and whether it runs backward, if this is how JAX spells a cumulative op."""
        long = [axis for axis, size in enumerate(self.sizes) if size > 1]
        if len(long) != 1 or any(self.gaps) or set(self.strides + self.dilations) != {1}:
            return None
        axis, reach = long[0], [size - 1 for size in self.sizes]
        one_sided = sorted([self.low, self.high]) == [[0] * len(reach), reach]
        return (
            (axis, any(self.high)) if one_sided and self.sizes[axis] == self.shape[axis] else None
        )


@rule("reduce_window")
def _reduce_window(b: Importer, op: Operation, *operands: SSAValue) -> Sequence[SSAValue]:
    inputs, starts = in_body_types(b, op, operands)
    body, pooling = op.regions[0], _Pooling(op, shape_of(inputs[0]))
    if 0 in pooling.counts:
        return [b.full(pooling.counts, 0, dtype_of(x)) for x in inputs]
    kinds = [kind for position in range(len(inputs)) if (kind := combiner(body, position))]
    if len(kinds) == len(inputs):
        return [_pool(b, pooling, *each) for each in zip(kinds, inputs, starts, strict=True)]
    if running := pooling.running():
        return _cumulate_by_body(b, body, inputs, starts, *running)
    pairs = zip(inputs, starts, strict=True)
    windows = [pooling.windows(b, pooling.padded(b, x, start)) for x, start in pairs]
    return reduce_by_body(b, body, windows, starts, [len(pooling.counts)])


def _pool(b: Importer, pooling: _Pooling, kind: str, x: SSAValue, start: SSAValue) -> SSAValue:
    if splat_of(start) == ten.identity(kind, dtype_of(x)) and (running := pooling.running()):
        return b.value(ten.CumulateOp(kind, x, *running))
    padded = pooling.padded(b, x, start)
    if kind in ("max", "min") and dtype_of(x).is_float:
        return with_start(b, kind, start, _first_extreme(b, pooling, kind, padded))
    return with_start(b, kind, start, pooling.reduce(b, kind, padded))


def _first_extreme(b: Importer, pooling: _Pooling, kind: str, padded: SSAValue) -> SSAValue:
    """Pools by choosing an element, so that the first of several gets the gradient, as in JAX."""
    last = len(pooling.counts)
    if pooling.size > LARGEST_UNROLLED_WINDOW:
        windows = pooling.windows(b, padded)
        chosen = b.reduce(f"arg{kind}", windows, [last])
        best = b.value(ten.GatherOp(windows, [chosen], [last], range(last), "clamp"))
        return _with_sign_of(b, kind, best, b.reduce(kind, windows, [last]))

    def choose(best: SSAValue, *others: SSAValue) -> SSAValue:
        extreme = best
        for x in others:
            extreme = b.apply(kind, extreme, x)
            beats = b.apply("gt" if kind == "max" else "lt", x, best)
            best = b.select(b.apply("or", beats, b.apply("ne", x, x)), x, best)
        return _with_sign_of(b, kind, best, extreme)

    places = itertools.product(*(map(Index.of, range(size)) for size in pooling.sizes))
    accesses = (pooling.access.substitute(dict(zip(pooling.offsets, at))) for at in places)
    return _compute(b, pooling.axes, [(padded, access) for access in accesses], choose)


def _with_sign_of(b: Importer, kind: str, chosen: SSAValue, extreme: SSAValue) -> SSAValue:
    """`extreme`, with the gradient of `chosen`. They differ where a window has both 0 and -0."""
    dtype, is_min = dtype_of(chosen), kind == "min"
    negated = lambda x: b.apply("neg", x) if is_min else x
    # x + -0 is x, and x + 0 turns -0 into 0. The bits are tested so that no gradient passes.
    bits = bitcast(b, negated(extreme), integer_type(dtype.bits, signed=True))
    zero = b.select(b.apply("eq", bits, 0), b.full_like(chosen, 0.0), -0.0)
    return negated(b.add(negated(chosen), zero))


def _cumulate_by_body(
    b: Importer,
    body: Region,
    totals: list[SSAValue],
    starts: Sequence[SSAValue],
    axis: int,
    backward: bool,
) -> list[SSAValue]:
    """A prefix scan in log n steps: each combines the totals with those twice as far away."""
    shape = shape_of(totals[0])
    zeros, distance = [0] * len(shape), 1
    while distance < shape[axis]:
        shift = [distance * (-1 if backward else 1) * (each == axis) for each in range(len(shape))]
        pairs = zip(totals, starts, strict=True)
        moved = [pad(b, x, start, shift, [-n for n in shift], zeros) for x, start in pairs]
        combined = b.lift(body, *totals, *moved) if backward else b.lift(body, *moved, *totals)
        # At the edge, a total is whole already.
        position = b.iota(shape, axis, I32)
        is_whole = (
            b.apply("ge", position, shape[axis] - distance)
            if backward
            else b.apply("lt", position, distance)
        )
        totals = [b.select(is_whole, old, new) for old, new in zip(totals, combined, strict=True)]
        distance *= 2
    return totals


def _selection(body: Region) -> tuple[str, str]:
    """Which extreme a `select` body chooses, and whether the first ("min") or the last of them."""
    op = returned(body)[0].owner
    if isinstance(op, Operation) and tuple(op.operands) == tuple(body.block.args):
        choices = {"GE": "max min", "GT": "max max", "LE": "min min", "LT": "min max"}
        if choice := choices.get(text(op, "comparison_direction")):
            return choice[:3], choice[4:]
    raise Unsupported("that selects by more than a comparison")


@rule("select_and_scatter")
def _select_and_scatter(
    b: Importer, op: Operation, x: SSAValue, source: SSAValue, start: SSAValue
) -> SSAValue:
    """Each element sums the source of those windows over it that chose it."""
    (extreme, tie), kind = _selection(op.regions[0]), combiner(op.regions[1], 0)
    if kind is None or kind != ("max" if dtype_of(x) is BOOL else "add"):
        raise Unsupported("that scatters by anything but addition")
    pooling, dtype = _Pooling(op, shape_of(x)), dtype_of(op.results[0])
    if not count_of(source) or not count_of(x):
        return b.broadcast(b.cast(start, dtype), shape_of(x))
    worst = b.full((), ten.identity(extreme, dtype_of(x)), dtype_of(x))
    padded = pooling.padded(b, x, worst)
    is_real = pooling.padded(b, b.full(shape_of(x), True, BOOL), b.full((), False, BOOL))
    numbers = b.reshape(b.iota([pooling.size], 0, I32), pooling.sizes)

    def candidate(x: SSAValue, real: SSAValue, best: SSAValue, number: SSAValue) -> SSAValue:
        wins = b.apply("or", b.apply("eq", x, best), b.apply("ne", x, x))
        return b.select(b.apply("and", wins, real), number, ten.identity(tie, I32))

    here = lambda axes: _access([axis.index for axis in axes])
    reads = [
        (padded, pooling.access),
        (is_real, pooling.access),
        (pooling.reduce(b, extreme, padded), here(pooling.axes)),
        (numbers, here(pooling.offsets)),
    ]
    over = [k for k in pooling.offsets if k.extent > 1]
    chosen = _compute(b, pooling.axes, reads, candidate, tie, over)

    # Element p lies at offset p mod stride + j * stride of window p // stride - j.
    axes, strides = _axes("p", shape_of(x)), pooling.strides
    steps = _axes("j", [ceil_div(size, stride) for size, stride in zip(pooling.sizes, strides)])
    places = [p.index + low for p, low in zip(axes, pooling.low, strict=True)]
    window = [p // stride - j.index for p, stride, j in zip(places, strides, steps, strict=True)]
    offset = [p % stride + j.index * stride for p, stride, j in zip(places, strides, steps)]
    guards = [Guard(0, *each) for each in zip(window + offset, pooling.counts + pooling.sizes)]
    reads = [
        (b.cast(source, dtype), _access(window, guards)),
        (chosen, _access(window, guards)),
        (numbers, _access(offset, guards)),
    ]
    take = lambda value, choice, number: b.select(b.apply("eq", choice, number), value, 0)
    total = _compute(b, axes, reads, take, kind, [j for j in steps if j.extent > 1])
    return with_start(b, kind, b.cast(start, dtype), total)
