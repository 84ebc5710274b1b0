"""The table from ATen ops to backlit's array functions.

A rule takes `out`, the fake tensor of the op's result, and then the op's arguments. Its result is
converted to the type of `out`. The rules are in the other modules of this folder.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from ....dialects.sizes import varies
from ....dialects.types import BY_NUMPY_NAME, DType
from ....frontend import api as bl
from ....frontend.tracing import Tracer, builder
from ..nodes import is_number
from ..tensors import crossing_order

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By the op's name, which is looked up first with its overload and then without."""

_TAKING_NUMBERS: set[Rule] = set()


class Unsupported(Exception):
    """This use of an op has no translation, so PyTorch runs it."""


def rule(*names: str, takes_numbers: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule. A name without a namespace is ATen's.

    With `takes_numbers`, a number that changes between calls arrives as a weak traced scalar.
    Without, the graph is compiled for each of its values.
    """

    def register(function: Rule) -> Rule:
        RULES.update({name if "::" in name else f"aten::{name}": function for name in names})
        if takes_numbers:
            _TAKING_NUMBERS.add(function)
        return function

    return register


def rule_for(target: Any) -> Rule | None:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return RULES.get(f"higher_order::{target.name()}")
    if not isinstance(target, torch._ops.OpOverload):
        return None
    name = target._schema.name
    return RULES.get(f"{name}.{target._overloadname}") or RULES.get(name)


def numbers_to_know(node: Node) -> list[Node]:
    """The operands that are Python numbers, and that the node's rule cannot take traced."""
    if (function := rule_for(node.target)) is None or function in _TAKING_NUMBERS:
        return []
    is_cond = node.target is torch.ops.higher_order.cond
    return [x for x in node.all_input_nodes if is_number(x) and not (is_cond and x is node.args[0])]


def element(dtype: torch.dtype) -> DType:
    if (found := BY_NUMPY_NAME.get(str(dtype).removeprefix("torch."))) is None:
        raise Unsupported(f"on {dtype}")
    return found


def converted(x: Any, dtype: DType) -> Any:
    """A tensor or a number as PyTorch converts it: what an integer type cannot hold wraps."""
    if isinstance(x, complex):
        raise Unsupported("with a complex number")
    if not isinstance(x, Tracer):
        x = bl.asarray(x if varies(x) else np.asarray(x))
    x = Tracer(x.value) if x.weak else x
    if dtype.is_integer and x.element.is_float and dtype.numpy != bl.uint64:
        x = bl.astype(x, bl.int64)  # from here it wraps, where backlit would saturate
    return Tracer(builder().cast(x.value, dtype))


def in_memory_order(x: Any, out: torch.Tensor) -> tuple[Any, list[int]]:
    """`x` with its axes as those of `out` lie in memory, and the new place of each axis.

    What a rule stores on the way is then channels-last if its result is, and is not transposed.
    `bl.permute_dims(y, places)` goes back.
    """
    order = crossing_order(out)
    return bl.permute_dims(x, order), [order.index(axis) for axis in range(x.ndim)]


def widened(x: Any, dtype: torch.dtype) -> Any:
    """A tensor or a number in the type in which PyTorch computes a result of `dtype`."""
    return None if x is None else converted(x, element(dtype).accumulator)
