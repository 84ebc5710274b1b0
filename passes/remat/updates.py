"""The optimizer inside the backward pass: each weight is updated once its gradient exists.

    g2 = ...;  g1 = ...;  w1, w2 = foreach(update, [w1, w2], [g1, g2])
    =>
    g2 = ...;  w2 = foreach(update, [w2], [g2]);  g1 = ...;  w1 = foreach(update, [w1], [g1])

So a gradient lives only until then. An op's *time* is the position of the last op that it has to
wait for, among those that stay where they are.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.interfaces import PerElement, is_pure
from ...dialects.types import bytes_of, count_of, shape_of
from ..costs import is_heavy, viewed
from ..editing import ancestors, body_ops, erase, erase_dead, replace_uses, terminator, users

MAX_PIECES = 256
"""Tensors of less than one part in this many of a `foreach` wait for the next, to save launches."""
NEAR = 2
"""A result is left where it is, if it would pass no more than this many heavy ops."""

Times = dict[Operation | Block, int]


def update_early(block: Block, replaced_by: Mapping[int, int]) -> bool:
    """`replaced_by` gives the result for each donated argument. Returns whether anything moved."""
    times: Times = {block: -1}
    pieces: list[Operation] = []
    for at, op in enumerate(body_ops(block)):
        if isinstance(op, ten.ForeachOp) and len(groups := _groups(op, times)) > 1:
            before = op.prev_op
            pieces += _cut(op, groups)
            for new in _ops_after(block, before):
                if new is op:
                    break
                times[new] = _latest(new.operands, times)
            erase(op)
        else:
            times[op] = at if _stays(op) else _latest(op.operands, times)
    erase_dead(block)
    return _hoist(block, [op for op in pieces if op.parent], replaced_by)


def waiting_gradients(block: Block) -> int:
    """The bytes of the tensors that are updated only after a norm over all of them."""
    waiting: set[SSAValue] = set()
    is_far = lambda x: not isinstance(x.owner, Operation) or _stays(x.owner)
    for op in block.ops:
        if isinstance(op, ten.ForeachOp):
            for source in ancestors(op.columns.shared, is_far):
                if isinstance(source, ten.ForeachOp):
                    waiting.update(x for column in source.columns.over for x in column)
    return sum(bytes_of(x) for x in waiting if x.owner is not block)


def _stays(op: Operation) -> bool:
    return is_heavy(op) or not is_pure(op)


def _latest(values: Iterable[SSAValue], times: Times) -> int:
    return max((times[x.owner] for x in values), default=-1)


def _ops_after(block: Block, op: Operation | None) -> Iterable[Operation]:
    following = block.first_op if op is None else op.next_op
    while following is not None:
        yield following
        following = following.next_op


def _groups(op: ten.ForeachOp, times: Times) -> list[list[int]]:
    """The rows, by the time at which their operands exist."""
    over, each, shared = op.columns
    start, by_time = _latest(shared, times), dict[int, list[int]]()
    for row, values in enumerate(zip(*over, *each, strict=True)):
        by_time.setdefault(max(start, _latest(values, times)), []).append(row)
    groups: list[list[int]] = [[]]
    total = op.points
    for time in sorted(by_time):
        if MAX_PIECES * sum(count_of(over[0][row]) for row in groups[-1]) >= total:
            groups.append([])
        groups[-1] += by_time[time]
    return [sorted(rows) for rows in groups]


def _cut(op: ten.ForeachOp, groups: Sequence[Sequence[int]]) -> list[ten.ForeachOp]:
    """Writes one `foreach` for each group of rows, and makes the users of `op` read those."""
    b, (over, each, shared) = ten.Builder(op), op.columns
    old, varying = list(op.results_by_yield()), op.varying
    parts: list[dict[int, SSAValue]] = [{} for _ in old]
    element = lambda x, at: b.slice(x, [at], [at + 1])
    pieces: list[ten.ForeachOp] = []
    for rows in groups:
        columns = ten.Columns(
            [[column[row] for row in rows] for column in over],
            [[column[row] for row in rows] for column in each],
            [b.concat([element(x, row) for row in rows], 0) if shape_of(x) else x for x in shared],
        )
        pieces.append(b.insert(ten.ForeachOp(columns, op.body.clone().detach_block(0))))
        for part, (value, _), (_, results) in zip(parts, old, pieces[-1].results_by_yield()):
            for at, row in enumerate(rows):
                part[row] = results[at] if value in varying else element(results[0], at)
    new: list[SSAValue] = []
    for part, (value, _) in zip(parts, old, strict=True):
        in_order = [part[row] for row in sorted(part)]
        new += in_order if value in varying else [b.concat(in_order, 0)]
    replace_uses(op.results, new)
    return pieces


def _hoist(block: Block, pieces: Sequence[Operation], replaced_by: Mapping[int, int]) -> bool:
    """Moves each piece and each result up to its time, with the work that it needs."""
    ops, end = body_ops(block), terminator(block)
    position: Times = {op: at for at, op in enumerate(ops)}
    results = [viewed(x).owner for x in end.operands]
    goals = dict.fromkeys(op for op in (*pieces, *results) if isinstance(op, Operation))
    # A heavy op moves too if it serves one goal alone, as Muon's products do.
    serves: dict[Operation, set[Operation]] = {op: {op} for op in goals}
    for op in reversed(ops):
        if op not in goals:
            served = {g for y in op.results for user in users(y) for g in serves.get(user, ())}
            serves[op] = served if len(served) < 2 else {op, end}
    times: Times = {block: -1}
    for at, op in enumerate(ops):
        can_move = is_pure(op) and not (is_heavy(op) and (op in goals or len(serves[op]) > 1))
        times[op] = _latest(op.operands, times) if can_move else at
    # A weight is overwritten only after the backward pass has read it.
    for argument, result in replaced_by.items():
        last = _last_read(block.args[argument], position, goals)
        times[results[result]] = max(times[results[result]], last)

    heavy = [at for at, op in enumerate(ops) if is_heavy(op)]
    passed = lambda op: bisect_right(heavy, position[op]) - bisect_right(heavy, times[op])
    moved = sorted(
        (op for op in goals if times[op] >= 0 and passed(op) > NEAR), key=times.__getitem__
    )
    places = {op: (at, 0, at) for at, op in enumerate(ops)}
    for number, goal in enumerate(moved, 1):
        is_there = lambda x: x.owner is block or places[x.owner][0] <= times[goal]  # noqa: B023
        for op in ancestors(goal.results, is_there):
            places[op] = times[goal], number, position[op]
    for op in sorted(ops, key=places.__getitem__) if moved else ():
        block.insert_op_before(block.detach_op(op), end)
    return bool(moved)


def _last_read(weight: SSAValue, position: Times, goals: Collection[Operation]) -> int:
    """The position of the last heavy op that reads `weight`, or a view or a cast of it."""
    last, pending = -1, [weight]
    while pending:
        for op in users(pending.pop()):
            if is_heavy(op):
                last = max(last, position[op])
            elif isinstance(op, PerElement) and len(op.operands) == 1 and op not in goals:
                pending += op.results
    return last
