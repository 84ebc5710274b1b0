"""Making sparse matrices, and the functions for them alone. `backlit.sparse` lists them."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from ...dialects import sparse as ops
from ...dialects.sizes import as_extent, maximum, minimum, varies
from ...dialects.types import BOOL, F32, I32, from_numpy
from ...runtime.array import Array
from ...runtime.patterns import (
    Canonical,
    Pattern,
    SparseError,
    canonical,
    checked_indices,
    rows_from_pointers,
)
from ...runtime.sparse import Matrix, as_matrix, is_sparse
from ..dtypes import element_type, to_numpy
from ..eager import staged
from ..locations import error, index_error
from ..tensor import ArrayLike, DTypeLike, Tensor
from ..tracing import Tracer, builder, is_traced, lines_of, operand, value_of
from ..transforms.custom_vjp import custom_vjp
from ..transforms.differentiate import stop_gradient
from .creation import arange, asarray, astype, zeros
from .elementwise import exp, multiply, pow
from .manipulation import broadcast_to, concat
from .products import matmul
from .sizes import axis_of
from .sorting import searchsorted
from .sparse_results import sampled

_FORMS = "a SciPy matrix, an array, (data, (row, col)), (data, indices, indptr) or a shape"


def csr(
    arg: Any, shape: Any = None, dtype: DTypeLike = None, *, max_nnz: int | None = None
) -> Matrix:
    """A sparse matrix, from whatever SciPy's `csr_array` takes, such as `(data, indices, indptr)`.

    Indices may be unsorted, repeated ones add, and explicit zeros stay entries. The data, and with
    a `shape` the indices too, may be traced. A function is compiled for up to `max_nnz` entries,
    or by default for some more than it first gets.
    """
    if max_nnz is not None and not (isinstance(max_nnz, Integral) and max_nnz >= 0):
        raise error(f"max_nnz is {max_nnz!r}", hint="give an integer of 0 or more")
    try:
        matrix = _made(arg, None if shape is None else _sides(shape), dtype, max_nnz)
    except SparseError as failure:
        make = index_error if isinstance(failure, IndexError) else error
        raise make(str(failure), hint="check the indices against the data and the shape") from None
    if shape is not None and matrix.shape != _sides(shape):
        raise error(f"the matrix has the shape {list(matrix.shape)}, not {list(shape)}")
    return matrix


def coo(
    arg: Any, shape: Any = None, dtype: DTypeLike = None, *, max_nnz: int | None = None
) -> Matrix:
    """The same as `csr`, under the name of SciPy's `coo_array`, for `(data, (row, col))`."""
    return csr(arg, shape, dtype, max_nnz=max_nnz)


def _sides(shape: Any) -> tuple[int, int]:
    is_pair = isinstance(shape, tuple | list) and len(shape) == 2
    if not (is_pair and all(isinstance(n, Integral) or varies(n) for n in shape)):
        raise error(f"the shape of a sparse matrix is two integers, not {shape!r}")
    return as_extent(shape[0]), as_extent(shape[1])


def _made(arg: Any, shape: tuple[int, int] | None, dtype: DTypeLike, most: int | None) -> Matrix:
    if is_sparse(arg):
        matrix = as_matrix(arg, most)
        if most not in (None, matrix.pattern.max_nnz) and not matrix.pattern.is_traced:
            rows, columns = np.asarray(matrix.pattern.lines)[:2]
            pattern = canonical(rows, columns, matrix.pattern.shape, most).pattern
            matrix = Matrix(matrix.data, pattern, matrix.is_transposed)
        return Matrix(_held(_data(matrix.data, dtype)), matrix.pattern, matrix.is_transposed)
    match arg:
        case tuple((Integral(), Integral())):
            return _made(([], ([], [])), _sides(arg), F32 if dtype is None else dtype, most)
        case tuple((data, pair)) if hasattr(pair, "__len__") and len(pair) == 2:
            return _assembled(ops.CooOp, _data(data, dtype), pair[0], pair[1], shape, most)
        case tuple((data, indices, pointers)):
            return _assembled(ops.CsrOp, _data(data, dtype), indices, pointers, shape, most)
        case _ if isinstance(arg, tuple) or is_traced(arg):
            hint = "the entries of a traced array are not known; to pick some, use X.sample(array)"
            raise error(
                f"a sparse matrix is made of {_FORMS}", hint=hint if is_traced(arg) else None
            )
        case _:
            if (dense := to_numpy(arg, dtype and element_type(dtype))).ndim != 2:
                raise error(f"a sparse matrix has two axes, not the shape {list(dense.shape)}")
            return _made((dense[dense != 0], np.nonzero(dense)), dense.shape, dtype, most)


def _data(data: ArrayLike, dtype: DTypeLike) -> Any:
    if is_traced(data):
        return asarray(data, dtype)
    array = to_numpy(data, dtype and element_type(dtype))
    return array if dtype is None else array.astype(element_type(dtype).numpy)


def _held(data: Any) -> Any:
    return Array.from_numpy(data) if isinstance(data, np.ndarray) else data


def _assembled(
    kind: type[ops.Assembly],
    data: Any,
    first: ArrayLike,
    second: ArrayLike,
    shape: tuple[int, int] | None,
    most: int | None,
) -> Matrix:
    if is_traced([first, second, shape]):
        if shape is None:
            raise error("a sparse matrix with traced indices needs a shape", hint="pass shape=")
        return _traced(kind, (data, first, second), shape)
    columns = checked_indices(second if kind is ops.CooOp else first, "column indices")
    if data.shape != columns.shape:
        raise SparseError(f"the data have the shape {list(data.shape)}, for {len(columns)} indices")
    if kind is ops.CooOp:
        rows = checked_indices(first, "row indices")
        m = shape[0] if shape else int(rows.max(initial=0)) + 1
    else:
        m = shape[0] if shape else max(np.size(second) - 1, 0)
        rows = rows_from_pointers(second, m, len(columns))
        data, columns = data[: len(rows)], columns[: len(rows)]
    if shape is None and not len(columns):
        raise error("a sparse matrix with no entries needs a shape", hint="pass shape=")
    found = canonical(rows, columns, shape or (m, int(columns.max()) + 1), most)
    values = _traced_values(found, data) if is_traced(data) else _held(found.values(data))
    return Matrix(values, found.pattern)


@staged
def _traced(kind: type[ops.Assembly], arrays: tuple[Any, ...], shape: tuple[int, int]) -> Matrix:
    operands = [value_of(each) for each in arrays]
    op = builder().insert(kind(operands, shape))
    return Matrix(Tracer(op.values), Pattern(Tracer(op.pattern), shape))


def _traced_values(found: Canonical, data: Tensor) -> Tensor:
    data = data if found.order is None else data[found.order]
    if found.starts is None:
        return data
    entries = np.repeat(np.arange(len(found.starts)), np.diff(found.starts, append=len(data)))
    places = zeros(len(found.starts), data.dtype).at[entries]
    return places.max(data) if from_numpy(data.dtype) is BOOL else places.add(data)


def _union(x: Matrix, y: Matrix) -> Matrix:
    """The sum of two matrices of one shape. It has the entries of both."""
    is_known = not (x.pattern.is_traced or y.pattern.is_traced)
    join: Any = np.concatenate if is_known else concat
    rows, columns = (join(pair) for pair in zip(_indices(x), _indices(y)))
    return coo((concat([_masked(x), _masked(y)]), (rows, columns)), x.shape)


def _indices(x: Matrix) -> tuple[Any, Any]:
    lines = x.pattern.lines if x.pattern.is_traced else np.asarray(x.pattern.lines)
    return lines[int(x.is_transposed)], lines[int(not x.is_transposed)]


@staged
def _masked(x: Matrix) -> Tensor:
    values, lines = value_of(x.data), lines_of(x.pattern)
    return Tracer(ops.masked(builder(), values, lines, 0))


def softmax(x: Any, axis: int = -1) -> Matrix:
    """The softmax over the entries of each row, or of each column. Absent ones do not count."""
    if not is_sparse(x):
        raise error("sparse.softmax takes a sparse matrix", hint="for an array, use nn.softmax")
    return _softmax(as_matrix(x), axis)


@staged
def _softmax(x: Matrix, axis: int) -> Matrix:
    side = 1 - (axis_of("softmax", operand(x), axis) ^ x.is_transposed)
    dtype = operand(x.data).element if operand(x.data).element.is_float else F32

    def over_row(kind: str, values: ArrayLike) -> Tensor:
        return _fold(kind, values, x.pattern, side)

    def at_entries(values: ArrayLike) -> Tensor:
        operands = value_of(values), lines_of(x.pattern)
        return Tracer(builder().value(ops.TakeOp(*operands, ops.SIDES[side])))

    def value(scores: Tensor) -> Tensor:
        largest = over_row("max", stop_gradient(scores))
        exps = exp(scores - at_entries(largest))
        return exps * at_entries(1 / over_row("add", exps))

    def backward(y: Tensor, dy: Tensor) -> tuple[Tensor]:
        return (y * (dy - at_entries(over_row("add", dy * y))),)

    function = custom_vjp(value, linear=True)
    function.defvjp(lambda scores: (y := value(scores), y), backward)
    data = astype(function(astype(x.data, dtype.accumulator)), dtype)
    return Matrix(data, x.pattern, x.is_transposed)


def _fold(kind: str, values: ArrayLike, pattern: Pattern, side: int) -> Tensor:
    operands = value_of(values), lines_of(pattern)
    op = ops.FoldOp(kind, *operands, ops.SIDES[side], pattern.shape[side])
    return Tracer(builder().value(op))


class _Methods:
    """Those of `Matrix` that need the array functions."""

    @property
    def row(self: Any) -> Tensor:
        """The row of each of `data`."""
        return asarray(_indices(self)[0])

    @property
    def col(self: Any) -> Tensor:
        """The column of each of `data`."""
        return asarray(_indices(self)[1])

    @property
    def indices(self: Any) -> Tensor:
        """As in the CSR format. A transpose has the same ones, which are then those of CSC."""
        return (self.T if self.is_transposed else self).col

    @property
    def indptr(self: Any) -> Tensor:
        """Where each row starts in `data`, and then its length. For a transpose, each column."""
        rows = (self.T if self.is_transposed else self).row
        return astype(searchsorted(rows, arange(self.pattern.shape[0] + 1, dtype=I32)), I32)

    def diagonal(self: Any, k: int = 0) -> Tensor:
        """The elements `[i, i + k]`."""
        row, column = max(-k, 0), max(k, 0)
        length = maximum(minimum(self.shape[0] - row, self.shape[1] - column), 0)
        return self[row + arange(length), column + arange(length)]

    def with_data(self: Any, data: ArrayLike) -> Matrix:
        """The matrix with the same entries, and these values in the order of `data`."""
        matrix = Matrix(_held(_data(data, None)), self.pattern, self.is_transposed)
        try:
            matrix.check()
        except SparseError as failure:
            raise error(str(failure)) from None
        return matrix

    @staged
    def sample(self: Any, array: ArrayLike) -> Matrix:
        """The matrix with the same entries, and the values that `array` has there."""
        return sampled(broadcast_to(array, self.shape), self)

    @staged
    def toarray(self: Any) -> Tensor:
        """The dense array, however large that is."""
        operands = value_of(self.data), lines_of(self.pattern)
        dense = Tracer(builder().value(ops.MatrixOp(*operands, self.pattern.shape, dense=True)))
        return dense.T if self.is_transposed else dense

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(asarray(self), dtype)

    todense, multiply, dot, power = toarray, multiply, matmul, pow


for _name, _member in vars(_Methods).items():
    if not _name.startswith("__") or _name == "__array__":
        setattr(Matrix, _name, _member)
_ARITHMETIC = "add", "sub", "mul", "truediv", "pow", "matmul", "and", "or"
for _name in (
    *("astype", "sum", "mean", "max", "min", "at", "type", "__array_namespace__"),
    *(
        f"__{each}__"
        for each in ("neg", "pos", "abs", "getitem", "lt", "le", "gt", "ge", "eq", "ne")
    ),
    *(f"__{side}{each}__" for each in _ARITHMETIC for side in ("", "r")),
):
    setattr(Matrix, _name, vars(Tensor)[_name])
