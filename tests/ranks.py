"""What each rank of test_distributed.py runs: `mpiexec -n N python ranks.py SCENARIO ARGUMENTS`."""

import hashlib
import json
import os
import signal
import sys

import numpy as np

import backlit as bl
from backlit.runtime.collectives import trace_exchanges
from backlit.runtime.plan import Launch, Send

BATCH, LENGTH, VOCABULARY, WIDTH, HIDDEN = 12, 5, 23, 24, 200
OPTIMIZER = bl.optim.LAMB(lr=1e-2, weight_decay=0.01)


def first_weights(seed):
    random = np.random.default_rng(seed)
    normal = lambda *shape: random.normal(0, 0.1, shape).astype(np.float32)
    block = lambda: {
        "up": normal(WIDTH, HIDDEN),
        "b": normal(HIDDEN),
        "down": normal(HIDDEN, WIDTH),
    }
    return {"embedding": normal(VOCABULARY, WIDTH), "blocks": [block(), block()]}


def loss(params, tokens):
    x = bl.nn.embedding(tokens, params["embedding"])
    for block in params["blocks"]:
        x = x + bl.nn.gelu(x @ block["up"] + block["b"]) @ block["down"]
    return bl.nn.cross_entropy(x @ params["embedding"].T, (tokens * 3 + 1) % VOCABULARY)


def small_model(steps):
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=(steps, BATCH, LENGTH))
    return first_weights, lambda params, x: loss(params, x.reshape(-1)), [(x,) for x in tokens]


def gpt_model(steps):
    """That of the examples, on their text."""
    sys.path.insert(0, os.path.join(os.path.dirname(os.path.dirname(__file__)), "examples"))
    import corpus
    import gpt

    text = corpus.Corpus()
    model = gpt.GPT(len(text.alphabet), width=64, length=32)
    batches = [text.batch(number, BATCH, model.length) for number in range(steps)]
    return lambda seed: model.init(bl.random.key(seed)), model.loss, batches


def compiled_first_on_rank_0(function, *args):
    """The other ranks then find it in the cache, which spares a small machine."""
    if bl.world().rank == 0:
        function.compile(*args)
    bl.all_reduce(0.0)
    return function.compile(*args)


def train(target, model, wire, steps):
    init, loss, batches = {"small": small_model, "gpt": gpt_model}[model](steps)

    def step(params, state, batch):
        value, grads = bl.value_and_grad(loss)(params, *batch)
        params, state = OPTIMIZER.update(params, bl.all_reduce(grads, wire_dtype=wire), state)
        return params, state, bl.all_reduce(value)

    rank, size = bl.world()
    params = bl.broadcast_from_first(init(seed=rank))
    state, losses = OPTIMIZER.init(params), []
    batches = [[x[rank::size] for x in batch] for batch in batches]
    jitted = bl.jit(step, target=target, donate_argnums=(0, 1))
    executable = compiled_first_on_rank_0(jitted, params, state, batches[0])
    for batch in batches:
        with trace_exchanges() as events:
            params, state, value = executable(params, state, batch)
            losses.append(float(value))
    leaves = (np.asarray(leaf).tobytes() for leaf in bl.tree.leaves((params, state)))
    report = {"losses": losses, "bits": hashlib.sha256(b"".join(leaves)).hexdigest()}
    report["sent"] = [event.sent_bytes for event in events if event.kind == "send"]
    report["trace"] = [event.kind for event in events]
    if target != "numpy":
        plan = executable.plan
        report["steps"] = [
            "send" if isinstance(each, Send) else "product"
            for each, _ in plan.unrolled()
            if isinstance(each, Send)
            or (isinstance(each, Launch) and plan.kernels[each.kernel].flops)
        ]
    return report


def inputs(rank):
    random = np.random.default_rng(rank)
    return {
        "half": np.full(5000, 30000, np.float16),
        "wide": random.normal(size=(71, 73)).astype(np.float32),
        "small": random.normal(size=3),
        "counts": random.integers(-100, 100, size=7, dtype=np.int32),
        "flag": np.array([rank == 1, False]),
        "empty": np.zeros((0, 2), np.float32),
    }


def combine(x):
    def shared_square(v):
        return bl.sum(bl.all_reduce(v, "sum") ** 2)

    def settled(v):
        """Each step halves the distance to the mean over the ranks, and every other one sums."""
        spread = lambda c: bl.all_reduce(bl.max(bl.abs(c[1] - bl.all_reduce(c[1]))), "max") > 0.01
        total = lambda c: bl.cond(c[0] % 2 == 0, bl.all_reduce, bl.zeros_like, c[1])
        step = lambda c: (c[0] + 1, (c[1] + bl.all_reduce(c[1])) / 2, c[2] + total(c))
        return bl.while_loop(spread, step, (0, v, 0 * v))[::2]

    # Only rank 1's gradient is too large for the wire.
    scaled = bl.optim.LossScale(bl.optim.SGD(lr=1.0), initial=4.0)
    weights, gradient = bl.ones(2), bl.where(x["flag"], 1e6, 1.0)
    gradient = bl.all_reduce(gradient, wire_dtype=bl.float16)
    weights, state = scaled.update(weights, gradient, scaled.init(weights))
    floats = {name: x[name] for name in ("half", "wide", "small", "empty")}
    return {
        "mean": bl.all_reduce(floats),
        "sum": bl.all_reduce([x["counts"], bl.astype(x["half"], bl.float32)], "sum", bl.float16),
        "max": bl.all_reduce([x["flag"], x["wide"]], "max"),
        "first": bl.broadcast_from_first([x["wide"], x["counts"], x["flag"]]),
        "overflow": [weights, state["scale"]],
        "while": settled(x["small"]),
        "gradient": bl.grad(shared_square)(x["small"]),
        "scan": bl.scan(lambda c, v: (c + bl.all_reduce(v, "min"), None), np.int32(0), x["counts"])[
            0
        ],
    }


def values(target):
    x = inputs(bl.world().rank)
    result = compiled_first_on_rank_0(bl.jit(combine, target=target), x)(x)
    return bl.tree.map(lambda leaf: leaf.tolist(), result)


def measure(target, model, steps, *wires):
    if target == "cuda":
        import nccl_stand_in
        import stand_in

        nccl_stand_in.install(stand_in.install())
    report = {wire: train(target, model, wire, int(steps)) for wire in wires}
    return report | {"values": values(target)}


def fail(how, target):
    if how == "raises early" and os.environ["PMI_RANK"] == "1":
        raise ValueError("no data")
    rank = bl.world().rank
    mean = bl.jit(bl.all_reduce, target=target)
    mean(np.ones(6, np.float32))
    if rank == 1 and how == "raises":
        raise ValueError("bad batch")
    if rank == 1 and how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1 and how == "leaves":
        sys.exit(0)
    mean(np.ones((2, 3) if rank else (3, 2), np.float32))


if __name__ == "__main__":
    scenario, folder, *arguments = sys.argv[1:]
    outcome = {"measure": measure, "fail": fail}[scenario](*arguments)
    with open(os.path.join(folder, f"{bl.world().rank}.json"), "w") as file:
        json.dump(outcome, file)
