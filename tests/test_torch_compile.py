"""`torch.compile(backend="backlit")` gives eager PyTorch's results and gradients."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_models import MODELS

import backlit as bl
from backlit.interop.torch import backend, segment

pytestmark = pytest.mark.filterwarnings("error:backlit")


@pytest.fixture(autouse=True)
def segments(monkeypatch):
    """The segments that the test compiles."""
    torch.compiler.reset()
    torch.manual_seed(0)
    made, compile = [], segment.Segment.compile
    monkeypatch.setattr(segment.Segment, "compile", lambda s, *a: (made.append(s), compile(s, *a)))
    return made


def compiled(function, target="numpy", dynamic=None, **options):
    options["target"] = target
    return torch.compile(function, backend=backend, options=options, dynamic=dynamic)


def close(actual, expected, tolerance=1e-4, name=""):
    message = lambda text: f"{name}: {text}"
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, msg=message)


def train_alike(model, loss, target, **options):
    twin = copy.deepcopy(model)
    ours, theirs = loss(compiled(model, target, **options)), loss(twin)
    ours.backward()
    theirs.backward()
    close(ours, theirs)
    for (name, mine), other in zip(model.named_parameters(), twin.parameters()):
        close(mine.grad, other.grad, name=name)
    close(dict(model.named_buffers()), dict(twin.named_buffers()))


@pytest.mark.parametrize("name", MODELS)
def test_models(name, segments):
    train_alike(*MODELS[name](dropout=0), "cpu")
    assert len(segments) == 2


@pytest.mark.parametrize("name", ["gpt2", pytest.param("bert", marks=pytest.mark.slow)])
def test_models_train_with_dropout(name, segments):
    model, loss = MODELS[name](dropout=0.1)
    fast, optimizer = compiled(model), torch.optim.Adam(model.parameters(), 1e-2)
    torch.manual_seed(1)
    first, second = loss(fast), loss(fast)
    torch.manual_seed(1)
    assert loss(fast) == first != second
    for _ in range(12):
        optimizer.zero_grad()
        loss(fast).backward()
        optimizer.step()
    assert loss(fast) < first / 2
    assert len(segments) == 2


@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_both_passes_see_one_dropout_mask(budget):
    def dropped(x, v):
        zeros = torch.zeros(1, 1, 40, 8)
        return F.dropout(x, 0.25), F.scaled_dot_product_attention(zeros, zeros, v, dropout_p=0.5)

    x, v = torch.ones(4000, requires_grad=True), torch.eye(40)[None, None].requires_grad_()
    y, weights = compiled(dropped, memory_budget=budget)(x, v)
    (y.sum() + weights.sum()).backward()
    assert torch.equal(x.grad, y) and 0.22 < (y == 0).float().mean() < 0.28
    assert 0.45 < (weights == 0).float().mean() < 0.55
    close(v.grad[..., 0], weights.sum(-2))


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x.flip(-1), x.sin(), **options)


# Functions of x: [2, 4, 5, 6] and i: [2, 4, 5, 3] with values below 5.
CASES = {
    "arithmetic": lambda x, i: torch.sub(2 / (x.abs() + 1), x**3, alpha=2) + i[..., :1] / 3,
    "division": lambda x, i: (
        (i - 2) // 2 + (i - 2) % 2 + torch.div(i - 2, 2, rounding_mode="trunc")
    ),
    "rounding": lambda x, i: x.fmod(0.3) + x % 0.7 + x.round() + x.sign() + x.clamp(-0.2, 0.5),
    "activations": lambda x, i: F.gelu(x) + F.silu(x) + F.elu(x) + F.softplus(x) + F.hardswish(x),
    "masks": lambda x, i: (
        x.masked_fill((x > 0.5) & ~(x > 1), 2).tril() + torch.where(x < 0, x, 1.0)
    ),
    "movement": lambda x, i: (
        torch.cat([x[:, 1:3].roll(1, 2), x.flip(0)], 1).permute(3, 0, 1, 2) * 2
    ),
    "parts": lambda x, i: x[1, :, ::2].repeat(1, 2, 1).unbind(0)[2] + x.chunk(2, 1)[1].sum(),
    "padding": lambda x, i: F.pad(F.pad(x, (1, -2, 0, 1), value=3), (2, 1, 1, 0), mode="reflect"),
    "reductions": lambda x, i: x.amax((1, 2)) + x.var(1).mean(1) + x.logsumexp(1).min(1).values,
    "running": lambda x, i: x.cumsum(1) + x.argmax(2, keepdim=True) + x.norm(dim=-1, keepdim=True),
    "gather": lambda x, i: (
        x.gather(2, i[:, :3]) + x[:, i[0, 0, :3] % 4, :1].sum(2, keepdim=True)[..., 0, :3]
    ),
    "scatter": lambda x, i: (
        x.scatter_add(3, i, x[..., 3:]) + x.index_add(2, i[0, 0, 0], x[:, :, :3])
    ),
    "embedding": lambda x, i: F.embedding(i, x[0, 0], padding_idx=1),
    "losses": lambda x, i: F.cross_entropy(
        x[0, 0], i[0, 0, :, 0], x[1, 1, 1].detach().exp(), ignore_index=2
    ),
    "norms": lambda x, i: F.group_norm(x, 2, x[0, :, 0, 0]) + F.rms_norm(x, [6]) + x.softmax(1),
    "convolution": lambda x, i: F.conv2d(x, x[:, :2, :3, :2], x[0, 0, 0, :2], 2, (2, 1), (1, 2), 2),
    "transposed": lambda x, i: F.conv_transpose1d(x[0], x[1, 1].view(5, 2, 3), None, 2, 1, 1),
    "max pooling": lambda x, i: F.max_pool2d(x.round() + x - x.detach(), 3, 2, 1, ceil_mode=True),
    "mean pooling": lambda x, i: F.adaptive_avg_pool2d(
        F.avg_pool2d(x, 2, 1, 1, False, False), (4, 3)
    ),
    "resizing": lambda x, i: (
        F.interpolate(x, scale_factor=2) + F.interpolate(x, (10, 12), mode="bilinear")
    ),
    "causal": lambda x, i: attend(x, is_causal=True, scale=0.3),
    "biased": lambda x, i: (
        attend(x, attn_mask=x[0, :, :, :5]) + attend(x, attn_mask=x[0, 0, :, :5] > 1)
    ),
    "bf16": lambda x, i: (x.bfloat16() * 0.1).float(),
}


def test_ops():
    def all_cases(i, *xs):
        return [case(x, i) for case, x in zip(CASES.values(), xs)]

    i, xs = (
        torch.randint(5, (2, 4, 5, 3)),
        [torch.randn(2, 4, 5, 6).requires_grad_() for _ in CASES],
    )
    ours, theirs = compiled(all_cases)(i, *xs), all_cases(i, *xs)
    seeds = [torch.randn_like(y) for y in theirs if y.requires_grad]
    gradients = [
        torch.autograd.grad([y for y in ys if y.requires_grad], xs, seeds, materialize_grads=True)
        for ys in (ours, theirs)
    ]
    for name, *pairs in zip(CASES, ours, theirs, *gradients):
        close(pairs[0], pairs[1], name=name)
        close(pairs[2], pairs[3], name=f"the gradient of {name}")


def test_an_unsupported_op_runs_in_pytorch_with_one_warning(segments):
    def function(x):
        return torch.special.erfcx(x.exp()).tanh().sum()

    x = torch.randn(5, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = compiled(function)
        close(fast(x), function(x))
        close(torch.autograd.grad(fast(x), x), torch.autograd.grad(function(x), x))
    (message,) = [str(each.message) for each in caught if "backlit" in str(each.message)]
    assert "aten.special_erfcx" in message
    assert [[node.name for node in each.nodes] for each in segments[:2]] == [
        ["exp"],
        ["tanh", "sum_1"],
    ]


def test_a_size_that_depends_on_data():
    function, x = lambda x: (x * 2)[x > 0].exp().sum(), torch.randn(3, 5, requires_grad=True)
    fast = torch.compile(function, backend=backend, options={"target": "numpy"}, fullgraph=True)
    with pytest.warns(UserWarning, match="backlit cannot compile") as caught:
        close(torch.autograd.grad(fast(x), x), torch.autograd.grad(function(x), x))
    assert sum("backlit" in str(each.message) for each in caught) == 1


def test_views_mutation_and_strides_are_as_in_eager_mode():
    def function(x, counter):
        counter += 1
        y = x.t() * 2
        return y, y[1:], x[0], y.clone()

    x, counter = torch.randn(3, 4, requires_grad=True), torch.zeros(())
    ours, theirs = compiled(function)(x, counter), function(x, counter)
    close(ours, theirs)
    assert [y.stride() for y in ours] == [y.stride() for y in theirs] and counter == 2
    assert ours[1].data_ptr() == ours[0][1:].data_ptr() and ours[2].data_ptr() == x.data_ptr()
    ours[3].add_(1)
    close(ours[0], theirs[0])


def test_tensors_cross_without_a_copy(monkeypatch):
    from backlit.runtime.targets import open_device

    x, w = torch.randn(64, 32), torch.randn(48, 32).t()
    fast = compiled(lambda x, w: x @ w, "cpu")
    fast(x, w)
    monkeypatch.setattr(type(open_device("cpu")), "upload", lambda *_: pytest.fail("a copy"))
    close(fast(x, w), x @ w)


@pytest.mark.parametrize("budget", [None, pytest.param("8MiB", marks=pytest.mark.slow)])
def test_new_sizes_and_unused_results(budget):
    def function(x):
        y = layer(x).view(len(x) * 2, -1)
        return y.square().mean() * len(x), y.exp()

    layer, fast = (
        nn.Linear(3, 4),
        compiled(function, "cpu" if budget else "numpy", memory_budget=budget),
    )
    for rows, used in [(2, 0), (3, 0), (5, 1), (7, 0)]:
        x = torch.randn(rows, 3)
        close(*(torch.autograd.grad(f(x)[used].sum(), layer.weight) for f in (fast, function)))


def test_pytorchs_own_transformer_layer_keeps_attention_whole(segments):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), torch.randn(2, 5, 8)
    train_alike(layer, lambda model: model(x)[..., 0].sin().sum(), "numpy")
    assert [any("attention" in node.name for node in each.nodes) for each in segments] == [True] * 2


def saved_bytes(function):
    sizes = []
    note = lambda x: (sizes.append(x.nbytes * (x.shape[:1] == (512,))), x)[1]
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        function().backward()
    return sum(sizes)


def test_a_budget_counts_the_saved_tensors(segments):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(16)))
    x, activation = torch.randn(512, 32), 512 * 32 * 4
    with pytest.raises(Exception, match="a memory_budget of") as caught:
        compiled(model, "cpu", memory_budget=1000)(x)
    refusal = getattr(caught.value, "inner_exception", caught.value)
    assert isinstance(refusal, bl.BudgetError) and refusal.minimum_bytes < 12 * activation
    budget = 12 * activation
    saved = saved_bytes(lambda: compiled(model, "cpu", memory_budget=budget)(x).sum()) - x.nbytes
    assert saved + max(each.executable.stats.arena_bytes for each in segments) <= budget
    model.zero_grad()
    train_alike(model, lambda model: model(x).sum(), "cpu", memory_budget=budget)


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError, match=r"test_torch_compile\.py"):
        compiled(lambda i, w: F.embedding(i, w))(torch.tensor([1, -1]), torch.randn(3, 2))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="not budget"):
        compiled(torch.sin, budget=1)(torch.ones(2))


def test_a_budget_is_searched_once_and_not_again_on_a_warm_start(tmp_path, monkeypatch, caplog):
    from backlit.passes.remat import search

    monkeypatch.setenv("BACKLIT_CACHE_DIR", str(tmp_path))
    searches, fit = [], search.fit
    monkeypatch.setattr(search, "fit", lambda *args: searches.append(1) or fit(*args))
    caplog.set_level("INFO", "backlit")
    x = torch.linspace(-1, 1, 35).reshape(5, 7).requires_grad_()
    function = lambda x: x.sin().exp().sum()
    for _ in range(2):
        torch._dynamo.reset()
        compiled = torch.compile(function, backend="backlit", options={"memory_budget": "1MiB"})
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, function)))
        assert len(searches) == len(caplog.records) == 2  # the forward and the backward pass


@pytest.mark.parametrize("has_hooks", [False, True])
def test_the_search_translates_for_the_first_call_unless_pytorch_rewrites_the_graphs(
    has_hooks, tmp_path, monkeypatch
):
    monkeypatch.setenv("BACKLIT_CACHE_DIR", str(tmp_path))
    traced, trace = [], segment.Segment._trace
    monkeypatch.setattr(segment.Segment, "_trace", lambda *xs: traced.append(1) or trace(*xs))
    x, w = torch.randn(5, 7), torch.randn(7, 3, requires_grad=True)
    function = lambda x, w: (x.exp() @ w).sum()
    # AOTAutograd writes these hooks into both graphs. They scale by 6, so that it shows.
    pack, unpack = map(torch.fx.symbolic_trace, (lambda x: x * 2, lambda x: x * 3))
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack) if has_hooks else nullcontext():
        loss = compiled(function, "cpu", memory_budget="1MiB")(x, w)
    loss.backward()
    close(w.grad, (6 if has_hooks else 1) * x.exp().sum(0)[:, None].expand(7, 3))
    assert len(traced) == (4 if has_hooks else 2)


@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_a_warm_start_skips_the_cut_but_another_graph_does_not(budget, tmp_path, monkeypatch):
    from backlit.interop.torch.cut import Cut

    monkeypatch.setenv("BACKLIT_CACHE_DIR", str(tmp_path))
    cuts, saved = [], Cut.saved
    monkeypatch.setattr(Cut, "saved", lambda *args: cuts.append(1) or saved(*args))
    options = {"memory_budget": budget, "target": "numpy"}
    for rows, function, is_cut in (
        (11, lambda x: x.sin().exp().sum(), True),
        (11, lambda x: x.sin().exp().sum(), False),
        (13, lambda x: x.sin().exp().sum(), True),
        (13, lambda x: x.sin().exp().mean(), True),
    ):
        torch._dynamo.reset()
        cuts.clear()
        x = torch.linspace(-1, 1, rows * 3).reshape(rows, 3).requires_grad_()
        compiled = torch.compile(function, backend="backlit", options=options)
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, function)))
        assert bool(cuts) == is_cut
