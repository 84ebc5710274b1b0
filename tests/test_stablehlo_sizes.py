"""What `jax.export` prints for symbolic shapes runs with JAX's results, at every size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from test_stablehlo import assert_close, cross_entropy, normal

import backlit as bl

B, T = export.symbolic_shape("b, t")
BOUNDS = "b <= 4; t <= 9"


def exported(function, *shapes):
    specs = [x if hasattr(x, "shape") else jax.ShapeDtypeStruct(x, np.float32) for x in shapes]
    return export.export(jax.jit(function))(*specs).mlir_module()


def run(carry, row):
    return jnp.tanh(carry + row), carry * row


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME")


def convolved(x, stride, padding):
    w = jnp.cos(jnp.arange(24.0)).reshape(3, 4, 2) * x[0, 0, 0]
    layout = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, w, [stride], padding, dimension_numbers=layout)


def index(x):
    return (x[0, 0, 0] * 9).astype(int)


CASES = {
    "slices": lambda x: [
        x[:, 1:],
        x[:, :-1],
        x[:, :3],
        x[:, -1],
        x[:, ::2],
        x[:, ::-1],
        x[0, 1::3],
    ],
    "halves": lambda x: [
        x[:, : x.shape[1] // 2],
        x[:, x.shape[1] % 3 :],
        x[:, (x.shape[1] - 3) % 2 :],
    ],
    "reshapes": lambda x: [x.reshape(-1, 4), x.reshape(x.shape[0], 2, -1), jnp.tile(x, (1, 2, 1))],
    "pads": lambda x: [jnp.pad(x, ((0, 0), (1, x.shape[0]), (0, 1))), jnp.hstack([x, x * x])],
    "reductions": lambda x: [x.mean(1), x.var((0, 1)), x.max(1), x.argmax(1)],
    "a general reduction": lambda x: [
        lax.reduce(lax.stop_gradient(x), -np.inf, jnp.logaddexp, [1])
    ],
    "running": lambda x: [x.cumsum(1), lax.cummax(lax.stop_gradient(x), 1, reverse=True)],
    "a general running": lambda x: [
        lax.cumlogsumexp(lax.stop_gradient(x), 1, r) for r in (False, True)
    ],
    "products": lambda x: [x @ x.mT, jnp.einsum("btc,btd->cd", x, x), jnp.tril(x @ x.mT)],
    "gathers": lambda x: [x[:, (x[0, :, 0] > 0).astype(int) - 1], jnp.roll(x, 1, 1)],
    "updates": lambda x: [
        x.at[:, 0].set(2.0),
        x.at[:, 1:].add(x[:, :-1]),
        x.at[:, index(x)].add(1),
    ],
    "at an index": lambda x: [lax.dynamic_slice_in_dim(x, index(x), 1, 1)],
    "sorting": lambda x: [jnp.sort(x, 1), *lax.top_k(x.mT, x.shape[1]), jnp.argsort(x, 1)],
    "a scan": lambda x: list(lax.scan(run, x[:, 0], x.swapaxes(0, 1))),
    "a branch": lambda x: [lax.cond(x.sum() > 0, lambda: x[:, 1:] * 2, lambda: jnp.sin(x[:, :-1]))],
    "random": lambda x: [x * jax.random.uniform(jax.random.key(1), x.shape)],
    "pooling": lambda x: [pooled(x)],
    "a convolution": lambda x: [
        convolved(x, 1, [(1, 1)]),
        convolved(lax.stop_gradient(x), 2, "SAME"),
    ],
}
QUICK = ("slices", "halves", "running", "a scan")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CASES]
)
def test_functions_and_their_gradients(name):
    def function(x):
        total = lambda x: sum(jnp.sin(y).sum() for y in CASES[name](x) if y.dtype == x.dtype)
        return *CASES[name](x), jax.grad(total)(x)

    ours = bl.compile(exported(function, (B, T, 4)), target="numpy", dynamic_axes=BOUNDS)
    for shape in [(1, 1, 4), (3, 8, 4)]:
        x = normal(*shape)
        assert_close(ours(x), jax.jit(function)(x))


def transformer(words, places, qkv, up, tokens):
    norm = lambda x: (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    b, t = tokens[:, 1:].shape
    x = words[tokens[:, :-1]] + places[:t]
    q, k, v = (part.reshape(b, t, 3, 4) for part in jnp.split(norm(x) @ qkv, 3, -1))
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    x += jax.nn.gelu(norm(x).reshape(-1, 12) @ up).reshape(x.shape)
    return cross_entropy(norm(x) @ words.T, tokens[:, 1:])


def test_the_gradient_of_a_transformer(target):
    weights = [normal(*shape, scale=0.3) for shape in [(11, 12), (20, 12), (12, 36), (12, 12)]]
    step = jax.value_and_grad(transformer, range(4))
    shape = export.symbolic_shape("b, t + 1", constraints=["t <= 20"])
    text = exported(step, *weights, jax.ShapeDtypeStruct(shape, np.int32))
    b, t = bl.Dim("b", max=4), bl.Dim("t", max=20)
    ours = bl.compile(text, target=target, dynamic_axes={4: {0: b, -1: t + 1}})
    for shape in [(1, 2), (4, 21), (3, 8)]:
        tokens = np.random.default_rng(0).integers(0, 11, shape, np.int32)
        ours.fill_arena()
        assert_close(ours(*weights, tokens), jax.tree.leaves(jax.jit(step)(*weights, tokens)))


BOUNDED = """
!bounded = tensor<?x2xf32, #stablehlo.bounds<5, ?>>
func.func @main(%x: !bounded, %y: !bounded) -> (!bounded, !bounded, tensor<i32>) {
  %sum = stablehlo.add %x, %y : !bounded
  %n = stablehlo.get_dimension_size %sum, dim = 0 : (!bounded) -> tensor<i32>
  %all = stablehlo.iota dim = 0 : tensor<5x2xf32>
  %cut = stablehlo.set_dimension_size %all, %n, dim = 0 : (tensor<5x2xf32>, tensor<i32>) -> !bounded
  return %sum, %cut, %n : !bounded, !bounded, tensor<i32>
}
"""


def test_stated_bounds_need_no_option():
    ours = bl.compile(BOUNDED, target="numpy")
    for n in (1, 3, 5):
        x, rows = normal(n, 2), np.arange(n, dtype=np.float32)[:, None].repeat(2, 1)
        assert_close(ours(x, x), [2 * x, rows, np.int32(n)])
    with pytest.raises(ValueError, match="has the size 6"):
        ours(normal(6, 2), normal(6, 2))
    with pytest.raises(bl.CompileError, match="which may be 6"):
        bl.compile(BOUNDED, dynamic_axes="t <= 6; 0: t; 1: t")


@pytest.mark.parametrize(
    ("dynamic_axes", "message"),
    [
        (None, "axis 0 of argument 0, .* needs a bound(.|\n)*'b <= 128; t <= 128' is enough"),
        ("b <= 4", "the dim 't' has no bounds"),
        ("b < 4", "neither a dim's bounds nor"),
        ("b <= 4; 0: b", r"has 2 `\?`, not 1"),
        ("b <= 4; 0: b, b +", "'b \\+' is no size"),
        ("b <= 4; 7: b", "7 is no position"),
        ("b <= 4; 0 <= t <= 5", "do not ensure this.*Expected value >= 1"),
        ("b <= 4; t <= 8; 0: b, t; 1: b", "do not ensure this.*remainder"),
        ("b <= 4; t <= 8; 0: b, 2 * t; 1: t", "do not ensure this.*inconsistency"),
        ({0: {2: bl.Dim("t", max=4)}}, r"axis 2 of argument 0, .* is no `\?`"),
        ({0: {0: 4}}, "needs a Dim for each axis"),
    ],
)
def test_bounds_that_do_not_fit_are_refused(dynamic_axes, message):
    text = exported(lambda x, y: x.sum((1, 2)) + y, (B, 2 * T, 4), (B,))
    with pytest.raises(bl.CompileError, match=message):
        bl.compile(text, target="numpy", dynamic_axes=dynamic_axes)
