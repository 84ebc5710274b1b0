"""A random program, which is evaluated while it grows so that its values stay meaningful."""

import math
import random
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

import backlit as bl
from backlit.dialects.sizes import bound, evaluated
from backlit.dialects.types import DTYPES, from_numpy
from backlit.frontend.tracing import Trace

from .sizes import Value, fixed, most_of, now, random_size, same

TYPES = [each.numpy for each in DTYPES]
FLOATS = [each.numpy for each in DTYPES if each.is_float]
INTEGERS = [each.numpy for each in DTYPES if each.is_integer]
F32, F64, BOOL = np.dtype("float32"), np.dtype("float64"), np.dtype("bool")

# Extents just past a vector, a tile, a block and the point where threads start, and the most
# elements of a tensor, for programs of three sizes.
SIZES = [
    ((1, 2, 3, 4, 5, 6, 7, 8, 9), 1 << 11),
    ((1, 2, 3, 5, 8, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65), 1 << 14),
    ((1, 2, 3, 7, 16, 33, 64, 96, 127, 128, 129, 200, 256, 257, 513, 1025, 4100, 70001), 1 << 18),
]

IS_REFERENCE = ContextVar("IS_REFERENCE", default=False)
"""Whether the program is being traced for the oracle."""


def kind_of(x):
    """One of "biuf", for an array or a type."""
    return from_numpy(np.dtype(getattr(x, "dtype", x))).kind


def _listed(made):
    return made if isinstance(made, list) else [made]


class Rejected(Exception):
    """The step that was tried does not fit the program."""


@dataclass(frozen=True)
class Step:
    name: str
    function: Callable
    operands: tuple[int, ...]
    results: tuple[int, ...]


class Program:
    """Values are numbered. Those that no step gives are the inputs.

    A `wild` program has NaNs and infinities. A `smooth` one has no floats but f64, and true
    gradients, so that finite differences apply.

    Extents may vary with `dims`. A step's function passes each size that it closes over through
    `now`, so that it also traces as the static program of one call.
    """

    def __init__(self, rng: random.Random, size: int, wild: bool, smooth: bool, dims=(), depth=0):
        self.rng, self.size, self.wild, self.smooth, self.depth = rng, size, wild, smooth, depth
        self.dims, self.bounds = dims, {dim.name: dim.max for dim in dims}
        self.values: list[Value] = []
        self.steps: list[Step] = []
        extents, self.most = SIZES[size]
        self.extents = rng.choices(extents, k=4) + rng.choices(SIZES[0][0], k=2)
        self.extents += [0] * (rng.random() < 0.1)
        if dims:
            self.extents[: len(dims)] = [*dims, *dims, *dims[:1], random_size(rng, dims)]
        self.float = F64 if smooth else rng.choice([F32] * 4 + FLOATS)

    def inner(self):
        """An empty program for the body of a region."""
        body = Program(self.rng, self.size, self.wild, self.smooth, self.dims, self.depth + 1)
        body.extents, body.float, body.most = self.extents, self.float, self.most // 4
        return body

    def __getitem__(self, number):
        return self.values[number]

    def chance(self, probability):
        return self.rng.random() < probability

    def extent(self):
        return self.rng.choice(self.extents)

    def shape(self, rank=None):
        rank = self.rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]) if rank is None else rank
        shape = [self.extent() for _ in range(rank)]
        while math.prod(max(bound(n), 1) for n in shape) > self.most:
            shape[self.rng.randrange(rank)] = self.rng.randint(1, 4)
        return tuple(shape)

    def dtype(self, kinds="biuf"):
        if "f" in kinds and self.chance(0.6):
            return self.float
        allowed = (each for each in TYPES if kind_of(each) in kinds)
        return self.rng.choice([t for t in allowed if not self.smooth or t not in FLOATS[:3]])

    def data(self, shape, dtype):
        if most_of(shape) > self.most:
            raise Rejected
        shape = self.largest(shape)
        rng = np.random.default_rng(self.rng.getrandbits(32))
        if kind_of(dtype) != "f":
            if dtype == BOOL:
                return np.asarray(rng.random(shape) < 0.5)
            limit = 1 << 63 if self.chance(0.3) else 9
            return np.asarray(rng.integers(-limit, limit, shape)).astype(dtype)
        x = rng.normal(size=shape)
        if not self.smooth and self.chance(0.25):  # ties and zeros
            x = np.round(x * 2) / 2
        if self.wild and self.chance(0.5):
            odd = rng.choice([math.nan, math.inf, -math.inf, -0.0, 0.0], shape)
            x = np.where(rng.random(shape) < self.rng.choice([0.002, 0.1]), odd, x)
        return np.asarray(x).astype(dtype)

    def largest(self, shape):
        """With each dim at its bound."""
        return tuple(evaluated(n, self.bounds) for n in shape)

    def value(self, array, shape=None):
        array = np.asarray(array)
        shape = array.shape if shape is None else tuple(shape)
        assert array.shape == self.largest(shape), f"{shape} is {array.shape} at {self.bounds}"
        return Value(shape, array)

    def input(self, array, shape=None):
        self.values.append(array if isinstance(array, Value) else self.value(array, shape))
        return len(self.values) - 1

    def fresh(self, shape, dtype):
        return self.input(self.data(tuple(shape), dtype), shape)

    def pick(self, kinds="biuf", rank=0):
        """A value with at least `rank` axes. Recent ones are likelier."""
        fits = [n for n, x in enumerate(self.values) if kind_of(x) in kinds and x.ndim >= rank]
        if not fits or self.chance(0.04):
            return self.fresh(self.shape(max(rank, self.rng.randint(0, 3))), self.dtype(kinds))
        return fits[-1 - int(self.rng.expovariate(0.45)) % len(fits)]

    def like(self, shape, dtype, broadcasts=False):
        """A value of this type: an old one, converted if need be, or a new input."""
        shape = tuple(shape)
        if broadcasts and self.chance(0.3):
            shape = tuple(1 if self.chance(0.4) else n for n in shape[self.rng.randint(0, 1) :])
        count = [math.prod(shape)]
        fits = [n for n, x in enumerate(self.values) if same([math.prod(x.shape)], count)]
        if not fits or self.chance(0.25):
            return self.fresh(shape, dtype)
        x = self.rng.choice(fits[-6:])
        if (
            same(self[x].shape, shape[::-1])
            and len(shape) > 1
            and (not same(shape, shape[::-1]) or self.chance(0.2))
        ):
            x = self.add("transpose", lambda x: bl.permute_dims(x, range(x.ndim)[::-1]), x)
        if not same(self[x].shape, shape):
            x = self.add("reshape", lambda x: bl.reshape(x, now(shape)), x)
        return x if self[x].dtype == dtype else self.add("cast", lambda x: bl.astype(x, dtype), x)

    def add(self, name, function, *operands):
        """Appends a step, and gives its last result."""
        given = [self[each] for each in operands]
        with fixed(self.bounds):
            arrays = [np.asarray(each) for each in _listed(function(*(x.array for x in given)))]
        if not all(map(self._acceptable, arrays)):
            raise Rejected
        shapes = [each.shape for each in arrays]
        if self.dims:
            with fixed(None), Trace() as trace:
                trace.dims.update(self.dims)
                made = function(*(trace.argument(x.shape, x.dtype) for x in given))
                shapes = [each.shape for each in _listed(made)]
        results = tuple(map(self.input, arrays, shapes))
        self.steps.append(Step(name, function, operands, results))
        return results[-1]

    def _acceptable(self, x):
        if x.size > self.most or x.ndim > 6 or (self.smooth and x.dtype in FLOATS[:3]):
            return False
        if kind_of(x) != "f":
            return True
        size = np.abs(x.astype(F64))
        return bool(np.all((size < 3e4) | (self.wild & ~np.isfinite(size))))

    def grow(self, count, moves):
        """Adds at least `count` steps. `moves` maps each function that adds some to its weight."""
        target = len(self.steps) + count
        while len(self.steps) < target:
            (move,) = self.rng.choices(list(moves), list(moves.values()))
            before = len(self.values), len(self.steps)
            try:
                move(self)
            except Rejected:
                del self.values[before[0] :], self.steps[before[1] :]

    def ends(self):
        """The results that no step uses."""
        used = {each for step in self.steps for each in step.operands}
        return [each for step in self.steps for each in step.results if each not in used]

    def slice(self, outputs, cuts=frozenset()):
        """The inputs and steps that `outputs` need, if the steps numbered in `cuts` are inputs."""
        needed, steps = set(outputs), []
        for number, step in reversed(list(enumerate(self.steps))):
            if number not in cuts and needed.intersection(step.results):
                needed = needed.difference(step.results).union(step.operands)
                steps.append(step)
        return sorted(needed), steps[::-1]

    def function(self, outputs, cuts=frozenset()):
        """The numbers of the inputs, and a function from a list of them to a list of `outputs`."""
        inputs, steps = self.slice(outputs, cuts)

        def run(arguments):
            values = dict(zip(inputs, arguments, strict=True))
            for step in steps:
                made = step.function(*(values[each] for each in step.operands))
                values.update(zip(step.results, _listed(made)))
            return [values[each] for each in outputs]

        return inputs, run
