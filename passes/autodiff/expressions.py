"""Gradients of tensor expressions, as tensor expressions.

    y[i] = sum(k) f(x[a(i, k)], ...)   =>   dx[j] = sum(i, k where a(i, k) = j) dy[i] f'(...)

A sum of products of two reads has gradients of that same form, so that they too run on the
matmul schedule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Block, SSAValue

from ...dialects import ten
from ...dialects.index import FloorDiv, Guard, Mod, Var, bounds
from ...dialects.index_syntax import Access
from ...dialects.types import dtype_of, shape_of, tensor
from ..editing import body_ops, copy_body, erase_dead, terminator
from ..rounding import ceil_div
from .inversion import Preimage, invert
from .reductions import product_of_others
from .sweep import Backward, Cotangents, pullback

Read = tuple[SSAValue, Access]


@pullback(ten.ComputeOp)
def compute_pullback(b: Backward, op: ten.ComputeOp, dy: SSAValue) -> Cotangents:
    axes, over = op.axes.data, op.over.data
    if not all(axis.extent for axis in axes + over):
        return [None] * len(op.inputs)
    kind = op.kind.data if op.kind and over else "add"
    reads = list(zip(op.inputs, op.accesses, strict=True))
    at_result = _at(axes)
    incoming, extremum = (dy, at_result), None
    if kind == "mul":
        terms = _compute(b, axes + over, reads, lambda s, xs: copy_body(s, op.body.block, xs)[1][0])
        reduced = range(len(axes), len(axes + over))
        others = b.cast(product_of_others(b, b.widen(terms), reduced), dtype_of(dy))
        incoming = b.chain(b.restore(dy, reduced, terms), others), _at(axes + over)
    elif kind != "add":
        extremum = op.result, at_result

        def is_tied(s: Backward, xs: Sequence[SSAValue]) -> SSAValue:
            (term,) = copy_body(s, op.body.block, xs[:-1])[1]
            return s.cast(s.apply("eq", term, xs[-1]), dtype_of(dy).accumulator)

        ties = _compute(b, axes, [*reads, extremum], is_tied, over)
        incoming = b.cast(b.chain(b.widen(dy), b.div(1, ties)), dtype_of(dy)), at_result
    gradient = _Gradient(b, op, reads, incoming, extremum)
    return [gradient.of(at) if b.wants(x) else None for at, x in enumerate(op.inputs)]


@dataclass(frozen=True)
class _Gradient:
    b: Backward
    op: ten.ComputeOp
    reads: list[Read]
    incoming: Read
    """The cotangent of the body's value at each point."""
    extremum: Read | None
    """For max and min, the result: only the points that reach it count."""

    def of(self, at: int) -> SSAValue | None:
        b, (x, access) = self.b, self.reads[at]
        shape, space = shape_of(x), self.op.axes.data + self.op.over.data
        if 0 in shape or any(guard.never for guard in access.guards):
            return None
        names = _unused_names({axis.name for axis in space}, 2 * len(shape))
        axes = [Var(name, extent) for name, extent in zip(names, shape)]
        points = invert(access, space, [axis.index for axis in axes])
        if not self._is_product():
            return self._general(at, axes, points)

        # Under a stride, each phase of an axis meets its own weights: make the phase an axis.
        phased, element, start = [], [], []
        for axis, name in zip(axes, names[len(shape) :]):
            period, shift = _period(axis, points)
            major, phase = Var(axis.name, ceil_div(axis.extent + shift, period)), Var(name, period)
            phased += [major, phase] if period > 1 else [axis]
            element.append(major.index * period + phase.index - shift)
            start.append(shift)
        # What lies outside is sliced off. A guard for it would tie the phases to both factors.
        points = invert(access, space, element)
        inside = [Guard(0, index, extent) for index, extent in zip(element, shape)]
        guards = [guard for guard in points.guards if guard not in inside]
        dx = self._product(at, phased, replace(points, guards=guards))
        dx = b.reshape(dx, [index.high - index.low + 1 for index in element])
        return b.slice(dx, start, [shift + extent for shift, extent in zip(start, shape)])

    def _is_product(self) -> bool:
        """Whether the op is a sum of products of two reads, which may be widened first."""
        body, op = self.op.body.block, self.op
        if len(self.reads) != 2 or not op.over.data or not op.kind or op.kind.data != "add":
            return False
        product = terminator(body).operands[0].owner
        if not isinstance(product, ten.MulOp):
            return False
        factors = {
            x.owner.inputs[0] if isinstance(x.owner, ten.CastOp) else x for x in product.inputs
        }
        first, second = map(dtype_of, body.args)
        widths = first, first.accumulator
        return factors == set(body.args) and first is second and dtype_of(op.result) in widths

    def _product(self, at: int, axes: Sequence[Var], points: Preimage) -> SSAValue:
        dtype = dtype_of(self.reads[at][0])
        incoming = self.b.cast(self.incoming[0], dtype), self.incoming[1]
        (dy, first), (other, second) = (_moved(x, points) for x in (incoming, self.reads[1 - at]))
        for guard in points.guards:  # a zero in either factor will do
            if guard in first.guards or guard in second.guards:
                continue
            variables = guard.index.variables
            if variables <= second.variables and not variables <= first.variables:
                second = Access(second.indices, (*second.guards, guard))
            else:
                first = Access(first.indices, (*first.guards, guard))
        is_widened = len(body_ops(self.op.body.block)) > 1

        def product(s: Backward, xs: Sequence[SSAValue]) -> SSAValue:
            return s.mul(*(s.widen(x) if is_widened else x for x in xs))

        reads = [(dy, first), (other, second)]
        return self.b.cast(_compute(self.b, axes, reads, product, points.free), dtype)

    def _general(self, at: int, axes: Sequence[Var], points: Preimage) -> SSAValue:
        reads = [_moved(read, points) for read in (*self.reads, *filter(None, [self.extremum]))]
        reads[at] = self.reads[at][0], _at(axes)
        dy, access = _moved(self.incoming, points)
        guards = tuple(dict.fromkeys((*access.guards, *points.guards)))

        def term(s: Backward, xs: Sequence[SSAValue]) -> SSAValue:
            ops, (y,) = copy_body(s, self.op.body.block, xs[: len(self.reads)])
            seed = s.select(s.apply("eq", y, xs[-2]), xs[-1], 0) if self.extremum else xs[-1]
            return s.or_zeros(s.pull_back(ops, [(y, seed)], [xs[at]]), [xs[at]])[0]

        reads.append((dy, Access(access.indices, guards)))
        return _compute(self.b, axes, reads, term, points.free)


def _at(axes: Sequence[Var]) -> Access:
    return Access(tuple(axis.index for axis in axes))


def _unused_names(taken: set[str], count: int) -> list[str]:
    return [f"j{n}" for n in range(count + len(taken)) if f"j{n}" not in taken][:count]


def _period(axis: Var, points: Preimage) -> tuple[int, int]:
    """d and c, if the points depend on `axis` through (axis + c) floordiv d; otherwise 1 and 0."""
    for value in points.values.values():
        for atom, _ in value.terms:
            if isinstance(atom, FloorDiv | Mod) and atom.of.terms == ((axis, 1),):
                return atom.divisor, atom.of.constant % atom.divisor
    return 1, 0


def _moved(read: Read, points: Preimage) -> Read:
    """A read at the points, guarded where it could leave its tensor."""
    x, access = read[0], read[1].substitute(points.values)
    guards = [guard for guard in dict.fromkeys(access.guards) if not guard.always]
    for index, extent in zip(access.indices, shape_of(x), strict=True):
        low, high = bounds(index, guards)
        if low < 0 or high >= extent:
            guards.append(Guard(0, index, extent))
    return x, Access(access.indices, tuple(guards))


def _compute(
    b: Backward,
    axes: Sequence[Var],
    reads: Sequence[Read],
    term: Callable[[Backward, Sequence[SSAValue]], SSAValue],
    over: Sequence[Var] = (),
) -> SSAValue:
    """The sum of `term` of the elements read. Reads that it does not use are left out."""
    body = Block(arg_types=[tensor((), dtype_of(x)) for x, _ in reads])
    scalars = Backward(b.program, body, b.location)
    scalars.insert(ten.YieldOp(term(scalars, body.args)))
    erase_dead(body)
    used = [read for read, argument in zip(reads, body.args) if argument.first_use is not None]
    for argument in [each for each in body.args if each.first_use is None]:
        body.erase_arg(argument)
    return b.value(ten.ComputeOp(axes, used, body, "add" if over else None, over))
