"""Rows that do not fill whole vectors, which a CPU loads, stores and sums in ways of their own."""

import numpy as np
import pytest

import backlit as bl


def results(x, index):
    wide = bl.astype(x, bl.float32)
    gathered = bl.take_along_axis(x, index, 1)
    return x[:, ::-1], x + x[0], wide.sum(0), wide.max(1), wide.min(1), gathered


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_rows_of_odd_lengths(compiled_target, dtype):
    """Small whole numbers, so that every sum is exact. The rows span several pages."""
    rng = np.random.default_rng(0)
    arguments = [
        (rng.integers(-50, 50, shape).astype(getattr(bl, dtype)), rng.integers(0, shape[1], shape))
        for shape in [(1500, 3), (70, 299)]
    ]
    if dtype != "int8":
        arguments[1][0][5, -1] = arguments[1][0][6, 100] = np.nan
    function = lambda arguments: [results(*each) for each in arguments]
    ours, expected = (bl.jit(function, target=t)(arguments) for t in (compiled_target, "numpy"))
    for x, y in zip(bl.tree.leaves(ours), bl.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(x, np.float32), np.asarray(y, np.float32))
