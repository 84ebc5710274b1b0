"""Moves that add a branch or a loop around other random programs."""

import numpy as np

import backlit as bl
from backlit.dialects.sizes import bound

from .composites import body_of, closed
from .primitives import move
from .program import Rejected, kind_of
from .sizes import now

MOST_STEPS = 5
LONGEST_LOOP = 40


def scalar(p, count):
    """An integer from 0 to `count` - 1: an argument, or one that a size or an array decides."""
    if p.dims and p.chance(0.4):
        size = p.rng.choice(p.dims) + p.rng.randrange(count)
        return p.add("size", lambda: bl.astype(bl.asarray(now(size) % count), bl.int32))
    if p.chance(0.4):
        return p.input(np.int32(p.rng.randrange(count)))
    x = p.pick("bi" if p.smooth else "bif")  # finite differences cannot cross a jump
    return p.add("count", lambda x: bl.astype(bl.sum(bl.asarray(x) > 0) % count, bl.int32), x)


@move(2.5)
def branch(p):
    count = p.rng.choice([2, 2, 2, 1, 3, 4])
    index, operands = scalar(p, count + 1), [p.pick() for _ in range(p.rng.randint(1, 3))]
    given, parts, types, names = len(operands), [], None, []
    for _ in range(count):
        body = body_of(p, [p[each] for each in operands], least=0 if types else 1, most=4)
        if types is None:  # an operand's type lets the other branches hand it through
            outputs = [*body.ends()[-2:], *[0] * p.chance(0.4)]
            types = [body[each] for each in outputs]
        else:
            outputs = [body.like(each.shape, each.dtype) for each in types]
        parts.append(closed(p, body, outputs, given))
        names.append([each.name for each in body.steps])
    is_cond = count == 2 and p.chance(0.7)

    def function(index, *arrays):
        rest, branches = list(arrays[given:]), []
        for run, others in parts:
            own, rest = rest[: len(others)], rest[len(others) :]
            branches.append(lambda *xs, run=run, own=own: run(xs, own))
        if is_cond:
            return bl.cond(index == 1, *branches, *arrays[:given])
        return bl.switch(index, branches, *arrays[:given])

    others = [each for _, own in parts for each in own]
    p.add(f"{'cond' if is_cond else 'switch'} {names}", function, index, *operands, *others)


def loop_body(p):
    """Carries, `step(counter, carries, others)`, those others, and the names of the steps."""
    carries = [p.pick("f" if p.chance(0.7) else "biuf") for _ in range(p.rng.randint(1, 2))]
    body = body_of(p, [p.value(np.int32(1)), *(p[each] for each in carries)], most=5)
    nexts = [body.like(p[each].shape, p[each].dtype) for each in carries]
    for at, new in enumerate(nexts):
        if kind_of(body[new]) == "f" and p.chance(0.7):
            nexts[at] = body.add("mix", lambda h, y: bl.tanh(h * y + 0.5), at + 1, new)
    if body[1].ndim and not body[1].may_be_empty and p.chance(0.3):  # as a cache is written
        write = lambda i, old, new: bl.asarray(old).at[i % old.shape[0]].set(bl.asarray(new)[0])
        nexts[0] = body.add("write a row", write, 0, 1, nexts[0])
    run, others = closed(p, body, nexts, len(carries) + 1)
    step = lambda i, carry, rest: run([bl.astype(bl.asarray(i), bl.int32), *carry], rest)
    return carries, step, others, [each.name for each in body.steps]


@move(1.5)
def while_loop(p):
    limit, (carries, step, others, names) = scalar(p, MOST_STEPS + 1), loop_body(p)
    count, looks = len(carries), not p.smooth and p.chance(0.3)
    max_steps = p.rng.choice([MOST_STEPS, MOST_STEPS, 17, *[None] * (not p.smooth)])

    def goes_on(limit, i, carry):
        return (i < limit) & (bl.any(carry[0] > 0) if looks else True)

    def loop(limit, *arrays):
        arrays = [bl.stop_gradient(x) if max_steps is None else x for x in arrays]
        steps, last = bl.while_loop(
            lambda state: goes_on(limit, *state),
            lambda state: (state[0] + 1, step(*state, arrays[count:])),
            (np.int32(0), arrays[:count]),
            max_steps=max_steps,
        )
        return [steps, *last]

    p.add(f"while_loop {max_steps=} {names}", loop, limit, *carries, *others)


@move(1)
def fori_loop(p):
    lower, upper = p.rng.randint(0, 2), p.extent()
    if bound(upper) > LONGEST_LOOP:
        raise Rejected
    traced = [scalar(p, MOST_STEPS + 1)] if p.chance(0.4) else []
    carries, step, others, names = loop_body(p)

    def loop(*arrays):
        start, rest = list(arrays[: len(carries)]), arrays[len(carries) :]
        end, rest = (rest[-1], rest[:-1]) if traced else (now(upper), rest)
        body = lambda i, carry: step(i, carry, rest)
        return bl.fori_loop(lower, end, body, start, max_steps=MOST_STEPS)

    p.add(f"fori_loop {names}", loop, *carries, *others, *traced)
