"""The pass `decompose-sort`, and the bitonic sorting network that it writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from ..dialects import ten
from ..dialects.sizes import bound
from ..dialects.target import target_of
from ..dialects.types import I32, I64, count_of, dtype_of, shape_of, tensor
from .editing import erase_dead, replace

SHORT_ROW = 1 << 10
"""Up to this length, comparing all pairs in shared memory moves far less than the network does."""
FEW_PAIRS = 1 << 30
"""So many comparisons take a GPU about as long as the network's hundred launches."""

Precedes = Callable[[Sequence[SSAValue], Sequence[SSAValue]], SSAValue]
"""From the keys of two elements, whether the first must come before the second."""


@dataclass(frozen=True)
class DecomposeSort(ModulePass):
    """Expands a sort of long rows into a bitonic network, where the target is a GPU.

    With `all`, it does so for every sort and every target.
    """

    name = "decompose-sort"
    all: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        if not self.all and not (target and target.is_cuda):
            return
        for sort in [each for each in op.walk() if isinstance(each, ten.ArgsortOp)]:
            length = bound(sort.length)
            if self.all or (length > SHORT_ROW and length * count_of(sort.input) > FEW_PAIRS):
                replace(sort, [_decomposed(ten.Builder(sort), sort)])


def _decomposed(b: ten.Builder, op: ten.ArgsortOp) -> SSAValue:
    def precedes(first: Sequence[SSAValue], second: Sequence[SSAValue]) -> SSAValue:
        (x,), (y,) = (second, first) if op.descending else (first, second)
        if not dtype_of(x).is_float:
            return b.apply("lt", x, y)
        is_nan_after = b.apply("and", b.apply("eq", x, x), b.apply("ne", y, y))
        return b.apply("or", b.apply("lt", x, y), is_nan_after)

    shape = shape_of(op.result)
    order = with_last(len(shape), op.axis.data)
    positions = b.permute(network(b, [b.permute(op.input, order)], precedes), order)
    return b.cast(b.slice(positions, [0] * len(shape), shape), I64)


def with_last(rank: int, axis: int) -> list[int]:
    """The order that swaps `axis` and the last axis. It is its own inverse."""
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    return order


def take(b: ten.Builder, x: SSAValue, positions: SSAValue) -> SSAValue:
    """The elements at `positions` of each row along the last axis."""
    last = len(shape_of(x)) - 1
    return b.value(ten.GatherOp(x, [positions], [last], range(last), "clamp"))


def network(
    b: ten.Builder,
    keys: Sequence[SSAValue],
    precedes: Precedes,
    enclose: Callable[[Block], list[SSAValue]] = lambda body: [],
) -> SSAValue:
    """The positions that sort the last axis stably, by a scan of compare-and-swap rounds.

    In each round, place i is paired with i ^ mask, and the lesser goes to the lower place. A place
    whose partner is past the end keeps its element, so that any length works. If `precedes`
    uses other values than the keys, `enclose` must make them arguments of the scan's body.
    """
    shape = shape_of(keys[0])
    last, dtype = len(shape) - 1, I32 if bound(shape[-1]) <= 1 << 30 else I64
    start = b.iota(shape, last, dtype)
    masks = [
        (2 << level) - 1 if bit == level else 1 << bit
        for level in range(max(bound(shape[last]) - 1, 0).bit_length())
        for bit in range(level, -1, -1)
    ]
    if not masks or 0 in shape:
        return start
    carries = [start, *keys]
    body = Block(arg_types=[*(x.type for x in carries), tensor((), dtype)])
    outside, b.block, b.before = (b.block, b.before), body, None
    try:
        *ours, mask = body.args
        places = b.iota(shape[last:], 0, dtype)
        partners = b.apply("xor", places, b.broadcast(mask, shape[last:]))
        partners = b.select(b.apply("eq", take(b, places, partners), partners), partners, places)
        theirs = [take(b, x, b.broadcast(partners, shape)) for x in ours]
        # Of two equal keys neither precedes the other under <, and each does under <=.
        they_precede = precedes(theirs[1:], ours[1:])
        is_tie = b.apply("eq", they_precede, precedes(ours[1:], theirs[1:]))
        they_lead = b.select(is_tie, b.apply("lt", theirs[0], ours[0]), they_precede)
        swaps = b.apply("eq", they_lead, b.broadcast(b.apply("lt", places, partners), shape))
        b.insert(ten.YieldOp(*(b.select(swaps, *pair) for pair in zip(theirs, ours))))
    finally:
        b.block, b.before = outside
    erase_dead(body)
    rounds = b.value(ten.ConstantOp.of(np.array(masks, dtype.numpy)))
    return b.insert(ten.ScanOp(len(masks), carries, [rounds], enclose(body), body)).results[0]
