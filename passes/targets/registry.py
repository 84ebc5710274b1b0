"""The back end of each kind of target. A compile imports only the one that it needs."""

from __future__ import annotations

from array import array
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects import kern
from ...dialects.target import DEFAULTS, target_of
from .backend import Backend


def backend_for(kind: str) -> Backend[Any]:
    if kind == "cuda":
        from .cuda import BACKEND
    else:
        from .cpu import BACKEND
    return BACKEND


def work_table(op: kern.ForeachOp) -> array[int]:
    """The constant that tells the tasks of a scheduled `kern.foreach` which pieces are theirs."""
    module = op.parent_op()
    assert isinstance(module, ModuleOp)
    target = target_of(module) or DEFAULTS["cpu"]
    return array("q", backend_for(target.kind).read_foreach(op, target).words)
