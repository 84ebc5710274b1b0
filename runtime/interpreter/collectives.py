"""The collective ops on the `numpy` target: every rank gets every tensor, one op at a time."""

from __future__ import annotations

from functools import reduce

import numpy as np

from ...dialects.ten import AllReduceOp, ExchangeOp
from ...dialects.types import BY_NAME, dtype_of
from ..collectives import agreed_job, record
from ..world import world
from .numerics import Array

_COMBINERS = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}


def _gather(x: Array, ranks: int, contents: str) -> Array:
    job = agreed_job(ranks, [contents])
    mine, rows = np.ascontiguousarray(x).reshape(-1), np.empty((ranks, x.size), x.dtype)
    record("send", 0, x.nbytes * (ranks - 1))
    job.finish([job.communicator.Iallgather(mine.view(np.uint8), rows.reshape(-1).view(np.uint8))])
    record("wait", 0)
    return rows.reshape(ranks, *x.shape)


def evaluate_exchange(op: ExchangeOp, x: Array) -> Array:
    rows = _gather(x, op.ranks.data, op.contents.data)
    return rows[:, world().rank] if op.scatter else rows


def evaluate_all_reduce(op: AllReduceOp, x: Array) -> Array:
    ranks, kind, dtype = world().size, op.kind.data, dtype_of(op.input)
    if ranks == 1 or not x.size:
        return x
    wire = BY_NAME[op.wire.data] if op.wire else dtype
    contents = f"the {kind} of {dtype}{list(x.shape)}" + (f" as {wire}" if op.wire else "")
    rows = _gather(x.astype(wire.numpy), ranks, contents)
    if kind == "first":
        return rows[0, ...].astype(x.dtype)
    total = reduce(_COMBINERS[kind], rows.astype(dtype.accumulator.numpy))
    return np.asarray(total / ranks if kind == "mean" else total).astype(x.dtype)
