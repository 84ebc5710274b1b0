"""The cases of `ops.py`. A family is a function from a `Draw` to a function and its arguments."""

import math
import random
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

VARIANTS = 4
"""Of each family. Every second one has gradients, and one of them is in 16 bits."""
WIDTHS = [3, 10, 17, 64, 100, 197, 384, 768, 1000, 4096, 32000]
IMAGES = [(3, 224), (16, 112), (32, 57), (64, 56), (96, 28), (256, 14), (512, 7)]
"""Channels and side."""


class Draw(random.Random):
    """Makes the tensors of one case, and notes what it has drawn."""

    def start(self, dtype, has_gradients):
        self.dtype, self.has_gradients, self.notes = dtype, has_gradients, []
        self.elements = self.choice([300_000, 600_000, 1_200_000])
        torch.manual_seed(self.getrandbits(32))
        return self

    def pick(self, name, choices):
        self.notes.append(f"{name}={(value := self.choice(choices))}")
        return value

    def tensor(self, *shape, order=None):
        """Its axes lie in memory in `order`."""
        x = torch.empty_permuted(shape, order or [*range(len(shape))], dtype=self.dtype).normal_()
        layout = f" in order {''.join(map(str, order))}" if order else ""
        self.notes.append("x".join(map(str, shape)) + layout)
        return x.requires_grad_(self.has_gradients)

    def like(self, x):
        return torch.randn_like(x).requires_grad_(self.has_gradients)

    def vector(self, length):
        return self.like(torch.empty(length, dtype=self.dtype))

    def matrix(self, widths=WIDTHS):
        width = self.choice(widths)
        return self.tensor(self.elements // width, width, order=self.choice([None] * 4 + [(1, 0)]))

    def image(self, share=1):
        channels, side = self.choice(IMAGES)
        batch = max(2, round(share * self.elements / (channels * side * side)))
        return self.tensor(
            batch, channels, side, side, order=self.choice([None, None, (0, 2, 3, 1)])
        )

    def heads(self):
        length, heads, width = self.choice([(128, 12, 64), (197, 6, 64), (512, 4, 32), (49, 8, 24)])
        return self.tensor(max(1, self.elements // (length * heads * width)), length, heads, width)


def on(source, function, **options):
    """A family of one tensor. Each option has a list of values to draw from."""

    def family(draw):
        x = source(draw)
        return partial(function, **{key: draw.pick(key, options[key]) for key in options}), x

    return family


def of_two(source, function):
    return lambda draw: (function, x := source(draw), draw.like(x))


def with_vectors(source, axis, function, count=2):
    return lambda d: (function, x := source(d), *(d.vector(x.shape[axis]) for _ in range(count)))


def with_labels(source, function):
    def family(draw):
        x = source(draw)
        return function, x, torch.randint(x.shape[1], (len(x), *x.shape[2:]))

    return family


def with_index(function):
    """`function(x, axis, index)`, with an index for each element."""

    def family(draw):
        x, axis = draw.matrix(), draw.pick("dim", [0, 1])
        return (lambda x, i: function(x, axis, i)), x, torch.randint(x.shape[axis], x.shape)

    return family


def with_rows(function):
    """`function(x, axis, index)`, with an index for each row or column."""

    def family(draw):
        x, axis = draw.matrix(), draw.pick("dim", [0, 0, 1])
        return (lambda x, i: function(x, axis, i)), x, torch.randint(n := x.shape[axis], (n,))

    return family


def lookup(function):
    def family(draw):
        width = draw.choice([16, 64, 384, 768])
        table = draw.tensor(draw.choice([100, 4000, 3_000_000 // width]), width)
        return function, torch.randint(len(table), (draw.elements // width // 16, 16)), table

    return family


def linear(function):
    def family(draw):
        rows = draw.choice([1, 4, 50, 256, 1001])
        inner, width = (draw.choice([10, 200, 384, 768, 1024]) for _ in range(2))
        return function, draw.tensor(rows, inner), draw.tensor(width, inner), draw.vector(width)

    return family


def convolution(is_depthwise):
    def family(draw):
        x, size, stride = draw.image(0.25), draw.choice([1, 3, 3, 5]), draw.pick("stride", [1, 2])
        groups = x.shape[1] if is_depthwise else 1
        w = draw.tensor(x.shape[1] if is_depthwise else 32, x.shape[1] // groups, size, size)
        return partial(F.conv2d, stride=stride, padding=size // 2, groups=groups), x, w

    return family


def warp(draw):
    x = draw.image(0.5)
    grid = draw.like(torch.empty(len(x), *x.shape[2:], 2, dtype=x.dtype))
    return (
        (lambda x, grid: F.grid_sample(x.float(), grid.float().tanh(), align_corners=False)),
        x,
        grid,
    )


def rotary(x):
    angles = torch.arange(x.shape[1])[:, None, None] * 0.9 ** torch.arange(x.shape[-1])
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


def windows(x):
    n, c, h, w = (x := x[..., : x.shape[2] // 7 * 7, : x.shape[3] // 7 * 7]).shape
    return x.reshape(n, c, h // 7, 7, w // 7, 7).permute(0, 2, 4, 3, 5, 1).contiguous()


def attend(q, k):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, k)), is_causal=True)


matrix, image, heads, AXES = Draw.matrix, Draw.image, Draw.heads, [0, 1, 1]
FAMILIES = {
    # Elementwise work
    "add": of_two(matrix, torch.add),
    "bias_relu": with_vectors(matrix, 1, lambda x, b: (x + b).relu(), 1),
    "channel_scale": with_vectors(image, 1, lambda x, w: x * w[:, None, None], 1),
    "gelu": on(matrix, F.gelu, approximate=["none", "tanh"]),
    "swiglu": on(
        partial(matrix, widths=[10, 64, 768, 4096]),
        lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    ),
    "softplus": on(matrix, F.softplus),
    "sin": on(matrix, torch.sin),
    "pow": on(matrix, lambda x, p: x.abs() ** p, p=[1.5, 2, 2.4]),
    "lgamma": on(matrix, lambda x: (x.abs() + 0.5).lgamma()),
    "where": of_two(matrix, lambda x, y: torch.where(x > y, x, y * 2)),
    "cast": on(
        matrix, lambda x: x.to(torch.float16 if x.dtype == torch.float32 else torch.float32)
    ),
    "dropout": on(matrix, F.dropout, p=[0.1]),
    "rotary": on(heads, rotary),
    # Reductions
    "sum": on(matrix, torch.sum, dim=[0, 1, (0, 1)]),
    "mean_image": on(image, torch.mean, dim=[(2, 3), 1, (0, 2, 3), 0]),
    "amax": on(matrix, torch.amax, dim=AXES),
    "max_index": on(matrix, torch.max, dim=AXES),
    "var": on(matrix, torch.var, dim=AXES),
    "vector_norm": on(matrix, F.normalize, dim=AXES),
    "logsumexp": on(matrix, torch.logsumexp, dim=AXES),
    "cumsum": on(matrix, torch.cumsum, dim=AXES),
    "softmax": on(matrix, torch.softmax, dim=AXES),
    "log_softmax": on(image, torch.log_softmax, dim=[1, 3]),
    "layer_norm": with_vectors(matrix, 1, lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "rms_norm": with_vectors(matrix, 1, lambda x, w: F.rms_norm(x, w.shape, w), 1),
    "group_norm": with_vectors(
        image, 1, lambda x, w, b: F.group_norm(x, math.gcd(len(w), 8), w, b)
    ),
    "instance_norm": on(image, F.instance_norm),
    "batch_norm": with_vectors(image, 1, lambda x, w, b: F.batch_norm(x, None, None, w, b, True)),
    "squeeze_excite": on(image, lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    # Losses
    "cross_entropy": with_labels(matrix, F.cross_entropy),
    "cross_entropy_image": with_labels(image, partial(F.cross_entropy, label_smoothing=0.1)),
    "mse": of_two(matrix, F.mse_loss),
    "binary_cross_entropy": of_two(matrix, F.binary_cross_entropy_with_logits),
    "cosine": of_two(matrix, F.cosine_similarity),
    # Movement
    "transpose": on(matrix, lambda x: x.t().clone(memory_format=torch.contiguous_format)),
    "split_heads": on(
        heads, lambda x, order: x.permute(order).contiguous(), order=[(0, 2, 1, 3), (0, 2, 3, 1)]
    ),
    "windows": on(image, windows),
    "cat": on(matrix, lambda x, dim: torch.cat([x, x * 2], dim), dim=AXES),
    "stack": on(matrix, lambda x, dim: torch.stack([x, -x], dim), dim=[0, 1, 2]),
    "strided_slice": on(image, lambda x: x[..., ::2, 1::2] * 2),
    "pad": on(image, partial(F.pad, pad=(1, 2, 1, 2)), mode=["constant", "reflect", "replicate"]),
    "roll": on(image, partial(torch.roll, shifts=(3, 3)), dims=[(2, 3), (1, 2)]),
    "flip": on(image, torch.flip, dims=[(3,), (1,), (2, 3)]),
    "repeat": on(heads, partial(torch.repeat_interleave, repeats=2), dim=[2, 3]),
    "pixel_shuffle": on(
        image, lambda x: F.pixel_shuffle(torch.cat([x] * 4, 1)[:, : max(x.shape[1], 4)], 2)
    ),
    "unfold": on(partial(image, share=0.25), partial(F.unfold, kernel_size=3), stride=[1, 2]),
    "triu": on(matrix, torch.triu),
    # Gathers and scatters
    "embedding": lookup(F.embedding),
    "embedding_bag": lookup(F.embedding_bag),
    "index_select": with_rows(torch.index_select),
    "index_add": with_rows(lambda x, axis, i: torch.zeros_like(x).index_add(axis, i, x)),
    "gather": with_index(torch.gather),
    "scatter_add": with_index(lambda x, axis, i: torch.zeros_like(x).scatter_add(axis, i, x)),
    "scatter_max": with_index(lambda x, axis, i: x.scatter_reduce(axis, i, x * 2, "amax")),
    "masked_fill": on(matrix, lambda x: x.masked_fill(x < 0, -1e4).softmax(-1)),
    "topk": on(partial(matrix, widths=WIDTHS[1:]), torch.topk, k=[1, 2, 8]),
    "sort": on(matrix, partial(torch.sort, stable=True), dim=[1]),
    # Images
    "nearest": on(partial(image, share=0.25), F.interpolate, scale_factor=[2, 2, 1.5]),
    "bilinear": on(
        partial(image, share=0.25),
        partial(F.interpolate, mode="bilinear"),
        scale_factor=[2, 0.7, 2],
    ),
    "grid_sample": warp,
    "max_pool": on(image, partial(F.max_pool2d, stride=2), kernel_size=[2, 3]),
    "avg_pool": on(image, partial(F.avg_pool2d, stride=2), kernel_size=[2, 3]),
    "adaptive_pool": on(image, F.adaptive_avg_pool2d, output_size=[1, 3, 7]),
    "conv": convolution(False),
    "depthwise": convolution(True),
    # Products
    "linear": linear(F.linear),
    "linear_gelu": linear(lambda x, w, b: F.gelu(F.linear(x, w / 16, b))),
    "attention": of_two(heads, attend),
}


def _one_row(x, w, b, v, c):
    return x + (F.gelu(F.layer_norm(x, (768,)) @ w + b) @ v + c)


def _fixed(function, *shapes):
    return lambda draw: (function, *(draw.tensor(*shape) for shape in shapes))


def _integers(function, high, *shapes, dtype=torch.int64):
    return lambda _: (function, *(torch.randint(high, shape, dtype=dtype) for shape in shapes))


_CONVOLUTION = _fixed(partial(F.conv2d, padding=1), (2, 32, 28, 28), (32, 32, 3, 3))
CLIFFS = {
    "conv_bf16": (_CONVOLUTION, torch.bfloat16),
    "conv_f16": (_CONVOLUTION, torch.float16),
    "huge_window": (
        _fixed(partial(F.avg_pool2d, kernel_size=1280, ceil_mode=True), (8, 1280, 5, 5)),
    ),
    "one_row": (_fixed(_one_row, (1, 768), (768, 3072), (3072,), (3072, 768), (768,)),),
    "top_50": (_fixed(partial(torch.topk, k=50), (8, 50257)),),
    "sort": (_fixed(partial(torch.sort, stable=True), (1_000_000,)),),
    "isin": (_integers(torch.isin, 10**6, (100_000,), (20_000,)),),
    "int8_matmul": (_integers(torch.mm, 100, (512, 512), (512, 512), dtype=torch.int8),),
    "depthwise_7": (
        _fixed(partial(F.conv2d, padding=3, groups=384), (8, 384, 14, 14), (384, 1, 7, 7)),
    ),
    "conv1d": (_fixed(partial(F.conv1d, stride=5), (2, 1, 16000), (512, 1, 10)),),
    "max_pool_13": (
        _fixed(partial(F.max_pool2d, kernel_size=13, stride=1, padding=6), (2, 128, 20, 20)),
        torch.float32,
        True,
    ),
}
"""Inputs that once were many times slower than in PyTorch."""


@dataclass(frozen=True)
class Case:
    name: str
    seed: int
    family: object
    dtype: torch.dtype = torch.float32
    has_gradients: bool = False

    @property
    def is_determined(self):
        """Not so with random numbers, nor with the order of ties, of which 16 bits have many."""
        has_ties = self.name.startswith("topk") and self.dtype != torch.float32
        return not (has_ties or self.name.startswith("dropout"))

    @property
    def tolerance(self):
        """Loose: it is to show that the same thing is timed. `make torch-ops` tests the numbers."""
        return 1e-3 if self.dtype == torch.float32 else 0.1

    def make(self):
        """The function, its arguments and a description. Each call gives the same."""
        draw = Draw(f"{self.name} {self.seed}").start(self.dtype, self.has_gradients)
        function, *args = self.family(draw)
        kind = [str(self.dtype).removeprefix("torch."), *["grad"] * self.has_gradients]
        return function, args, " ".join([*kind, *draw.notes])


def cases(seed):
    for name, family in FAMILIES.items():
        rng = random.Random(f"{name} {seed}")
        narrow = rng.randrange(VARIANTS), rng.choice([torch.bfloat16] * 3 + [torch.float16])
        for number in range(VARIANTS):
            dtype = narrow[1] if number == narrow[0] else torch.float32
            yield Case(f"{name}.{number}", seed, family, dtype, bool(number % 2))
    for number, name in enumerate(["call.0", "call.1"]):  # the fixed cost, with no work
        yield Case(name, seed, _fixed(torch.add, (8,), (8,)), has_gradients=bool(number))
    for name, settings in CLIFFS.items():
        yield Case(f"cliff.{name}", seed, *settings)
