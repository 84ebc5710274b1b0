"""The members of a `kern.foreach`, the passes that they make over a row, and their tables."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp, StringAttr

from ...dialects import kern
from ...dialects.base import Ints
from ...dialects.diagnostics import CompileError
from ...dialects.index import Var
from ...dialects.kern_foreach import ELEMENT, LISTS, PIECE, ROW, SIZES, numbers_of
from .kernel import Kernel
from .nest import Nest
from .nodes import Buffer, Load, Node, Reduce, Store, ancestors


@dataclass
class Walk:
    """One pass over a row. `reloads` are earlier stores, whose values it reads back."""

    stores: list[Store] = field(default_factory=list[Store])
    reductions: list[Reduce] = field(default_factory=list[Reduce])
    reloads: list[Store] = field(default_factory=list[Store])
    loads: list[Load] = field(default_factory=list[Load])

    @property
    def roots(self) -> list[Node]:
        return [node.args[0] for node in (*self.stores, *self.reductions)]


@dataclass(frozen=True)
class Member:
    """A kernel of one nest, in which each of `lists` stands for one tensor in each row."""

    kernel: Kernel
    sizes: tuple[int, ...]
    lists: frozenset[Buffer]

    @staticmethod
    def around(nest: Nest, sizes: Sequence[int], lists: frozenset[Buffer]) -> Member:
        inputs = list(dict.fromkeys(load.buffer for load in nest.loads))
        kernel = Kernel(inputs, [store.buffer for store in nest.stores], [nest])
        return Member(kernel, tuple(sizes), lists.intersection(kernel.buffers))

    @staticmethod
    def read(op: kern.KernelOp) -> Member:
        kernel = Kernel.read(op)
        lists = frozenset(kernel.buffers[position] for position in numbers_of(op, LISTS))
        return Member(kernel, numbers_of(op, SIZES), lists)

    def write(self, name: str) -> kern.KernelOp:
        op = self.kernel.write(name)
        op.attributes[SIZES] = Ints(self.sizes)
        buffers = enumerate(self.kernel.buffers)
        op.attributes[LISTS] = Ints.of(n for n, buffer in buffers if buffer in self.lists)
        return op

    @property
    def nest(self) -> Nest:
        return self.kernel.nests[0]

    @property
    def row(self) -> Var:
        return Var(ROW, len(self.sizes))

    @property
    def element(self) -> Var:
        return self._axis(ELEMENT)

    @property
    def piece(self) -> Var:
        return self._axis(PIECE)

    def _axis(self, name: str) -> Var:
        return next((axis for axis in self.nest.axes if axis.name == name), Var(name, 1))

    def length_of(self, buffer: Buffer) -> int:
        """How many tensors of a call a parameter stands for."""
        return len(self.sizes) if buffer in self.lists else 1

    @property
    def row_stores(self) -> list[Store]:
        """Those of one number for a row or a piece."""
        return [store for store in self.nest.stores if self.element not in store.axes]

    @cached_property
    def depths(self) -> dict[Node, int]:
        """For each node, how many passes must be complete before it is known."""
        found: dict[Node, int] = {}
        for node in self.nest.nodes:
            before = max((found[arg] for arg in node.args), default=0)
            found[node] = before + (isinstance(node, Reduce) and self.element in node.over)
        return found

    @cached_property
    def walks(self) -> list[Walk]:
        """The passes. Nothing is stored for a later one: it computes again what it needs.

        The results are stored as early as can be if that moves fewer bytes, as when later passes
        can read them back in the place of several inputs. Otherwise all wait for the last pass.
        """
        plans = self._walks(early=False), self._walks(early=True)
        return min(plans, key=lambda walks: sum(map(_bytes, walks)))

    def _walks(self, early: bool) -> list[Walk]:
        depths, element = self.depths, self.element
        stores = [store for store in self.nest.stores if element in store.axes]
        reductions = [node for node in self.nest.of_type(Reduce) if element in node.over]
        count = max([depths[x] + 1 for x in stores] + [depths[x] for x in reductions], default=0)
        walks = [Walk() for _ in range(count)]
        for store in stores:
            walks[depths[store] if early else -1].stores.append(store)
        for node in reductions:
            walks[depths[node] - 1].reductions.append(node)
        stored: dict[Node, Store] = {}
        for walk in walks:
            nodes = ancestors(walk.roots, {*stored, *reductions})
            read = {*walk.roots, *(arg for node in nodes for arg in node.args)}
            walk.loads = [x for x in nodes if isinstance(x, Load) and element in x.axes]
            walk.reloads = [store for value, store in stored.items() if value in read]
            stored |= {store.value: store for store in walk.stores}
        return walks

    @property
    def chunk(self) -> int:
        """The elements of a piece, once it is scheduled."""
        assert self.nest.schedule is not None
        return self.nest.schedule["chunk"]

    @property
    def tasks(self) -> int:
        assert self.nest.schedule is not None
        return self.nest.schedule["tasks"]

    @cached_property
    def work(self) -> Work:
        """The longest rows come first, so that short ones even out the end."""
        rows, firsts, costs = list[int](), [0] * len(self.sizes), list[int]()
        for row in sorted(range(len(self.sizes)), key=lambda row: -self.sizes[row]):
            firsts[row] = len(rows)
            for start in range(0, self.sizes[row], self.chunk):
                rows.append(row)
                costs.append(min(self.chunk, self.sizes[row] - start) + _PIECE_COST)
        starts = [] if self.tasks >= len(rows) else list(_even_cuts(costs, self.tasks))
        return Work(list(self.sizes), firsts, rows, starts)


_PIECE_COST = 128
"""What it takes to start on a piece, in elements."""


def _even_cuts(costs: Sequence[int], tasks: int) -> Iterator[int]:
    """Where each task starts, and the last one ends. Each takes its share of what is left."""
    position, left = 0, sum(costs)
    for later in reversed(range(tasks)):
        yield position
        goal = left * later // (later + 1)
        while left > goal and position < len(costs) - later:
            left, position = left - costs[position], position + 1
    yield len(costs)


def _bytes(walk: Walk) -> int:
    return sum(node.dtype.bytes for node in (*walk.loads, *walk.reloads, *walk.stores))


@dataclass(frozen=True)
class Work:
    """How a member's rows are cut. Its lists follow one another in the launch's second table."""

    sizes: list[int]
    firsts: list[int]
    """For each row, its first piece."""
    rows: list[int]
    """For each piece, its row."""
    starts: list[int]
    """For each task and one more, its first piece. Empty if each task takes one."""

    @property
    def words(self) -> list[int]:
        return self.sizes + self.firsts + self.rows + self.starts


def members_of(op: kern.ForeachOp) -> list[Member]:
    return [Member.read(each) for each in op.members]


def scheduled_members(op: kern.ForeachOp) -> list[Member]:
    members = members_of(op)
    for each in members:
        numbers = each.nest.schedule.numbers if each.nest.schedule else {}
        if any(numbers.get(name, 0) < 1 for name in ("chunk", "lanes", "tasks")):
            raise CompileError(op, "the kernel has no schedule", hint="run 'schedule' first")
    return members


def work_of(op: kern.ForeachOp) -> array[int]:
    return array("q", (word for each in scheduled_members(op) for word in each.work.words))


def add_foreach(module: ModuleOp, members: Sequence[Member]) -> str:
    """Adds a `kern.foreach` to a module, and gives its name."""
    taken = {op.properties.get("sym_name") for op in module.ops}
    name = next(x for n in itertools.count() if StringAttr(x := f"foreach_{n}") not in taken)
    op = kern.ForeachOp(name, [each.write(f"member_{n}") for n, each in enumerate(members)])
    block = module.body.block
    assert block.first_op is not None
    block.insert_op_before(op, block.first_op)
    return name
