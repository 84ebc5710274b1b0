"""The middle of the builder: `Index` expressions as values, and the loops that give them variables.

A variable is bound to a scalar or to a vector; an expression in a vector variable is a vector.
Ranges must be true of every lane, masked off or not, since they decide widths and signedness.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from itertools import count
from math import prod

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ...dialects import shared
from ...dialects.index import ZERO, Atom, FloorDiv, Guard, Index, Mod, Var, magnitude
from ...dialects.registers import lanes_of, register, register_of
from ...dialects.sizes import Dim, Least, Named, Quotient, Size, bound, lowest, minimum, surely
from ...dialects.types import BOOL, I32, I64, DType, buffer
from .values import Values

_NO_WRAP = arith.IntegerOverflowAttr([arith.IntegerOverflowFlag.NSW])


@dataclass
class Body:
    """A loop or a conditional. Assign to `values` inside it; afterwards they are its results."""

    values: Sequence[SSAValue]
    index: Index = ZERO


class Indices(Values):
    """With `narrow`, as on a GPU, scalar indices are 32-bit where they fit. Vectors always are."""

    def __init__(
        self, ops: shared.Stamped, buffer_types: Sequence[Attribute], narrow: bool = False
    ) -> None:
        super().__init__(ops, buffer_types)
        self.narrow = narrow
        self._bound: dict[Var, SSAValue] = {}
        self._vector_variables: set[Var] = set()
        self._serial = count()
        self.dims: list[Dim] = []
        """Each has a parameter that holds its value. They come before `buffers`, in this order."""
        self._dim_values: dict[str, SSAValue] = {}

    def bind(self, variable: Var, value: SSAValue) -> None:
        """From now on `variable` stands for `value`, a scalar or a vector of i32 or i64."""
        self._bound[variable] = value
        if lanes_of(value) > 1:
            self._vector_variables.add(variable)
        else:
            self._vector_variables.discard(variable)

    def bind_dim(self, dim: Dim, value: Index) -> None:
        """From now on `dim` stands for a size that the kernel has read, and not for the call's."""
        self._dim_values[dim.name] = self.index(value, I64)

    def variable(self, value: SSAValue, extent: int, low: int = 0) -> Index:
        """A value in low <= value < extent, as an index."""
        variable = Var(f"${next(self._serial)}", extent - low)
        if low:
            element = register_of(value.type)[0] if bound(extent) - low < 1 << 31 else I64
            value = self.convert(value, element)
            value = self._arithmetic(arith.AddiOp, value, self.constant(-low, element))
        self.bind(variable, value)
        return variable.index + low

    def within(self, index: Index, extent: int) -> Index:
        """An index that an enclosing condition keeps in range(extent), with that range."""
        if Guard(0, index, extent).always:
            return index
        return self.variable(self.index(index), extent)

    def identifier(self, kind: type[Operation], extent: int, element: DType = I64) -> Index:
        """The result of an op with no operands, such as `simd.task`, as an index below `extent`."""
        return self.variable(self.pure(kind, (), element.type, True), extent)

    def lane(self, lanes: int) -> Index:
        """The number of each of `lanes` lanes. Accesses that step by 1 along it are contiguous."""
        variable = Var("$lane", lanes)
        if lanes > 1:
            self.bind(variable, self.iota(lanes))
        return variable.index

    def lanes_in(self, index: Index) -> int:
        """How many lanes the value of an index has."""
        vectors = self._vector_variables.intersection(index.variables)
        return lanes_of(self._bound[next(iter(vectors))]) if vectors else 1

    def index(self, index: Index | int, element: DType | None = None) -> SSAValue:
        """The value of an index, as an integer of type `element` if that is given."""
        index = Index.of(index)
        value = self._sum(index, self._width(index))
        return value if element is None else self.convert(value, element)

    def _width(self, *indices: Index) -> DType:
        """The type in which no partial sum of any of the indices overflows."""
        if not self.narrow and all(self._vector_variables.isdisjoint(i.variables) for i in indices):
            return I64
        for index in indices:
            sizes = (magnitude(factor) * max(-atom.low, atom.high) for atom, factor in index.terms)
            if magnitude(index.constant) + sum(sizes) >= 1 << 31:
                return I64
        return I32

    def _sum(self, index: Index, element: DType) -> SSAValue:
        """The accesses of an unrolled tile share a few sums, so each is worked out only once."""
        key = index.key, element, *map(id, map(self._bound.get, index.variables))
        if (value := self._made.get(key)) is None:
            value = self._made[key] = self._new_sum(index, element)
            self._scopes[self.depth(value)].keys.append(key)
        return value

    def _new_sum(self, index: Index, element: DType) -> SSAValue:
        """Adds the outermost terms first, so that partial sums leave the loops."""
        terms: list[tuple[int, int, SSAValue]] = []
        for atom, factor in index.terms:
            value = self.convert(self._atom(atom), element)
            if factor != 1:
                value = self._arithmetic(arith.MuliOp, value, self._extent(factor, element))
            terms.append((self.depth(value), lanes_of(value), value))
        if index.constant or not terms:
            terms.append((0, 1, self._extent(index.constant, element)))
        terms.sort(key=lambda term: term[:2])
        total = terms[0][2]
        for _, _, value in terms[1:]:
            total = self._arithmetic(arith.AddiOp, total, value)
        return total

    def _extent(self, n: int, element: DType) -> SSAValue:
        """An integer, or the value of a size in this call. It is computed at the kernel's top."""
        if not isinstance(n, Size):
            return self.constant(n, element)
        most = sum(abs(k) * prod(max(-x.low, x.high) for x in term) for term, k in n.terms.items())
        wide = I32 if self.narrow and most < 1 << 31 else I64
        terms = [
            [self.convert(self._factor(x), wide) for x in term]
            + ([self.constant(k, wide)] if k != 1 or not term else [])
            for term, k in n.terms.items()
        ]
        products = (reduce(partial(self._arithmetic, arith.MuliOp), each) for each in terms)
        return self.convert(reduce(partial(self._arithmetic, arith.AddiOp), products), element)

    def _factor(self, factor: object) -> SSAValue:
        if isinstance(factor, Named):
            return self._dim(factor.dim)
        assert isinstance(factor, Least | Quotient)
        if isinstance(factor, Least):
            pair = self._pair(Index.of(factor.first), Index.of(factor.second))
            return self._arithmetic(arith.MinSIOp, *pair)
        return self._atom(FloorDiv(Index.of(factor.first), factor.second))

    def _dim(self, dim: Dim) -> SSAValue:
        if dim.name not in self._dim_values:
            parameter = self._scopes[0].block.insert_arg(buffer(1, I64), len(self.dims))
            parameter.name_hint = "size"
            operands = parameter, self.constant(0, I64)
            load = self._append(shared.LoadOp, operands, (I64.type,), {}, depth=0)
            self._dim_values[dim.name] = load.results[0]
            self.dims.append(dim)
        return self._dim_values[dim.name]

    def _atom(self, atom: Atom) -> SSAValue:
        if isinstance(atom, Var):
            return self._bound[atom]
        assert isinstance(atom, FloorDiv | Mod)
        divisor, is_quotient = atom.divisor, isinstance(atom, FloorDiv)
        if (
            not isinstance(divisor, Size) and divisor & (divisor - 1) == 0
        ):  # in two's complement, shifts and masks round down
            of = self._sum(atom.of, element := self._width(atom.of, Index.of(divisor)))
            if is_quotient:
                shift = self.constant(divisor.bit_length() - 1, element)
                return self._arithmetic(arith.ShRSIOp, of, shift)
            return self._arithmetic(arith.AndIOp, of, self.constant(divisor - 1, element))
        if lowest(divisor) == 0:  # then no point is there, but this may have left its loop
            divisor = divisor + 1 - minimum(divisor, 1)
        lift = max(-(atom.of.low // lowest(divisor)), 0)  # multiples that make it unsigned
        lifted = atom.of + lift * divisor
        of = self._sum(lifted, element := self._width(lifted, Index.of(divisor)))
        kind = arith.DivUIOp if is_quotient else arith.RemUIOp
        value = self._arithmetic(kind, of, self._extent(divisor, element))
        if is_quotient and lift:
            return self._arithmetic(arith.AddiOp, value, self.constant(-lift, element))
        return value

    def _arithmetic(self, kind: type[Operation], lhs: SSAValue, rhs: SSAValue) -> SSAValue:
        operands = self.matched(lhs, rhs)
        type = register(*register_of(operands[0].type))
        if kind is arith.AddiOp or kind is arith.MuliOp:
            return self.pure(kind, operands, type, True, overflowFlags=_NO_WRAP)
        return self.pure(kind, operands, type, True)

    def _pair(self, first: Index, second: Index) -> tuple[SSAValue, SSAValue]:
        element = self._width(first, second)
        return self._sum(first, element), self._sum(second, element)

    def minimum(self, first: Index | int, second: Index | int) -> Index:
        first, second = Index.of(first), Index.of(second)
        if (gap := first - second).high <= 0 or gap.low >= 0:
            return first if gap.high <= 0 else second
        if not (first.terms or second.terms):
            return Index.of(minimum(first.constant, second.constant))
        value = self._arithmetic(arith.MinSIOp, *self._pair(first, second))
        low = min(first.low, second.low, 0)
        return self.variable(value, min(first.high, second.high) + 1, low)

    def maximum(self, first: Index | int, second: Index | int) -> Index:
        first, second = Index.of(first), Index.of(second)
        if (gap := first - second).high <= 0 or gap.low >= 0:
            return second if gap.high <= 0 else first
        value = self._arithmetic(arith.MaxSIOp, *self._pair(first, second))
        low = min(max(first.low, second.low), 0)
        return self.variable(value, max(first.high, second.high) + 1, low)

    def xor(self, first: Index, second: Index) -> Index:
        """Of two indices that are not negative, as swizzles need."""
        assert first.low >= 0 and second.low >= 0
        if first.low == first.high and second.low == second.high:
            return Index.of(first.constant ^ second.constant)
        value = self._arithmetic(arith.XOrIOp, *self._pair(first, second))
        return self.variable(value, 1 << max(first.high, second.high).bit_length())

    def below(self, first: Index | int, second: Index | int) -> SSAValue | None:
        """The mask of first < second; None if that always holds."""
        gap = Index.of(first) - second
        return self.holds([Guard(min(gap.low, 0), gap, 0)])

    def holds(self, guards: Iterable[Guard]) -> SSAValue | None:
        """The mask of the lanes in which all guards hold; None if they always do."""
        tests: list[SSAValue] = []
        for guard in guards:
            if guard.never:
                return self.constant(0, BOOL)
            index = guard.index - guard.index.constant
            low, high = guard.low - guard.index.constant, guard.high - guard.index.constant
            if not surely(index.least >= low):
                tests.append(self.compare("ge", *self._pair(index, Index.of(low))))
            if not surely(index.most < high):
                tests.append(self.compare("lt", *self._pair(index, Index.of(high))))
        mask = None
        for test in sorted(tests, key=lambda test: (self.depth(test), lanes_of(test))):
            mask = self.both(mask, test)
        return mask

    @contextmanager
    def loop(
        self,
        stop: Index | int,
        values: Sequence[SSAValue] = (),
        *,
        start: Index | int = 0,
        step: int = 1,
        unroll: int | None = None,
    ) -> Iterator[Body]:
        """`for index in range(start, stop, step)`, carrying `values`. One trip makes no loop."""
        trips = (Index.of(stop) - start + (step - 1)) // step
        if trips.low == trips.high == 1:
            yield Body(list(values), Index.of(start))
            return
        element = self._width(trips)
        limits = self.constant(0, element), self._sum(trips, element), self.constant(1, element)
        types = [value.type for value in values]
        block = Block(arg_types=[element.type, *types])
        self._open(block, conditional=False)
        counter = self.variable(block.args[0], trips.most if trips.high > 1 else 1)
        body = Body(list(block.args[1:]), counter * step + start)
        yield body
        self._yield(body.values, types)
        op = scf.ForOp.create(
            operands=[*limits, *values], result_types=types, regions=[Region(block)]
        )
        if unroll is not None:
            op.attributes["unroll"] = IntegerAttr(unroll, i64)
        body.values = list(self.insert(op))

    @contextmanager
    def when(self, condition: SSAValue | None, values: Sequence[SSAValue] = ()) -> Iterator[Body]:
        """Runs if a scalar condition is true, or None. Otherwise `values` stay as they are."""
        body = Body(list(values))
        if condition is None:
            yield body
            return
        types = [value.type for value in values]
        self._open(taken := Block(), conditional=True)
        yield body
        self._yield(body.values, types)
        other = Region(Block([scf.YieldOp.create(operands=values)])) if values else Region()
        body.values = self._if(condition, types, Region(taken), other)

    @contextmanager
    def portion(self, number: Index, first: int, count: int) -> Iterator[Index]:
        """Runs for `count` tasks or blocks from `first` on, and numbers them from 0."""
        with self.when(self.holds([Guard(first, number, first + count)])):
            yield self.within(number - first, count)

    def choose(
        self,
        condition: SSAValue | None,
        then: Callable[[], Sequence[SSAValue] | None],
        otherwise: Callable[[], Sequence[SSAValue] | None],
    ) -> Sequence[SSAValue]:
        """An `if` with an `else`. The two functions give values of the same types, or none."""
        if condition is None or self.number(condition) is not None:
            return (then if condition is None or self.number(condition) else otherwise)() or ()
        self._open(taken := Block(), conditional=True)
        values = then() or ()
        self._yield(values, types := [value.type for value in values])
        self._open(other := Block(), conditional=True)
        self._yield(otherwise() or (), types)
        return self._if(condition, types, Region(taken), Region(other))

    def _if(self, condition: SSAValue, types: list[Attribute], *regions: Region) -> list[SSAValue]:
        op = scf.IfOp.create(operands=[condition], result_types=types, regions=regions)
        return list(self.insert(op))

    def _yield(self, values: Sequence[SSAValue], types: Sequence[Attribute]) -> None:
        pairs = zip(values, types, strict=True)
        self.effect(scf.YieldOp, [self.splat(value, register_of(type)[1]) for value, type in pairs])
        self._close()
