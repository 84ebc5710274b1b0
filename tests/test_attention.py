"""`bl.nn.attention` against PyTorch in f64, on every target."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import backlit as bl


@dataclass(frozen=True)
class Case:
    queries: tuple
    keys: tuple
    width: int
    causal: bool = False
    mask: tuple | None = None
    bias: tuple | None = None
    dropout: float = 0
    dtype: str = "float32"
    wrt: tuple = (0, 1, 2)


CASES = {
    "plain": Case((2, 3, 37, 20), (2, 3, 70, 20), 9),
    "causal": Case((2, 133, 16), (2, 133, 16), 16, causal=True),
    "causal_few_queries": Case((35, 8), (150, 8), 5, causal=True),
    "causal_few_keys": Case((150, 3), (35, 3), 33, causal=True),
    "everything": Case((2, 2, 67, 24), (2, 2, 67, 24), 24, True, (2, 1, 67, 67), (2, 1, 67), 0.25),
    "grouped_heads": Case((2, 6, 19, 8), (1, 2, 21, 8), 8, mask=(21,)),
    "only_values": Case((2, 9, 5), (2, 18, 5), 7, causal=True, wrt=(2,)),
    "only_queries": Case((2, 9, 5), (2, 18, 5), 7, wrt=(0,)),
    "learned_bias": Case((2, 3, 9, 4), (2, 3, 11, 4), 5, True, bias=(3, 9, 11), wrt=(0, 1, 2, 3)),
    "one_query": Case((2, 1, 8), (2, 17, 8), 6, mask=(2, 1, 17)),
    "wide_heads": Case((18, 260), (23, 260), 131),
    "float64": Case((2, 21, 7), (2, 34, 7), 9, True, (21, 34), (34,), dtype="float64"),
    "float16": Case((2, 70, 20), (2, 45, 20), 9, mask=(70, 45), dropout=0.1, dtype="float16"),
    "bfloat16": Case((2, 131, 64), (2, 131, 64), 64, causal=True, dtype="bfloat16"),
}
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def reference(q, k, v, bias, mask, causal, kept=1):
    if q.ndim > 2:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + (0 if bias is None else bias)
    seen = torch.ones(scores.shape, dtype=torch.bool)
    seen = (seen.tril() if causal else seen) & (True if mask is None else torch.from_numpy(mask))
    attends = seen.any(-1, keepdim=True)
    weights = scores.masked_fill(~seen & attends, -math.inf).softmax(-1) * attends
    return weights * kept @ v


def leaves(*arrays):
    return [x if x is None else torch.tensor(x.astype(float), requires_grad=True) for x in arrays]


def assert_close(found, expected, tolerance):
    expected = expected.detach().numpy()
    atol = tolerance * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(np.asarray(found).astype(float), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients(target, name):
    case, rng = CASES[name], np.random.default_rng(0)
    dtype, key = getattr(bl, case.dtype), bl.random.key(3)
    shapes = case.queries, case.keys, (*case.keys[:-1], case.width), case.bias
    inputs = [shape and rng.standard_normal(shape).astype(dtype) for shape in shapes]
    upstream = rng.standard_normal((*case.queries[:-1], case.width)).astype(dtype)
    mask = case.mask and rng.random(case.mask) < 0.6
    if case.mask and len(case.mask) > 1:
        mask[..., -1, : None if case.mask[-2] > 1 else 3] = False

    def loss(q, k, v, bias, mask, key, upstream):
        out = bl.nn.attention(q, k, v, mask, case.causal, bias=bias, dropout=case.dropout, key=key)
        return bl.sum(out * upstream), out

    step = bl.jit(bl.grad(loss, case.wrt, has_aux=True), target=target)
    gradients, out = step(*inputs, mask, key, upstream)

    ones = np.ones((*case.queries[:-1], case.keys[-2]), np.float32)
    kept = torch.tensor(np.asarray(bl.nn.dropout(key, ones, case.dropout)))
    tensors = leaves(*inputs)
    expected = reference(*tensors, mask, case.causal, kept)
    expected.backward(torch.tensor(upstream.astype(float)))
    assert out.dtype == dtype
    assert_close(out, expected, TOLERANCES[case.dtype])
    for position, gradient in zip(case.wrt, gradients):
        assert_close(gradient, tensors[position].grad, TOLERANCES[case.dtype])


def test_heads_split_from_one_projection(target):
    """The results are written already joined, and work after them rides along."""
    rng = np.random.default_rng(1)
    qkv, gate = (rng.standard_normal((2, 33, n), np.float32) for n in (144, 48))

    def loss(qkv, gate):
        heads = (bl.reshape(x, (2, 33, 3, 16)) for x in bl.split(qkv, 3, axis=-1))
        out = bl.nn.attention(*(bl.permute_dims(x, (0, 2, 1, 3)) for x in heads), causal=True)
        gated = bl.tanh(bl.reshape(bl.permute_dims(out, (0, 2, 1, 3)), (2, 33, 48)) * gate)
        return bl.sum(gated), gated

    gradient, out = bl.jit(bl.grad(loss, has_aux=True), target=target)(qkv, gate)
    x, g = leaves(qkv, gate)
    heads = (each.reshape(2, 33, 3, 16).transpose(1, 2) for each in x.chunk(3, -1))
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    expected = torch.tanh(mixed.transpose(1, 2).reshape(2, 33, 48) * g)
    expected.sum().backward()
    assert_close(out, expected, 2e-5)
    assert_close(gradient, x.grad, 2e-5)


def test_scores_far_from_zero(target):
    """The largest score of a row may come last, and whole blocks of keys may be masked."""
    rng = np.random.default_rng(2)
    q, k, v = (rng.standard_normal((n, 8), np.float32) for n in (5, 300, 300))
    bias = np.linspace(-400, 400, 300, dtype=np.float32) * np.float32([[1], [-1], [1], [0], [1]])
    mask = np.arange(300) >= np.array([[0], [0], [290], [299], [300]])
    out = bl.jit(lambda *x: bl.nn.attention(*x[:4], bias=x[4]), target=target)(q, k, v, mask, bias)
    assert_close(out, reference(*leaves(q, k, v, bias), mask, False), 1e-4)
    assert not np.asarray(out)[4].any()


def test_second_derivatives(target):
    rng = np.random.default_rng(3)
    inputs = [rng.standard_normal(shape) for shape in ((2, 7, 4), (2, 9, 4), (2, 9, 3))]
    mask = rng.random((7, 9)) < 0.7

    def penalty(*qkv):
        first = bl.grad(lambda *x: bl.sum(bl.nn.attention(*x, mask, True) ** 2), (0, 1, 2))(*qkv)
        return sum(bl.sum(bl.sin(each)) for each in first)

    gradients = bl.jit(bl.grad(penalty, (0, 1, 2)), target=target)(*inputs)
    tensors = leaves(*inputs)
    loss = (reference(*tensors, None, mask, True) ** 2).sum()
    sum(x.sin().sum() for x in torch.autograd.grad(loss, tensors, create_graph=True)).backward()
    for gradient, tensor in zip(gradients, tensors):
        assert_close(gradient, tensor.grad, 1e-11)


def test_constant_and_empty_operands(target):
    q = np.random.default_rng(4).standard_normal((6, 4), np.float32)

    def outputs(q, scale):
        nothing = bl.zeros((6, 6), dtype=bl.bool)
        return (
            bl.nn.attention(q, bl.ones((6, 4)), bl.broadcast_to(q[:, :1], (6, 3)), causal=True),
            bl.nn.attention(q, q, q, scale=scale) - bl.nn.attention(q, q, q, scale=0.3),
            bl.nn.attention(q, q, q, nothing),
            bl.nn.attention(q, q[:0], q[:0]),
            bl.nn.attention(q[:0], q, q),
        )

    means, *zeros, empty = map(np.asarray, bl.jit(outputs, target=target)(q, 0.3))
    np.testing.assert_allclose(means[:, 2], q[:, 0].cumsum() / np.arange(1, 7), atol=1e-6)
    np.testing.assert_allclose(zeros, np.zeros((3, 6, 4)), atol=1e-6)
    assert empty.shape == (0, 4)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4, 8), (4, 7), (4, 7)], {}, "the keys tensor<4x7xf32>"),
        ([(3, 4, 8), (2, 4, 8), (2, 4, 8)], {}, "leading axes must broadcast"),
        ([(4, 8)] * 3, {"mask": np.ones((4, 4), np.float32)}, "boolean mask"),
        ([(4, 8)] * 3, {"bias": np.ones((3, 4))}, r"scores have the shape \(4, 4\)"),
        ([(4, 8)] * 3, {"dropout": 0.1}, "needs a key"),
    ],
)
def test_bad_operands(shapes, options, message):
    with pytest.raises(bl.CompileError, match=message) as caught:
        bl.nn.attention(*(np.ones(shape, np.float32) for shape in shapes), **options)
    assert "test_attention.py" in str(caught.value)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_recovered_16_bit_attention_is_nearer_to_f64_than_the_plain_code(compiled_target, name):
    dtype, rng = getattr(bl, name), np.random.default_rng(0)
    shapes = (2, 33, 17), (2, 65, 17), (2, 65, 8), (2, 33, 8)
    *inputs, upstream = (rng.standard_normal(shape).astype(dtype) for shape in shapes)

    def both(inputs, upstream):
        out, pullback = bl.vjp(lambda q, k, v: bl.nn.softmax(q @ k.mT * 0.375) @ v, *inputs)
        return out, *pullback(upstream)

    q, k, v = tensors = leaves(*inputs)
    out = (q @ k.mT * 0.375).softmax(-1) @ v
    out.backward(torch.tensor(upstream.astype(float)))
    expected = [out.detach().numpy(), *(each.grad.numpy() for each in tensors)]
    fused, plain = (bl.jit(both, target=t)(inputs, upstream) for t in (compiled_target, "numpy"))
    for wanted, *found in zip(expected, fused, plain, strict=True):
        errors = [np.linalg.norm(np.asarray(each).astype(float) - wanted) for each in found]
        assert errors[0] < min(errors[1], float(bl.finfo(dtype).eps) / 2 * np.linalg.norm(wanted))


def test_a_constant_bias_in_ir_text_gets_its_gradient(target):
    text = """
    func.func @main(%q: tensor<3x4xf32>) -> tensor<3x3xf32> {
      %b = ten.constant 0.0 : tensor<3x3xf32>
      %y:3 = ten.attention %q, %q, %q scale 0.5 bias %b
          : tensor<3x4xf32>, tensor<3xf32>, tensor<3xf32>
      %db = grad.of %y#0 given %q wrt %b : tensor<3x3xf32>
      func.return %db : tensor<3x3xf32>
    }"""
    x = np.random.default_rng(5).standard_normal((3, 4), np.float32)
    q, bias = leaves(x, np.zeros((3, 3)))
    reference(q, q, q, bias, None, False).backward(q.detach())
    assert_close(bl.compile(text, target=target)(x), bias.grad, 2e-5)
