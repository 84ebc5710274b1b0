"""The simplifier of index expressions, against Python's integers."""

import itertools
import random

from backlit.dialects.index import Guard, Index, Var, bounds, flatten, unflatten


def expression(rng, variables, depth):
    """An Index, and a function that computes the same from the variables' values."""
    if depth == 0:
        variable = rng.choice(variables)
        return variable.index, lambda point: point[variable]
    a, f = expression(rng, variables, depth - 1)
    b, g = expression(rng, variables, rng.randrange(depth))
    n, shift = rng.choice([1, 2, 3, 4, 6, 8, 12, 16]), rng.randint(-9, 9)
    return rng.choice(
        [
            (a // n, lambda point: f(point) // n),
            (a % n, lambda point: f(point) % n),
            (a + shift, lambda point: f(point) + shift),
            (a // n * n + a % n, f),
            (a * n + b, lambda point: f(point) * n + g(point)),
            (a * shift + b, lambda point: f(point) * shift + g(point)),
        ]
    )


def test_simplified_expressions_keep_their_values_and_bounds():
    rng = random.Random(0)
    for _ in range(400):
        variables = [Var(name, rng.choice([1, 2, 3, 4, 8])) for name in "ij"]
        index, value = expression(rng, variables, 4)
        guarded, guarded_value = expression(rng, variables, 1)
        low, high = bounds(index, [Guard(0, guarded, 4)])
        for numbers in itertools.product(*(range(each.extent) for each in variables)):
            point = dict(zip(variables, numbers))
            wanted = value(point)
            assert index.substitute({v: Index.of(n) for v, n in point.items()}) == Index.of(wanted)
            assert index.low <= wanted <= index.high
            assert low <= wanted <= high or not 0 <= guarded_value(point) < 4


def test_a_reshape_there_and_back_leaves_nothing():
    x, i, j = Var("x", 120).index, Var("i", 8).index, Var("j", 15).index
    assert flatten(unflatten(x, (2, 3, 4, 5)), (2, 3, 4, 5)) == x
    assert unflatten(flatten((i, j), (8, 15)), (8, 15)) == (i, j)
    assert unflatten(flatten((i, j), (8, 15)), (24, 5)) == (3 * i + j // 5, j % 5)
