"""How sparse matrices pass into and out of a jitted function.

A matrix's values stand where the matrix does. Each distinct pattern is one more argument at the
end, whose length is a dim. A side that varies is told by an empty array after those. A result with
the pattern of an argument shares that, and only a pattern that the function makes is a result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from ..dialects.dtypes import Shape
from ..dialects.sizes import Dim, bound, from_json, to_json, varies
from .array import Array
from .convention import Convention, Interface
from .device import Device
from .hooks import array_namespace
from .patterns import MAX_ENTRIES, Pattern, SparseError
from .sparse import Matrix, as_matrix, is_sparse

LEAST_BOUND = 1 << 16
"""Room for so many entries costs next to nothing."""


class Place(NamedTuple):
    position: int
    pattern: int
    """Its number among the distinct patterns."""
    is_transposed: bool


class _Count(NamedTuple):
    """Stands for an axis of an array that is as long as a pattern has entries."""

    pattern: int

    def __repr__(self) -> str:
        return "{nnz}"


class Layout(NamedTuple):
    """What a program is compiled for, beside its leaves' shapes."""

    places: tuple[Place, ...]
    shapes: tuple[Shape, ...]
    """Of each pattern. Its sides may be sizes."""
    bounds: tuple[int, ...] = ()
    is_exact: bool = False
    """Whether each pattern has just as many entries as its bound."""

    def to_json(self) -> dict[str, Any]:
        return {"places": self.places, "shapes": [[*map(to_json, each)] for each in self.shapes]}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Layout:
        shapes = (tuple(map(from_json, each)) for each in data["shapes"])
        return Layout(tuple(map(Place._make, data["places"])), tuple(shapes))

    def count(self, number: int) -> int:
        most = self.bounds[number]
        return most if self.is_exact or not most else Dim(f"nnz{number or ''}", min=0, max=most)

    @property
    def varying(self) -> list[tuple[int, int]]:
        """The number of the pattern, and the axis, of each side that varies."""
        pairs = ((n, axis) for n in range(len(self.shapes)) for axis in range(2))
        return [(n, axis) for n, axis in pairs if varies(self.shapes[n][axis])]

    def owner(self, position: int, leaves: int) -> int:
        """Among the tree's `leaves`, the one that an argument of the program belongs to."""
        if (number := position - leaves) >= len(self.shapes):
            number = self.varying[number - len(self.shapes)][0]
        return next((at for at, each, _ in self.places if each == number), position)

    def kinds(self, dense: Sequence[Any]) -> tuple[Any, ...]:
        """Of the program's arguments, from those in which each matrix counts as an array."""
        from ..dialects.sparse import Line  # only to compile, since it needs xDSL

        extent = lambda n: self.count(n.pattern) if isinstance(n, _Count) else n
        kinds: list[Any] = [
            x if isinstance(x, type) else ((*map(extent, x[0]),), x[1]) for x in dense
        ]
        i32 = np.dtype(np.int32)
        for at, number, _ in self.places:
            kinds[at] = (self.count(number),), kinds[at][1]
        kinds += [((len(Line) - 1, self.count(n)), i32) for n in range(len(self.shapes))]
        return (*kinds, *(((self.shapes[n][axis], 0), i32) for n, axis in self.varying))

    def traced(self, leaves: Sequence[Any]) -> tuple[list[Any], list[Pattern]]:
        """The tree's leaves with matrices among them, and their patterns."""
        own = len(leaves) - len(self.shapes) - len(self.varying)
        result = list(leaves[:own])
        patterns = [Pattern(x, (m, n)) for x, (m, n) in zip(leaves[own:], self.shapes)]
        for at, number, is_transposed in self.places:
            result[at] = Matrix(result[at], patterns[number], is_transposed)
        return result, patterns


class Matrices:
    """The sparse matrices among one call's leaves. `leaves` has their values in their places."""

    def __init__(self, leaves: Sequence[Any], name: Callable[[int], str]) -> None:
        self.leaves, self.found = list(leaves), dict[int, Matrix]()
        for at in (at for at, leaf in enumerate(leaves) if is_sparse(leaf)):
            try:
                matrix = self.found[at] = as_matrix(leaves[at])
                matrix.check()
            except SparseError as failure:
                raise type(failure)(f"argument {name(at)}: {failure}") from None
            self.leaves[at] = matrix.data

    def as_arrays(self, kinds: Sequence[Any]) -> tuple[Any, ...]:
        """`kinds` of the `leaves`, with the shape of each matrix for that of its values."""
        return tuple(
            (self.found[at].shape, kind[1]) if at in self.found else kind
            for at, kind in enumerate(kinds)
        )

    def readings(
        self, real: Sequence[Any], declared: tuple[Any, ...]
    ) -> list[tuple[tuple[Any, ...], Layout]]:
        """The kinds and layouts to trace with, until one fits. The layouts have no bounds yet.

        An array that has a row for each entry, such as edge features, must vary with the pattern.
        Another may have that length by chance. Where both are there, no size varies at all.
        """
        layout, tied = self._layout(declared), list(declared)
        counts = {x.nnz: _Count(n) for n, x in reversed([*enumerate(self.patterns(layout))])}
        for at, kind in enumerate(real):
            if not (
                at in self.found or isinstance(kind, type) or counts.keys().isdisjoint(kind[0])
            ):
                tied[at] = (*map(counts.get, kind[0], declared[at][0]),), kind[1]
        if all(x is y for x, y in zip(tied, declared)):
            return [(declared, layout)]
        exact = self._layout(real)._replace(is_exact=True)
        return [(declared, layout), (tuple(tied), layout), (tuple(real), exact)]

    def _layout(self, kinds: Sequence[Any]) -> Layout:
        numbers: dict[tuple[Pattern, Shape], int] = {}
        places: list[Place] = []
        for at, x in self.found.items():
            key = x.pattern, kinds[at][0][:: -1 if x.is_transposed else 1]
            places.append(Place(at, numbers.setdefault(key, len(numbers)), x.is_transposed))
        return Layout(tuple(places), tuple(shape for _, shape in numbers))

    def patterns(self, layout: Layout) -> list[Pattern]:
        return list({n: self.found[at].pattern for at, n, _ in layout.places}.values())

    def bounds(self, layout: Layout, earlier: Sequence[int] | None) -> tuple[int, ...]:
        """The `earlier` ones where they hold. A new one leaves room for at least a quarter more."""
        if layout.is_exact:
            return tuple(pattern.nnz for pattern in self.patterns(layout))
        bounds: list[int] = []
        for number, (pattern, (m, n)) in enumerate(zip(self.patterns(layout), layout.shapes)):
            most = LEAST_BOUND
            while 4 * most < 5 * pattern.nnz:
                most += 1 << most.bit_length() - 2 if most.bit_count() == 1 else most // 3
            if pattern.max_nnz is not None:
                most = pattern.max_nnz
            elif earlier and earlier[number] >= pattern.nnz:
                most = earlier[number]
            bounds.append(min(most, bound(m) * bound(n), MAX_ENTRIES))
        return tuple(bounds)

    def trailing(self, layout: Layout, device: Device) -> list[Any]:
        """The arguments that follow the tree's leaves."""
        patterns = self.patterns(layout)
        sides = (np.empty((patterns[n].shape[axis], 0), np.int32) for n, axis in layout.varying)
        return [*(each.on(device) for each in patterns), *sides]


class _Argument(NamedTuple):
    """Stands for the pattern of a result that is the argument at `position`."""

    position: int


class _Made(NamedTuple):
    """Stands for a pattern that the function makes, and returns after its other results."""

    number: int
    shape: Shape


def detach_patterns(result: Any, given: Sequence[Pattern], first: int) -> tuple[Any, list[Any]]:
    """A traced result without traced patterns, and the arrays that follow it in their place."""
    made: list[Any] = []

    def detached(x: Any) -> Any:
        if not is_sparse(x):
            return x
        if not (x := as_matrix(x)).pattern.is_traced:
            return x
        stand_in: Any = _Made(len(made), x.pattern.shape)
        if x.pattern in given:
            stand_in = _Argument(first + given.index(x.pattern))
        else:
            made.extend([x.pattern.lines, *x.pattern.shape])
        return Matrix(x.data, stand_in, x.is_transposed)

    return optree.tree_map(detached, result, is_leaf=is_sparse), made


def stand_in_to_json(stand_in: Any) -> list[Any] | None:
    """None for a pattern that is a constant of the function."""
    if isinstance(stand_in, Pattern):
        return None
    return ["argument" if isinstance(stand_in, _Argument) else "made", stand_in[0]]


def stand_in_from_json(data: list[Any]) -> Any:
    return _Argument(data[1]) if data[0] == "argument" else _Made(data[1], ())


class SparseConvention(Convention):
    """Adds the patterns to `trees`, for which a matrix is one of the arguments' `leaves`.

    The results of `trees` are the pair that `detach_patterns` gives.
    """

    def __init__(self, trees: Convention, leaves: int, layout: Layout, device: Device) -> None:
        super().__init__(trees.donated)
        self._trees, self._leaves, self.layout, self.device = trees, leaves, layout, device

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        matrices = Matrices(self._trees.flatten(args, kwargs), self._leaf_name)
        for at in matrices.found.keys() ^ {place.position for place in self.layout.places}:
            was = "an array" if at in matrices.found else "a sparse matrix"
            raise TypeError(f"{self.name(at)} differs in kind: the function was compiled for {was}")
        patterns = matrices.patterns(self.layout)
        for at, number, is_transposed in self.layout.places:
            x, shape = matrices.found[at], self.layout.shapes[number]
            if (x.pattern, x.is_transposed) != (patterns[number], is_transposed):
                problem = "is transposed otherwise, or no longer has the pattern of another"
                raise TypeError(f"{self.name(at)} {problem}; compile the function again")
            if any(n != m for n, m in zip(x.pattern.shape, shape) if not varies(m)):
                problem = f"{self.name(at)} has the shape {list(x.shape)}"
                wanted = list(shape[:: -1 if is_transposed else 1])
                raise TypeError(f"{problem}, but the function was compiled for {wanted}")
        return [*matrices.leaves, *matrices.trailing(self.layout, self.device)]

    def _leaf_name(self, position: int) -> str:
        return self._trees.name(position).removeprefix("argument ")

    def name(self, position: int) -> str:
        return self._trees.name(self.layout.owner(position, self._leaves))

    def interface(self, arguments: int, results: int) -> Interface:
        layout, (names, outputs, form) = self.layout, self._trees.interface(self._leaves, results)
        form |= {"sparse": {"names": list(names), **layout.to_json()}}
        owners = {number: names[at] for at, number, _ in reversed(layout.places)}
        for at, _, _ in layout.places:
            names[at] += ".data"
        names += [f"{owners[number]}.pattern" for number in range(len(layout.shapes))]
        names += [f"{owners[number]}.pattern.shape[{axis}]" for number, axis in layout.varying]
        own = [x.replace("[0]", "", 1) for x in outputs if x.startswith("result[0]")]
        parts = "", ".shape[0]", ".shape[1]"
        made = [f"pattern{at // 3}{parts[at % 3]}" for at in range(results - len(own))]
        return Interface(names, own + made, form)

    def unflatten(self, results: list[Array], arguments: Sequence[Any]) -> Any:
        tree, made = self._trees.unflatten(results, arguments)

        def attached(x: Any) -> Any:
            if type(x) is not Matrix or isinstance(place := x.pattern, Pattern):
                return x
            if isinstance(place, _Argument):
                return Matrix(x.data, Pattern.owning(arguments[place.position]), x.is_transposed)
            lines, *sides = made[place.number : place.number + 3]
            if not isinstance(lines, Array):  # the function is being traced into another
                return Matrix(x.data, Pattern(lines, place.shape), x.is_transposed)
            (rows, columns, *_, is_entry), data = np.asarray(lines), np.asarray(x.data)
            kept = is_entry != 0
            shape = int(sides[0]), int(sides[1])
            matrix = array_namespace.sparse.coo((data[kept], (rows[kept], columns[kept])), shape)
            return matrix.T if x.is_transposed else matrix

        return optree.tree_map(attached, tree, is_leaf=is_sparse)
