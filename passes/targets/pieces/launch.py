"""The one kernel that runs all the members of a `kern.foreach`.

The lowered kernel has two parameters, both constant: the launch operand of each tensor of the
call, and the members' work. So it has the same code for any number of tensors.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Attribute

from ....dialects.index import Index
from ....dialects.types import I64, buffer
from ...lowering import Code
from ...nests import Buffer
from ...nests.foreach import Member
from .lowering import Placed
from .strategy import Pieces


class ForeachLaunch:
    def __init__(self, members: Sequence[Member], strategies: Sequence[Pieces]) -> None:
        self.strategies = strategies
        self.placed: list[Placed] = []
        self.words: list[int] = []
        """The second table."""
        self.tensors = 0
        operands: dict[Buffer, int] = {}
        parameters = [(each, x) for each in members for x in each.kernel.inputs]
        parameters += [(each, x) for each in members for x in each.kernel.outputs]
        for member, parameter in parameters:
            operands[parameter] = self.tensors
            self.tensors += member.length_of(parameter)
        for member, strategy in zip(members, strategies, strict=True):
            self.placed.append(Placed(member, operands, len(self.words)))
            self.words += strategy.table(member)

    @property
    def parameter_types(self) -> list[Attribute]:
        return [buffer(self.tensors, I64), buffer(len(self.words), I64)]

    @property
    def grid(self) -> int:
        return sum(each.grid(placed.member) for each, placed in zip(self.strategies, self.placed))

    def lower(self, code: Code, task: Index) -> None:
        """The members take consecutive ranges of the grid."""
        first = 0
        for strategy, placed in zip(self.strategies, self.placed, strict=True):
            count = strategy.grid(placed.member)
            with code.portion(task, first, count) as own:
                strategy.lower(code, placed, own)
            first += count
