"""How far down the pipeline a module is."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

LEVELS = ("grad", "ten", "kern", "host", "simd", "simt")
LAST_LEVEL = {"cpu": "simd", "cuda": "simt"}


def level_of(module: ModuleOp) -> str:
    """The level of a module with kernels or a plan. For any other, "grad": all passes can run."""
    names = {op.name for op in module.ops}
    for level, name in (("simt", "simt.kernel"), ("simd", "simd.kernel"), ("host", "host.program")):
        if name in names:
            return level
    return "kern" if names & {"kern.kernel", "kern.foreach"} else "grad"


def is_scheduled(module: ModuleOp) -> bool:
    """Whether the IR depends on the numbers in its target, and not on the target's kind alone."""
    if (level := level_of(module)) != "kern":
        return level != "grad"
    return any("schedule" in op.properties for op in module.walk())
