"""Chooses and checks the pieces of a `kern.foreach`, each of whose rows is one tensor.

A piece that is a whole row goes through all its passes at once, while it is in the cache. Rows in
several pieces take one launch for each pass. Each piece leaves its part of a reduction in scratch
memory, and in the next launch each piece of that row adds the parts up again, in one order:

    r = sum(f(x[i]) over i)          partial[piece] = sum(f(x[i]) over the i of the piece)
    y[i] = g(x[i], r)          ->    y[i] = g(x[i], sum(partial[piece] over the row's pieces))
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self, cast

from ....dialects.base import require
from ....dialects.index import Index, Var
from ....dialects.kern.foreach import PIECE
from ....dialects.target import Target
from ...nests import Buffer, Dataflow, Nest, Node, Reduce, Store, ancestors
from ...nests.foreach import Member, Walk
from ...rounding import power_at_least
from ..fields import PowerOfTwo
from ..strategy import Strategy
from .lowering import Placed
from .work import Work, count_pieces

MAX_PIECES = 4096
"""Of one row. Each piece reads the partial results of all the others, which is quadratic."""


@dataclass(frozen=True)
class Pieces(Strategy, ABC):
    """The four methods are those of `NestStrategy`, for a member in the place of a nest."""

    name = "pieces"
    example = "bl.foreach(lambda x: x * 2 + 1, [f32[100000], f32[300, 7]])"
    chunks: ClassVar[range]
    """The least and the most elements of a piece."""
    pieces_per_thread: ClassVar[int]
    """How many to aim at for each thread or multiprocessor."""
    is_cooperative: ClassVar[bool] = False
    """Whether its tasks wait for one another, and so need a launch of their own."""

    chunk: int
    """Elements of a piece. A tensor's last piece may be shorter."""
    lanes: Annotated[int, PowerOfTwo(1, 64)]
    """Elements of a vector."""
    tasks: int
    """Tasks that share the pieces, in runs of about equal cost."""

    @classmethod
    def choose(cls, member: Member, total: int, target: Target) -> list[Member] | None:
        """For every member of a `kern.foreach`.

        Gives what the member does in each launch. `total` counts the elements of all members.
        """
        longest, wanted = max(member.sizes), total // (target.threads * cls.pieces_per_thread)
        chunk = min(max(power_at_least(wanted), cls.chunks.start), cls.chunks[-1])
        stages = [member]
        if member.nest.foldings:
            chunk = max(chunk, power_at_least(longest // MAX_PIECES))
            if longest <= chunk or cls.keeps_rows_whole(longest, total, target):
                chunk = max(longest, chunk)
            else:
                stages = _by_pass(member, chunk)
        return [cls.for_chunk(each, chunk, total, target).apply(each) for each in stages]

    @classmethod
    def keeps_rows_whole(cls, longest: int, total: int, target: Target) -> bool:
        """Whether a long row with reductions should stay one piece, and so need only one launch."""
        return False

    @classmethod
    @abstractmethod
    def for_chunk(cls, member: Member, chunk: int, total: int, target: Target) -> Self:
        """The schedule with pieces of this size."""

    def verify(self, member: Member, target: Target) -> None:
        pieces = count_pieces(member.sizes, self.chunk)
        require(self.tasks <= pieces, f"there are more tasks than the {pieces} pieces")
        if (shares := member.piece.extent) > 1:
            require(pieces == shares, f"chunk must cut the rows into {shares} pieces")
        elif member.nest.foldings:
            require(pieces == len(member.sizes), "chunk must hold a whole row, for its reductions")

    def grid(self, member: Member) -> int:
        return self.tasks

    def work(self, member: Member) -> Work:
        return Work.of(member.sizes, self.chunk, self.tasks)

    def table(self, member: Member) -> list[int]:
        """The member's part of the launch's second table."""
        return self.work(member).words

    @abstractmethod
    def lower(self, code: Any, placed: Placed, task: Index) -> None: ...

    def apply(self, member: Member) -> Member:
        nest = replace(member.nest, schedule=self.schedule)
        return replace(
            member, kernel=replace(member.kernel, nests=[nest], reuses=_reusable(member))
        )


def _by_pass(member: Member, chunk: int) -> list[Member]:
    """One member for each pass over the rows, as at the top of this module."""
    piece, element = Var(PIECE, count_pieces(member.sizes, chunk)), member.element
    walks = list(member.walks)
    if any(member.depths[store] == len(walks) for store in member.row_stores):
        walks.append(Walk())
    flow, totals, stages = Dataflow(), dict[Node, Node](), list[Member]()
    for walk in walks:
        given = totals | {x.value: flow.load(x.buffer, element.index) for x in walk.reloads}
        own = walk.stores + (member.row_stores if walk is walks[-1] else [])
        copies = flow.copy(ancestors([*own, *walk.reductions], given), {}, given=given)
        stores = [cast(Store, copies[store]) for store in own]
        for node in walk.reductions:
            partials, flow.location = Buffer(piece.extent, node.dtype), node.location
            stores.append(
                flow.store(partials, piece.index, cast(Reduce, copies[node]).shared(piece))
            )
            totals[node] = flow.add(Reduce(node.kind, flow.load(partials, piece.index), (piece,)))
        nest = Nest((member.row, piece, element), tuple(stores))
        stages.append(Member.around(nest, member.sizes, member.lists))
    return stages


def _reusable(member: Member) -> list[tuple[Buffer, Buffer]]:
    """A result may take the place of any input of its type that no later pass reads."""
    last = {x.buffer: n for n, walk in enumerate(member.walks) for x in walk.loads}
    return [
        (store.buffer, input)
        for number, walk in enumerate(member.walks)
        for store in walk.stores
        for input in member.kernel.inputs
        if input.dtype is store.dtype
        and input in member.lists
        and last.get(input, number + 1) <= number
    ]
