"""The register tile of a stencil: sums for some values of the tiled axis, over some taps.

One of the two axes is long, and is cut into blocks. Most blocks lie inside the image, and share
code that tests nothing. Each of the others has code of its own, without the terms that are
outside: the window is clipped when the kernel is compiled.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from xdsl.ir import SSAValue

from .....dialects.index import ZERO, Guard, Index, Var
from .....dialects.sizes import bound, varies
from ....lowering.indices import Body
from ....lowering.points import Point
from ....rounding import ceil_div
from .window import Term

MAX_EDGES = 4
"""Blocks with code of their own. Where there would be more, one copy tests each term as it runs."""


@dataclass(frozen=True)
class Span:
    """`count` values of an axis from `start`."""

    axis: Var
    start: Index
    count: int


Block = Callable[[Span, Sequence[Guard]], Sequence[SSAValue]]
"""Builds one block, given the guards that are known to hold all over it."""


def guards_of(term: Term) -> list[Guard]:
    own = (guard for load in term.loads for guard in load.access.guards)
    return list(dict.fromkeys([*term.guards, *own]))


def by_block(
    point: Point, term: Term, axis: Var, size: int, number: Index, other: Span, body: Block
) -> Sequence[SSAValue]:
    """Runs `body` for block `number` of `axis`, whose blocks have `size` values."""
    code, pair = point.code, {axis, other.axis}
    guards = [g for g in guards_of(term) if axis in g.index.variables and g.index.variables <= pair]
    guards = [*(g for g in guards if g.index.is_linear), Guard(0, axis.index, axis.extent)]

    def corners(start: Index) -> list[Guard]:
        ends = itertools.product(
            (start, start + size - 1), (other.start, other.start + other.count - 1)
        )
        return [g.substitute({axis: a, other.axis: b}) for a, b in ends for g in guards]

    anywhere = Span(axis, number * size, size)
    inside, count = partial(body, anywhere, guards), ceil_div(axis.extent, size)
    if not varies(count) and not varies(axis.extent):
        is_edge = lambda n: not all(guard.always for guard in corners(Index.of(n * size)))
        edges = list(itertools.takewhile(is_edge, range(count)))
        edges += itertools.takewhile(is_edge, range(count - 1, len(edges), -1))
        if len(edges) <= MAX_EDGES:

            def from_edge(at: int) -> Sequence[SSAValue]:
                if at == len(edges):
                    return inside()
                edge = partial(body, Span(axis, Index.of(edges[at] * size), size), ())
                if at + 1 == count:
                    return edge()
                is_here = code.holds([Guard(edges[at], number, edges[at] + 1)])
                return code.choose(is_here, edge, partial(from_edge, at + 1))

            return from_edge(0)
    return code.choose(code.holds(corners(anywhere.start)), inside, partial(body, anywhere, ()))


@contextmanager
def lines(
    point: Point, term: Term, axes: Sequence[Var], sums: list[SSAValue], known: list[Guard]
) -> Iterator[Point]:
    """Loops over `axes` that skip the rows outside the image, and carry `sums`.

    Assign to `sums[:]` inside. The guards that were tested are added to `known`.
    """
    code = point.code

    @contextmanager
    def carrying(scope: AbstractContextManager[Body]) -> Iterator[Index]:
        with scope as body:
            sums[:] = body.values
            yield body.index
            body.values = list(sums)
        sums[:] = body.values

    with ExitStack() as scopes:
        for axis in (None, *axes):
            if axis is not None:
                index = scopes.enter_context(carrying(code.loop(axis.extent, list(sums))))
                point = point.at({axis: index})
            bound_axes = point.indices.keys()
            due = [g for g in term.guards if g not in known and g.index.variables <= bound_axes]
            holds = code.holds(guard.substitute(point.indices) for guard in due)
            scopes.enter_context(carrying(code.when(holds, list(sums))))
            known += due
        yield point.at({})


@dataclass(frozen=True)
class Tile:
    term: Term
    lane: Var
    lanes: int
    vectors: int
    ways: int = 1
    """Sets of sums that the taps go to in turn, so that an FMA need not wait for the last."""

    def zeros(self, point: Point, count: int) -> list[SSAValue]:
        reduction = self.term.reduction
        start = point.code.identity(reduction.kind, reduction.dtype, self.lanes)
        return [start] * (count * self.vectors * self.ways)

    def at_vector(self, point: Point, first: Index, vector: int, is_masked: bool = True) -> Point:
        """The lanes of one vector of the tile that starts at the channel `first`."""
        channel = first + vector * self.lanes + point.code.lane(self.lanes)
        mask = point.code.holds([Guard(0, channel, self.lane.extent)] if is_masked else [])
        return point.at({self.lane: channel}, mask)

    def added(
        self,
        point: Point,
        first: Index,
        tiled: Span,
        taps: Span,
        known: Sequence[Guard],
        sums: Sequence[SSAValue],
        order: Callable[[tuple[int, int]], int],
    ) -> list[SSAValue]:
        """`sums` and their terms for `taps`, in `order`. Each element is loaded once."""
        code, term, sums = point.code, self.term, list(sums)
        loaded: dict[object, SSAValue] = {}
        inside = [Guard(0, span.axis.index, span.axis.extent) for span in (tiled, taps)]
        conditions = [guard for guard in (*term.guards, *inside) if guard not in known]
        for place, tap in sorted(
            itertools.product(range(tiled.count), range(taps.count)), key=order
        ):
            here = point.at({tiled.axis: tiled.start + place, taps.axis: taps.start + tap})
            for vector in range(self.vectors):
                inner = self.at_vector(here, first, vector)
                open = [guard.substitute(inner.indices) for guard in conditions]
                if any(guard.never for guard in open):
                    continue
                for load in term.loads:
                    own = (g for g in load.access.guards if g not in known and g not in term.guards)
                    guards = [*open, *(guard.substitute(inner.indices) for guard in own)]
                    guards = [guard for guard in guards if not guard.always]
                    offset = load.offset.substitute(inner.indices)
                    if (key := (load.buffer, offset, *guards)) not in loaded:
                        mask = inner.mask if self.lane in load.axes else None
                        loaded[key] = (
                            code.constant(0, load.dtype)
                            if any(guard.never for guard in guards)
                            else code.load(
                                point.memory[load.buffer],
                                offset,
                                mask=code.both(code.holds(guards), mask),
                            )
                        )
                    inner.known[load] = loaded[key]
                at = (tap % self.ways * tiled.count + place) * self.vectors + vector
                sums[at] = code.select(code.holds(open), self._step(inner, sums[at]), sums[at])
        return sums

    def _step(self, point: Point, total: SSAValue) -> SSAValue:
        code, reduction = point.code, self.term.reduction
        if factors := self.term.factors:
            lhs, rhs = point.values(factors)
            return code.fma(lhs, rhs, total)
        return code.combine(reduction.kind, reduction.dtype, total, point.value(self.term.value))


def whole(axis: Var) -> Span:
    return Span(axis, ZERO, bound(axis.extent))
