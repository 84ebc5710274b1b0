"""The `torch.compile` back end where PyTorch's semantics are easy to miss. Eager mode is right."""

import contextlib
import copy
import logging
import math
import operator
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch_conformance.compare import Call, difference, observe

from backlit.interop.torch import backend, graph, operators, segment, steps
from backlit.interop.torch.bounds import Bounds
from backlit.interop.torch.rules import table
from backlit.interop.torch.sizes import Sizes

falls_back = pytest.mark.usefixtures("ops_may_fall_back")
sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """The names of the programs that the test compiles."""
    torch.compiler.reset()
    torch.manual_seed(0)
    warnings.filterwarnings("error", "backlit (cannot compile|met an internal error)")
    names, compile = [], segment.Segment.compile
    note = lambda self, *args: (names.append(args[2]), compile(self, *args))
    monkeypatch.setattr(segment.Segment, "compile", note)
    return names


@pytest.fixture
def ops_may_fall_back():
    warnings.filterwarnings("ignore", "backlit cannot compile")


def compiled(function, target="numpy", fullgraph=True, dynamic=None, **options):
    options["target"] = target
    settings = {"fullgraph": fullgraph, "dynamic": dynamic}
    return torch.compile(function, backend=backend, options=options, **settings)


def agree(function, *args, target="numpy", has_values=True, **options):
    """Results, written inputs and gradients have eager's values, types and strides."""
    calls = [Call(function, args)]
    (ours,), (eager,) = observe(calls, lambda f: compiled(f, target, **options)), observe(calls)
    assert difference(ours, eager, has_values) is None


def leaf(values):
    return torch.as_tensor(values, dtype=torch.float32).requires_grad_()


def random(*shape):
    return torch.randn(shape, requires_grad=True)


# Writes


@pytest.mark.parametrize("hooks", [torch.autograd.graph.save_on_cpu, contextlib.nullcontext])
def test_nothing_is_computed_again_from_an_input_that_was_written(hooks, target):
    def function(x, b):
        with torch.no_grad():
            b.mul_(0.5)
        return x / b.sqrt()

    x, b = leaf([1.0]), torch.tensor([8.0])
    with hooks():
        y = compiled(function, target)(x, b)
    y.backward()
    assert (x.grad.item(), b.item()) == (0.5, 4)


def test_spectral_norm_is_called_twice_before_the_backward_pass():
    model, x = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 5)), torch.randn(3, 4)
    twin = copy.deepcopy(model)
    for each in (compiled(model), twin):
        (each(x).sin().sum() + each(2 * x).sum()).backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, twin)))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_the_caller_may_write_what_eager_does_not_save(budget):
    def function(x, shift):
        y = (x + shift).sin()
        return y, (y + 1).log()

    gradients = []
    for each in (function, compiled(function, memory_budget=budget)):
        x, shift = leaf([[0.5, 1.0]] * 3), torch.tensor([0.25, 0.5])
        inner = x * 1
        with torch.autograd.graph.save_on_cpu():  # which hides writes from autograd
            y, z = each(inner, shift)
        for written in (inner, shift, y):
            written.mul_(3)
        gradients += torch.autograd.grad(z.sum() + y.sum(), x)
    torch.testing.assert_close(*gradients)


def test_the_caller_may_write_a_parameter_that_eager_does_not_save():
    weight, q, gradients = nn.Parameter(torch.randn(3, 4)), torch.randn(3, 4), []
    function = lambda q, weight: sdpa(q, weight.tanh().exp(), weight.tanh())
    for each in (function, compiled(function)):
        inputs = copy.deepcopy((q, weight))
        y = each(*inputs)
        with torch.no_grad():
            torch._foreach_mul_(inputs, 2)
        gradients += torch.autograd.grad(y.sin().sum(), inputs[1])
    torch.testing.assert_close(*gradients)


@falls_back
def test_an_input_is_written_only_after_its_last_reader():
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.save_for_backward(count)
            return x * 2

        @staticmethod
        def backward(ctx, dy):
            (count,) = ctx.saved_tensors
            dx = torch.special.erfcx(dy.abs() + 1).exp() + count
            count.add_(1)
            return dx, None

    agree(lambda x, count: Counting.apply(x, count), leaf([1.0, 2.0]), torch.ones(2))


@pytest.mark.parametrize(
    "hide", [torch.no_grad()(torch.Tensor.mul_), lambda x, c: x.detach().mul_(c)]
)
def test_a_write_that_autograd_does_not_see_keeps_the_gradient(hide):
    def function(y):
        hide(y[0], 3)
        return y[0]

    x = leaf([[1, 2], [3, 4]])
    row = compiled(function)(x * 2)
    row.sum().backward()
    assert (row.tolist(), x.grad.tolist()) == ([6, 12], [[2, 2], [0, 0]])


def test_an_input_that_gains_a_history_beside_a_written_buffer():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    twin, x = copy.deepcopy(layer), random(4)

    def function(layer, z):
        z.copy_(x * 2)
        return layer(x), z

    results = compiled(function)(layer, torch.zeros(4)), function(twin, torch.zeros(4))
    torch.testing.assert_close(*results)


@falls_back
def test_a_view_of_a_written_slice():
    def function(z):
        z.flatten()[0] = 9
        return z.flatten()

    whole = torch.arange(12.0).view(6, 2)
    assert compiled(function, dynamic=True)(whole[3:]).tolist() == [9, 7, 8, 9, 10, 11]


@falls_back
def test_an_input_gets_other_memory():
    def function(x, y):
        z = x.sin()
        x.set_(y)
        return z + x

    agree(function, torch.ones(2), torch.arange(2.0), fullgraph=False)


@pytest.mark.parametrize("layer", [nn.Linear(4, 4), nn.GroupNorm(2, 4), nn.PixelShuffle(2)])
def test_the_caller_may_write_a_result_that_a_decomposition_makes_a_view(layer):
    x = random(2, 4, 3, 4)
    ys = [each(x).mul_(2) for each in (compiled(layer), layer)]
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in ys))


@falls_back
def test_ops_left_to_pytorch_draw_random_numbers_in_order():
    function = lambda x: (torch.poisson(x.exp()), torch.randint(1000, (3,)))
    agree(function, torch.ones(4))


# Absent gradients


@pytest.mark.parametrize(
    "ignored",
    [
        torch.sqrt,
        lambda y: y.sqrt().view(1, 3),
        lambda y: y.sqrt().round(),
        lambda y: y.sqrt() ** 0,
    ],
)
def test_a_result_that_the_loss_ignores_has_no_gradient(ignored, target):
    x, a, b = leaf([0, 1, 4]), leaf([1, 1, 1]), leaf([1, 1, 1])
    function = lambda x, a, b: ((x * a)[None], ignored(x * b))
    compiled(function, target)(x, a, b)[0].sum().backward()
    assert (x.grad.tolist(), a.grad.tolist(), b.grad) == ([1, 1, 1], [0, 1, 4], None)


def test_a_hook_before_an_ignored_result_gets_a_tensor():
    x, b = leaf([1, 2]), leaf([0, 1])
    b.register_hook(lambda gradient: gradient.clamp(-1, 1))
    compiled(lambda x, b: (x * 2, b.sqrt()))(x, b)[0].sum().backward()
    assert (x.grad.tolist(), b.grad.tolist()) == ([2, 2], [0, 0])


def test_a_gradient_that_has_no_memory(target):
    x = random(300)
    compiled(lambda x: x.sin(), target)(x).sgn().sum().backward()
    assert not x.grad.any()


def test_a_batch_of_gradients():
    x, function = random(3), lambda x: x.sin() * x.sum()
    jacobian = lambda f: torch.autograd.functional.jacobian(f, x, vectorize=True)
    torch.testing.assert_close(jacobian(compiled(function)), jacobian(function))


def test_a_gradient_of_zeros_is_not_absent():
    x = leaf([1, 2])
    compiled(lambda x: (x**0, x.sin()))(x)[0].sum().backward()
    assert x.grad.tolist() == [0, 0]


@falls_back
def test_an_ignored_part_whose_size_depends_on_data():
    def function(x):
        return [part * 2 for part in torch.stack([x, x])[:, x > 0].unbind()]

    x = leaf([1, -1, 2])
    compiled(function)(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 0, 2]


# Our own operators


def forward_mode(function):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    return tangent


def test_the_gradient_of_a_gradient_through_attention():
    slope = lambda x, w: torch.func.grad(lambda x: sdpa(x * w, x, x).sin().sum())(x)
    x, w = torch.randn(1, 2, 3, 4), random(4)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.autograd.grad(slope(x, w).sum(), w)
    torch.testing.assert_close(torch.autograd.grad(compiled(slope)(x, w).sum(), w), expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
        lambda f: torch.func.grad(lambda x: f(x).sin().sum()),
        torch.func.jacrev,
        torch.func.vmap,
        forward_mode,
    ],
)
def test_attention_under_torch_func(transform):
    agree(transform(lambda x: x + sdpa(x, x, x)), torch.randn(2, 3, 4))


def test_attention_inside_cond():
    def function(x, bias):
        attend = lambda x, bias: sdpa(x, x.sin(), x.cos(), bias) + sdpa(x, x, x, is_causal=True)
        return torch.cond(x.abs().sum() > 0, attend, lambda x, bias: x * 2, (x, bias))

    agree(function, random(2, 2, 5, 4), random(5, 5))


@falls_back
def test_dropout_of_a_size_that_depends_on_data():
    x = torch.ones(3000, requires_grad=True)
    y = compiled(lambda x, mask: F.dropout(x[mask], 0.25))(x, torch.arange(3000) < 2000)
    y.sum().backward()
    assert torch.equal(x.grad[:2000], y) and 0.2 < (y == 0).float().mean() < 0.3


def test_the_eager_kernels_draw_the_numbers_of_compiled_code():
    def function(q, mask, seed):
        options = mask, seed, 0.4, True, None, [0, 1, 2]
        normal = operators.ours.random(seed, [3, 5], True, q.device)
        return operators.ours.attention(q, q.sin(), q.cos(), *options), normal

    agree(function, random(2, 6, 4), torch.randn(6, 6) > -0.5, torch.tensor(7))


@pytest.mark.parametrize("rate", [0, 0.5])
def test_attention_has_eagers_strides(rate):
    def function(x):
        q = x.transpose(1, 2)
        y = sdpa(q, q, q, dropout_p=rate)
        return y, F.dropout(x.permute(3, 1, 0, 2)), (y if rate else y.transpose(1, 2)).view(-1)

    agree(function, random(2, 5, 3, 4), has_values=False)


def test_autocast_rounds_the_mask_of_attention():
    mask = torch.zeros(3, 3).index_fill(0, torch.tensor(1), torch.finfo().min)
    with torch.autocast("cpu"):
        agree(lambda x: sdpa(x, x, x, mask), torch.randn(1, 1, 3, 4) + 2)


def test_results_and_gradients_can_be_resized(target):
    x = leaf([1, 2])
    fast = compiled(lambda x: x * 2, target)
    for each in (fast(x.detach()), *torch.autograd.grad(fast(x), x, x.detach())):
        assert each.resize_(1000)[:2].tolist() == [2, 4]


@falls_back
@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_a_jagged_tensor(budget):
    def function(values, offsets, weight):
        x = torch.nested.nested_tensor_from_jagged(values, offsets)
        return F.linear(x, weight).tanh().values()

    agree(function, random(7, 4), torch.tensor([0, 2, 7]), random(3, 4))
    fast, weight = compiled(F.linear, memory_budget=budget), random(3, 4)
    for lengths in [(2, 5), (3, 1, 4)]:
        rows = [torch.randn(n, 4) for n in lengths]
        x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
        ys = [each(x, weight).values() for each in (fast, F.linear)]
        torch.testing.assert_close(*ys)
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), weight) for y in ys))


# Small departures


def test_pooling_keeps_a_nan_in_its_window(target):
    x = torch.ones(1, 1, 5, 5)
    x[0, 0, 0, 0] = math.nan
    assert compiled(lambda x: F.interpolate(x, 2, mode="area"), target)(x).isnan().sum() == 1
    scale = torch.tensor([[math.inf, 1], [1, 1], [1, 1]])
    agree(lambda x: F.adaptive_avg_pool2d(x, (3, 2)) * scale, random(2, 7, 5), target=target)


def test_an_ignored_label_does_not_meet_its_weight():
    weight, labels = torch.tensor([math.inf, 1, 2]), torch.tensor([1, -100, 2])
    agree(lambda x: F.nll_loss(x, labels, weight), random(3, 3))


def test_interpolation_picks_the_elements_of_the_kernels(target):
    row = torch.arange(4.0).view(1, 1, 1, 4)
    stretch = compiled(lambda x: F.interpolate(x, scale_factor=(1, 2.1)), target)
    assert stretch(row).flatten().tolist() == [0, 0, 1, 1, 2, 2, 3, 3]

    def function(line, image, volume):
        return (
            F.interpolate(line, scale_factor=2.1),
            F.interpolate(line.double(), 41, mode="nearest-exact"),
            F.interpolate(image, scale_factor=(1.1, 0.7)),
            F.interpolate(image, scale_factor=(30.3, 2.1)),
            F.interpolate(image, scale_factor=(1.1, 1.7), mode="bilinear"),
            F.interpolate(volume, scale_factor=(2, 1.2, 2.2), mode="nearest-exact"),
        )

    agree(function, random(1, 2, 2), random(2, 1, 4, 5), random(1, 1, 2, 3, 4), target=target)


def test_interpolation_of_varying_sizes_keeps_an_infinity():
    def function(x):
        return F.interpolate(x, scale_factor=1.5), F.interpolate(x, (9, 8), mode="bilinear")

    x = torch.randn(2, 3, 4, 5).index_fill(2, torch.tensor(0), math.inf).requires_grad_()
    agree(function, x, dynamic=True)


@pytest.mark.parametrize("transform", [torch.func.vmap, forward_mode])
def test_interpolation_under_a_transformation(transform):
    stretch = lambda x: F.interpolate(x.view(1, -1, 2, 4), scale_factor=(1, 2.1))
    agree(transform(stretch), torch.randn(3, 2, 4))


def test_only_a_factor_escapes_rounding_to_16_bits(target):
    def function(x, count, counts):
        return x + count, x + counts, x + 257, x * count, x / count, x * 65537.0

    x, count = torch.tensor([-256, 3]).bfloat16(), torch.tensor(257)
    arguments = x, count, count.repeat(2)
    torch.testing.assert_close(
        compiled(function, target)(*arguments), function(*arguments), rtol=0, atol=0
    )


def test_a_number_wraps_to_a_small_integer_type(target):
    function = lambda x: (x != -100, x < 300, x * -3, x.clamp(-5), torch.where(x > 5, x, -1))
    agree(function, torch.tensor([156, 3], dtype=torch.uint8), target=target)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, lambda a, b: a.fmod(0)])
def test_an_integer_division_by_zero_is_an_error(divide, target):
    with pytest.raises(RuntimeError, match=r"\.py:\d+: ZeroDivisionError"):
        compiled(lambda a, b: divide(a, b), target)(torch.tensor([4, 5]), torch.tensor([2, 0]))


def test_a_scalar_is_indexed_like_a_vector():
    def function(x, i):
        return x.gather(0, i), x.scatter(-1, i, 2.0), x.index_select(0, i), *x.max(0), x.flip(0)

    agree(function, leaf(3.0), torch.tensor(0))


def test_a_fault_in_a_rule_is_not_called_a_missing_op(monkeypatch):
    monkeypatch.setitem(table.RULES, "aten::sin", lambda out, x: 1 % 0)
    with pytest.warns(RuntimeWarning, match="internal error at aten.sin") as caught:
        agree(lambda x: x.sin() * 2, torch.ones(2))
    assert not any("cannot compile" in str(each.message) for each in caught)


def test_each_graph_runs_on_the_gpu_of_its_tensors():
    with FakeTensorMode():
        x, y = (torch.empty(2, device=f"cuda:{number}") for number in (1, 0))
        module = make_fx(lambda x, y: (x.sin().cos(), y.exp()))(x, y)
    for target in (None, "cuda"):
        assert graph.Settings(target, None, None, False).target_for(module.graph.nodes) == "cuda:1"
    assert steps.Steps(module.graph, module, Bounds(Sizes(module.graph), {}, {})).lacking() == [
        "aten.exp.default on torch.strided tensors on cuda:0"
    ]


# Compiles


@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_a_changing_integer_does_not_compile_again(budget, compiles, target):
    def function(x, step):
        y = x.clone()
        y[step] = 1 / step
        scaled = (x * x).sum() * step + (x > 0.1 * step) / (1 - 0.9**step)
        scaled = scaled + torch.addmm(x, x[None, :1], x[None], beta=-step, alpha=step)[0]
        return scaled + y + x[step] + x[step : step + 2].sum() + torch.full((9,), step) ** 2

    fast, x = compiled(function, target, memory_budget=budget), random(9)
    for step in range(2, 7):
        ys = [each(x, step) for each in (fast, function)]
        torch.testing.assert_close(*ys)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in ys))
    assert len(compiles) == 4


@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_a_graph_that_keeps_compiling_warns_once(budget, caplog):
    def growing(x):
        return x.sin().sum() * operator.index(len(x))  # which makes PyTorch fix the size

    fast = compiled(growing, fullgraph=False, memory_budget=budget)
    with caplog.at_level(logging.INFO, "backlit"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in [*range(2, 10), 8, 9]:
            fast(random(size)).backward()
    (message,) = [str(each.message) for each in caught if "compiled" in str(each.message)]
    assert "growing has been compiled 8 times" in message
    records = [each.getMessage() for each in caplog.records if each.name == "backlit"]
    assert len(records) == 16 and "growing (forward)" in records[0] and "first call" in records[0]
    assert "traced it again" in records[-1]


def test_a_budget_takes_a_size_that_is_marked_dynamic():
    fast = compiled(lambda x: x.sin().exp().sum(), memory_budget="1MiB")
    for size in (5, 7):
        torch._dynamo.mark_dynamic(x := random(size), 0)
        fast(x).backward()
        torch.testing.assert_close(x.grad, x.sin().exp() * x.cos())


def broken(x):
    y = x.sin()
    torch._dynamo.graph_break()
    z = y.cos()
    torch._dynamo.graph_break()
    return z.exp()


def broken_in_a_loop(x):
    for _ in range(3):
        x = whole(x)
        torch._dynamo.graph_break()
    return x


def whole(x):
    return x.sin()


@pytest.mark.parametrize(
    ("function", "budget", "count"),
    [
        (broken, "1MiB", 1),
        (broken_in_a_loop, "1MiB", 1),
        (broken, None, 0),
        (whole, "1MiB", 0),
        (nn.Sequential(nn.Tanh()), "1MiB", 0),
    ],
)
def test_graph_breaks_under_a_budget_warn_once(function, budget, count):
    fast = compiled(function, fullgraph=False, memory_budget=budget)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (2, 3):
            fast(random(size))
    assert sum("each graph apart" in str(each.message) for each in caught) == count


def test_a_weight_at_an_odd_address_is_read_in_place(monkeypatch):
    """As `from_pretrained` maps them from a file."""
    weight = torch.frombuffer(bytearray(4 * 40 * 24 + 3), dtype=torch.float32, offset=3)
    weight = weight.view(40, 24).copy_(torch.randn(40, 24))
    lent, addresses = segment.Crossing.lent, []
    note = lambda *args: addresses.append((leaf := lent(*args)).buffer.address) or leaf
    monkeypatch.setattr(segment.Crossing, "lent", note)
    agree(lambda x: (x @ weight.T).tanh() @ weight + weight[3], random(9, 24), target="cpu")
    assert weight.data_ptr() in addresses
