"""Memory that is shared with other libraries, and failures that nobody reads, on the stand-in."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stand_in_support import (
    WAITS,
    Tensor,
    X,
    affine,
    api,
    counting,
    cuda,
    in_gpu_memory,
    on_gpu,
    put,
    retired,
    using_gpu,
)

import backlit as bl
from backlit.runtime.cuda.ring import DEPTH
from backlit.runtime.operands import as_leaf

pytest_plugins = ["stand_in_support"]

PINNED, MANAGED = 3, 13  # as DLPack numbers them
double = on_gpu(lambda x: x * 2)
mean = on_gpu(bl.mean)


class Described:
    """An array that has only `__cuda_array_interface__`."""

    def __init__(self, view, **fields):
        self.view = view
        self.__cuda_array_interface__ = view.__array_interface__ | fields


class DescribedTensor(Described, Tensor):
    """It has both protocols, as CuPy's arrays do."""

    place = (2, 0)


def host_memory(kind, size):
    with using_gpu(0):
        if kind == PINNED:
            retired.append(array := cuda.pagelocked_zeros(size, np.float32))
        else:
            flags = cuda.mem_attach_flags.GLOBAL
            retired.append(array := cuda.managed_zeros(size, np.float32, mem_flags=flags))
    return array


def read(address, stream):
    """Queues a read of a thousand floats."""
    cuda.memcpy_dtoh_async(seen := np.empty_like(X), address, stream)
    return seen


# The source of a copy changes.


def test_the_stand_in_reads_pinned_memory_late_and_pageable_memory_at_once(other_stream):
    sources = [host_memory(PINNED, 4), host_memory(MANAGED, 4), np.zeros(4, np.float32)]
    copies = in_gpu_memory(np.full((3, 4), 9, np.float32))
    for source, copy in zip(sources, copies):
        cuda.memcpy_htod_async(copy.ctypes.data, source, other_stream)
        source[:] = 1
    other_stream.synchronize()
    assert copies[:, 0].tolist() == [1, 1, 0]


@pytest.mark.parametrize("kind", [PINNED, MANAGED])
@pytest.mark.parametrize("protocol", ["numpy", "dlpack", "interface"])
def test_a_host_buffer_may_be_refilled_after_each_call(kind, protocol):
    buffer, results = host_memory(kind, 150_000), []
    wrap = {"numpy": np.asarray, "dlpack": lambda x: Tensor(x, (kind, 0)), "interface": Described}
    donating = on_gpu(lambda x: x + 0.5, donate_argnums=0)
    for number in range(4):
        buffer[:] = number
        whole, part = wrap[protocol](buffer), wrap[protocol](buffer[1:8:2])
        results.append([mean(whole), put(whole), put(part), donating(part)])
    buffer[:] = -1
    means = [[np.asarray(each).mean() for each in row] for row in results]
    assert means == [[n, n, n, n + 0.5] for n in range(4)]


def test_arguments_that_overflow_the_table_are_taken_at_once():
    buffers = [host_memory(PINNED, 100_000) for _ in range(2)]
    function = on_gpu(lambda x, y: x[-1] + y[-1])
    function(*buffers).block_until_ready()
    buffers[0][:], buffers[1][:] = 1, 2
    with counting() as calls:
        result = function(*buffers)
    buffers[0][:] = buffers[1][:] = 0
    assert float(result) == 3 and not calls["cuStreamSynchronize"]


def test_staging_memory_is_bounded_and_used_again(fresh_device, monkeypatch):
    monkeypatch.setattr("backlit.runtime.cuda.staging.CHUNK_BYTES", 1500)
    monkeypatch.setattr("backlit.runtime.cuda.staging.MOST_CHUNKS", 3)
    sizes = [1000, 1, 0, 375, 376, 100, 100, 100, 100, 999]
    with counting() as calls:
        copies = [put(X[:size] + size) for size in sizes]
    assert calls["cuMemHostAlloc"] == 3
    assert [copy.tolist() for copy in copies] == [(X[:size] + size).tolist() for size in sizes]


# Arrays of other libraries on the GPU.


@pytest.mark.parametrize("wrap", [Described, DescribedTensor])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:], np.s_[::2]])
@pytest.mark.parametrize("use", [double, put])
def test_a_gpu_array_may_be_overwritten_from_its_stream(wrap, part, use, other_stream):
    memory = in_gpu_memory(X)
    result = use(wrap(memory[part], stream=other_stream.handle))
    cuda.memset_d8_async(memory.ctypes.data, 0, memory.nbytes, other_stream)
    other_stream.synchronize()
    np.testing.assert_array_equal(result, X[part] * (2 if use is double else 1))


def test_a_described_array_is_read_in_place_after_its_stream(other_stream):
    memory = in_gpu_memory(np.zeros_like(X))
    double(put(X)).block_until_ready()
    cuda.memcpy_htod_async(memory.ctypes.data, X + 7, other_stream)
    with counting() as calls:
        result = double(Described(memory, stream=other_stream.handle, strides=None))
    assert [name for name in calls if "Memcpy" in name or name in WAITS] == ["cuMemcpyHtoDAsync"]
    np.testing.assert_array_equal(result, (X + 7) * 2)


@pytest.mark.parametrize("own_context", [False, True])
def test_an_array_of_pycuda_may_be_dropped_after_the_call(own_context):
    """`pycuda.autoinit` makes a context of its own."""
    from pycuda import gpuarray

    values = X.reshape(10, 100)
    with using_gpu(0):
        if own_context:
            retired.append(cuda.Device(0).make_context())
        try:
            array = gpuarray.empty(values.shape, values.dtype)
            cuda.memcpy_htod_async(array.gpudata, values)
            results = [double(array), put(array[2:5, 1:-1])]
            del array
            np.testing.assert_array_equal(results[0], values * 2)
            np.testing.assert_array_equal(results[1], values[2:5, 1:-1])
        finally:
            if own_context:
                cuda.Context.pop()


VIEWS = {
    "tokens": (np.int64, lambda x: x[0, :, :-1]),
    "targets": (np.int64, lambda x: x[0, :, 1:]),
    "permuted": (np.float16, lambda x: x.transpose(2, 0, 1)),
    "reversed": (np.bool_, lambda x: x[::-1, 1:2, ::-3]),
    "broadcast": (np.float32, lambda x: np.lib.stride_tricks.as_strided(x[1], (4, 7), (0, 8))),
    "one value": (np.float32, lambda x: np.lib.stride_tricks.as_strided(x[1], (5,), (0,))),
    "unaligned": (np.int16, lambda x: x[1:]),
    "scalar": (np.float32, lambda x: x[1, 1, 1, ...]),
    "empty": (np.float32, lambda x: x[:, :0]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_strided_array_is_copied_on_the_gpu(name):
    dtype, view_of = VIEWS[name]
    values = np.random.default_rng(0).integers(0, 2 if dtype is np.bool_ else 999, (3, 5, 37))
    with using_gpu(0):
        view = view_of(in_gpu_memory(values.astype(dtype)))
    for wrap in (Tensor, Described):
        with counting() as calls:
            copy = put(wrap(view))
        assert not calls["cuMemcpyDtoHAsync"] and not calls["cuStreamSynchronize"]
        assert calls["cuLaunchKernel"] <= 1  # as its graph is captured
        np.testing.assert_array_equal(copy, view, strict=True)
    assert not calls["cuModuleLoadDataEx"]  # a layout is compiled once


def test_a_field_of_packed_records_is_copied():
    records = np.zeros(50, [("flag", "u1"), ("value", "f4")])
    records["value"] = X[:50] / 3
    with using_gpu(0):
        field = in_gpu_memory(records)["value"]
    np.testing.assert_array_equal(put(Described(field)), X[:50] / 3)


@pytest.mark.parametrize(
    ("fields", "target", "message"),
    [
        ({}, "cuda:1", "it is on cuda:0, but the target is cuda:1"),
        ({}, "cpu", "it is on a GPU, but the target is cpu"),
        ({}, "cuda-sim", "it is on a GPU, but the target is cuda-sim"),
        ({"data": (X.ctypes.data, False)}, "cuda", "not in memory that CUDA has allocated"),
        ({"data": (0, False)}, "cuda", "address is null"),
        ({"mask": object()}, "cuda", "has a mask"),
        ({"typestr": "<c8", "shape": (5,)}, "cuda", "elements are complex64"),
        ({"typestr": ">f4"}, "cuda", "not in this machine's order"),
        ({"strides": (4, 4)}, "cuda", "malformed"),
    ],
)
def test_a_described_array_that_cannot_be_taken(fields, target, message):
    with using_gpu(0):
        array = Described(in_gpu_memory(X), **fields)
    with pytest.raises(TypeError, match=message):
        bl.device_put(array, target)


# Views of our arrays.


@pytest.mark.parametrize("end", ["donated", "deleted", "dropped"])
def test_memory_outlasts_the_consumer_of_its_interface(end, other_stream):
    step = on_gpu(affine, donate_argnums=0)
    x = step(put(X), 3.0)
    interface = x.__cuda_array_interface__
    api.cuStreamSynchronize(interface["stream"])
    seen = read(interface["data"][0], other_stream)
    if end == "donated":
        step(x, 5.0)
    elif end == "deleted":
        x.delete()
    else:
        del x  # while the consumer's read is still queued
    others = [put(np.zeros_like(X)).block_until_ready() for _ in range(3)]
    other_stream.synchronize()
    np.testing.assert_array_equal(seen, X * 3 + 1)
    assert interface["data"][0] not in [other.buffer.address for other in others]


def test_memory_that_was_shared_by_the_interface_is_used_again_in_the_end():
    kept = put(X)
    address = kept.__cuda_array_interface__["data"][0]
    kept.delete()
    addresses = {put(X).__cuda_array_interface__["data"][0] for _ in range(100)}
    assert len(addresses) < 40 and address not in addresses


# A failure that nobody reads.

pick = on_gpu(lambda x, i: x[i])
BAD, GOOD = np.array([5000]), np.array([5])
FATES = {
    "dropped": lambda bad: None,
    "dlpack": lambda bad: (bad, bad.__dlpack__(stream=1)),
    "dlpack without a stream": lambda bad: (bad, bad.__dlpack__(stream=-1)),
    "interface": lambda bad: (bad, bad.__cuda_array_interface__),
    "fed on and dropped": lambda bad: double(bad) is None,
    "fed on and exported": lambda bad: (bad, double(bad).__dlpack__(stream=1)),
    "copied and exported": lambda bad: (bad, bad.__dlpack__(stream=1, copy=True)),
}


@pytest.mark.parametrize("fate", FATES)
def test_the_next_call_raises_a_failure_that_nobody_reads(fate):
    step, state = on_gpu(affine, donate_argnums=0), put(X)
    for function, arguments in ((step, (state, 2.0)), (double, (X[:1],))):
        function.compile(*arguments)
    kept = [FATES[fate](pick(X, BAD)) for _ in range(3)]
    with using_gpu(0) as context:
        context.synchronize()
    with pytest.raises(IndexError, match=r"stand_in_sharing\.py:\d+") as caught:
        step(state, 2.0)
    origin, donations = caught.value.__notes__
    assert "earlier call" in origin and "intact" in donations
    del kept
    np.testing.assert_array_equal(step(state, 2.0), X * 2 + 1)  # it is raised once


def test_a_loop_that_never_waits_meets_its_failure():
    with pytest.raises(IndexError):
        for _ in range(DEPTH + 1):
            pick(X, BAD).__dlpack__(stream=1)
    assert [pick(X, GOOD).item() for _ in range(2)] == [5, 5]


def test_a_failure_that_is_carried_from_step_to_step_is_raised_in_the_end():
    state = pick(X, BAD)
    with pytest.raises(IndexError):
        for _ in range(5 * DEPTH + 1):
            state = double(state)
    with pytest.raises(IndexError):
        double(state).__dlpack__(stream=1)


def test_reading_another_result_raises_a_dropped_failure():
    pick(X, BAD)
    with pytest.raises(IndexError):
        pick(X, GOOD).item()
    assert pick(X, GOOD).item() == 5


LAST_CALL = """
from stand_in_support import X, bl, np, on_gpu
capsule = on_gpu(lambda x, i: x[i])(X, np.array([5000])).__dlpack__(stream=1)
"""


def test_a_failure_of_the_last_call_is_a_warning_at_exit():
    command, folder = [sys.executable, "-c", LAST_CALL], Path(__file__).parent
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert "never read failed with IndexError: <string>:3" in done.stderr, done.stderr


def test_a_result_is_written_into_another_librarys_tensor(other_stream):
    """So PyTorch gets its results, which it must be able to resize."""
    x, memory = np.arange(64, dtype=np.float32), in_gpu_memory(np.zeros(64, np.float32))
    program = on_gpu(lambda x: (x + 1, x * 2)).compile(x).program
    place = as_leaf(Described(memory, stream=other_stream.handle), program.device).buffer
    first, _ = program.run_into([x], {1: place})
    other_stream.synchronize()
    np.testing.assert_array_equal(memory, x * 2)
    np.testing.assert_array_equal(first, x + 1)
