"""The logger `backlit` gets one INFO record for each program that is compiled."""

import functools
import logging
import re

import numpy as np
import pytest

import backlit as bl

X = np.ones(3, np.float32)


@pytest.fixture
def compiles(caplog, tmp_path, monkeypatch):
    """Gives the INFO messages since it was last called, with `T` for the seconds."""
    monkeypatch.setenv("BACKLIT_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.DEBUG, "backlit")

    def take():
        found = [r for r in caplog.records if (r.name, r.levelno) == ("backlit", logging.INFO)]
        caplog.clear()
        return [re.sub(r"in \d+\.\d+ s", "in T s", record.getMessage()) for record in found]

    return take


def scale(x, factor=2):
    return bl.sum(x * factor)


def test_each_compile_is_logged_once_and_no_cached_one(compiles, target):
    expected = [f"compiled scale for {target} in T s: first call"]
    for is_on_disk in (False, target != "numpy"):
        jitted = bl.jit(scale, target=target)
        jitted(X), jitted(X + 1), jitted.compile(X).ir("ten")
        assert compiles() == ([] if is_on_disk else expected)


def test_the_reason_names_the_argument_that_changed(compiles):
    jitted = bl.jit(functools.partial(scale), target="numpy", static_argnames="factor")
    jitted(X, 2), jitted(X[:2], 2), jitted(X[:2], 3)
    assert [
        message.removeprefix("compiled scale for numpy in T s: ") for message in compiles()
    ] == [
        "first call",
        "argument x was float32[3], and is now float32[2]",
        "static argument factor was 2, and is now 3",
    ]


def test_ir_and_transformations_outside_jit_are_logged(compiles, tmp_path):
    path = tmp_path / "100%s.mlir"
    path.write_text(
        "func.func @same(%x: tensor<f32>) -> tensor<f32> {func.return %x : tensor<f32>}"
    )
    bl.compile(path, target="numpy")
    assert compiles() == [f"compiled @same of {path} for numpy in T s: given as IR"]
    gradient = bl.grad(bl.jit(scale, target="cpu"))
    for _ in range(2):
        gradient(X)
    (message,) = compiles()
    assert message.startswith("compiled scale for cpu in T s: called under grad")
    bl.exp(X)  # interpreted
    assert compiles() == []
