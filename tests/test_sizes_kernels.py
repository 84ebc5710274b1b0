"""Each strategy of both back ends, compiled once for sizes that vary and run from least to bound.

The oracle is the static program on the `numpy` target. On `cuda-sim` every access is also checked
against the real end of its argument or result.
"""

import itertools
import random
import re
from typing import NamedTuple

import numpy as np
import pytest
from cuda_resources import compile_cubin, instructions
from cuda_workloads import lowered
from test_cuda_schedules import BF16, F16, TOLERANCES, counters, schedules
from test_cuda_warpgroups import hopper  # noqa: F401

import backlit as bl
from backlit.dialects.sizes import dims_in, evaluated, varies
from backlit.dialects.target import CUDA, HOPPER

F32 = np.float32


class Indices(NamedTuple):
    """An argument of integers below a size. Any other is given by its shape."""

    below: int
    shape: tuple


class Case(NamedTuple):
    cpu: str
    """A pattern that a schedule must match, in f32."""
    cuda: str
    function: object
    arguments: list
    cpu_in_16_bits: str = ""
    """The strategy, where it is not that of f32."""


def upto(most, name="t", least=1):
    return bl.Dim(name, min=least, max=most)


def shape_of(argument):
    return argument.shape if isinstance(argument, Indices) else argument


def arrays_at(case, values, dtype):
    """Quarters, which every type holds, and whose sums and products are exact in f32."""
    generator, arrays = np.random.default_rng([*values.values()]), []
    for argument in case.arguments:
        shape = [evaluated(n, values) for n in shape_of(argument)]
        if isinstance(argument, Indices):
            arrays.append(generator.integers(evaluated(argument.below, values), size=shape))
        else:
            arrays.append((generator.integers(-4, 5, shape) / 4).astype(dtype))
    return arrays


def sizes_of(case, count):
    """The bound, the least, and `count` others: next to those, and seeded ones of every scale."""
    dims = dims_in(n for argument in case.arguments for n in shape_of(argument))
    generator = random.Random(0)
    some = lambda x: max(x.min, round(x.max ** generator.uniform(0.3, 1)))
    picks = [lambda x: x.max, lambda x: x.min, some, lambda x: x.min + 1, lambda x: x.max - 1]
    picks += [lambda x: generator.choice([x.min, x.max, some(x)]), some] * count
    return [{dim.name: pick(dim) for dim in dims} for pick in picks[: 2 + count]]


def compiled(case, target, dtype):
    shapes = enumerate(map(shape_of, case.arguments))
    axes = {at: {axis: n for axis, n in enumerate(shape) if varies(n)} for at, shape in shapes}
    function = bl.jit(case.function, target=target, dynamic_axes=axes)
    return function.compile(*arrays_at(case, sizes_of(case, 0)[1], dtype))


def check(case, target, dtype, count):
    executable, oracle = compiled(case, target, dtype), bl.jit(case.function, target="numpy")
    pattern, found = case.cpu if target == "cpu" else case.cuda, schedules(executable)
    if dtype is not F32:  # a strategy's fields differ with the type
        pattern = (target == "cpu" and case.cpu_in_16_bits) or re.match(r"\w+", pattern)[0]
    assert any(re.match(pattern, each) for each in found), found
    for values in sizes_of(case, count):
        arrays = arrays_at(case, values, dtype)
        executable.fill_arena()
        results = map(bl.tree.leaves, (executable(*arrays), oracle(*arrays)))
        for number, (got, want) in enumerate(zip(*results, strict=True)):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            tolerance = TOLERANCES.get(want.dtype.name, 0)
            got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
            limit = tolerance * np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(got, want, 0, limit, err_msg=f"result {number} at {values}")
    return executable


def with_gradients(function, count):
    """Also the gradients of its first `count` arguments."""

    def both(*arguments):
        own = lambda *first: function(*first, *arguments[count:])
        result, pullback = bl.vjp(own, *arguments[:count])
        return result, pullback(result)

    return both


def attention(**options):
    return with_gradients(lambda q, k, v: bl.nn.attention(q, k, v, **options), 3)


def masked_attention(mask):
    attend = lambda q, k, v, ids: bl.nn.attention(q, k, v, mask_mod=lambda *at: mask(ids, *at[2:]))
    return with_gradients(attend, 3)


def elementwise_cases():
    b, t, u, n = upto(5, "b"), upto(70), upto(45, "u"), upto(300_000, "n", 0)
    totals = lambda xs: bl.scan(lambda total, x: (total + x, total * 2), xs[0], xs)
    yield "flat", Case("rows", "cells.lanes = 4, unroll = 1", lambda x: x * 3, [(n,)])
    yield "bias", Case("rows", "cells.lanes = 4", lambda x, y: x * y + y, [(b, t, 40), (40,)])
    yield "inner", Case("rows", "cells.lanes = 1", lambda x, y: x + y, [(40, t), (t,)])
    yield (
        "unrolled",
        Case(
            "rows",
            "cells.lanes = 1, unroll = 4",
            bl.add,
            [(upto(520), upto(511, "u")), (upto(520), 1)],
        ),
    )
    yield "shifted", Case("rows", "cells", lambda x: x[:, 1:] - x[:, :-1], [(b, t, 8)])
    yield "differences", Case("rows", "cells", lambda x: x[1:] - x[:-1], [(upto(3000),)])
    yield "reversed", Case("rows", "cells", lambda x: bl.flip(x) + 1, [(b, t, u)])
    yield "padded", Case("rows", "cells", lambda x: bl.pad(x, ((1, 0), (4, 2))), [(u, t)])
    yield "padded_flat", Case("rows", "cells", lambda x: bl.pad(x, (4, 2)), [(upto(3000),)])
    yield (
        "joined",
        Case("rows", "cells", lambda x, y: bl.concat([x, y], axis=1) * 2, [(b, t, 8), (b, u, 8)]),
    )
    yield "slices", Case("rows", "cells", totals, [(3, upto(1100))])  # which are not aligned
    yield "steps", Case("rows", "cells.lanes = 4", totals, [(b, t, 20)])
    yield "heads", Case("rows", "cells.lanes = 4", lambda x: x.swapaxes(1, 2), [(b, t, 3, 16)])
    yield "gathered", Case("rows", "cells", lambda x, i: x[i], [(u, 24), Indices(u, (b, t))])
    yield (
        "transposed",
        Case("squares", "transpose", lambda x, y: (x.T * y, (x.T + y).T), [(t, u), (u, t)]),
    )
    yield "channels", Case("squares", "transpose", lambda x: x[:, 1:].mT, [(b, t, 40)])


def reduction_cases():
    b, t, e = upto(5, "b"), upto(70), upto(70, "e", 0)
    total = lambda axis: lambda x: bl.sum(x * x, axis=axis)
    softmax, norm = bl.nn.softmax, with_gradients(lambda x, w: bl.nn.layer_norm(x, w, w), 2)
    yield "softmax", Case("rows", "rows.*lanes = 4.*resident = 1", softmax, [(b, t, 252)])
    yield "scores", Case("rows", "rows.*lanes = 1.*resident = 1", softmax, [(b, t, t)])
    yield "short_rows", Case("columns", "rows.*team = 8,", softmax, [(t, upto(7, "u"))])
    yield "block_rows", Case("rows", "rows.*team = 256.*resident = 1", softmax, [(b, upto(1000))])
    yield "long_rows", Case("rows", "rows.*resident = 0", softmax, [(b, upto(9001))])
    yield "empty_rows", Case("rows", "rows.*along = 1", total(1), [(b, e)])
    yield (
        "split_rows",
        Case("rows.*pieces = [2-9]", "rows.*pieces = [4-9]", total(1), [(2, upto(40004, least=0))]),
    )
    yield (
        "split_vectors",
        Case("rows.*pieces = [2-9]", "rows.*pieces = [4-9]", total(None), [(b, upto(700), 12)]),
    )
    yield "strided", Case("columns", "rows.*along = 0", lambda x: softmax(x, 0), [(upto(40), 132)])
    yield "pooled", Case("columns", "rows", lambda x: bl.mean(x, axis=1), [(b, t, 132)])
    yield "columns", Case("rows", "rows.*steps = [2-9]", total(0), [(upto(700, least=0), 516)])
    yield "odd_vectors", Case("rows", "rows.*lanes = 4", lambda x: x[0].max(), [(2, upto(9001))])
    yield "positions", Case("rows", "rows.*pieces = [2-9]", total(0), [(upto(50, "b"), t, 64)])
    yield "norm", Case("rows", "rows.*resident = 1, steps = [2-9]", norm, [(b, t, 516), (516,)])
    yield (
        "wide_norm",
        Case(
            "rows",
            "rows.*resident = 0, steps = [2-9]",
            norm,
            [(upto(50), upto(2051, "u", 8)), (upto(2051, "u", 8),)],
        ),
    )
    yield (
        "stepping",
        Case("rows", "rows.*steps = 2", lambda x, w: softmax(x * w), [(upto(17000), 128), (128,)]),
    )
    yield (
        "several",
        Case(
            "rows",
            "rows",
            lambda x: (x.sum(0), x.max(1), x.sum(), x.argmax(1)),
            [
                (upto(301), e + 1),
            ],
        ),
    )
    yield "outer_and_inner", Case("rows", "rows", total((0, 2)), [(b, 24, t)])


def ordered_cases():
    b, t, u = upto(5, "b"), upto(70), upto(50, "u")
    running = lambda axis: lambda x: bl.cumulative_sum(x, axis=axis)
    backward = lambda x: bl.flip(bl.cumulative_sum(bl.flip(x, axis=0), axis=0), axis=0)
    add, put = lambda x, i, y: x.at[i].add(y), lambda x, i, y: x.at[i].set(y)
    along = with_gradients(lambda x, i: bl.take_along_axis(x, i, 1), 1)
    yield "long_line", Case("columns", "cumulate.*team = 256", running(0), [(upto(3001, least=0),)])
    yield "lines", Case("columns", "cumulate.*team = 32, along = 1", running(1), [(u, t)])
    yield "down", Case("columns", "cumulate.*team = 1, along = 0", backward, [(u, t)])
    yield "far_down", Case("columns", "cumulate.*team = 32, along = 0", backward, [(upto(1100), b)])
    yield (
        "few_updates",
        Case("columns", "serial.*lanes = 4", add, [(7, 36), Indices(7, (u,)), (u, 36)]),
    )
    yield (
        "embedding",
        Case("columns", "owners.*lanes = 4", add, [(50, 132), Indices(50, (b, t)), (b, t, 132)]),
    )
    yield (
        "payload",
        Case("columns", "owners.*lanes = 1", put, [(u, t), Indices(u, (300,)), (300, t)]),
    )
    yield "few_payloads", Case("columns", "serial", add, [(7, t), Indices(7, (u,)), (u, t)])
    yield "along_axis", Case("columns", "owners", along, [(b, u), Indices(u, (b, t))])


def product_cases():
    b, t, m, n, k = upto(5, "b"), upto(70), upto(300, "m"), upto(150, "n"), upto(600, "k", 0)
    dense = with_gradients(lambda x, w, c: bl.nn.gelu(x @ w + c), 3)
    windows = lambda x: bl.stack([bl.pad(x, ((0, 0), (0, 0), (n, 2 - n))) for n in range(3)], 2)
    convolve = with_gradients(lambda x, w: bl.einsum("bckt,ock->bot", windows(x), w), 2)
    tf32 = lambda x, y: bl.matmul(x.T, y, precision="tf32")
    yield "dense", Case("product", "product", dense, [(b, t, 72), (72, 136), (136,)])
    yield "nn", Case("product", "product", bl.matmul, [(m, k), (k, n)])
    yield "nt", Case("product", "product", lambda x, y: x @ y.T, [(m, k), (n, k)])
    yield "tn", Case("product", "product", lambda x, y: x.T @ y, [(k, m), (k, n)])
    yield "tt", Case("product", "product.swap = 1", lambda x, y: (x @ y).T, [(n, k), (k, 40)])
    yield "tf32", Case("product", "product.*warps_across = [1-8]", tf32, [(k, 40), (k, 72)])
    yield "bands", Case("product", "product", bl.matmul, [(upto(1024), 24), (24, 72)])
    yield "batched", Case("product", "product", lambda x: x[:, 1:] @ x.mT, [(b, t, 24)])
    yield "weighted", Case("product", "product", bl.matmul, [(b, t, t), (b, t, 24)])
    yield (
        "split_k",
        Case(
            "product",
            "product",
            lambda x, y: bl.einsum("btm,btn->mn", x, y),
            [(b, upto(900), 24), (b, upto(900), 40)],
        ),
    )
    yield "deep", Case("product", "product", bl.matmul, [(130, upto(1500)), (upto(1500), 400)])
    yield (
        "gated",
        Case(
            "product", "product", lambda x, v, w: (x @ v) * (x @ w), [(m, 40), (40, 56), (40, 56)]
        ),
    )
    yield (
        "looked_up",
        Case(
            "product", "product", lambda x, i, w: x[i] @ w, [(9, 24), Indices(9, (b, t)), (24, 20)]
        ),
    )
    yield "windows", Case("product", "product", convolve, [(b, 8, t), (16, 8, 3)])


def special_cases():
    b, t, h, w = upto(5, "b"), upto(70), upto(20, "h"), upto(19, "w")
    convolve = lambda **options: with_gradients(lambda *xw: bl.nn.conv2d(*xw, **options), 2)
    ragged, top = with_gradients(bl.ragged_dot, 2), lambda x: bl.top_k(x, 3)
    groups = [(upto(200, least=12), 24), (4, 24, 40), Indices(4, (4,))]
    yield "thin", Case("thin", "product", lambda x, y: x @ y.T, [(2, t), (upto(300, "n"), t)])
    yield "ragged", Case("grouped_product", "grouped_product", ragged, groups)
    yield "sorted", Case("radix_sort", "rank_sort", lambda x: (bl.sort(x), bl.argsort(x)), [(b, t)])
    yield "largest", Case("selection", "rank_sort", top, [(b, upto(900, least=3))])
    yield (
        "images",
        Case("stencil", "product", convolve(padding=1), [(b, 8, h, w), (16, 8, 3, 3)], "product"),
    )
    yield "depthwise", Case("stencil", "rows", convolve(groups=16), [(b, 16, 9, 9), (16, 1, 3, 3)])
    yield (
        "winograd",
        Case("tiles", "product", convolve(padding=1), [(b, 64, 32, 32), (64, 64, 3, 3)]),
    )


def attention_cases():
    b, t, s, long = upto(2, "b"), upto(300), upto(200, "s"), upto(600)
    window = lambda _, i, j: abs(i - j) < 30
    sorted_ids = lambda ids, i, j: (i // 128 == j // 128) & (ids[j] >= 0)
    cases = {
        "causal": (attention(causal=True), [(b, 2, t, 64)] * 3),
        "cross": (attention(), [(b, 1, t, 40), (b, 1, s, 40), (b, 1, s, 24)]),
        "no_queries": (attention(causal=True), [(2, upto(150, least=0), 16), *[(2, s, 16)] * 2]),
        "few_queries": (attention(), [(b, 2, 20, 32), *[(b, 2, t, 32)] * 2]),
        "head": (attention(), [(2, 70, upto(48, "d"))] * 3),
        "wide_head": (attention(causal=True), [(1, upto(70), 520)] * 3),
        "window": (masked_attention(window), [*[(1, 1, long, 16)] * 3, Indices(1, (long,))]),
        "blocks": (masked_attention(sorted_ids), [*[(b, 1, long, 16)] * 3, Indices(3, (long,))]),
        "blocks_without_queries": (
            masked_attention(sorted_ids),
            [(1, 1, upto(200, "q", 0), 16), *[(1, 1, long, 16)] * 2, Indices(3, (long,))],
        ),
    }
    for name, (function, arguments) in cases.items():
        yield name, Case("attention", "attention", function, arguments)


KINDS = (
    elementwise_cases,
    reduction_cases,
    ordered_cases,
    product_cases,
    special_cases,
    attention_cases,
)
CASES = dict(itertools.chain(*(kind() for kind in KINDS)))


def grid():
    """CI takes a seeded one of each kind, and those that are named, each in one type."""
    generator = random.Random(15)
    sample = [generator.choice(sorted(dict(kind()))) for kind in KINDS[:-1]]
    sample += ["transposed", "norm", "embedding", "long_line", "split_k", "blocks_without_queries"]
    taken = {(name, generator.choice([F32, BF16])) for name in sample}
    for name, dtype in itertools.product(CASES, (F32, BF16)):
        if name == "winograd" and dtype is not F32:  # 16 bits take the direct method
            continue
        marks = [] if (name, dtype) in taken else [pytest.mark.slow]
        yield pytest.param(name, dtype, marks=marks, id=f"{name}-{np.dtype(dtype).name}")


@pytest.mark.parametrize(("name", "dtype"), list(grid()))
def test_a_strategy_at_sizes_from_the_least_to_the_bound(compiled_target, name, dtype, request):
    count = 5 if request.config.getoption("slow") else 2
    kern = check(CASES[name], compiled_target, dtype, count).ir("kern")
    assert (" per " in kern) >= name.startswith("split")
    assert (" blocks %" in kern) == name.startswith("blocks")
    assert (" band " in kern) >= (name in ("causal", "window"))


@pytest.mark.parametrize(
    "name",
    ["tn", *(pytest.param(x, marks=pytest.mark.slow) for x in ("nt", "deep", "causal", "head"))],
)
def test_warpgroups(hopper, name):  # noqa: F811
    case = CASES[name]
    case = case._replace(cuda=case.cuda.replace("product", "group_product"))
    assert "simt.group_mma" in check(case, hopper, F16, 3).ir("simt")


# Where only leading axes vary, kernels are as good as static ones, and do the real size's work.


def layer(x, scale, qkv, out):
    batch, length, width = x.shape
    heads = (bl.nn.layer_norm(x, scale, scale) @ qkv).reshape(batch, length, 3, -1, 64)
    q, k, v = (heads[:, :, n].swapaxes(1, 2) for n in range(3))
    mixed = bl.nn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(batch, length, width)
    return x + bl.nn.gelu(mixed @ out)


def layer_shapes(batch, length, width):
    return [(batch, length, width), (width,), (width, 3 * width), (width, width)]


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        (BF16, CUDA),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in ((BF16, HOPPER), (F32, CUDA))),
    ],
    ids=["bf16", "bf16-hopper", "f32"],
)
def test_a_layer_keeps_its_vectors_and_tensor_cores_and_does_not_spill(dtype, target):
    specs = [(shape, dtype) for shape in layer_shapes(upto(16, "b"), upto(1024), 768)]
    _, source = lowered(with_gradients(layer, 4), *specs, target=target)
    cubin, resources = compile_cubin(source.text, 90 if target is HOPPER else 80)
    assert not any(used.spilled_bytes or used.stack_bytes for used in resources.values())
    products = 0
    for kernel, found in instructions(cubin).items():
        if kernel.startswith(("matmul", "attention")):
            products += 1
            copies = [each for each in found if each.startswith("LDGSTS")]
            assert copies and all(".128" in each for each in copies), kernel
            assert dtype is F32 or any(re.match("HG?MMA", each) for each in found), kernel
        else:
            assert re.search(r"load<[48]>", source.kernels[kernel]), kernel
    assert products >= 8


def test_the_bytes_that_move_follow_the_real_size():
    """An eighth of either bound moves less than a quarter: weights and shares do not shrink."""
    case = Case("", "", with_gradients(layer, 4), layer_shapes(upto(8, "b"), upto(128), 64))
    executable = compiled(case, "cuda-sim", BF16)

    def sectors(program, arrays):
        counts = counters(program, *arrays)
        return counts["sectors_read"] + counts["sectors_written"]

    moved = {
        (b, t): sectors(executable, arrays_at(case, {"b": b, "t": t}, BF16))
        for b, t in ((8, 128), (1, 128), (8, 16))
    }
    assert max(moved[1, 128], moved[8, 16]) < moved[8, 128] / 4


def test_the_simulator_knows_the_real_end_of_an_argument():
    """A kernel that is edited to take one point too many faults, far below the bound."""
    case = Case("", "", lambda x: x * 3, [(upto(500),)])
    text = compiled(case, "cuda-sim", F32).ir("simt")
    assert text.count("simt.compare lt") == 2
    wrong = bl.compile(text.replace("simt.compare lt", "simt.compare le"), target="cuda-sim")
    with pytest.raises(bl.Error, match="out of bounds: 1 at index 7 of 7 elements"):
        wrong(np.ones(7, F32))
