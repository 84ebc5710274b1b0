"""The planner's picture of a program: places that hold values, and steps that use places."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects.kern import CallOp
from ...dialects.sizes import bound
from ...dialects.ten import ConstantOp, ExchangeOp
from ...dialects.types import DType


@dataclass(eq=False)
class Place:
    """Memory that holds one value after another. It is in the arena, unless `where` is set."""

    count: int  # a `Size` if it varies
    dtype: DType
    depth: int  # the number of loops and branches around the block that owns it
    value: SSAValue  # the first that it holds, which names it for people
    where: Argument | Result | ConstantOp | Part | Alternate | Same | None = None
    writable: bool = True
    fixed: bool = False  # other places are defined by it, so it must stay in the arena
    busy_until: int = -1  # the last op of its block that needs what it holds now

    @property
    def nbytes(self) -> int:
        """The most that it holds in any call."""
        return bound(self.count) * self.dtype.bytes

    @property
    def real_bytes(self) -> int:
        return self.count * self.dtype.bytes

    @property
    def is_plain(self) -> bool:
        return self.where is None and self.writable


class Argument(NamedTuple):
    position: int


class Result(NamedTuple):
    position: int


class Part(NamedTuple):
    """Starts at `offset` in `whole`, plus `step` for each iteration of the place's own loop."""

    whole: Place
    offset: int
    step: int = 0


class Alternate(NamedTuple):
    """By the parity of the iteration of the place's own loop."""

    even: Place
    odd: Place


class Same(NamedTuple):
    """A place of the enclosing block, as a body sees it."""

    outer: Place


class Launch(NamedTuple):
    op: CallOp
    inputs: list[Place]
    outputs: list[Place]


class Copy(NamedTuple):
    op: Operation
    source: Place
    destination: Place


class Send(NamedTuple):
    op: ExchangeOp
    source: Place
    destination: Place


class Wait(NamedTuple):
    op: ExchangeOp
    source: Place
    destination: Place


class Loop(NamedTuple):
    """Runs `body` while `condition` holds, or without one `limit` times. Then it runs `after`."""

    op: Operation
    limit: int | None
    condition: Place | None
    body: list[Step]
    after: list[Step]


class Switch(NamedTuple):
    op: Operation
    selector: Place
    branches: list[list[Step]]


Step = Launch | Copy | Send | Wait | Loop | Switch
