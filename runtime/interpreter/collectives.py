"""The collective ops on the `numpy` target: every rank gets every tensor, one op at a time."""

from __future__ import annotations

from functools import reduce

import numpy as np

from ...dialects.ten import AllGatherOp, AllReduceOp, ExchangeOp, ReduceScatterOp
from ...dialects.types import BY_NAME, count_of, dtype_of, shape_of
from ..collectives import agreed_job, record
from ..sharded import share_of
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


def evaluate_all_gather(op: AllGatherOp, x: Array) -> Array:
    ranks, shape = op.ranks.data, shape_of(op.result)
    if ranks == 1 or not x.size:
        return x.reshape(shape)
    contents = f"the shares of {dtype_of(op.input)}{list(shape)} as {op.sent_type}"
    rows = _gather(x.astype(op.sent_type.numpy, copy=False), ranks, contents)
    return rows.reshape(-1)[: count_of(op.result)].reshape(shape).astype(x.dtype, copy=False)


def evaluate_reduce_scatter(op: ReduceScatterOp, x: Array) -> Array:
    ranks, dtype = op.ranks.data, dtype_of(op.input)
    if ranks == 1 or not x.size:
        return x.reshape(shape_of(op.result))
    contents = f"the shares of the {op.kind.data} of {dtype}{list(x.shape)} as {op.sent_type}"
    if op.kind.data == "own":
        return share_of(x, *agreed_job(ranks, [contents]).world)
    rows = _gather(x.astype(op.sent_type.numpy), ranks, contents)
    mean = reduce(np.add, rows.astype(dtype.accumulator.numpy)) / ranks
    return share_of(mean.astype(x.dtype), *world())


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
