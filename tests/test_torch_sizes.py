"""Under torch.compile, one program serves all sizes up to a bound, and gives eager's results."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers

from backlit.interop.torch import backend, segment


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The executables that the test compiles."""
    torch.compiler.reset()
    torch.manual_seed(0)
    warnings.filterwarnings(
        "error", "backlit (cannot compile|met an internal)|.* needs fixed sizes"
    )
    found, compile = [], segment.Segment.compile
    note = lambda self, *args: (compile(self, *args), found.append(self.executable))
    monkeypatch.setattr(segment.Segment, "compile", note)
    return found


def compiled(function, target="numpy", dynamic=None, **options):
    options["target"] = target
    return torch.compile(function, backend=backend, options=options, dynamic=dynamic)


def agree(fast, function, *shapes):
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    ours, eager = fast(*args), function(*args)
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5, check_stride=True)
    dy = torch.randn_like(eager)
    gradients = (torch.autograd.grad(y, args, dy) for y in (ours, eager))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


WEIGHT = torch.randn(6, 6)
length = lambda x: x.shape[1]
CASES = {
    "linear": lambda x: F.layer_norm(F.linear(x, WEIGHT), [6]).transpose(0, 1) * 2,
    "means": lambda x: x.mean(1) + x.var(dim=(0, 1)) + x.sum() / length(x) ** 0.5,
    "shifts": lambda x: torch.cat([x[:, 1:], x[:, :1], x.flip(1)[:, -2:]], 1).cumsum(1),
    "pad": lambda x: F.pad(x, (0, 0, 1, -1)) + x.roll(1, 1) + x[:, -1, None],
    "stride": lambda x: x[:, ::2].sin().flatten(0, 1).softmax(0),
    "causal": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "by hand": lambda x: (x @ x.mT).tril().softmax(-1) @ x + torch.arange(length(x))[:, None],
    "gather": lambda x: x.gather(1, x.argmax(1, keepdim=True)) + x[:, torch.arange(length(x)) // 2],
    "convolution": lambda x: F.conv1d(x.mT, WEIGHT.view(2, 6, 3), stride=2, padding=1),
}


@pytest.mark.parametrize("name", CASES)
def test_one_program_for_all_sizes(name, programs):
    fast = compiled(CASES[name])
    for batch, steps in [(2, 7), (3, 9), (5, 33), (4, 4), (2, 18)]:
        agree(fast, CASES[name], (batch, steps, 6))
    assert len(programs) == 4


OF_TWO_LENGTHS = {
    "after a prefix": lambda x, y: x[:, length(y) :].mT.sin() * y.sum(),
    "the last few": lambda x, y: x[:, length(x) - length(y) :] * y,
    "split": lambda x, y: x.split([length(y), length(x) - length(y)], 1)[1].sum() * y,
    "rounded": lambda x, y: x[:, : math.ceil(length(x) / 4)].sum() * y[:, : int(length(y) * 0.75)],
    "doubled": lambda x, y: F.interpolate(x[None], scale_factor=2).sin() * y.sum(),
}


@pytest.mark.parametrize("name", OF_TWO_LENGTHS)
def test_sizes_that_pytorch_derives(name, programs):
    fast = compiled(OF_TWO_LENGTHS[name], dynamic=True)
    for batch, long, short in [(2, 9, 5), (3, 12, 4), (4, 14, 11)]:
        agree(fast, OF_TWO_LENGTHS[name], (batch, long), (batch, short))
    assert len(programs) == 2


def test_a_skip_connection_makes_sizes_multiples(programs):
    function = lambda x: x + F.interpolate(F.max_pool2d(x, 4), scale_factor=4)
    fast = compiled(function, dynamic=True)
    for image in [(8, 12), (20, 16)]:
        agree(fast, function, (1, 1, *image))
    assert len(programs) == 2


def test_a_branch_on_a_size(programs):
    function = lambda x: torch.cond(len(x) > 10, lambda x: x.sin() * len(x), torch.cos, (x,))
    fast = compiled(function, dynamic=True)
    for size in (9, 17, 2):
        torch.testing.assert_close(fast(x := torch.randn(size)), function(x))
    assert len(programs) == 1


@pytest.mark.parametrize(
    "function",
    [lambda x: F.scaled_dot_product_attention(x, x, x), lambda x: F.conv1d(x, x[:1])],
    ids=["head", "window"],
)
def test_only_the_size_at_fault_is_fixed(function, programs):
    fast = compiled(function, dynamic=True)
    with pytest.warns(RuntimeWarning, match="needs fixed sizes"):
        for shape in [(2, 5, 8), (3, 7, 8), (3, 7, 4)]:
            torch.testing.assert_close(fast(x := torch.randn(shape)), function(x))
    assert len(programs) == 2


def test_a_size_past_its_bound_compiles_again(programs, caplog, compiled_target):
    function = lambda x: x.sin().mean(0) * len(x)
    fast = compiled(function, compiled_target, dynamic=True)
    with caplog.at_level("DEBUG", "backlit"), torch.no_grad():
        for size in (3, 256, 257, 4000, 5):
            torch.testing.assert_close(fast(x := torch.randn(size)), function(x))
    assert len(programs) == 2 and "grew to 257, past its bound of 256" in caplog.text


def test_equal_sizes_may_come_apart(programs):
    function = lambda x, y: x[:, None] * y
    fast = compiled(function)
    for sizes in [(2, 3), (5, 5), (6, 6), (4, 7), (9, 3)]:
        agree(fast, function, *sizes)
    assert len(programs) == 6


def test_an_op_that_needs_fixed_sizes_fixes_those_alone(programs):
    function = lambda x, y: x.new_ones(int(len(x) ** 0.5)).sum() * x.sum() + y.sin()
    fast = compiled(function, dynamic=True)
    with pytest.warns(RuntimeWarning, match="needs fixed sizes") as caught, torch.no_grad():
        for sizes in [(5, 3), (5, 8), (10, 8), (10, 4), (17, 2)]:
            torch.testing.assert_close(fast(*(xs := [*map(torch.randn, sizes)])), function(*xs))
    assert len(caught) == 1 and len(programs) == 3


def test_a_budget_holds_at_every_size(programs, cpu_with):
    cpu_with(vector_bytes=32)

    def function(x):
        for _ in range(6):
            x = (x @ weight).tanh()
        return x.sum()

    weight, budget = torch.nn.Parameter(torch.randn(64, 64) / 8), 256 * 64 * 4 * 5
    fast = compiled(function, "cpu", memory_budget=budget)
    for rows in (100, 150, 256, 30):
        saved = []
        note = lambda x, saved=saved: saved.append(x) or x
        x = torch.randn(rows, 64)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = fast(x)
        gradients = (torch.autograd.grad(each, weight) for each in (loss, function(x)))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
        given = {x.data_ptr(), weight.data_ptr()}
        kept = sum(each.nbytes for each in saved if each.data_ptr() not in given)
        assert kept + max(each.stats.arena_bytes for each in programs[-2:]) <= budget
    assert len(programs) == 4


def test_a_budget_counts_a_tensor_that_grows_as_a_size_shrinks():
    table = torch.nn.Parameter(torch.randn(300, 64))
    marked = torch.randn(256)
    torch._dynamo.mark_dynamic(marked, 0, min=2, max=256)

    def noisy(x):  # PyTorch's draw cannot be made again, so it is saved
        rest = table[len(x) :]
        return (rest * torch.poisson(rest.detach().abs())).sum()

    with pytest.raises(Exception, match="do not fit"):
        compiled(noisy, memory_budget=table.nbytes // 3)(marked)


def test_a_padding_that_turns_negative_under_a_budget():
    function = lambda x, amount: F.pad(x, (amount, 0)).sin()
    fast = compiled(function, dynamic=True, memory_budget="1MiB")
    for amount in (3, -2):
        agree(lambda x, n=amount: fast(x, n), lambda x, n=amount: function(x, n), 9)


def test_padded_batches_of_bert(programs):
    sizes = {"n_layers": 1, "dim": 16, "hidden_dim": 24, "n_heads": 2, "vocab_size": 50}
    kind = "single_label_classification"  # else the first call sets it, and PyTorch traces again
    model = transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(**sizes, problem_type=kind)
    )
    fast = compiled(model.eval(), "cpu", dynamic=True)
    for batch, steps in [(8, 20), (8, 9), (3, 128)]:
        mask = torch.arange(steps) < torch.randint(2, steps, (batch, 1))
        inputs = torch.randint(50, (batch, steps)), mask.long()
        losses = (f(*inputs, labels=torch.arange(batch) % 2).loss for f in (fast, model))
        torch.testing.assert_close(*(torch.autograd.grad(x, [*model.parameters()]) for x in losses))
    assert len(programs) == 2


def test_generate_with_the_default_cache(programs):
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "initializer_range": 0.5}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, pad_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    generate = lambda: model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=64).tolist()
    expected = generate()
    model.compile(backend=backend, options={"target": "cpu"})
    assert generate() == expected and len(programs) == 3
