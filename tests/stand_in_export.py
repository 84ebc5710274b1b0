"""Exports for CUDA, on the stand-in driver. See test_cuda_driver.py.

That driver is written in Python, so a C program runs here as a library whose `main` is called.
"""

import ctypes
import os
import shutil

import numpy as np
import pytest
from export_cases import (
    DATA,
    EXAMPLE,
    assert_same,
    build,
    checked,
    losses_in,
    make,
    normal,
    recurrent,
    start,
    train,
)
from stand_in_support import driver

import backlit as bl
from backlit.runtime.cuda import hardware

pytest_plugins = ["stand_in_support"]


def run_main(source, folder, *arguments):
    library = ctypes.CDLL(build(source, folder, "-shared", "-fPIC"))
    words = [os.fsencode(each) for each in (source.stem, *arguments)]
    try:
        return library.main(len(words), (ctypes.c_char_p * len(words))(*words))
    finally:
        libc = ctypes.CDLL(None)
        libc.fflush(None)
        libc.dlclose(ctypes.c_void_p(library._handle))  # the next one has another libstep.so


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    checked("cuda").export(folder := tmp_path_factory.mktemp("export"))
    return folder


def test_right_and_wrong_calls_from_c(folder, tmp_path):
    allocations = set(driver._allocations)
    assert run_main(DATA / "calls.c", shutil.copytree(folder, tmp_path / "copy")) == 0
    assert set(driver._allocations) == allocations and not driver._contexts()


@pytest.mark.slow
def test_the_example_trains_from_c(tmp_path, capfd):
    make(tmp_path, tmp_path / "losses.txt", flags="--arch sm_90")
    before = driver.graphs_run
    assert run_main(EXAMPLE / "train.c", tmp_path, tmp_path, "2") == 0
    expected = losses_in((tmp_path / "losses.txt").read_text())
    np.testing.assert_allclose(losses_in(capfd.readouterr().out), expected, rtol=1e-5)
    assert driver.graphs_run - before == 2 * len(expected)


def test_a_step_that_was_compiled_for_the_cpu_exports_for_a_gpu(tmp_path):
    executable = recurrent("cpu").compile(*start(), 0.9, normal(2, 3, 5), rate=0.1)
    executable.export(tmp_path, arch="sm_90")
    assert_same(train(bl.load_executable(tmp_path, "cuda:1")), train(executable), 1e-5)


def test_a_cooperative_launch_from_python_in_a_profile_and_from_an_export(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKLIT_CUDA_TARGET", "threads=2,cooperative_foreach=1")
    xs, scaled = [normal(20001), normal(9)], lambda xs: bl.foreach(lambda x: x / bl.max(x), xs)
    executable = bl.jit(scaled, target="cuda").compile(xs)
    assert "simt.grid_barrier" in executable.ir("simt") and executable.profile(xs).kernels
    executable.export(tmp_path)
    for step in (executable, bl.load_executable(tmp_path)):
        for got, x in zip(step(xs), xs, strict=True):
            np.testing.assert_array_equal(got, x / x.max())


@pytest.mark.usefixtures("fresh_device")
def test_loading_looks_for_no_compiler(folder, monkeypatch):
    monkeypatch.delattr(hardware, "choose_compiler")
    w, x = np.arange(8, dtype=np.float32), np.ones((2, 8), np.float32)
    params, rest, picked = bl.load_executable(folder)({"w": w}, x, np.int32(5), 3)
    assert params["w"].device == "cuda" and params["w"].tolist() == (w + 2).tolist()
    assert rest.tolist() == [[2] * 8] and float(picked) == 8


@pytest.mark.usefixtures("fresh_device")
@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("capability", (8, 6), "is for sm_90, and GPU 0 is sm_86"),
        ("capability", (10, 0), "GPU 0 is sm_100"),
        ("version", 12080, "supports CUDA 12.8, and the library needs 13.0"),
    ],
)
def test_the_library_checks_the_card_and_the_driver(folder, monkeypatch, field, value, message):
    monkeypatch.setattr(driver, field, value)
    with pytest.raises(bl.Error, match=message):
        bl.load_executable(folder)
