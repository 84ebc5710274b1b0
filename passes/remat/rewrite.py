"""Writes an order of runs out as a block of `ten` ops, in an order that `fuse` will keep."""

from collections.abc import Hashable, Iterable
from itertools import count

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ..editing import ancestors, copy, mark_recomputed, sources_of, terminator
from .eviction import Run


def write(original: Block, runs: Iterable[Run]) -> Block:
    writer = _Writer(original)
    for run in runs:
        writer.add(run)
    return writer.b.block


class _Writer:
    def __init__(self, original: Block) -> None:
        self.end = terminator(original)
        self.b = ten.Builder(Block(arg_types=original.arg_types))
        self.latest: dict[SSAValue, SSAValue] = dict(zip(original.args, self.b.block.args))
        """The newest copy of each stored value."""
        for old, new in self.latest.items():
            new.name_hint = old.name_hint
        self.copies: dict[Hashable, list[SSAValue]] = {}
        self.anchor: list[SSAValue] = []  # a result of the last step
        self.ids = count()

    def add(self, run: Run) -> None:
        values = {x: self.latest[x] for x in run.task.inputs}
        if run.is_repeat and values:
            values = dict(zip(values, self._barrier([*values.values()], run.task.ops[-1])))
        is_last = not run.task.outputs
        wanted = self.end.operands if is_last else run.outputs
        for op in ancestors(wanted, values.__contains__, sources_of):
            if isinstance(op, ten.BarrierOp):
                continue
            self._pass_barriers(op.operands, values)
            key = op, *(values[x] for x in op.operands)
            if run.is_repeat:
                mark_recomputed([copy(self.b, op, values)])
            elif key in self.copies:
                values |= zip(op.results, self.copies[key], strict=True)
            else:
                self.copies[key] = list(copy(self.b, op, values).results)
        self._pass_barriers(wanted, values)
        if is_last:
            copy(self.b, self.end, values)
        self.latest |= {x: values[x] for x in run.outputs}
        if not run.is_repeat:
            self.anchor = [values[x] for x in run.outputs if x.first_use is not None][:1]

    def _pass_barriers(
        self, operands: Iterable[SSAValue], values: dict[SSAValue, SSAValue]
    ) -> None:
        """Writes a barrier for each result of an old one, whose other operands may now be later."""
        for x in operands:
            if x not in values:
                (source,) = sources_of(x)
                self._pass_barriers([source], values)
                key = x, values[source]
                if key not in self.copies:
                    assert isinstance(x.owner, Operation)
                    self.copies[key] = self._barrier([values[source]], x.owner)
                values[x] = self.copies[key][0]

    def _barrier(self, values: list[SSAValue], like: Operation) -> list[SSAValue]:
        self.b.location = like.location
        operands = [*values, *(x for x in self.anchor if x not in values)]
        return list(self.b.insert(ten.BarrierOp(operands, next(self.ids))).results[: len(values)])
