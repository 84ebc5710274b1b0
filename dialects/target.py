"""The machine that a module is compiled for, as the module's `host.target` attribute."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from .base import Int, Plain


@dataclass(frozen=True)
class Target:
    """What the schedules need to know. `cuda-sim` has the kind `cuda`."""

    kind: str = "cpu"
    vector_bytes: int = 32
    """Width of a vector register; on CUDA, of the widest access."""
    registers: int = 16
    """Vector registers of a core; on CUDA, registers of a thread."""
    threads: int = 1
    """Threads of the pool; on CUDA, multiprocessors."""
    sm: int = 80
    """On CUDA, the compute capability. Code for 90 runs on that alone; any other, from 80 on."""
    slow_l3: int = 0
    """On a CPU, 1 if a miss in L2 costs nearly as much as memory does, as on a Xeon."""

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def has_warpgroups(self) -> bool:
        return self.is_cuda and self.sm == 90

    @property
    def shared_bytes(self) -> int:
        """The most shared memory of a block: Hopper's, or the least of any GPU from sm_80 on."""
        return (227 if self.has_warpgroups else 99) << 10

    def fault(self) -> str | None:
        """Why no schedule can be made for this target, if so."""
        if self.vector_bytes not in (16, 32, 64) or self.registers < 16:
            return "a target has vectors of 16, 32 or 64 bytes, and 16 or more of them"
        if not 1 <= self.threads <= 4096:
            return "a target has 1 to 4096 threads"
        if self.is_cuda and self.sm < 80:
            return "a CUDA target has an sm of 80 or more, such as 90 for compute capability 9.0"
        return None if self.slow_l3 in (0, 1) else "a target's slow_l3 is 0 or 1"

    def attach(self, module: ModuleOp) -> None:
        module.attributes[TargetAttr.name] = TargetAttr(self)


CUDA = Target("cuda", vector_bytes=16, registers=255, threads=132)
HOPPER = replace(CUDA, sm=90)
DEFAULTS = {"cpu": Target(), "cuda": CUDA}


@irdl_attr_definition
class TargetAttr(Plain[Target]):
    """`#host.target<cpu, vector_bytes = 64, registers = 32, threads = 2>`"""

    name = "host.target"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Target:
        kind = parser.parse_keyword_in(set(DEFAULTS))
        values = vars(DEFAULTS[kind]).copy()
        while parser.parse_optional_punctuation(","):
            name = parser.parse_keyword_in(set(values) - {"kind"})
            parser.parse_punctuation("=")
            values[name] = Int.parse_bare(parser)
        target = Target(**values)
        if fault := target.fault():
            parser.raise_error(fault)
        return target

    def print_bare(self, printer: Printer) -> None:
        names = ["vector_bytes", "registers", "threads"]
        names += ["sm"] * self.data.is_cuda + ["slow_l3"] * bool(self.data.slow_l3)
        numbers = (f"{name} = {getattr(self.data, name)}" for name in names)
        printer.print_string(", ".join((self.data.kind, *numbers)))


def target_of(module: ModuleOp) -> Target | None:
    attribute = module.attributes.get(TargetAttr.name)
    return attribute.data if isinstance(attribute, TargetAttr) else None
