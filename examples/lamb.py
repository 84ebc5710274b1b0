"""Trains the demo's GPT with LAMB in 16 bits, alone or under mpiexec, and can stop and resume.

mpiexec -n 2 python examples/lamb.py --checkpoint run.safetensors --stop-after 500
mpiexec -n 2 python examples/lamb.py --checkpoint run.safetensors

Each rank takes a share of the batch. The weights are held in the chosen type, over float32 master
weights in the optimizer, and the gradients travel in that type too. With --shard, each rank holds
only its share of the weights, the gradients and the optimizer's state.
"""

from pathlib import Path

import corpus
import gpt

import backlit as bl

BATCH, SAVE_EVERY = 24, 250


def make_step(model, optimizer, wire_dtype, target=None, is_sharded=False):
    @bl.jit(target=target, donate_argnums=(0, 1))
    def step(params, state, tokens, labels):
        def scaled_loss(params):
            whole = bl.unshard(params, wire_dtype) if is_sharded else params
            loss = model.loss(whole, tokens, labels)
            return optimizer.scale(loss, state), loss

        grads, loss = bl.grad(scaled_loss, has_aux=True)(params)
        # Every rank sees the same sums, so all of them skip a step that overflowed on any.
        if not is_sharded:
            grads = bl.all_reduce(grads, wire_dtype=wire_dtype)
        return *optimizer.update(params, grads, state), bl.all_reduce(loss)

    return step


def main():
    parser = corpus.parser(__doc__, steps=1000)
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
    parser.add_argument("--shard", action="store_true", help="divide the model among the ranks")
    parser.add_argument("--stop-after", type=corpus.count, metavar="STEP")
    parser.add_argument("--width", type=corpus.count, default=128, help="a multiple of 4")
    parser.add_argument("--length", type=corpus.count, default=128)
    options = parser.parse_args()
    world, text = bl.world(), corpus.Corpus()
    if BATCH % world.size or options.width % 4:
        parser.error(f"the ranks must divide the batch of {BATCH}, and 4 heads the width")

    model = gpt.GPT(len(text.alphabet), width=options.width, length=options.length)
    schedule = bl.optim.warmup_cosine(2e-2, options.steps // 20, options.steps, final=2e-4)
    lamb = bl.optim.LAMB(schedule, beta2=0.99, weight_decay=0.01, decay_mask=gpt.matrices)
    optimizer = bl.optim.LossScale(lamb, interval=200)
    step = make_step(model, optimizer, options.dtype, options.target, options.shard)

    params = bl.tree.map(lambda param: param.astype(options.dtype), model.init(bl.random.key(0)))
    params = bl.broadcast_from_first(params)
    if options.shard:
        params = bl.shard(params)
    state, start = optimizer.init(params), 0
    if options.checkpoint and options.checkpoint.exists():
        saved = bl.load(options.checkpoint)
        layout = lambda tree: {
            path: (x.shape, x.dtype) for path, x in zip(bl.tree.paths(tree), bl.tree.leaves(tree))
        }
        if not isinstance(saved, dict) or layout(saved.get("params")) != layout(params):
            parser.error(
                f"{options.checkpoint} holds a model of another size or type, or differs in --shard"
            )
        params, state, start = saved["params"], saved["state"], int(saved["steps"])
    stop = min(options.steps, options.stop_after or options.steps)
    saves = options.shard or world.rank == 0  # each rank writes its own shares

    def train(number):
        nonlocal params, state
        batch = text.batch(number, BATCH, model.length)
        params, state, loss = step(params, state, *(x[world.rank :: world.size] for x in batch))
        done = number + 1
        if options.checkpoint and saves and (done % SAVE_EVERY == 0 or done == stop):
            bl.save(options.checkpoint, {"params": params, "state": state, "steps": done})
        return loss

    corpus.track(range(start, stop), train, quiet=world.rank > 0)
    if options.shard:
        params = bl.unshard(params)
    if world.rank == 0:
        corpus.report(gpt.held_out_loss(model, params, text, options.target))


if __name__ == "__main__":
    corpus.run(main)
