"""Follows one axis through a block by the ops' axis maps, to find what can run in chunks.

An axis may have others merged in behind it, as in (time * batch, features).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from xdsl.ir import Operation, OpResult, SSAValue

from ...dialects import ten
from ...dialects.interfaces import Axis, AxisMap, Forwarding, HasAxisMaps, is_pure, same_axes
from ...dialects.types import shape_of

Cuts = dict[Operation, AxisMap]
"""The ops that run a chunk at a time, and along which axis each does."""
Ways = Callable[[Operation], list[AxisMap]]


def row_cuts(op: Operation) -> list[AxisMap]:
    """Each way in which `op` can run on chunks that do not depend on each other."""
    # A barrier holds what a checkpoint keeps, and that stays whole.
    if not isinstance(op, HasAxisMaps) or isinstance(op, Forwarding) or not is_pure(op):
        return []
    maps = op.axis_maps()
    if isinstance(op, ten.IotaOp):  # a phase knows where its chunk starts, and counts from there
        maps += same_axes(op, [op.axis.data])
    maps = [each for each in maps if len(op.results) == 1 or None not in each.results]
    return [each for each in maps if all(n not in (0, 1) for n in extents_of(op, each))]


def time_cuts(op: Operation, length: int) -> list[AxisMap]:
    """Each way in which `op` can run on one chunk of a loop of `length` steps after another."""
    if isinstance(op, ten.ScanOp) and is_pure(op):  # the carries join its chunks
        carries, sequences, invariants = map(len, op.split(op.inputs))
        operands = (None,) * carries + (0,) * sequences + (None,) * invariants
        results = (None,) * carries + (0,) * (len(op.results) - carries)
        return [AxisMap(operands, results)] if op.length.data == length else []
    maps = row_cuts(op) if len(op.results) == 1 else []
    return [each for each in maps if all(n % length == 0 for n in extents_of(op, each))]


def extents_of(op: Operation, cut: AxisMap) -> Iterator[int]:
    places = zip((*op.operands, *op.results), cut.operands + cut.results, strict=True)
    return (shape_of(x)[axis] for x, axis in places if axis is not None)


def makers(x: SSAValue, axis: int, ways: Ways) -> list[tuple[Operation, AxisMap]]:
    """The cuts of the op that makes `x`, which give it in chunks along `axis`."""
    if not isinstance(x, OpResult) or isinstance(x.op, ten.ScanOp):
        return []
    return [(x.op, cut) for cut in ways(x.op) if cut.results[x.index] == axis]


def readers(y: SSAValue, axis: int, ways: Ways) -> list[tuple[Operation, AxisMap]]:
    """The cuts of the ops that can read `y` in chunks along `axis`."""
    found = ((use, cut) for use in y.uses for cut in ways(use.operation))
    return [(use.operation, cut) for use, cut in found if cut.operands[use.index] == axis]


def follow(
    starts: Iterable[tuple[Operation, AxisMap]],
    ways: Ways,
    crosses: Callable[[SSAValue], bool] = lambda _: True,
) -> Cuts:
    """Spreads from `starts` to makers and readers, over the values that `crosses` allows."""
    cuts: Cuts = {}
    pending = list(starts)
    while pending:
        op, cut = pending.pop()
        if op in cuts:
            continue
        cuts[op] = cut
        for x, axis in zip(op.operands, cut.operands, strict=True):
            if axis is not None and x.owner not in cuts and crosses(x):
                pending += makers(x, axis, ways)
        for y, axis in zip(op.results, cut.results, strict=True):
            if axis is not None and crosses(y):
                pending += readers(y, axis, ways)
    return cuts


def chunk_shape(value: SSAValue, axis: Axis, steps: int, length: int) -> list[int]:
    return [n // length * steps if at == axis else n for at, n in enumerate(shape_of(value))]
