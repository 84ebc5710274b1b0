"""The numpy target is the oracle of the others, so it is checked against PyTorch."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from backlit.dialects import ten
from backlit.dialects.parsing import parse
from backlit.dialects.types import BF16, F16, F32, from_numpy, tensor
from backlit.runtime.interpreter import interpret, tensor_expressions

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def run(body, result, check_nans=False, **arrays):
    """Interprets `body`, which defines %r of type tensor<`result`> from the named arrays."""
    types = (f"%{name}: {tensor(x.shape, from_numpy(x.dtype))}" for name, x in arrays.items())
    text = f"""func.func @main({", ".join(types)}) -> tensor<{result}> {{
      {body} : tensor<{result}>
      return %r : tensor<{result}>
    }}"""
    module = parse(text, "model.mlir")
    (output,) = interpret(module, list(arrays.values()), check_nans=check_nans)
    assert str(tensor(output.shape, from_numpy(output.dtype))) == f"tensor<{result}>"
    return output


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=tolerance, atol=tolerance)


t = torch.from_numpy
RENAMED = {
    "rem": torch.fmod,
    "max": torch.maximum,
    "min": torch.minimum,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "chain": lambda g, x: torch.where(g == 0, 0, g * x),
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
}
FLOAT_OPS = [
    name
    for name, op in ten.ELEMENTWISE.items()
    if "f" in op.KINDS and op.SIGNATURE in ("same", "compare")
]


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_float_ops(name):
    op = ten.ELEMENTWISE[name]
    values = np.array([0, 0.5, -0.5, 1.5, 2.5, -3, 7.25, np.inf, -np.inf, np.nan], np.float32)
    x, y = np.repeat(values, 10), np.tile(values, 10)
    arrays = {"x": x, "y": y} if op.ARITY == 2 else {"x": x}
    result = "100xi1" if op.SIGNATURE == "compare" else "100xf32"
    actual = run(f"%r = ten.{name} {', '.join('%' + each for each in arrays)}", result, **arrays)
    close(actual, (RENAMED.get(name) or getattr(torch, name))(*map(t, arrays.values())))


@pytest.mark.parametrize(
    ("name", "x", "y", "expected"),
    [
        ("div", [7, -7, 7, -128, 5], [2, 2, -2, -1, 0], [3, -3, -3, -128, -1]),
        ("rem", [7, -7, 7, -128, 5], [2, 2, -2, -1, 0], [1, -1, 1, 0, 5]),
        ("shl", [1, 1, 1, 3, -1], [6, 7, 8, -1, 1], [64, -128, 0, 0, -2]),
        ("shr", [-8, -8, 8, 8, -1], [1, 9, 9, -1, -1], [-4, -1, 0, 0, -1]),
        ("mul", [100, -128, 3, 0, 1], [2, -1, 3, 9, 1], [-56, -128, 9, 0, 1]),
    ],
)
def test_integer_corners(name, x, y, expected):
    actual = run(f"%r = ten.{name} %x, %y", "5xi8", x=np.int8(x), y=np.int8(y))
    assert actual.tolist() == expected


def test_a_cast_saturates():
    x = np.float32([-1e10, -1.9, 1.9, 1e10, np.nan])
    assert run("%r = ten.cast %x", "5xi32", x=x).tolist() == [-(2**31), -1, 1, 2**31 - 1, 0]


def test_movement():
    x = normal(2, 3, 5)
    close(run("%r = ten.permute %x by [2, 0, 1]", "5x2x3xf32", x=x), t(x).permute(2, 0, 1))
    close(run("%r = ten.reverse %x along [0, 2]", "2x3x5xf32", x=x), t(x).flip(0, 2))
    close(run("%r = ten.reshape %x", "6x5xf32", x=x), t(x).reshape(6, 5))
    sliced = run("%r = ten.slice %x from [1, 0, 1] to [2, 3, 5] step [1, 2, 3]", "1x2x2xf32", x=x)
    close(sliced, t(x)[1:, ::2, 1::3])
    wide = run("%r = ten.broadcast %x as [0, 2, 3]", "2x4x3x5xf32", x=x)
    close(wide, t(x)[:, None].expand(2, 4, 3, 5))
    y = normal(2, 1, 5)
    close(run("%r = ten.concat %x, %y along 1", "2x4x5xf32", x=x, y=y), torch.cat([t(x), t(y)], 1))
    pad = "%r = ten.pad %x with %v low [1] high [2] interior [1]"
    padded = run(pad, "8xi8", x=np.int8([1, 2, 3]), v=np.array(9, np.int8))
    assert padded.tolist() == [9, 1, 9, 2, 9, 3, 9, 9]
    assert run(pad, "3xi8", x=np.int8([]), v=np.array(9, np.int8)).tolist() == [9, 9, 9]
    assert run("%r = ten.iota along 0", "3x2xf16").tolist() == [[0, 0], [1, 1], [2, 2]]


def test_reductions():
    x = normal(2, 3, 5)
    for kind, peer in {"add": torch.sum, "max": torch.amax, "min": torch.amin}.items():
        close(run(f"%r = ten.reduce {kind} %x over [2, 0]", "3xf32", x=x), peer(t(x), (0, 2)))
    close(run("%r = ten.reduce mul %x over [1]", "2x5xf32", x=x), t(x).prod(1))
    close(run("%r = ten.reduce argmin %x over [1]", "2x5xi64", x=x), t(x).argmin(1))
    close(run("%r = ten.cumulate mul %x along 1", "2x3x5xf32", x=x), t(x).cumprod(1))
    backward = run("%r = ten.cumulate max %x along 2 reverse", "2x3x5xf32", x=x)
    close(backward, t(x).flip(2).cummax(2).values.flip(2))
    assert run("%r = ten.reduce max %x over [0]", "f32", x=normal(0)) == -np.inf
    assert run("%r = ten.reduce add %x over [0]", "i8", x=np.int8([100, 100])) == -56
    assert not run("%r = ten.reduce min %x over [0]", "i1", x=np.array([True, False]))


@pytest.mark.parametrize(("dtype", "count"), [(F16, 20_000), (BF16, 70_000), (F32, 2**24 + 2**10)])
def test_long_sums_do_not_stall(dtype, count):
    ones = np.broadcast_to(np.ones(1, dtype.numpy), (count, 2))
    total = run("%r = ten.reduce add %x over [0]", f"2x{dtype}", x=ones)
    assert total[0] == np.float32(count).astype(dtype.numpy)


@pytest.mark.parametrize("spec", ["mk,kn->mn", "bkm,nbk->nmb", "m,n->nm", "mk,km->", "bk,bk->b"])
def test_contractions(spec):
    sizes = {"b": 2, "m": 3, "n": 5, "k": 7}
    x, y = (normal(*(sizes[c] for c in term)) for term in spec.split("->")[0].split(","))
    expected = torch.einsum(spec, t(x), t(y))
    result = "x".join([*map(str, expected.shape), "f32"])
    close(run(f'%r = ten.contract "{spec}" %x, %y', result, x=x, y=y), expected)


def test_half_products_accumulate_in_f32():
    x = np.ones(5000, np.float16)
    assert run('%r = ten.contract "k,k->" %x, %x', "f16", x=x) == 5000


def test_gather_and_scatter():
    x, i = normal(4, 5), rng.integers(0, 5, (4, 6))
    close(
        run("%r = ten.gather %x[%i] axes [1] batch [0] wrap", "4x6xf32", x=x, i=i),
        t(x).gather(1, t(i)),
    )
    rows = np.array([3, -1, 0])
    close(run("%r = ten.gather %x[%i] axes [0] wrap", "3x5xf32", x=x, i=rows), t(x)[t(rows)])
    u = normal(4, 6)
    for kind, peer in {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.items():
        body = f"%r = ten.scatter {kind} %u into %x[%i] axes [1] batch [0] strict"
        close(run(body, "4x5xf32", x=x, u=u, i=i), t(x).scatter_reduce(1, t(i), t(u), peer))


def test_modes():
    x, i = np.int8([1, 2, 3]), np.int8([-1, 1, 7, 1])
    gather = "%r = ten.gather %x[%i] axes [0] "
    assert run(gather + "clamp", "4xi8", x=x, i=i).tolist() == [1, 2, 3, 2]
    assert run(gather + "drop", "4xi8", x=x, i=i).tolist() == [0, 2, 0, 2]
    assert run(gather + "clamp", "1xi8", x=x, i=np.uint64([2**64 - 1])).tolist() == [3]
    scatter = "%r = ten.scatter set %u into %x[%i] axes [0] drop"
    assert run(scatter, "3xi8", x=x, u=np.int8([5, 6, 7, 8]), i=i).tolist() == [1, 8, 3]
    with pytest.raises(IndexError, match=r"model.mlir:2:7: .*index 7 is out of range"):
        run(gather + "wrap", "4xi8", x=x, i=i)
    with pytest.raises(IndexError, match="index -1"):
        run(gather + "strict", "4xi8", x=x, i=i)


CONVOLUTION = """%r = ten.compute (n: 2, o: 4, y: 4) add (c: 3, k: 3)
    (%a = %x[n, c, 2 * y + 2 * k - 1] if 0 <= 2 * y + 2 * k - 1 < 9, %b = %w[o, c, k]) {
  %p = ten.mul %a, %b : tensor<f32>
  ten.yield %p
}"""
POOLING = """%r = ten.compute (n: 2, c: 3, y: 4) max (k: 3) (%a = %x[n, c, 2 * y + k]) {
  %e = ten.exp %a : tensor<f32>
  ten.yield %e
}"""


@pytest.mark.parametrize("most_elements", [1 << 20, 2])
def test_tensor_expressions(most_elements, monkeypatch):
    monkeypatch.setattr(tensor_expressions, "MOST_ELEMENTS", most_elements)
    x, w = normal(2, 3, 9), normal(4, 3, 3)
    close(run(CONVOLUTION, "2x4x4xf32", x=x, w=w), F.conv1d(t(x), t(w), None, 2, 1, 2))
    close(run(POOLING, "2x3x4xf32", x=x), F.max_pool1d(t(x).exp(), 3, 2))


def peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_sum_of_products_does_not_hold_its_iteration_space():
    body = """%r = ten.compute (i: 200, j: 200) add (k: 200) (%a = %x[i, k], %b = %x[k, j]) {
      %p = ten.mul %a, %b : tensor<f32>
      ten.yield %p
    }"""
    x = normal(200, 200)
    product, peak = peak_bytes(lambda: run(body, "200x200xf32", x=x))
    close(product, t(x) @ t(x), 1e-4)
    assert peak < 10 * x.nbytes


def test_dead_values_are_freed():
    chain = "".join(f"%v{i + 1} = ten.neg %v{i} : tensor<500000xf32>\n" for i in range(30))
    x = normal(500_000)
    result, peak = peak_bytes(lambda: run(chain + "%r = ten.neg %v30", "500000xf32", v0=x))
    assert np.array_equal(result, -x)
    assert peak < 4 * x.nbytes


@pytest.mark.parametrize("reverse", ["", "reverse"])
def test_scan_is_an_rnn(reverse):
    peer = torch.nn.RNN(3, 3, bias=False).requires_grad_(False)
    peer.weight_ih_l0.copy_(torch.eye(3))
    xs, h = normal(6, 3), normal(3)
    body = f"""%last, %r = ten.scan 6 {reverse} carry(%c = %h) over(%x = %xs) with(%m = %w) {{
      %p = ten.contract "ij,j->i" %m, %c : tensor<3xf32>
      %s = ten.add %p, %x : tensor<3xf32>
      %n = ten.tanh %s : tensor<3xf32>
      ten.yield %n, %n
    }} : tensor<3xf32>, tensor<6x3xf32>
    %unused = ten.neg %r"""
    flip = (0,) if reverse else ()
    expected = peer(t(xs).flip(flip), t(h)[None])[0].flip(flip)
    close(run(body, "6x3xf32", h=h, xs=xs, w=peer.weight_hh_l0.numpy()), expected)


def test_results_belong_to_the_caller():
    x = normal(6)
    result = run("%r = ten.reshape %x", "2x3xf32", x=x)
    assert result.flags.writeable and not np.shares_memory(result, x)


def test_check_nans_names_the_line():
    body = "%n = ten.neg %x : tensor<2xf32>\n%l = ten.log %n : tensor<2xf32>\n%r = ten.neg %l"
    with pytest.raises(FloatingPointError, match=r"model.mlir:3:1: .*'ten.log'"):
        run(body, "2xf32", check_nans=True, x=np.float32([1, -1]))
