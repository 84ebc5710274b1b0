"""Layers and optimizers in plain array code, as a user would write them for JAX or backlit."""

import math


class PlainLayers:
    """`xp` is the array namespace."""

    def __init__(self, xp, scan, checkpoint):
        self.xp, self.scan, self.checkpoint = xp, scan, checkpoint

    def widen(self, x):
        return x.astype(self.xp.float32)

    def split(self, x, parts):
        return self.xp.split(x, parts, axis=-1)

    def linear(self, x, weight, bias):
        return x @ weight + bias

    def embedding(self, indices, weight):
        return weight[indices]

    def sigmoid(self, x):
        return 1 / (1 + self.xp.exp(-x))

    def gelu(self, x):
        return 0.5 * x * (1 + self.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    def layer_norm(self, x, weight, bias):
        centered = self.widen(x) - self.widen(x).mean(axis=-1, keepdims=True)
        deviation = self.xp.sqrt((centered * centered).mean(axis=-1, keepdims=True) + 1e-5)
        return (centered / deviation * weight + bias).astype(x.dtype)

    def softmax(self, x):
        exps = self.xp.exp(x - x.max(axis=-1, keepdims=True))
        return exps / exps.sum(axis=-1, keepdims=True)

    def cross_entropy(self, logits, labels):
        xp, logits = self.xp, self.widen(logits)
        shifted = logits - logits.max(axis=-1, keepdims=True)
        log_probs = shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
        return -xp.take_along_axis(log_probs, labels[:, None], axis=-1).mean()

    def causal_attention(self, q, k, v):
        xp, length = self.xp, q.shape[-2]
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        visible = xp.arange(length)[:, None] >= xp.arange(length)
        return self.softmax(xp.where(visible, scores, -math.inf)) @ v

    def project(self, p, side, x):
        """The input's ("ih") or the state's ("hh") share of a cell's gates."""
        y = x @ p[f"weight_{side}"].T
        if f"gain_{side}" in p:
            return self.layer_norm(y, p[f"gain_{side}"], p[f"bias_{side}"])
        return y + p[f"bias_{side}"]

    def cell(self, kind, p, state, from_x):
        tanh, sigmoid = self.xp.tanh, self.sigmoid
        from_h = self.project(p, "hh", state[0])
        if kind == "gru":
            (xr, xz, xn), (hr, hz, hn) = self.split(from_x, 3), self.split(from_h, 3)
            z = sigmoid(xz + hz)
            h = (1 - z) * tanh(xn + sigmoid(xr + hr) * hn) + z * state[0]
            return (h,), h
        i, f, g, o = self.split(from_x + from_h, 4)
        c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
        return (h, c), h

    def sweep(self, kind, p, state, xs):
        step = lambda state, x: self.cell(kind, p, state, self.project(p, "ih", x))
        return self.scan(step, state, xs)[1]

    def recurrent(self, kind, params, x):
        layers = {}
        for key, value in params.items():
            name, layer = key.rsplit("_l", 1)
            layers.setdefault(int(layer), {})[name] = value
        for layer in sorted(layers):
            state = (self.xp.zeros_like(x[0]),) * (1 if kind == "gru" else 2)
            x = self.sweep(kind, layers[layer], state, x)
        return x


class PlainOptimizer:
    """AdamW, or LAMB with `trust`, one tensor at a time. `tree` has `map`."""

    def __init__(self, xp, tree, trust, lr, beta1, beta2, eps, weight_decay):
        self.xp, self.map, self.trust = xp, tree.map, trust
        self.lr, self.betas, self.eps, self.weight_decay = lr, (beta1, beta2), eps, weight_decay

    def init(self, params):
        zeros = lambda: self.map(self.xp.zeros_like, params)
        return self.xp.zeros((), self.xp.float32), zeros(), zeros()

    def update(self, params, grads, state):
        xp, (beta1, beta2), step = self.xp, self.betas, state[0] + 1
        m = self.map(lambda m, g: beta1 * m + (1 - beta1) * g, state[1], grads)
        v = self.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, state[2], grads)
        first, second = 1 / (1 - beta1**step), 1 / (1 - beta2**step)

        def move(w, m, v):
            u = m * first / (xp.sqrt(v * second) + self.eps) + self.weight_decay * w
            if not self.trust:
                return w - self.lr * u
            r1, r2 = xp.sqrt((w * w).sum()), xp.sqrt((u * u).sum())
            return w - self.lr * xp.where((r1 == 0) | (r2 == 0), 1, r1 / r2) * u

        return self.map(move, params, m, v), (step, m, v)
