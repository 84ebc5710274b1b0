"""What each rank of test_sharding.py runs: `mpiexec -n N python sharded_ranks.py FOLDER TARGET`.

The checks are assertions, since any rank's failure ends the job.
"""

import os
import signal
import sys

import numpy as np
import ranks

import backlit as bl
from backlit.runtime import shared_files

STEPS = 3


def close(got, wanted, tolerance=0):
    for x, y in zip(bl.tree.leaves(got), bl.tree.leaves(wanted), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(np.float64(x), np.float64(y), rtol=0, atol=tolerance)


def refused(words, fn, *args):
    try:
        fn(*args)
    except bl.Error as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no error with {words!r}")


def odd_arrays():
    random = np.random.default_rng(0)
    return {
        "rows": random.normal(size=(12, 5)).astype(np.float32),
        "ragged": random.normal(size=(7, 5, 1)).astype(bl.bfloat16),
        "one": np.array([3.5]),
        "counts": np.arange(11, dtype=np.int16),
        "flags": np.arange(5) % 2 == 0,
        "empty": np.zeros((0, 3), np.float32),
        "scalar": np.float32(2),
    }


def weights():
    random = np.random.default_rng(0)
    normal = lambda *shape: random.normal(0, 0.3, shape).astype(np.float32)
    layers = [{"w": normal(61, 61), "b": normal(61)} for _ in range(8)]
    return {"layers": layers, "gain": np.float32(1.5)}


def loss(params, x):
    for layer in params["layers"]:
        x = bl.tanh(x @ layer["w"] + layer["b"])
    return params["gain"] * bl.mean((x - 0.5) ** 2)


def optimizer():
    matrices = lambda params: bl.tree.map(lambda p: p.shape == (61, 61), params)
    lamb = bl.optim.LAMB(1e-2, eps=1e-3, weight_decay=0.1, decay_mask=matrices)
    return bl.optim.LossScale(lamb, initial=4.0, max_norm=0.5)


def make_step(unshard, mean=bl.all_reduce):
    def step(params, state, x):
        scaled = lambda p: optimizer().scale(loss(unshard(p), x), state)
        value, grads = bl.value_and_grad(scaled)(params)
        return *optimizer().update(params, grads, state), mean(value), bl.optim.global_norm(grads)

    return step


def check_round_trip(target):
    whole, (rank, size) = odd_arrays(), bl.world()
    shares = bl.shard(whole)
    close(shares["rows"], np.split(whole["rows"], size)[rank])
    close(bl.unshard(shares), whole)

    def both(whole, shares):
        # Padding that is not zero must not count.
        norm = bl.optim.global_norm(bl.tree.map(lambda x: x + 1, shares["one"]))
        return bl.shard(whole), bl.unshard(shares), bl.unshard(shares["rows"], bl.float16), norm

    rounded = whole["rows"].astype(np.float16).astype(np.float32) if size > 1 else whole["rows"]
    compiled = ranks.compiled_first_on_rank_0(bl.jit(both, target=target), whole, shares)
    close(compiled(whole, shares), (shares, whole, rounded, np.float64(4.5)))


def check_training(target, budget):
    """Beside one process that has the whole batch, on the interpreter. Returns the last state."""
    rank, size = bl.world()
    batches = np.random.default_rng(1).normal(size=(STEPS, 12, 61)).astype(np.float32)
    batches[1, size - 1] = np.nan  # on the last rank only, but all must skip the step
    whole, params = weights(), bl.shard(weights())
    whole_state, state = optimizer().init(whole), optimizer().init(params)
    alone = bl.jit(make_step(lambda p: p, lambda x: x), target="numpy")
    step = bl.jit(make_step(bl.unshard), target=target, donate_argnums=(0, 1), memory_budget=budget)
    step = ranks.compiled_first_on_rank_0(step, params, state, batches[0, rank::size])
    for x in batches:
        whole, whole_state, *wanted = alone(whole, whole_state, x)
        params, state, *got = step(params, state, x[rank::size])
        close(got, wanted, 1e-4)
    close(bl.unshard((params, state)), (whole, whole_state), 1e-5)
    assert int(state["optimizer"]["step"]) == STEPS - 1
    if budget and size > 1:
        gathers = [each for each in step.plan.exchanged if each.startswith("the shares of f32[61,")]
        assert len(gathers) > len(set(gathers))
    return {"params": params, "state": state}


def check_transforms(target):
    """Gathers in a loop, a checkpoint and a branch, at a batch size that differs by rank."""
    rank, size = bl.world()
    whole = bl.tree.map(lambda x: x.astype(np.float64), weights()["layers"][0])
    batches = [np.random.default_rng(r).normal(size=(2, 3 + r, 61)) for r in range(size)]

    def value(unshard, params, xs):
        layer = lambda x: bl.tanh(x @ unshard(params)["w"])
        total = bl.scan(lambda c, x: (c + bl.mean(bl.checkpoint(layer)(x)), None), 0.0, xs)[0]
        bias = lambda: bl.sum(unshard(params)["b"] ** 3)
        return total + bl.cond(bl.max(unshard(params)["w"]) > 0, bias, lambda: np.float64(0))

    wanted = bl.grad(lambda p: sum(value(lambda p: p, p, xs) for xs in batches) / size)(whole)
    gradient = bl.grad(lambda p, xs: value(bl.unshard, p, xs))
    jitted = bl.jit(gradient, target=target, dynamic_axes={1: {1: bl.Dim("b", max=16)}})
    for fn in (jitted, gradient):
        close(bl.unshard(fn(bl.shard(whole), batches[rank])), wanted, 1e-12)

    params, x = bl.shard(weights()), np.ones((4, 61), np.float32)
    gradient = bl.grad(lambda p, x: loss(bl.unshard(p), x))
    uneven = bl.jit(gradient, target=target, memory_budget="120KiB" if rank else None)
    refused("with the same budget", uneven, params, x)


def die_while_saving(folder):
    if bl.world().rank == 1:
        shared_files._write_at = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    bl.save(os.path.join(folder, "saved.safetensors"), bl.shard(weights()))


def check_files(folder, trained):
    rank, size = bl.world()
    path, tree = os.path.join(folder, "saved.safetensors"), bl.shard(odd_arrays())
    if os.path.exists(earlier := os.path.join(folder, "earlier.safetensors")):
        close(bl.load(earlier), tree)
    bl.save(path, trained)
    close(bl.load(path), trained)
    bl.save(path, tree)
    if size == 1:
        return
    write = shared_files._write_at

    def full_disk(*args):
        raise OSError(28, "No space left on device")

    shared_files._write_at = full_disk if rank == 1 else write
    refused("No space left on device on rank 1", bl.save, path, trained)
    shared_files._write_at = write
    refused("cannot save", bl.save, os.path.join(folder, "absent", "file"), tree)
    only_first = (lambda: bl.save(path, tree)) if rank == 0 else (lambda: bl.unshard(tree))
    refused("rank 0 exchanges the checkpoint saved.safetensors", only_first)
    close(bl.load(path), tree)


def main(folder, target, scenario="training"):
    if scenario == "dies":
        return die_while_saving(folder)
    if scenario == "transforms":
        return check_transforms(target)
    if target == "cuda":
        import nccl_stand_in
        import stand_in

        nccl_stand_in.install(stand_in.install())
    check_round_trip(target)
    check_files(folder, check_training(target, None if target == "numpy" else "120KiB"))


if __name__ == "__main__":
    main(*sys.argv[1:])
