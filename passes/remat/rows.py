"""Loop tiling along rows: a stretch of the program, forward and backward, runs a chunk at a time.

    z = h @ W;  loss = sum(f(z));  dz = f'(z);  dh = dz @ W.T;  dW = h.T @ dz
    =>
    for each chunk of h's rows:
        z = h @ W;  loss += sum(f(z));  dz = f'(z);  dh[rows] = dz @ W.T;  dW += h.T @ dz

A *stretch* starts at a large tensor, and takes in the ops round it that the axis maps carry one of
its axes through. `cut_large` ends it where tensors get small. `cut_all` never ends it, which gives
gradient accumulation over microbatches. Where the backward half has to wait for the rest of the
program, as in a feed-forward layer, it is a second loop, which computes the large tensors again.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, reduce

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.interfaces import AxisMap, HasAxisMaps, HasCost, PerElement, bodies_of
from ...dialects.sizes import bound, gcd, varies
from ...dialects.target import Target
from ...dialects.types import bytes_of, count_of, shape_of
from ..costs import Work, cycles, is_heavy, is_view, viewed, work_of
from ..editing import ancestors, body_ops, splat_of, terminator, users
from .axes import Cuts, Ways, extents_of, follow, makers, readers, row_cuts
from .chunking import Chunking
from .phase import write_phases
from .tasks import compares_floats, free_values

SMALLEST_CHUNK = 256 << 10
"""No tensor is cut to fewer bytes than about this: its kernels would be too short for threads."""
LARGE_SHARE = 0.5
"""A stretch spreads over the tensors with this share of the elements of the one it started at."""
MIN_GAIN = 1.5
"""The tensors that a cut shrinks must be this many times those that it has to keep whole."""
MAX_PHASES = 4
MAX_GROWTH = 2
"""A stretch may take this many loops, and this many times its flops."""
REREADING_FOR_LARGE, REREADING_FOR_ALL = 1, 0.25
"""Each chunk reads the weights and updates their gradients. That may take this many times its
arithmetic. Microbatches must be cheap, since recomputation is another way to the same end."""
HUGE, REREADING_FOR_HUGE = 128 << 20, 0.05
"""With no budget, a tensor of twice so many bytes is cut to that, if that takes next to no time."""
ROW_MULTIPLE = 16
"""Chunks that do not divide the rows are a multiple of this, to fill a matmul's tiles."""
DIVISOR_REACH = 0.6
"""A chunk may be this much shorter than it could be, if that leaves no short last chunk."""


def cut_large(block: Block, limit: float, target: Target, *, for_free: bool = False) -> bool:
    """Cuts each tensor of more than `limit` bytes, where that helps. Returns whether any was.

    `for_free` leaves those of less than twice that, and those whose cut would take time.
    """
    limit, is_changed = max(limit, SMALLEST_CHUNK), False
    least, rereading = (2 * limit, REREADING_FOR_HUGE) if for_free else (limit, REREADING_FOR_LARGE)
    tried: set[SSAValue] = set()
    ways = cache(row_cuts)
    pending = _seeds(block, least)
    while pending:
        if (seed := pending.pop()) in tried:
            continue
        tried.add(seed)
        options: list[tuple[tuple[int, bool, bool], _Stretch]] = []
        for axis in range(rank := len(shape_of(seed))):
            if options and axis == rank - 1:  # features are cut only where rows cannot be
                break
            for stretch in _stretches_round(block, seed, axis, ways):
                tried.update(x for x in stretch.chunking.axes if shape_of(x) == shape_of(seed))
                share = limit / bytes_of(seed)
                if for_free and (stretch.repeated_flops or varies(stretch.chunking.length)):
                    continue
                if stretch.gains and stretch.choose_steps(share, rereading, target):
                    is_short = stretch.chunking.steps > share * bound(stretch.chunking.length)
                    keeps_much = stretch.border_bytes >= bytes_of(seed)
                    options.append(((stretch.repeated_flops, keeps_much, is_short), stretch))
        if options:
            write_phases(min(options, key=lambda option: option[0])[1].chunking)
            pending, is_changed = _seeds(block, least), True
    for op in block.ops:  # one example may still be too large, and have another axis to cut
        for body in bodies_of(op):
            is_changed |= cut_large(body.block, limit, target, for_free=for_free)
    return is_changed


def cut_all(block: Block, peak: int, room: float, target: Target) -> int | None:
    """Cuts all that shares the batch axis, so that a `peak` of so many bytes comes down to `room`.

    Returns the bytes that stay whole outside the loops, or None if nothing was cut.
    """
    if not (seeds := _seeds(block, SMALLEST_CHUNK)):
        return None
    ways, seed = cache(_cuts_without_updates), seeds[-1]
    for axis in range(len(shape_of(seed)) - 1):
        if not (cuts := follow(makers(seed, axis, ways), ways)):
            continue
        stretch = _Stretch(block, cuts)
        whole = sum(map(bytes_of, {*stretch.border, *stretch.shared} - stretch.free))
        is_most = 2 * _flops(cuts) > _flops(body_ops(block))
        if is_most and whole < peak and stretch.gains:
            share = max((room - whole) / peak, SMALLEST_CHUNK / bytes_of(seed))
            if stretch.choose_steps(share, REREADING_FOR_ALL, target):
                write_phases(stretch.chunking)
                return whole
    return None


def _cuts_without_updates(op: Operation) -> list[AxisMap]:
    """An embedding's gradient is added to that of a tied weight, which the loop must finish."""
    is_update = isinstance(op, HasAxisMaps) and op.updated_operand is not None
    return [cut for cut in row_cuts(op) if not (is_update and None in cut.results)]


def _stored(ops: Iterable[Operation]) -> list[SSAValue]:
    """The tensors that are surely in memory, whatever is fused."""
    heavy = (op for op in ops if is_heavy(op))
    return list(dict.fromkeys(viewed(x) for op in heavy for x in (*op.operands, *op.results)))


def _seeds(block: Block, limit: float) -> list[SSAValue]:
    """The largest is last, and of equals the earliest."""
    free = free_values(block)
    large = [x for x in _stored(block.ops) if x not in free and bytes_of(x) > limit]
    return sorted((x for x in reversed(large) if not _is_added_in_place(x)), key=bytes_of)


def _is_added_in_place(x: SSAValue) -> bool:
    """Whether `x` is only a term of a running sum, so that it is never stored by itself."""
    if not x.has_one_use() or not isinstance(user := users(x)[0], ten.AddOp):
        return False
    return not any(is_view(each.owner) for each in user.operands)


def _flops(ops: Iterable[Operation]) -> int:
    work = work_of(ops)
    return int(work.flops + work.half_flops)


def _stretches_round(block: Block, seed: SSAValue, axis: int, ways: Ways) -> Iterator[_Stretch]:
    """The ops on large tensors; and those with the light ops between them, such as a softmax's."""
    is_large = lambda x: count_of(x) >= LARGE_SHARE * count_of(seed)
    if not (core := follow(makers(seed, axis, ways), ways, is_large)):
        return
    after: Cuts = {}
    pending = list(core.items())
    while pending:
        op, cut = pending.pop()
        for y, along in zip(op.results, cut.results, strict=True):
            for user, found in [] if along is None else readers(y, along, ways):
                if user not in core and user not in after and not is_heavy(user):
                    after[user] = found
                    pending.append((user, found))
    between = ancestors((x for op in core for x in op.operands), lambda x: x.owner not in after)
    if between:
        yield _Stretch(block, core | {op: after[op] for op in between})
    yield _Stretch(block, core)


class _Stretch:
    """What it would save and cost to cut some ops."""

    def __init__(self, block: Block, cuts: Cuts) -> None:
        extents = dict.fromkeys(n for op, cut in cuts.items() for n in extents_of(op, cut))
        self.chunking = chunking = Chunking(block, cuts, reduce(gcd, extents))
        self.free = free_values(block)
        self.border: set[SSAValue] = set()
        """The whole tensors that chunks are read from or written to."""
        self.shared: set[SSAValue] = set()
        """Those that every chunk reads or updates in full."""
        for op, cut in cuts.items():
            for at, (x, axis) in enumerate(zip(op.operands, cut.operands, strict=True)):
                if not chunking.is_streamed(op, at) and splat_of(x) is None:
                    self.shared.add(viewed(x)) if axis is None else self.border.add(x)
            for y in filter(chunking.is_wanted, op.results):
                (self.border if y in chunking.axes else self.shared).add(y)
        # A loop's carry that is written a chunk at a time can no longer be updated in place.
        yielded = terminator(block).operands if isinstance(block.parent_op(), ten.ScanOp) else ()
        free = self.free - {viewed(x) for x in yielded if viewed(x).owner in cuts}
        self.border_bytes = sum(bytes_of(x) for x in self.border if viewed(x) not in free)

    @property
    def gains(self) -> bool:
        """Whether the cut saves memory, at a bearable cost, and changes no comparison."""
        chunking = self.chunking
        inner = (x for x in _stored(chunking.cuts) if x in chunking.axes and x not in self.border)
        return (
            bound(chunking.length) > 1
            and sum(map(bytes_of, inner)) > MIN_GAIN * self.border_bytes
            and len(chunking.wanted) <= MAX_PHASES
            and self.repeated_flops <= (MAX_GROWTH - 1) * _flops(chunking.cuts)
            and not self._repeats_what_is_compared()
        )

    @cached_property
    def repeats(self) -> list[Operation]:
        """Each op, once for every further phase that computes it."""
        runs = Counter(
            op for ys in self.chunking.wanted.values() for op in self.chunking.ops_for(ys)
        )
        return [op for op, count in runs.items() for _ in range(count - 1)]

    @cached_property
    def repeated_flops(self) -> int:
        return _flops(self.repeats)

    def _repeats_what_is_compared(self) -> bool:
        """A sum that is taken again may differ in its last bit, and no longer equal its maximum."""
        sums = {op for op in self.repeats if isinstance(op, HasCost) and op.combiner}
        if not sums:
            return False
        cuts = self.chunking.cuts
        compared = [x for op in self.chunking.block.ops if compares_floats(op) for x in op.operands]
        is_source = lambda x: x.owner not in cuts and not isinstance(x.owner, PerElement)
        return not sums.isdisjoint(ancestors(compared, is_source))

    def choose_steps(self, share: float, rereading: float, target: Target) -> bool:
        """Makes a chunk about `share` of the whole. Returns whether that leaves several chunks."""
        chunking, length = self.chunking, bound(self.chunking.length)
        traffic = sum(bytes_of(x) * (2 if x.owner in chunking.cuts else 1) for x in self.shared)
        arithmetic = max(cycles(work_of(chunking.cuts), target), 1)
        fewest = math.ceil(length * cycles(Work(bytes=traffic), target) / (rereading * arithmetic))
        steps = max(min(int(share * length), length // 2), fewest, 1)
        if 2 * steps > length:
            return False
        nearby = range(steps, max(int(DIVISOR_REACH * steps) - 1, 0), -1)
        divisors = (n for n in nearby if not varies(chunking.length) and length % n == 0)
        chunking.steps = next(divisors, steps - steps % ROW_MULTIPLE or steps)
        return True
