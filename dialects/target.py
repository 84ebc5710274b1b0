"""The machine that a module is compiled for, as the module's `host.target` attribute.

It holds facts, and the switches of strategies that are not chosen by default. What the facts mean
for the time that some work takes is in `passes/costs/`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from .base import Plain
from .types import F16, DType

MAX_THREADS = 4096
MAX_AMOUNT = 1 << 40
"""Of a size or a rate. It only keeps the cost model's arithmetic in range."""
OLDEST_SM = 75
SHARED_LIMITS = range(64 << 10, (227 << 10) + 1)
"""The shared memory that a block may have, from Turing's to Hopper's."""


@dataclass(frozen=True)
class Target:
    """A machine of equal cores. On CUDA, a core is a multiprocessor.

    The defaults are an AVX2 core with the caches of Zen 4. `cuda-sim` has the kind `cuda`.
    """

    kind: str = "cpu"
    vector_bytes: int = 32
    """Width of a vector register; on CUDA, of the widest access."""
    registers: int = 16
    """Vector registers of a core; on CUDA, registers of a thread."""
    threads: int = 1
    """Threads of the pool, each with a core; on CUDA, multiprocessors."""
    sm: int = 80
    """On CUDA, the compute capability. Code for 75 runs on any GPU from there on, code for 90 on
    that alone, and any other from 80 on.
    """
    vector_units: int = 2
    """Vector instructions that a core starts in a cycle; on CUDA, instructions of a warp."""
    fma: int = 1
    """On a CPU, 1 if one instruction multiplies and adds."""
    l2_bytes: int = 1 << 20
    """A core's own L2; on CUDA, the L2 that all share."""
    l3_bytes: int = 32 << 20
    """On a CPU, the L3 that a core shares with its neighbours."""
    cache_bandwidth: int = 32
    """Bytes that a core reads in a cycle from the shared cache: L3, or on CUDA L2."""
    memory_bandwidth: int = 8
    """Bytes that each core reads from memory in a cycle, while all of them do."""
    bf16_pairs: int = 0
    """On a CPU, 1 if it multiplies and adds two pairs of bf16 as fast as one pair of f32."""
    shared_limit: int = 0
    """On CUDA, the bytes of shared memory that a block may have. 0 leaves it to `sm`."""
    tma_products: int = 0
    """On Hopper, 1 selects the strategy `persistent_product`, which has not been timed on a GPU."""
    tma_attention: int = 0
    """The same for `persistent_attention` and `one_pass_attention_grad`."""
    cooperative_foreach: int = 0
    """On CUDA, 1 selects the strategy `resident_pieces`, which has not been timed on a GPU."""

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def multiprocessors(self) -> int:
        """`threads`, by its name on a GPU."""
        return self.threads

    @property
    def has_warpgroups(self) -> bool:
        return self.is_cuda and self.sm == 90

    @property
    def has_async_copies(self) -> bool:
        return self.is_cuda and self.sm >= 80

    def has_tensor_cores_for(self, dtype: DType) -> bool:
        """Turing's take only f16. Later ones take bf16 too, and f32 as tf32."""
        return self.is_cuda and (dtype is F16 or self.sm >= 80)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory of a block: as stated, or the least of the GPUs for this `sm`."""
        return (
            self.shared_limit or (227 if self.has_warpgroups else 99 if self.sm >= 80 else 64) << 10
        )

    def misfit_on(self, gpu: Target) -> str | None:
        """Why code for this target may not run on `gpu`, if so."""
        lacks_copies = self.has_async_copies and not gpu.has_async_copies
        if lacks_copies or (self.has_warpgroups and not gpu.has_warpgroups):
            return f"for sm_{self.sm}, but the GPU is sm_{gpu.sm}"
        if self.shared_bytes > gpu.shared_bytes:
            wanted, there = self.shared_bytes >> 10, gpu.shared_bytes >> 10
            return f"for {wanted} KiB of shared memory a block, but the GPU has {there}"
        return None

    @property
    def lanes(self) -> int:
        """The f32 that one instruction works on: a vector, or on CUDA a warp."""
        return 32 if self.is_cuda else self.vector_bytes // 4

    @property
    def line_bytes(self) -> int:
        """The least that moves between caches: a line, or on CUDA a sector."""
        return 32 if self.is_cuda else 64

    def with_fields(self, fields: Mapping[str, int]) -> Target:
        """A copy with other values. `slow_l3` is short for a `cache_bandwidth`, in stored IR."""
        values = dict(fields)
        if (is_slow := values.pop("slow_l3", None)) is not None and not self.is_cuda:
            memory = values.get("memory_bandwidth", self.memory_bandwidth)
            values.setdefault("cache_bandwidth", memory if is_slow else Target.cache_bandwidth)
        target = replace(self, **values)
        fault = target.fault() if is_slow in (None, 0, 1) else "a target's slow_l3 is 0 or 1"
        if fault:
            raise ValueError(fault)
        return target

    def fault(self) -> str | None:
        """Why no schedule can be made for this target, if so."""
        if self.vector_bytes not in (16, 32, 64) or self.registers < 16:
            return "a target has vectors of 16, 32 or 64 bytes, and 16 or more of them"
        if not 1 <= self.threads <= MAX_THREADS:
            return f"a target has 1 to {MAX_THREADS} threads"
        if self.is_cuda and self.sm < OLDEST_SM:
            return "a CUDA target has an sm of 75 or more, such as 90 for compute capability 9.0"
        if self.shared_limit and self.shared_limit not in SHARED_LIMITS:
            return f"a target's shared_limit is from {SHARED_LIMITS[0]} to {SHARED_LIMITS[-1]}"
        for name in ("vector_units", "l2_bytes", "l3_bytes", "cache_bandwidth", "memory_bandwidth"):
            if not 1 <= getattr(self, name) <= MAX_AMOUNT:
                return f"a target's {name} is from 1 to {MAX_AMOUNT}"
        for name in ("fma", "bf16_pairs", "tma_products", "tma_attention", "cooperative_foreach"):
            if getattr(self, name) not in (0, 1):
                return f"a target's {name} is 0 or 1"
        return None

    def attach(self, module: ModuleOp) -> None:
        module.attributes[TargetAttr.name] = TargetAttr(self)


CUDA = Target(
    "cuda",
    vector_bytes=16,
    registers=255,
    threads=132,
    vector_units=4,
    l2_bytes=50 << 20,
    memory_bandwidth=13,
)
"""An H100, with only the instructions and the shared memory that every GPU from sm_80 on has."""
TURING = replace(CUDA, sm=75)
HOPPER = replace(CUDA, sm=90)
DEFAULTS = {"cpu": Target(), "cuda": CUDA}
OWN_FIELDS = {
    "cpu": ("fma", "bf16_pairs", "l3_bytes", "slow_l3"),
    "cuda": ("sm", "shared_limit", "tma_products", "tma_attention", "cooperative_foreach"),
}
"""The fields that mean nothing for the other kind."""


@irdl_attr_definition
class TargetAttr(Plain[Target]):
    """`#host.target<cpu, vector_bytes = 64, registers = 32, threads = 2, l2_bytes = 2097152>`

    A field that is left out has the default of the kind.
    """

    name = "host.target"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Target:
        default, values = DEFAULTS[parser.parse_keyword_in(set(DEFAULTS))], dict[str, int]()
        while parser.parse_optional_punctuation(","):
            name = parser.parse_keyword_in({*vars(default), "slow_l3"} - {"kind"})
            parser.parse_punctuation("=")
            values[name] = parser.parse_integer(allow_boolean=False)
        try:
            return default.with_fields(values)
        except ValueError as error:
            parser.raise_error(str(error))

    def print_bare(self, printer: Printer) -> None:
        target = self.data
        always = ["vector_bytes", "registers", "threads", *["sm"] * target.is_cuda]
        numbers = (
            f"{name} = {value}"
            for name, value in vars(target).items()
            if name in always or value != getattr(DEFAULTS[target.kind], name)
        )
        printer.print_string(", ".join((target.kind, *numbers)))


def target_of(module: ModuleOp) -> Target | None:
    attribute = module.attributes.get(TargetAttr.name)
    return attribute.data if isinstance(attribute, TargetAttr) else None
