"""Rewrites sums and products of a low-rank matrix, so that the matrix is never made.

    sum(U @ V.T)     ->  sum(U, axis=0) @ sum(V, axis=0)
    (U @ V.T) @ W    ->  U @ (V.T @ W)
    sum(P - X * L)   ->  sum(P) - sum(X * L),  and likewise for a product
    sum((X - P)**2)  ->  sum(X * X) - 2 sum(X * P) + sum(P * P),  with the last from U.T @ U
    (X @ Y) @ W      ->  X @ (Y @ W),  for two sparse matrices

They change the order of a sum, and so apply only to matrices of the shape of a sparse one.
"""

from __future__ import annotations

import math
import string
from collections.abc import Collection

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import grad, sparse, ten
from ...dialects.sizes import bound
from ...dialects.ten.constants import Number
from ...dialects.types import count_of, dtype_of, shape_of
from ..editing import body_ops, replace, respecified, splat_of
from .zeros import is_pinned

SMALLER = 4
"""A matrix is avoided only if what stands in for it is this many times smaller."""
MAX_DEPTH = 8
"""Of the additions that are looked through."""


def distribute_sums(block: Block, may_be_differentiated: bool) -> None:
    matrices = [op.result for op in block.ops if isinstance(op, sparse.MatrixOp) and not op.dense]
    matrices += [op.input for op in block.ops if isinstance(op, sparse.SampleOp)]
    sides = {frozenset(shape_of(x)[-2:]) for x in matrices}

    def is_candidate(x: SSAValue) -> bool:
        is_wide = dtype_of(x).accumulator is dtype_of(x)
        has_sides = len(shape_of(x)) > 1 and frozenset(shape_of(x)[-2:]) in sides
        is_matrix = has_sides or (len(shape_of(x)) > 1 and _is_product_of_sparse(x.owner))
        return is_wide and is_matrix and not isinstance(x.owner, sparse.MatrixOp)

    for op in body_ops(block):
        is_sum = isinstance(op, ten.ReduceOp) and op.kind.data == "add"
        if not (is_sum or isinstance(op, ten.ContractOp)):
            continue
        if isinstance(op, ten.ReduceOp) and is_candidate(op.input):
            op = _as_product(op, may_be_differentiated)
        for position, x in enumerate(op.operands):
            if is_candidate(x) and _is_structured(x, MAX_DEPTH):
                replace(op, [_distributed(ten.Builder(op), op, position, x)])
                break


def _as_product(op: ten.ReduceOp, may_be_differentiated: bool) -> Operation:
    """sum(c * x * y) as c times a contraction, if both are structured and not just sparse."""
    value, scalings = op.input, list[tuple[str, Number]]()
    while isinstance(step := value.owner, ten.MulOp | ten.DivOp) and not is_pinned(value):
        x, y = step.operands
        if isinstance(step, ten.MulOp) and splat_of(x) is not None:
            x, y = y, x
        if (number := splat_of(y)) is None or not dtype_of(x).is_float:
            break
        value = x
        scalings.append((step.MNEMONIC, number))
    product = value.owner
    if not isinstance(product, ten.MulOp) or is_pinned(value):
        return op
    if not all(map(_can_distribute, product.operands)):
        return op
    letters = string.ascii_letters[: len(shape_of(value))]
    kept = "".join(x for axis, x in enumerate(letters) if axis not in op.axes.data)
    b, (x, y) = ten.Builder(op), product.operands
    new = b.insert(ten.ContractOp(f"{letters},{letters}->{kept}", x, y))
    total = new.result
    if x is y and dtype_of(x).is_float:  # the terms may cancel to just below zero
        error = b.apply("min", total, 0)
        total = b.sub(total, b.value(grad.StopOp(error)) if may_be_differentiated else error)
    for mnemonic, number in reversed(scalings):
        total = b.apply(mnemonic, total, number)
    replace(op, [total])
    return new


def _can_distribute(x: SSAValue) -> bool:
    return _is_structured(x, MAX_DEPTH) and not _is_sparse(x, MAX_DEPTH)


def _is_product_of_sparse(op: object, depth: int = MAX_DEPTH) -> bool:
    if not (isinstance(op, ten.ContractOp) and depth):
        return False
    return all(
        _is_sparse(x, MAX_DEPTH) or _is_product_of_sparse(x.owner, depth - 1) for x in op.operands
    )


def _is_structured(x: SSAValue, depth: int) -> bool:
    """Whether `x` is a sum of sparse matrices and of products larger than their factors."""
    op = x.owner
    if is_pinned(x) or not depth:
        return False
    if isinstance(op, ten.ContractOp):
        is_larger = SMALLER * max(map(count_of, op.operands)) <= count_of(x)
        return dtype_of(op.lhs) is dtype_of(x) and (is_larger or _is_product_of_sparse(op))
    if isinstance(op, ten.AddOp | ten.SubOp | ten.NegOp | ten.PermuteOp):
        return all(_is_structured(each, depth - 1) for each in op.operands)
    return _is_sparse(x, depth)


def _is_sparse(x: SSAValue, depth: int) -> bool:
    op = x.owner
    if isinstance(op, ten.MulOp | ten.DivOp | ten.PermuteOp) and depth:
        factors = op.operands if isinstance(op, ten.MulOp) else op.operands[:1]
        return any(_is_sparse(each, depth - 1) for each in factors)
    return isinstance(op, sparse.MatrixOp) and not op.dense


def _distributed(b: ten.Builder, user: Operation, position: int, x: SSAValue) -> SSAValue:
    """What `user` gives with `x` as the operand at `position`."""
    op = x.owner
    if isinstance(op, ten.AddOp | ten.SubOp | ten.NegOp):
        return b.apply(op.MNEMONIC, *(_distributed(b, user, position, y) for y in op.operands))
    if isinstance(op, ten.PermuteOp) and not _is_sparse(x, MAX_DEPTH):
        return _distributed(b, user, position, _permuted(b, op.input, op.order.data))
    if isinstance(op, ten.ContractOp):
        if isinstance(user, ten.ReduceOp):
            return _sum_of_product(b, op, user.axes.data)
        assert isinstance(user, ten.ContractOp)
        if (product := _reassociated(b, user, position, op)) is not None:
            return product
    copy = b.insert(user.clone())
    copy.operands[position] = x
    return _through_second(b, copy) if position == 0 else copy.results[0]


def _through_second(b: ten.Builder, op: Operation) -> SSAValue:
    """The result of a new op, distributed over its second operand if it has such a one."""
    if len(op.operands) == 2 and _can_distribute(op.operands[1]):
        return _distributed(b, op, 1, op.operands[1])
    return op.results[0]


def _permuted(b: ten.Builder, x: SSAValue, order: tuple[int, ...]) -> SSAValue:
    """The permute of a structured matrix, moved to its terms."""
    op = x.owner
    if isinstance(op, ten.AddOp | ten.SubOp | ten.NegOp):
        return b.apply(op.MNEMONIC, *(_permuted(b, y, order) for y in op.operands))
    if isinstance(op, ten.PermuteOp):
        return _permuted(b, op.input, tuple(op.order.data[axis] for axis in order))
    if isinstance(op, ten.ContractOp):
        left, right, result = op.terms
        spec = f"{left},{right}->{''.join(result[axis] for axis in order)}"
        return b.value(respecified(op, spec, *op.operands))
    return b.permute(x, order)


def _sum_of_product(b: ten.Builder, op: ten.ContractOp, axes: Collection[int]) -> SSAValue:
    *terms, result = op.terms
    summed, operands = {result[axis] for axis in axes}, list(op.operands)
    alone = summed - set(terms[0]).intersection(terms[1])
    for side, term in enumerate(terms):
        own = [axis for axis, letter in enumerate(term) if letter in alone]
        operands[side] = b.reduce("add", operands[side], own)
    spec = "{},{}->{}".format(*(_without(each, alone) for each in terms), _without(result, summed))
    return b.value(respecified(op, spec, *operands))


def _reassociated(
    b: ten.Builder, outer: ten.ContractOp, position: int, inner: ten.ContractOp
) -> SSAValue | None:
    """(u v) w -> u (v w), with the factor v that makes the smaller v w, if that is small."""
    names = dict(zip(inner.terms[2], outer.terms[position]))
    unused = (letter for letter in string.ascii_letters if letter not in outer.spec.data)
    names |= {letter: next(unused) for letter in inner.extents if letter not in names}
    extents = outer.extents | {names[letter]: n for letter, n in inner.extents.items()}
    terms = ["".join(names[letter] for letter in term) for term in inner.terms[:2]]
    other, result = outer.terms[1 - position], outer.terms[2]

    def kept(side: int) -> str:
        letters = dict.fromkeys(terms[side] + other)
        return "".join(each for each in letters if each in terms[1 - side] + result)

    def size(side: int) -> int:
        return math.prod(bound(extents[letter]) for letter in kept(side))

    if SMALLER * size(side := min((0, 1), key=size)) > count_of(inner.result):
        return None
    spec, w = f"{terms[side]},{other}->{kept(side)}", outer.operands[1 - position]
    small = _through_second(b, b.insert(respecified(outer, spec, inner.operands[side], w)))
    spec = f"{terms[1 - side]},{kept(side)}->{result}"
    new = b.insert(respecified(outer, spec, rest := inner.operands[1 - side], small))
    return _distributed(b, new, 0, rest) if _is_product_of_sparse(rest.owner) else new.result


def _without(term: str, letters: Collection[str]) -> str:
    return "".join(letter for letter in term if letter not in letters)
