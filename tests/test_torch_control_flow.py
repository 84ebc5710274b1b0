"""`torch.cond` and `torch.while_loop` become ops of the compiled program. Eager mode is right."""

import warnings

import pytest
import torch
from torch._higher_order_ops import while_loop

from backlit.interop.torch import backend, segment


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The names of the ops in each program that the test compiles."""
    torch.compiler.reset()
    torch.manual_seed(0)
    warnings.filterwarnings("error", "backlit (cannot compile|met an internal error)")
    found, compile = [], segment.Segment.compile
    note = lambda self, *args: (
        found.append({x.name for x in self.module.walk()}),
        compile(self, *args),
    )
    monkeypatch.setattr(segment.Segment, "compile", note)
    return found


def compiled(function, **settings):
    return torch.compile(
        function, backend=backend, options={"target": "cpu"}, fullgraph=True, **settings
    )


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_cond_and_its_gradient(programs, dynamic):
    layer = torch.nn.Linear(3, 3)

    def function(x):
        inner = lambda x: torch.cond(x[:1, 0] > 1, torch.sin, lambda x: x * x.shape[0], (x,))
        return torch.cond(x.sum() > 0, lambda x: inner(layer(x)), lambda x: x.cos(), (x,)).sum()

    fast = compiled(function, dynamic=dynamic)
    for rows, shift in [(4, 9), (4, -9), (4, 0.5), (5 if dynamic else 4, 3)]:
        x = (torch.randn(rows, 3) + shift).requires_grad_()
        outcomes = [
            (y := f(x), *torch.autograd.grad(y, [x, layer.weight], materialize_grads=True))
            for f in (fast, torch.compile(function, backend="eager"))
        ]
        torch.testing.assert_close(*outcomes)
    assert programs and all("ten.switch" in each for each in programs)


def test_while_loop(programs):
    def function(x, w):
        step = lambda n, h: (n + 1, torch.tanh(h @ w))
        return while_loop(lambda n, h: h.abs().max() > 0.01, step, (torch.tensor(0), x))

    fast, w = compiled(function), torch.randn(3, 3) / 4
    for x in (torch.zeros(2, 3), torch.randn(2, 3)):
        torch.testing.assert_close(fast(x, w), function(x, w))
    assert len(programs) == 1 and "ten.while" in programs[0]


def test_a_branch_with_an_op_that_is_lacking_runs_in_pytorch():
    function = lambda x: torch.cond(x.sum() > 0, torch.linalg.matrix_exp, torch.sin, (x,)) + 1
    x = torch.rand(3, 3)
    with pytest.warns(UserWarning, match="cannot compile cond with .*matrix_exp"):
        torch.testing.assert_close(compiled(function)(x), torch.linalg.matrix_exp(x) + 1)
