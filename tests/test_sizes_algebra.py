"""Sizes that vary, and index expressions with them, agree with Python's integers at every value."""

import itertools
import operator
import pickle
import random

import pytest

from backlit.dialects.index import FloorDiv, Guard, Mod, Var, flatten, unflatten
from backlit.dialects.parsing import parse, to_text
from backlit.dialects.sizes import (
    RELATIONS,
    Condition,
    Dim,
    VaryingSizeError,
    bound,
    evaluated,
    lowest,
    maximum,
    minimum,
)

B, T = Dim("b", max=4), Dim("t", min=0, max=7)
CALLS = [{"b": b, "t": t} for b in range(1, 5) for t in range(8)]
BINARY = [
    (operator.add,) * 2,
    (operator.sub,) * 2,
    (operator.mul,) * 2,
    (minimum, min),
    (maximum, max),
]


def random_size(rng, depth):
    """A size, and the same arithmetic on integers."""
    if not depth:
        n = rng.choice([B, T, T, rng.randint(-3, 9)])
        return n, (lambda at: at[n.name]) if isinstance(n, Dim) else (lambda at: n)
    x, f = random_size(rng, depth - 1)
    if rng.random() < 0.35:
        divide, n = (
            rng.choice([operator.floordiv, operator.mod]),
            rng.choice([2, 3, 4, -2, B, 2 * B]),
        )
        return divide(x, n), lambda at: divide(f(at), evaluated(n, at))
    (ours, plain), (y, g) = rng.choice(BINARY), random_size(rng, rng.randrange(depth))
    return ours(x, y), lambda at: plain(f(at), g(at))


def test_arithmetic_bounds_and_comparisons():
    rng, decided = random.Random(0), 0
    for _ in range(300):
        (x, f), (y, g) = random_size(rng, 3), random_size(rng, 1)
        values = [f(at) for at in CALLS]
        assert [evaluated(x, at) for at in CALLS] == values, x
        assert lowest(x) <= min(values) and max(values) <= bound(x), x
        for holds in RELATIONS.values():
            if not isinstance(answer := holds(x, y), Condition):
                decided += 1
                assert {holds(f(at), g(at)) for at in CALLS} == {answer}, (x, y)
    assert decided > 500


def test_sizes_survive_text_and_pickle():
    rng = random.Random(1)
    for _ in range(60):
        size = random_size(rng, 3)[0]
        text = f"""#b = #ten.dim<1 to 4>
            #t = #ten.dim<0 to 7>
            func.func @main() {{
              %n = ten.size {size} : tensor<i64>
              func.return
            }}"""
        (op,) = (op for op in parse(to_text(parse(text))).walk() if op.name == "ten.size")
        for copy in (op.value.data, pickle.loads(pickle.dumps(size))):
            assert [evaluated(copy, at) for at in CALLS] == [evaluated(size, at) for at in CALLS]


def test_equal_sizes_have_one_spelling():
    assert (T - 1) // 2 + 1 == -(-T // 2) == (T + 1) // 2
    assert ((T + 1) // 2 + 1) // 2 == (T + 3) // 4
    assert (B * T + B) // (T + 1) == B
    assert minimum(T + 2, 5) == minimum(3, T) + 2
    assert T - minimum(T, 5) >= 0 and T % 4 < 4 and (6 * T) % 3 == 0


@pytest.mark.parametrize("use", [int, range, bool, lambda t: bool(t > 3), lambda t: bool(t == 3)])
def test_a_size_has_no_single_value(use):
    with pytest.raises(VaryingSizeError, match="t is from 0 to 7"):
        use(T)


def value_of(index, point, at):
    def of_atom(atom):
        if isinstance(atom, Var):
            return point[atom]
        divide = {FloorDiv: operator.floordiv, Mod: operator.mod}[type(atom)]
        return divide(value_of(atom.of, point, at), evaluated(atom.divisor, at))

    terms = (evaluated(factor, at) * of_atom(atom) for atom, factor in index.terms)
    return sum(terms, evaluated(index.constant, at))


def test_indices_with_sizes():
    rng, axes = random.Random(2), [Var("i", B), Var("j", T), Var("k", 2)]
    for _ in range(150):
        numbers = [rng.choice([0, 1, 2, -1, B, T, 2 * T, -T, T - 1, B * T]) for _ in range(4)]
        steps = [
            (rng.choice([operator.floordiv, operator.mod]), rng.choice([2, 3, B, T, 2 * T, B * T]))
            for _ in range(2)
        ]
        index = sum((axis.index * n for axis, n in zip(axes, numbers)), numbers[3])
        for divide, n in steps:
            index = divide(index, n)
        guard = Guard(0, index, T)
        for at in rng.sample(CALLS, 6):
            for point in itertools.product(*(range(evaluated(x.extent, at)) for x in axes)):
                expected = sum(evaluated(n, at) * x for n, x in zip(numbers, (*point, 1)))
                for divide, n in steps:
                    expected = divide(expected, evaluated(n, at))
                assert value_of(index, dict(zip(axes, point)), at) == expected, (numbers, steps)
                assert evaluated(index.least, at) <= expected <= evaluated(index.most, at)
                assert not (guard.never if 0 <= expected < at["t"] else guard.always)


def test_reshaping_there_and_back_leaves_nothing():
    at = tuple(Var(name, n).index for name, n in zip("ijk", (B, T, 6)))
    rows = unflatten(flatten(at, (B, T, 6)), (B * T, 2, 3))
    assert unflatten(flatten(rows, (B * T, 2, 3)), (B, T, 6)) == at
