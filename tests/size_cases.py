"""Programs of one varying length `t`, which is 6 in each input as given, and a batch of 4."""

import numpy as np
from staging import normal

import backlit as bl

KEY = np.uint32([7, 11])
X, QKV = normal(4, 6, 3), [normal(4, 2, 6, 5, seed=n) for n in range(3)]
TABLE, IDS = normal(20, 3), np.arange(24).reshape(4, 6) % 3
CASES = {}


def case(*inputs):
    """In the function, `t` is the length of the first input's axis that is 6 long."""

    def register(fn):
        axis = inputs[0].shape.index(6)
        CASES[fn.__name__] = lambda *xs: fn(xs[0].shape[axis], *xs), inputs
        return fn

    return register


@case(X)
def arithmetic(t, x):
    return x / t, x * t**-0.5, x * (1 / t), t - x, x + 0.5 * t, x**t, np.float64([1, 2]) * t, 2.0**t


@case(X)
def as_results(t, x):
    return t, t // 2, t % 3, t / 4, t > 2, t == 6, t != 1.0, x.size, bl.asarray([t, 2 * t])


@case(X)
def conditions(t, x):
    both = (t > 1) & (x.shape[0] < 4)
    return bl.where(t > 5, x, -x), x * both, bl.logical_not(t <= 2) | (x > 0), bl.minimum(t, 3)


@case(X)
def slices(t, x):
    keys = np.s_[1:, :-1, 2:, :-2, 1:-1, :3, -3:, 2:5, ::2, 1::3, ::-1, -2::-1, 4:0:-2, 5:1]
    return [x[:, key] for key in keys]


@case(X)
def slices_by_sizes(t, x):
    keys = np.s_[: t // 2, t // 2 :, t - 1 :, : t - 3, -t:, : 2 * t, ::t]
    return *(x[:, key] for key in keys), bl.asarray(TABLE)[:t], bl.asarray(TABLE)[3 : t + 3]


@case(X)
def shifted(t, x):
    return x[:, 1:] * x[:, :-1], x[:, 2:] - x[:, :-2], bl.diff(x, axis=1, n=2)


@case(X)
def single_indices(t, x):
    return x[:, 0], x[:, -1], x[:, t - 1], x[:, t // 2], x[-1, -t], bl.asarray(TABLE)[t]


@case(X)
def updates(t, x):
    keys = np.s_[0, -1, t - 1, 1:, :2, ::2, ::-2, 1::3, t // 2 :]
    return [x.at[:, key].set(2 * x[:, key]) + x.at[0, key].add(t) for key in keys]


@case(X)
def rearranging(t, x):
    rolled = [bl.roll(x, n, axis=1) for n in (1, -1, 4, t // 2)]
    return *rolled, *bl.split(x, [1, t // 2 + 1], axis=1), bl.tile(x[0, 0], t), x.repeat(t, axis=2)


@case(X)
def padding(t, x):
    modes = [bl.pad(x[0], (3, 8), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
    return *modes, bl.pad(x, ((0, 0), (t, 10 - t), (0, 1))), bl.pad(x[0], ((0, -t % 4), (0, 0)))


@case(X)
def ranges(t, x):
    steps = (
        bl.arange(t),
        bl.arange(2, t),
        bl.arange(t, 0, -2),
        bl.arange(t, 2 * t),
        bl.arange(0.0, t),
    )
    return *steps, bl.linspace(0, 1, t), bl.eye(t, 3), bl.tril(bl.ones((t, t + 1)), t - 2)


@case(X)
def statistics(t, x):
    return x[:, 1:].sum(), x.mean((0, 1)), bl.var(x, axis=1), bl.std(x, axis=(0, 1), correction=0.5)


@case(X)
def sorting(t, x):
    ordered = bl.sort(x[0, :, 0])
    return bl.argsort(x, axis=1), ordered, bl.searchsorted(ordered, x), bl.isin(x, x[0])


@case(X)
def control_flow(t, x):
    y = bl.cond(t > 3, lambda x, t: x * t, lambda x, t: x[:, ::-1], x, t)
    decayed = bl.fori_loop(0, t, lambda i, total: total / 2 + y[:, i], y[:, 0])
    step = lambda carry: (carry[0] + 2, bl.sin(carry[1]))
    return decayed, bl.while_loop(lambda carry: carry[0] < t, step, (0, y), max_steps=9)


@case(X)
def random_numbers(t, x):
    drawn = bl.random.normal(KEY, x.shape), bl.random.randint(KEY, (t, 2), 0, t)
    picked = bl.random.categorical(KEY, x, axis=1), bl.random.bernoulli(KEY, 1 / t, x.shape)
    return (
        *drawn,
        *picked,
        bl.random.split(bl.random.fold_in(KEY, t), t),
        bl.nn.dropout(KEY, x, 0.5),
    )


@case(X, IDS)
def losses(t, x, ids):
    along_time = bl.nn.cross_entropy(
        x, ids[:, :1] * np.int64([0, 0, 0]), axis=1, label_smoothing=0.1
    )
    return bl.nn.cross_entropy(x, ids), bl.nn.nll_loss(x[:, 1:], ids[:, :-1]), along_time


@case(X)
def norms(t, x):
    wide = bl.concat([x, x * x]).mT
    trained = bl.nn.batch_norm(wide, np.zeros(3), np.ones(3), training=True)
    return *trained, bl.nn.layer_norm(wide), bl.nn.rms_norm(wide), bl.nn.logsumexp(x, axis=1)


@case(*QKV, IDS)
def masked_attention(t, q, k, v, ids):
    return bl.nn.attention(q, k, v, ids[:, None, None] != 1, dropout=0.25, key=KEY)


@case(*QKV)
def grouped_attention(t, q, k, v):
    wide = bl.concat([q, -q], axis=1)
    return bl.nn.attention(wide, k, v, causal=True), bl.nn.attention(q[:, 0, -1:], k[:, 0], v[:, 0])


@case(*QKV, normal(19), normal(6, 6))
def attention_with_learned_biases(t, q, k, v, table, bias):
    relative = lambda score, b, h, i, j: score / t + table[i - j + t - 1]
    window = lambda b, h, i, j: (i - j <= t // 2) & (j - i <= 1)
    return bl.nn.attention(q, k, v, bias=bias, score_mod=relative, mask_mod=window)


@case(*QKV)
def plain_attention(t, q, k, v):
    scores = bl.where(bl.tril(bl.ones((t, t), bool)), q @ k.mT * t**-0.5, -np.inf)
    return bl.nn.softmax(scores) @ v


@case(X)
def expressions(t, x):
    k, row = bl.reduce_axis(t), x[0, :, 0]
    earlier = bl.compute(
        (t,), lambda i: bl.sum(bl.where(k <= i, row[k] * row[t - 1 - i], 0), axis=k)
    )
    later = bl.compute((t,), lambda i: bl.where(i + 1 < t, row[i + 1], 0) * i / t)
    halved = bl.compute((2 * t,), lambda i: row[i // 2] * row[i % t])
    flat = x[0].reshape(-1)
    split = bl.compute((3, t), lambda i, j: bl.sin(flat[i * t + j]))
    return earlier, later, halved, split, bl.compute((), lambda: bl.mean(row[k], axis=k))


@case(normal(4, 2, 6, 7), normal(5, 2, 3, 3))
def convolutions(t, x, w):
    same = bl.nn.conv2d(x, w, stride=2, padding="same")
    return same, bl.nn.conv2d(x, w, padding=1), bl.nn.conv2d(x, w, stride=(3, 2), padding=2)


@case(normal(4, 2, 6, 7))
def pooling(t, x):
    ragged = bl.nn.avg_pool2d(x, 2, 2, 1, ceil_mode=True, count_include_pad=False)
    return bl.nn.max_pool2d(x, 3, 2, 1), bl.nn.max_pool2d(x, 2, ceil_mode=True), ragged


@case(normal(4, 2, 6, 7), normal(2, 3, 3, 2))
def transposed_convolutions(t, x, w):
    line = bl.nn.conv1d(x[..., 0], w[..., 0].swapaxes(0, 1), padding=2, dilation=2)
    return bl.nn.conv_transpose2d(x, w, stride=2, padding=1), line, bl.nn.group_norm(x, 2)


@case(normal(4, 2, 6, 7))
def resizing(t, x):
    resize, doubled = bl.nn.interpolate, [{"scale_factor": 2}, {"scale_factor": 1.25}]
    sizes = [*doubled, {"size": (5, t)}, {"size": (t + 2, 3)}]
    modes = "nearest", "bilinear", "bicubic", "area"
    corners = resize(x, (2 * t - 1, 4), mode="bilinear", align_corners=True)
    pooled = bl.nn.adaptive_avg_pool2d(x, (5, 1)), bl.nn.adaptive_avg_pool2d(x, 1)
    return corners, *pooled, [resize(x, mode=mode, **size) for mode in modes for size in sizes]


@case(normal(6, 3), normal(2, 3, 5))
def experts(t, x, w):
    return bl.ragged_dot(x, w, bl.asarray([t // 3, t - t // 3])), bl.top_k(x, 2), bl.top_k(x.T, 1)


@case(normal(6, 4, 3), np.int64([1, 0, 1, 1]))
def recurrent_layers(t, x, lengths):
    lstm = bl.nn.init.lstm(KEY, 3, 2, bidirectional=True, dtype=bl.float64)
    gru = bl.nn.init.gru(KEY, 3, 2, num_layers=2, dtype=bl.float64)
    return bl.nn.lstm(lstm, x, lengths=lengths * t), bl.nn.gru(gru, x, dropout=0.5, key=KEY)


@case(X)
def counted_loops(t, x):
    step = lambda carry, _: ((bl.sin(carry[0]) + t, t), carry[0][0] * carry[1])
    return bl.scan(step, (x, 0), length=t - 1)


@case(X, normal(3), normal(2, 5))
def over_trees(t, x, a, b):
    scaled = bl.foreach(lambda y: y / t + y.sum(), [x, a, b, x[0]])
    optimizer = bl.optim.AdamW(0.1)
    return scaled, optimizer.update([x, a], [x * x + 1, a], optimizer.init([x, a]))[0]
