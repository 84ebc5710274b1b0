"""The members of a `kern.foreach`, and the passes that they make over a row."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp, StringAttr

from ...dialects import kern
from ...dialects.base import Ints
from ...dialects.index import Var
from ...dialects.kern.foreach import ELEMENT, LISTS, PIECE, ROW, SIZES, numbers_of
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


def _bytes(walk: Walk) -> int:
    return sum(node.dtype.bytes for node in (*walk.loads, *walk.reloads, *walk.stores))


def members_of(op: kern.ForeachOp) -> list[Member]:
    return [Member.read(each) for each in op.members]


def add_foreach(module: ModuleOp, members: Sequence[Member]) -> str:
    """Adds a `kern.foreach` to a module, and gives its name."""
    taken = {op.properties.get("sym_name") for op in module.ops}
    name = next(x for n in itertools.count() if StringAttr(x := f"foreach_{n}") not in taken)
    op = kern.ForeachOp(name, [each.write(f"member_{n}") for n, each in enumerate(members)])
    block = module.body.block
    assert block.first_op is not None
    block.insert_op_before(op, block.first_op)
    return name
