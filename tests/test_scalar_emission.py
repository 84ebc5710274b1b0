"""Every elementwise op, at every type, against its NumPy meaning: as scalars and as vectors."""

import math
import random

import numpy as np
import pytest
from c_kernels import GCC, MACHINES, Kernels, machines

from backlit.dialects.ten.elementwise import ELEMENTWISE
from backlit.dialects.types import BF16, BOOL, DTYPES, F16, F32, U32
from backlit.passes.lowering.elementwise import EMISSIONS

COUNT = 2048
ULPS = {
    **{"exp": 1.5, "expm1": 2, "log": 1, "log1p": 1.5, "tanh": 3, "sigmoid": 3},
    **{"erf": 1.5, "erfc": 5, "sin": 2, "cos": 2},
}
"""The most by which the header's f32 routines may miss the true value."""
INEXACT = {*ULPS, "tan", "cbrt", "pow", "atan2"}


def test_every_elementwise_op_has_an_emission():
    assert set(EMISSIONS) == set(ELEMENTWISE)


def special_values(dtype):
    if dtype is BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        edges = [dtype.lowest, dtype.lowest + 1, dtype.highest, dtype.highest - 1]
        near = [-1, -2, -7, 0, 1, 2, 3, dtype.bits - 1, dtype.bits, 127, 128, 255, 257, 65520]
        far = [(1 << 24) + 1, (1 << 53) + 1, (1 << 62) + (1 << 38) + 1]
        return np.array([each % (1 << 64) for each in edges + near + far], np.uint64).astype(
            dtype.numpy
        )
    sizes = [0, 0.5, 1, 1.5, 2.5, 88.5, 100, 128, 256, 65504, 65520, 2**31, 2**32, 2**63, 2**64]
    sizes += [3e38, 1e-40, 6e-8, 3e-5, math.inf]
    with np.errstate(all="ignore"):
        return np.array([*sizes, *(-float(each) for each in sizes), math.nan]).astype(dtype.numpy)


def samples(dtype, position):
    """Every pair of special values, then random ones of all sizes."""
    rng, special = np.random.default_rng(position), special_values(dtype)
    values = rng.integers(0, 256, COUNT * dtype.bytes, np.uint8).view(dtype.numpy)
    if dtype is BOOL:
        values = rng.random(COUNT) < 0.5
    elif dtype.is_float:
        values[::2] = rng.normal(size=COUNT // 2) * 3
    pairs = (np.repeat if position % 2 else np.tile)(special, len(special))
    values[: len(pairs)] = pairs
    return values


def cases():
    for name, op in ELEMENTWISE.items():
        for dtype in DTYPES:
            if dtype.kind not in op.KINDS or (op.SIGNATURE == "hash" and dtype is not U32):
                continue
            if op.SIGNATURE in ("cast", "bitcast"):
                results = [to for to in DTYPES if name == "cast" or to.bits == dtype.bits]
            else:
                results = [BOOL if op.SIGNATURE == "compare" else dtype]
            yield from ((name, dtype, to) for to in results)


def add_map(kernels, name, dtype, to, inputs, lanes):
    result = np.zeros(len(inputs[0]), to.numpy)
    code = kernels.add(*inputs, result)
    with code.loop(len(result), step=lanes) as loop:
        operands = [code.load(each, loop.index, lanes) for each in code.buffers[:-1]]
        code.store(code.apply(name, dtype, *operands, to=to), code.buffers[-1], loop.index)
    return result


def differences(got, wanted, name, dtype):
    """Where `got` is not `wanted`. NaNs are alike, and the two zeros differ."""
    if not dtype.is_float:
        return got != wanted
    with np.errstate(all="ignore"):
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        same = (got == wanted) & (np.signbit(got) == np.signbit(wanted))
        if name in INEXACT:
            step = {F16: 2.0**-10, BF16: 2.0**-7, F32: 2.0**-20}.get(dtype, 2.0**-50)
            least = {F16: 2.0**-24, BF16: 2.0**-133}.get(dtype, 2.0**-148)
            same |= (got != wanted) & (abs(got - wanted) <= np.maximum(step * abs(wanted), least))
            same &= np.isfinite(got) == np.isfinite(wanted)
    return ~(same | (np.isnan(got) & np.isnan(wanted)))


def check_cases(machine, chosen, lane_counts):
    kernels, runs = Kernels(), []
    for name, dtype, to in chosen:
        op = ELEMENTWISE[name]
        types = [BOOL, dtype, dtype] if name == "select" else [dtype] * op.ARITY
        inputs = [samples(each, position) for position, each in enumerate(types)]
        widest = max(dtype.accumulator.bytes, to.accumulator.bytes)
        counts = lane_counts(machine.vector_bytes // widest)
        results = [add_map(kernels, name, dtype, to, inputs, lanes) for lanes in counts]
        runs.append((name, dtype, to, inputs, dict(zip(counts, results))))
    kernels.run(machine)
    faults = []
    for name, dtype, to, inputs, results in runs:
        with np.errstate(all="ignore"):
            wanted = ELEMENTWISE[name].evaluate(inputs, dtype, to)
        first = next(iter(results.values()))
        for lanes, got in results.items():
            wrong = differences(got, wanted, name, to) | differences(got, first, "identity", to)
            for at in np.flatnonzero(wrong)[:1]:
                operands = [each[at] for each in inputs]
                faults.append(f"{name} {dtype}->{to} x{lanes} {operands}: {got[at]} {wanted[at]}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("machine", GCC, ids=str)
def test_ops_have_their_numpy_meaning(machine):
    """The machines share out the cases, and `make test-all` runs each on all."""
    every = list(cases())
    random.Random(0).shuffle(every)
    check_cases(machine, every[GCC.index(machine) :: len(GCC)], lambda native: (1, native))


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_all_ops_at_all_lane_counts(machine):
    check_cases(
        machine, cases(), lambda native: sorted({1, 2, min(4, native), native // 2, native})
    )


def true_value(name, x):
    if name in ("erf", "erfc"):
        return np.array(list(map(getattr(math, name), x.tolist())))
    return 1 / (1 + np.exp(-x)) if name == "sigmoid" else getattr(np, name)(x)


def worst_ulps(machine, x):
    kernels, lanes = Kernels(), machine.vector_bytes // 4
    results = {name: add_map(kernels, name, F32, F32, [x], lanes) for name in ULPS}
    kernels.run(machine)
    worst = {}
    with np.errstate(all="ignore"):
        for name, got in results.items():
            true = true_value(name, x.astype(np.float64))
            rounded = true.astype(np.float32)
            finite = np.isfinite(rounded)
            np.testing.assert_array_equal(got[~finite], rounded[~finite], err_msg=name)
            ulp = 2.0 ** np.maximum(np.frexp(true)[1] - 24, -149)
            worst[name] = np.max((abs(got - true) / ulp)[finite & (true != 0)])
    return worst


@machines()
def test_accuracy_in_ulps(machine):
    """Over floats of every size, and densely where the routines change course."""
    spread = (np.arange(1 << 18, dtype=np.uint32) * np.uint32(16381)).view(np.float32)
    dense = [np.linspace(-end, end, 1 << 16, dtype=np.float32) for end in (1.1, 11, 105, 70000)]
    worst = worst_ulps(machine, np.concatenate([spread, *dense]))
    assert {name: ulps for name, ulps in worst.items() if not ulps <= ULPS[name]} == {}


@machines()
def test_pow_is_nearly_always_the_nearest_f32(machine):
    """For results of all sizes, subnormal ones too, and for whole powers of whole numbers."""
    rng, count = np.random.default_rng(0), 1 << 19
    x = rng.integers(1, 0x7F800000, count, np.uint32).view(np.float32)
    x[::3] = 1 + rng.normal(size=len(x[::3])) * 0.1
    y = np.float32(rng.uniform(-149, 127.9, count) / np.log2(x.astype(np.float64) + 1e-12 * x))
    x[:400], y[:400] = np.repeat(np.arange(-20, 20), 10), np.tile(np.arange(10), 40)
    kernels = Kernels()
    got = add_map(kernels, "pow", F32, F32, [x, y], machine.vector_bytes // 4)
    kernels.run(machine)
    true = x.astype(np.float64) ** y.astype(np.float64)
    assert np.max(abs(got - true) / 2.0 ** np.maximum(np.frexp(true)[1] - 24, -149)) <= 0.51


@machines()
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_16_bit_floats_convert_exactly(machine, dtype):
    """Every value widens, and every point between two of them rounds to the right one."""
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        middle = ((wide.astype(np.float64) + np.roll(wide, 1)) / 2).astype(np.float32)
        near = np.concatenate([np.nextafter(middle, np.float32(end)) for end in (-np.inf, np.inf)])
        points = np.concatenate([wide, middle, near])
        narrow = points.astype(dtype.numpy)
    kernels, lanes = Kernels(), machine.vector_bytes // 4
    widened = add_map(kernels, "cast", dtype, F32, [every], lanes)
    narrowed = add_map(kernels, "cast", F32, dtype, [points], lanes)
    kernels.run(machine)
    assert not differences(widened, wide, "cast", F32).any()
    assert not differences(narrowed, narrow, "cast", dtype).any()
