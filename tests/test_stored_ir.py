"""IR that was printed on one machine compiles on another."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import backlit as bl
from backlit.dialects.target import Target, target_of
from backlit.frontend import driver
from backlit.runtime.cpu import hardware
from backlit.runtime.world import World
from backlit.tools import opt, run

WIDE = Target("cpu", vector_bytes=64, registers=32, threads=64, cache_bandwidth=8)
RANDOM = np.random.default_rng(0)
ARGUMENTS = RANDOM.normal(0, 0.2, (37, 37)).astype("f4"), RANDOM.normal(size=(301, 37)).astype("f4")


def step(w, x):
    def loss(w):
        return bl.mean(bl.tanh(bl.tanh(bl.tanh(x @ w) @ w) @ w) ** 2)

    return bl.all_reduce(bl.grad(loss)(w))


def assert_right(executable):
    expected = bl.jit(step, target="numpy")(*ARGUMENTS)
    np.testing.assert_allclose(executable(*ARGUMENTS), expected, atol=1e-6)


@pytest.fixture(scope="module")
def wide():
    """The levels of `step` as a large server prints them. Its kernels are compiled, but not run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "host_target", lambda: WIDE)
        executable = bl.jit(step, target="cpu").compile(*ARGUMENTS)
    return {level: executable.ir(level) for level in ("grad", "ten", "kern", "simd")}


@pytest.mark.parametrize("level", ["grad", "ten"])
def test_ir_above_kern_is_scheduled_for_the_machine_at_hand(wide, level, target):
    assert "threads = 64" in wide[level]
    executable = bl.compile(wide[level], target=target)
    assert_right(executable)
    if target != "numpy":
        assert target_of(executable.module("host")) == executable.program.device.target()


def test_ir_scheduled_for_a_wider_machine_runs_on_the_threads_at_hand(wide, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    for level in ("kern", "simd"):
        executable = bl.compile(wide[level], target="cpu")
        assert target_of(executable.module("simd")) == WIDE
        assert executable.program._executor._program.at(())[0] == 2
        assert_right(executable)


@pytest.mark.parametrize("level", ["grad", "ten"])
@pytest.mark.parametrize(
    ("printed_on", "flags", "mark"),
    [("cpu", "-p to-cuda -t cuda", "__global__"), ("cuda-sim", "-p to-cpu -t c", "i64 task")],
)
def test_opt_takes_what_the_other_kind_prints(level, printed_on, flags, mark, tmp_path, capsys):
    executable = bl.jit(step, target=printed_on, memory_budget="1MiB").compile(*ARGUMENTS)
    (path := tmp_path / "f.mlir").write_text(executable.ir(level))
    assert opt.main([str(path), *flags.split()]) == 0
    assert mark in capsys.readouterr().out


def test_products_that_were_padded_for_a_gpu_are_right_on_a_cpu(tmp_path, capsys):
    a = RANDOM.integers(-1, 2, (257, 257)).astype(ml_dtypes.bfloat16)
    (path := tmp_path / "f.mlir").write_text(
        bl.jit(lambda a: a @ a, target="numpy").compile(a).ir("grad")
    )
    assert opt.main([str(path), "-p", "set-target{kind=cuda sm=90},pad-products"]) == 0
    text = capsys.readouterr().out
    assert "ten.pad" in text
    np.testing.assert_array_equal(
        bl.compile(text, target="cpu")(a), a.astype("f4") @ a.astype("f4")
    )


def test_the_simulator_plays_the_gpu_that_the_ir_names(wide):
    stated = "<cuda, vector_bytes = 16, registers = 255, threads = 3, sm = 90>"
    executable = bl.compile(re.sub("<cpu,.*?>", stated, wide["ten"]), target="cuda-sim")
    expected = replace(executable.program.device.target(), threads=3, sm=90)
    assert target_of(executable.module("host")) == expected


def test_ir_that_has_lost_its_all_reduce_is_refused_in_a_job(wide, target, monkeypatch):
    monkeypatch.setattr(driver, "world", lambda: World(0, 2))
    with pytest.raises(bl.CompileError, match=r"made for one rank[\s\S]*level grad"):
        bl.compile(wide["ten"], target=target)
    assert "host.ranks = 2" in bl.compile(wide["grad"], target="numpy").ir("grad")


SOURCE = """
func.func @main(%table: tensor<9x40xf32>, %w: tensor<40x8xf32>) -> tensor<9x8xf32> {
  %p = ten.contract "ij,jk->ik" %table, %w : tensor<9x8xf32>
  %y = ten.tanh %p : tensor<9x8xf32>
  func.return %y : tensor<9x8xf32>
}
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Runs `backlit-run` beside source.mlir and scheduled.mlir. Gives the status and all output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source.mlir").write_text(SOURCE)
    assert opt.main(["source.mlir", "-p", "fuse,schedule", "-o", "scheduled.mlir"]) == 0
    return lambda line: (run.main([*line.split(), "--target", "cpu"]), "".join(capsys.readouterr()))


def test_an_edited_schedule_is_checked_against_its_source(check, tmp_path):
    text = (tmp_path / "scheduled.mlir").read_text()
    edited, count = re.subn(r"tasks = 1\b", "tasks = 2", text)
    (tmp_path / "edited.mlir").write_text(edited)
    (tmp_path / "wrong.mlir").write_text(text.replace("tanh", "sin"))
    assert opt.main(["edited.mlir", "-p", "to-cpu", "-o", "lowered.mlir"]) == 0 < count
    np.savez("named.npz", table=np.ones((9, 40)), w=np.ones((40, 8)))
    for line in ("edited.mlir --check", "lowered.mlir --inputs named.npz"):
        status, output = check(f"{line} --against source.mlir")
        assert status == 0 and "check passed" in output
    status, output = check("wrong.mlir --check --against source.mlir")
    assert status == 1 and "check failed: result0" in output


def test_a_check_says_when_the_source_is_needed_or_is_another(check, tmp_path):
    (tmp_path / "other.mlir").write_text(SOURCE.replace("40", "41"))
    for flags, message in {
        "--check": "this IR is at kern; name the grad, ten or StableHLO file",
        "--against scheduled.mlir": "scheduled.mlir is at kern",
        "--against other.mlir": "argument 0 is float32[9, 40] here, and float32[9, 41] there",
        "--against missing.mlir": "cannot read missing.mlir",
    }.items():
        status, output = check(f"scheduled.mlir {flags}")
        assert status == 1 and message in output
