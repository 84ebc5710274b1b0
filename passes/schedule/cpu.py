"""The CPU's rules. In every strategy, the last axis is the one that vectors run along.

rows     The last `inner` axes are a row. A task takes some rows, or one of a row's `pieces`.
squares  Elementwise work in blocks of the last two axes, of which some loads are transposed.
columns  The `inner` axes before the last go in order, with one column in each lane.

`product` and `attention` have files of their own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...dialects.index import Var
from ...dialects.target import Target
from ..nests import Apply, Form, Nest, contiguous_axis, crossing_loads, volume
from ..nests.form import LONG_ROW, MANY_ROWS
from ..rounding import ceil_div
from .cpu_attention import schedule_attention
from .cpu_product import schedule_product
from .cpu_sizes import TASKS_PER_THREAD, lanes_for
from .ordering import by_stride
from .splitting import Stages, is_terminal, split

TASK_WORK = 6_000
"""Instructions that are worth waking another thread for."""
SHORT_ROW = 8
GATHER, SCATTER = 40, 80
"""What each is worth in plain instructions."""
SQUARE, MAX_SQUARES = 64, 4
ROWS_PER_SHARE = range(16, 513)
"""Fewer would waste memory on partial sums, and more would lose accuracy."""
POINTS_PER_SHARE = range(1 << 13, (1 << 20) + 1)


def schedule(nest: Nest, form: Form, target: Target) -> Stages:
    if form.product is not None:
        first, finishing = schedule_product(nest, form.product, target)
        return _stages(first, finishing, target)
    if form.attention is not None:
        return [schedule_attention(nest, form.attention, target)]
    contiguous = contiguous_axis(nest)
    if form.kind == "cells":
        return [[_cells(nest, target)]]
    rows, length = volume(nest.axes) // volume(form.row), volume(form.row)
    if form.kind == "ordered":
        return [[_columns(nest, form.row, target)]]
    if form.across:
        first, finishing = split(nest, form.across, _shares(rows, ROWS_PER_SHARE, target))
    elif rows > 1 and (contiguous not in form.row or _is_short(form.row)):
        return [[_columns(nest, form.row, target)]]
    elif length > LONG_ROW and rows < MANY_ROWS and is_terminal(nest):
        first, finishing = split(nest, nest.foldings, _shares(length, POINTS_PER_SHARE, target))
    else:
        first, finishing = nest, []
    return _stages(_rows(first, form.row, target), finishing, target)


def _stages(first: Nest, finishing: Sequence[Nest], target: Target) -> Stages:
    last = [
        (_columns if len(nest.axes) > 1 else _rows)(nest, nest.axes[-1:], target)
        for nest in finishing
    ]
    return [[first], last] if last else [[first]]


def _shares(points: int, sizes: range, target: Target) -> int:
    """It depends on the shape alone, so that a sum has one order whatever it is fused with."""
    wanted = min(target.threads * TASKS_PER_THREAD, points // sizes.start)
    return max(2, wanted, ceil_div(points, sizes[-1]))


def _tasks(nest: Nest, lanes: int, target: Target) -> int:
    work = sum(node.op.COST * volume(node.axes) for node in nest.of_type(Apply))
    work += sum(12 * volume(node.axes) for node in (*nest.loads, *nest.stores))
    most = target.threads * TASKS_PER_THREAD if target.threads > 1 else 1
    tasks = max(1, min(most, work // lanes // TASK_WORK))
    return tasks - tasks % target.threads if tasks > target.threads else tasks


def _vector_cost(nest: Nest, axis: Var, target: Target) -> float:
    """Instructions for each point, were the lanes along `axis`."""
    cost = 2 + sum(node.op.COST for node in nest.of_type(Apply) if axis in node.axes)
    for node in (*nest.loads, *nest.stores):
        if axis in node.axes:
            stride, is_store = node.offset.stride(axis), node in nest.stores
            regular = {1: 2, -1: 3} if is_store else {1: 2, -1: 3, 2: 5}
            cost += regular.get(stride or 0, SCATTER if is_store else GATHER)
    lanes = target.vector_bytes // 4
    return cost * ceil_div(axis.extent, lanes) / axis.extent


def _is_short(row: Sequence[Var]) -> bool:
    """Whether a row is too short for vectors, as a pooling window is."""
    return volume(row) < SHORT_ROW or max(axis.extent for axis in row) < SHORT_ROW // 2 + 1


def _last(axes: Iterable[Var], nest: Nest, target: Target) -> list[Var]:
    """`axes` from the longest stride to the shortest, with the best one for lanes at the end."""
    ordered = by_stride(axes, (*nest.stores, *nest.loads))
    best = min(reversed(ordered), key=lambda axis: _vector_cost(nest, axis, target), default=None)
    return sorted(ordered, key=lambda axis: axis == best)


def _cells(nest: Nest, target: Target) -> Nest:
    axes = _last(nest.axes, nest, target)
    along = next((a for a in axes if all(s.offset.stride(a) == 1 for s in nest.stores)), None)
    if along is not None:
        lanes = lanes_for(nest, along, target)
        for down in axes:
            if min(down.extent, along.extent) > lanes // 2 and crossing_loads(nest, down, along):
                outer = [axis for axis in axes if axis not in (down, along)]
                few = len(crossing_loads(nest, down, along)) <= MAX_SQUARES
                side = SQUARE if few else lanes
                blocks = volume(outer) * ceil_div(down.extent, side) * ceil_div(along.extent, side)
                tasks = min(_tasks(nest, lanes, target), blocks)
                order = [*outer, down, along]
                return nest.scheduled(order, "squares", lanes=lanes, side=side, tasks=tasks)
    return _rows(nest, axes[-1:], target)


def _rows(nest: Nest, row: Sequence[Var], target: Target) -> Nest:
    share, row = nest.share, _last(row, nest, target)
    outer = by_stride((a for a in nest.axes if a not in row and a != share), nest.stores)
    lanes = lanes_for(nest, row[-1], target) if row else 1
    tasks, pieces = _tasks(nest, lanes, target), 1
    if share is not None and any(node.per and set(node.over) != set(row) for node in nest.foldings):
        tasks = min(tasks, share.extent)
    elif share is not None:
        pieces = share.extent
    elif not nest.foldings and volume(outer) < 4 * tasks > 4:
        pieces = max(1, min(tasks, volume(row) // (8 * lanes)))
    axes = [*([share] if share else []), *outer, *row]
    tasks = min(tasks, volume(outer) * pieces)
    unroll = target.vector_bytes // 4 // lanes if nest.foldings else 1
    return nest.scheduled(
        axes, "rows", inner=len(row), lanes=lanes, unroll=unroll, pieces=pieces, tasks=tasks
    )


def _columns(nest: Nest, ordered: Sequence[Var], target: Target) -> Nest:
    free = _last((axis for axis in nest.axes if axis not in ordered), nest, target)
    lanes = lanes_for(nest, free[-1], target) if free else 1
    if nest.is_ordered and free and any(s.offset.stride(free[-1]) != 1 for s in nest.stores):
        lanes = 1
    if lanes == 1:
        axes, columns = [*free, *ordered], volume(free)
    else:
        axes = [*free[:-1], *ordered, free[-1]]
        columns = volume(free[:-1]) * ceil_div(free[-1].extent, lanes)
    tasks, owners = _tasks(nest, lanes, target), 1
    symbols = [symbol for store in nest.stores for symbol in store.symbols]
    if ordered and lanes > 1 and symbols and not any(free[-1] in s.check.axes for s in symbols):
        # Each owner reads all of a scatter's indices, and moves only the rows that are its own.
        owners = ceil_div(min(tasks, target.threads), volume(free[:-1]))
    return nest.scheduled(
        axes,
        "columns",
        inner=len(ordered),
        lanes=lanes,
        owners=owners,
        tasks=min(tasks, volume(free[:-1]) * owners if owners > 1 else columns),
    )
