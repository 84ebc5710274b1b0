"""The rule for reductions on CUDA. `passes/lower_to_simt/rows.py` says what its numbers mean.

A short row gets part of a warp, and a longer one a warp, several or the block. Few long rows, and
reductions across rows, are cut into shares that a second launch finishes.

The order of a sum is fixed by the elements that a team covers at once and by the shares. Both
depend on the shape alone, so that a sum has the same bits whatever it is fused with.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...dialects.index import Var
from ...dialects.simt import WARP
from ...dialects.target import Target
from ..nests import Form, Load, Nest, Node, Reduce, ancestors, contiguous_axis, volume
from ..nests.passes import plan_passes
from ..rounding import ceil_div, power_at_least
from .cuda_sizes import BLOCK, in_memory_order, lanes_for
from .splitting import is_terminal, split

REGISTERS = 160
"""For the values that a thread keeps of a row. The rest are for addresses and temporaries."""
MAX_RESIDENT_CHUNKS = 8
CHUNKS_PER_SHARE = range(8, 4097)
"""Fewer are not worth a second launch, and more would lose accuracy."""
BLOCKS_PER_MULTIPROCESSOR = 3


def schedule_rows(nest: Nest, form: Form, target: Target) -> tuple[Nest, list[Nest]]:
    """The scheduled nest, and those that finish it if its reductions are cut into shares."""
    row = in_memory_order(form.row, nest)
    others = in_memory_order((axis for axis in nest.axes if axis not in row), nest)
    if form.across:
        return _with_columns(nest, form.across, others, row, target)
    along = not others or contiguous_axis(nest) in row
    layout = _along(nest, row, 8) if along else _across(others, row, target)
    plain = _along(nest, row, 4) if along else layout
    wanted = target.threads * BLOCKS_PER_MULTIPROCESSOR // _groups(volume(others), plain)
    chunks = layout["chunks"]
    shares = max(
        min(wanted, chunks // CHUNKS_PER_SHARE.start), ceil_div(chunks, CHUNKS_PER_SHARE[-1])
    )
    finishing: list[Nest] = []
    if (shares >= 4 or chunks > CHUNKS_PER_SHARE[-1]) and is_terminal(nest):
        layout |= {"chunks": ceil_div(chunks, shares), "resident": 0}
        layout["pieces"] = ceil_div(chunks, layout["chunks"])
        nest, finishing = split(nest, nest.foldings, layout["pieces"])
    elif layout["resident"] and along and _shares_loads(nest, row):
        layout["steps"] = max(1, min(8, _groups(volume(others), layout) // (8 * target.threads)))
    return _scheduled(nest, others, row, layout), finishing


def schedule_finish(nest: Nest, target: Target) -> Nest:
    """A nest whose last axis is one of shares."""
    others, row = in_memory_order(nest.axes[:-1], nest), nest.axes[-1:]
    layout = _across(others, row, target) if others else _along(nest, row, 4)
    return _scheduled(nest, others, row, layout)


def _layout(along: bool, lanes: int, team: int, chunks: int, resident: bool) -> dict[str, int]:
    numbers = {"along": int(along), "lanes": lanes, "team": team, "chunks": chunks}
    return numbers | {"resident": int(resident), "steps": 1, "pieces": 1}


def _groups(rows: int, layout: dict[str, int]) -> int:
    """The blocks that take different rows."""
    lanes = 1 if layout["along"] else layout["lanes"]
    return ceil_div(rows, BLOCK // layout["team"] * lanes * layout["steps"])


def _scheduled(
    nest: Nest, others: Sequence[Var], row: Sequence[Var], layout: dict[str, int]
) -> Nest:
    axes = [*([nest.share] if nest.share else []), *others, *row]
    blocks = _groups(volume(others), layout) * layout["pieces"]
    if nest.share and any(set(node.over) != set(row) for node in nest.foldings):
        blocks = nest.share.extent * layout["pieces"]
    unroll = 4 if len(nest.nodes) <= (8 if layout["resident"] else 60) else 1
    return nest.scheduled(axes, "rows", inner=len(row), **layout, unroll=unroll, blocks=blocks)


def _along(nest: Nest, row: Sequence[Var], most_lanes: int) -> dict[str, int]:
    """Threads and lanes run along the row."""
    length = volume(row)
    is_long = len(row) == 1 and length > 4 * BLOCK * MAX_RESIDENT_CHUNKS
    lanes = 4 if is_long else math.gcd(length, 4)  # so the last vector of a long row may be ragged
    vectors = ceil_div(length, lanes)
    team = power_at_least(vectors)
    if team > WARP:
        team = min(BLOCK, max(WARP, power_at_least(ceil_div(vectors, 3 if lanes == 4 else 4))))
    chunks, kept = ceil_div(vectors, team), _kept_registers(nest, row)
    resident = chunks == 1 or (chunks <= MAX_RESIDENT_CHUNKS and kept * chunks * lanes <= REGISTERS)
    fits = not resident or kept * chunks * 8 <= REGISTERS
    if min(most_lanes, lanes_for(nest, row[-1], divides=not is_long)) >= 8 and fits:
        lanes, team = 8, team // 2
    return _layout(True, lanes, team, chunks, resident)


def _across(others: Sequence[Var], row: Sequence[Var], target: Target) -> dict[str, int]:
    """Threads and lanes run across the rows, as many as fill some sectors, or the GPU."""
    length, rows = volume(row), volume(others)
    lanes = math.gcd(others[-1].extent, 4) if rows >= 4 * WARP else 1
    busy = power_at_least(ceil_div(target.threads * 4 * BLOCK, rows // lanes))
    team = min(busy, power_at_least(length // 8), BLOCK // min(8, power_at_least(rows // lanes)))
    return _layout(False, lanes, team, ceil_div(length, team), False)


def _with_columns(
    nest: Nest, across: Sequence[Reduce], others: Sequence[Var], row: Sequence[Var], target: Target
) -> tuple[Nest, list[Nest]]:
    """Each block takes many rows, so that its share of the reductions across them is cheap."""
    layout, rows = _along(nest, row, 4), volume(others)
    teams = BLOCK // layout["team"]
    has_columns = any(node.axes for node in across)
    blocks = target.threads * (2 if has_columns else 12)  # whole rounds, however many fit at once
    least = max(6, 24 // teams) if has_columns else 1
    steps = max(least, min(ceil_div(rows, teams * blocks), CHUNKS_PER_SHARE[-1]))
    # Where every step is full, no sum needs a mask.
    steps = next((n for n in range(steps, steps * 21 // 20 + 1) if rows % (n * teams) == 0), steps)
    layout["steps"] = min(steps, ceil_div(rows, 2 * teams))
    if all(node.axes.issuperset(row) for node in (*nest.foldings, *nest.stores)):
        # The columns have nothing to do with each other, so they may be dealt out in any way.
        if lanes_for(nest, row[-1]) >= 8 and layout["chunks"] > 1:
            layout |= {"lanes": 8, "chunks": ceil_div(layout["chunks"], 2)}
        slabs = ceil_div(layout["chunks"], 4 if layout["lanes"] < 8 else 2)
        layout |= {"chunks": ceil_div(layout["chunks"], slabs), "pieces": slabs, "resident": 1}
    elif has_columns and teams > 1:
        layout["resident"] = 1  # several teams cannot gather in the same memory
    first, finishing = split(nest, across, max(2, _groups(rows, layout)))
    return _scheduled(first, others, row, layout), finishing


def _shares_loads(nest: Nest, row: Sequence[Var]) -> bool:
    """Whether all rows load some of the same vectors."""
    return any(load.axes and load.axes.issubset(row) for load in nest.loads)


def _kept_registers(nest: Nest, row: Sequence[Var]) -> int:
    """About how many registers a thread needs for each element of a resident row."""
    passes = [each for each in plan_passes(nest.stores, frozenset(row)) if each.roots]
    along = [node for node in nest.nodes if not node.axes.isdisjoint(row)]
    made: dict[Node, int] = {node: -1 for node in along if isinstance(node, Load)}
    last_use: dict[Node, int] = {}
    for number, each in enumerate(passes):
        fresh = [node for node in ancestors(each.roots, made) if not node.axes.isdisjoint(row)]
        made |= dict.fromkeys(fresh, number)
        last_use |= dict.fromkeys([*each.roots, *(arg for x in fresh for arg in x.args)], number)

    def size(node: Node) -> int:
        return ceil_div(node.dtype.bytes, 4)

    fixed = {node for node in along if node.axes.issubset(row) and isinstance(node, Load | Reduce)}
    live = (
        sum(size(x) for x, at in made.items() if x not in fixed and at < n <= last_use.get(x, at))
        for n in range(len(passes))
    )
    return max(live, default=0) + sum(map(size, fixed)) + 2
