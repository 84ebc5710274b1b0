"""Winograd's minimal filtering F(m, 3), after Lavin and Gray, as transforms and batched products.

Along one axis, m outputs of a window of 3 take m + 2 multiplications in place of 3 m:

    y = A' ((G w) * (B' x))      dw = G' sum(tiles) (A dy) * (B' x)

The input's gradient is the first form, of dy and the reversed weights. Two axes nest. With
channels, each of the (m + 2)^2 multiplications becomes a matmul over all tiles: a convolution with
that many groups and a window of one tap, which `direct.py` lowers. Other axes keep their windows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from ...dialects import ten
from ...dialects.index import Guard, Var
from ...dialects.sizes import bound, varies
from ...dialects.ten.convolution import Matrix
from ...dialects.types import F32
from ..costs.roofline import flops_per_cycle
from ..rounding import ceil_div
from .direct import directly
from .problem import Axis, Named, Problem
from .sums import repaired

TAPS = 3
POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
"""For each m, where the polynomials are evaluated, beside infinity. Points whose powers stay near 1
round least, pairs of opposite sign share their sums, and B is exact in binary. A larger m would
pass ten times the direct method's error.
"""
MIN_CHANNELS = 16
"""With fewer, the transforms take longer than the multiplications that they save."""
IMAGE_CYCLES, WEIGHT_CYCLES = 2.2, 3.2
"""To make, store and load an element of a transformed image, and of transformed weights. Tuned."""
LONG_RUNS = range(257, 513)
"""A matmul adds so many terms in one run. It cuts a longer sum into runs that round less."""
PACKING = 1.15
"""How much slower than a plain matmul one is that packs windows. Tuned."""

Tiles = Mapping[int, int]
"""For each axis that is transformed, m."""


def choose_tiles(p: Problem) -> Tiles:
    """The tiles that take the fewest cycles; none if the direct method does."""
    if not p.is_tuned or p.dtype is not F32 or min(p.shape("co")) < MIN_CHANNELS:
        return {}
    suit = [n for n, a in enumerate(p.axes) if (a.k.extent, a.stride, a.dilation) == (TAPS, 1, 1)]
    suit = [n for n in suit if not varies(p.axes[n].h.extent * p.axes[n].i.extent)]
    suit = suit[-2:]  # a third axis would round too much
    choices = itertools.product([None, *POINTS], repeat=len(suit))
    tilings = ({n: m for n, m in zip(suit, choice) if m} for choice in choices)
    accurate = (tiles for tiles in tilings if not _rounds_too_much(p, tiles))
    return min(accurate, key=lambda tiles: _cycles(p, tiles))


def _rounds_too_much(p: Problem, tiles: Tiles) -> bool:
    """Whether a weight's gradient would add large tiles in one long run."""
    counts = (ceil_div(bound(axis.i.extent), tiles.get(n, 1)) for n, axis in enumerate(p.axes))
    are_large = sum(m > min(POINTS) for m in tiles.values()) > 1
    return p.gives == "weight" and are_large and p.count("n") * math.prod(counts) in LONG_RUNS


def _cycles(p: Problem, tiles: Tiles) -> float:
    """For each group, on one core."""
    channels, outputs = p.shape("co")
    pixels, taps, window = p.count("n"), 1, 1
    for number, axis in enumerate(p.axes):
        length, m = bound((axis.h if p.gives == "input" else axis.i).extent), tiles.get(number)
        pixels *= ceil_div(length, m) * (m + TAPS - 1) if m else length
        taps *= m + TAPS - 1 if m else axis.k.extent
        window *= 1 if m else axis.k.extent
    product = 2 * pixels * window * channels * outputs / flops_per_cycle(p.target)
    images = (
        IMAGE_CYCLES * pixels * (channels + outputs) + WEIGHT_CYCLES * taps * channels * outputs
    )
    return product * (PACKING if window > 1 else 1) + (images if tiles else 0)


@cache
def _matrices(m: int) -> dict[str, np.ndarray]:
    """A, G and B' by Toom and Cook's construction: evaluate, multiply, interpolate."""
    points = POINTS[m]
    others = [[q for q in points if q != point] for point in points]
    scales = [math.prod(point - q for q in rest) for point, rest in zip(points, others)]
    powers = lambda n: np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]])
    basis = [*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points)]
    return {"A": powers(m), "G": powers(TAPS) / np.c_[[*scales, 1]], "B'": np.array(basis)}


def by_winograd(p: Problem, tiles: Tiles) -> Named:
    if "weight" in p.tensors:
        weight = p.stored(p.arranged(p.tensors["weight"], p.weight_names("o")))
        p = replace(p, tensors={**p.tensors, "weight": weight})
    rewrite = _Rewrite(p, tiles)
    product = directly(rewrite.inner(), repairs=False)
    return repaired(
        p, rewrite.weight_of(product) if p.gives == "weight" else rewrite.image_of(product)
    )


class _Rewrite:
    """The inner convolution has an axis of tiles for each transformed one, and groups a0, a1."""

    def __init__(self, p: Problem, tiles: Tiles) -> None:
        self.p, self.tiles = p, tiles
        self.points = {n: Var(f"a{n}", m + TAPS - 1) for n, m in tiles.items()}
        axes = list(p.axes)
        for n, m in tiles.items():
            h, k, i = axes[n][:3]
            count = ceil_div((h if p.gives == "input" else i).extent, m)
            axes[n] = Axis(Var(h.name, count), Var(k.name, 1), Var(i.name, count), 1, 1, 0)
        extents = {**p.extents, **{point.name: point.extent for point in self.points.values()}}
        groups = [*(point.name for point in self.points.values()), *p.groups]
        self.shell = replace(p, extents=extents, groups=groups, axes=axes)

    def inner(self) -> Problem:
        tensors = {
            role: self._weights(x) if role == "weight" else self._tiles(role, x)
            for role, x in self.p.tensors.items()
        }
        return replace(self.shell, tensors=tensors)

    def _transformed(self, x: Named, matrices: Sequence[np.ndarray]) -> Named:
        axes = [x.names.index(point.name) for point in self.points.values()]
        rows: list[Matrix] = [tuple(map(tuple, (each + 0.0).tolist())) for each in matrices]
        return self.p.stored(Named(self.p.b.value(ten.TransformOp(x.value, axes, rows)), x.names))

    def _each(self, name: str) -> list[np.ndarray]:
        return [_matrices(m)[name] for m in self.tiles.values()]

    def _tiles(self, role: str, x: Named) -> Named:
        """B' of overlapping tiles; but for the weight's gradient, A of the tiles of dy."""
        p, variables = self.p, self.shell.variables
        overlap = not (role == "output" and p.gives == "weight")
        at, guards = self.shell.indices, list[Guard]()
        for n, m in self.tiles.items():
            axis, point = p.axes[n], self.points[n]
            pixel = axis.h if role == "input" else axis.i
            low = 0 if not overlap else axis.low if role == "input" else TAPS - 1 - axis.low
            variables[point.name] = offset = point if overlap else Var(point.name, m)
            at[pixel.name] = at[pixel.name] * m + offset.index - low
            guards.append(Guard(0, at[pixel.name], pixel.extent))
        tiles = p.compute(
            [variables[name] for name in self.shell.names(role)], [x.read(at, guards)]
        )
        return self._transformed(tiles, self._each("B'" if overlap else "A"))

    def _weights(self, w: Named) -> Named:
        renamed = {self.p.axes[n].k.name: point.name for n, point in self.points.items()}
        step = -1 if self.p.gives == "input" else 1
        w = Named(w.value, [renamed.get(name, name) for name in w.names])
        w = self._transformed(w, [each[:, ::step] for each in self._each("G")])
        names = [*w.names[:-1], *renamed, "o"]
        return Named(self.p.b.reshape(w.value, self.shell.shape(names)), names)

    def _weight_of_points(self, product: Named) -> Named:
        renamed = {self.p.axes[n].k.name: point.name for n, point in self.points.items()}
        names = [renamed.get(name, name) for name in self.p.weight_names("o")]
        product = self.shell.arranged(self.p.stored(product), [*renamed, *names])
        return Named(self.p.b.reshape(product.value, self.shell.shape(names)), names)

    def weight_of(self, product: Named) -> Named:
        found = self._transformed(self._weight_of_points(product), [g.T for g in self._each("G")])
        return Named(found.value, self.p.weight_names("o"))

    def image_of(self, product: Named) -> Named:
        """Lays the tiles side by side, and cuts off what the last ones have too many."""
        p, names = self.p, self.p.names(self.p.gives)
        order, longer = list(names), p.shape(names)
        for n, m in self.tiles.items():
            pixel = names[1 + n]
            order.insert(order.index(pixel) + 1, self.points[n].name)
            longer[1 + n] = self.shell.variables[pixel].extent * m
        tiles = p.arranged(p.stored(product), order)
        image = p.b.reshape(self._transformed(tiles, [a.T for a in self._each("A")]).value, longer)
        return Named(p.b.slice(image, [0] * len(names), p.shape(names)), names)
