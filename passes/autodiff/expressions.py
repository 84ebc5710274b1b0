"""Gradients of tensor expressions, as tensor expressions.

    y[i] = sum(k) f(x[a(i, k)], ...)   =>   dx[j] = sum(i, k where a(i, k) = j) dy[i] f'(...)

A sum of products of two reads has gradients of that same form, so that they too run on the
matmul schedule. Such a sum fills the points that do not exist with zeros, and no such zero may
multiply dy: an infinite dy would become NaN in elements that it has no part in.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from ...dialects import ten
from ...dialects.index import FloorDiv, Guard, Mod, Var, bounds
from ...dialects.index_syntax import Access
from ...dialects.sizes import bound, lowest, possibly, varies
from ...dialects.types import count_of, dtype_of, shape_of, tensor
from ..editing import body_ops, copy_body, erase_dead
from ..rounding import ceil_div
from .inversion import Preimage, invert
from .reductions import product_of_others
from .sweep import Backward, Cotangents, pullback

Read = tuple[SSAValue, Access]

MOST_TERMS = 16
"""How many times larger than both dx and dy the terms of col2im may be."""


@pullback(ten.ComputeOp)
def compute_pullback(b: Backward, op: ten.ComputeOp, dy: SSAValue) -> Cotangents:
    axes, over = op.axes.data, op.over.data
    if not all(axis.extent for axis in axes + over):
        return [None] * len(op.inputs)
    kind = op.kind.data if op.kind and over else "add"
    reads = list(zip(op.inputs, op.accesses, strict=True))
    at_result = _at(axes)
    incoming, extremum = (dy, at_result), None
    if kind == "mul":
        terms = _compute(b, axes + over, reads, lambda s, xs: copy_body(s, op.body.block, xs)[1][0])
        reduced = range(len(axes), len(axes + over))
        others = b.cast(product_of_others(b, b.widen(terms), reduced), dtype_of(dy))
        incoming = b.chain(b.restore(dy, reduced, terms), others), _at(axes + over)
    elif kind != "add":
        extremum = op.result, at_result

        def is_tied(s: Backward, xs: Sequence[SSAValue]) -> SSAValue:
            (term,) = copy_body(s, op.body.block, xs[:-1])[1]
            return s.cast(s.apply("eq", term, xs[-1]), dtype_of(dy).accumulator)

        ties = _compute(b, axes, [*reads, extremum], is_tied, over)
        incoming = b.cast(b.chain(b.widen(dy), b.div(1, ties)), dtype_of(dy)), at_result
    gradient = _Gradient(b, op, reads, incoming, extremum)
    return [gradient.of(at) if b.wants(x) else None for at, x in enumerate(op.inputs)]


class _Gradient(NamedTuple):
    b: Backward
    op: ten.ComputeOp
    reads: list[Read]
    incoming: Read
    """The cotangent of the body's value at each point."""
    extremum: Read | None
    """For max and min, the result: only the points that reach it count."""

    def of(self, at: int) -> SSAValue | None:
        b, (x, access) = self.b, self.reads[at]
        shape, space = shape_of(x), self.op.axes.data + self.op.over.data
        if 0 in shape or any(guard.never for guard in access.guards):
            return None
        names = _unused_names({axis.name for axis in space}, 2 * len(shape))
        axes = [Var(name, extent) for name, extent in zip(names, shape)]
        points = invert(access, space, [axis.index for axis in axes])
        if not self.op.multiplies_reads:
            return self._general(at, axes, points)

        # Under a stride, each phase of an axis meets its own weights: make the phase an axis.
        phased, element, start = [], [], []
        for axis, name in zip(axes, names[len(shape) :]):
            period, shift = _period(axis, points)
            major, phase = Var(axis.name, ceil_div(axis.extent + shift, period)), Var(name, period)
            phased += [major, phase] if period > 1 else [axis]
            element.append(major.index * period + phase.index - shift)
            start.append(shift)
        # What lies outside is sliced off. A guard for it would tie the phases to both factors.
        by_phase = invert(access, space, element)
        inside = [Guard(0, index, extent) for index, extent in zip(element, shape)]
        by_phase = replace(by_phase, guards=[g for g in by_phase.guards if g not in inside])
        if self._summed(at) and self._has_ragged_taps(by_phase):
            terms = math.prod(axis.extent for axis in access.variables)
            if bound(terms) <= MOST_TERMS * max(count_of(x), count_of(self.op.result)):
                return self._col2im(at, axes, points)
        # `chain` keeps an infinite weight from the zeros beyond dy's edges, but is no matmul.
        can_chain = by_phase.guards and not self._has_channels(at, axes, points)
        dx = self._product(at, phased, by_phase, "chain" if can_chain else "mul")
        dx = b.reshape(dx, [index.most - index.least + 1 for index in element])
        return b.slice(dx, start, [shift + extent for shift, extent in zip(start, shape)])

    def _has_channels(self, at: int, axes: Sequence[Var], points: Preimage) -> bool:
        """Whether along one of `axes` the same dy meets other weights, as in a matmul."""
        dy, other = (_moved(read, points)[1] for read in (self.incoming, self.reads[1 - at]))
        return not (other.variables - dy.variables).isdisjoint(axes)

    def _has_ragged_taps(self, points: Preimage) -> bool:
        """Whether elements that read the same dy differ in which of those reads count.

        So it is for the phases of a window of 3 at stride 2, which have two taps and one.
        """
        of_dy = self.incoming[1].substitute(points.values).variables
        spans = (guard.index.variables for guard in points.guards)
        return any(not span <= of_dy and not span.isdisjoint(points.free) for span in spans)

    def _col2im(self, at: int, axes: Sequence[Var], points: Preimage) -> SSAValue:
        """One product gives the term of each tap and position, and each element adds up its own."""
        summed, access = self._summed(at), self.reads[at][1]
        kept = [axis for axis in self.op.over.data + self.op.axes.data if axis in access.variables]
        terms = self._sum_of_products(kept, [self._dy(at), self.reads[1 - at]], summed)
        read = _guarded(_moved((terms, _at(kept)), points), points.guards)
        over = [axis for axis in points.free if axis not in summed]
        total = _compute(self.b, axes, [read], lambda s, xs: xs[0], over)
        return self.b.cast(total, dtype_of(self.reads[at][0]))

    def _product(self, at: int, axes: Sequence[Var], points: Preimage, multiply: str) -> SSAValue:
        """Where a point does not exist, dy is read as 0."""
        b, dtype = self.b, dtype_of(self.reads[at][0])
        for place, axis in enumerate(axes):
            # A window shorter than its stride skips some phases. They get zeros, and no product.
            if 0 < len(used := _allowed(axis, points.guards)) < bound(axis.extent):
                shorter = Var(axis.name, len(used))
                inner = [shorter if each is axis else each for each in axes]
                moved = points.substitute({axis: shorter.index + used.start})
                dx = self._product(at, inner, moved, multiply)
                before, after = (
                    [b.full([n if each is axis else each.extent for each in axes], 0, dtype)]
                    for n in (used.start, axis.extent - used.stop)
                )
                return b.concat([x for x in (*before, dx, *after) if count_of(x)], place)
        dy = _guarded(_moved(self._dy(at), points), points.guards)
        reads = [dy, _moved(self.reads[1 - at], points)]
        return b.cast(self._sum_of_products(axes, reads, points.free, multiply), dtype)

    def _summed(self, at: int) -> list[Var]:
        """The axes along which one element is read again and again, such as output channels."""
        space, access = self.op.axes.data + self.op.over.data, self.reads[at][1]
        return [axis for axis in space if axis.high and axis not in access.variables]

    def _dy(self, at: int) -> Read:
        return self.b.cast(self.incoming[0], dtype_of(self.reads[at][0])), self.incoming[1]

    def _sum_of_products(
        self, axes: Sequence[Var], reads: Sequence[Read], over: Sequence[Var], multiply: str = "mul"
    ) -> SSAValue:
        is_widened = len(body_ops(self.op.body.block)) > 1

        def product(s: Backward, xs: Sequence[SSAValue]) -> SSAValue:
            return s.apply(multiply, *(s.widen(x) if is_widened else x for x in xs))

        return _compute(self.b, axes, reads, product, over)

    def _general(self, at: int, axes: Sequence[Var], points: Preimage) -> SSAValue:
        reads = [_moved(read, points) for read in (*self.reads, *filter(None, [self.extremum]))]
        reads[at] = self.reads[at][0], _at(axes)

        def term(s: Backward, xs: Sequence[SSAValue]) -> SSAValue:
            ops, (y,) = copy_body(s, self.op.body.block, xs[: len(self.reads)])
            seed = s.select(s.apply("eq", y, xs[-2]), xs[-1], 0) if self.extremum else xs[-1]
            return s.or_zeros(s.pull_back(ops, [(y, seed)], [xs[at]]), [xs[at]])[0]

        reads.append(_guarded(_moved(self.incoming, points), points.guards))
        return _compute(self.b, axes, reads, term, points.free)


def _at(axes: Sequence[Var]) -> Access:
    return Access(tuple(axis.index for axis in axes))


def _unused_names(taken: set[str], count: int) -> list[str]:
    return [f"j{n}" for n in range(count + len(taken)) if f"j{n}" not in taken][:count]


def _period(axis: Var, points: Preimage) -> tuple[int, int]:
    """d and c, if the points depend on `axis` through (axis + c) floordiv d; otherwise 1 and 0."""
    for value in points.values.values():
        for atom, _ in value.terms:
            if isinstance(atom, FloorDiv | Mod) and atom.of.terms == ((axis, 1),):
                if atom.index.has_sizes:
                    continue
                return atom.divisor, atom.of.constant % atom.divisor
    return 1, 0


def _allowed(axis: Var, guards: Sequence[Guard]) -> range:
    """The values of `axis` that the guards of the form low <= axis + c < high leave."""
    start, stop = 0, bound(axis.extent)
    for guard in () if varies(axis.extent) else guards:
        if guard.index.terms == ((axis, 1),):
            start = max(start, lowest(guard.low - guard.index.constant))
            stop = min(stop, bound(guard.high - guard.index.constant))
    return range(start, stop)


def _moved(read: Read, points: Preimage) -> Read:
    """A read at the points, guarded where it could leave its tensor."""
    x, access = read[0], read[1].substitute(points.values)
    guards = [guard for guard in dict.fromkeys(access.guards) if not guard.always]
    for index, extent in zip(access.indices, shape_of(x), strict=True):
        low, high = bounds(index, guards)
        if possibly(low < 0) or possibly(high >= extent):
            guards.append(Guard(0, index, extent))
    return x, Access(access.indices, tuple(guards))


def _guarded(read: Read, guards: Sequence[Guard]) -> Read:
    x, access = read
    return x, Access(access.indices, tuple(dict.fromkeys((*access.guards, *guards))))


def _compute(
    b: Backward,
    axes: Sequence[Var],
    reads: Sequence[Read],
    term: Callable[[Backward, Sequence[SSAValue]], SSAValue],
    over: Sequence[Var] = (),
) -> SSAValue:
    """The sum of `term` of the elements read. Reads that it does not use are left out."""
    body = Block(arg_types=[tensor((), dtype_of(x)) for x, _ in reads])
    scalars = Backward(b.program, body, b.location)
    scalars.insert(ten.YieldOp(term(scalars, body.args)))
    erase_dead(body)
    used = [read for read, argument in zip(reads, body.args) if argument.first_use is not None]
    for argument in [each for each in body.args if each.first_use is None]:
        body.erase_arg(argument)
    return b.value(ten.ComputeOp(axes, used, body, "add" if over else None, over))
