"""Combining arrays across the ranks of an `mpiexec` job."""

from __future__ import annotations

from typing import Any

import optree

from ...dialects.ten import AllReduceOp
from ...dialects.ten.collectives import REDUCTIONS, WIRES
from ...dialects.types import dtype_of
from ...runtime.sharded import is_sharded
from ..dtypes import element_type
from ..eager import staged
from ..locations import error
from ..tracing import Tracer, builder, value_of


@staged
def all_reduce(tree: Any, op: str = "mean", wire_dtype: Any = None) -> Any:
    """The "mean", "sum", "max" or "min" of each leaf over all ranks, which get the same bits.

    With a `wire_dtype` such as float16, floats travel as that type; they are still summed in
    float32, and keep their own type. A lone process gets `tree` back, unrounded.
    """
    if op not in REDUCTIONS:
        raise error(f"all_reduce has no op {op!r}", hint=f"choose from {', '.join(REDUCTIONS)}")
    return _over_ranks(tree, op, wire_name(wire_dtype))


def wire_name(wire_dtype: Any) -> str | None:
    wire = None if wire_dtype is None else element_type(wire_dtype).name
    if wire is not None and wire not in WIRES:
        raise error(f"{wire} is no wire type", hint="choose float16, bfloat16 or float32")
    return wire


@staged
def broadcast_from_first(tree: Any) -> Any:
    """Rank 0's `tree`, bit for bit, on every rank: for the weights that training starts from."""
    return _over_ranks(tree, "first", None)


def _over_ranks(tree: Any, kind: str, wire: str | None) -> Any:
    def combine(leaf: Any) -> Tracer:
        if is_sharded(leaf):
            raise error(
                "this tree is sharded, so the ranks hold different parts of it",
                hint="leave this call out: the gradient of bl.unshard is the mean over the ranks",
            )
        value = value_of(leaf)
        op = AllReduceOp(value, kind, wire if dtype_of(value).is_float else None)
        return Tracer(builder().value(op))

    return optree.tree_map(combine, tree, is_leaf=is_sharded)
