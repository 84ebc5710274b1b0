"""Counts the floating-point operations of a program's contractions."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Block

from ..dialects.ten import ScanOp

RECOMPUTED = "ten.recomputed"
"""A unit attribute on an op that repeats another to save memory. On a scan, it covers the body."""


class Flops(NamedTuple):
    total: int = 0
    recomputed: int = 0


def count_flops(block: Block) -> Flops:
    """For one run of a block of `ten` ops. An op takes part by having a `flops` property."""
    total = recomputed = 0
    for op in block.ops:
        if isinstance(op, ScanOp):
            own, repeated = (op.length.data * each for each in count_flops(op.body.block))
        else:
            own, repeated = getattr(op, "flops", 0), 0
        total += own
        recomputed += own if RECOMPUTED in op.attributes else repeated
    return Flops(total, recomputed)
