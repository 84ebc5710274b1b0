"""Runs an executable's passes again, and notes what each op of the first level becomes.

Passes hand an op's location on to what they make of it. So each op first gets a location object of
its own, equal to the one that it had: no pass can tell, and that object's identity marks its heirs.
"""

from collections.abc import Hashable, Iterator
from copy import copy
from io import StringIO
from typing import NamedTuple

from xdsl.dialects.builtin import ArrayAttr, FileLineColLoc, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects import kern, ten
from ...dialects.budget import budget_of
from ...dialects.diagnostics import Error, position_of
from ...dialects.parsing import TextPrinter, new_context
from ...dialects.target import target_of
from ...dialects.ten.movement import Movement
from ...passes.flops import RECOMPUTED
from ...passes.fuse import APART, Fuse
from ...passes.levels import LAST_LEVEL, LEVELS
from ...passes.plan_memory import Layout, lay_out
from ...passes.stages import lower
from ...runtime.executable import Executable


class Origin(NamedTuple):
    """An op of the first level. Those of one `family` have one name and one source position."""

    number: int
    family: int
    position: FileLineColLoc | None
    recomputed: bool = False


class Line(NamedTuple):
    text: str
    origin: Origin | None = None
    kernel: str | None = None  # that the line declares or launches


class _LinePrinter(TextPrinter):
    def __init__(self) -> None:
        self.text, self.starts = StringIO(), dict[int, Operation]()
        super().__init__(self.text)

    def print_op(self, op: Operation) -> None:
        self.starts[self.text.tell()] = op
        super().print_op(op)


class Replay:
    def __init__(self, executable: Executable) -> None:
        first, self._module = _first_level(executable)
        self.budget = budget_of(self._module)
        self.levels: dict[str, list[Line]] = {}
        self.layout: Layout | None = None
        self.reasons: dict[str, dict[str, None]] = {}
        """For each kernel, why the ops that made its inputs were not fused into it."""
        self._origins: dict[int, tuple[Attribute, Origin]] = {}
        entries = [op for op in self._module.ops if op.name == "host.program"]
        self.name = _kernel_or_name((entries or ten.public_functions(self._module))[0])
        families: dict[tuple[str, FileLineColLoc | None], int] = {}
        for number, op in enumerate(self._module.walk()):
            family = families.setdefault((op.name, position_of(op)), len(families))
            self._mark(op, Origin(number, family, position_of(op)))
        target = None if executable.target == "numpy" else target_of(self._module)
        self._leave(first)
        lower(self._module, target.kind if target else None, leaving=self._leave)
        self._leave(LAST_LEVEL[target.kind] if target else "ten")

    def origin(self, op: object) -> Origin | None:
        found = self._origins.get(id(op.location)) if isinstance(op, Operation) else None
        return found[1] if found else None

    def _mark(self, op: Operation, origin: Origin) -> None:
        op.location = copy(op.location)
        self._origins[id(op.location)] = op.location, origin

    def _leave(self, level: str) -> None:
        module = self._module
        if level == "ten" and target_of(module):
            for outer in list(_repetitions(module)):
                for op in outer.walk():
                    if origin := self.origin(op):
                        self._mark(op, origin._replace(recomputed=True))
            self._explain(module.clone())
        elif level == "kern":
            self.layout = lay_out(ten.public_functions(module)[0])
        printer = _LinePrinter()
        # From `host` on, a level changes either the program or the kernels: list only that part.
        parts = [op for op in module.ops if op.dialect_name() == level and level in LEVELS[3:]]
        for op in parts or module.ops:
            printer.print_op(op)
            printer.print_string("\n")
        self.levels[level], start = [], 0
        for text in printer.text.getvalue().split("\n"):
            op = printer.starts.get(start + len(text) - len(text.lstrip()))
            is_named = op is not None and not isinstance(op, FuncOp)
            kernel = _kernel_or_name(op) if op and is_named and op.name != "host.program" else None
            self.levels[level].append(Line(text, self.origin(op), kernel))
            start += len(text) + 1

    def _explain(self, module: ModuleOp) -> None:
        Fuse(explain=True).apply(new_context(), module)
        for op in module.walk():
            if isinstance(op, kern.CallOp) and isinstance(
                notes := op.attributes.get(APART), ArrayAttr
            ):
                texts = (note.data for note in notes if isinstance(note, StringAttr))
                self.reasons.setdefault(op.kernel_name, {}).update(dict.fromkeys(texts))


def _repetitions(module: ModuleOp) -> Iterator[Operation]:
    """The ops that compute what an earlier one did, as shows when barriers are looked through."""
    original: dict[SSAValue, SSAValue] = {}
    seen: dict[Hashable, Operation] = {}
    for op in module.walk():
        operands = tuple(original.get(each, each) for each in op.operands)
        if isinstance(op, ten.BarrierOp):
            original.update(zip(op.results, operands, strict=True))
        elif op.results and not op.regions:
            first = seen.setdefault(
                (op.name, operands, *op.properties.values(), *op.result_types), op
            )
            original.update(zip(op.results, first.results, strict=True))
            if RECOMPUTED in op.attributes or (first is not op and not _is_free(op)):
                yield op
        elif RECOMPUTED in op.attributes:
            yield op


def _is_free(op: Operation) -> bool:
    return not op.operands or isinstance(op, Movement)


def _first_level(executable: Executable) -> tuple[str, ModuleOp]:
    """A program that was compiled from fused or lowered IR has no earlier levels."""
    for level in LEVELS[:-1]:
        try:
            return level, executable.module(level)
        except Error:
            continue
    return LEVELS[-1], executable.module(LEVELS[-1])


def _kernel_or_name(op: Operation) -> str | None:
    """The symbol that an op defines or calls."""
    symbol = next(
        (op.properties[k] for k in ("sym_name", "callee", "kernel") if k in op.properties), None
    )
    name = getattr(symbol, "root_reference", symbol)
    return name.data if isinstance(name, StringAttr) else None
