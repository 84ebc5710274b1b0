"""Seeded samples of `make torch-ops` and `make torch-programs`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_conformance import programs
from torch_conformance.compare import difference

import backlit as bl
from backlit.interop.torch.rules import table


def test_a_sample_of_pytorchs_own_ops_and_modules():
    """In a process of its own, since importing PyTorch's tests changes its settings."""
    command = [sys.executable, "-m", "torch_conformance.ops", "--entries=20", "--samples=3"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    done = subprocess.run(
        [*command, "--jobs=1"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": compiled\n") >= 10


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program(seed):
    assert programs.check(seed, "numpy" if seed % 4 else "cpu") == ("agree", "")


def test_a_wrong_rule_is_found(monkeypatch):
    monkeypatch.setitem(table.RULES, "aten::mul", lambda out, x, y: bl.multiply(x, y) * 1.000001)
    assert "differ" in {programs.check(seed, "numpy")[0] for seed in range(3)}


@pytest.mark.parametrize(
    "change", [lambda x: x + 1e-3, lambda x: x.double(), lambda x: x.t().contiguous().t()]
)
def test_values_types_and_strides_are_compared(change):
    x = torch.eye(3)
    assert difference({"result": [x]}, {"result": [x]}) is None
    assert difference({"result": [change(x)]}, {"result": [x]})
