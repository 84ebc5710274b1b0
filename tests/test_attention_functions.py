"""`score_mod` and `mask_mod`, and the same work in plain code, against PyTorch in f64."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import backlit as bl

rng = np.random.default_rng(0)
LONG = 301  # enough for a block mask, with a ragged last tile
DOCUMENTS = np.stack([np.searchsorted(ends, np.arange(LONG)) for ends in ([70, 200], [5, 131])])
LENGTHS = np.array([100, 0])


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def bucket(xp, gap):
    return xp.clip(gap // 3 + 4, 0, 7)


@dataclass
class Case:
    """`score(xp, a, s, b, h, i, j)` and `mask(xp, a, b, h, i, j)` read the arrays in `a`."""

    score: object = None
    mask: object = None
    arrays: dict = field(default_factory=dict)
    lengths: tuple = (37, 45)
    causal: bool = False
    dropout: float = 0
    dtype: str = "float32"


CASES = {
    "cap_and_window": Case(
        lambda xp, a, s, b, h, i, j: 2 * xp.tanh(s / 2),
        lambda xp, a, b, h, i, j: (i - j < 20) & (j <= i + 3),
        lengths=(101, 150),
    ),
    "learned": Case(
        lambda xp, a, s, b, h, i, j: (
            a.cap * xp.tanh(s + a.table[h, bucket(xp, i - j)])
            - a.slopes[h] * abs(i - j)
            + a.bias[h][i][j] * a.keys[b, j]
        ),
        arrays={
            "cap": np.float32(1.5),
            "table": normal(2, 8),
            "slopes": normal(2) / 9,
            "bias": normal(2, 37, 50),
            "keys": normal(2, 45),
        },
        causal=True,
        dropout=0.25,
    ),
    "documents": Case(
        mask=lambda xp, a, b, h, i, j: a.doc[b, i] == a.doc[b, j],
        arrays={"doc": DOCUMENTS},
        lengths=(LONG, LONG),
        causal=True,
    ),
    "sinks_16_bit": Case(
        mask=lambda xp, a, b, h, i, j: ((abs(i - j) < 30) | (j < 2)) & (j < a.lengths[b] * 3),
        arrays={"lengths": LENGTHS},
        lengths=(LONG - 40, LONG),
        dtype="bfloat16",
    ),
    # The last rows see no key, and the second sequence is empty: they get the values' mean.
    "finite_window": Case(
        lambda xp, a, s, b, h, i, j: xp.where(abs(i - j) < 9, s, -1e9), lengths=(LONG + 40, LONG)
    ),
    # One head's bias hides all that the mask leaves, so there the fill is what counts.
    "finite_padding_and_infinite_bias": Case(
        lambda xp, a, s, b, h, i, j: xp.where(j < a.lengths[b], s + a.bias[h, j // 128], -1e4),
        arrays={"lengths": LENGTHS, "bias": np.float32([[0, 1, 2], [-np.inf, 0, 0]])},
        lengths=(70, LONG),
    ),
    "ignores_the_score": Case(lambda xp, a, s, b, h, i, j: 0.25 * (i % 3) * j, dtype="float64"),
}
TOLERANCES = {"float64": 1e-12, "float32": 3e-5, "bfloat16": 3e-2}


def inputs_of(case):
    (queries, keys), rng = case.lengths, np.random.default_rng(1)
    shapes = (2, 2, queries, 9), (2, 1, keys, 9), (2, 1, keys, 5), (2, 2, queries, 5)
    return [rng.standard_normal(shape).astype(getattr(bl, case.dtype)) for shape in shapes]


def split(arrays):
    """The arrays that get gradients, and the others."""
    floats = {name: x for name, x in arrays.items() if x.dtype.kind == "f"}
    return floats, {name: x for name, x in arrays.items() if name not in floats}


def positions(xp, shape):
    return [xp.arange(n).reshape((n,) + (1,) * (3 - axis)) for axis, n in enumerate(shape)]


class Chained:
    """Lets PyTorch take `x[h][i][j]` with broadcasting indices as `x[h, i, j]`."""

    def __init__(self, x, key=()):
        self.x, self.key = x, key

    def __getitem__(self, key):
        key = self.key + (key if isinstance(key, tuple) else (key,))
        return self.x[key] if len(key) == self.x.ndim else Chained(self.x, key)


def whole(arrays):
    return SimpleNamespace(**{name: Chained(x) if x.ndim else x for name, x in arrays.items()})


def expected(case, key):
    q, k, v, upstream = (torch.tensor(x.astype(float), requires_grad=True) for x in inputs_of(case))
    floats, others = split(case.arrays)
    floats = {n: torch.tensor(np.float64(x), requires_grad=True) for n, x in floats.items()}
    arrays = whole(floats | {name: torch.tensor(x) for name, x in others.items()})
    scores = q @ k.mT / 3
    at = positions(torch, scores.shape)
    if case.score:
        scores = case.score(torch, arrays, scores, *at) + 0 * scores
    seen = torch.ones(scores.shape, dtype=torch.bool)
    seen = (seen.tril() if case.causal else seen) & (not case.mask or case.mask(torch, arrays, *at))
    attends = seen.any(-1, keepdim=True)
    weights = scores.masked_fill(~seen & attends, -math.inf).softmax(-1) * attends
    kept = np.asarray(bl.nn.dropout(key, np.ones(scores.shape, np.float32), case.dropout))
    out = weights * torch.tensor(kept) @ v
    out.backward(upstream)
    return [out.detach(), q.grad, k.grad, v.grad, *(floats[name].grad for name in sorted(floats))]


def by_functions(case, q, k, v, arrays, key):
    a = SimpleNamespace(**arrays)
    score = case.score and (lambda *xs: case.score(bl, a, *xs))
    mask = case.mask and (lambda *xs: case.mask(bl, a, *xs))
    options = {"dropout": case.dropout, "key": key, "score_mod": score, "mask_mod": mask}
    return bl.nn.attention(q, k, v, causal=case.causal, **options)


def by_hand(case, q, k, v, arrays, key):
    scores = q @ k.mT / 3
    at = positions(bl, scores.shape)
    scores = case.score(bl, whole(arrays), scores, *at)
    if case.mask:
        scores = bl.where(case.mask(bl, whole(arrays), *at), scores, -bl.inf)
    if case.causal:
        scores = bl.where(at[2] >= at[3], scores, -bl.inf)
    return bl.nn.dropout(key, bl.nn.softmax(scores), case.dropout) @ v


def check(case, attend, **options):
    def step(q, k, v, upstream, floats, others, key):
        function = lambda q, k, v, floats: attend(case, q, k, v, floats | others, key)
        out, pullback = bl.vjp(function, q, k, v, floats)
        return out, pullback(upstream)

    arguments = *inputs_of(case), *split(case.arrays), bl.random.key(2)
    compiled = bl.jit(step, **options).compile(*arguments)
    found = bl.tree.leaves(compiled(*arguments))
    for ours, theirs in zip(found, expected(case, arguments[-1]), strict=True):
        atol = TOLERANCES[case.dtype] * max(float(theirs.abs().max()), 1)
        np.testing.assert_allclose(np.asarray(ours).astype(float), theirs, rtol=0, atol=atol)
    for first, second in zip(found, bl.tree.leaves(compiled(*arguments)), strict=True):
        np.testing.assert_array_equal(np.asarray(first), np.asarray(second))
    return compiled


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients(target, name):
    check(CASES[name], by_functions, target=target)


@pytest.mark.parametrize("name", ["cap_and_window", "learned", "finite_window"])
def test_plain_code_is_recovered(name):
    assert "kern.attention_grad" in check(CASES[name], by_hand, target="cpu").ir("kern")


@pytest.mark.parametrize("target", ["numpy", "cpu"])
def test_in_a_checkpoint_in_a_scan_under_a_budget(target):
    def looped(case, q, k, v, arrays, key):
        layer = bl.checkpoint(lambda q: by_functions(case, q, k, v, arrays, key))
        return bl.mean(bl.scan(lambda c, q: (c, layer(q)), None, bl.stack([q, q]))[1], axis=0)

    check(CASES["learned"], looped, target=target, memory_budget="4MiB")


def test_indices_closures_and_stops_outside_jit():
    q, table = normal(2, 3, 2, 5, 4), normal(6, 2, 5)
    read = lambda s, b, h, i, j: s + table[b, h, -1 - j]
    bias = table[..., ::-1].reshape(2, 3, 2, 1, 5)
    found = bl.nn.attention(q, q, q, score_mod=read)
    np.testing.assert_allclose(found, bl.nn.attention(q, q, q, bias=bias), atol=1e-6)
    stopped = lambda x: bl.nn.attention(x, q, q, score_mod=lambda s, *_: bl.stop_gradient(s)).sum()
    assert not np.asarray(bl.grad(stopped)(q)).any()


def test_an_index_out_of_range_is_an_error(target):
    def attend(q, table):
        return bl.nn.attention(q, q, q, score_mod=lambda s, b, h, i, j: s + table[i + j])

    with pytest.raises(IndexError, match=r"test_attention_functions.py:\d+"):
        np.asarray(bl.jit(attend, target=target)(normal(5, 4), normal(8)))


TABLE = normal(4, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda s: s}, r"function of \(score, batch, head, i, j\), but takes \(s\)"),
        ({"mask_mod": TABLE > 0}, "but is a ndarray"),
        ({"score_mod": lambda *_: None}, "returns None"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE[i]}, "returns tensor<4xf32>"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE[i].sum()}, "applies 'ten.reduce'"),
        ({"score_mod": lambda s, b, h, i, j: i > j}, "returns a boolean"),
        ({"mask_mod": lambda b, h, i, j: i - j}, "returns tensor<i64>"),
        ({"mask_mod": lambda b, h, i, j: i > j and j > 0}, "needs a truth value"),
    ],
)
def test_bad_functions(options, message):
    with pytest.raises(bl.CompileError, match=message) as caught:
        bl.nn.attention(TABLE, TABLE, TABLE, **options)
    assert "test_attention_functions.py" in str(caught.value)


def test_relu_in_a_score_mod():
    def gradient(relu):
        loss = lambda q: bl.nn.attention(q, q, q, score_mod=lambda s, *_: relu(s)).sum()
        return bl.grad(loss)(TABLE)

    np.testing.assert_array_equal(gradient(bl.nn.relu), gradient(lambda s: bl.where(s > 0, s, 0)))


def test_a_custom_gradient_is_refused_by_name():
    clipped = bl.custom_vjp(lambda s: 2 * s)
    clipped.defvjp(lambda s: (2 * s, None), lambda _, dy: (bl.clip(dy, -1, 1),))
    loss = lambda q: bl.nn.attention(q, q, q, score_mod=lambda s, *_: clipped(s)).sum()
    with pytest.raises(bl.CompileError, match="a function with a custom gradient"):
        bl.grad(loss)(TABLE)
