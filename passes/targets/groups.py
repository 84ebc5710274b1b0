"""What the strategies for a grouped matmul share: finding a group's rows, and entering it."""

from __future__ import annotations

from ...dialects.index import Guard, Index
from ...dialects.types import I64
from ..lowering.points import Point
from ..nests import volume
from ..nests.ragged import Grouped


def rows_of(point: Point, grouped: Grouped, group: Index) -> tuple[Index, Index]:
    """A group's first row and its number of rows. One past the last group has the rows left over.

    They lie inside the operands whatever the ends are, as they may be in IR that is edited.
    """
    code, g, rows = point.code, grouped.g, grouped.m.extent

    def end_of(number: Index) -> Index:
        is_group = code.holds([Guard(0, number, g.extent)])
        end = point.at({g: number}, is_group).value(grouped.end)
        end = code.select(code.below(number, g.extent), end, code.index(rows, I64))
        end = code.select(code.below(-1, number), end, code.constant(0, I64))
        return code.check(end, I64, rows + 1, "clamp")

    first = end_of(group - 1)
    count = code.index(code.maximum(end_of(group) - first, 0))
    return first, code.variable(count, volume([grouped.m]) + 1)


def enter(point: Point, grouped: Grouped, group: Index, first: Index, count: Index) -> None:
    """Makes `grouped.one_group()` stand for this group, at the batch's `point`."""
    values = [*(point.indices[axis] for axis in grouped.batch), group, first, count]
    for dim, value in zip(grouped.dims, values, strict=True):
        point.code.bind_dim(dim, value)
