"""`foreach` gives what its function gives for each leaf, in few launches and in place."""

import numpy as np
import pytest

import backlit as bl

SHAPES = [(3, 4), (), (1,), (17,), (1, 1), (2, 1025), (70_001,), (5, 3, 2), (17,)]


def tensors(seed, shapes=SHAPES, dtypes=(np.float32,)):
    rng = np.random.default_rng(seed)
    return [
        np.asarray(rng.standard_normal(shape) * 2).astype(dtypes[n % len(dtypes)])
        for n, shape in enumerate(shapes)
    ]


def one_by_one(fn, *trees):
    results = bl.tree.map(fn, *trees)
    return tuple(map(list, zip(*results))) if isinstance(results[0], tuple) else results


def assert_same(found, expected):
    assert bl.tree.paths(found) == bl.tree.paths(expected)
    for x, y in zip(*(map(np.asarray, bl.tree.leaves(each)) for each in (found, expected))):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        tolerance = {2: 1e-2, 4: 2e-5, 8: 1e-11}[x.itemsize] if x.dtype.kind not in "iub" else 0
        np.testing.assert_allclose(x.astype(float), y.astype(float), tolerance, tolerance)


def check(target, program, *arguments):
    """`program` takes the way to map a function over trees, and then the arguments."""
    found = bl.jit(lambda *xs: program(bl.foreach, *xs), target=target)(*arguments)
    assert_same(found, bl.jit(lambda *xs: program(one_by_one, *xs), target="numpy")(*arguments))


@pytest.mark.parametrize(
    "shapes", [SHAPES, [(n * 7 + 1,) for n in range(40)]], ids=["long", "short"]
)
def test_dependent_reductions(target, shapes):
    """Three passes, results of each, and a function that reads its leaf's shape."""

    def standardize(x, y):
        z = x * y + x.ndim
        centered = z - bl.mean(z)
        scale = bl.sqrt(bl.mean(centered**2, keepdims=True) + 1)
        return z, centered / scale, scale, bl.max(centered / scale), bl.any(x > 4), bl.zeros_like(x)

    check(target, lambda each, *xy: each(standardize, *xy), tensors(0, shapes), tensors(1, shapes))


def test_mixed_types(target):
    dtypes = np.float32, np.float16, np.float64, bl.bfloat16, np.int32, np.int8

    def clipped(x):
        return bl.minimum(x, bl.max(x) - 1), x > 0, bl.sum(bl.abs(x) / 8)

    check(target, lambda each, xs: each(clipped, xs), tensors(2, SHAPES * 2, dtypes))


def test_scalars_of_every_kind(target):
    """Shared and per leaf, traced and not, and made by another `foreach`."""

    def program(each, xs, rates, shift):
        norms = each(lambda x: bl.sqrt(bl.sum(x * x)), xs)
        numbers = [None if n == 3 else n / 2 for n in range(len(xs))]

        def update(x, rate, norm, number):
            return x if number is None else x * rate / norm + shift * number

        return each(update, xs, rates, norms, numbers), each(bl.divide, xs, norms), bl.stack(norms)

    check(target, program, tensors(3), [0.5 + n for n in range(len(SHAPES))], np.float32(3))


def test_other_functions_and_leaves_go_one_by_one(target):
    def program(each, xs, weights):
        columns = each(lambda x: x - bl.sum(x, axis=0) if x.ndim > 1 else x + bl.sum(x), xs)
        return columns, each(lambda x: x * weights, xs[:2])

    xs = tensors(4, [(3, 4), (4,), (0, 2), (5,), (0,)])
    check(target, program, xs, np.arange(4, dtype=np.float32))


def test_in_a_scan_and_differentiated(target):
    def program(each, xs, rate):
        def loss(xs, rate):
            def step(xs, _):
                return each(lambda x: x - rate * x / bl.sqrt(bl.sum(x * x)), xs), None

            last, _ = bl.scan(step, each(bl.sin, xs), None, length=3)
            return sum(each(lambda x: bl.sum(x**3), last))

        return bl.value_and_grad(loss, (0, 1))(xs, rate)

    check(target, program, tensors(5, [(3, 4), (7,), (2, 2)], [np.float64]), np.float64(0.1))


def test_donated_tensors_that_rows_share(compiled_target):
    """Each result replaces a tensor that another row still reads."""

    def rotate(each, xs):
        return each(lambda x, y: x + y * bl.sum(x) / x.size, xs, xs[1:] + xs[:1])

    xs = tensors(6, [(5000,)] * 3)
    step = bl.jit(lambda xs: rotate(bl.foreach, xs), target=compiled_target, donate_argnums=0)
    assert_same(step(bl.device_put(xs, compiled_target)), rotate(one_by_one, xs))


def optimizer_step(optimizer, params, target):
    step = bl.jit(optimizer.update, target=target, donate_argnums=(0, 2))
    return step.compile(params, params, bl.jit(optimizer.init, target="numpy")(params))


@pytest.mark.parametrize("count", [5, 60])
def test_lamb_takes_few_launches_and_no_temporary(compiled_target, count):
    shapes = [(300, 301), *((n + 2,) for n in range(count - 1))]
    params = tensors(7, shapes, (np.float32, np.float16, np.float32))
    mask = [n % 2 == 0 for n in range(count)]
    lamb = bl.optim.LAMB(bl.optim.warmup_cosine(0.1, 2, 10), weight_decay=0.1, decay_mask=mask)
    stats = optimizer_step(lamb, params, compiled_target).stats
    assert stats.launches <= 4
    assert stats.copies == 0 and stats.arena_bytes < 4096


def test_loss_scaling_and_clipping_take_few_launches(compiled_target):
    params = tensors(7, [(), *((n + 2,) for n in range(40))], (np.float32, np.float16))
    scaled = bl.optim.LossScale(bl.optim.LAMB(), max_norm=1.0)
    stats = optimizer_step(scaled, params, compiled_target).stats
    assert stats.launches <= 5 and stats.copies == 0


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_adam_on_many_tensors(target, count):
    """The kernels' code does not grow with the number of tensors."""
    shapes = [(n % 23 + 1,) for n in range(count)]
    params, grads, adam = tensors(8, shapes), tensors(9, shapes), bl.optim.Adam(0.1)
    moments = {"m": tensors(10, shapes), "v": [x * x for x in tensors(11, shapes)]}
    state = {"step": np.int32(3), **moments}
    step = bl.jit(adam.update, target=target).compile(params, grads, state)
    found, new = step(params, grads, state)
    w, g, m, v = map(np.concatenate, (params, grads, *moments.values()))
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    expected = w - 0.1 * m / (1 - 0.9**4) / (np.sqrt(v / (1 - 0.999**4)) + 1e-8)
    assert_same([np.concatenate(found), np.concatenate(new["v"])], [expected, v])
    if target != "numpy":
        few = optimizer_step(adam, params[:50], target)
        assert step.stats.launches == few.stats.launches
        assert len(step.source.splitlines()) < len(few.source.splitlines()) + 20


def test_bad_use():
    xs = tensors(12, [(2,), (3,)])
    with pytest.raises(bl.CompileError, match="needs a function and a tree"):
        bl.foreach(bl.sin)
    with pytest.raises(bl.CompileError, match=r"tree 2\['b'\] is missing"):
        bl.foreach(bl.add, dict(zip("ab", xs)), {"a": xs[0]})
    with pytest.raises(bl.CompileError, match="different numbers of results"):
        bl.foreach(lambda x: (x,) * x.size, xs)
