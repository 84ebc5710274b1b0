"""The text printed after any pass parses again, and the rest of the pipeline runs from it."""

import numpy as np
import pytest

import backlit as bl
from backlit.dialects.parsing import new_context, parse, to_text
from backlit.passes.pipelines import PASSES


def loss(params, tokens, labels):
    def cell(h, x):
        h = bl.tanh(x + h @ params["recurrent"])
        return h, h

    embedded = bl.nn.embedding(tokens, params["embedding"])
    _, states = bl.scan(cell, bl.zeros(embedded.shape[1:]), embedded)
    logits = bl.checkpoint(lambda h: bl.nn.gelu(h) @ params["embedding"].T)(states)
    return bl.nn.cross_entropy(logits.reshape(-1, 11), labels)


def step(params, tokens, labels, rate):
    value, grads = bl.value_and_grad(loss)(params, tokens, labels)
    return bl.tree.map(lambda p, g: p - rate * g, params, bl.all_reduce(grads)), value


def arguments():
    random = np.random.default_rng(0)
    shapes = {"embedding": (11, 12), "recurrent": (12, 12)}
    params = {name: random.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    return params, random.integers(11, size=(5, 3)), random.integers(11, size=15), 0.5


@pytest.fixture(scope="module")
def executable(compiled_target):
    return bl.jit(step, target=compiled_target, donate_argnums=0).compile(*arguments())


def test_every_stage_parses_and_gives_the_same_bits(executable):
    flat = bl.tree.leaves(arguments())
    expected = bl.tree.leaves(executable(*arguments()))
    for got, wanted in zip(expected, bl.tree.leaves(bl.jit(step, target="numpy")(*arguments()))):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    module, seen = executable.module("grad"), set()
    for each in PASSES["to-cpu" if executable.target == "cpu" else "to-cuda"]()().passes():
        each.apply(new_context(), module)
        text = to_text(module, locations=True)
        assert to_text(parse(text)) == to_text(module), each.name
        if (plain := to_text(module)) not in seen:
            seen.add(plain)
            resumed = bl.compile(text, target=executable.target)
            assert all(map(np.array_equal, resumed(*flat), expected)), each.name
            assert resumed.plan.aliases == executable.plan.aliases
    assert resumed.source == executable.source


def test_each_level_shows_its_own_dialect(executable):
    last, other = ("simd", "simt") if executable.target == "cpu" else ("simt", "simd")
    marks = {"grad": "grad.of", "ten": "ten.contract", "kern": "kern.call", "host": "host.launch"}
    for level, mark in (marks | {last: f"{last}.kernel"}).items():
        assert mark in executable.ir(level)
    assert "grad." not in executable.ir("ten") and "kern." not in executable.ir(last)
    for level in (other, "llvm"):
        with pytest.raises(bl.Error, match=f"are grad, ten, kern, host, {last}$"):
            executable.ir(level)


def test_stats_and_profile_account_for_every_launch(executable):
    stats, profile = executable.stats, executable.profile(*arguments())
    assert stats.kernels == len(profile.kernels) < stats.launches
    assert stats.launches == sum(kernel.launches for kernel in profile)
    assert stats.flops == sum(kernel.flops for kernel in profile) > stats.recomputed_flops
    assert "test_stages.py:" in str(profile)
    assert profile.seconds > 0 or executable.target == "cuda-sim"  # simulated time says nothing


def test_no_result_depends_on_what_the_arena_held(executable):
    expected = bl.tree.leaves(executable(*arguments()))
    for byte in (0xFF, 0x7F, 0):
        executable.fill_arena(byte)
        assert all(map(np.array_equal, bl.tree.leaves(executable(*arguments())), expected))


SOURCE = """
func.func @twice(%x: tensor<2xf32>, %n: tensor<i8>) -> (tensor<2xf32>, tensor<i8>) {
  %y = ten.add %x, %x : tensor<2xf32>
  return %y, %n : tensor<2xf32>, tensor<i8>
}
func.func @minus(%x: tensor<f32>) -> tensor<f32> {
  %y = ten.neg %x : tensor<f32>
  return %y : tensor<f32>
}
"""


def test_compile_takes_text_a_path_or_a_module(tmp_path, target):
    (path := tmp_path / "f.mlir").write_text(SOURCE)
    module = parse(SOURCE)
    for source in (SOURCE, path, module):
        assert float(bl.compile(source, entry="minus", target=target)(3)) == -3
    assert to_text(module) == to_text(parse(SOURCE))
    twice = bl.compile(SOURCE, entry="twice", target=target)
    assert [each.tolist() for each in twice(np.ones(2, np.float32), -128)] == [[2, 2], -128]
    for args in ((np.ones(2), 1), (np.ones(2, np.float32), 128), (np.ones(2, np.float32), 1.0)):
        with pytest.raises(TypeError, match=r"argument \d is .*, but the function was compiled"):
            twice(*args)


def test_compile_refuses_what_it_cannot_run(executable):
    with pytest.raises(bl.CompileError, match="choose the entry from @twice, @minus"):
        bl.compile(SOURCE)
    with pytest.raises(bl.Error, match=r"pass Path\('f.mlir'\)"):
        bl.compile("f.mlir")
    for other in (x for x in ("numpy", "cpu", "cuda-sim") if not x.startswith(executable.target)):
        with pytest.raises(bl.Error, match=r"another kind of target|runs ten"):
            bl.compile(executable.ir("host"), target=other)
