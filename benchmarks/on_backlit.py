"""The workloads in backlit: through `bl.nn` and `bl.optim` ("nn"), and in "plain" array code.

step = build(workloads.find("gpt"), "plain")
step()                                            # one step
step.function.compile(*step.arguments).stats      # its Executable
"""

import functional
import numpy as np
from plain import PlainLayers, PlainOptimizer
from workloads import ADAMW, LAMB

import backlit as bl


class Layers(PlainLayers):
    embedding = staticmethod(bl.nn.embedding)
    sigmoid = staticmethod(bl.nn.sigmoid)
    layer_norm = staticmethod(bl.nn.layer_norm)
    softmax = staticmethod(bl.nn.softmax)
    cross_entropy = staticmethod(bl.nn.cross_entropy)

    def gelu(self, x):
        return bl.nn.gelu(x, approximate="tanh")

    def causal_attention(self, q, k, v):
        return bl.nn.attention(q, k, v, causal=True)

    def recurrent(self, kind, params, x):
        if kind == "lnlstm":
            return super().recurrent(kind, params, x)
        return getattr(bl.nn, kind)(params, x)[0]


def build(workload, variant="nn", device="cpu", memory_budget=None):
    def optimizer(trust):
        options = LAMB if trust else ADAMW
        if variant == "plain":
            return PlainOptimizer(bl, bl.tree, trust, **options)
        return (bl.optim.LAMB if trust else bl.optim.AdamW)(**options)

    def jit(function, donated):
        return bl.jit(function, target=device, donate_argnums=donated, memory_budget=memory_budget)

    nn = (PlainLayers if variant == "plain" else Layers)(bl, bl.scan, bl.checkpoint)
    return functional.build(bl, nn, optimizer, workload, jit, lambda t: bl.device_put(t, device))


def wait(result):
    bl.tree.leaves(result)[0].block_until_ready()  # a call's results are ready together


def to_numpy(result):
    return [np.asarray(leaf, np.float64) for leaf in bl.tree.leaves(result)]


def working_bytes(step):
    return step.function.compile(*step.arguments).stats.arena_bytes
