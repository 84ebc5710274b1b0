"""What a traced condition says about the symbolic indices of a tensor expression.

`(i >= 1) & (i < 5)` is true exactly where the guard 1 <= i < 5 holds. Where it is false, no one
guard holds, so nothing is known.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects.index import Guard, Index
from ...dialects.sizes import maximum, minimum, surely
from ...dialects.ten import ConstantOp, Elementwise, SizeOp
from ...dialects.types import BOOL, I64, dtype_of


class Known(NamedTuple):
    """Guards that hold in some case. If `exact`, they hold in no other."""

    guards: tuple[Guard, ...] = ()
    exact: bool = False

    def both(self, other: Known) -> Known:
        return Known(merged(self.guards + other.guards), self.exact and other.exact)


class Condition(NamedTuple):
    if_true: Known = Known()
    if_false: Known = Known()

    @property
    def negated(self) -> Condition:
        return Condition(self.if_false, self.if_true)


def merged(guards: Iterable[Guard]) -> tuple[Guard, ...]:
    """One guard for each index, without those that always hold."""
    found: dict[Index, Guard] = {}
    for guard in guards:
        other = found.get(guard.index, guard)
        low, high = maximum(guard.low, other.low), minimum(guard.high, other.high)
        # Raised in some calls only, `high` would no longer show that the index is below it.
        found[guard.index] = Guard(low, guard.index, low if surely(high < low) else high)
    return tuple(guard for guard in found.values() if not guard.always)


def _between(low: int, index: Index, high: int) -> Known:
    return Known(merged([Guard(low, index, high)]), exact=True)


def _below(index: Index, limit: int) -> Condition:
    return Condition(_between(index.least, index, limit), _between(limit, index, index.most + 1))


def _compared(mnemonic: str, left: Index, right: Index) -> Condition:
    if not left.terms and (right.terms or not right.has_sizes):
        mnemonic = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}.get(mnemonic, mnemonic)
        left, right = right, left
    index, value = (left - right, 0) if right.terms else (left, right.constant)
    if mnemonic in ("eq", "ne"):
        unequal = Known()
        if value == index.least:
            unequal = _below(index, value + 1).if_false
        elif value == index.most:
            unequal = _below(index, value).if_true
        condition = Condition(_between(value, index, value + 1), unequal)
    else:
        condition = _below(index, value + (mnemonic in ("le", "gt")))
    return condition.negated if mnemonic in ("ne", "ge", "gt") else condition


def find_conditions(
    ops: Iterable[Operation], indices: Mapping[SSAValue, Index]
) -> dict[SSAValue, Condition]:
    """The meaning of each boolean that `ops` derive from comparisons of `indices`."""

    def as_index(value: SSAValue) -> Index | None:
        if isinstance(op := value.owner, ConstantOp) and dtype_of(value) is I64:
            return Index.of(int(op.splat or 0))
        return Index.of(op.value.data) if isinstance(op, SizeOp) else indices.get(value)

    found: dict[SSAValue, Condition] = {}
    for op in ops:
        if not isinstance(op, Elementwise) or dtype_of(op.result) is not BOOL:
            continue
        first, second = (found.get(op.inputs[n], Condition()) for n in (0, -1))
        if op.MNEMONIC == "not":
            found[op.result] = first.negated
        elif op.MNEMONIC == "and":
            found[op.result] = Condition(if_true=first.if_true.both(second.if_true))
        elif op.MNEMONIC == "or":
            found[op.result] = Condition(if_false=first.if_false.both(second.if_false))
        elif op.SIGNATURE == "compare":
            left, right = map(as_index, op.inputs)
            if left is not None and right is not None:
                found[op.result] = _compared(op.MNEMONIC, left, right)
    return found
