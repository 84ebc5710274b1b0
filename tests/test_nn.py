"""Each layer gives PyTorch's value, gradient and second derivative."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from beside_torch import check_together

import backlit as bl
from backlit import nn

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape)


def same(name, *arguments, **options):
    """A layer that both libraries call alike."""
    ours, theirs = getattr(nn, name), getattr(F, name, None) or getattr(torch, name)
    return lambda *a: ours(*a, **options), lambda *a: theirs(*a, **options), *arguments


def torch_attention(q, k, v, mask, bias, causal, scale=None):
    visible = mask & torch.ones(q.shape[-2], k.shape[-2], dtype=bool).tril() if causal else mask
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, bias.where(visible, -math.inf), scale=scale)


def torch_batch_norm(x, weight, bias):
    mean, var = torch.tensor(MEAN), torch.tensor(VARIANCE)
    return F.batch_norm(x, mean, var, weight, bias, training=True, momentum=0.3), mean, var


X, IMAGES = 2 * normal(3, 5, 19), normal(2, 4, 9, 8)
X[0, 0, :3] = 0
TIED = IMAGES.round()
LABELS = np.int32([[0, 18, -100, 3, 3], [7, -100, -100, 1, 2], [5, 6, 7, 8, 9]])
MEAN, VARIANCE = normal(4), 1 + rng.random(4)
QKV = normal(2, 3, 7, 5), normal(2, 1, 9, 5), normal(2, 1, 9, 4)
MASK = rng.random((2, 1, 7, 9)) < 0.7
MASK[0, 0, 2] = False

CASES = {
    **{name: same(name, X) for name in ("relu", "sigmoid", "silu", "gelu")},
    "gelu by tanh": same("gelu", X, approximate="tanh"),
    "softmax": (lambda x: nn.softmax(x, 1), lambda x: x.softmax(1), X),
    "log_softmax": (nn.log_softmax, lambda x: x.log_softmax(-1), X),
    "logsumexp": (lambda x: nn.logsumexp(x, (0, 2)), lambda x: x.logsumexp((0, 2)), X),
    "layer_norm": (
        nn.layer_norm,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        *(X, normal(5, 19), normal(5, 19)),
    ),
    "group_norm": (
        lambda x, w, b: nn.group_norm(x, 2, w, b),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        *(IMAGES, normal(4), normal(4)),
    ),
    "rms_norm": (
        lambda x, w: nn.rms_norm(x, w, 1e-3),
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-3),
        *(X, normal(19)),
    ),
    "batch_norm in training": (
        lambda x, w, b: nn.batch_norm(x, MEAN, VARIANCE, w, b, training=True, momentum=0.3),
        torch_batch_norm,
        *(IMAGES, normal(4), normal(4)),
    ),
    "batch_norm in inference": (
        lambda x, w: nn.batch_norm(x, MEAN, VARIANCE, w),
        lambda x, w: F.batch_norm(x, torch.tensor(MEAN), torch.tensor(VARIANCE), w, w * 0),
        *(normal(5, 4), normal(4)),
    ),
    "embedding": same("embedding", np.abs(LABELS) % 7, normal(7, 3), padding_idx=2),
    "cross_entropy": (nn.cross_entropy, lambda x, y: F.cross_entropy(x.mT, y), X, LABELS),
    "smoothed cross_entropy": same(
        "cross_entropy", X[0], LABELS[0], reduction="none", label_smoothing=0.2
    ),
    "nll_loss": same("nll_loss", X[0], LABELS[2], ignore_index=7, reduction="sum"),
    "attention": (
        lambda q, k, v, mask, bias: nn.attention(q, k, v, mask, bias=bias, scale=0.7),
        lambda *arrays: torch_attention(*arrays, causal=False, scale=0.7),
        *(*QKV, MASK, normal(3, 7, 9)),
    ),
    "causal attention": (
        lambda q, k, v: nn.attention(q, k, v, causal=True),
        lambda *qkv: torch_attention(*qkv, True, torch.zeros(7, 9).double(), causal=True),
        *QKV,
    ),
    "conv2d": same("conv2d", IMAGES, normal(5, 4, 3, 2), normal(5), padding=1),
    "grouped conv2d": same(
        "conv2d", IMAGES, normal(6, 2, 3, 2), stride=(2, 3), padding=(2, 1), dilation=2, groups=2
    ),
    "depthwise conv2d": same("conv2d", IMAGES[0], normal(4, 1, 3, 5), padding="same", groups=4),
    "1 x 1 conv2d": same("conv2d", IMAGES, normal(3, 4, 1, 1), stride=2),
    "max_pool2d": same("max_pool2d", TIED, kernel_size=2),
    "overlapping max_pool2d": same(
        "max_pool2d", TIED, kernel_size=3, stride=2, padding=1, dilation=(1, 2), ceil_mode=True
    ),
    "avg_pool2d": same("avg_pool2d", IMAGES, kernel_size=(3, 2), stride=2, padding=1),
    "avg_pool2d past the end": same(
        "avg_pool2d", IMAGES, kernel_size=3, stride=2, padding=1, ceil_mode=True
    ),
    "avg_pool2d without padding": same(
        "avg_pool2d", IMAGES, kernel_size=3, padding=1, count_include_pad=False
    ),
    "inverse functions": (
        lambda x: [f(x) for f in (bl.asin, bl.acos, bl.atan, bl.asinh, bl.atanh, bl.log2)],
        lambda x: [x.asin(), x.acos(), x.atan(), x.asinh(), x.atanh(), x.log2()],
        0.1 + 0.8 * rng.random(5),
    ),
    "composites at zero and at a tie": (
        lambda x, y: [bl.sinh(x), bl.cosh(x), bl.asinh(x), bl.logaddexp(x, y), bl.hypot(x, y)],
        lambda x, y: [x.sinh(), x.cosh(), x.asinh(), x.logaddexp(y), x.hypot(y)],
        *(np.float64([0, 1, -2, 3]), np.float64([1, 1, 0.5, -3])),
    ),
    "clip": (lambda x: bl.clip(x, -1, 1), lambda x: x.clamp(-1, 1), TIED[0, 0]),
    "sort": (bl.sort, lambda x: x.sort(stable=True).values, TIED[0, 0]),
}
COMPILED = ["layer_norm", "cross_entropy", "attention", "grouped conv2d", "overlapping max_pool2d"]


@pytest.mark.parametrize("name", CASES)
def test_two_derivatives_in_float64(name):
    check_together({name: CASES[name]}, "numpy", np.float64, order=2, tolerance=1e-10)


def test_compiled_gradients(compiled_target):
    cases = {name: CASES[name] for name in COMPILED}
    check_together(cases, compiled_target, np.float32, order=1, tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_compiled_second_derivatives(compiled_target, name):
    check_together({name: CASES[name]}, compiled_target, np.float32, order=2, tolerance=1e-4)


def test_16_bit_layers_compute_in_float32_and_losses_return_it():
    x = bl.astype(X, bl.bfloat16)
    for layer in (nn.gelu, nn.silu, nn.softmax, nn.log_softmax, nn.logsumexp, nn.layer_norm):
        assert layer(x).tolist() == layer(x.astype(bl.float32)).astype(bl.bfloat16).tolist()
    assert nn.cross_entropy(x, LABELS).dtype == np.float32


def test_infinite_and_ignored_logits():
    logits = np.float32([[0, -np.inf, 0], [np.nan, np.inf, 1]])
    loss, gradient = bl.value_and_grad(nn.cross_entropy)(logits, np.int32([0, -100]))
    assert float(loss) == pytest.approx(math.log(2))
    assert gradient.tolist() == [[-0.5, 0, 0.5], [0, 0, 0]]
    assert nn.logsumexp(np.float32([[-np.inf] * 2, [np.inf, 0]]), 1).tolist() == [-np.inf, np.inf]


def test_dropout_keeps_the_mean():
    key, ones = bl.random.key(0), np.ones(20_000, np.float32)
    for dropped in (nn.dropout(key, ones, 0.2), bl.jit(nn.dropout, target="numpy")(key, ones, 0.2)):
        assert set(dropped.tolist()) == {0, 1.25} and abs(float(dropped.mean()) - 1) < 0.015
    assert nn.dropout(key, ones, 0).all() and not nn.dropout(key, ones, 1).any()


def test_a_label_out_of_range_is_an_index_error_even_for_a_gradient_alone(target):
    for layer in (nn.cross_entropy, nn.nll_loss, lambda x, i: nn.embedding(i, x.T).sum()):
        gradient = bl.jit(bl.grad(layer), target=target)
        for label in (-1, 19):
            with pytest.raises(IndexError, match=r"test_nn\.py"):
                np.asarray(gradient(X[0], np.int32([0, 1, label, 3, 4])))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda: nn.layer_norm(X, normal(5)), "a weight or bias of shape (5,)"),
        (lambda: nn.cross_entropy(X, LABELS.T), "pass integer labels of shape (3, 5)"),
        (lambda: nn.embedding(X[0], LABELS), "pass integer indices, then a matrix"),
        (lambda: nn.conv2d(IMAGES, normal(5, 3, 3, 3)), "tensor<2x4x9x8xf64> and the weight"),
        (lambda: nn.conv2d(IMAGES, normal(5, 4, 3, 3), stride=0), "conv2d got stride=0"),
        (lambda: nn.max_pool2d(IMAGES, 9), "window spans 9 elements"),
        (lambda: nn.batch_norm(IMAGES), "lacks a running statistic"),
        (lambda: nn.attention(*QKV, dropout=0.1), "needs a key"),
        (lambda: nn.attention(*QKV[::-1]), "(..., L, E), (..., S, E) and (..., S, V)"),
        (lambda: nn.dropout(bl.random.key(0), X, 1.5), "the dropout rate is 1.5"),
        (lambda: nn.dropout(bl.random.key(0), X, np.float32(-1)), "the dropout rate is -1"),
        (lambda: nn.attention(*QKV, dropout=np.float32(2), key=bl.random.key(0)), "rate is 2"),
        (lambda: nn.init.conv2d(bl.random.key(0), 2, 2, (3, 3, 3)), "kernel_size=(3, 3, 3)"),
    ],
)
def test_faults(function, message):
    with pytest.raises(bl.CompileError, match=re.escape(message)) as caught:
        function()
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}:")


@pytest.mark.parametrize(
    "name, module, arguments, options",
    [
        ("linear", "Linear", (50, 300), {}),
        ("conv2d", "Conv2d", (6, 300, (3, 2)), {"groups": 2}),
        ("conv2d", "Conv2d", (6, 300, np.int64(3)), {}),
        ("embedding", "Embedding", (50, 30), {}),
        ("lstm", "LSTM", (7, 80, 2), {"bidirectional": True, "proj_size": 9}),
        ("gru", "GRU", (7, 80, 2), {"bias": False}),
        ("rnn", "RNN", (7, 250), {}),
    ],
)
def test_starting_weights_follow_pytorch(name, module, arguments, options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, module)(*arguments, **options).state_dict()
    ours = getattr(nn.init, name)(bl.random.key(0), *arguments, **options)
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}
    for key, value in ours.items():
        assert float(value.std()) == pytest.approx(float(theirs[key].std()), rel=0.15)
    assert len({value.flatten()[0].item() for value in ours.values()}) == len(ours)


def test_padding_takes_no_gradient_from_a_masked_window():
    x = np.where(normal(1, 2, 6, 5) > 1, 1.0, -np.inf)
    for window in ((2, 2, 1), (3, 1, 1), (3, 2, 1, 2), ((2, 4), 1, (0, 2))):
        theirs = torch.tensor(x, requires_grad=True)
        F.max_pool2d(theirs, *window).sum().backward()
        ours = bl.grad(lambda x, window=window: nn.max_pool2d(x, *window).sum())(x)
        assert np.array_equal(ours, theirs.grad)


def test_classes_on_the_second_axis_get_a_hint():
    with pytest.raises(bl.CompileError, match="pass axis=1"):
        nn.cross_entropy(normal(2, 3, 4), np.zeros((2, 4), int))


def test_a_label_out_of_range_is_called_a_label(target):
    step = bl.jit(bl.value_and_grad(nn.cross_entropy), target=target)
    with pytest.raises(IndexError, match="cross_entropy's labels must be from 0 to 2"):
        np.asarray(step(np.float32(normal(2, 3)), np.array([0, 3]))[0])
