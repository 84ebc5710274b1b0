"""Trains a character-level LSTM on Python's reference manual, with truncated backpropagation.

The text is cut into parallel streams. Each step reads the next stretch of every stream, starting
from the state that the last step left; the gradient stops there.
"""

import corpus
import numpy as np

import backlit as bl

BATCH, LENGTH = 32, 50


def init(key, vocabulary, embedding=64, hidden=256, layers=1):
    keys = bl.random.split(key, 3)
    return {
        "embedding": bl.nn.init.embedding(keys[0], vocabulary, embedding),
        "lstm": bl.nn.init.lstm(keys[1], embedding, hidden, layers),
        "head": bl.nn.init.linear(keys[2], hidden, vocabulary),
    }


def zero_memory(params, batch):
    """The LSTM's state at the start of a text."""
    layers = sum(key.startswith("weight_hh") for key in params["lstm"])
    shape = layers, batch, params["head"]["weight"].shape[1]
    return bl.zeros(shape), bl.zeros(shape)


def logits(params, memory, tokens):
    """`tokens` is (time, batch)."""
    x = bl.nn.embedding(tokens, **params["embedding"])
    output, memory = bl.nn.lstm(params["lstm"], x, memory)
    return output @ params["head"]["weight"].T + params["head"]["bias"], memory


def loss(params, memory, tokens, labels):
    scores, memory = logits(params, memory, tokens)
    return bl.nn.cross_entropy(scores, labels), memory


def stretch(tokens, step, batch=BATCH, length=LENGTH):
    """The inputs and labels of a step, each (time, batch). A stream that ends starts again."""
    starts = np.arange(batch) * (len(tokens) // batch) + step * length
    window = tokens[(starts + np.arange(length + 1)[:, None]) % len(tokens)]
    return window[:-1], window[1:]


def make_step(optimizer, target=None):
    @bl.jit(target=target, donate_argnums=(0, 1, 2))
    def step(params, state, memory, tokens, labels):
        gradient = bl.value_and_grad(loss, has_aux=True)
        (value, memory), grads = gradient(params, memory, tokens, labels)
        params, state = optimizer.update(params, bl.optim.clip_by_global_norm(grads, 1.0), state)
        return params, state, memory, value

    return step


def held_out_loss(params, text, target=None):
    evaluate, memory, values = bl.jit(loss, target=target), zero_memory(params, BATCH), []
    for number in range(len(text.held_out) // (BATCH * LENGTH)):
        value, memory = evaluate(params, memory, *stretch(text.held_out, number))
        values.append(float(value))
    return np.mean(values)


def write(params, text, count, target=None):
    """The whole sampling loop is one compiled `scan`."""

    @bl.jit(target=target)
    def sample(params, first, key):
        def draw(carry, key):
            scores, memory = logits(params, *carry)
            token = bl.random.categorical(key, scores / 0.7).astype(bl.int32)
            return (memory, token), token[0, 0]

        return bl.scan(draw, (zero_memory(params, 1), first), bl.random.split(key, count))[1]

    return text.decode(sample(params, text.encode("\n")[None], bl.random.key(1)).tolist())


def main():
    options = corpus.parser(__doc__, steps=1500).parse_args()
    text = corpus.Corpus()
    params = init(bl.random.key(0), len(text.alphabet))
    optimizer = bl.optim.Adam(bl.optim.warmup_cosine(8e-3, 0, options.steps, final=2e-4))
    state, memory = optimizer.init(params), zero_memory(params, BATCH)
    step = make_step(optimizer, options.target)

    def train(number):
        nonlocal params, state, memory
        params, state, memory, value = step(params, state, memory, *stretch(text.train, number))
        return value

    corpus.track(range(options.steps), train)
    value = held_out_loss(params, text, options.target)
    corpus.report(value, write(params, text, 500, options.target))


if __name__ == "__main__":
    corpus.run(main)
