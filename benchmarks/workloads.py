"""The workloads: their sizes, their data, and the work that no implementation can avoid."""

from dataclasses import dataclass, replace

import numpy as np

ADAMW = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
LAMB = ADAMW | {"eps": 1e-6}


class Random:
    """Seeded float32 data, the same in each library's process."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def normal(self, *shape, scale=1.0):
        return self.generator.standard_normal(shape, np.float32) * np.float32(scale)

    def labels(self, count, *shape):
        return self.generator.integers(count, size=shape, dtype=np.int32)

    def linear(self, inputs, outputs):
        return self.normal(inputs, outputs, scale=inputs**-0.5), self.normal(outputs, scale=0.02)

    def norm(self, width):
        return 1 + self.normal(width, scale=0.1), self.normal(width, scale=0.1)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """`data()` gives a tree of parameters and a tuple of inputs. A step takes the gradient of
    `loss`, and with `trains` an AdamW step. With `half` the parameters are cast to bfloat16."""

    trains: bool = False
    half: bool = False
    flops = 0  # of the matrix products
    traffic = 0  # the bytes that must move

    @property
    def tolerance(self):
        """How far the libraries' results may differ."""
        return 5e-2 if self.half else 1e-3


@dataclass(frozen=True)
class Mlp(Workload):
    batch: int
    widths: tuple[int, ...]

    def data(self):
        random = Random()
        params = [random.linear(*pair) for pair in zip(self.widths, self.widths[1:])]
        x = random.normal(self.batch, self.widths[0])
        return params, (x, random.labels(self.widths[-1], self.batch))

    def loss(self, nn, params, x, labels):
        for weights in params[:-1]:
            x = nn.gelu(nn.linear(x, *weights))
        return nn.cross_entropy(nn.linear(x, *params[-1]), labels)

    @property
    def flops(self):
        products = [2 * self.batch * a * b for a, b in zip(self.widths, self.widths[1:])]
        return 3 * sum(products) - products[0]


@dataclass(frozen=True)
class Gpt(Workload):
    batch: int
    length: int
    width: int
    heads: int
    layers: int
    vocabulary: int
    checkpoints: bool = False  # round every block

    def data(self, random=None):
        random, width = random or Random(), self.width
        block = lambda: {
            "norm1": random.norm(width),
            "qkv": random.linear(width, 3 * width),
            "out": random.linear(width, width),
            "norm2": random.norm(width),
            "up": random.linear(width, 4 * width),
            "down": random.linear(4 * width, width),
        }
        params = {
            "tokens": random.normal(self.vocabulary, width, scale=0.02),
            "positions": random.normal(self.length, width, scale=0.02),
            "blocks": [block() for _ in range(self.layers)],
            "norm": random.norm(width),
        }
        tokens, labels = random.labels(self.vocabulary, 2, self.batch, self.length)
        return params, (tokens, labels)

    def block(self, nn, p, x):
        qkv = nn.linear(nn.layer_norm(x, *p["norm1"]), *p["qkv"])
        q, k, v = (
            part.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for part in nn.split(qkv, 3)
        )
        x = x + nn.linear(nn.causal_attention(q, k, v).swapaxes(1, 2).reshape(x.shape), *p["out"])
        hidden = nn.gelu(nn.linear(nn.layer_norm(x, *p["norm2"]), *p["up"]))
        return x + nn.linear(hidden, *p["down"])

    def loss(self, nn, params, tokens, labels):
        block = lambda p, x: self.block(nn, p, x)
        x = nn.embedding(tokens, params["tokens"]) + params["positions"][: tokens.shape[1]]
        for p in params["blocks"]:
            x = (nn.checkpoint(block) if self.checkpoints else block)(p, x)
        logits = nn.layer_norm(x, *params["norm"]) @ params["tokens"].T
        return nn.cross_entropy(logits.reshape(-1, self.vocabulary), labels.reshape(-1))

    @property
    def flops(self):
        per_token = self.layers * (12 * self.width + self.length) + self.vocabulary
        return 6 * self.batch * self.length * self.width * per_token  # half of attention is masked


@dataclass(frozen=True)
class Recurrent(Workload):
    cell: str
    length: int
    batch: int
    width: int
    layers: int

    @property
    def gates(self):
        return 3 if self.cell == "gru" else 4

    def data(self):
        random, rows, params = Random(), self.gates * self.width, {}
        for suffix in (f"{side}_l{n}" for n in range(self.layers) for side in ("ih", "hh")):
            params[f"weight_{suffix}"] = random.normal(rows, self.width, scale=self.width**-0.5)
            params[f"bias_{suffix}"] = random.normal(rows, scale=0.02)
            if self.cell == "lnlstm":
                params[f"gain_{suffix}"] = random.norm(rows)[0]
        return params, (random.normal(self.length, self.batch, self.width),)

    def loss(self, nn, params, x):
        y = nn.widen(nn.recurrent(self.cell, params, x))
        return (y * y).mean()

    @property
    def flops(self):
        product = 2 * self.length * self.batch * self.gates * self.width**2
        return product * (6 * self.layers - 1)


@dataclass(frozen=True)
class Rows(Workload):
    rows: int
    columns: int

    def data(self):
        random = Random()
        x, t = (random.normal(self.rows, self.columns) for _ in range(2))
        return (x, *random.norm(self.columns)), (t,)

    def loss(self, nn, params, t):
        return (nn.softmax(nn.gelu(nn.layer_norm(*params))) * t).sum()

    @property
    def traffic(self):
        return 3 * 4 * self.rows * self.columns  # x, t and the gradient of x


@dataclass(frozen=True)
class Lamb(Workload):
    """One LAMB update. The one input is the tree of gradients."""

    layers: int
    width: int
    wide: int
    tolerance = 1e-5  # its result is a weight, which a step changes by a thousandth

    @property
    def shapes(self):
        n, wide = self.width, self.wide
        return self.layers * (9 * [(n,)] + [(wide,)] + 4 * [(n, n)] + 2 * [(n, wide)])

    def data(self):
        random = Random()
        params, grads = ([random.normal(*shape) for shape in self.shapes] for _ in range(2))
        return params, (grads,)

    @property
    def traffic(self):
        return 7 * 4 * sum(int(np.prod(shape)) for shape in self.shapes)  # w, g, m, v; w, m, v


@dataclass(frozen=True)
class Matmul(Workload):
    """(m x k) times (k x n). `layout` has a "t" for each operand that is stored transposed."""

    m: int
    n: int
    k: int
    layout: str = "nn"
    batch: tuple[int, ...] = ()

    def data(self):
        random = Random()
        a, b = (
            random.normal(*self.batch, *(shape[::-1] if stored == "t" else shape))
            for shape, stored in zip([(self.m, self.k), (self.k, self.n)], self.layout)
        )
        return (), (a, b)

    def product(self, a, b):
        return (a.mT if self.layout[0] == "t" else a) @ (b.mT if self.layout[1] == "t" else b)

    @property
    def flops(self):
        return 2 * int(np.prod((*self.batch, self.m, self.n, self.k)))


def _sizes(mlp, gpt, recurrent, rows, lamb, half=False):
    return {
        "mlp": Mlp(*mlp, trains=True, half=half),
        "gpt": Gpt(*gpt, trains=True, half=half),
        **{cell: Recurrent(cell, *recurrent, half=half) for cell in ("lstm", "gru", "lnlstm")},
        "rows": Rows(*rows),
        "lamb": Lamb(*lamb),
    }


# fmt: off
SIZES = {
    "standard": _sizes((256, (784, 1024, 1024, 10)), (8, 256, 256, 4, 4, 4096),
                       (100, 32, 256, 2), (8192, 1024), (12, 768, 3072)),
    "odd": _sizes((255, (785, 1023, 1025, 11)), (7, 257, 255, 5, 5, 4099),
                  (101, 33, 255, 3), (8191, 1023), (11, 767, 3073)),
    "tiny": _sizes((5, (7, 19, 9, 3)), (2, 9, 12, 3, 1, 11), (4, 3, 5, 2), (6, 21), (1, 5, 7)),
    "gpu": _sizes((8192, (4096, 8192, 8192, 1024)), (32, 1024, 1024, 16, 4, 32768),
                  (100, 256, 1024, 2), (131072, 1024), (24, 1024, 4096), half=True),
}
# fmt: on
SIZES["bf16"] = {name: replace(SIZES["standard"][name], half=True) for name in ("mlp", "gpt")}
SIZES["gpu"]["gpt2"] = Gpt(16, 1024, 768, 12, 12, 50257, trains=True, half=True)


def deep(sizes):
    """The GPT whose memory is measured."""
    gpt = SIZES[sizes]["gpt"]
    return replace(gpt, length=2 * gpt.length, layers=3 * gpt.layers, trains=False)


SQUARES = {f"1024 cubed, {t}": Matmul(1024, 1024, 1024, t) for t in ("nn", "nt", "tn", "tt")}
SWEEP = {
    "MLP first layer": Matmul(256, 1024, 784),
    "MLP hidden, input gradient": Matmul(256, 1024, 1024, "nt"),
    "MLP hidden, weight gradient": Matmul(1024, 1024, 256, "tn"),
    "MLP classifier": Matmul(256, 10, 1024),
    "MLP classifier, weight gradient": Matmul(1024, 10, 256, "tn"),
    "GPT-2 qkv": Matmul(1024, 2304, 768),
    "GPT-2 attention output": Matmul(1024, 768, 768),
    "GPT-2 up": Matmul(1024, 3072, 768),
    "GPT-2 down": Matmul(1024, 768, 3072),
    "GPT-2 up, weight gradient": Matmul(768, 3072, 1024, "tn"),
    "GPT-2 logits": Matmul(128, 50257, 768, "nt"),
    "GPT-2 logits, input gradient": Matmul(128, 768, 50257),
    "GPT-2 scores": Matmul(512, 512, 64, "nt", (12,)),
    "GPT-2 weighted values": Matmul(512, 64, 512, "nn", (12,)),
    "GPT-2 decoding, up": Matmul(1, 3072, 768, "nt"),
    "GPT-2 decoding 8, down": Matmul(8, 768, 3072, "nt"),
    "BERT scores": Matmul(128, 128, 64, "nt", (96,)),
    "BERT pooler": Matmul(32, 768, 768, "nt"),
    "ViT-B up": Matmul(197, 3072, 768, "nt"),
    "ViT-B scores": Matmul(197, 197, 64, "nt", (12,)),
    "Llama 7B decoding 16": Matmul(16, 4096, 4096, "nt"),
    "LoRA down": Matmul(2048, 16, 1024, "nt"),
    "LoRA up": Matmul(2048, 1024, 16, "nt"),
    "LSTM step": Matmul(32, 1024, 256, "nt"),
    "LSTM step, backward": Matmul(32, 256, 1024),
    "LSTM weight gradient": Matmul(1024, 256, 3200, "tn"),
    "ResNet stem": Matmul(64, 12544, 147),
    "ResNet first stage": Matmul(64, 3136, 576),
    "ResNet last stage": Matmul(512, 49, 4608),
    "ResNet classifier": Matmul(32, 1000, 2048, "nt"),
}


def find(name, sizes="standard"):
    if name in ("deep", "deep, checkpoints"):
        return replace(deep(sizes), checkpoints=name != "deep")
    return (SIZES[sizes] | SQUARES | SWEEP)[name]
