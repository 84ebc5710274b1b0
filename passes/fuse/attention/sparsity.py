"""Block sparsity: finds the tiles of the scores in which every weight is exactly 0.

A mask of -inf that depends only on i - j, such as a sliding window, is a *band*, known at compile
time. For any other, an ordinary nest stores each tile's largest `ceiling`: the *block mask*.

A finite fill has no weight only beside a much larger score. So each row gets a *floor*, a score
that it really has: its peak in the gradient, and before that its score at one key that no mask
rules out. A tile is skipped if its ceiling is at most min(2 * floor, LOW) for each of its rows.
The weights there are then at most exp(LOW / 2) = 0, and a row that is wholly masked keeps them all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....dialects import ten
from ....dialects.index import ZERO, Guard, Index, Var, flatten, row_major
from ....dialects.sizes import bound, lowest
from ....dialects.types import dtype_of
from ...nests import Buffer, Load, Nest, Node, ancestors, volume
from ...nests.attention import MOST_TILES
from ...nests.diagonals import Diagonals
from ...rounding import ceil_div, power_at_least
from ..elements import Guards, Indices, narrowest
from ..nest_builder import NestBuilder, indices_of
from .ceiling import LOW, Ceiling, ceiling_of
from .region import Scores

TILE = {"cpu": 32, "cuda": 64}
"""The side of a tile: that of the target's blocks of queries."""
BAND_TILE = 32
"""For a band nothing is stored per tile, so it can follow the edge closely."""
FEWEST_TILES = 4
"""With fewer along the keys, skipping saves less than the launches of a block mask cost."""


class _Table(NamedTuple):
    """A stored node. Of the indices at which it is read, it has those at `positions`."""

    buffer: Buffer
    positions: Sequence[int]
    shape: tuple[int, ...]

    def at(self, b: NestBuilder, indices: Sequence[Index], guards: Guards = ()) -> Node:
        offset = flatten([indices[n] for n in self.positions], self.shape)
        return b.load(self.buffer, offset, guards)


class Sparsity:
    """For the nest of `op`, whose scores have the axes `axes`. `nests` must run before it."""

    def __init__(self, b: NestBuilder, op: ten.Attending, axes: Sequence[Var]) -> None:
        self.b, self.op, self.dtype = b, op, dtype_of(op.operands[0]).accumulator
        (*self.batch, self.queries, self.keys), (i, j) = op.score_shape, axes[-2:]
        self.tile = power_at_least(ceil_div(max(i.high, j.high) + 1, MOST_TILES))
        self.fewest_keys = FEWEST_TILES * TILE[b.target.kind]
        self.nests: list[Nest] = []
        self.band = (0, i.high + 1) if op.causal else None
        self.live: Node | None = None
        # A row's floor is its score at one key, so there must be one.
        self.has_many_keys = bound(self.keys) >= self.fewest_keys and lowest(self.keys) > 0
        if op.score_region is None or not (ceiling := self._ceiling(indices_of(axes))).masks:
            return
        diagonals = Diagonals(ceiling.node, i, j)
        values = diagonals.values
        self.tile = max(self.tile, TILE[b.target.kind] if values is None else BAND_TILE)
        tiles = (*indices_of(axes[:-2]), i.index // self.tile, j.index // self.tile)
        if values is not None:
            self._use_band(diagonals.differences, values, tiles)
        elif self.has_many_keys:
            self._use_block_mask(ceiling, tiles)

    def _use_band(self, gaps: np.ndarray, ceilings: np.ndarray, tiles: Indices) -> None:
        b = self.b
        if self.op.causal:
            ceilings = np.where(gaps >= 0, ceilings, -np.inf)
        self.band = _hull(gaps[ceilings != -np.inf]) if (ceilings == -np.inf).any() else None
        if (inner := _hull(open := gaps[~(ceilings <= LOW)])) is None or not self.has_many_keys:
            return
        fill = ceilings[(gaps < inner[0]) | (gaps >= inner[1])].max(initial=-np.inf)
        if fill == -np.inf:
            return
        corners = (tiles[-2] - tiles[-1]) * self.tile
        meets = b.within([Guard(inner[0] - self.tile + 1, corners, inner[1] + self.tile - 1)])
        limit = self._limits(int(open[np.abs(open).argmin()])).at(b, tiles)
        self.live = b.apply("or", meets, self._exceeds(b.const(float(fill), self.dtype), limit))

    def _use_block_mask(self, ceiling: Ceiling, tiles: Indices) -> None:
        b = self.b
        batch = b.axes(self.batch)
        row_tile, row, i, row_guards = self._tiled(self.queries)
        key_tile, key, j, key_guards = self._tiled(self.keys)
        node = self._ceiling((*indices_of(batch), i, j), row_guards + key_guards).node
        over = [axis for axis in (row, key) if axis in node.axes]
        inside = b.within((*row_guards * (row in over), *key_guards * (key in over)))
        node = b.apply("select", inside, node, b.const(-math.inf, self.dtype))
        mask = self._stored(b.fold("max", node, over), (*batch, row_tile, key_tile), over)
        if ceiling.has_finite_fill:
            limit = self._limits(None).at(b, tiles)
        else:
            limit = b.const(-math.inf, self.dtype)
        self.live = self._exceeds(mask.at(b, tiles), limit)

    def _exceeds(self, ceiling: Node, limit: Node) -> Node:
        """Also true for a NaN, which must reach the result."""
        return self.b.apply("not", self.b.apply("le", ceiling, limit))

    def _ceiling(self, at: Indices, guards: Guards = ()) -> Ceiling:
        b, batch = self.b, {axis for index in at[:-2] for axis in index.variables}
        product = b.load(Buffer(1, self.dtype), ZERO)  # it stands for any number

        def may_mask(load: Load) -> bool:
            """To search an array that only one matrix reads would double the traffic."""
            is_shared = not batch or not batch <= load.axes
            is_small = not all(load.axes & index.variables for index in at[-2:])
            return bool(load.axes - batch) and not load.symbols and (is_shared or is_small)

        return ceiling_of(b, Scores(b, self.op, at, guards).output(0, product), product, may_mask)

    def _limits(self, gap: int | None) -> _Table:
        """For each tile of rows, the largest ceiling that can be skipped.

        `gap` is an i - j that no mask rules out, if one is known.
        """
        b, is_forward = self.b, isinstance(self.op, ten.AttentionOp)
        floors = self._floors(gap) if is_forward else None
        batch, (tile, row, i, guards) = b.axes(self.batch), self._tiled(self.queries)
        at = (*indices_of(batch), i)
        floor = floors.at(b, at, guards) if floors else b.element(self.op.tensors[4], at, guards)
        low = b.const(LOW, self.dtype)
        limit = b.apply("min", b.apply("add", floor, floor), low)
        limit = b.apply("select", b.within(guards), limit, low)
        return self._stored(b.fold("min", limit, [row]), (*batch, tile), [row])

    def _floors(self, gap: int | None) -> _Table:
        b, op = self.b, self.op
        open_keys = self._first_open_keys() if gap is None else None
        *axes, d = b.axes([*self.batch, self.queries, op.widths[0]])
        *batch, i = indices_of(axes)
        if open_keys:
            key = open_keys.at(b, (*batch, i))
        else:
            key = b.position(i - (gap or 0), narrowest(i - (gap or 0)))
        j = b.checked(key, self.keys, "clamp")
        q, k = (
            b.cast(b.element(x, (*batch, row, d.index)), self.dtype)
            for x, row in zip(op.operands, (i, j))
        )
        product = b.fold("add", b.apply("mul", q, k), [d])
        scores = Scores(b, op, (*batch, i, j))
        score = scores.output(0, b.apply("mul", product, b.const(op.scale.data, self.dtype)))
        return self._stored(
            scores.causal(score), axes, [d] if product in ancestors([score]) else []
        )

    def _first_open_keys(self) -> _Table:
        b = self.b
        *axes, j = b.axes([*self.batch, self.queries, self.keys])
        ceiling = self._ceiling(indices_of((*axes, j))).node
        key = b.position(j.index, narrowest(j.index))
        is_open = self._exceeds(ceiling, b.const(LOW, self.dtype))
        first = b.fold("min", b.apply("select", is_open, key, b.const(j.high, key.dtype)), [j])
        return self._stored(first, axes, [j])

    def _tiled(self, extent: int) -> tuple[Var, Var, Index, Guards]:
        """An axis as tiles and their elements; its index; and the guard of a ragged last tile."""
        size = min(self.tile, bound(extent))
        tile, inner = self.b.axes([ceil_div(extent, size), size])
        index = tile.index * size + inner.index
        return tile, inner, index, (Guard(0, index, extent),) if extent % size else ()

    def _stored(self, node: Node, axes: Sequence[Var], over: Sequence[Var]) -> _Table:
        """Adds a nest that stores `node` along those of `axes` that it varies along."""
        positions = [n for n, axis in enumerate(axes) if axis in node.axes]
        kept = [axes[n] for n in positions]
        buffer = Buffer(volume(kept), node.dtype)
        store = self.b.store(buffer, row_major(kept), node)
        self.nests.append(self.b.nest_around(store, (*kept, *over)))
        return _Table(buffer, positions, tuple(axis.extent for axis in kept))


def _hull(gaps: np.ndarray) -> tuple[int, int] | None:
    """The band around some diagonals, which are in ascending order."""
    return (int(gaps[0]), int(gaps[-1]) + 1) if gaps.size else None
