"""Algebraic facts about an op. xDSL's `Commutative` is a third."""

from xdsl.traits import OpTrait


class Linear(OpTrait):
    """f(x + x', y + y') = f(x, y) + f(x', y'), for floats of any one type.

    So a sum over the steps of a loop may be taken before the op, and in a wider type.
    """


class ZeroGradient(OpTrait):
    """No gradient flows back through the op, so it needs no pullback."""
