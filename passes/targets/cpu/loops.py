"""The loops that several strategies use: a task's part of a range, and blocked summation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import SSAValue

from ....dialects.index import Index
from ...lowering import Code
from ...nests import Folding
from ...rounding import ceil_div

SUM_BLOCK = 256
"""Terms that one accumulator takes in a long sum, before it is added to an outer one.

The rounding error then grows with the size of a block, and not with the length of the sum.
"""


def share_of(code: Code, count: int, share: Index, shares: int) -> tuple[Index, Index]:
    """The first of `count` things that fall to one share, and how many (below 0 past the end)."""
    size = ceil_div(count, shares)
    return share * size, code.minimum(size, count - share * size)


@contextmanager
def task_loop(code: Code, count: int, task: Index, tasks: int) -> Iterator[Index]:
    """A loop over one task's part of range(count), which is cut into `tasks` nearly equal runs."""
    if count % tasks == 0:
        with code.loop(count // tasks) as loop:
            yield task * (count // tasks) + loop.index
        return
    start, stop = task * count // tasks, (task + 1) * count // tasks
    with code.loop(stop, start=start) as loop:
        yield code.variable(code.index(loop.index), count)


def fold(
    code: Code,
    count: Index | int,
    foldings: Sequence[Folding],
    lanes: Sequence[int],
    terms: Callable[[Index], Sequence[SSAValue]],
) -> list[SSAValue]:
    """Combines what `terms` gives for each of range(count): one value for each of `foldings`."""
    count = Index.of(count)
    if count.low == count.high == 1:
        return list(terms(Index.of(0)))
    sums = any(node.kind == "add" and node.dtype.is_float for node in foldings)
    step = SUM_BLOCK if sums and count.high > 2 * SUM_BLOCK else 1
    while step > 1 and count.high > step * 2 * SUM_BLOCK:
        step *= SUM_BLOCK
    starts = [code.identity(x.kind, x.dtype, n) for x, n in zip(foldings, lanes, strict=True)]
    with code.loop(count, starts, step=step) as loop:
        if step == 1:
            values = terms(loop.index)
        else:
            size = code.minimum(step, count - loop.index)
            values = fold(code, size, foldings, lanes, lambda at: terms(loop.index + at))
        loop.values = code.combine_each(foldings, loop.values, values)
    return list(loop.values)
