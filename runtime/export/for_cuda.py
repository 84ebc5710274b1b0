"""An export for a GPU: its cubins, and the graph that gpu.c builds."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...dialects.errors import Error
from ...dialects.target import Target
from .. import cache
from ..cuda.compilers import FLAGS, architecture, choose_compiler
from ..cuda.device import control_source
from ..cuda.nodes import CONTROL_KERNELS, Gate, Node, Nodes, Run
from ..native import in_parallel, split_into_units
from ..plan import Plan
from . import c_text as c
from .program_source import Backend, read_sources

_KERNEL = re.compile(r"^// grid .*?^(\w+)\(const u64 \*table.*?^}$\n?", re.MULTILINE | re.DOTALL)
_ANY_DRIVER = (99, 0)
_FIRST_WITH_CONDITIONALS = (12, 4)
_ALLOCATION_ALIGNMENT = 256


class _Tables:
    """The arrays of gpu.h's `BlGraph`."""

    def __init__(self, plan: Plan, nodes: Sequence[Node]) -> None:
        # The plan's kernels come first, since one that fails tells its number among them.
        self._numbers = {name: at for at, name in enumerate([*plan.kernels, *CONTROL_KERNELS])}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.arguments: list[int] = []
        self.nodes = self._flatten(nodes)

    def _flatten(self, nodes: Sequence[Node]) -> list[str]:
        rows: list[str] = []
        for node in nodes:
            if isinstance(node, Gate):
                body, kind = self._flatten(node.body), "BL_WHILE" if node.repeats else "BL_IF"
                rows += [c.braces(kind, node.at, len(body), 0), *body]
                continue
            assert isinstance(node, Run)
            self.shapes[node.kernel] = *node.shape, int(node.is_cooperative)
            place = len(node.arguments), len(self.arguments)
            rows.append(c.braces("BL_LAUNCH", self._numbers[node.kernel], *place))
            self.arguments += node.arguments
        return rows


def cuda_backend(plan: Plan, source: str, target: Target) -> Backend:
    compiler = choose_compiler(_ANY_DRIVER, target.sm)
    nodes = Nodes(plan, has_conditionals=True)
    tables = _Tables(plan, nodes.nodes)
    kernels = {found[1]: found[0] for found in _KERNEL.finditer(source)}
    header, groups = _KERNEL.sub("", source).rstrip() + "\n", split_into_units(kernels)
    units = {
        f"kernels{number}": "\n".join([header, *map(kernels.__getitem__, names)])
        for number, names in enumerate(groups)
    }
    # A driver loads what any compiler of its own major version, or an older one, has made.
    names, driver = list(plan.kernels), (compiler.version[0], 0)
    if not tables.shapes.keys().isdisjoint(CONTROL_KERNELS):
        if compiler.version < _FIRST_WITH_CONDITIONALS:
            problem = f"loops and branches need CUDA 12.4, and this {compiler.name} is older"
            raise Error(f"{problem}; update it, or set BACKLIT_CUDA_COMPILER=nvrtc")
        units["control"] = control_source(has_conditionals=True)
        groups.append(list(CONTROL_KERNELS))
        names += CONTROL_KERNELS
        driver = max(driver, _FIRST_WITH_CONDITIONALS)

    def compile(text: str) -> bytes:
        key = cache.key_of("cubin", f"{compiler.name} {compiler.version} {target.sm} {FLAGS}", text)
        build = lambda: {"kernels.cu": text.encode(), "image": compiler.compile(text, target.sm)}
        return cache.get_or_build(key, build)["image"]

    files = read_sources("gpu.h", "gpu.c", "cuda_driver.h")
    for (unit, text), cubin in zip(units.items(), in_parallel(compile, units.values())):
        files |= {f"{unit}.cu": text.encode(), f"{unit}.cubin": cubin}
    image_of = {name: number for number, group in enumerate(groups) for name in group}
    shape_of = lambda name: tables.shapes.get(name, (0, 0, 0, 0))
    arrays = {
        "image": ("char *const", [f"bl_{unit}" for unit in units], 1),
        "kernel": (
            "BlGpuKernel",
            [c.braces(c.string(x), image_of[x], *shape_of(x)) for x in names],
            1,
        ),
        "node": ("BlNode", tables.nodes, 3),
        "base": ("BlBase", [c.braces(at, slot) for (slot, _), at in nodes.bases.items()], 8),
    }
    arch = architecture(target.sm)
    parts = [
        "".join(f'BL_EMBED(bl_{unit}, "{unit}.cubin");\n' for unit in units),
        *(
            c.array(f"static const {kind} {name}s", rows, n)
            for name, (kind, rows, n) in arrays.items()
        ),
        c.array("static const uint64_t arguments", map(c.word, tables.arguments), 6),
        c.struct(
            "const BlGraph bl_graph",
            capability=target.sm,
            is_exact=int(arch.endswith("a")),
            driver=1000 * driver[0] + 10 * driver[1],
            arguments="arguments",
            **{f"{name}s": f"{name}s" for name in arrays},
            **{f"{name}_count": len(rows) for name, (_, rows, _) in arrays.items()},
        ),
    ]
    nvcc = " ".join(["nvcc --cubin", f"-arch={arch}", *FLAGS])
    return Backend(
        machine=f"sm_{target.sm}",
        is_cuda=True,
        threads=1,
        arena_alignment=_ALLOCATION_ALIGNMENT,
        words=nodes.words,
        header="gpu.h",
        tables="\n".join(parts),
        files=files,
        rules="\ncubins:\n" + "".join(f"\t{nvcc} -o {unit}.cubin {unit}.cu\n" for unit in units),
    )
