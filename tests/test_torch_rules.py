"""Uses of ops that PyTorch's own samples leave out compile whole, and give eager's results."""

import math

import pytest
import torch
import torch.nn.functional as F
from test_torch_compile import compiled
from torch import nn
from torch_conformance.compare import Call, difference, observe

pytestmark = pytest.mark.filterwarnings("error:backlit")


def leaf(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).requires_grad_()


def assigned(x, key, values):
    x = x * 1
    x[key] = values
    return x


def banded(x):
    """Longformer's way to read overlapping chunks."""
    return (x.t() * 2).as_strided((3, 4, 3), (6, 3, 1), 1).sin()


def written_through_strides(x):
    y = x * 1
    y.as_strided((3,), (4,), 1).mul_(3)
    return y


ODD = torch.tensor([0.0, -0.0, 1e-42, -3.5, math.inf, 2, math.nan, -math.inf, 3e38, 1, math.nan])
MASK, IDS = torch.tensor([[1, 0, 1], [0, 0, 1]]).bool(), torch.tensor([4, 0, 2, 2, 1, 0, 3])
STARTS = torch.tensor([0, 2, 2, 6])
CALLS = {
    "one vector through a mask": (assigned, leaf(2, 3, 4), MASK, leaf(4)),
    "rows through a mask": (assigned, leaf(2, 3, 4), MASK, leaf(3, 4)),
    "an inner mask": (lambda x, m, v: assigned(x, (..., m), v), leaf(4, 2, 3), MASK, leaf(4, 3)),
    "a number through a mask": (lambda x, m: assigned(x, (slice(None), m), 2), leaf(4, 2, 3), MASK),
    "masked_scatter": (torch.masked_scatter, leaf(2, 3, 4), MASK[..., None], leaf(5, 4)),
    "overlapping strides": (banded, leaf(9, 3)),
    "a write through strides": (written_through_strides, leaf(4, 3)),
    "weight_norm": (nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), leaf(2, 4)),
    "weight_norm of columns": (torch._weight_norm, leaf(4, 3), leaf(1, 3), 1),
    **{
        f"bags by {mode}": (nn.EmbeddingBag(5, 3, mode=mode, padding_idx=1), IDS, STARTS)
        for mode in ("mean", "max")
    },
    "weighted bags": (nn.EmbeddingBag(5, 3, mode="sum"), IDS, STARTS, leaf(7)),
    "a mean of messages": (
        lambda x, i: x.new_ones(6, 3).scatter_reduce(0, i, x, "mean", include_self=False),
        *(leaf(7, 3), IDS[:, None].repeat(1, 3)),
    ),
    "a warp": (
        lambda x, grid: F.grid_sample(x, grid, "bicubic", "reflection", False),
        *(leaf(2, 3, 5, 4), leaf(2, 3, 2, 2)),
    ),
    "repeats": (lambda x, n: x.repeat_interleave(n, 0, output_size=10), leaf(4, 2), STARTS),
    "frexp": (torch.frexp, ODD),
    "cummax": (lambda x: x.cummax(0), ODD),
    "logcumsumexp": (lambda x: (x * 100).logcumsumexp(1), leaf(2, 11)),
    "ldexp": (torch.ldexp, ODD, torch.tensor([200, 0, 140, -3, -999, 127, 1, 1, -200, -149, 0])),
    "adaptive maxima": (lambda x: F.adaptive_max_pool1d(x, 4, True), ODD[None]),
}


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda-sim", marks=pytest.mark.slow)])
def test_calls(target):
    torch.compiler.reset()
    calls = [Call(function, args) for function, *args in CALLS.values()]
    ours = observe(calls, lambda function: compiled(function, target))
    assert not {
        name: problem
        for name, *pair in zip(CALLS, ours, observe(calls))
        if (problem := difference(*pair))
    }


@pytest.mark.parametrize(
    "call",
    [
        (assigned, torch.ones(2, 3), MASK, torch.ones(2)),
        (assigned, torch.ones(2, 3), MASK, torch.ones(4)),
        (torch.masked_scatter, torch.ones(2, 3), MASK, torch.ones(2)),
        (F.embedding_bag, IDS, torch.ones(5, 3), torch.tensor([1, 2])),
        (F.embedding_bag, IDS, torch.ones(4, 3), STARTS),
        (lambda n: torch.repeat_interleave(n, output_size=11), STARTS),
    ],
)
def test_counts_that_do_not_match_are_an_error(call):
    torch.compiler.reset()
    with pytest.raises(IndexError):
        compiled(call[0])(*call[1:])


def test_padding_whose_amount_changes_its_sign():
    torch.compiler.reset()
    pad, x = lambda x, n: F.pad(x, (n, 1), "replicate"), torch.arange(12.0).view(1, 2, 6)
    fast = compiled(pad, dynamic=True)
    for amount in (-2, 2, 3, -3):
        assert torch.equal(fast(x, amount), pad(x, amount))
