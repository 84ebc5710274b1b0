"""Attention's score region as nodes of a nest.

Its indices are i64, but vectors of i32 hold twice as many. So an integer is computed in i32
wherever its range is known to fit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import UnknownLoc
from xdsl.ir import SSAValue

from ....dialects import ten
from ....dialects.index import Guard, Index, bounds
from ....dialects.sizes import surely
from ....dialects.types import I32, I64, dtype_of, shape_of
from ...editing import ancestors
from ...nests import Const, Node
from ..elements import Elements, Guards, Indices, fits
from ..rules.indexing import safe_index

Range = tuple[int, int]
"""Inclusive."""


class Scores:
    """The region of `op` at the indices `at`, which are in range where the `guards` hold."""

    def __init__(self, flow: Elements, op: ten.Attending, at: Indices, guards: Guards = ()) -> None:
        self.flow, self.op, self.region, self.at, self.guards = (
            flow,
            op,
            op.score_region,
            at,
            guards,
        )
        self.nodes: dict[SSAValue, Node] = {}
        self.ranges: dict[SSAValue, Range] = {}
        """Of the integers whose nodes are i32."""
        self.affine = self.region.affine_values(at) if self.region else {}
        self.arrays = dict(zip(self.region.parameters, op.arrays)) if self.region else {}
        for value, index in self.affine.items():
            is_narrow = dtype_of(value) in (I32, I64) and fits(index, I32)
            self.nodes[value] = flow.position(index, I32 if is_narrow else dtype_of(value))
            self.ranges |= {value: (index.low, index.high)} if is_narrow else {}

    def output(self, number: int, input: Node) -> Node:
        """Output 0 is the score for a scaled product, and 1 the cotangent for that of the score."""
        if self.region is None:
            return input
        self.nodes[self.region.inputs[number]] = input
        return self._node(self.region.outputs[number])

    def factor(self) -> Node | None:
        return self._node(self.region.factor) if self.region and self.region.factor else None

    def causal(self, node: Node, outside: float = -math.inf) -> Node:
        if not self.op.causal:
            return node
        flow, gap = self.flow, self.at[-2] - self.at[-1]
        seen = flow.within([Guard(0, gap, gap.high + 1)])
        return flow.apply("select", seen, node, flow.const(outside, node.dtype))

    def _node(self, value: SSAValue) -> Node:
        flow, outer = self.flow, self.flow.location
        for op in ancestors([value], lambda x: x in self.nodes or x in self.arrays):
            flow.location = outer if isinstance(op.location, UnknownLoc) else op.location
            if isinstance(op, ten.ConstantOp):
                node = flow.add(Const(op.value.data, dtype_of(op.result)))
            elif isinstance(op, ten.GatherOp):
                node = self._read(op)
            else:
                assert isinstance(op, ten.Elementwise)
                node = self._compared(op) or self._narrowly(op) or self._plainly(op)
            self.nodes[op.results[0]] = node
            if dtype_of(op.results[0]) is I32:
                self.ranges.setdefault(op.results[0], (int(I32.lowest), int(I32.highest)))
        flow.location = outer
        return self._held(value)

    def _held(self, value: SSAValue) -> Node:
        """The node, which may be narrower than the value."""
        if value not in self.nodes:  # an array of rank 0
            self.nodes[value] = self.flow.element(self.arrays[value], ())
        return self.nodes[value]

    def _plainly(self, op: ten.Elementwise) -> Node:
        flow, args = self.flow, [self._held(x) for x in op.operands]
        if not isinstance(op, ten.CastOp):
            args = [flow.cast(arg, dtype_of(x)) for arg, x in zip(args, op.operands)]
        return flow.apply(op.MNEMONIC, *args, dtype=dtype_of(op.result))

    def _narrowly(self, op: ten.Elementwise) -> Node | None:
        numbers = op.operands[isinstance(op, ten.SelectOp) :]
        if not all(x in self.ranges for x in numbers):
            return None
        if op.SIGNATURE != "compare":
            found = _range(op.MNEMONIC, *(self.ranges[x] for x in numbers))
            is_index = dtype_of(op.result) in (I32, I64)
            if not (found and is_index and I32.lowest <= found[0] <= found[1] <= I32.highest):
                return None
            self.ranges[op.result] = found
        args = [self._held(x) for x in op.operands]
        return args[0] if isinstance(op, ten.CastOp) else self.flow.apply(op.MNEMONIC, *args)

    def _compared(self, op: ten.Elementwise) -> Node | None:
        """An order of two index expressions is a guard, which a strategy may know to hold."""
        if op.MNEMONIC not in ("lt", "le", "gt", "ge"):
            return None
        x, y = (self.affine.get(each) for each in op.operands)
        if x is None or y is None or not fits(x - y, I32):
            return None
        gap = (x - y if op.MNEMONIC[0] == "g" else y - x) - (op.MNEMONIC[1] == "t")
        varying: Index = gap - gap.constant
        if varying == self.at[-1] - self.at[-2]:  # a band is written in i - j
            return self.flow.within([Guard(-varying.high, -varying, gap.constant + 1)])
        return self.flow.within([Guard(-gap.constant, varying, varying.high + 1)])

    def _read(self, op: ten.GatherOp) -> Node:
        flow, guards, shape = self.flow, self.guards, shape_of(op.input)
        at, valid = list[Index](), list[Guard]()
        for axis, x in sorted(zip(op.axes.data, op.indices, strict=True)):
            low, high = bounds(self.affine[x], guards) if x in self.affine else (-1, -1)
            if surely(low >= 0) and surely(high < shape[axis]):
                at.append(self.affine[x])
                continue
            index, inside = safe_index(flow, self._held(x), shape[axis], op.mode.data, guards)
            at.append(index)
            valid += inside
        pending, flow.checks = flow.checks, []
        node = flow.element(self.arrays[op.input], tuple(at), (*guards, *valid))
        flow.checks = pending
        zero = flow.const(0, node.dtype)
        return flow.with_checks(flow.apply("select", flow.within(valid), node, zero))


def _range(mnemonic: str, x: Range, *others: Range) -> Range | None:
    y = others[0] if others else x
    largest = max(-x[0], x[1])
    ends: Sequence[int]
    match mnemonic:
        case "cast" | "min" | "max" | "select":
            ends = (*x, *y)
        case "neg" | "abs":
            ends = -largest, largest
        case "add":
            ends = x[0] + y[0], x[1] + y[1]
        case "sub":
            ends = x[0] - y[1], x[1] - y[0]
        case "mul":
            ends = [a * b for a in x for b in y]
        case "div" | "rem" if y[0] > 0:
            ends = -largest, largest
        case _:
            return None
    return min(ends), max(ends)
