"""Follows a batch of products through views and scalings, to the sums that can do without it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple, cast

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.types import BOOL, dtype_of, shape_of, tensor
from ..editing import splat_of, users
from .terms import Terms

Later = Callable[[ten.Builder], SSAValue]
"""Builds a value, once it is known that all users of the product can do without it."""


class _Scaled(NamedTuple):
    """The product, or with `is_squared` its square, rearranged and scaled example by example."""

    axis: int
    """Where the examples are."""
    views: tuple[Operation, ...] = ()
    is_absolute: bool = False
    """Whether the product has lost its signs, which only a square can do without."""
    scale: Later | None = None
    is_squared: bool = False
    is_read: Later | None = None
    """Which examples a `select` has not replaced by zeros. A scale of 0 would let a NaN through."""

    def is_like(self, other: _Scaled) -> bool:
        return self[:3] == other[:3]


class Uses:
    """Of the terms' total, whose examples lie along `axis`."""

    def __init__(self, terms: Terms, axis: int) -> None:
        self.terms, self.axis, self.size, self.wide = terms, axis, terms.shape[axis], terms.wide

    def sums(self) -> dict[Operation, Later]:
        """The sums that all its uses end in, with how to make each. Else none."""
        total = self.terms.total
        known: dict[SSAValue, _Scaled] = {total: _Scaled(self.axis)}
        pending, sums = set(users(total)), dict[Operation, Later]()
        op = cast(Operation | None, total.owner)
        while pending and op is not None and (op := op.next_op) is not None:
            if op not in pending:
                continue
            pending.remove(op)
            operands = [known.get(x) for x in op.operands]
            if later := self._sum(op, operands):
                sums[op] = later
            elif scaled := self._followed(op, operands):
                known[op.results[0]] = scaled
                pending.update(users(op.results[0]))
            else:
                return {}
        return sums

    def _followed(self, op: Operation, operands: list[_Scaled | None]) -> _Scaled | None:
        x = next(filter(None, operands))
        if isinstance(op, ten.PermuteOp | ten.ReshapeOp):
            after = [each.results[0] for each in op.axis_maps() if each.operands[0] == x.axis]
            axis = next(
                (n for n in after if n is not None and shape_of(op.result)[n] == self.size), None
            )
            return None if axis is None else x._replace(axis=axis, views=(*x.views, op))
        if isinstance(op, ten.CastOp):
            return x if dtype_of(op.result).is_float else None
        if not isinstance(op, ten.Elementwise) or any(y and not y.is_like(x) for y in operands):
            return None
        parts = [
            self._scale_of(own) if own else self._per_example(value, x.axis)
            for own, value in zip(operands, op.operands)
        ]
        if None in parts:
            return None
        marked = [each is not None for each in operands]
        squares = {each.is_squared for each in operands if each}
        scale = _once(lambda b: b.apply(op.MNEMONIC, *(part(b) for part in parts if part)))
        x = x._replace(
            is_read=self._is_read(operands, parts[0] if isinstance(op, ten.SelectOp) else None)
        )
        if isinstance(op, ten.MulOp) and all(marked):
            return x._replace(scale=scale, is_squared=True) if squares == {False} else None
        if isinstance(op, ten.AbsOp):
            return x._replace(scale=scale, is_absolute=True)
        is_zero = [own or splat_of(value) == 0 for own, value in zip(marked, op.operands)]
        is_linear = (
            isinstance(op, ten.MulOp | ten.NegOp)
            or (isinstance(op, ten.DivOp) and not marked[1])
            or (isinstance(op, ten.AddOp | ten.SubOp) and all(is_zero))
            or (isinstance(op, ten.SelectOp) and all(is_zero[1:]))
        )
        return x._replace(scale=scale) if is_linear and len(squares) == 1 else None

    def _is_read(self, operands: list[_Scaled | None], condition: Later | None) -> Later | None:
        """Of an op's result. Only a select has a `condition`, and its branches follow that."""
        if condition is None:
            masks = [x.is_read for x in operands if x]
            if None in masks:
                return None
            return _once(lambda b: reduce(partial(b.apply, "or"), (x(b) for x in masks if x)))
        if all(x and x.is_read is None for x in operands[1:]):
            return None

        def of(b: ten.Builder, x: _Scaled | None) -> SSAValue:
            return x.is_read(b) if x and x.is_read else b.full([self.size], x is not None, BOOL)

        return _once(lambda b: b.select(condition(b), of(b, operands[1]), of(b, operands[2])))

    def _scale_of(self, x: _Scaled) -> Later:
        return x.scale or (lambda b: b.full([self.size], 1, self.wide))

    def _per_example(self, value: SSAValue, axis: int) -> Later | None:
        """The vector of a value that varies only along `axis`."""
        op, dtype = value.owner, self.wide if dtype_of(value).is_float else dtype_of(value)
        if (number := splat_of(value)) is not None:
            return lambda b: b.full([self.size], number, dtype)
        if isinstance(op, ten.BroadcastOp) and op.axes.data in ((), (axis,)):
            return lambda b: b.broadcast(b.cast(op.input, dtype), [self.size])
        return None

    def _sum(self, op: Operation, operands: list[_Scaled | None]) -> Later | None:
        x, result = next(filter(None, operands)), op.results[0] if op.results else None
        if isinstance(op, ten.ReduceOp) and op.kind.data == "add":
            rank, summed = len(shape_of(op.input)), set(op.axes.data)
        elif isinstance(op, ten.ContractOp):
            side = operands.index(x)
            own, other, kept = op.terms[side], op.terms[1 - side], op.terms[2]
            rank, summed = len(own), {n for n, letter in enumerate(own) if letter not in kept}
            if x.is_squared or kept != "".join(letter for letter in own if letter in kept):
                return None
            first, second = self._scale_of(x), operands[1 - side]
            if second and second.is_like(x) and own == other and not second.is_squared:
                factor = self._scale_of(second)
                x = x._replace(is_squared=True, is_read=self._is_read(operands, None))
            elif second is None and other == own[x.axis]:
                factor: Later = lambda b: b.cast(op.operands[1 - side], self.wide)
            else:
                return None
            x = x._replace(scale=lambda b: b.mul(first(b), factor(b)))
        else:
            return None
        assert result is not None
        shape, dtype = shape_of(result), dtype_of(result)
        if summed == {x.axis} and not (x.is_squared or x.is_absolute):
            return lambda b: b.reshape(self._weighted_sum(b, x, result), shape)
        if not (
            x.is_squared and summed | {x.axis} == set(range(rank)) and self.terms.has_small_grams
        ):
            return None

        def norms(b: ten.Builder) -> SSAValue:
            each = self.terms.squared_norms(b, self.axis)
            each = b.mul(
                b.select(x.is_read(b), each, 0) if x.is_read else each, self._scale_of(x)(b)
            )
            return b.cast(b.reduce("add", each, [0] * (x.axis in summed)), dtype)

        return norms

    def _weighted_sum(self, b: ten.Builder, x: _Scaled, result: SSAValue) -> SSAValue:
        axis = self.axis
        total = self.terms.weighted_sum(b, axis, x.scale and x.scale(b), x.is_read and x.is_read(b))
        total = b.reshape(total, _with_one(self.terms.shape, axis))
        for view in x.views:
            assert isinstance(view, ten.PermuteOp | ten.ReshapeOp)
            maps = (each.results[0] for each in view.axis_maps() if each.operands[0] == axis)
            axis = next(n for n in maps if n is not None and shape_of(view.result)[n] == self.size)
            type = tensor(_with_one(shape_of(view.result), axis), self.wide)
            total = b.value(view.resized([total], [type]))
        return b.cast(total, dtype_of(result))


def _with_one(shape: tuple[int, ...], axis: int) -> list[int]:
    return [1 if n == axis else extent for n, extent in enumerate(shape)]


def _once(later: Later) -> Later:
    """Built once for each sum, although a chain of selects may ask for it many times."""
    built: dict[ten.Builder, SSAValue] = {}
    return lambda b: built[b] if b in built else built.setdefault(b, later(b))
