"""Every form of kernel against the `numpy` target, at sizes around vectors, tiles and blocks."""

import numpy as np
import pytest

import backlit as bl


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape)


def softmax(x, axis=-1):
    exps = bl.exp(x - bl.max(x, axis=axis, keepdims=True))
    return exps / bl.sum(exps, axis=axis, keepdims=True)


def layer_norm(x, w, b):
    centered = x - bl.mean(x, axis=-1, keepdims=True)
    return centered / bl.sqrt(bl.mean(centered**2, axis=-1, keepdims=True) + 1e-5) * w + b


def rows(x, w, b, t):
    return bl.sum(softmax(bl.nn.gelu(layer_norm(x, w, b))) * t)


def gates(h, w, x):
    i, f, g = bl.split(h @ w + x, 3, axis=-1)
    return bl.nn.sigmoid(i) * bl.tanh(g) + f


def recurrence(h, w, xs):
    return bl.scan(lambda h, x: (y := gates(h, w, x), y), h, xs)


def heads(x):
    return bl.permute_dims(bl.reshape(x, (2, -1, 3, 8)), (0, 2, 1, 3))


CELLS = {
    "interleaved": (lambda x: bl.stack([x, -x], axis=-1), normal(9, 37)),
    "interleaved with a row": (
        lambda x, y: bl.stack([bl.broadcast_to(y, x.shape), x * 2], axis=-1),
        *(normal(5, 43), normal(5, 1)),
    ),
    "windows": (
        lambda x: x.reshape(2, 37, 3, 7, 5, 7).transpose(0, 2, 4, 3, 5, 1) * 2,
        normal(2, 37, 21, 35),
    ),
    "windows joined": (lambda x: x.transpose(0, 5, 1, 3, 2, 4) * 2, normal(2, 3, 5, 7, 7, 37)),
    "scalar": (lambda x: x * 2 + 1, normal()),
    "tail": (lambda x, y: bl.tanh(x) * y, normal(37, 19), normal(19)),
    "pieces": (lambda x: bl.exp(x) + bl.flip(x), normal(70001)),
    "transpose": (lambda x: x.T + 1, normal(67, 35)),
    "reshaped transpose": (lambda x: bl.reshape(x.T, (14, 15)) * 2, normal(6, 35)),
    "pad and slice": (lambda x: bl.pad(bl.exp(x), ((1, 2), (3, 0)))[::2, 1::3], normal(9, 40)),
    "concat": (lambda x, y: bl.concat([x * 2, y, x], axis=1), normal(5, 17), normal(5, 3)),
    "many pieces": (lambda x: bl.stack([x * n for n in range(21)]), normal(33)),
    "empty": (lambda x: (x + 1, bl.sum(x, axis=1), x.T @ x, x @ x.T), normal(3, 0)),
    "update of what it reads": (
        lambda x: (y := bl.exp(x)).at[bl.arange(2)].set(y[:2] * 2),
        normal(5, 9),
    ),
    "update beside its start": (lambda x: bl.exp(x).at[bl.arange(4)].set(x[:4] * 2), normal(4, 9)),
    "permuted update": (
        lambda x: (y := bl.exp(x)).at[:, bl.arange(8)].set(y[:, :8] * 2),
        normal(5, 9),
    ),
    "gather": (lambda x, i: x[i] + x[i, 3:4], normal(11, 21), integers(11, 4, 9)),
    "gather along": (lambda x, i: bl.take_along_axis(x, i, 1), normal(7, 50), integers(50, 7, 33)),
}
REDUCTIONS = {
    "softmax": (softmax, normal(41, 77)),
    "softmax down": (lambda x: softmax(x, 0), normal(77, 41)),
    "softmax of f64": (softmax, normal(5, 29, dtype=np.float64)),
    "short rows": (lambda x: bl.max(x, axis=-1), normal(50, 3)),
    "columns": (lambda x: (bl.sum(x, axis=0), bl.max(x, axis=0)), normal(301, 45)),
    "middle": (lambda x: bl.sum(x, axis=1), normal(3, 70, 21)),
    "outer axes": (lambda x: x - bl.mean(x, axis=(0, 2), keepdims=True), normal(6, 5, 49)),
    "everything": (lambda x: (bl.sum(x * x), bl.min(x)), normal(301, 307)),
    "long rows": (lambda x: x / bl.sum(x * x, axis=1, keepdims=True), normal(3, 40001)),
    "long lines": (lambda x: bl.sum(x * x, axis=(0, 2)), normal(5, 2, 9001)),
    "argmax": (lambda x: (bl.argmax(x, axis=1), bl.argmin(x, axis=0)), bl.round(normal(19, 37))),
    "mixed widths": (
        lambda x, i: bl.sum(bl.where(i > 2, x, 0), axis=1),
        normal(9, 45),
        integers(5, 9, 45),
    ),
    "rows": (
        bl.value_and_grad(rows, (0, 1, 2)),
        normal(99, 53),
        normal(53),
        normal(53) + 1,
        normal(99, 53) + 1,
    ),
    "cumsum": (
        lambda x: (bl.cumulative_sum(x * x, axis=0), bl.cumulative_sum(x * x, axis=1)),
        normal(19, 700),
    ),
    "scatter": (lambda x, i, u: x.at[i].add(u), normal(7, 37), integers(7, 40), normal(40, 37)),
    "scatter by owners": (
        lambda x, i, u: x.at[i].add(u),
        *(normal(7, 137), integers(7, 2001), normal(2001, 137)),
    ),
    "scatter last": (lambda x, i, u: x.at[i].set(u), normal(7), integers(7, 40), normal(40)),
    "one hot": (bl.grad(bl.nn.cross_entropy), normal(21, 35), integers(35, 21)),
}
PRODUCTS = {
    "small": (lambda a, b: a @ b, normal(2, 3), normal(3, 2)),
    "odd": (lambda a, b, c: bl.tanh(a @ b + c), normal(67, 45), normal(45, 83), normal(83)),
    "left transposed": (lambda a, b: a.T @ b, normal(45, 67), normal(45, 83)),
    "long left transposed": (lambda a, b: a.T @ b, normal(601, 67), normal(601, 35)),
    "wide left transposed": (lambda a, b: a.T @ b - 1, normal(530, 59), normal(530, 270)),
    "shallow left transposed": (lambda a, b: a.T @ b, normal(21, 301), normal(21, 1301)),
    "residual": (
        lambda a, b, c: a @ b + c + c[0],
        normal(19, 530),
        normal(530, 79),
        normal(19, 79),
    ),
    "right transposed": (lambda a, b: a @ b.T, normal(67, 45), normal(83, 45)),
    "result transposed": (lambda a, b: (a @ b).T, normal(67, 45), normal(45, 83)),
    "steps": (lambda a, b: a @ b.T, normal(70, 777), normal(131, 777)),
    "shares": (lambda a, b: a.T @ b + 1, normal(2051, 9), normal(2051, 17)),
    "batched": (lambda x, y: heads(x) @ heads(y).mT, normal(2, 19, 24), normal(2, 21, 24)),
    "prologue": (lambda a, b: (a * 2 + 1) @ bl.abs(b), normal(13, 21), normal(21, 18)),
    "vector": (lambda a, v: (a @ v, v @ a.T, v @ v), normal(33, 70), normal(70)),
    "f64": (
        lambda a, b: a @ b.T,
        normal(9, 21, dtype=np.float64),
        normal(19, 21, dtype=np.float64),
    ),
    "integers": (lambda a, b: a @ b, integers(9, 5, 7), integers(9, 7, 19)),
    "gates": (gates, normal(5, 19), normal(19, 57), normal(5, 57)),
    "packed before a loop": (recurrence, normal(5, 19), normal(19, 57) / 9, normal(4, 5, 57)),
    "convolution": (
        bl.grad(lambda x, w: bl.sum(bl.nn.conv2d(x, w, stride=2, padding=1) ** 2), (0, 1)),
        normal(2, 3, 9, 11),
        normal(5, 3, 3, 3),
    ),
}


@pytest.mark.parametrize("cases", [CELLS, REDUCTIONS, PRODUCTS], ids=["cells", "rows", "products"])
def test_kernels_agree_with_numpy(cases, compiled_target):
    def run(arguments):
        return {name: function(*arguments[name]) for name, (function, *_) in cases.items()}

    arguments = {name: case[1:] for name, case in cases.items()}
    results = bl.jit(run, target=compiled_target)(arguments)
    for name, wanted in bl.jit(run, target="numpy")(arguments).items():
        for got, want in zip(bl.tree.leaves(results[name]), bl.tree.leaves(wanted), strict=True):
            got, want = np.asarray(got), np.asarray(want)
            limit = (1e-12 if want.dtype == np.float64 else 1e-5) * np.abs(want).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=limit, err_msg=name, strict=True)
