"""Each of the simulator's checks, with a faulty kernel that it catches; and its counts.

The kernels are CUDA source on backlit's header. A faulty line is marked `// here`.
"""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
from cuda_resources import CAPABILITIES, compile_cubin

import backlit as bl
from backlit.runtime.cuda.simulator import machine

HEADER = (Path(bl.__file__).parent / "codegen" / "cuda.cuh").read_text()
COUNT, THREADS, SHARED_BYTES = 2048, 64, 8192
START = f"""
  auto x = bl_global<f32>(table, ref, {COUNT});
  auto s = bl_shared<f32>(0, {SHARED_BYTES // 4});
  i32 t = threadIdx.x;
"""

FAULTY = {
    "past_the_end": (
        "global access out of bounds",
        f"store(x, {COUNT - THREADS + 1} + t, 0); // here",
    ),
    "before_the_start": ("global access out of bounds", "load(x, t - 1); // here"),
    "past_the_shared_end": (
        "shared access out of bounds",
        f"store(s, {SHARED_BYTES // 4}, 0); // here",
    ),
    "past_the_allocation": (
        "not inside one live",
        f"bl_global<f32>(table, ref + 16, {COUNT}); // here",
    ),
    "past_the_launch": (
        "shared buffer out of bounds",
        f"bl_shared<f32>({SHARED_BYTES}, 1); // here",
    ),
    "misaligned_global": ("misaligned global access", "load<4>(x, 4 * t + 2); // here"),
    "misaligned_shared": (
        "misaligned shared access",
        "store(s, 2 * t + 1, load<2>(x, 0)); // here",
    ),
    "misaligned_matrix": ("misaligned shared access", "load_matrices(s, 4 * t + 2); // here"),
    "read_after_write": (
        "race: this reads what thread 0 wrote",
        "store(s, t, 1);\nload(s, 0); // here",
    ),
    "write_after_write": (
        "race: this overwrites what thread 0 wrote",
        "store(s, t / 2, 1); // here",
    ),
    "write_after_read": (
        "race: this overwrites what thread 0 read",
        "store(s, t, 1);\n__syncthreads();\nif (t == 0) load(s, 40);\nstore(s, t, 2); // here",
    ),
    "write_after_reads": (
        "race: this overwrites what several threads read",
        "store(s, t, 1);\n__syncthreads();\nload(s, 0);\nif (t == 63) store(s, 0, 2); // here",
    ),
    "a_shuffle_is_no_barrier": (
        "shared-memory race",
        "store(s, t, 1);\n__shfl_xor_sync(~0u, t, 1);\nload(s, t ^ 1); // here",
    ),
    "race_through_another_type": (
        "shared-memory race",
        "store(s, t, 1);\nif (t) load(bl_shared<f16>(0, 2), 1); // here",
    ),
    "race_between_blocks": ("global-memory race.*another block", "store(x, t, 0); // here"),
    "in_place_shift": (
        "global-memory race: this reads",
        "if (t == 0) store(x, blockIdx.x, load(x, blockIdx.x + 1)); // here",
    ),
    "uninitialized": (
        "uninitialized shared memory",
        "if (t < 63) store(s, t, 1);\n__syncthreads();\nload(s, t); // here",
    ),
    "left_by_another_block": (
        "uninitialized shared memory",
        "if (blockIdx.x) store(s, t, 1);\nload(s, t); // here",
    ),
    "no_wait": (
        "not yet arrived",
        "async_copy<4>(s, 4 * t, x, 4 * t, true);\nasync_commit();\n"
        "__syncthreads();\nload(s, t); // here",
    ),
    "no_commit": (
        "not yet arrived",
        "async_copy<1>(s, t, x, t, true);\nasync_wait<0>();\nload(s, t); // here",
    ),
    "too_short_a_wait": (
        "not yet arrived",
        "async_copy<1>(s, t, x, t, true);\nasync_commit();\nasync_copy<1>(s, 64 + t, x, t, true);\n"
        "async_commit();\nasync_wait<1>();\nload(s, t);\nload(s, 64 + t); // here",
    ),
    "no_barrier_after_the_wait": (
        "shared-memory race",
        "async_copy<1>(s, t, x, t, true);\nasync_commit();\nasync_wait<0>();\nload(s, 0); // here",
    ),
    "store_under_a_copy": (
        "unfinished copy",
        "async_copy<1>(s, t, x, t, true);\nstore(s, t, 0); // here",
    ),
    "skipped_barrier": ("divergent barrier.*has ended", "if (t < 32) __syncthreads(); // here"),
    "two_barriers": (
        "divergent barrier.*on line",
        "if (t % 2 == 0) __syncthreads();\nelse __syncthreads(); // here",
    ),
    "half_a_shuffle": (
        "divergent.*a shuffle",
        "if (t % 32 < 16) __shfl_xor_sync(~0u, t, 1); // here",
    ),
}

FILL = "for (i32 i = t; i < 2048; i += 64) store(s, i, 0);\n__syncthreads();\n"
# What is counted on the last line, for one block of two warps.
COUNTED = {
    "coalesced": ("load(x, t);", {"sectors_read": 8}),
    "unaligned": ("load(x, t + 1);", {"sectors_read": 10}),
    "strided": ("store(x, 8 * t, 0);", {"sectors_written": 64}),
    "one_address": ("load(x, 5);", {"sectors_read": 2}),
    "vectors_in_a_loop": ("for (i32 i = 0; i < 3; ++i) load<4>(x, 4 * t);", {"sectors_read": 96}),
    "all_banks": (FILL + "load(s, t);", {"shared_requests": 2}),
    "broadcast": (FILL + "load(s, 7);", {"shared_requests": 2}),
    "two_to_a_bank": (FILL + "load(s, 2 * t);", {"shared_requests": 2, "bank_conflicts": 2}),
    "one_bank": (FILL + "load(s, 32 * t);", {"shared_requests": 2, "bank_conflicts": 62}),
    "wide_accesses": (FILL + "load<4>(s, 4 * t);", {"shared_requests": 2}),
    "unswizzled_rows": (
        FILL + "load_matrices(s, 32 * t);",
        {"shared_requests": 2, "bank_conflicts": 56},
    ),
}

WORKING = {
    "lanes": """
      store(x, t, __shfl_up_sync(~0u, t, 3));
      store(x, 64 + t, __shfl_sync(~0u, t, 35));
      store(x, 128 + t, __ballot_sync(~0u, t % 32 == t / 32 + 2));""",
    "zero_fill": """
      store(s, t, 9);
      async_copy<1>(s, t, x, t, t < 40);
      async_commit();
      async_wait<0>();
      store(x, t, load(s, t));""",
    "grid": """
      store(s, t, 100 * blockIdx.x + t);
      f32 own = load(x, 64 * blockIdx.x + t);
      for (i32 i = 0; i < 2; ++i) {
        grid_barrier();
        store(x, 64 * ((blockIdx.x + 1) % 3) + t, own + load(s, 63 - t));
        grid_barrier();
        own = load(x, 64 * blockIdx.x + t);
      }""",
    "grid_left_early": "if (blockIdx.x) grid_barrier();",
    "grid_uninitialized": """
      if (blockIdx.x) store(s, t, 1);
      grid_barrier();
      load(s, t);""",
    "narrow": """
      for (i32 i = t; i < 1024; i += 64) {
        store(x, 1024 + i, round_bf16(load(x, i)));
        store(x, i, round_f16(load(x, i)));
      }""",
}

BODIES = {name: body for name, (_, body) in FAULTY.items()}
BODIES |= {name: body for name, (body, _) in COUNTED.items()} | WORKING
SOURCE = HEADER + "".join(
    f'extern "C" __global__ void __launch_bounds__(64) {name}(const u64 *table, u64 ref) {{'
    f"{START}{body}\n}}\n"
    for name, body in BODIES.items()
)


@pytest.fixture(scope="module")
def module():
    return machine.Module(machine.build(SOURCE), SOURCE)


def launch(module, name, values=0, blocks=1, threads=THREADS, counts=None, **options):
    """The kernel's buffer after it has run."""
    address = machine.core().sim_allocate(4 * COUNT)
    try:
        x = np.ctypeslib.as_array((ctypes.c_float * COUNT).from_address(address))
        x[:] = values
        table = np.array([address], np.uint64)
        arguments = table.ctypes.data, 0
        shape = blocks, threads, SHARED_BYTES
        machine.Function(module, name).launch(*shape, arguments, counts, **options)
        return x.copy()
    finally:
        machine.core().sim_free(address)


def line_in(name, text):
    start = SOURCE.index(f" {name}(const")
    return SOURCE.count("\n", 0, SOURCE.index(text, start)) + 1


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_reported_with_its_kernel_and_line(module, name):
    place = f"kernel {name}, line {line_in(name, '// here')}: "
    blocks = 2 if "block" in name or name == "in_place_shift" else 1
    with pytest.raises(machine.KernelFault, match=f"{place}.*{FAULTY[name][0]}.*\n.*// here"):
        launch(module, name, blocks=blocks)
    assert launch(module, "zero_fill", 1)[0] == 1  # and it leaves nothing behind


def test_a_launch_past_the_limits_is_refused(module):
    with pytest.raises(machine.KernelFault, match="1024 threads"):
        launch(module, "coalesced", threads=1025)
    with pytest.raises(machine.KernelFault, match="needs a whole warp"):
        launch(module, "lanes", threads=48)


@pytest.mark.parametrize("name", COUNTED)
def test_counts(module, name):
    body, wanted = COUNTED[name]
    counts = machine.Function(module, name).new_counts()
    launch(module, name, counts=counts)
    found = dict(zip(machine.COUNTERS, counts[line_in(name, body.splitlines()[-1])]))
    assert found == dict.fromkeys(machine.COUNTERS, 0) | wanted


def test_blocks_keep_their_registers_and_shared_memory_across_the_grids_barrier(module):
    values = wanted = np.arange(192.0).reshape(3, 64)
    for _ in range(2):
        wanted = np.roll(wanted + 100 * np.arange(3)[:, None] + np.arange(64)[::-1], 1, axis=0)
    got = launch(module, "grid", np.resize(values, COUNT), blocks=3, is_cooperative=True)
    np.testing.assert_array_equal(got[:192], wanted.ravel())


@pytest.mark.parametrize(
    ("name", "is_cooperative", "message"),
    [
        ("grid", False, "needs a cooperative launch"),
        ("grid_left_early", True, "divergent barrier: block 0 is at the kernel's end"),
        ("grid_uninitialized", True, "uninitialized shared memory .block 0"),
    ],
)
def test_a_wrong_use_of_the_grids_barrier(module, name, is_cooperative, message):
    with pytest.raises(machine.KernelFault, match=message):
        launch(module, name, blocks=3, is_cooperative=is_cooperative)


def test_shuffles_and_ballots(module):
    up, named, votes = launch(module, "lanes")[:192].reshape(3, 64)
    threads = np.arange(64)
    np.testing.assert_array_equal(up, np.where(threads % 32 < 3, threads, threads - 3))
    np.testing.assert_array_equal(named, threads // 32 * 32 + 3)
    np.testing.assert_array_equal(votes, 4 << threads // 32)


def test_a_masked_copy_fills_with_zeros(module):
    np.testing.assert_array_equal(launch(module, "zero_fill", 5)[:64], [5] * 40 + [0] * 24)


def test_16_bit_floats_round_as_in_numpy(module):
    random = np.random.default_rng(0)
    x = (random.standard_normal(1024) * 2.0 ** random.integers(-28, 18, 1024)).astype(np.float32)
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25]
    x[:13] = *ties, 65519.9, 65520, 2**-14 - 2**-26, -0.0, np.inf, np.nan, 3.4e38
    halves, bfloats = launch(module, "narrow", np.tile(x, 2)).reshape(2, -1)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(halves, x.astype(np.float16))
        np.testing.assert_array_equal(bfloats, x.astype(bl.bfloat16).astype(np.float32))


def test_these_kernels_are_real_cuda():
    for capability in CAPABILITIES:
        assert set(compile_cubin(SOURCE, capability)[1]) == set(BODIES)


RACY = """
simt.kernel @racy(%y: memref<64xf32>) grid 1 block 64 shared 256 {
  %tile = simt.shared at 0 : memref<64xf32>
  %thread = simt.thread : i32
  %first = arith.constant 0 : i32
  %one = arith.constant 1.0 : f32
  simt.store %one to %tile[%thread]
  BARRIER
  %v = simt.load %tile[%first] : f32
  simt.store %v to %y[%thread]
}
host.program @main arena 0 {
  %y = host.result 0 : memref<64xf32>
  host.launch @racy() -> (%y)
}
"""


def test_a_fault_in_handwritten_ir_points_into_its_source():
    assert np.asarray(
        bl.compile(RACY.replace("BARRIER", "simt.barrier"), target="cuda-sim")()
    ).all()
    racy = bl.compile(RACY.replace("BARRIER", ""), target="cuda-sim")
    with pytest.raises(bl.Error, match="shared-memory race") as caught:
        racy()
    line = int(re.match(r"kernel racy, line (\d+)", str(caught.value))[1])
    assert "load(shared" in racy.source.splitlines()[line - 1]


def test_a_missing_compiler_is_named_with_its_cure(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(bl.Error, match=r"no-such-compiler.*install g\+\+"):
        bl.jit(lambda x: x + 1, target="cuda-sim")(1.0)
