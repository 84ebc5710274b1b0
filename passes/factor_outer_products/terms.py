"""A batch of matrices that is a short sum of products, and what its factors alone can tell.

    G[t] = sum(k) X_k[t]' D_k[t]

A weight has one term for each of its uses. An embedding's is a scatter, which is the product of a
one-hot X and the updates. That X stays a list of rows, so a product with it is a gather or an `eq`.
"""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from itertools import combinations_with_replacement, count
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.sizes import bound
from ...dialects.types import I64, DType, count_of, dtype_of, shape_of
from ..editing import respecified, splat_of

LARGER = 2
"""A product is avoided only if it is this many times the size of what stands in for it."""
MAX_TERMS = 12
"""A norm takes two Gram matrices for each pair of terms."""

Labels = tuple[int, ...]
"""For each axis of a tensor, the axis of G that it runs along, or a negative number if summed."""


class _Factor(NamedTuple):
    value: SSAValue
    labels: Labels
    row: int | None = None
    """With this axis of G, the factor is one-hot along it, and `value` has the ones' places."""

    @property
    def kept(self) -> frozenset[int]:
        return frozenset(n for n in (*self.labels, self.row) if n is not None and n >= 0)

    def permuted(self, b: ten.Builder, labels: Sequence[int]) -> SSAValue:
        return b.permute(self.value, [*map(self.labels.index, labels)])

    def broadcast(self, b: ten.Builder, labels: Labels, shape: Sequence[int]) -> SSAValue:
        own = [n for n in labels if n in self.labels]
        return b.broadcast(self.permuted(b, own), shape, [*map(labels.index, own)])


class _Term(NamedTuple):
    op: ten.ContractOp | ten.ScatterOp
    left: _Factor
    right: _Factor

    @property
    def summed(self) -> dict[int, int]:
        """The extent of each."""
        return {n: e for n, e in zip(self.right.labels, shape_of(self.right.value)) if n < 0}


class Terms:
    def __init__(self, total: SSAValue, terms: Sequence[_Term]) -> None:
        self.total, self.terms, first = total, terms, terms[0]
        self.shape, self.wide = shape_of(total), dtype_of(first.right.value).accumulator
        self.batch_axes = sorted(first.left.kept & first.right.kept)

    @staticmethod
    def of(total: SSAValue) -> Terms | None:
        """If a value is such a sum, and is much larger than its factors."""
        if not dtype_of(total).is_float or not (terms := _terms_of(total)):
            return None
        sides = {frozenset((each.left.kept, each.right.kept)) for each in terms}
        types = {dtype_of(each.right.value).accumulator for each in terms}
        factors = sum(count_of(x.value) for each in terms for x in (each.left, each.right))
        is_large = count_of(total) >= LARGER * factors > 0
        return Terms(total, terms) if is_large and len(sides) == len(types) == 1 else None

    @property
    def has_small_grams(self) -> bool:
        batch = math.prod(bound(self.shape[axis]) for axis in self.batch_axes)
        summed = sum(math.prod(map(bound, each.summed.values())) for each in self.terms)
        return LARGER * batch * summed**2 <= count_of(self.total)

    def weighted_sum(
        self, b: ten.Builder, axis: int, scale: SSAValue | None, is_read: SSAValue | None
    ) -> SSAValue:
        """sum(t) c[t] G[t]  =  sum(k) sum(t) X_k[t]' (c[t] D_k[t]), where t runs along `axis`.

        The factors of an example that is not read count as zeros.
        """
        kept = tuple(n for n in range(len(self.shape)) if n != axis)

        def scaled(x: _Factor, dtype: DType) -> _Factor:
            value = b.cast(x.value, self.wide)
            if scale is not None:
                value = b.mul(value, b.broadcast(scale, shape_of(value), [x.labels.index(axis)]))
            return x._replace(value=b.cast(value, dtype))

        def masked(x: _Factor) -> _Factor:
            if is_read is None or x.row is not None:
                return x
            mask = b.broadcast(is_read, shape_of(x.value), [x.labels.index(axis)])
            return x._replace(value=b.select(mask, x.value, 0))

        total: SSAValue | None = None
        for op, *factors in sorted(self.terms, key=lambda x: isinstance(x.op, ten.ScatterOp)):
            left, right = factors = [*map(masked, factors)]
            if isinstance(op, ten.ScatterOp):
                assert left.row is not None
                rest = (n for n in kept if n != left.row)
                updates = scaled(right, self.wide).permuted(b, [*left.labels, *rest])
                total = total or b.full([self.shape[n] for n in kept], 0, self.wide)
                where = [left.value], [kept.index(left.row)], (), op.mode.data
                total = b.value(ten.ScatterOp("add", total, updates, *where))
                continue
            if scale is not None:
                side = min((0, 1), key=lambda side: count_of(factors[side].value))
                factors[side] = scaled(factors[side], dtype_of(op.lhs))
            spec, operands = _spec(left.labels, right.labels, kept), (x.value for x in factors)
            part = b.value(respecified(op, spec, *operands, dtype=self.wide))
            total = part if total is None else b.add(total, part)
        assert total is not None
        return total

    def squared_norms(self, b: ten.Builder, axis: int) -> SSAValue:
        """sum(G[t] ** 2)  =  sum(k, l) sum((X_k[t] X_l[t]') * (D_k[t] D_l[t]'))"""
        terms = [self._in_range(b, each) for each in self.terms]
        total: SSAValue | None = None
        for first, second in combinations_with_replacement(terms, 2):
            part = self._inner_product(b, first, second, axis)
            part = part if first is second else b.mul(part, 2)
            total = part if total is None else b.add(total, part)
        assert total is not None
        may_cancel = len(terms) > 1 or terms[0].summed
        return b.select(b.apply("lt", total, 0), 0, total) if may_cancel else total

    def _in_range(self, b: ten.Builder, term: _Term) -> _Term:
        """With the rows that a scatter's mode makes of its indices. A dropped update is zero."""
        op, left, right = term
        if not isinstance(op, ten.ScatterOp):
            return term
        assert left.row is not None
        from_one = b.add(b.iota([self.shape[left.row]], 0, I64), 1)  # a dropped index reads 0
        rows = b.sub(b.value(ten.GatherOp(from_one, [left.value], [0], (), op.mode.data)), 1)
        if op.mode.data == "drop":
            is_dropped = left._replace(value=b.apply("lt", rows, 0))
            mask = is_dropped.broadcast(b, right.labels, shape_of(right.value))
            right = right._replace(value=b.select(mask, 0, right.value))
        return _Term(op, left._replace(value=rows), right)

    def _inner_product(self, b: ten.Builder, first: _Term, second: _Term, axis: int) -> SSAValue:
        least = min(first.summed, default=0)  # the second's summed axes get labels below this
        apart = lambda x: x._replace(labels=tuple(n + least * (n < 0) for n in x.labels))
        others = [apart(second.left), apart(second.right)]
        if second.left.kept != first.left.kept:
            others.reverse()
        extents = {n: self.shape[n] for n in self.batch_axes} | first.summed
        extents |= {n + least: extent for n, extent in second.summed.items()}
        grams = [self._gram(b, *pair, extents) for pair in zip((first.left, first.right), others)]
        return b.reduce("add", b.mul(*grams), [at for at, n in enumerate(extents) if n != axis])

    def _gram(self, b: ten.Builder, x: _Factor, y: _Factor, extents: dict[int, int]) -> SSAValue:
        """The sum of x * y over the axes of G that only this side has, with the axes `extents`."""
        labels = tuple(extents)
        if x.row is None and y.row is None:
            dtype = dtype_of(x.value) if dtype_of(x.value) is dtype_of(y.value) else self.wide
            operands = b.cast(x.value, dtype), b.cast(y.value, dtype)
            return b.contract(_spec(x.labels, y.labels, labels), *operands, self.wide)
        if x.row is not None and y.row is not None:
            rows = (each.broadcast(b, labels, [*extents.values()]) for each in (x, y))
            return b.cast(b.apply("eq", *rows), self.wide)
        rows, dense = (y, x) if x.row is None else (x, y)
        assert rows.row is not None
        along, batch = [dense.labels.index(rows.row)], [dense.labels.index(rows.labels[0])]
        picked = b.value(ten.GatherOp(dense.value, [rows.value], along, batch, "drop"))
        picked = _Factor(picked, (*rows.labels, *(n for n in dense.labels if n < 0)))
        return b.cast(picked.permuted(b, labels), self.wide)


def _terms_of(total: SSAValue) -> list[_Term]:
    """None unless all parts are products that nothing else needs."""
    terms, summed = list[_Term](), count(-1, -1)
    pending = [(total, tuple(range(len(shape_of(total)))))]
    while pending:
        value, labels = pending.pop()
        if splat_of(value) == 0:
            continue
        if len(terms) + len(pending) >= MAX_TERMS or not (value is total or value.has_one_use()):
            return []
        match op := value.owner:
            case ten.ContractOp():
                named = dict(zip(op.terms[2], labels))
                named |= {x: next(summed) for x in op.terms[0] if x not in named}
                factors = (
                    _Factor(x, tuple(map(named.__getitem__, letters)))
                    for x, letters in zip(op.operands, op.terms)
                )
                terms.append(_Term(op, *factors))
            case ten.ScatterOp() if _adds_rows(op):
                (indices,), (batch,), (row,) = op.indices, op.batch_axes, op.axes.data
                listed = labels[batch], *(next(summed) for _ in shape_of(indices)[1:])
                updates = _Factor(op.updates, (*listed, *(labels[n] for n in op.other_axes)))
                terms.append(_Term(op, _Factor(indices, listed, labels[row]), updates))
                pending.append((op.input, labels))
            case ten.AddOp():
                pending += [(x, labels) for x in op.operands]
            case ten.CastOp() if dtype_of(op.operands[0]).is_float:
                pending.append((op.operands[0], labels))
            case ten.PermuteOp():
                order = ten.inverse_order(op.order.data)
                pending.append((op.input, tuple(labels[n] for n in order)))
            case _:
                return []
    return terms


def _adds_rows(op: ten.ScatterOp) -> bool:
    return op.kind.data == "add" and len(op.indices) == len(op.batch_axes) == 1


def _spec(left: Labels, right: Labels, result: Labels) -> str:
    letters = dict(zip(dict.fromkeys((*left, *right)), string.ascii_letters))
    return "{},{}->{}".format(
        *("".join(map(letters.__getitem__, x)) for x in (left, right, result))
    )
