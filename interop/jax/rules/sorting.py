"""Rules for sort and top-k, as a bitonic network: a scan of compare-and-swap rounds."""

from collections.abc import Callable, Sequence

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from ....dialects import ten
from ....dialects.types import I32, dtype_of, shape_of, tensor
from ....passes.editing import erase_dead
from ..attributes import integer
from ..importer import Importer, rule
from .control_flow import enclose
from .elementwise import totally_ordered

Precedes = Callable[[list[SSAValue], list[SSAValue]], SSAValue]


def _take(b: Importer, x: SSAValue, positions: SSAValue) -> SSAValue:
    last = len(shape_of(x)) - 1
    return b.value(ten.GatherOp(x, [positions], [last], range(last), "clamp"))


def _sorting_order(b: Importer, keys: Sequence[SSAValue], precedes: Precedes) -> SSAValue:
    """The positions that sort the last axis, stably.

    In each round, position i is paired with i ^ mask, and the lesser goes to the lower position.
    Partners past the end count as greatest, so that any length works.
    """
    shape = shape_of(keys[0])
    last, start = len(shape) - 1, b.iota(shape, len(shape) - 1, I32)
    masks = [
        (2 << level) - 1 if bit == level else 1 << bit
        for level in range(max(shape[last] - 1, 0).bit_length())
        for bit in range(level, -1, -1)
    ]
    if not masks or 0 in shape:
        return start
    body = Block(arg_types=[start.type, tensor((), I32)])
    with b.inside(body):
        mine, position = body.args[0], b.iota(shape, last, I32)
        partner = b.apply("xor", position, b.broadcast(body.args[1], shape))
        theirs = _take(b, mine, partner)
        ours, others = ([_take(b, key, order) for key in keys] for order in (mine, theirs))
        # Of two equal keys neither precedes the other under <, and each does under <=.
        they_precede = precedes(others, ours)
        is_tie = b.apply("eq", they_precede, precedes(ours, others))
        they_lead = b.select(is_tie, b.apply("lt", theirs, mine), they_precede)
        swaps = b.apply("eq", they_lead, b.apply("lt", position, partner))
        swaps = b.apply("and", swaps, b.apply("lt", partner, shape[last]))
        b.insert(ten.YieldOp(b.select(swaps, theirs, mine)))
    erase_dead(body)
    rounds = b.value(ten.ConstantOp.of(np.array(masks, np.int32)))
    return b.value(ten.ScanOp(len(masks), [start], [rounds], enclose(body), body))


@rule("sort")
def _sort(b: Importer, op: Operation, *inputs: SSAValue) -> Sequence[SSAValue]:
    order = list(range(len(shape_of(inputs[0]))))
    axis = order[integer(op, "dimension", -1)]
    order[axis], order[-1] = order[-1], axis
    keys = [b.permute(x, order) for x in inputs]

    def precedes(left: list[SSAValue], right: list[SSAValue]) -> SSAValue:
        return b.lift(op.regions[0], *(x for pair in zip(left, right) for x in pair))[0]

    positions = _sorting_order(b, keys, precedes)
    return [b.permute(_take(b, key, positions), order) for key in keys]


@rule("chlo.top_k")
def _top_k(b: Importer, op: Operation, x: SSAValue) -> Sequence[SSAValue]:
    is_greater = lambda left, right: b.apply("gt", *left, *right)
    positions = _sorting_order(b, [totally_ordered(b, x)], is_greater)
    shape = (*shape_of(x)[:-1], integer(op, "k"))
    positions = b.slice(positions, [0] * len(shape), shape)
    return [_take(b, x, positions), b.cast(positions, dtype_of(op.results[1]))]
