"""The machine's description, the roofline, and the fusions that it refuses. Nothing is timed."""

import re
from dataclasses import replace

import numpy as np
import pytest

import backlit as bl
from backlit import nn
from backlit.dialects import kern
from backlit.dialects.parsing import new_context, parse, to_text
from backlit.dialects.target import HOPPER, Target, target_of
from backlit.passes.costs import Work, cycles
from backlit.passes.costs.roofline import has_slow_l3
from backlit.passes.fuse import Fuse
from backlit.passes.nests import Kernel
from backlit.passes.stages import lower
from backlit.runtime.cpu.hardware import cache_fields

XEON = Target(vector_bytes=64, registers=32, threads=2, l2_bytes=1280 << 10, cache_bandwidth=8)
MACHINES = {"avx2": Target(), "xeon": XEON, "many": Target(threads=64), "h100": HOPPER}
on_each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)


def lowered(function, shapes, machine, to):
    arguments = [np.zeros(shape, np.float32) for shape in shapes]
    module = bl.jit(function, target="numpy").compile(*arguments).module("grad").clone()
    machine.attach(module)
    lower(module, machine.kind, to)
    return module


def fused(function, shapes, machine):
    """The nests, and the text with the reasons for keeping them apart."""
    module = lowered(function, shapes, machine, "ten")
    Fuse(explain=True).apply(new_context(), module)
    kernels = (Kernel.read(op) for op in module.ops if isinstance(op, kern.KernelOp))
    return [nest for kernel in kernels for nest in kernel.nests], to_text(module)


def block(x, w, b, v, c):
    return x + (nn.gelu(nn.layer_norm(x) @ w + b) @ v + c)


def summed_block(x, w, b, v, c):
    """`block` with its products as sums, which a CPU fuses as it does any reduction."""
    hidden = nn.gelu((nn.layer_norm(x).T * w).sum(0) + b)
    return x + ((hidden[:, None] * v).sum(0) + c)


def block_shapes(rows, width, inner):
    return [(rows, width), (width, inner), (inner,), (inner, width), (width,)]


def turned(x, w, b, v, c):
    return block(x, w.T, b, v.T, c)


def gated(x, gate, up, down):
    return x + (nn.silu(x @ gate.T) * (x @ up.T)) @ down.T


THIN = {
    **{f"{rows} rows": (block, block_shapes(rows, 768, 3072)) for rows in (1, 2, 8)},
    "wide": (block, block_shapes(1, 2048, 8192)),
    "odd": (block, block_shapes(1, 1001, 4003)),
    "turned": (turned, [(1, 768), (3072, 768), (3072,), (768, 3072), (768,)]),
    "gated": (gated, [(1, 768), (2048, 768), (2048, 768), (768, 2048)]),
    "chain": (lambda x, a, b: b @ bl.tanh(a @ x), [(1024,), (1024, 1024), (1024, 1024)]),
    "softmax": (lambda x, a, b: nn.softmax(x @ a) @ b, [(1, 512), (512, 4096), (4096, 512)]),
    "rows and columns": (lambda a, b: a.sum(1) + b.sum(0), [(1024, 1024), (1024, 1024)]),
}


def matrices_of(nest):
    return [load for load in nest.loads if load.buffer.count >= 1 << 18]


@on_each_machine
@pytest.mark.parametrize("name", THIN)
def test_the_matrices_of_a_nest_are_contiguous_along_one_axis(name, machine):
    nests, _ = fused(*THIN[name], machine)
    assert sum(len(matrices_of(nest)) for nest in nests) >= 2
    for nest in nests:
        loads = matrices_of(nest)
        assert any(all(load.offset.stride(axis) == 1 for load in loads) for axis in nest.axes)


@on_each_machine
def test_a_refusal_has_a_reason(machine):
    _, text = fused(summed_block, block_shapes(1, 768, 3072), machine)
    assert "it would be slower: no axis is contiguous in both" in text


def test_two_products_along_the_same_rows_stay_fused():
    shapes = [(1, 768), (3072, 768), (3072,), (3072, 768), (768,)]
    nests, _ = fused(lambda x, w, b, v, c: summed_block(x, w.T, b, v, c), shapes, XEON)
    assert max(len(matrices_of(nest)) for nest in nests) == 2


def test_a_narrow_block_stays_apart_on_a_cpu_but_saves_a_launch_on_a_gpu():
    shapes = block_shapes(1, 256, 1024)
    on_cpu, on_gpu = (fused(summed_block, shapes, x)[0] for x in (XEON, HOPPER))
    assert [max(len(matrices_of(nest)) for nest in each) for each in (on_cpu, on_gpu)] == [1, 2]


def test_small_nests_fuse_whatever_their_strides():
    nests, _ = fused(lambda a, b: a.sum(1) + b.sum(0), [(8, 8), (8, 8)], XEON)
    assert len(nests) == 1


def test_a_fusion_that_idles_cores_is_refused_where_there_are_cores():
    def scaled(x):
        return bl.sin(bl.tanh(x / x.max(1, keepdims=True)))

    (alone, _), (many, text) = (fused(scaled, [(2, 30000)], Target(threads=n)) for n in (1, 64))
    assert (len(alone), len(many)) == (1, 2) and "cores would be idle" in text


def test_costly_work_on_the_sums_of_short_rows_keeps_its_vectors():
    nests, text = fused(lambda x: bl.sin(bl.log1p(x.sum(1))) ** 1.5, [(1 << 16, 16)], XEON)
    assert len(nests) == 2 and "lanes idle" in text


def test_only_cheap_work_joins_a_serial_scan():
    costly, _ = fused(lambda x: bl.cumulative_sum(bl.tanh(bl.exp(x))), [(1 << 20,)], XEON)
    cheap, _ = fused(lambda x: bl.cumulative_sum(x * 2), [(1 << 20,)], XEON)
    assert (len(costly), len(cheap)) == (2, 1)


def test_what_stays_apart_is_right(target):
    def step(x, w, b, v, c):
        return bl.cumulative_sum(bl.tanh(bl.exp(block(x, w, b, v, c))), axis=1)

    random = np.random.default_rng(0)
    arguments = [random.standard_normal(s, np.float32) / 16 for s in block_shapes(1, 129, 515)]
    wanted = bl.jit(step, target="numpy")(*arguments)
    np.testing.assert_allclose(bl.jit(step, target=target)(*arguments), wanted, rtol=1e-5)


def test_the_roofline_takes_the_longer_of_arithmetic_and_traffic():
    machine = Target(threads=4)  # each core: 32 flops, and 8 bytes of memory or 32 of cache
    assert cycles(Work(flops=1280, bytes=32), machine) == 10
    assert cycles(Work(flops=1280, bytes=3200), machine) == 100
    assert cycles(Work(flops=1280, bytes=32), machine, cores=1) == 40
    assert cycles(Work(flops=1280), replace(machine, fma=0)) == 20
    assert cycles(Work(half_flops=1280), machine) == 10
    assert cycles(Work(half_flops=1 << 20), HOPPER) < cycles(Work(flops=1 << 20), HOPPER)


def test_the_blocks_of_a_matmul_follow_the_l2_up_to_the_tuned_size():
    def block_elements(l2_bytes):
        machine = replace(XEON, threads=1, l2_bytes=l2_bytes)
        text = to_text(lowered(lambda a, b: a @ b, [(2048, 2048)] * 2, machine, "kern"))
        rows, columns = re.search(r"\brows = (\d+), columns = (\d+)", text).groups()
        return int(rows) * int(columns)

    assert block_elements(256 << 10) < block_elements(1 << 20) == block_elements(4 << 20)


@pytest.mark.parametrize("slow_l3", [0, 1])
def test_stored_ir_may_say_slow_l3(slow_l3):
    text = (
        f"builtin.module attributes {{host.target = #host.target<cpu, slow_l3 = {slow_l3}>}} {{}}"
    )
    machine = target_of(parse(text))
    assert has_slow_l3(machine) == slow_l3
    assert target_of(parse(to_text(parse(text)))) == machine


def linux(folder, caches, vendor="AuthenticAMD", family=25, model=17):
    for number, cache in enumerate(caches):
        (index := folder / f"cache/index{number}").mkdir(parents=True)
        for name, value in zip(("level", "size", "shared_cpu_map"), cache):
            (index / name).write_text(f"{value}\n")
    info = f"processor\t: 0\nvendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t\t: {model}\n\n"
    (folder / "cpuinfo").write_text(info)
    return cache_fields(folder, folder / "cpuinfo")


def test_caches_are_read_from_linux(tmp_path):
    with_smt = [(1, "32K", "0001,0001"), (2, "1024K", "0001,0001"), (3, "32768K", "00ff,00ff")]
    assert linux(tmp_path / "smt", with_smt) == {"l2_bytes": 1 << 20, "l3_bytes": 32 << 20}
    assert linux(tmp_path / "cluster", [(1, "32K", 1), (2, "2048K", "f")]) == {"l2_bytes": 1 << 19}


def test_caches_that_are_not_told_keep_their_defaults(tmp_path):
    assert linux(tmp_path, [(1, "", 1), (2, "0K", 1), (3,)]) == {}
    assert cache_fields(tmp_path / "absent", tmp_path / "absent") == {}


@pytest.mark.parametrize(
    ("model", "is_slow"), [(0x6A, True), (0x8C, False)], ids=["xeon", "laptop"]
)
def test_a_slow_l3_goes_with_the_processor_and_not_with_its_vectors(model, is_slow, tmp_path):
    fields = linux(tmp_path, [(2, "1280K", 1)], "GenuineIntel", 6, model)
    assert has_slow_l3(Target().with_fields(fields)) == is_slow
