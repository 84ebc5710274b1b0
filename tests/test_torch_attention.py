"""Attention through `torch.compile`: its gradient starts from what the forward pass saved."""

import pytest
import torch
import torch.nn.functional as F
from test_torch_compile import close, compiled, segments  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:backlit")


def check(function, shapes, target):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    ours, theirs = compiled(function, target)(*inputs), function(*inputs)
    seed = torch.randn_like(theirs)
    close(ours, theirs)
    close(torch.autograd.grad(ours, inputs, seed), torch.autograd.grad(theirs, inputs, seed))


def test_the_backward_pass_does_not_attend_again(segments):  # noqa: F811
    def function(q, k, v, w):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True) @ w

    check(function, [(2, 3, 70, 16)] * 3 + [(16, 5)], "cpu")
    forward, backward = (each.executable.ir("ten") for each in segments)
    assert "ten.attention " in forward and "ten.attention_grad " in backward
    assert "ten.attention " not in backward
    assert len(segments[0].outputs) == 4  # the result, attention's own, and its two statistics


@pytest.mark.parametrize(
    ("bias", "features", "in_chunks"), [((3, 37, 41), 8, False), ((1, 41), 2, True)]
)
def test_a_learned_bias(bias, features, in_chunks, segments):  # noqa: F811
    def function(q, k, v, bias):
        hidden = torch.where(torch.arange(41) % 5 == 2, -torch.inf, 0)
        return F.scaled_dot_product_attention(q, k, v, hidden + bias)

    check(function, [(2, 3, 37, features), *[(2, 3, 41, features)] * 2, bias], "cpu")
    assert ("ten.scan" in segments[1].executable.ir("ten")) == in_chunks


def test_gelu_saves_its_derivative_and_computes_erf_once(segments, cpu_with):  # noqa: F811
    cpu_with(vector_bytes=32)

    def function(x, w, v, u):
        return F.gelu(x @ w) @ v @ u / 100

    check(function, [(9, 16), (16, 70), (70, 5), (5, 4)], "cpu")
    assert [each.executable.ir("ten").count("ten.erf") for each in segments] == [1, 0]


def test_the_model_may_write_to_the_result():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v).mul_(2).sin_()

    check(function, [(3, 9, 4)] * 3, "numpy")
