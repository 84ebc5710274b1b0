"""The sizes that vary in a random program, and how one function serves as its static twin too."""

import math
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

import backlit as bl
from backlit.dialects.sizes import bound, evaluated, key_of, lowest, varies

_VALUES = ContextVar("values", default=None)


@contextmanager
def fixed(values):
    """Within it, `now` gives integers: each dim has its value. With None, the dims stay."""
    token = _VALUES.set(values)
    try:
        yield
    finally:
        _VALUES.reset(token)


def now(item):
    """A size, or a shape or an index that holds some, as the step that is being traced needs it."""
    if isinstance(item, tuple | list):
        return type(item)(map(now, item))
    if isinstance(item, slice):
        return slice(*now((item.start, item.stop, item.step)))
    return item if _VALUES.get() is None else evaluated(item, _VALUES.get())


def same(first, second):
    """Whether two shapes are equal in every call."""
    return list(map(key_of, first)) == list(map(key_of, second))


def most_of(shape):
    return math.prod(map(bound, shape))


@dataclass(frozen=True, eq=False)
class Value:
    """A value of a program: its shape, which may vary, and its elements at the dims' bounds."""

    shape: tuple
    array: np.ndarray

    dtype = property(lambda self: self.array.dtype)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: most_of(self.shape))
    may_be_empty = property(lambda self: not all(map(lowest, self.shape)))
    varying_axes = property(lambda self: {a: n for a, n in enumerate(self.shape) if varies(n)})

    def at(self, values):
        """An argument for a call at these sizes: as many of the elements as it needs."""
        return np.resize(self.array, [evaluated(n, values) for n in self.shape])


def random_dims(rng, bounds, suffix):
    """One to three dims. Each program has its own, since several are compiled together."""
    highs = rng.choices([n for n in bounds if n > 1], k=rng.choice([1, 2, 2, 3]))
    lows = [rng.choice([1] * 8 + [0, min(3, high - 1)]) for high in highs]
    return [bl.Dim(f"{x}{suffix}", min=low, max=high) for x, low, high in zip("tub", lows, highs)]


def random_size(rng, dims):
    t, u = rng.choice(dims), rng.choice(dims)
    shorter = t - min(t.min, 1)
    return rng.choice([shorter, t + 1, t + u, (t + 1) // 2, t // 3, t * u, 2 * t, 16 * t])


def calls_of(rng, dims):
    """The dims' values in four calls: the bounds, the least, and two between."""
    between = [
        {dim.name: rng.randint(dim.min, dim.max) for dim in dims},
        {
            dim.name: rng.choice([dim.min, dim.min + 1, dim.max // 2 + 1, dim.max - 1])
            for dim in dims
        },
    ]
    return [{dim.name: dim.max for dim in dims}, {dim.name: dim.min for dim in dims}, *between]
