"""Beside PyTorch on a real GPU: shared tensors, and sizes that are too large for the simulator."""

import pytest
import torch
from test_torch_compile import train_alike

import backlit as bl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("side_stream", [False, True])
def test_each_library_waits_for_the_other(side_stream):
    square = bl.jit(lambda x: x @ x, target="cuda")
    ones = torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for scale in (1.0, 2.0, 3.0):
            x = ones @ ones * (scale / 4096)  # still running when it is handed over
            result = torch.from_dlpack(square(x))
            assert result.is_cuda and bool((result == 4096 * scale**2).all())


def test_tensors_may_be_refilled_while_their_calls_are_queued():
    square, mean = (bl.jit(f, target="cuda") for f in (lambda x: x @ x, bl.mean))
    large, pinned = torch.ones(8192, 8192, device="cuda"), torch.zeros(150_000).pin_memory()
    batch, means = torch.zeros(300, 500, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(4):
            pinned.fill_(number), batch.fill_(number)
            square(large)  # keeps the GPU behind the host
            means.append([mean(pinned), mean(batch), mean(batch[:, 1:])])
    assert bl.tree.map(float, means) == [pytest.approx([number] * 3) for number in range(4)]


def test_torch_compile_trains_a_model_on_the_gpu():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True).cuda()
    x, target = torch.randn(2, 3, 20, 64, device="cuda")
    train_alike(layer, lambda model: ((model(x) - target) ** 2).mean(), None)


def compare(ours, theirs, tensors, upstream, tolerance):
    """The result and its gradients: the same bits in every call, and near those of float64."""

    def with_gradients(upstream, *tensors):
        result, pullback = bl.vjp(ours, *tensors)
        return result, *pullback(upstream)

    compiled = bl.jit(with_gradients, target="cuda")
    first, *again = ([*map(torch.from_dlpack, compiled(upstream, *tensors))] for _ in range(4))
    result, pullback = torch.func.vjp(theirs, *(x.double() for x in tensors))
    for got, wanted in zip(first, (result, *pullback(upstream.double())), strict=True):
        limit = tolerance * float(wanted.abs().max())
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=limit)
    assert all(torch.equal(x, y) for later in again for x, y in zip(first, later))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1.6e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(4096, 3072, 768), (9001, 1023, 515), (20000, 264, 392), (300, 50257, 256)]
)
def test_a_large_layer(m, n, k, dtype, tolerance):
    torch.manual_seed(0)
    x, w, b, upstream = (torch.randn(s, device="cuda") for s in ((m, k), (k, n), (n,), (m, n)))
    tensors = [each.to(dtype) for each in (x, w / k**0.5, b)]
    layer = lambda gelu: lambda x, w, b: gelu(x @ w + b)
    ours, theirs = layer(bl.nn.gelu), layer(torch.nn.functional.gelu)
    compare(ours, theirs, tensors, upstream.to(dtype), tolerance)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "head"), [(2048, 64), (1531, 48), (1000, 128), (777, 80)])
def test_long_attention(length, head, causal):
    torch.manual_seed(0)
    *qkv, upstream = (torch.randn(3, 7, length, head, device="cuda").half() for _ in range(4))

    def theirs(q, k, v):
        hidden = torch.ones(length, length, device="cuda").triu(1).bool() & causal
        return (q @ k.mT / head**0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    compare(lambda *qkv: bl.nn.attention(*qkv, causal=causal), theirs, qkv, upstream, 2e-3)
