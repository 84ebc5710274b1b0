"""Planning from shapes, sharded training in real MPI processes, and sharded checkpoints."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import sharded_ranks as job
from safetensors.numpy import load_file, save_file
from test_distributed import MPIEXEC

import backlit as bl
from backlit.runtime.plan import Launch, Send, Wait

Struct = bl.ShapeDtypeStruct


def structs(tree):
    return bl.tree.map(lambda x: Struct(x.shape, x.dtype), tree)


def test_a_program_planned_from_shapes_is_the_one_that_runs(target):
    b = bl.Dim("b", max=50)
    fn = lambda w, x: (w + 1, x @ w)
    jitted = bl.jit(fn, target=target, donate_argnums=0, dynamic_axes={1: {0: b}})
    planned = jitted.compile(Struct((4, 3), bl.float32), Struct([9, 4], "float32"))
    w, x = np.ones((4, 3), np.float32), np.ones((7, 4), np.float32)
    assert jitted.compile(w, x) is planned
    assert planned(w, x)[1].tolist() == [[4] * 3] * 7
    stats = planned.stats
    assert (stats.argument_bytes, stats.result_bytes) == (48 + 800, 48 + 600)
    assert target == "numpy" or stats.total_bytes == 48 + 800 + 600 + stats.arena_bytes
    with pytest.raises(TypeError, match=r"pass it to \.compile"):
        jitted(structs(w), x)


def test_terabytes_are_planned_without_being_allocated():
    params, optimizer = [Struct((1 << 20, 1 << 19), bl.bfloat16)], bl.optim.AdamW()
    state = optimizer.init(params)
    assert state["m"] == state["master"] == [Struct((1 << 20, 1 << 19), bl.float32)]
    update = bl.jit(optimizer.update, target="cpu", donate_argnums=(0, 2))
    assert update.compile(params, params, state).stats.total_bytes >> 40 == 8


def test_a_budget_has_weights_gathered_again_and_exchanges_overlap_products():
    params = bl.shard([Struct((512, 512), bl.float32)] * 12, ranks=8)
    weight_bytes = 1 << 20

    def loss(params, x):
        for w in bl.unshard(params, bl.bfloat16):
            x = bl.tanh(x @ w)
        return bl.mean(x)

    def planned(budget):
        jitted = bl.jit(bl.grad(loss), target="cpu", memory_budget=budget)
        return jitted.compile(params, Struct((16, 512), bl.float32))

    free, tight = planned(None), planned(5 * weight_bytes)
    assert free.stats.sent_bytes == 2 * 12 * (weight_bytes // 2) * 7 // 8
    assert free.stats.sent_bytes < tight.stats.sent_bytes <= 1.5 * free.stats.sent_bytes
    for plan in (free.plan, tight.plan):
        products, sent_at, overlapped = 0, {}, []
        for step, _ in plan.unrolled():
            products += isinstance(step, Launch) and plan.kernels[step.kernel].flops > 0
            if isinstance(step, Send):
                sent_at[step.tag] = products
            elif isinstance(step, Wait):
                overlapped.append(products > sent_at[step.tag])
        assert overlapped.count(False) <= 3  # the first gather, and the last scatters
    with pytest.raises(bl.Error, match="compiled for 8 ranks, but the job has 1"):
        free(bl.tree.map(lambda x: np.zeros(x.shape, x.dtype), params), bl.zeros((16, 512)))


def launch(size, *arguments, succeeds=True):
    command = [MPIEXEC, "-n", str(size), sys.executable, job.__file__, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr


def test_a_lone_process_has_the_one_share(tmp_path):
    job.main(tmp_path, "numpy")


SLOW = [(2, "cpu"), (4, "cpu"), (2, "numpy"), (2, "cuda-sim"), (3, "cuda")]


@pytest.mark.parametrize(
    ("size", "target"), [(3, "cpu"), *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_ranks_follow_the_lone_run_and_share_a_checkpoint(tmp_path, size, target):
    whole, path = job.odd_arrays(), tmp_path / "saved.safetensors"
    bl.save(tmp_path / "earlier.safetensors", bl.shard(whole))
    launch(size, tmp_path, target)
    assert sorted(os.listdir(tmp_path)) == ["earlier.safetensors", path.name]
    job.close(bl.unshard(bl.load(path)), whole)
    job.close(load_file(path), whole)


@pytest.mark.slow
def test_gathers_work_under_the_other_transformations(tmp_path):
    launch(2, tmp_path, "cpu", "transforms")


def test_a_kill_leaves_the_last_checkpoint_whole(tmp_path):
    bl.save(path := tmp_path / "saved.safetensors", shares := bl.shard(job.odd_arrays()))
    launch(2, tmp_path, "numpy", "dies", succeeds=False)
    assert len(os.listdir(tmp_path)) == 2  # it had begun
    job.close(bl.load(path), shares)
    bl.save(path, shares)
    assert os.listdir(tmp_path) == [path.name]


def test_a_checkpoint_with_a_missing_part_is_refused(tmp_path):
    bl.save(path := tmp_path / "file", bl.shard({"w": np.ones(100)}))
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(bl.Error, match="cut short"):
        bl.load(path)
    save_file({"v": np.ones(3)}, path, {"backlit.sharded": json.dumps(["w"])})
    with pytest.raises(bl.Error, match="sharded tensor 'w' is missing"):
        bl.load(path)


WHOLE = {"w": np.ones((4, 4), np.float32)}
ADAM = bl.optim.Adam()
MISTAKES = {
    r"tree\['w'\] is a whole array": lambda s: bl.unshard(WHOLE),
    "sharded already": bl.shard,
    "leave this call out": bl.all_reduce,
    r"grads\['w'\] is whole": lambda s: ADAM.update(s, WHOLE, ADAM.init(s)),
    r"grads\['w'\] is sharded": lambda s: ADAM.update(WHOLE, s, ADAM.init(WHOLE)),
    r"state\['m'\]\['w'\] is whole": lambda s: ADAM.update(s, s, ADAM.init(WHOLE)),
    r"but tree\[1\]\['w'\] is whole": lambda s: bl.optim.global_norm([s, WHOLE]),
    "call bl.unshard for the whole": bl.jit(lambda s: bl.ones((2, 4)) @ s["w"]),
    "only elementwise functions": lambda s: bl.unshard(bl.tree.map(lambda x: x[0], s)),
    "Muon multiplies whole matrices": bl.optim.Muon().init,
    "pass ShapeDtypeStructs": lambda s: bl.shard(WHOLE, ranks=2),
    "ranks is 0": lambda s: bl.shard(WHOLE, ranks=0),
    "a shape is a tuple": lambda s: Struct((2, -1), bl.float32),
    "the same number of ranks": lambda s: bl.jit(bl.unshard, target="cpu").compile(
        [bl.shard(structs(WHOLE), ranks) for ranks in (2, 4)]
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(bl.Error, match=message):
        MISTAKES[message](bl.shard(WHOLE))
