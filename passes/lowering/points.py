"""The nodes of a nest as code, at one point of its axes. An axis may be bound to a vector."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from xdsl.ir import SSAValue

from ...dialects.index import Index, Var
from ...dialects.registers import held, lanes_of
from ...dialects.types import BOOL, I64
from ..nests import (
    Addressed,
    Apply,
    Buffer,
    Check,
    Const,
    Load,
    Node,
    Position,
    Store,
    ancestors,
)
from . import runs
from .code import Code


class Point:
    """Evaluates nodes on demand, each once. Reductions and dots must be put into `known` first.

    Where `mask` is not set, the point is outside the nest: it touches no memory and never fails.
    What a point has evaluated belongs to the scope that was open then, so make an inner point
    with `at` for each loop or conditional.
    """

    def __init__(
        self,
        code: Code,
        memory: Mapping[Buffer, SSAValue],
        indices: Mapping[Var, Index] | None = None,
        mask: SSAValue | None = None,
        known: Mapping[Node, SSAValue] | None = None,
    ) -> None:
        self.code, self.memory, self.mask = code, memory, mask
        self.indices: dict[Var, Index] = dict(indices or {})
        self.known: dict[Node, SSAValue] = dict(known or {})

    def at(
        self,
        indices: Mapping[Var, Index],
        mask: SSAValue | None = None,
        known: Mapping[Node, SSAValue] | None = None,
    ) -> Point:
        """A point with more axes bound, which starts from what this one has evaluated."""
        mask = self.code.both(self.mask, mask)
        return Point(
            self.code,
            self.memory,
            {**self.indices, **indices},
            mask,
            {**self.known, **(known or {})},
        )

    def value(self, node: Node) -> SSAValue:
        return self.values([node])[0]

    def values(self, nodes: Sequence[Node]) -> list[SSAValue]:
        for node in ancestors(nodes, self.known):
            self._evaluate(node)
        return [self.known[node] for node in nodes]

    def hoist(self, nodes: Iterable[Node]) -> None:
        """Evaluates all that `nodes` need and that varies only along the axes bound so far."""
        for node in ancestors(nodes, self.known):
            is_ready = all(arg in self.known for arg in node.args)
            is_plain = isinstance(node, Apply | Const | Check | Position | Load)
            if is_plain and is_ready and node.axes <= self.indices.keys():
                self._evaluate(node)

    def offset(self, node: Addressed) -> Index:
        """The address of a load or store."""
        self.values([symbol.check for symbol in node.symbols])
        return node.offset.substitute(self.indices)

    def guard(self, node: Addressed) -> SSAValue | None:
        """The mask under which a load or store happens."""
        self.values([symbol.check for symbol in node.symbols])
        guards = (guard.substitute(self.indices) for guard in node.access.guards)
        return self.code.both(self._mask_of(node), self.code.holds(guards))

    def store(self, stores: Sequence[Store]) -> None:
        """Does all the loads that the stores need, and then the stores."""
        code = self.code
        self.values([arg for store in stores for arg in store.args])
        pairs = {} if code.narrow else self._interleaved(stores)
        for store in stores:
            code.location = store.location or code.location
            if store in pairs.values():
                continue
            memory, offset, mask = self.memory[store.buffer], self.offset(store), self.guard(store)
            value = self.known[store.value]
            if store in pairs:
                odds = self.known[pairs[store].value]
                runs.store_interleaved(code, value, odds, memory, offset, mask)
                continue
            if store.kind:
                value = code.apply(
                    store.kind, store.dtype, code.load(memory, offset, mask=mask), value
                )
            runs.store(code, value, memory, offset, mask)

    def _interleaved(self, stores: Sequence[Store]) -> dict[Store, Store]:
        """For a store of every other element, as in a stack of two, that of those in between."""
        plain = [x for x in stores if not (x.kind or x.symbols or x.access.guards)]
        return {
            even: odd
            for even in (plain if len(plain) > 1 else ())
            if even.dtype is not BOOL and runs.skips_one(self.code, self.offset(even))
            for odd in plain
            if odd.buffer is even.buffer and odd.offset == even.offset + 1
            if sum(each.buffer is even.buffer for each in stores) == 2
        }

    def _mask_of(self, node: Node) -> SSAValue | None:
        """The point's mask, unless that only tells lanes apart and the node is the same in all."""
        if self.mask is None or lanes_of(self.mask) == 1:
            return self.mask
        varies = any(self.code.lanes_in(self.indices[axis]) > 1 for axis in node.axes)
        return self.mask if varies else self._any_lane()

    def _any_lane(self) -> SSAValue | None:
        """On a GPU a whole vector may lie outside the nest; on a CPU its first lane never does."""
        assert self.mask is not None
        return self.code.any(self.mask) if self.code.narrow else None

    def _evaluate(self, node: Node) -> None:
        code = self.code
        code.location = node.location or code.location
        match node:
            case Apply():
                args = [self.known[arg] for arg in node.args]
                value = code.apply(node.op.MNEMONIC, node.args[-1].dtype, *args, to=node.dtype)
            case Const():
                value = code.constant(node.value, node.dtype)
            case Load():
                value = runs.load(
                    code, self.memory[node.buffer], self.offset(node), self.guard(node)
                )
            case Check():
                (input,) = node.args
                mask = self._mask_of(node)
                index = code.check(self.known[input], input.dtype, node.extent, node.mode, mask)
                self.indices[node.symbol] = index
                value = code.index(index, I64)
            case Position() if node.dtype is BOOL:
                guards = (guard.substitute(self.indices) for guard in node.access.guards)
                value = code.holds(guards) or code.constant(1, BOOL)
            case Position():
                value = code.index(self.offset(node), held(node.dtype))
            case _:
                raise AssertionError(f"the lowering must give the value of a {type(node).__name__}")
        self.known[node] = value
