"""The CPU's strategies. The thread pool runs a kernel's tasks, and each task is vector code."""

from __future__ import annotations

from ....dialects.target import Target
from ...nests import Nest
from ..backend import Backend
from .attention import FlashAttention
from .base import CpuStrategy
from .columns import Columns
from .grouped_matmul import GroupedMatmul
from .matmul import Matmul, pack_before_loops
from .pieces import CpuPieces
from .rows import Rows
from .segments import SegmentedReduction
from .skipping import Skipping
from .sorting import RadixSort, Selection
from .squares import Squares
from .stencil import Stencil
from .thin import Thin, ThinOrMatmul
from .tiles import Tiles


def _finish(nest: Nest, target: Target) -> Nest:
    strategy = Columns if len(nest.axes) > 1 else Rows
    return strategy.along(nest, nest.axes[-1:], target)


BACKEND = Backend[CpuStrategy](
    kind="cpu",
    title="a CPU",
    strategies=[
        SegmentedReduction,
        Thin,
        ThinOrMatmul,
        Matmul,
        GroupedMatmul,
        FlashAttention,
        Selection,
        RadixSort,
        Skipping,
        Stencil,
        Tiles,
        Squares,
        Columns,
        Rows,
    ],
    foreach=(CpuPieces,),
    finish=_finish,
    prepare=pack_before_loops,
)
