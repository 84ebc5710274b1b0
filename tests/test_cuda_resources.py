"""What the benchmark workloads compile to, by NVRTC for sm_80 and sm_90. None of this runs."""

import re
from dataclasses import replace
from itertools import product

import pytest
from cuda_resources import CAPABILITIES, compile_cubin, instructions
from cuda_workloads import lowered, lowered_step, workloads

import backlit as bl
from backlit.dialects import simt
from backlit.dialects.target import CUDA, HOPPER

IN_CI = {"mlp": False, "gpt": True, "lstm": True, "rows": True}  # whether in 16 bits


def variants():
    """CI takes the standard sizes in one type each, written one way."""
    for sizes, variant, half in product(("standard", "odd", "gpu"), ("plain", "nn"), (False, True)):
        for name in workloads.SIZES[sizes]:
            if (name, half) in (("gpt2", False), ("lamb", True)):
                continue
            is_sampled = (sizes, variant) == ("standard", "plain") and IN_CI.get(name) == half
            marks = [] if is_sampled else [pytest.mark.slow]
            label = f"{name}-{sizes}-{variant}-{'bf16' if half else 'f32'}"
            yield pytest.param(name, sizes, variant, half, marks=marks, id=label)


@pytest.mark.parametrize(("name", "sizes", "variant", "half"), list(variants()))
def test_no_kernel_spills_and_16_bit_products_use_tensor_cores(name, sizes, variant, half):
    workload = replace(workloads.find(name, sizes), half=half)
    if hasattr(workload, "layers"):  # further layers repeat the kernels of these
        workload = replace(workload, layers=1 if variant == "plain" else 2)
    for capability, target in zip(CAPABILITIES, (CUDA, HOPPER)):
        _, source = lowered_step(workload, variant, target)
        cubin, resources = compile_cubin(source.text, capability)
        assert {
            k: used for k, used in resources.items() if used.spilled_bytes or used.stack_bytes
        } == {}
        if not half:
            continue
        # A product that became a plain sum would have another name, and escape the checks below.
        assert name == "rows" or any(kernel.startswith("matmul") for kernel in source.kernels)
        for kernel, found in instructions(cubin).items():
            if "group_mma" in source.kernels[kernel]:
                assert any(each.startswith("HGMMA") for each in found), kernel
            elif kernel.startswith(("matmul", "attention")):
                assert found["HMMA.16816.F32.BF16"], kernel
                assert any(each.startswith("LDSM") for each in found), kernel


@pytest.mark.parametrize(
    ("dtype", "size", "stride", "instruction"),
    [(bl.bfloat16, 3, 2, "HMMA.16816.F32.BF16"), ("float16", 3, 1, "HMMA.16816.F32")],
)
def test_a_16_bit_convolution_and_its_gradients_use_tensor_cores(dtype, size, stride, instruction):
    def step(x, w):
        y, pullback = bl.vjp(lambda x, w: bl.nn.conv2d(x, w, None, stride, size // 2), x, w)
        return y, pullback(y)

    _, source = lowered(step, ((32, 64, 28, 28), dtype), ((128, 64, size, size), dtype))
    cubin, resources = compile_cubin(source.text, 80)
    products = 2 + stride**2  # the input's gradient has one for each phase of the stride
    assert sum(found[instruction] > 0 for found in instructions(cubin).values()) == products
    assert not any(used.spilled_bytes for used in resources.values())


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (16384, 768, 3072), (768, 768, 16384)])
def test_a_large_product_has_large_tiles_and_copies_ahead(shape):
    m, n, k = shape
    _, source = lowered(lambda a, b: a @ b, ((m, k), bl.bfloat16), ((k, n), bl.bfloat16))
    kernel = next(name for name in source.kernels if name.startswith("matmul"))
    text = source.kernels[kernel]
    sums = int(re.search(r"f32 local\d+\[(\d+)\]", text)[1])
    assert 256 * sums >= 128 * 64 and "async_wait<2>" in text  # so three tiles are on their way
    cubin, resources = compile_cubin(source.text, 90)
    assert instructions(cubin)[kernel]["LDGSTS.E.BYPASS.128"] and not resources[kernel].stack_bytes


def test_aligned_vectors_move_128_bits():
    function = lambda x, y: (x * 2, bl.nn.softmax(y))
    _, source = lowered(function, ((1 << 20,), "float32"), ((512, 2048), bl.bfloat16))
    for found in instructions(compile_cubin(source.text, 80)[0]).values():
        moves = {each for each in found if re.match("LDG|STG", each) and "SYS" not in each}
        assert moves - {"LDG.E.64"} == {"LDG.E.128", "STG.E.128"}  # the table's slots are 64 bits


def test_shapes_past_the_limits_still_get_a_launch():
    """More rows than a grid has in y or z, a row and a head beyond shared memory, 2^33 elements."""

    def function(tall, wide, huge, q):
        attended = bl.nn.attention(q, q, q)
        return bl.nn.softmax(tall), bl.nn.softmax(wide), huge.T + 1, tall.T @ tall, attended

    shapes = (1 << 26, 3), (3, 1 << 22), (1 << 17, 1 << 16), (64, 4096)
    plan, source = lowered(function, *((shape, "float32") for shape in shapes))
    for kernel in plan.kernels.values():
        assert kernel.tasks <= simt.MAX_BLOCKS and kernel.shared_bytes <= CUDA.shared_bytes
    assert len(compile_cubin(source.text, 80)[1]) == len(plan.kernels)


@pytest.mark.parametrize("dtype", [bl.bfloat16, pytest.param("float32", marks=pytest.mark.slow)])
def test_block_sparse_attention_does_not_spill(dtype):
    def loss(q, k, v, doc):
        cap = lambda s, b, h, i, j: 30 * bl.tanh(s / 30)
        same = lambda b, h, i, j: doc[b, i] == doc[b, j]
        return bl.sum(bl.nn.attention(q, k, v, causal=True, score_mod=cap, mask_mod=same) ** 2)

    arguments = *[((2, 4, 1024, 64), dtype)] * 3, ((2, 1024), "int32")
    for capability, target in zip(CAPABILITIES, (CUDA, HOPPER)):
        _, source = lowered(bl.grad(loss, (0, 1, 2)), *arguments, target=target)
        resources = compile_cubin(source.text, capability)[1]
        assert [k for k, used in resources.items() if used.spilled_bytes or used.stack_bytes] == []


def test_attention_needs_memory_in_proportion_to_its_length():
    loss = lambda *qkv: bl.sum(bl.nn.attention(*qkv, causal=True) ** 2)
    gradient = bl.grad(loss, (0, 1, 2))
    short, long = (lowered(gradient, *[((4, n, 64), "float32")] * 3)[0] for n in (512, 8192))
    assert 0 < long.arena_bytes <= 16 * short.arena_bytes
