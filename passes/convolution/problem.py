"""A convolution's sizes and tensors, with a name for each axis, so that a method fits any layout.

n  images      g  groups      c  input channels of a group      o  output channels of a group
h0, h1, ...  the input's pixels      k0, k1, ...  taps      i0, i1, ...  the output's pixels
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import NamedTuple

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, SSAValue

from ...dialects import ten
from ...dialects.index import Guard, Index, Var
from ...dialects.index_syntax import Access
from ...dialects.sizes import bound, varies
from ...dialects.target import Target
from ...dialects.types import BOOL, DType, dtype_of, shape_of, tensor

Read = tuple[SSAValue, Access]
Indices = Mapping[str, Index]


def stored(b: ten.Builder, x: SSAValue) -> SSAValue:
    """`x`, written to memory as it is by a kernel that its readers do not join."""
    if isinstance(x.owner, ten.BarrierOp) and ten.STORED in x.owner.attributes:
        return x
    op = ten.BarrierOp([x], 0)
    op.attributes[ten.STORED] = UnitAttr()
    return b.value(op)


def transposes(x: SSAValue, order: Sequence[int]) -> bool:
    """Whether permuting `x` changes its innermost axis."""
    long = [axis for axis in order if shape_of(x)[axis] != 1]
    return bool(long) and long[-1] != max(long)


class Named(NamedTuple):
    """A tensor, and the names of its axes."""

    value: SSAValue
    names: Sequence[str]

    def read(self, at: Indices, guards: Sequence[Guard] = ()) -> Read:
        open = tuple(guard for guard in guards if not guard.always)
        return self.value, Access(tuple(at[name] for name in self.names), open)


class Axis(NamedTuple):
    """How the window slides along one axis: h = stride * i + dilation * k - low."""

    h: Var
    k: Var
    i: Var
    stride: int
    dilation: int
    low: int

    @property
    def is_pointwise(self) -> bool:
        return (self.k.extent, self.stride, self.low, self.h.extent) == (1, 1, 0, self.i.extent)

    @property
    def pixel(self) -> Index:
        return self.i.index * self.stride + self.k.index * self.dilation - self.low


@dataclass(frozen=True)
class Problem:
    b: ten.Builder
    target: Target
    gives: str
    tensors: Mapping[str, Named]
    """The two that are given, by role."""
    extents: Mapping[str, int]
    """Of n, c, o and the axes of `groups`."""
    groups: Sequence[str]
    axes: Sequence[Axis]
    channels_last: bool

    @staticmethod
    def of(op: ten.ConvOp, target: Target) -> Problem:
        (x, w, y), groups = op.shapes, op.groups.data
        sizes = zip(x[2:], w[2:], y[2:], op.stride.data, op.dilation.data, op.low.data)
        axes = [
            Axis(Var(f"h{n}", h), Var(f"k{n}", k), Var(f"i{n}", i), stride, dilation, low)
            for n, (h, k, i, stride, dilation, low) in enumerate(sizes)
        ]
        extents = {"n": x[0], "g": groups, "c": w[1], "o": w[0] // groups}
        b, tensors, is_last = ten.Builder(op), dict[str, Named](), op.channels_last is not None
        problem = Problem(b, target, op.gives.data, tensors, extents, ["g"], axes, is_last)
        for role, value in zip(op.given, op.operands):
            if role != "weight" and isinstance(source := value.owner, ten.PermuteOp):
                value = stored(b, value) if transposes(source.input, source.order.data) else value
            names = problem.names(role)
            tensors[role] = Named(b.reshape(value, problem.shape(names)), names)
        return problem

    def delivered(self, result: Named, like: SSAValue) -> SSAValue:
        """A method's result, in the layout and the type of the op's."""
        value = self.b.cast(result.value, dtype_of(like))
        found = self.arranged(Named(value, result.names), self.names(self.gives), apart=True)
        return self.b.reshape(found.value, shape_of(like))

    @property
    def variables(self) -> dict[str, Var]:
        found = {name: Var(name, extent) for name, extent in self.extents.items()}
        return found | {x.name: x for axis in self.axes for x in (axis.h, axis.k, axis.i)}

    @property
    def indices(self) -> dict[str, Index]:
        return {name: each.index for name, each in self.variables.items()}

    @property
    def dtype(self) -> DType:
        return dtype_of(next(iter(self.tensors.values())).value)

    @property
    def taps(self) -> list[str]:
        return [axis.k.name for axis in self.axes]

    @property
    def is_depthwise(self) -> bool:
        return self.extents["c"] == self.extents["o"] == 1

    @property
    def is_tuned(self) -> bool:
        """Whether the CPU's strategies for windows will take its kernels."""
        is_fixed = not any(map(varies, self.shape([*self.groups, "c", "o", *self.taps])))
        return self.channels_last and not self.target.is_cuda and self.dtype.is_float and is_fixed

    def shape(self, names: Sequence[str]) -> list[int]:
        variables = self.variables
        return [variables[name].extent for name in names]

    def count(self, names: Sequence[str]) -> int:
        return bound(math.prod(self.shape(names)))

    def names(self, role: str) -> list[str]:
        """The axes of a tensor as the op has it, with the groups split off the channels."""
        if role == "weight":
            return [*self.groups, "o", "c", *self.taps]
        image = [(axis.h if role == "input" else axis.i).name for axis in self.axes]
        channels = [*self.groups, "c" if role == "input" else "o"]
        return ["n", *image, *channels] if self.channels_last else ["n", *channels, *image]

    def weight_names(self, lanes: str) -> list[str]:
        """The layout of weights for vectors along c or o, or if it is depthwise, the groups."""
        if self.is_depthwise:
            return ["c", "o", *self.taps, *self.groups]
        return [*self.groups, "c" if lanes == "o" else "o", *self.taps, lanes]

    def arranged(self, x: Named, names: Sequence[str], apart: bool = False) -> Named:
        """With `apart`, a change of layout does not join the kernel that computes `x`."""
        order = [x.names.index(name) for name in names]
        long = [axis for axis in order if shape_of(x.value)[axis] != 1]
        value = self.stored(x).value if apart and long != sorted(long) else x.value
        return Named(self.b.permute(value, order), names)

    def stored(self, x: Named) -> Named:
        return Named(stored(self.b, x.value), x.names)

    def contracted(self, lhs: Named, rhs: Named, names: Sequence[str]) -> Named:
        letters = dict(zip(dict.fromkeys([*lhs.names, *rhs.names]), ascii_letters))
        left, right, result = (
            "".join(map(letters.__getitem__, x)) for x in (lhs[1], rhs[1], names)
        )
        spec, wide = f"{left},{right}->{result}", self.dtype.accumulator
        return Named(self.b.contract(spec, lhs.value, rhs.value, wide), names)

    def inside(self, guards: Sequence[Guard]) -> Read:
        """A read of whether all of `guards` hold."""
        return Named(self.b.full((), True, BOOL), ()).read({}, guards)

    def compute(
        self,
        axes: Sequence[Var],
        reads: Sequence[Read],
        term: Callable[..., SSAValue] = lambda s, x: x,
        over: Sequence[Var] = (),
    ) -> Named:
        """The sum over `over` of `term(builder, *elements)`."""
        body = Block(arg_types=[tensor((), dtype_of(x)) for x, _ in reads])
        scalars = ten.Builder(body, self.b.location)
        scalars.insert(ten.YieldOp(term(scalars, *body.args)))
        op = ten.ComputeOp(axes, reads, body, "add" if over else None, over)
        return Named(self.b.value(op), [axis.name for axis in axes])
