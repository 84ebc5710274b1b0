"""Regroups a loop's products with invariant matrices, so that a step has few and large ones.

    h @ A,  h @ B           ->  slices of h @ concat(A, B)
    g @ A + h @ B           ->  concat(g, h) @ concat(A, B)

The reverse is done where it frees a part from the recurrence, so that it can leave the loop:

    concat(x[t], h) @ W     ->  x[t] @ W[:n] + h @ W[n:]
    (d @ W)[:, :n]          ->  d @ W[:, :n]
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.sizes import possibly
from ...dialects.types import DType, dtype_of, shape_of
from ..editing import ancestors, body_ops, copy, erase_dead, respecified, users
from .loop import Loop


class _Product(NamedTuple):
    """A contraction of `rows`, which vary, with `matrix`, which does not."""

    op: ten.ContractOp
    side: int  # the operand that is `rows`

    @staticmethod
    def of(op: object, varying: set[SSAValue]) -> "_Product | None":
        if not isinstance(op, ten.ContractOp) or (op.lhs in varying) == (op.rhs in varying):
            return None
        return _Product(op, int(op.rhs in varying))

    @property
    def rows(self) -> SSAValue:
        return self.op.operands[self.side]

    @property
    def matrix(self) -> SSAValue:
        return self.op.operands[1 - self.side]

    @property
    def terms(self) -> tuple[str, str, str]:
        """The letters of `rows`, `matrix` and the result."""
        terms = self.op.terms
        return terms[self.side], terms[1 - self.side], terms[2]

    def last_letter(self, absent: int) -> str | None:
        """The matrix's last letter that the term at `absent` lacks."""
        return next((c for c in reversed(self.terms[1]) if c not in self.terms[absent]), None)

    def kind(self, letter: str) -> Hashable:
        """Equal for products that differ only in the extent of `letter`."""
        extents = tuple(n for each, n in self.op.extents.items() if each != letter)
        types = dtype_of(self.rows), dtype_of(self.op.result), self.op.tf32
        return self.op.spec.data, self.terms, extents, types, frozenset(self.op.attributes)

    def redone(
        self, b: ten.Builder, rows: SSAValue, matrix: SSAValue, dtype: DType | None = None
    ) -> SSAValue:
        return b.value(
            respecified(self.op, "{},{}->{}".format(*self.terms), rows, matrix, dtype=dtype)
        )


def _part(b: ten.Builder, x: SSAValue, axis: int, start: int, extent: int) -> SSAValue:
    starts, stops = [0] * len(shape_of(x)), list(shape_of(x))
    starts[axis], stops[axis] = start, start + extent
    return b.slice(x, starts, stops)


def _is_argument(value: SSAValue) -> bool:
    return not isinstance(value.owner, Operation)


def _feeding(loop: Loop) -> set[Operation]:
    """The ops whose results a later step reads."""
    fed = [loop.next_of(carry) for carry in loop.carries if loop.sum_of(carry) is None]
    return set(ancestors(fed, _is_argument))


def split_products(loop: Loop) -> None:
    varying, recurrent, feeding = loop.varying(), loop.recurrent(), _feeding(loop)
    for op in reversed(body_ops(loop.body)):  # so that no op reads a value made here
        if (product := _Product.of(op, varying)) is None:
            continue
        joined, readers = product.rows.owner, users(product.op.result)
        if isinstance(joined, ten.ConcatOp) and len({x in recurrent for x in joined.inputs}) > 1:
            _split_rows(product, joined)
        elif len({reader in feeding for reader in readers}) > 1:
            _split_result(product, readers)
    erase_dead(loop.body)


def _split_rows(product: _Product, joined: ten.ConcatOp) -> None:
    letter, result = product.terms[0][joined.axis.data], product.op.result
    if letter in product.terms[2]:
        return
    b, start, terms = ten.Builder(product.op), 0, []
    for piece in joined.inputs:
        extent = shape_of(piece)[joined.axis.data]
        matrix = _part(b, product.matrix, product.terms[1].index(letter), start, extent)
        terms.append(product.redone(b, piece, matrix, dtype_of(result).accumulator))
        start += extent
    result.replace_all_uses_with(b.cast(functools.reduce(b.add, terms), dtype_of(result)))


def _split_result(product: _Product, readers: Sequence[Operation]) -> None:
    if (letter := product.last_letter(absent=0)) is None:
        return
    axis, shape = product.terms[2].index(letter), shape_of(product.op.result)
    slices = [op for op in readers if isinstance(op, ten.SliceOp) and op.step.data[axis] == 1]
    extents = [shape_of(op.result)[axis] for op in slices]
    wholes = [(*shape[:axis], extent, *shape[axis + 1 :]) for extent in extents]
    if len(slices) < len(readers) or possibly(sum(extents) > shape[axis]):
        return
    if wholes != [shape_of(op.result) for op in slices]:
        return
    for op, extent in zip(slices, extents, strict=True):
        b = ten.Builder(op, product.op.location)
        matrix = _part(
            b, product.matrix, product.terms[1].index(letter), op.start.data[axis], extent
        )
        op.result.replace_all_uses_with(product.redone(b, product.rows, matrix))


def merge_products(loop: Loop) -> None:
    _merge_sums(loop)
    _merge_siblings(loop)
    erase_dead(loop.body)


def _merge_siblings(loop: Loop) -> None:
    varying, groups = loop.varying(), defaultdict[Hashable, list[_Product]](list)
    feeding = _feeding(loop)
    for op in loop.body.ops:
        if (product := _Product.of(op, varying)) and (letter := product.last_letter(absent=0)):
            groups[product.rows, product.kind(letter), op in feeding].append(product)
    for products in groups.values():
        first, letter = products[0], products[0].last_letter(absent=0)
        if len(products) < 2 or letter is None:
            continue
        # The later matrices are not made yet, but they depend on nothing that varies.
        b, early = ten.Builder(first.op), dict[SSAValue, SSAValue]()
        matrices = [product.matrix for product in products]
        for op in ancestors(matrices, _is_argument):
            copy(b, op, early)
        matrix = b.concat([early.get(x, x) for x in matrices], first.terms[1].index(letter))
        whole, start = first.redone(b, first.rows, matrix), 0
        for product in products:
            extent = product.op.extents[letter]
            part = _part(b, whole, first.terms[2].index(letter), start, extent)
            product.op.result.replace_all_uses_with(part)
            start += extent


def _merge_sums(loop: Loop) -> None:
    varying, recurrent = loop.varying(), loop.recurrent()
    position: dict[SSAValue, int] = {
        x: at for at, op in enumerate(loop.body.ops) for x in op.results
    }
    for root in body_ops(loop.body):
        if not isinstance(root, ten.AddOp) or _is_inner_sum(root.result):
            continue
        groups = defaultdict[Hashable, list[_Product]](list)
        terms, pending = [], list(root.operands)
        while pending:
            term = pending.pop()
            product = _Product.of(term.owner, varying) if term.has_one_use() else None
            if product and (letter := product.last_letter(absent=2)):
                groups[product.kind(letter), product.rows in recurrent].append(product)
            elif _is_inner_sum(term) and isinstance(term.owner, ten.AddOp):
                pending += term.owner.operands
            else:
                terms.append(term)
        if all(len(products) == 1 for products in groups.values()):
            continue
        b = ten.Builder(root)
        for products in groups.values():
            products.sort(key=lambda product: position.get(product.rows, -1))
            first, letter = products[0], products[0].last_letter(absent=2) or ""
            rows = b.concat([each.rows for each in products], first.terms[0].index(letter))
            matrix = b.concat([each.matrix for each in products], first.terms[1].index(letter))
            terms.append(first.redone(b, rows, matrix))
        total = functools.reduce(b.add, terms)
        varying.add(total)
        if root.result in recurrent:
            recurrent.add(total)
        root.result.replace_all_uses_with(total)
    erase_dead(loop.body)


def _is_inner_sum(value: SSAValue) -> bool:
    return value.has_one_use() and isinstance(users(value)[0], ten.AddOp)
