"""Tensors shared with PyTorch on a real GPU. `stand_in_cases.py` has the same without one."""

import pytest
import torch

import backlit as bl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("side_stream", [False, True])
def test_each_library_waits_for_the_other(side_stream):
    square = bl.jit(lambda x: x @ x, target="cuda")
    ones = torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for scale in (1.0, 2.0, 3.0):
            x = ones @ ones * (scale / 4096)  # still running when it is handed over
            result = torch.from_dlpack(square(x))
            assert result.is_cuda and bool((result == 4096 * scale**2).all())
