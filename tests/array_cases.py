"""Calls of the array functions, each written once for a namespace `xp`: NumPy's or backlit's."""

import math

import numpy as np

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


X, Y, CUBE = floats(3, 5), floats(3, 5), floats(2, 3, 4)
EDGES = np.float32(
    [0, -0.0, 1, -1, 0.5, -2.5, 1e-6, -1e-20, 30, 89, -1e25, np.inf, -np.inf, np.nan]
)
INTS = np.int32([[-7, -1, 0, 5, 12], [3, -3, 9, -128, 2], [1, 0, 4, 4, -6]])
DIVISORS = np.int32([2, -3, 5, -1, 0])
BYTES = np.uint8([0, 3, 156, 200, 255])
ROWS, COLUMNS = np.int64([[2, 0], [-1, 2]]), np.int32([1, -4])

UNARY = """abs acos acosh asin asinh atan atanh cbrt ceil cosh exp expm1 floor isfinite isinf isnan
log log10 log1p log2 logical_not negative positive reciprocal round sign signbit sinh sqrt square
tanh trunc"""
BINARY = """add atan2 copysign divide equal greater greater_equal hypot less less_equal logaddexp
logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal subtract"""
INTEGER = "bitwise_and bitwise_or bitwise_xor floor_divide remainder maximum multiply"
REDUCTIONS = "all any count_nonzero max mean min prod std sum var"


def call(name, **options):
    return lambda xp, *arrays: getattr(xp, name)(*arrays, **options)


ELEMENTWISE = {
    **{name: (call(name), EDGES) for name in UNARY.split()},
    **{name: (call(name), X * 4) for name in ("sin", "cos", "tan")},
    **{name: (call(name), EDGES[:, None], EDGES) for name in BINARY.split()},
    **{f"{name} of integers": (call(name), INTS, DIVISORS) for name in INTEGER.split()},
    "float division": (lambda xp, x, y: (x // y, x % y, x % 0.25), X * 9, Y),
    "powers": (lambda xp, x: [x**n for n in (0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.7)], abs(X)),
    "power of arrays": (lambda xp, x, y: (x**y, 2**y), abs(X), Y),
    "integer powers": (
        lambda xp, x, y: (x**3, x**y),
        INTS.astype(np.int8),
        np.int8([0, 1, 2, 5, 9]),
    ),
    "shifts": (lambda xp, x: (x << 3, x >> 2, ~x, -x, abs(x), xp.floor(x)), INTS),
    "numbers keep their value": (lambda xp, x: (x != -100, x < 300, x > 2.5, x + 1), BYTES),
    "masks": (lambda xp, x: ((x > 0) * (x < 1), (x > 0) + (x < -1), (x > 0) * x), X),
    "clip": (lambda xp, x, y: (xp.clip(x, -0.5, 0.5), xp.clip(x, min=y), x.clip(None, 0)), X, Y),
    "where": (lambda xp, x, y: (xp.where(x > y[0], x, 0), xp.where(x[:, :1], -1.5, y[0])), X, Y),
    "NumPy on the left": (lambda xp, x: (Y - x, np.float32(2) / x, Y[0] > x, Y.T @ x), X),
    "astype": (lambda xp, x: [xp.astype(x * 9, t) for t in (xp.int8, xp.bool, xp.float16)], X),
}

SHAPES = {
    **{
        f"{name} over {axis}": (call(name, axis=axis, keepdims=axis == 1), CUBE.round(1))
        for name in REDUCTIONS.split()
        for axis in (1, (0, -1))
    },
    "whole": (lambda xp, x: (x.sum(), x.max(), x.mean(), xp.var(x, correction=1)), CUBE),
    "integer sums": (lambda xp, x: (xp.sum(x), xp.sum(x > 5), xp.cumulative_sum(x)), BYTES),
    "empty sums": (lambda xp, x: (xp.sum(x, axis=0), xp.prod(x), xp.all(x)), floats(0, 3)),
    "argmax": (lambda xp, x: (xp.argmax(x), x.argmin(1), xp.argmax(x, 0, keepdims=True)), INTS),
    "running": (lambda xp, x: (xp.cumulative_prod(x, axis=1, include_initial=True), x.cumsum()), X),
    "diff": (lambda xp, x: (xp.diff(x, n=2), xp.diff(x, axis=0, prepend=x[:1] * 2)), X),
    "reshape": (lambda xp, x: (x.reshape(-1, 6), x.T, x.mT, x.transpose(1, 0, 2)), CUBE),
    "axes": (lambda xp, x: (xp.moveaxis(x, (0, 1), (-1, 0)), xp.swapaxes(x, 0, 2)), CUBE),
    "ones in shapes": (lambda xp, x: (xp.expand_dims(x, (0, -1)), xp.squeeze(x[:1], 0)), X),
    "broadcast": (lambda xp, x: (xp.broadcast_to(x, (2, 3, 5)), *xp.broadcast_arrays(x[0], x)), X),
    "join": (lambda xp, x, y: (xp.concat([x, y[:, :2]], axis=1), xp.stack([x, y], axis=-1)), X, Y),
    "join flat": (lambda xp, x, y: xp.concat([x, y], axis=None), X, CUBE),
    "cut": (lambda xp, x: (*xp.split(x, 2, -1), *xp.split(x, [1, 7], 1), *xp.unstack(x)), CUBE),
    "flip": (lambda xp, x: (xp.flip(x), xp.flip(x, axis=(2, 0))), CUBE),
    "roll": (lambda xp, x: (xp.roll(x, 7), xp.roll(x, (1, -5), axis=(1, 2))), CUBE),
    "tile": (lambda xp, x: (xp.tile(x, (2, 1, 3)), xp.tile(x, 2)), X),
    "repeat": (lambda xp, x: (xp.repeat(x, 2, axis=0), xp.repeat(x, [0, 3, 1], axis=0)), X),
    "pad": (lambda xp, x: (xp.pad(x, 1), xp.pad(x, ((0, 2), (3, 1)), constant_values=-1.5)), X),
    "pad modes": (lambda xp, x: [xp.pad(x, (4, 2), m) for m in ("edge", "reflect", "wrap")], X),
    "triangles": (lambda xp, x: (xp.tril(x), xp.triu(x, k=1), xp.tril(x > 0, k=-1)), CUBE),
    "ranges": (lambda xp: (xp.arange(5), xp.arange(9, -3, -4), xp.arange(3, 3, dtype=xp.int8)),),
    "float range": (lambda xp: xp.arange(0.5, 3, 0.7, dtype=xp.float32),),
    "linspace": (lambda xp: [xp.linspace(-1, 2, n, dtype=xp.float32) for n in (0, 1, 7)],),
    "eye": (lambda xp: (xp.eye(3, 5, k=1, dtype=xp.float32), xp.full((2, 1), 7)),),
    "like": (lambda xp, x: (xp.zeros_like(x), xp.full_like(x, 3), xp.ones_like(x, bool)), INTS),
    "meshgrid": (lambda xp, x: (*xp.meshgrid(x[0], x[:, 1]), *xp.meshgrid(x[0], indexing="ij")), X),
    "list of arrays": (lambda xp, x: xp.asarray([[x[0, 0], x[1, 1]], [x[2, 2], x[0, 3]]]), X),
}

PRODUCTS = {
    **{
        f"matmul {a} {b}": (call("matmul"), floats(*a), floats(*b))
        for a, b in [
            ((3, 5), (5, 2)),
            ((5,), (5,)),
            ((5,), (2, 5, 3)),
            ((2, 3, 5), (5,)),
            ((2, 1, 3, 5), (4, 5, 2)),
            ((3, 0), (0, 2)),
            ((3, 1), (1, 2)),
        ]
    },
    **{
        f"einsum {spec}": (
            lambda xp, *arrays, spec=spec: xp.einsum(spec, *arrays),
            *(floats(*shape) for shape in shapes),
        )
        for spec, *shapes in [
            ("bhqd,bhkd->bkhq", (2, 3, 4, 5), (2, 3, 6, 5)),
            ("kj,ik", (3, 4), (2, 3)),
            ("iji->j", (3, 2, 3)),
            ("...ij,j...->i...", (2, 1, 3, 4), (4, 5)),
            ("ab,bc,cd,e->da", (2, 3), (3, 4), (4, 5), (3,)),
            ("i,j->ji", (3,), (4,)),
            ("ij,ij->i", (3, 1), (3, 4)),
        ]
    },
    "integer matmul": (lambda xp, x: x @ x.T, INTS),
    "tensordot": (
        lambda xp, x: (xp.tensordot(x, x[0]), xp.tensordot(x, x.T, ([2, 0], [0, 2]))),
        CUBE,
    ),
    "vecdot": (lambda xp, x, y: (xp.vecdot(x, y[0]), xp.vecdot(x, y, axis=-2)), X, Y),
}


def updated(x, key, kind, values):
    """`x.at[key].kind(values)` for either library."""
    if not isinstance(x, np.ndarray):
        return getattr(x.at[key], kind)(values)
    x = x.copy()
    if kind == "set":
        x[key] = values
    else:
        getattr(np, {"max": "maximum", "min": "minimum"}.get(kind, kind)).at(x, key, values)
    return x


KEYS = {
    "integers": lambda i, j: (1, -1),
    "steps": lambda i, j: np.s_[::-1, 1:, 3::-2],
    "new axes": lambda i, j: np.s_[None, ..., None, 1:3],
    "nothing": lambda i, j: np.s_[:, 2:1],
    "array": lambda i, j: np.s_[:, i],
    "adjacent arrays": lambda i, j: np.s_[::-1, i, j],
    "parted arrays": lambda i, j: np.s_[[1, 0], :2, j],
    "integer parted from array": lambda i, j: np.s_[1, :, j],
    "parted by a new axis": lambda i, j: np.s_[:, i, None, j],
    "traced scalar": lambda i, j: np.s_[:, j[0], 1:],
    "fixed mask": lambda i, j: CUBE[..., 0] > 0,
}


def index_and_update(key, kinds):
    def case(xp, x, i, j):
        part = x[key(i, j)]
        values = xp.reshape(xp.arange(math.prod(part.shape), dtype=xp.float32), part.shape) - 1
        return part, *(updated(x, key(i, j), kind, values) for kind in kinds)

    return case, CUBE, ROWS, COLUMNS


INDEXING = {
    **{name: index_and_update(key, ["set", "add"]) for name, key in KEYS.items()},
    "other updates": index_and_update(KEYS["array"], ["multiply", "max", "min"]),
    "traced mask": (lambda xp, x: updated(x, x > 0, "set", 2), X),
    "take": (lambda xp, x, i: (xp.take(x, i, axis=1), xp.take(x, i)), CUBE, ROWS),
    "take_along_axis": (
        lambda xp, x, i: (
            xp.take_along_axis(x, i[:, :, None], axis=1),
            xp.take_along_axis(x[0, :1], i),
        ),
        CUBE,
        ROWS,
    ),
}

GROUPS = {"elementwise": ELEMENTWISE, "shapes": SHAPES, "products": PRODUCTS, "indexing": INDEXING}
