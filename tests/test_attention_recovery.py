"""Plain attention code becomes the fused op, and gives what the `numpy` target gives for it."""

import math

import numpy as np
import pytest

import backlit as bl
from backlit.dialects import ten
from backlit.dialects.parsing import new_context, parse, verify
from backlit.passes.pipelines import PASSES
from backlit.runtime.interpreter import interpret

B, H, I, J, D, E = 2, 3, 7, 7, 4, 5  # noqa: E741
INF = math.inf
rng = np.random.default_rng(0)
SEEN = rng.random((B, 1, I, J)) < 0.6
SEEN[0, 0, 2] = False
SEEN[1, ..., 0] = True
KEPT = rng.random((B, H, I, J)) < 0.8
BIAS = rng.standard_normal((H, I, J)).astype(np.float32)
TRIL = np.tri(I, J, dtype=bool)


def softmax(x, axis=-1):
    exps = bl.exp(x - bl.max(x, axis=axis, keepdims=True))
    return exps / bl.sum(exps, axis=axis, keepdims=True)


def safe_softmax(x):
    peak = bl.stop_gradient(bl.max(x, axis=-1, keepdims=True))
    exps = bl.exp(x - bl.where(peak == -INF, 0, peak))
    total = bl.sum(exps, axis=-1, keepdims=True)
    return exps * (1 / bl.where(total == 0, 1, total))


def doubled_gradient(x):
    function = bl.custom_vjp(lambda x: softmax(x))
    function.defvjp(
        lambda x: (y := softmax(x), y),
        lambda y, dy: (2 * y * (dy - bl.sum(dy * y, axis=-1, keepdims=True)),),
    )
    return function(x)


def stopped_total(x):
    exps = bl.exp(x - bl.max(x, axis=-1, keepdims=True))
    return exps / bl.stop_gradient(bl.sum(exps, axis=-1, keepdims=True))


def misaligned(x):
    exps = bl.exp(x - bl.max(x, axis=-1, keepdims=True))
    return exps / bl.sum(exps, axis=-1)[..., None, :]


def on_scores(weights):
    return lambda q, k, v: weights(q @ k.mT) @ v


def tril():
    return bl.tril(bl.ones((I, J), dtype=bl.bool))


def positions():
    return bl.arange(I)[:, None], bl.arange(J)[None, :]


def in_checkpoint(q, k, v):
    mask = tril()
    return bl.checkpoint(on_scores(lambda s: softmax(bl.where(mask, s, -INF))))(q, k, v)


def in_scan(q, k, v):
    def step(_, qkv):
        return None, on_scores(lambda s: softmax(bl.where(TRIL, s, -1e9)))(*qkv)

    return bl.scan(step, None, (q, k, v))[1]


def heads_last(q, k, v):
    q, k, v = (bl.permute_dims(x, (0, 2, 1, 3)) for x in (q, k, v))
    scores = bl.where(TRIL.T[:, :, None], bl.einsum("bihd,bjhd->bjih", q, k), -INF)
    return bl.einsum("bjhe,bjih->behi", v, softmax(scores, axis=1))


def shared_weights(q, k, v):
    weights = softmax(q @ k.mT)
    return weights @ v + bl.sum(weights**2)


def two_layers(q, k, v):
    return softmax(softmax(q @ k.mT) @ k @ k.mT) @ v


def random_dropout(s):
    return bl.nn.dropout(bl.random.key(1), softmax(s), 0.3)


# For each program, the flags of its op, and what its region yields. None if it must stay.
PROGRAMS = {
    "bare": (on_scores(softmax), ""),
    "library": (on_scores(lambda s: bl.nn.softmax(s / math.sqrt(D))), ""),
    "scaled_first": (lambda q, k, v: softmax((0.5 * q) @ (k.mT / 3)) @ v, ""),
    "traced_scale": (lambda q, k, v: softmax((q @ k.mT + BIAS) / bl.sum(v * v)) @ v, "score"),
    "tril": (on_scores(lambda s: softmax(bl.where(tril(), s, -INF))), "causal"),
    "tril_finite": (on_scores(lambda s: softmax(bl.where(tril(), s, -1e9) / 2)), "causal"),
    "tril_mild": (on_scores(lambda s: softmax(bl.where(tril(), s, -3))), "score"),
    "triu": (on_scores(lambda s: softmax(bl.where(tril().T, s, -INF))), "score"),
    "strict": (on_scores(lambda s: softmax(bl.where(np.tril(TRIL, -1), s, -1e9))), "score"),
    "arange": (on_scores(lambda s: softmax(bl.where(bl.less(*positions()), -INF, s))), "causal"),
    "numpy_arange": (
        on_scores(lambda s: softmax(bl.where(positions()[0] >= np.arange(J), s, -INF))),
        "causal",
    ),
    "sliced": (
        on_scores(lambda s: softmax(bl.where(bl.asarray(np.tri(20))[:I, :J] == 0, -INF, s))),
        "causal",
    ),
    "added": (on_scores(lambda s: softmax(s + bl.triu(bl.full((I, J), -INF), k=1))), "causal"),
    "added_finite": (
        on_scores(lambda s: softmax((1 - bl.tril(bl.ones((I, J)))) * -1e9 + s)),
        "causal",
    ),
    "negated": (on_scores(lambda s: softmax(bl.where(TRIL, s, -1e9) * -1)), "score"),
    "padded": (on_scores(lambda s: softmax(bl.where(tril() & SEEN, s, -INF))), "causal score"),
    "padded_finite": (on_scores(lambda s: softmax(bl.where(tril() & SEEN, s, -1e9))), "score"),
    "two_fills": (
        on_scores(lambda s: softmax(bl.where(SEEN, bl.where(TRIL, s, -INF) - BIAS, -1e9))),
        "score",
    ),
    "bias_after": (on_scores(lambda s: softmax(bl.where(SEEN, s, -2) + BIAS)), "score"),
    "learned_bias": (
        lambda q, k, v: softmax(q @ k.mT + bl.sum(v, axis=-1)[..., None, :]) @ v,
        "score",
    ),
    "safe": (on_scores(lambda s: safe_softmax(bl.where(SEEN, s, -INF))), "score zeroing"),
    "cleared": (
        on_scores(lambda s: bl.where(SEEN, softmax(bl.where(SEEN, s, -INF)), 0)),
        "score factor",
    ),
    "dropout": (on_scores(random_dropout), "factor"),
    "given_dropout": (on_scores(lambda s: softmax(s) * KEPT / 0.8), "factor"),
    "one_key_head": (lambda q, k, v: softmax(q @ k[:, :1].mT) @ v[0, 0], ""),
    "heads_last": (heads_last, "causal"),
    "in_checkpoint": (in_checkpoint, "causal"),
    "in_scan": (in_scan, "causal"),
    "two_layers": (two_layers, ""),
    "shared_weights": (shared_weights, None),
    "other_axis": (on_scores(lambda s: softmax(s, axis=-2)), None),
    "misaligned": (on_scores(misaligned), None),
    "capped": (on_scores(lambda s: softmax(3 * bl.tanh(s / 3))), "score"),
    "capped_after": (on_scores(lambda s: softmax(bl.tanh(bl.where(TRIL, s, -INF)))), "score"),
    "subtracted": (on_scores(lambda s: softmax(BIAS - bl.where(TRIL, s, -1e9))), "score"),
    "read_thrice": (on_scores(lambda s: softmax(bl.where(s > 0, s, 0.1 * s) * 2)), "score"),
    "scaled_apart": (on_scores(lambda s: softmax(s / 2 + bl.sin(s))), "score"),
    "two_products": (lambda q, k, v: softmax(q @ k.mT + bl.tanh(v @ v.mT)) @ v, "score"),
    "rolled_bias": (
        on_scores(
            lambda s: softmax(s + bl.pad(bl.sin(BIAS)[:, 1:, ::-1], ((0, 0), (1, 0), (0, 0))))
        ),
        "score",
    ),
    "learned_weights": (lambda q, k, v: (softmax(q @ k.mT) * v[..., None, :, 0]) @ v, "factor"),
    "symmetric": (on_scores(lambda s: softmax(s + s.mT)), None),
    "factor_per_key": (on_scores(lambda s: softmax(s * BIAS)), "score"),
    "stopped": (on_scores(lambda s: softmax(bl.stop_gradient(s))), None),
    "stopped_total": (on_scores(stopped_total), None),
    "own_rule": (on_scores(doubled_gradient), None),
}


def operands(dtype=np.float32):
    rng = np.random.default_rng(1)
    return [rng.standard_normal((B, H, *each)).astype(dtype) for each in ((I, D), (J, D), (J, E))]


def with_gradients(program):
    def loss(*qkv):
        out = program(*qkv)
        return bl.sum(bl.sin(bl.where(bl.isnan(out), 0, out))), out

    return bl.grad(loss, (0, 1, 2), has_aux=True)


def flags_of(op):
    flags = set(op.properties) - {"scale"}
    if region := op.score_region:
        flags |= {"score"} if region.outputs[0] is not region.inputs[0] else set()
        flags |= {"factor"} if region.factor else set()
    return flags


def recovered(text):
    """The module after recovery and autodiff, and the flags of each op that was recovered."""
    module = parse(text, "test")
    for name in ("import-stablehlo", "recover-attention"):
        PASSES[name]()().apply(new_context(), module)
    verify(module)
    ops = [op for op in module.walk() if isinstance(op, ten.AttentionOp)]
    flags = [flags_of(op) for op in ops]
    PASSES["autodiff"]()().apply(new_context(), module)
    return module, flags


def assert_same(found, expected, tolerance=2e-5):
    """A row of -inf makes the output NaN, and the plain code's gradients NaN in more places."""
    *gradients, out = zip(*(map(np.asarray, each) for each in (found, expected)), strict=True)
    np.testing.assert_allclose(*(x.astype(float) for x in out), atol=tolerance)
    for ours, theirs in gradients:
        known = ~np.isnan(theirs.astype(float))
        assert known.any()
        np.testing.assert_allclose(
            *(x[known].astype(float) for x in (ours, theirs)), atol=tolerance
        )


@pytest.mark.parametrize("name", PROGRAMS)
def test_recovery_keeps_the_results(name):
    program, flags = PROGRAMS[name]
    plain = bl.jit(with_gradients(program), target="numpy").compile(*operands())
    module, found = recovered(plain.ir("grad"))
    assert found == ([] if flags is None else [set(flags.split())] * (1 + (name == "two_layers")))
    assert_same(interpret(module, operands()), bl.tree.leaves(plain(*operands())))


@pytest.mark.parametrize("name", ["two_fills", "cleared", "heads_last", "in_checkpoint", "in_scan"])
def test_recovered_programs_run(compiled_target, name):
    step = with_gradients(PROGRAMS[name][0])
    found, expected = (
        bl.jit(step, target=each)(*operands()) for each in (compiled_target, "numpy")
    )
    assert_same(bl.tree.leaves(found), bl.tree.leaves(expected))


def test_scales_that_16_bits_do_not_hold_are_folded():
    def program(q, k, v):
        mask = (1 - bl.tril(bl.ones((I, J), q.dtype))) * -1e9
        return softmax((q * 0.3) @ k.mT / math.sqrt(3) + mask) @ v

    qkv = operands(bl.bfloat16)
    plain = bl.jit(program, target="numpy").compile(*qkv)
    module, flags = recovered(plain.ir("grad"))
    (op,) = (op for op in module.walk() if isinstance(op, ten.AttentionOp))
    assert flags == [{"causal"}] and op.scoring.scale == pytest.approx(0.3 / math.sqrt(3))
    assert_same(interpret(module, qkv), [plain(*qkv)], 2e-2)


def test_16_bit_operands_stay_narrow():
    def program(q, k, v):
        scores = bl.astype(q, bl.float32) @ bl.astype(k, bl.float32).mT
        return bl.astype(softmax(bl.where(TRIL, scores / 2, -INF)), v.dtype) @ v

    qkv = operands(bl.bfloat16)
    plain = bl.jit(program, target="numpy").compile(*qkv)
    module, _ = recovered(plain.ir("grad"))
    (op,) = (op for op in module.walk() if isinstance(op, ten.AttentionOp))
    assert str(op.operands[0].type).endswith("xbf16>")
    assert_same(interpret(module, qkv), [plain(*qkv)], 2e-2)


def test_jax_programs():
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def by_hand(q, k, v):
        scores = q @ k.swapaxes(-1, -2) / jnp.sqrt(D)
        return jax.nn.softmax(jnp.where(jnp.tril(jnp.ones((I, J))), scores, -1e9)) @ v

    def capped(q, k, v):
        gap = jnp.arange(I)[:, None] - jnp.arange(J)
        scores = 5 * jnp.tanh(q @ k.swapaxes(-1, -2) / 5) - 0.5 * jnp.abs(gap)
        return jax.nn.softmax(jnp.where(jnp.abs(gap) < 3, scores, -jnp.inf)) @ v

    def by_library(q, k, v):
        q, k = q.swapaxes(1, 2), k.swapaxes(1, 2)[:, :, :1]
        return jax.nn.dot_product_attention(q, k, k, is_causal=True) + v[0, 0, 0, 0]

    for program, flag in ((by_hand, "causal"), (by_library, "causal"), (capped, "score")):
        module, flags = recovered(jax.jit(program).lower(*operands()).as_text())
        assert flags == [{flag}]
        assert_same(interpret(module, operands()), [program(*operands())])
