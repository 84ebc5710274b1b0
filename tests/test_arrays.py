"""`bl.Array`, the sharing of its memory, and the reuse of it."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import backlit as bl
from backlit.dialects.budget import parse_size
from backlit.runtime.recycler import Recycler, size_class


def test_an_array_reads_as_numpy_and_as_numbers(target):
    source = np.arange(6, dtype=">f4").reshape(2, 3).T
    tree = bl.device_put({"x": source, "n": 3, "r": 0.25}, target)
    source[0, 0] = 9
    assert tree["x"].tolist() == [[0, 3], [1, 4], [2, 5]] and tree["x"].dtype == np.float32
    assert (int(tree["n"]), [0, 1, 2, 3][tree["n"]], f"{tree['r']:.1e}") == (3, 3, "2.5e-01")
    assert repr(tree["r"]) == "Array(0.25, dtype=float32)"
    for twin in (copy.deepcopy(tree["x"]), pickle.loads(pickle.dumps(tree["x"]))):
        assert twin.tolist() == tree["x"].tolist() and twin.buffer is not tree["x"].buffer
    with pytest.raises(ValueError, match="not one number"):
        float(tree["x"])


def test_a_view_is_read_only_and_outlives_its_array():
    x = bl.device_put(np.arange(5.0), "cpu")
    view = np.asarray(x)
    del x
    others = [bl.device_put(np.zeros(5), "cpu") for _ in range(3)]
    assert view.tolist() == [0, 1, 2, 3, 4] and not view.flags.writeable and others


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int8])
def test_dlpack_goes_both_ways(dtype):
    tensor = torch.arange(12).reshape(3, 4).to(dtype).T
    x = bl.device_put(tensor, "cpu")
    back = torch.from_dlpack(x)
    assert back.dtype == dtype and torch.equal(back, tensor)
    assert back.data_ptr() == x.buffer.address and x.buffer.views == 1
    del back
    assert x.buffer.views == 0


def test_dropped_buffers_are_used_again_and_idle_ones_are_bounded():
    held, addresses = {}, iter(range(1, 10**6))

    def reserve(size):
        held[address := next(addresses)] = size
        return address

    recycler = Recycler(None, reserve, lambda address, size: held.pop(address))
    first = recycler.allocate(1000).address
    kept = recycler.allocate(1000)
    assert kept.address == first != recycler.allocate(1000).address
    for megabytes in range(1, 300):
        recycler.allocate(megabytes << 20)
        assert sum(held.values()) < 700 << 20
    assert kept.address in held
    assert all(n <= size_class(n) <= n * 17 / 16 + 64 for n in range(0, 10**7, 9973))


def test_sizes_are_read_as_people_write_them():
    texts = ["64MB", "64 MiB", "1.5GiB", " 2k ", "100", "7 B", "1_000", 12, 1e3, np.int64(5)]
    sizes = [64 * 10**6, 64 << 20, 3 << 29, 2000, 100, 7, 1000, 12, 1000, 5]
    assert list(map(parse_size, texts)) == sizes
    for bad in ("", "MiB", "-1", "1e400", "12 parsecs", -1, True, float("nan"), [1]):
        with pytest.raises(bl.Error, match="is not a size"):
            parse_size(bad)


def test_an_unpickled_array_has_its_operators_in_a_new_process():
    program = "import pickle, sys; assert (pickle.load(sys.stdin.buffer) + 1).tolist() == [2, 2]"
    command = [sys.executable, "-P", "-c", program]
    subprocess.run(command, input=pickle.dumps(bl.ones(2)), check=True)
