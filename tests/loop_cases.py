"""Losses with loops, in the ways that people write them. Each takes `(params, xs)`."""

from staging import normal

import backlit as bl

STEPS, BATCH, INPUT, HIDDEN = 7, 2, 3, 4
LOSSES = {}
sigmoid = bl.nn.sigmoid


def loss(**shapes):
    def register(fn):
        params = {key: normal(*shape, seed=n) / 2 for n, (key, shape) in enumerate(shapes.items())}
        LOSSES[fn.__name__] = fn, params, normal(STEPS, BATCH, INPUT)
        return fn

    return register


def zeros(xs):
    return bl.zeros((xs.shape[1], HIDDEN), dtype=xs.dtype)


def lstm_cell(gates, c):
    i, f, g, o = bl.split(gates, 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * bl.tanh(g)
    h = sigmoid(o) * bl.tanh(c)
    return (h, c), h


@loss(w=(INPUT, 4 * HIDDEN), u=(4 * HIDDEN, HIDDEN), b=(4 * HIDDEN,))
def lstm(p, xs):
    step = lambda state, x: lstm_cell(x @ p["w"] + p["b"] + state[0] @ p["u"].T, state[1])
    (_, c), hs = bl.scan(step, (zeros(xs), zeros(xs)), xs)
    return bl.mean(hs * hs) + bl.sum(c)


@loss(w=(INPUT + HIDDEN, 4 * HIDDEN), b=(4 * HIDDEN,))
def lstm_of_joined_inputs(p, xs):
    step = lambda state, x: lstm_cell(bl.concat([x, state[0]], axis=1) @ p["w"] + p["b"], state[1])
    return bl.mean(bl.scan(step, (zeros(xs), zeros(xs)), xs, reverse=True)[1] ** 2)


@loss(w=(3, INPUT, HIDDEN), u=(3, HIDDEN, HIDDEN), b=(3, HIDDEN))
def gru_of_separate_gates(p, xs):
    def step(h, x):
        from_x, from_h = ([v @ p[key][n] for n in range(3)] for v, key in ((x, "w"), (h, "u")))
        r, z = (sigmoid(from_x[n] + from_h[n] + p["b"][n]) for n in range(2))
        h = z * h + (1 - z) * bl.tanh(from_x[2] + r * (from_h[2] + p["b"][2]))
        return h, h

    return bl.mean(bl.scan(step, zeros(xs), xs)[1] ** 2)


@loss(w=(INPUT, 4 * HIDDEN), u=(HIDDEN, 4 * HIDDEN), g=(4 * HIDDEN,), b=(4 * HIDDEN,))
def normalized_lstm(p, xs):
    def step(state, x):
        norm = lambda v: bl.nn.layer_norm(v, p["g"], p["b"])
        return lstm_cell(norm(x @ p["w"]) + norm(state[0] @ p["u"]), state[1])

    return bl.mean(bl.scan(step, (zeros(xs), zeros(xs)), xs)[1] ** 2)


@loss(table=(5, INPUT), w=(INPUT, HIDDEN), u=(HIDDEN, HIDDEN), head=(HIDDEN, 5))
def language_model(p, xs):
    def step(carry, x):
        h, total = carry
        tokens = bl.argmax(x, axis=1)
        h = bl.tanh((p["table"][tokens] + x) @ p["w"] + h @ bl.tanh(p["u"]))
        return (h, total + bl.nn.cross_entropy(h @ p["head"], tokens + 1)), None

    return bl.scan(step, (zeros(xs), 0.0), xs)[0][1]


@loss(w=(INPUT, HIDDEN), u=(HIDDEN, HIDDEN), v=(HIDDEN, HIDDEN))
def two_layers(p, xs):
    def layer(w, u, xs):
        return bl.scan(lambda h, x: (bl.tanh(x @ w + h @ u),) * 2, zeros(xs), xs)[1]

    return bl.mean(layer(p["u"].T, p["v"], layer(p["w"], p["u"], xs)) ** 2)


@loss(w=(INPUT, HIDDEN), u=(HIDDEN, HIDDEN))
def both_directions(p, xs):
    step = lambda h, x: (bl.tanh(x @ p["w"] + h @ p["u"]),) * 2
    forth, back = (bl.scan(step, zeros(xs), xs, reverse=r)[1] for r in (False, True))
    return bl.sum(bl.nn.softmax(forth * back, axis=0) * back)


@loss(w=(INPUT, HIDDEN), u=(HIDDEN, HIDDEN))
def nested(p, xs):
    def step(h, x):
        h, _ = bl.scan(lambda h, _: (bl.tanh(x @ p["w"] + h @ p["u"]), None), h, None, length=3)
        return h, h

    return bl.sum(bl.sin(bl.scan(step, zeros(xs), xs)[1]))


@loss(w=(INPUT, HIDDEN), u=(HIDDEN, HIDDEN))
def checkpointed(p, xs):
    step = bl.checkpoint(lambda h, x: (bl.tanh(x @ p["w"] + h @ p["u"]),) * 2)
    return bl.sum(bl.scan(step, zeros(xs), xs)[1] ** 2)


@loss(w=(INPUT, HIDDEN), u=(HIDDEN, HIDDEN))
def overwritten_carries(p, xs):
    step = lambda carry, x: ((bl.sin(x @ p["w"]), p["u"] * p["u"], bl.ones_like(p["u"])), None)
    last, _ = bl.scan(step, (zeros(xs), p["u"], p["u"]), xs)
    return sum(bl.sum(each * each) for each in last)


@loss(w=(INPUT, HIDDEN), u=(HIDDEN, HIDDEN))
def inner_loop_of_no_use(p, xs):
    def step(h, x):
        h, x = bl.scan(lambda same, row: (same, row), h, x)
        return bl.tanh(x @ p["w"] + h @ p["u"]), None

    return bl.sum(bl.scan(step, zeros(xs), xs)[0])


@loss(w=(INPUT, HIDDEN), u=(HIDDEN, HIDDEN))
def odd_carries(p, xs):
    """Carries that swap, count, never change or are never read; outputs that need no loop."""

    def step(carry, x):
        a, b, count, fixed, unread = carry
        new = bl.sin(a @ fixed + x @ p["w"]) / (count + 1)
        return (b, new, count + 1, fixed, unread * bl.sum(new)), (x, fixed, a, a, 2.0, count)

    start = zeros(xs), xs[0] @ p["w"], 0, p["u"], 1.0
    (a, _, _, fixed, _), ys = bl.scan(step, start, xs)
    return bl.sum(a) + bl.sum(fixed) + sum(bl.sum(y * y) for y in ys)
