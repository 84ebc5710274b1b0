"""How the attention strategies of both targets read a block mask."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from xdsl.ir import SSAValue

from ...dialects.index import Index, Var
from ...dialects.types import BOOL
from ..lowering.points import Point
from ..nests.attention import Blocks


def is_live(point: Point, blocks: Blocks, spans: Mapping[Var, tuple[Index, int]]) -> SSAValue:
    """Whether a rectangle of scores meets a tile that matters.

    `spans` has its start and size along i and j. A start is a multiple of its size.
    """
    code, tile, corners = point.code, blocks.tile, list[list[Index]]()
    for axis, (start, size) in spans.items():
        straddles = tile % size and size % tile
        offsets = [*range(0, size, tile), *([size - 1] if straddles else [])]
        corners.append([code.minimum(start + n, axis.extent - 1) // tile * tile for n in offsets])
    first, *others = (
        point.at(dict(zip(spans, corner, strict=True))).value(blocks.live)
        for corner in itertools.product(*corners)
    )
    for other in others:
        first = code.apply("or", BOOL, first, other)
    return first
