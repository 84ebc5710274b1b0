"""Data-parallel training and `all_reduce`, in real MPI processes."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import ranks

import backlit as bl

MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
)
# Ranks, target, model, steps and wire types. `cuda` runs NCCL, on the stand-ins.
QUICK = [
    (2, "cpu", "small", 100, "float32", "float16"),
    (3, "cpu", "small", 100, "float32"),
    (4, "cpu", "small", 100, "float16"),
    (2, "cuda-sim", "small", 20, "float16"),
]
SLOW = [
    *((size, "cpu", "gpt", 100, "float32", "float16", "bfloat16") for size in (2, 3, 4)),
    (2, "cuda-sim", "small", 100, "float32", "bfloat16"),
    (3, "cuda", "small", 100, "float32", "float16"),
]


def over(quick, slow=SLOW):
    jobs = [*quick, *(pytest.param(job, marks=pytest.mark.slow) for job in slow)]
    return pytest.mark.parametrize("job", jobs, ids=lambda job: "-".join(map(str, job)))


def launch(size, scenario, folder, *arguments):
    command = [MPIEXEC, "-n", str(size), sys.executable, ranks.__file__, scenario, folder]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=300)


@functools.cache
def reports(size, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        done = launch(size, "measure", folder, *map(str, arguments))
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(size)]


@functools.cache
def alone(model):
    return ranks.train("numpy" if model == "small" else "cpu", model, None, 20)["losses"]


@over(QUICK)
def test_ranks_hold_the_same_bits_and_follow_the_lone_run(job):
    for wire in job[4:]:
        runs = [report[wire] for report in reports(*job)]
        assert len({run["bits"] for run in runs}) == 1
        tolerance = 1e-4 if wire == "float32" else 1e-2
        np.testing.assert_allclose(runs[0]["losses"][:20], alone(job[2]), rtol=0, atol=tolerance)
        assert runs[0]["losses"][-1] < runs[0]["losses"][0] - 0.1


@over(QUICK[:1])
def test_a_narrow_wire_sends_half_the_bytes(job):
    wide, narrow = (sum(reports(*job)[0][wire]["sent"]) for wire in job[4:6])
    loss_bytes = 4 * (job[0] - 1)  # the loss goes as f32 in both
    # More than two ranks cut a large bucket into equal parts. There the loss replaces padding,
    # or adds an element to each part, which travels twice.
    extra = (loss_bytes,) if job[0] == 2 or job[2] == "small" else (0, 2 * loss_bytes)
    assert wide - 2 * (narrow - loss_bytes) in extra and narrow > loss_bytes


@over(QUICK)
def test_a_bucket_is_sent_while_the_backward_pass_runs(job):
    run = reports(*job)[0][job[-1]]
    sends = [at for at, step in enumerate(run["steps"]) if step == "send"]
    assert run["steps"][sends[1] :].count("product") >= 4
    assert run["trace"].count("send") == len(sends)


@over([*QUICK, (4, "numpy", "small", 0), (4, "cuda-sim", "small", 0), (2, "cuda", "small", 0)])
def test_every_op_and_type_gives_the_right_values(job):
    size = job[0]
    got, *others = (report["values"] for report in reports(*job))
    assert all(other == got for other in others)
    x = {name: np.stack([ranks.inputs(r)[name] for r in range(size)]) for name in ranks.inputs(0)}
    assert got["mean"]["half"] == [30000] * 5000 and got["mean"]["empty"] == []
    assert got["sum"] == [x["counts"].sum(0).tolist(), [30000 * size] * 5000]
    assert got["mean"]["wide"] == (functools.reduce(np.add, x["wide"]) / size).tolist()
    np.testing.assert_allclose(got["mean"]["small"], x["small"].mean(0), rtol=1e-14)
    assert got["max"] == [[True, False], x["wide"].max(0).tolist()]
    assert got["first"] == [x[name][0].tolist() for name in ("wide", "counts", "flag")]
    np.testing.assert_allclose(got["gradient"], 2 * size * x["small"].sum(0), rtol=1e-14)
    assert got["overflow"] == [[1, 1], 2]
    assert got["scan"] == x["counts"].min(0).sum()
    mean = x["small"].mean(0)
    steps = int(np.ceil(np.log2(np.abs(x["small"] - mean).max() / 0.01)))
    assert got["while"][0] == steps
    np.testing.assert_allclose(got["while"][1], (steps + 1) // 2 * mean, rtol=1e-12)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (
            "differs",
            "rank 0 exchanges the mean of f32[3, 2], rank 1 exchanges the mean of f32[2, 3]",
        ),
        ("raises", "bad batch"),
        ("raises early", "no data"),
        ("leaves", "rank 1 has exited"),
        ("dies", ""),
    ],
)
def test_a_rank_that_goes_wrong_ends_the_job(tmp_path, how, message):
    done = launch(2, "fail", tmp_path, how, "cpu" if how == "differs" else "numpy")
    assert done.returncode != 0 and message in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_lone_process_is_a_world_of_one(target):
    x = np.array([1 / 3, 1e6], np.float32)
    assert bl.world() == (0, 1)
    mean = bl.jit(lambda x: bl.all_reduce(x, wire_dtype=bl.float16), target=target)
    assert np.array_equal(mean(x), x)


def test_nonsensical_requests_are_refused():
    for args in ((1.0, "product"), (1.0, "mean", bl.int8), (np.arange(3), "mean")):
        with pytest.raises(bl.CompileError, match=r"test_distributed\.py"):
            bl.all_reduce(*args)
