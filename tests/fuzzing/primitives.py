"""Moves that add one `ten` op to a program, with whatever operands it needs."""

import math
import string

import numpy as np

import backlit as bl
from backlit.dialects import ten
from backlit.dialects.sizes import bound, exact_quotient, lowest, varies
from backlit.dialects.types import from_numpy
from backlit.frontend.eager import staged
from backlit.frontend.tracing import Tracer, builder, value_of

from .program import BOOL, INTEGERS, TYPES, Rejected, kind_of
from .sizes import most_of, now

MOVES = {}
POSITIVE = {"sqrt", "rsqrt", "cbrt", "log", "log1p", "pow"}


def move(weight):
    def register(function):
        MOVES[function] = weight
        return function

    return register


def raw(make):
    """A function of arrays that is the op `make(*values)`, which the library may not offer."""
    return staged(lambda *arrays: Tracer(builder().value(make(*map(value_of, arrays)))))


def some_axes(p, x, least=0):
    return sorted(p.rng.sample(range(p[x].ndim), p.rng.randint(least, p[x].ndim)))


def elementwise(p, op):
    if op.SIGNATURE == "hash":
        x = p.like(p[p.pick()].shape, np.dtype("uint32"))
    else:
        x = p.pick(op.KINDS)
    shape, dtype = p[x].shape, p[x].dtype
    if op.MNEMONIC in POSITIVE and not p.wild:
        x = p.add("positive", lambda x: bl.abs(x) + 0.25, x)
    types = [dtype] * (op.ARITY - 1)
    operands = [x, *(operand(p, shape, each) for each in types)]
    if op.SIGNATURE == "select":
        operands = [p.like(shape, BOOL, broadcasts=True), *operands[:2]]
    elif op.MNEMONIC != "pow" and p.chance(0.3):
        operands.reverse()
    spread = lambda *arrays: raw(op)(*(bl.broadcast_to(each, now(shape)) for each in arrays))
    p.add(op.MNEMONIC, spread, *operands)


def operand(p, shape, dtype):
    if p.chance(0.8):
        return p.like(shape, dtype, broadcasts=True)
    numbers = {"b": [0, 1], "u": [0, 1, 2, 7], "i": [0, 1, -1, 2, 7], "f": [0, 1, -1, 2, 0.3, 0.5]}
    number = p.rng.choice(numbers[kind_of(dtype)])
    return p.add("constant", lambda: bl.full((), dtype.type(number), dtype))


@move(14)
def any_elementwise(p):
    ops = [op for op in ten.ELEMENTWISE.values() if "cast" not in op.SIGNATURE]
    elementwise(p, p.rng.choice([op for op in ops if not (p.smooth and op is ten.ChainOp)]))


@move(16)
def arithmetic(p):
    names = ["add", "add", "sub", "mul", "mul", "tanh", "max", "select", "exp"]
    elementwise(p, ten.ELEMENTWISE[p.rng.choice(names)])


@move(4)
def cast(p):
    dtype = from_numpy(p.dtype())
    p.add("cast", raw(lambda x: ten.CastOp(x, dtype=dtype)), p.pick())


@move(0.5)
def bitcast(p):
    x = p.pick("iu" if p.wild or p.smooth else "iuf")  # the bits of a NaN are not defined
    types = [each for each in TYPES[1:] if each.itemsize == p[x].dtype.itemsize]
    dtype = p.rng.choice([each for each in types if each in INTEGERS or not p.smooth])
    p.add("bitcast", lambda x: bl.bitcast(x, dtype), x)


@move(1)
def constant(p):
    array = p.data(p.largest(p[p.pick()].shape), p.dtype())
    p.add("constant", lambda: bl.asarray(array))


@move(1.5)
def iota(p):
    shape, dtype = p[p.pick(rank=1)].shape, from_numpy(p.dtype("iuf"))
    axis = p.rng.randrange(len(shape))
    p.add("iota", raw(lambda: ten.IotaOp(now(shape), axis, dtype)))


@move(3)
def broadcast(p):
    x = p.pick()
    shape = list(p[x].shape)
    shape.insert(new := p.rng.randint(0, len(shape)), p.extent())
    if most_of(shape) > p.most:
        raise Rejected
    axes = [axis for axis in range(len(shape)) if axis != new]
    p.add("broadcast", raw(lambda x: ten.BroadcastOp(x, now(shape), axes)), x)


@move(5)
def reshape(p):
    x = p.pick()
    shape = list(p[x].shape)
    for _ in range(p.rng.randint(1, 2)):
        at = p.rng.randint(0, len(shape))
        size = math.prod(shape[at : (end := at + p.rng.randint(1, 2))])
        factors = [*range(1, 66), *filter(varies, p.extents)]
        factor = p.rng.choice([n for n in factors if exact_quotient(size, n) is not None])
        rest = exact_quotient(size, factor)
        shape[at:end] = p.rng.choice([[size], [factor, rest], [rest, factor]])
    if most_of(shape) > p.most:
        raise Rejected
    p.add("reshape", lambda x: bl.reshape(x, now(shape)), x)


@move(5)
def permute(p):
    x = p.pick(rank=2)
    order = p.rng.sample(range(p[x].ndim), p[x].ndim)
    p.add("permute", lambda x: bl.permute_dims(x, order), x)


@move(1.5)
def reverse(p):
    x = p.pick(rank=1)
    axes = some_axes(p, x, 1)
    p.add("reverse", lambda x: bl.flip(x, axes), x)


@move(4)
def slice_(p):
    def part(n):
        if p.chance(0.5):
            return slice(None)
        if lowest(n) and p.chance(0.2):
            return p.rng.choice([p.rng.randrange(-lowest(n), lowest(n)), n // 2, n - 1])
        start = p.rng.choice([0, 0, 1, -2, n // 2, n // 3])
        stop = p.rng.choice([n, n, -1, n - 1, start + n // 2, p.extent()])
        step = p.rng.choice([1, 1, 1, 1, 2, 2, 3, -1, -2])
        return slice(start, stop, step) if step > 0 else slice(stop, start, step)

    x = p.pick(rank=1)
    key = tuple(part(n) for n in p[x].shape)
    p.add("slice", lambda x: bl.asarray(x)[now(key)], x)


@move(2)
def pad(p):
    x = p.pick(rank=1)
    amounts = [[p.rng.choice([0] * n + [1, 2]) for _ in p[x].shape] for n in (2, 2, 8)]
    if p.chance(0.3):
        amounts[p.rng.randrange(2)][p.rng.randrange(p[x].ndim)] = p.extent()
    if most_of(n + low + high for n, low, high, _ in zip(p[x].shape, *amounts)) > p.most:
        raise Rejected
    fill = operand(p, (), p[x].dtype)
    p.add("pad", raw(lambda x, fill: ten.PadOp(x, fill, *now(amounts))), x, fill)


@move(3)
def concat(p):
    x = p.pick(rank=1)
    axis, shape, parts = p.rng.randrange(p[x].ndim), list(p[x].shape), [x]
    for _ in range(p.rng.choice([1, 1, 2, 5])):
        shape[axis] = p.extent() if p.chance(0.4) else p[x].shape[axis]
        parts.insert(p.rng.randint(0, len(parts)), p.like(shape, p[x].dtype))
    p.add("concat", lambda *parts: bl.concat(parts, axis), *parts)


def combiner(p, x, count, others=()):
    """A way to combine `count` elements. A long product of floats overflows in some orders."""
    kinds = ["max", "min", *others] + ["add"] * 4 * (p[x].dtype != BOOL)
    return p.rng.choice(kinds + ["mul"] * (kind_of(p[x]) in ("iuf" if bound(count) < 10 else "iu")))


@move(9)
def reduce(p):
    x = p.pick(rank=1)
    axes = [p[x].ndim - 1] if p.chance(0.4) else some_axes(p, x, 1)
    count = math.prod(p[x].shape[axis] for axis in axes)
    kind = combiner(p, x, count, ["argmax", "argmin"] * (len(axes) == 1 and lowest(count) > 0))
    y = p.add(f"reduce {kind}", raw(lambda x: ten.ReduceOp(kind, x, axes)), x)
    if p[y].dtype == p[x].dtype != BOOL and p.chance(0.5):
        joint = p.rng.choice([bl.subtract, bl.multiply, bl.equal])
        p.add("rejoin", lambda x, y: joint(x, bl.expand_dims(y, axes)), x, y)


@move(2)
def cumulate(p):
    x = p.pick(rank=1)
    axis, backward = p.rng.randrange(p[x].ndim), p.chance(0.3)
    kind = combiner(p, x, p[x].shape[axis])
    p.add(f"cumulate {kind}", raw(lambda x: ten.CumulateOp(kind, x, axis, backward)), x)


@move(8)
def contract(p):
    x = p.pick("iuf" if p.chance(0.15) else "f", rank=p.rng.choice([0, 1, 2, 2, 2]))
    left = string.ascii_lowercase[: p[x].ndim]
    extents = dict(zip(left, p[x].shape)) | {"x": p.extent(), "y": p.rng.randint(1, 4)}
    roles = dict(zip(left, p.rng.choices(["batch", "free", "sum"], [1, 3, 2], k=len(left))))
    if left and "sum" not in roles.values() and p.chance(0.9):
        roles[left[-1]] = "sum"
    new = list(p.rng.choice(["", "x", "x", "x", "x", "xy"]))
    right = [letter for letter in left if roles[letter] != "free"] + new
    result = [letter for letter in left if roles[letter] != "sum"] + new
    for letters in (right, result):
        if p.chance(0.4):
            p.rng.shuffle(letters)
    if most_of(extents[each] for each in [*left, *new]) > 64 * p.most:
        raise Rejected
    y = p.like([extents[letter] for letter in right], p[x].dtype)
    dtype = from_numpy(p[x].dtype)
    dtype = dtype.accumulator if p.chance(0.3) else dtype
    spec = f"{left},{''.join(right)}->{''.join(result)}"
    p.add(f"contract {spec}", raw(lambda x, y: ten.ContractOp(spec, x, y, dtype)), x, y)


@move(1.5)
def argsort(p):
    x = p.pick(rank=1)
    axis, descending = p.rng.randrange(p[x].ndim), p.chance(0.5)
    length = p[x].shape[axis]
    count = p.rng.choice([length, length, (length + 1) // 2, p.rng.randint(0, lowest(length))])
    order = p.add("argsort", raw(lambda x: ten.ArgsortOp(x, axis, descending, now(count))), x)
    if lowest(length) and p.chance(0.7):
        p.add("sorted", lambda x, at: bl.take_along_axis(x, at, axis, mode="clamp"), x, order)


@move(1)
def ragged_dot(p):
    x = p.pick("iuf" if p.chance(0.15) else "f", rank=2)
    (*batch, m, k), groups, n = p[x].shape, p.rng.randint(1, 5), p.extent()
    if most_of([*batch, max(bound(m), groups), max(bound(k), 1), n]) > 16 * p.most:
        raise Rejected
    outer, rng = p.chance(0.4), np.random.default_rng(p.rng.getrandbits(32))
    y = p.like([*batch, m, n] if outer else [*batch, groups, k, n], p[x].dtype)
    drawn = rng.integers(-1, 2 * bound(m) // groups + 2, p.largest([*batch, groups]))
    sizes = p.input(drawn, [*batch, groups])
    p.add("ragged_dot", raw(lambda *xs: ten.RaggedDotOp(*xs, outer=outer)), x, y, sizes)


def addresses(p, x):
    """Indices into `x` that do not fail, and the rest of a gather's or a scatter's operands."""
    shape, mode = p[x].shape, p.rng.choice(["wrap", "wrap", "strict", "clamp", "drop"])
    order = p.rng.sample(range(len(shape)), len(shape))
    count = p.rng.choice([1, 1, 1, 2])
    axes, batch = order[:count], order[count : count + p.rng.choice([0, 0, 1, 2])]
    common = [*(shape[axis] for axis in batch), *p.shape(p.rng.choice([0, 1, 1, 2]))]
    moved = [*common, *(n for axis, n in enumerate(shape) if axis not in axes + batch)]
    if not all(lowest(shape[axis]) for axis in axes) or most_of(moved) > p.most:
        raise Rejected
    indices = []
    for n in (shape[axis] for axis in axes):
        dtype = p.rng.choice([each for each in INTEGERS if np.iinfo(each).max > bound(n) + 2])
        is_signed, is_loose = mode != "strict" and kind_of(dtype) != "u", mode in ("clamp", "drop")
        if is_drawn := p.chance(0.7):
            rng = np.random.default_rng(p.rng.getrandbits(32))
            drawn = rng.integers(-bound(n) * is_signed, bound(n) + 2 * is_loose, p.largest(common))
            index = p.input(np.asarray(drawn, dtype), common)
        else:
            index = p.like(common, dtype)
        if not is_loose and (varies(n) or not is_drawn):
            shift = n * (is_signed and p.chance(0.5))
            inside = lambda i, n=n, shift=shift: bl.remainder(i, now(n)) - now(shift)
            index = p.add("in range", inside, index)
        indices.append(index)
    return indices, (axes, batch, mode), moved


@move(3)
def gather(p):
    x = p.pick(rank=1)
    indices, how, _ = addresses(p, x)
    p.add(f"gather {how}", raw(lambda x, *at: ten.GatherOp(x, at, *how)), x, *indices)


@move(3)
def scatter(p):
    x = p.pick(rank=1)
    indices, how, moved = addresses(p, x)
    kind, updates = combiner(p, x, p[indices[0]].size, ["set"] * 3), p.like(moved, p[x].dtype)
    function = raw(lambda x, updates, *at: ten.ScatterOp(kind, x, updates, at, *how))
    p.add(f"scatter {kind} {how}", function, x, updates, *indices)


@move(1.5)
def size_as_a_number(p):
    if not p.dims:
        raise Rejected
    x, size, limit = p.pick("f"), p.extent(), p.rng.randint(1, 6)
    uses = {
        "divide": lambda x: bl.asarray(x) / (now(size) + 1),
        "add": lambda x: bl.asarray(x) + now(size) % 7,
        "compare": lambda x: bl.where(now(size) > limit, x, -x),
    }
    name = p.rng.choice(list(uses))
    p.add(f"{name} a size", uses[name], x)
