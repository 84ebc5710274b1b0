"""Sums of products: matmul, einsum and their kin. Each is a chain of `ten.contract`."""

import math
import re
import string
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations

from ...dialects.sizes import bound
from ...dialects.types import BOOL, F32, I64, DType
from ..dtypes import element_type
from ..eager import staged
from ..locations import error
from ..tensor import ArrayLike, DTypeLike, Tensor
from ..tracing import Tracer, builder, operand
from .creation import astype
from .manipulation import moveaxis, permuted, reshaped, sliced
from .promotion import broadcast, common_type, described
from .sizes import axes_of, axis_of, integer


@dataclass(frozen=True)
class _Term:
    """An operand with a label for each axis."""

    array: Tracer
    labels: tuple[Hashable, ...]

    def without(self, unwanted: Sequence[Hashable]) -> "_Term":
        """Sums over the axes with these labels."""
        axes = [n for n, label in enumerate(self.labels) if label in unwanted]
        kept = [n for n in range(len(self.labels)) if n not in axes]
        if all(self.array.shape[n] == 1 for n in axes):
            array = reshaped(self.array, [self.array.shape[n] for n in kept])
        else:
            array = Tracer(builder().reduce("add", self.array.value, axes))
        return _Term(array, tuple(self.labels[n] for n in kept))

    def diagonal(self) -> "_Term":
        """Takes the diagonal along each label that stands twice."""
        array, labels = self.array, list(self.labels)
        while twice := [label for label in labels if labels.count(label) > 1]:
            first, second = [n for n, label in enumerate(labels) if label == twice[0]][:2]
            size, moved = array.shape[first], moveaxis(array, (first, second), (-2, -1))
            flat = reshaped(moved, (*moved.shape[:-2], size * size))
            array = sliced(flat, flat.ndim - 1, 0, size * size, size + 1)
            labels = [label for n, label in enumerate(labels) if n not in (first, second)]
            labels.append(twice[0])
        return _Term(array, tuple(labels))


def _contract(
    name: str,
    terms: Sequence[_Term],
    output: Sequence[Hashable],
    dtype: DTypeLike = None,
    precision: str | None = None,
) -> Tensor:
    """Multiplies the terms, and sums over the labels that `output` lacks. Sizes of 1 broadcast."""
    if precision not in (None, "highest", "tf32"):
        raise error(f"{name} has no precision {precision!r}", hint='pass "highest" or "tf32"')
    common = common_type([term.array for term in terms])
    result = common if dtype is None else element_type(dtype)
    inner = I64 if result is BOOL else common if result is common.accumulator else result
    extents: dict[Hashable, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.array.shape):
            extents[label] = size if extents.get(label, 1) == 1 else extents[label]

    def prepared(term: _Term) -> _Term:
        term = _Term(operand(astype(term.array, inner)), term.labels).diagonal()
        pairs = zip(term.labels, term.array.shape)
        return term.without([label for label, size in pairs if size != extents[label]])

    pending = [prepared(term) for term in terms]

    def surviving(group: Sequence[int]) -> list[Hashable]:
        """The labels of these terms that the output or another term has."""
        others = [
            label for n, term in enumerate(pending) if n not in group for label in term.labels
        ]
        present = [label for n in group for label in pending[n].labels]
        return [label for label in dict.fromkeys([*output, *others]) if label in present]

    for n, term in enumerate(pending):
        pending[n] = term.without([label for label in term.labels if label not in surviving([n])])
    while len(pending) > 1:  # the pair with the smallest product goes first
        pairs = combinations(range(len(pending)), 2)
        pair = min(pairs, key=lambda pair: math.prod(bound(extents[n]) for n in surviving(pair)))
        gives = result if len(pending) == 2 and result is inner.accumulator else inner
        tf32 = precision == "tf32" and inner is F32
        product = _product(*(pending[n] for n in pair), surviving(pair), gives, tf32)
        pending = [term for n, term in enumerate(pending) if n not in pair] + [product]
    (last,) = pending
    return astype(permuted(last.array, [last.labels.index(label) for label in output]), result)


def _product(a: _Term, b: _Term, labels: Sequence[Hashable], dtype: DType, tf32: bool) -> _Term:
    letters = dict(zip(dict.fromkeys([*a.labels, *b.labels]), string.ascii_letters))
    spec = "{},{}->{}".format(*("".join(map(letters.get, t)) for t in (a.labels, b.labels, labels)))  # pyright: ignore
    value = builder().contract(spec, a.array.value, b.array.value, dtype, tf32)
    return _Term(Tracer(value), tuple(labels))


def _from_the_end(count: int) -> tuple[int, ...]:
    """Labels for axes that broadcast against others."""
    return tuple(range(-count, 0))


@staged
def matmul(
    x1: ArrayLike, x2: ArrayLike, /, *, dtype: DTypeLike = None, precision: str | None = None
) -> Tensor:
    """The matrix product, over leading axes that broadcast.

    16-bit floats are summed in float32, and `dtype=bl.float32` keeps that sum unrounded.
    `precision="tf32"` lets a GPU round float32 operands to 10 bits of mantissa.
    """
    a, b = operand(x1), operand(x2)
    batch = broadcast([a.shape[:-2], b.shape[:-2]])
    if not a.ndim or not b.ndim or batch is None or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise error(
            f"matmul cannot multiply {described(a, b)}",
            hint="pass the shapes (..., M, K) and (..., K, N), with leading axes that broadcast",
        )
    rows, columns = ("m",) * (a.ndim > 1), ("n",) * (b.ndim > 1)
    left = _Term(a, (*_from_the_end(a.ndim - 2), *rows, "k"))
    right = _Term(b, (*_from_the_end(b.ndim - 2), "k", *columns))
    output = (*_from_the_end(len(batch)), *rows, *columns)
    return _contract("matmul", [left, right], output, dtype, precision)


@staged
def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Sums products over the last `axes` axes of `x1` and the first of `x2`, or over two lists."""
    a, b = operand(x1), operand(x2)
    if not isinstance(axes, Sequence):
        count = integer("tensordot", axes)
        axes = (range(-count, 0), range(count)) if count >= 0 else ()
    if len(axes) != 2:
        raise error("tensordot's axes must be a count of 0 or more, or a pair of lists")
    first, second = (axes_of("tensordot", x, each) for x, each in zip((a, b), axes))
    if [a.shape[n] for n in first] != [b.shape[n] for n in second]:
        raise error(f"tensordot cannot pair axes {first} and {second} of {described(a, b)}")
    shared = dict(zip(second, first))
    left, right = range(a.ndim), [shared.get(n, a.ndim + n) for n in range(b.ndim)]
    output = [label for label in (*left, *right) if label not in first]
    return _contract("tensordot", [_Term(a, tuple(left)), _Term(b, tuple(right))], output)


@staged
def vecdot(x1: ArrayLike, x2: ArrayLike, /, axis: int = -1) -> Tensor:
    """Dot products along `axis`, over other axes that broadcast."""
    given = operand(x1), operand(x2)
    a, b = (operand(moveaxis(x, axis_of("vecdot", x, axis), -1)) for x in given)
    batch = broadcast([a.shape[:-1], b.shape[:-1]])
    if batch is None or a.shape[-1] != b.shape[-1]:
        raise error(f"vecdot cannot multiply {described(*given)} along axis {axis}")
    terms = [_Term(x, (*_from_the_end(x.ndim - 1), "k")) for x in (a, b)]
    return _contract("vecdot", terms, _from_the_end(len(batch)))


_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@staged
def einsum(
    subscripts: str, /, *arrays: ArrayLike, dtype: DTypeLike = None, precision: str | None = None
) -> Tensor:
    """Sums of products in Einstein's notation, as in NumPy. The options are those of `matmul`."""
    found = [operand(x) for x in arrays]

    def refusal(why: str) -> Exception:
        return error(f"einsum cannot apply {subscripts!r} to {described(*found)}: {why}")

    def labels(text: str, rank: int | None, dots: int = 0) -> tuple[Hashable, ...]:
        if (match := _SUBSCRIPTS.fullmatch(text)) is None:
            raise refusal(f"{text!r} is not letters with at most one '...'")
        dots = dots if rank is None else rank - len(match[1] + match[3])
        if dots < 0 or (dots and not match[2]):
            raise refusal(f"{text!r} does not name every axis once")
        return (*match[1], *_from_the_end(dots), *match[3])

    if not isinstance(subscripts, str):
        raise error("einsum takes its subscripts first, as a string such as 'ij,jk->ik'")
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    if len(texts := inputs.split(",")) != len(found):
        raise refusal(f"it names {len(texts)} operands")
    terms = [_Term(x, labels(text, x.ndim)) for text, x in zip(texts, found)]
    extents: dict[Hashable, int] = {}
    for term in terms:
        own: dict[Hashable, int] = {}
        for label, size in zip(term.labels, term.array.shape):
            known = own.setdefault(label, size)
            if known != size or (size != 1 != (known := extents.get(label, 1)) and known != size):
                name = repr(label) if isinstance(label, str) else "an axis of '...'"
                raise refusal(f"{name} is both {known} and {size}")
            extents[label] = size if size != 1 else extents.get(label, 1)
    if not arrow:
        result = "..." + "".join(sorted(n for n in inputs if n.isalpha() and inputs.count(n) == 1))
    dots = sum(isinstance(label, int) for label in extents)
    output = labels(result, None, dots)
    if len(set(output)) < len(output) or not set(output) <= set(extents):
        raise refusal("each letter of the result must stand once there, and in an operand")
    return _contract("einsum", terms, output, dtype, precision)
