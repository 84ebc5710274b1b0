"""The kernel builder and the C printer together: indices, control flow, memory and lanes."""

import ctypes
import mmap
import random
import re

import numpy as np
import pytest
from c_kernels import GCC, Kernels, machines
from xdsl.dialects import arith, scf

from backlit.codegen.c import print_c
from backlit.dialects import simd
from backlit.dialects.index import Guard, Index
from backlit.dialects.types import BF16, BOOL, DTYPES, F32, F64, I8, I32, I64, U8, U64


def random_formula(rng):
    """A function of three numbers, which works alike on arrays and on indices."""
    scales = [rng.choice([1, -1, 3, -5, 16, 1 << 29, -(1 << 33)]) for _ in range(3)]
    shift, (inner, outer) = rng.randrange(-40, 40), rng.choices([2, 3, 7, 8, 1 << 31, 3 << 31], k=2)
    modulo = rng.random() < 0.5

    def formula(i, j, lane):
        x = (i * scales[0] + lane * scales[1] + shift) // inner + j * scales[2] - lane
        return (x % outer if modulo else x // outer) * 3 - i

    return formula


@machines(quick=GCC[:1])
@pytest.mark.parametrize("narrow", [False, True])
def test_indices_round_down_and_never_overflow(machine, narrow):
    rng, kernels, runs = random.Random(narrow), Kernels(), []
    for lanes in (1, 4) * 30:
        formula, got = random_formula(rng), np.zeros((5, 6, lanes), np.int64)
        code = kernels.add(got, narrow=narrow)
        with code.loop(5) as i, code.loop(6) as j:
            value = code.index(formula(i.index, j.index, code.lane(lanes)), I64)
            code.store(value, code.buffers[0], (i.index * 6 + j.index) * lanes + code.lane(lanes))
        runs.append((got, formula(*np.indices(got.shape))))
    kernels.run(machine)
    for got, wanted in runs:
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(("offset", "type"), [(0, "i32"), (99, "i64"), (1 << 30, "i64")])
def test_an_address_is_wide_if_its_constant_takes_it_past_32_bits(offset, type):
    code = Kernels().add(np.zeros(1), narrow=True)
    with code.loop(2) as row:
        assert str(code.address(row.index * (2**31 - 100) + offset)[0].type) == type


def test_index_arithmetic_is_shared_hoisted_and_narrow_where_it_can_be():
    kernels = Kernels()
    code = kernels.add(np.zeros(1), narrow=True)
    with code.loop(10) as i, code.loop(20) as j:
        near, far = i.index * 100 + j.index, i.index * (1 << 30) + j.index
        assert code.index(near) is code.index(near)
        assert code.address(near + 7)[0] is code.index(near)
        assert (code.index(near).type, code.index(far).type) == (I32.type, I64.type)
        assert code.depth(code.index(i.index * 100)) == 1
        code.load(code.buffers[0], near)
    (outer,) = (op for op in code.finish().ops if isinstance(op, scf.ForOp))
    assert [type(op) for op in outer.body.ops] == [arith.MuliOp, scf.ForOp, scf.YieldOp]


@machines(quick=GCC[:1])
def test_loops_and_conditionals_carry_values(machine):
    kernels, got = Kernels(), np.zeros((7, 4), np.int64)
    code = kernels.add(got, tasks=7)
    task, number = code.identifier(simd.TaskOp, 7), lambda n: code.constant(n, I64)
    start, stop = code.maximum(task * 5 - 9, -3), code.minimum(task * task.high - 2, 23)
    with code.loop(stop, [number(0), number(1), number(0)], start=start, step=3, unroll=2) as loop:
        a, b, total = loop.values
        with code.when(code.below(loop.index % 2, 1), [total]) as even:
            even.values = [code.apply("add", I64, total, code.index(loop.index))]
        loop.values = [code.apply("add", I64, a, b), a, *even.values]
    swizzled = lambda: [code.index(code.xor(task, Index.of(5)))]
    last = code.choose(code.below(task, 3), lambda: [number(-1)], swizzled)
    for place, value in enumerate([*loop.values, *last]):
        code.store(value, code.buffers[0], task * 4 + place)
    kernels.run(machine)
    for task in range(7):
        a, b, steps = 0, 1, range(max(task * 5 - 9, -3), min(task * 6 - 2, 23), 3)
        for _ in steps:
            a, b = a + b, a
        total = sum(step for step in steps if step % 2 == 0)
        assert got[task].tolist() == [a, b, total, -1 if task < 3 else task ^ 5]


def before_a_wall(values):
    """A copy of `values` that ends where an unreadable page begins."""
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    wall = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(wall, mmap.PAGESIZE, 0) == 0
    copy = pages[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE].view(values.dtype)
    copy[:] = values
    return copy


ACCESSES = [
    (lambda at: at, lambda at: at),
    (lambda at: at * 5 % 37, lambda at: at),
    (lambda at: 36 - at, lambda at: at * 7 % 37),
    (lambda at: at * (1 << 33) % 37, lambda at: at * (3 << 33) % 37),
]


@machines()
def test_masked_lanes_touch_no_memory_and_read_zero(machine):
    kernels, runs, rng = Kernels(), [], np.random.default_rng(0)
    for dtype in (each for each in DTYPES if each.kind != "u" and each.name != "i16"):
        native = machine.vector_bytes // dtype.accumulator.bytes
        for lanes, (source, target) in zip(
            [native, native, 2, 4, 1, 2], ACCESSES + ACCESSES[:1] * 2
        ):
            x = before_a_wall(rng.integers(0, 2 if dtype is BOOL else 99, 37).astype(dtype.numpy))
            y, padded = before_a_wall(np.zeros_like(x)), np.ones(64, dtype.numpy)
            code = kernels.add(x, y, padded)
            with code.loop(64, step=lanes) as loop:
                at = loop.index + code.lane(lanes)
                inside = code.holds([Guard(0, at, 37)])
                value = code.load(code.buffers[0], source(at), mask=inside)
                code.store(value, code.buffers[1], target(at), mask=inside)
                code.store(value, code.buffers[2], at)
            runs.append((x[source(np.arange(37))], y, target(np.arange(37)), padded))
    kernels.run(machine)
    for read, y, places, padded in runs:
        np.testing.assert_array_equal(y[places], read)
        np.testing.assert_array_equal(padded, np.concatenate([read, np.zeros(27, read.dtype)]))


@machines()
def test_lanes_move(machine):
    kernels, runs = Kernels(), []
    for dtype in (BOOL, I8, BF16, F32, F64):
        n = min(machine.vector_bytes // dtype.accumulator.bytes, 32)
        x = (np.random.default_rng(1).integers(0, 2 if dtype is BOOL else 3, 2 * n)).astype(
            dtype.numpy
        )
        picks = np.random.default_rng(2).integers(0, 2 * n, n).tolist()
        got = np.zeros((7, n), dtype.numpy)
        code = kernels.add(x, got)
        source, result = code.buffers
        a, b = code.load(source, 0, n), code.load(source, n, n)
        local = code.local(2 * n, dtype)
        code.store(b, local, 0)
        code.store(a, local, n)
        is_two = code.apply("eq", dtype, a, code.constant(2, dtype))
        rows = [
            code.shuffle(a, b, picks),
            code.load(source, n - code.lane(n)),
            code.pack([code.extract(b, lane // 2 + lane % 2) for lane in range(n)]),
            code.load(local, 1, n),
            code.combine_lanes("max", dtype, b),
            code.cast(code.any(is_two), BOOL, dtype),
        ]
        for row, value in enumerate(rows):
            code.store(value, result, row * n + code.lane(n))
        at, offset = code.address(6 * n)
        code.effect(simd.PrefetchOp, (source, at), offset=offset)
        code.store(b, result, 6 * n)
        wanted = [x[picks], x[n:0:-1], x[n + (np.arange(n) + 1) // 2]]
        wanted += [[*x[n + 1 :], x[0]], [x[n:].max()] * n, [x.dtype.type(2) in x[:n]] * n, x[n:]]
        runs.append((got, np.array(wanted).astype(dtype.numpy)))
    kernels.run(machine)
    for got, wanted in runs:
        np.testing.assert_array_equal(got, wanted)


@machines(quick=GCC[:1])
def test_checked_indices(machine):
    kernels, runs = Kernels(), []
    for dtype, index, extent, mode, wanted in [
        (I8, -128, 300, "wrap", 172),
        (I8, -6, 5, "wrap", None),
        (I32, 5, 5, "wrap", None),
        (I32, -1, 5, "strict", None),
        (I64, (1 << 32) + 1, 5, "strict", None),
        (I64, -(1 << 63), 5, "clamp", 0),
        (I32, -1, 1 << 32, "wrap", (1 << 32) - 1),
        (U8, 255, 300, "wrap", 255),
        (U64, (1 << 64) - 1, 5, "wrap", None),
        (U64, (1 << 64) - 1, 5, "clamp", 4),
    ]:
        for lanes, live in ((1, 1), (4, 4), (4, 0)):
            got = np.full(lanes, -1, np.int64)
            code = kernels.add(np.full(lanes, index, dtype.numpy), got)
            value, mask = code.load(code.buffers[0], 0, lanes), code.below(code.lane(lanes), live)
            safe = code.check(value, dtype, extent, mode, mask)
            code.store(code.index(safe, I64), code.buffers[1], code.lane(lanes))
            runs.append((got, wanted or 0, wanted is None and live > 0))
    errors = kernels.run(machine)
    assert [(set(got), bool(error)) for (got, _, _), error in zip(runs, errors)] == [
        ({wanted}, fails) for _, wanted, fails in runs
    ]
    assert len(set(errors[errors > 0])) == np.count_nonzero(errors)


@pytest.mark.parametrize(("machine", "columns"), [*zip(GCC[:-1], (4, 2))], ids=str)
def test_a_register_tile_is_a_loop_of_fmas_that_does_not_spill(machine, columns):
    kernels, lanes = Kernels(), machine.vector_bytes // 4
    width = columns * lanes
    code = kernels.add(*(np.zeros(size, np.float32) for size in (6 * 256, 256 * width, 6 * width)))
    a, b, c = code.buffers
    with code.loop(256, [code.constant(0, F32, lanes)] * (6 * columns)) as k:
        row = [code.load(b, k.index * width + j * lanes, lanes) for j in range(columns)]
        sums = iter(k.values)
        k.values = [
            code.fma(x, y, next(sums))
            for x in (code.load(a, k.index + i * 256) for i in range(6))
            for y in row
        ]
    for place, value in enumerate(k.values):
        code.store(value, c, place * lanes)
    assembly = machine.compile(print_c(kernels.module()).text, "-S", "-o", "-")
    (loop,) = (match[2] for match in re.finditer(r"(\.L\d+):\n(.*?)j\w+\s+\1\n", assembly, re.S))
    assert loop.count("vfmadd") == 6 * columns
    assert loop.count("vbroadcastss") == 6
    assert loop.count("vmov") == columns
    assert "%rsp" not in loop and "%rbp" not in loop
