"""A function for each gradient rule, written with backlit and with PyTorch, and its f64 inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from staging import normal

import backlit as bl
from backlit.dialects import ten
from backlit.frontend.tracing import Tracer, builder, value_of


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    inputs: tuple


CASES: dict[str, Case] = {}


def case(name, ours, theirs, *inputs):
    """An input is an array, or the shape of a random one."""
    arrays = [normal(*x, seed=n) if isinstance(x, tuple) else x for n, x in enumerate(inputs)]
    CASES[name] = Case(ours, theirs, tuple(arrays))


def emit(make, *arrays):
    """The op that `make` builds from the arrays' values, where no array function gives it."""
    values = [value_of(x) for x in arrays]
    return Tracer(builder().value(make(*values)))


def elementwise(mnemonic):
    return lambda *xs: emit(ten.ELEMENTWISE[mnemonic], *xs)


POSITIVE = np.abs(normal(7, seed=9)) + 0.3
for name in ["neg", "abs", "sign", "floor", "ceil", "trunc", "round", "exp", "expm1"]:
    case(name, elementwise(name), getattr(torch, name), (7,))
for name in ["sin", "cos", "tan", "tanh", "sigmoid", "erf", "erfc"]:
    case(name, elementwise(name), getattr(torch, name), (7,))
for name in ["sqrt", "rsqrt", "log", "log1p"]:
    case(name, elementwise(name), getattr(torch, name), POSITIVE)
for name in ["add", "sub", "mul", "div", "atan2"]:
    case(name, elementwise(name), getattr(torch, name), (7,), (7,))
case("cbrt", elementwise("cbrt"), lambda x: x.sign() * x.abs() ** (1 / 3), (7,))
case("rem", elementwise("rem"), torch.fmod, 3 * normal(7), (7,))
case("pow", elementwise("pow"), torch.pow, POSITIVE, (7,))
case("max", elementwise("max"), torch.maximum, (7,), (7,))
case("min", elementwise("min"), torch.minimum, (7,), (7,))
case("chain", elementwise("chain"), torch.mul, (7,), (7,))
case("select", lambda x, y: bl.where(x > 0, x, y), lambda x, y: x.where(x > 0, y), (7,), (7,))
for name in ("cast", "bitcast"):
    same_type = lambda x, op=ten.ELEMENTWISE[name]: op(x, dtype=ten.elementwise.dtype_of(x))
    case(name, lambda x, make=same_type: emit(make, x), torch.clone, (7,))

case("broadcast", lambda x: bl.broadcast_to(x, (2, 3, 4)), lambda x: x.expand(2, 3, 4), (3, 1))
case("reshape", lambda x: bl.reshape(x, (4, 3)), lambda x: x.reshape(4, 3), (2, 6))
case("permute", lambda x: bl.permute_dims(x, (1, 2, 0)), lambda x: x.permute(1, 2, 0), (2, 3, 4))
case("reverse", lambda x: bl.flip(x, axis=1), lambda x: x.flip(1), (2, 3))
case("concat", lambda *xs: bl.concat(xs, axis=1), lambda *xs: torch.cat(xs, 1), (2, 3), (2, 2))
case("barrier", lambda x: emit(lambda v: ten.BarrierOp([v], 0), x), torch.clone, (7,))
case("all_reduce", lambda x: emit(lambda v: ten.AllReduceOp(v, "mean"), x), torch.clone, (7,))
case("all_gather", lambda x: bl.unshard(bl.shard(x)), torch.clone, (7,))
case(
    "reduce_scatter",
    lambda x: emit(lambda v: ten.ReduceScatterOp(v, "mean", 1), x),
    torch.clone,
    (7,),
)
case("all_reduce_max", lambda x: emit(lambda v: ten.AllReduceOp(v, "max"), x), torch.clone, (7,))
for name, fn in {
    "slice": lambda x: x[1:, 1::3],
    "slices_apart": lambda x: x[:, :2] * x[:, 5:7] + x[:, 2:4] * x[:, :2],
    "slices_overlapping": lambda x: x[:, :4] * x[:, 2:6] + x[0, 4:],
}.items():
    case(name, fn, fn, (3, 8))


def torch_pad(x, value):
    padded = value.expand(4, 7).clone()
    padded[1:3, 0:5:2] = x
    return padded


pad = lambda x, value: ten.PadOp(x, value, [1, 0], [1, 2], [0, 1])
case("pad", lambda *xs: emit(pad, *xs), torch_pad, (2, 3), ())

WITH_ZEROS = normal(3, 5) * np.array([[1, 1, 1, 1, 1], [1, 0, 1, 1, 1], [1, 1, 0, 1, 0]])
case("sum", lambda x: bl.sum(x, axis=(0, 2)), lambda x: x.sum((0, 2)), (2, 3, 4))
case("prod", lambda x: bl.prod(x, axis=(0, 2)), lambda x: x.prod(2).prod(0), (2, 3, 2))
case("prod_zeros", lambda x: bl.prod(x, axis=1), lambda x: x.prod(1), WITH_ZEROS)
case("amax", lambda x: bl.max(x, axis=(0, 2)), lambda x: x.amax((0, 2)), (2, 3, 4))
case("amin", lambda x: bl.min(x, axis=1), lambda x: x.amin(1), (2, 3, 4))
for kind, fn, reverse in [
    ("add", torch.cumsum, False),
    ("add", torch.cumsum, True),
    ("mul", torch.cumprod, False),
    ("mul", torch.cumprod, True),
    ("max", lambda x, axis: x.cummax(axis).values, False),
    ("min", lambda x, axis: x.cummin(axis).values, True),
]:
    case(
        f"cumulate_{kind}{'_reverse' * reverse}",
        lambda x, k=kind, r=reverse: emit(lambda v: ten.CumulateOp(k, v, 1, r), x),
        lambda x, fn=fn, r=reverse: fn(x.flip(1), 1).flip(1) if r else fn(x, 1),
        WITH_ZEROS if kind == "mul" else (3, 5),
    )
for spec, *shapes in [("bmk,kbn->nbm", (2, 3, 4), (4, 2, 5)), ("iij,k->ik", (3, 3, 2), (4,))]:
    ours, theirs = (lambda *xs, s=spec, m=m: m.einsum(s, *xs) for m in (bl, torch))
    case(f"einsum_{spec}", ours, theirs, *shapes)

ROWS, LABELS = np.array([2, 0, 2, -1, 2]), np.array([[1], [4], [0]])
case("gather", lambda x: bl.asarray(x)[ROWS], lambda x: x[ROWS], (4, 3))
case("gather_beside", lambda x: x[ROWS[:4]] * x, lambda x: x[ROWS[:4]] * x, (4, 3))
case(
    "gather_labels",
    lambda x: bl.take_along_axis(x, LABELS, axis=1),
    lambda x: x.gather(1, torch.tensor(LABELS)),
    (3, 5),
)


def torch_scatter(combine):
    def scatter(x, updates):
        rows = list(x)
        for row, update in zip(ROWS, updates):
            rows[row] = combine(rows[row], update)
        return torch.stack(rows)

    return scatter


for kind, combine in {
    "set": lambda old, new: new,
    "add": torch.add,
    "mul": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}.items():
    case(
        f"scatter_{kind}",
        lambda x, u, k=kind: emit(lambda x, u, i: ten.ScatterOp(k, x, u, [i], [0]), x, u, ROWS),
        torch_scatter(combine),
        (4, 3),
        WITH_ZEROS.T.copy() if kind == "mul" else (5, 3),
    )


def term(m, x, w):
    return m.tanh(x * w) + w


def windows(reduce):
    def compute(x, w):
        k = bl.reduce_axis(3)
        return bl.compute((4,), lambda i: reduce(term(bl, x[2 * i + k], w[k]), axis=k))

    return compute


for name, ours, theirs in [
    ("add", bl.sum, torch.sum),
    ("mul", bl.prod, torch.prod),
    ("max", bl.max, torch.amax),
]:
    reference = lambda x, w, reduce=theirs: reduce(term(torch, x.unfold(0, 3, 2), w), 1)
    case(f"compute_{name}", windows(ours), reference, (10,), (3,))
case(
    "compute_div_mod",
    lambda x: bl.compute((12,), lambda i: bl.sin(x[i // 4, i % 4]) * x[i % 3, 3 - i // 3]),
    lambda x: x.flatten().sin() * x.flip(1).T.flatten(),
    (3, 4),
)


def loop(m, scan, w, xs):
    def step(carry, x):
        h, total = carry
        h = m.tanh(h @ w + x)
        return (h, total + m.sum(h * x)), h * h

    (h, total), ys = scan(step, (xs[0], xs[0, 0, 0]), xs)
    return ys + h * total


def unrolled(step, carry, xs, reverse=False):
    ys = []
    for x in reversed(list(xs)) if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


for reverse in (False, True):
    case(
        f"scan{'_reverse' * reverse}",
        lambda *xs, r=reverse: loop(bl, lambda *a: bl.scan(*a, reverse=r), *xs),
        lambda *xs, r=reverse: loop(torch, lambda *a: unrolled(*a, reverse=r), *xs),
        (3, 3),
        (4, 2, 3),
    )


def branches(m, w):
    return [lambda x: m.sin(x @ w), lambda x: x * x, lambda x: m.tanh(x) @ w.T]


def doubling(m, w):
    """The condition and the body of a loop that ends before its eighth step."""
    return lambda x: m.sum(x * x) < 200, lambda x: 2 * x + m.sin(x @ w)


def while_loop(holds, step, x):
    while holds(x):
        x = step(x)
    return x


case(
    "switch",
    lambda x, w: bl.switch(2 * (bl.sum(x * x) > 0), branches(bl, w), x),
    lambda x, w: branches(torch, w)[2](x),
    (2, 3),
    (3, 3),
)
case(
    "while",
    lambda x, w: bl.while_loop(*doubling(bl, w), x, max_steps=8) / 16,
    lambda x, w: while_loop(*doubling(torch, w), x) / 16,
    (2, 3),
    (3, 3),
)
MATRIX = ((1.0, 0.0, -2.0), (0.5, 3.0, 1.0))
case(
    "transform",
    lambda x: emit(lambda x: ten.TransformOp(x, [1], [MATRIX]), x),
    lambda x: x @ torch.tensor(MATRIX, dtype=torch.float64).T,
    (4, 3),
)

layer = lambda m, x, w: m.tanh(m.sin(x) @ w)
case(
    "checkpoint",
    lambda x, w: bl.checkpoint(lambda x: bl.checkpoint(layer)(bl, x, w) * x)(x),
    lambda x, w: layer(torch, x, w) * x,
    (2, 3),
    (3, 3),
)


def shifted(m, x, axis=1):
    return x - (bl.max(x, axis=axis, keepdims=True) if m is bl else x.amax(axis, keepdim=True))


# Only in the first two does the maximum cancel.
for name, fn in {
    "softmax": lambda m, x: (e := m.exp(shifted(m, x))) / e.sum(axis=1, keepdims=True),
    "log_softmax": lambda m, x: (s := shifted(m, x)) - m.log(m.exp(s).sum(axis=1))[:, None],
    "across": lambda m, x: (e := m.exp(shifted(m, x))) / e.sum(axis=1)[None, :],
    "other_axis": lambda m, x: (e := m.exp(shifted(m, x))) / e.sum(axis=0, keepdims=True),
    "plus_one": lambda m, x: (e := m.exp(shifted(m, x))) / (e.sum(axis=1, keepdims=True) + 1),
    "leaking": lambda m, x: (e := m.exp(shifted(m, x))) / e.sum(axis=1, keepdims=True) * e,
}.items():
    case(f"shift_{name}", lambda x, fn=fn: fn(bl, x), lambda x, fn=fn: fn(torch, x), (4, 4))

normalized = lambda m, x: x / m.sqrt(m.sum(x * x))
case(
    "foreach",
    lambda *xs: bl.concat(bl.foreach(lambda x: normalized(bl, x), list(xs))),
    lambda *xs: torch.cat([normalized(torch, x) for x in xs]),
    (3,),
    (5,),
)

CLASSES = np.array([2, -100, 0])
for name, ours, theirs, *shapes in [
    ("relu", bl.nn.relu, F.relu, (7,)),
    ("gelu", bl.nn.gelu, F.gelu, (7,)),
    ("silu", bl.nn.silu, F.silu, (7,)),
    ("softmax", bl.nn.softmax, lambda x: x.softmax(-1), (3, 5)),
    ("log_softmax", bl.nn.log_softmax, lambda x: x.log_softmax(-1), (3, 5)),
    (
        "attention",
        lambda *xs: bl.nn.attention(*xs, causal=True),
        lambda q, k, v: (q @ k.mT / 2 + torch.full((5, 5), -torch.inf).triu(1)).softmax(-1) @ v,
        *[(1, 2, 5, 4)] * 3,
    ),
    ("logsumexp", lambda x: bl.nn.logsumexp(x, axis=0), lambda x: x.logsumexp(0), (3, 5)),
    ("layer_norm", bl.nn.layer_norm, lambda x, *p: F.layer_norm(x, (5,), *p), (3, 5), (5,), (5,)),
    (
        "cross_entropy",
        lambda x: bl.nn.cross_entropy(x, CLASSES),
        lambda x: F.cross_entropy(x, torch.tensor(CLASSES)),
        (3, 5),
    ),
    (
        "conv2d",
        lambda x, w: bl.nn.conv2d(x, w, stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        lambda x, w: F.conv2d(x, w, stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        (2, 4, 5, 6),
        (6, 2, 3, 2),
    ),
    (
        "max_pool2d",
        lambda x: bl.nn.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        (1, 2, 5, 6),
    ),
    (
        "avg_pool2d",
        lambda x: bl.nn.avg_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        (1, 2, 5, 6),
    ),
]:
    case(f"nn_{name}", ours, theirs, *shapes)

case("top_k", lambda x: bl.top_k(x, 2, 1)[0], lambda x: x.topk(2, 1).values, (2, 5, 4))
SIZES = np.int32([2, 0, 3])
ROUTING = torch.tensor([[1.0, 0, 0]] * 2 + [[0, 0, 1]] * 3 + [[0, 0, 0]], dtype=torch.float64)
case(
    "ragged_dot",
    lambda x, w: bl.ragged_dot(x, w, SIZES),
    lambda x, w: torch.einsum("mg,mk,gkn->mn", ROUTING, x, w),
    (6, 4),
    (3, 4, 2),
)
case(
    "ragged_outer",
    lambda x, y: emit(lambda *xs: ten.RaggedDotOp(*xs, outer=True), x, y, SIZES),
    lambda x, y: torch.einsum("mg,mk,mn->gkn", ROUTING, x, y),
    (6, 4),
    (6, 2),
)
