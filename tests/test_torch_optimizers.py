"""A compiled `optimizer.step()` gives eager's numbers, in a few kernels and in place."""

import functools

import pytest
import torch
from test_torch_compile import close, compiled, segments  # noqa: F401
from torch import optim

pytestmark = pytest.mark.filterwarnings("error:backlit")

OPTIMIZERS = {
    "adamw": functools.partial(optim.AdamW, lr=0.01),
    "sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
    "adam": functools.partial(optim.Adam, lr=0.01, amsgrad=True, weight_decay=0.1),
    "rmsprop": functools.partial(optim.RMSprop, momentum=0.5, centered=True),
    **{name: getattr(optim, name) for name in ("NAdam", "RAdam", "Adamax", "Adadelta", "Rprop")},
}
IN_CI = [("adamw", False), ("sgd", True), ("adam", True), ("rmsprop", False)]


def parameters(layout=torch.channels_last):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) for shape in [(3, 37), (5,), (4, 3, 2, 2)]]
    tensors[-1] = tensors[-1].contiguous(memory_format=layout)
    return list(map(torch.nn.Parameter, tensors))


def train(make, wrap, steps=3, schedule=False, layout=torch.channels_last):
    weights, generator = parameters(layout), torch.Generator().manual_seed(1)
    optimizer = make(weights)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5 if schedule else 1.0)
    step = wrap(lambda: optimizer.step())
    for _ in range(steps):
        for w in weights:
            w.grad = torch.empty_like(w).copy_(torch.randn(w.shape, generator=generator))
        step()
        scheduler.step()
    return weights, [optimizer.state[w] for w in weights]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("name", "foreach"),
    [
        pytest.param(name, foreach, marks=() if (name, foreach) in IN_CI else pytest.mark.slow)
        for name in OPTIMIZERS
        for foreach in (False, True)
    ],
)
def test_a_step(name, foreach, segments):  # noqa: F811
    make = functools.partial(OPTIMIZERS[name], foreach=foreach)
    # Adamax writes with `out=`, which Dynamo traces only into a contiguous tensor.
    layout = torch.contiguous_format if name == "Adamax" else torch.channels_last
    ours = train(make, lambda f: compiled(f, "cpu"), layout=layout)
    close(ours, train(make, lambda f: f, layout=layout), 1e-5)
    stats = segments[-1].executable.stats
    if name.islower():
        assert stats.launches <= 2 and stats.copies == 0 and stats.arena_bytes == 0


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_rate_that_changes_is_an_argument(target, segments):  # noqa: F811
    make = lambda weights: optim.SGD(weights, torch.tensor(0.1), momentum=0.9)
    ours = train(make, lambda f: compiled(f, target), 4, schedule=True)
    close(ours, train(make, lambda f: f, 4, schedule=True), 1e-5)
    assert len(segments) <= 2  # the first step makes the state


def test_a_written_input_is_not_copied():
    def append(cache, place, row):
        cache.index_copy_(0, place, row)
        return cache.sum(0)

    cache, fast = torch.zeros(5, 4), compiled(append, "cpu")
    fast(cache, torch.tensor([1]), torch.ones(1, 4))
    version, arguments = cache._version, (torch.tensor([3]), torch.ones(1, 4))
    with torch.profiler.profile() as profile:
        total = fast(cache, *arguments)
    assert "aten::copy_" not in {event.name for event in profile.events()}
    assert total.tolist() == [2] * 4 and cache[:, 0].tolist() == [0, 1, 0, 1, 0]
    assert cache._version > version


def test_inputs_that_cannot_be_written_in_place():
    """They are not aligned, or overlap though those that were traced did not."""

    def rotate(x, y):
        x.copy_(y.flip(0) + 1)

    fast = compiled(rotate, "cpu")
    fast(torch.zeros(64), torch.ones(64))
    for written, read in [(1, 80), (16, 32), (32, 16)]:
        ours, theirs = torch.arange(160.0), torch.arange(160.0)
        for function, base in [(fast, ours), (rotate, theirs)]:
            function(base[written : written + 64], base[read : read + 64])
        assert torch.equal(ours, theirs)


def test_an_old_value_outlives_an_op_that_pytorch_runs():
    def function(x, y):
        old = x * torch.linalg.inv(y + 1).sum()
        x.add_(1)
        return old

    x, y = torch.ones(2, 2), torch.eye(2)
    with pytest.warns(UserWarning, match="cannot compile"):
        close(compiled(function, "cpu")(x, y), function(twin := torch.ones(2, 2), y))
    close(x, twin)


def test_ops_on_lists():
    def function(xs, ys):
        sums = torch._foreach_addcdiv(xs, ys, ys, [2.0, 3.0])
        torch._foreach_lerp_(xs, torch._foreach_maximum(ys, 0.5), 0.25)
        torch._foreach_mul_(ys, torch.stack(torch._foreach_norm(xs)).sum())
        powers = torch._foreach_pow(2.0, xs)
        return sums, powers, torch._foreach_addcmul(xs, ys, ys, value=-2)

    def run(function):
        xs, ys = ([x.detach() + n for x in parameters()[:2]] for n in range(2))
        return function(xs, ys), xs, ys

    close(run(compiled(function)), run(function))
