"""Values that compare equal but trace differently do not share a compiled program."""

import collections
import dataclasses
import functools

import numpy as np
import pytest

import backlit as bl

X = np.int8([100])
Pair = collections.namedtuple("Pair", "name value")


@dataclasses.dataclass(frozen=True)
class Settings:
    value: object


class Handwritten:
    def __init__(self, value):
        self.value, self.itself = value, self

    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return hash(self.value)

    @functools.cached_property
    def cached(self):
        return self.value


class Slotted:
    __slots__ = ("value",)
    __eq__, __hash__ = Handwritten.__eq__, Handwritten.__hash__

    def __init__(self, value):
        self.value = value


# How to put a number into a static argument, and how to take it out.
HOLDERS = {
    "bare": (lambda n: n, lambda s: s),
    "dataclass": (Settings, lambda s: s.value),
    "nested": (lambda n: (Settings(Pair("a", Settings(n))),), lambda s: s[0].value.value.value),
    "frozenset": (lambda n: frozenset([("a", n)]), lambda s: dict(s)["a"]),
    "handwritten": (Handwritten, lambda s: s.value),
    "slotted": (Slotted, lambda s: s.value),
}
NUMBERS = [2, 2.0, np.int16(2), np.float64(2), 0.0, -0.0, np.float32(0), np.float32(-0.0), 0, False]


def spelled(x):
    return x.dtype, repr(x.tolist())


@pytest.mark.filterwarnings("ignore:.*has been compiled")
@pytest.mark.parametrize("name", HOLDERS)
def test_each_kind_of_number_compiles_once(name):
    wrap, unwrap = HOLDERS[name]
    traced = []
    scale = bl.jit(
        lambda x, held: traced.append(held) or x * unwrap(held), static_argnums=1, target="numpy"
    )
    for n in NUMBERS * 2:
        assert spelled(scale(X, wrap(n))) == spelled(bl.multiply(X, n))
    assert len(traced) == len(NUMBERS)


def test_an_executable_refuses_an_equal_value_of_another_type():
    scale = bl.jit(lambda x, s: x * s.value, static_argnums=1, target="numpy")
    with pytest.raises(TypeError, match=r"was Settings\(value=2\), and is now Settings\(value=2.0"):
        scale.compile(X, Settings(2))(X, Settings(2.0))


def test_an_executable_takes_the_object_that_cached_something_while_it_was_traced():
    held, scale = Handwritten(2.0), bl.jit(lambda x, s: x * s.cached, static_argnums=1)
    assert scale.compile(X, held)(X, held).tolist() == [200]


def test_dict_keys_go_by_type():
    traced = []

    def scale(tree):
        traced.append(tree)
        return {key: x * key for key, x in tree["inner"].items()}

    jitted = bl.jit(scale, target="numpy")
    for key in [1, 1.0, True] * 2:
        ((found, product),) = jitted({"inner": {key: X}}).items()
        assert type(found) is type(key) and spelled(product) == spelled(bl.multiply(X, key))
    assert len(traced) == 3
    with pytest.raises(TypeError, match="keys of other types"):
        jitted.compile({"inner": {1: X}})({"inner": {1.0: X}})
