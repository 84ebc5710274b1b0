"""Random numbers have their distributions, are independent, and are equal on every target."""

import math

import numpy as np
import pytest

import backlit as bl

KEY, COUNT = bl.random.key(7), 40_000
LIMIT = 2 / math.sqrt(COUNT)  # chance exceeds this Kolmogorov distance once in 1,500


def distance(samples, distribution):
    ordered = np.sort(np.asarray(samples).astype(np.float64))
    return np.abs(distribution(ordered) - (np.arange(COUNT) + 0.5) / COUNT).max()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_floats(dtype):
    unit, ranged = bl.random.uniform(KEY, COUNT, dtype), bl.random.uniform(KEY, COUNT, dtype, -2, 3)
    normal = bl.random.normal(KEY, COUNT, dtype)
    assert unit.dtype.name == ranged.dtype.name == normal.dtype.name == dtype
    assert 0 <= unit.min() <= unit.max() < 1 and -2 <= ranged.min() <= ranged.max() < 3
    assert distance(unit, lambda x: x) < LIMIT
    assert distance(ranged, lambda x: (x + 2) / 5) < LIMIT
    assert distance(normal, np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)) < LIMIT


def test_discrete_distributions():
    shares = lambda samples: np.bincount(np.asarray(samples)) / COUNT
    logits = np.float32([0, -np.inf, math.log(3)])
    assert shares(bl.random.randint(KEY, COUNT, -1, 4) + 1) == pytest.approx([0.2] * 5, abs=LIMIT)
    assert shares(bl.random.bernoulli(KEY, 0.3, COUNT)) == pytest.approx([0.7, 0.3], abs=LIMIT)
    drawn = shares(bl.random.categorical(KEY, logits, shape=COUNT))
    assert drawn == pytest.approx([0.25, 0, 0.75], abs=LIMIT) and drawn[1] == 0


def test_derived_keys_are_independent():
    folded = [bl.random.fold_in(KEY, n) for n in (0, 1, -1, 1 << 32)]
    keys = [KEY, bl.random.key(7 + (1 << 32)), *bl.random.split(KEY, 3), *folded]
    correlations = np.corrcoef([np.asarray(bl.random.uniform(key, COUNT)) for key in keys])
    assert np.abs(correlations - np.eye(len(keys))).max() < 2 * LIMIT


def test_every_target_draws_the_same(compiled_target):
    def draw(seed, step):
        first, second = bl.random.split(bl.random.fold_in(bl.random.key(seed), step))
        exact = bl.random.uniform(first, (3, 67)), bl.random.randint(second, 21, 0, 1000)
        return exact, bl.random.normal(second, (5, 7))

    (exact, normal), (wanted, wanted_normal) = (
        bl.jit(draw, target=compiled_target)(3, 9),
        draw(3, 9),
    )
    assert [x.tolist() for x in exact] == [x.tolist() for x in wanted]
    np.testing.assert_allclose(normal, wanted_normal, atol=1e-5)


def test_no_type_means_float32_as_in_jax():
    key = bl.random.key(0)
    assert bl.random.normal(key, 3, None).tolist() == bl.random.normal(key, 3).tolist()
    assert bl.random.uniform(key, 3, None).dtype == bl.float32


@pytest.mark.parametrize(
    "dtype, low, high",
    [
        ("int64", 0, 1 << 63),
        ("int64", -(1 << 63), 1 << 63),
        ("uint64", 0, 1 << 64),
        ("uint64", (1 << 63) - 500, (1 << 63) + 500),
        ("uint64", np.uint64(0), np.uint64(1 << 63)),
        ("uint64", 0, np.uint64((1 << 64) - 1)),
        ("uint64", np.uint64(1 << 63), np.uint64(3 << 62)),
    ],
)
def test_integers_fill_a_range_that_leaves_int64(dtype, low, high):
    drawn = bl.random.randint(KEY, COUNT, low, high, dtype).tolist()
    shares = [(each - int(low)) / (int(high) - int(low)) for each in drawn]
    assert low <= min(drawn) and max(drawn) < high
    assert distance(shares, lambda x: x) < LIMIT


def test_an_empty_range_gives_its_start():
    for low, high in ((np.uint64(1 << 63), 5), (np.int64(5), 5), (np.uint64(5), -1)):
        assert bl.random.randint(KEY, 2, low, high, "uint64").tolist() == [low, low]
