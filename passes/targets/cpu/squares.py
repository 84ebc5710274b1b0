"""The `squares` strategy: a blocked transpose, fused with elementwise work."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from xdsl.ir import SSAValue

from ....dialects.base import require
from ....dialects.index import ZERO, Guard, Index, Var, magnitude
from ....dialects.sizes import varies
from ....dialects.target import Target
from ...lowering import Code
from ...lowering.points import Point
from ...nests import Addressed, Dataflow, Form, Load, Nest, Node, Store, extent_of, volume
from ...rounding import ceil_div
from ..ordering import spread
from ..strategy import Choice
from .base import CpuStrategy, Lanes
from .lookahead import fetch_run, large
from .loops import task_loop
from .packing import Packer, Span
from .sizing import lanes_for, tasks_for, vector_order

SIDE = 64
"""A square of f32 then takes 16 KiB, and stays in L1."""
MAX_SQUARES = 4
"""With more transposed loads, squares shrink to one vector a side to stay in the cache."""


@dataclass(frozen=True)
class Squares(CpuStrategy):
    """Elementwise work in squares of the last two axes.

    A load that is contiguous along the wrong one is transposed in registers, into a square on the
    stack. All else goes row by row.
    """

    name = "squares"
    example = "f32[512, 256].T + f32[256, 512]"
    takes_varying_sizes = True

    lanes: Lanes
    """Elements of a vector, along the last axis."""
    side: int
    """Elements along each side of a square: a multiple of `lanes`."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For elementwise work that loads along another axis than it stores along."""
        if form.kind != "cells" or len(nest.axes) < 2:
            return None
        return cls._of_last_two(nest, target) or cls._of_last_two(_with_long_sides(nest), target)

    @classmethod
    def _of_last_two(cls, nest: Nest, target: Target) -> Choice | None:
        along = next(
            (a for a in nest.axes if all(s.offset.stride(a) == 1 for s in nest.stores)), None
        )
        if along is None or not any(_crossing_loads(nest, axis, along) for axis in nest.axes):
            return None
        axes, lanes = vector_order(nest.axes, nest, target), lanes_for(nest, along, target)
        for down in axes:
            loads = _crossing_loads(nest, down, along)
            if loads and min(sides := [volume([down]), volume([along])]) > lanes // 2:
                outer = [axis for axis in axes if axis not in (down, along)]
                side = SIDE if len(loads) <= MAX_SQUARES else lanes
                squares = volume(outer) * ceil_div(sides[0], side) * ceil_div(sides[1], side)
                strategy = cls(lanes, side, tasks=min(tasks_for(nest, lanes, target), squares))
                return Choice([strategy.apply(nest, [*outer, down, along])])
        return None

    def verify(self, nest: Nest, target: Target) -> None:
        require(not nest.foldings and not nest.is_ordered, "it does only elementwise work")
        require(len(nest.axes) >= 2, "it needs two axes")
        require(self.side % self.lanes == 0, "side must be a multiple of lanes")

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        lanes, side = self.lanes, self.side
        *outer, down, along = nest.axes
        blocks = ceil_div(down.extent, side), ceil_div(along.extent, side)
        held = {
            load: code.local(side * side, load.dtype) for load in _crossing_loads(nest, down, along)
        }

        def corner(unit: Index) -> dict[Var, Index]:
            top, left = unit // blocks[1] % blocks[0] * side, unit % blocks[1] * side
            return spread(outer, unit // (blocks[0] * blocks[1])) | {down: top, along: left}

        start.hoist(nest.stores)
        with task_loop(code, extent_of(outer) * blocks[0] * blocks[1], task, self.tasks) as unit:
            point = start.at(spread(outer, unit // (blocks[0] * blocks[1])))
            top, left = corner(unit)[down], corner(unit)[along]
            rows = Span([down], top, code.minimum(side, down.extent - top))
            columns = Span([along], left, code.minimum(side, along.extent - left))
            for load, memory in held.items():

                def put(
                    row: Index, column: Index, vector: SSAValue, memory: SSAValue = memory
                ) -> None:
                    code.store(vector, memory, row * side + column)

                Packer(point, load, lanes).copy(rows, columns, put)
            with code.loop(rows.count) as row:
                point = point.at({down: top + row.index})
                point.hoist(nest.stores)
                self._prefetch(start, nest, held, corner(unit + 1), row.index)

                def vector(column: Index, is_masked: bool) -> None:
                    position = left + column + code.lane(lanes)
                    mask = code.holds([Guard(0, position, along.extent)] if is_masked else [])
                    at = row.index * side + column
                    known: dict[Node, SSAValue] = {x: code.load(held[x], at, lanes) for x in held}
                    point.at({along: position}, mask, known).store(nest.stores)

                # A masked store is slow on some CPUs, so only the end of a row gets one.
                whole = Index.of(columns.count) // lanes
                with code.loop(whole) as column:
                    vector(column.index * lanes, False)
                if along.extent % lanes:
                    with code.when(code.below(whole * lanes, columns.count)):
                        vector(whole * lanes, True)

    def _prefetch(
        self, start: Point, nest: Nest, held: Container[Node], at: dict[Var, Index], line: Index
    ) -> None:
        """One line of the square `at`, as each tensor has it in memory."""
        down, along = nest.axes[-2:]
        for access in large(nest.nodes):
            across, run = (along, down) if access in held else (down, along)
            if access.offset.stride(run) == 1 and across in access.axes:
                first = access.offset.substitute(at | {across: at[across] + line})
                fetch_run(start, access, first, min(self.side, volume([run])), ZERO, 1)


def _with_long_sides(nest: Nest) -> Nest:
    """Joins the short axes that lie one inside another in the stores, and those in a lone load.

    So cutting an image into windows, channels last, is a transpose of long rows.
    """
    if len(nest.loads) != 1 or nest.loads[0].access.guards:
        return nest
    along = _run_of(nest.axes, nest.stores)
    down = _run_of((axis for axis in nest.axes if axis not in along), nest.loads)
    if not (along and down) or len(along) == len(down) == 1:
        return nest
    runs = {Var(f"{run[0].name}_", volume(run)): run for run in (down, along)}
    values = {
        axis: at for side, run in runs.items() for axis, at in spread(run, side.index).items()
    }
    copies = Dataflow().copy(nest.nodes, values)
    axes = (*(axis for axis in nest.axes if axis not in values), *runs)
    return replace(nest, axes=axes, stores=tuple(cast(Store, copies[x]) for x in nest.stores))


def _run_of(axes: Iterable[Var], accesses: Sequence[Addressed]) -> list[Var]:
    """The axes along which all `accesses` are contiguous together, outermost first."""
    fixed, run = [axis for axis in axes if not varies(axis.extent)], list[Var]()
    follows = lambda axis: all(each.offset.stride(axis) == volume(run) for each in accesses)
    while volume(run) < SIDE and (axis := next(filter(follows, fixed), None)):
        run.insert(0, axis)
    return run


def _crossing_loads(nest: Nest, down: Var, along: Var) -> list[Load]:
    """The loads that are contiguous along `down`, and jump along `along`."""
    return [
        load
        for load in nest.loads
        if not load.symbols
        and load.offset.stride(down) == 1
        and along in load.axes
        and ((jump := load.offset.stride(along)) is None or magnitude(jump) > 2)
    ]
