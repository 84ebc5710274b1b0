"""The workloads in JAX, at its best: donated buffers, and input projections outside the scan.

The variant "nn" uses `jax.nn.dot_product_attention`, and "plain" writes attention out.
"""

import functional
import jax
import jax.numpy as jnp
import numpy as np
from plain import PlainLayers, PlainOptimizer
from workloads import ADAMW, LAMB


class Layers(PlainLayers):
    sigmoid = staticmethod(jax.nn.sigmoid)
    gelu = staticmethod(jax.nn.gelu)
    softmax = staticmethod(jax.nn.softmax)

    def cross_entropy(self, logits, labels):
        logits = self.widen(logits)
        picked = jnp.take_along_axis(logits, labels[:, None], axis=-1)[:, 0]
        return (jax.nn.logsumexp(logits, axis=-1) - picked).mean()

    def sweep(self, kind, p, state, xs):
        step = lambda state, from_x: self.cell(kind, p, state, from_x)
        return self.scan(step, state, self.project(p, "ih", xs))[1]


class FusedAttention(Layers):
    def causal_attention(self, q, k, v):
        kernel = "cudnn" if jax.default_backend() == "gpu" and q.dtype == jnp.bfloat16 else None
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        return y.swapaxes(1, 2)


def build(workload, variant, device):
    jax.config.update("jax_platforms", device)  # so that a missing GPU is an error
    nn = (Layers if variant == "plain" else FusedAttention)(jnp, jax.lax.scan, jax.checkpoint)
    optimizer = lambda trust: PlainOptimizer(jnp, jax.tree, trust, **(LAMB if trust else ADAMW))
    jit = lambda function, donated: jax.jit(function, donate_argnums=donated)
    put = lambda tree: jax.tree.map(jnp.array, tree)
    return functional.build(jax, nn, optimizer, workload, jit, put)


wait = jax.block_until_ready


def to_numpy(result):
    return [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(result)]
