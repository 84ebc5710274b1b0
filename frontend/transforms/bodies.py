"""What the transformations share for passing trees into and out of a traced body."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
from xdsl.ir import SSAValue

from ..dtypes import is_number
from ..tracing import Trace, Tracer, operand


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and the structure whose `unflatten` puts them back."""
    return optree.tree_flatten(tree)


def is_array(x: Any) -> bool:
    """Whether a leaf is data. Others, Python numbers among them, pass a body as they are."""
    return isinstance(x, Tracer | np.generic) or hasattr(x, "__dlpack__")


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
