"""The order of a block's steps, and liveness: the first and the last use of each value.

The order that `fuse` left is kept, since `remat` chose it. Only updates and exchanges move.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.kern import CallOp
from ...dialects.ten import ConstantOp, ExchangeOp, ReshapeOp
from ...dialects.types import bytes_of

PREFETCH_STEPS = 8
"""The most steps by which a gather of weights precedes its place: about one layer's kernels."""
PREFETCH_ROOM = 2.5
"""Room for the gathers under way, in the largest one's bytes: for two, and small ones between."""


class Order:
    """The ops of a block that do work, with every value named by its root: reshapes are free."""

    def __init__(self, block: Block) -> None:
        assert block.last_op is not None
        self._roots: dict[SSAValue, SSAValue] = {}
        self.constants: list[ConstantOp] = []
        self.ops: list[Operation] = []
        for op in block.ops:
            if isinstance(op, ReshapeOp):
                self._roots[op.results[0]] = self.root(op.operands[0])
            elif isinstance(op, ConstantOp):
                self.constants.append(op)
            elif op is not block.last_op:
                self.ops.append(op)
        self.yielded = [self.root(value) for value in block.last_op.operands]

    def root(self, value: SSAValue) -> SSAValue:
        return self._roots.get(value, value)

    def operands(self, op: Operation) -> list[SSAValue]:
        return [self._roots.get(value, value) for value in op.operands]

    def uses(self) -> tuple[dict[SSAValue, int], dict[SSAValue, int]]:
        """The position of the first and of the last op that uses each value."""
        first: dict[SSAValue, int] = {}
        last: dict[SSAValue, int] = {}
        for position, op in enumerate(self.ops):
            for value in self.operands(op):
                first.setdefault(value, position)
                last[value] = position
        return first, last

    def delay_updates(self, replaces: Mapping[SSAValue, SSAValue]) -> None:
        """Moves an op whose result replaces an argument to after the argument's last reader.

        It can then write in place, where a copy would otherwise be needed.
        """
        first, last = self.uses()
        keys: dict[Operation, float] = {}
        for position, op in enumerate(self.ops):
            limit = min((first.get(each, len(self.ops)) for each in op.results), default=position)
            readers = (last.get(replaces[each], -1) for each in op.results if each in replaces)
            after = max((reader for reader in readers if position < reader < limit), default=None)
            keys[op] = position if after is None else after + 0.5
        self.ops.sort(key=keys.__getitem__)

    def hasten_exchanges(self) -> None:
        """Starts each exchange as soon as its input is made, so that later kernels overlap it.

        The inputs of the gathers of weights are there from the start, so those are only prefetched.
        """
        keys: dict[Operation | Block, float] = {}
        latest = -1.0  # exchanges keep their order, which all ranks share
        for position, op in enumerate(self.ops):
            keys[op] = position
            if isinstance(op, ExchangeOp) and not op.repeatable:
                latest = keys[op] = max(latest, keys.get(self.root(op.input).owner, -1))
        self.ops.sort(key=keys.__getitem__)
        self._prefetch()

    def _prefetch(self) -> None:
        """Starts gathers a few steps early, with a bound on the bytes of those under way."""
        gathers = [op for op in self.ops if isinstance(op, ExchangeOp) and op.repeatable]
        if not gathers:
            return
        keys: dict[Operation | Block, float] = {op: at for at, op in enumerate(self.ops)}
        ready = lambda op: max((keys.get(x.owner, -1) for x in self.operands(op)), default=-1)
        first_use, _ = self.uses()
        room = PREFETCH_ROOM * max(bytes_of(op.result) for op in gathers)
        under_way: deque[ExchangeOp] = deque()
        start = -1.0  # they keep their order
        for op in gathers:
            under_way.append(op)
            room -= bytes_of(op.result)
            while room < 0:
                done = under_way.popleft().result
                room += bytes_of(done)
                start = max(start, first_use.get(done, -1))
            start = min(max(start, keys[op] - PREFETCH_STEPS), keys[op])
            # The kernel that casts the share to the wire type goes along.
            if isinstance(maker := self.root(op.input).owner, CallOp):
                keys[maker] = min(keys[maker], max(start, ready(maker)))
            start = keys[op] = max(start, ready(op))
        self.ops.sort(key=keys.__getitem__)
