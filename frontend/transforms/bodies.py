"""What the transformations share for passing trees into and out of a traced body."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
from xdsl.ir import SSAValue

from .. import tree
from ..dtypes import is_number, join, join_weak
from ..locations import error
from ..tracing import Trace, Tracer, cast, is_symbolic_number, operand


def flatten(root: Any) -> tuple[list[Any], Any]:
    """The leaves, and the structure whose `unflatten` puts them back."""
    return optree.tree_flatten(root)


def is_array(x: Any) -> bool:
    """Whether a leaf is data. Others, Python numbers among them, pass a body as they are."""
    return isinstance(x, Tracer | np.generic) or hasattr(x, "__dlpack__")


def is_operand(x: Any) -> bool:
    """Whether `x` is an array or a number, which may be a size that varies."""
    return is_array(x) or is_number(x) or is_symbolic_number(x)


def argument_like(body: Trace, x: Tracer) -> Tracer:
    return body.argument(x.shape, x.element, x.weak)


def as_tracers(values: Sequence[SSAValue], like: Sequence[Tracer]) -> list[Tracer]:
    return [Tracer(value, x.weak) for value, x in zip(values, like, strict=True)]


def describe_tree(x: Any) -> str:
    """For messages: an array's type, or the kind of thing that `x` is."""
    if is_array(x) or is_number(x):
        if isinstance(x, Tracer):
            return str(x.type)
        with Trace(root=True):
            return str(operand(x).type)
    if x is None or optree.tree_is_leaf(x):
        return "None" if x is None else f"a {type(x).__name__}"
    return f"a {type(x).__name__} of {len(optree.tree_flatten_one_level(x).children)}"


def next_carry(loop: str, carry: Tracer, leaf: Any, init: Any, at: int) -> Tracer:
    """The next value of a carry. Its type differs only if `carry` is weak, and then is wider."""
    if is_operand(leaf):
        new = operand(leaf)
        if new.weak:
            element = (join if carry.weak else join_weak)(carry.element, new.element)
            new = Tracer(cast(new, element), carry.weak)
        widens = carry.weak and (new.weak or join_weak(new.element, carry.element) is new.element)
        if new.shape == carry.shape and (widens or new.element is carry.element):
            return new
    raise error(
        f"{loop}'s carry{tree.paths(init)[at]} is {carry.type}, but becomes {describe_tree(leaf)}",
        hint="a carry keeps its shape and type: change init, or convert the new value",
    )
