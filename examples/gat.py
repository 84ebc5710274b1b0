"""Trains a graph attention network (Velickovic et al., 2018) to find a made-up graph's communities.

python examples/gat.py

The scores are written for all pairs of nodes. The compiler computes them for the edges alone.
"""

import argparse
from itertools import pairwise

import numpy as np

import backlit as bl

SLOPE, RATE = 0.2, 0.25


def attend(layer, A, h):
    z = h @ layer["weight"]
    scores = (z @ layer["own"])[:, None] + (z @ layer["other"])[None, :]
    return bl.sparse.softmax(A * bl.where(scores > 0, scores, SLOPE * scores)) @ z


def logits(params, A, features):
    return attend(params[1], A, bl.nn.relu(attend(params[0], A, features)))


def step(params, A, features, labels):
    """`A` has a 1 for each edge."""
    loss = lambda params: bl.nn.cross_entropy(logits(params, A, features), labels)
    value, gradients = bl.value_and_grad(loss)(params)
    return bl.tree.map(lambda p, g: p - RATE * g, params, gradients), value


def init(widths, rng):
    normal = lambda *shape: rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
    pairs = pairwise(widths)
    return [{"weight": normal(m, n), "own": normal(n), "other": normal(n)} for m, n in pairs]


def made_up_graph(nodes, communities, width, rng):
    """Most edges stay inside a community. One node's features say little about which it is in."""
    labels = np.arange(nodes) % communities
    sources = rng.integers(0, nodes, 20 * nodes)
    hops = rng.integers(0, nodes, len(sources)) * np.where(
        rng.random(len(sources)) < 0.7, communities, 1
    )
    edges = np.r_[sources, :nodes], np.r_[(sources + hops) % nodes, :nodes]
    A = bl.sparse.coo((np.ones(len(edges[0]), np.float32), edges), (nodes, nodes))
    features = 2 * np.eye(width)[labels] + rng.normal(0, 1, (nodes, width))
    return bl.sign(A), features.astype(np.float32), labels


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    params, train = init([32, 32, 8], rng), bl.jit(step, donate_argnums=0)
    graph = made_up_graph(20_000, 8, 32, rng)
    for number in range(1, options.steps + 1):
        params, loss = train(params, *graph)
        if number % 20 == 0:
            print(f"step {number}: loss {loss:.4f}")
    A, features, labels = made_up_graph(20_000, 8, 32, rng)
    found = np.argmax(bl.jit(logits)(params, A, features), axis=1)
    print(f"accuracy on another graph: {np.mean(np.asarray(found) == labels):.3f}")


if __name__ == "__main__":
    main()
