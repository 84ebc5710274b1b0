"""CUDA's strategies. Most have blocks of `BLOCK` threads, so that nests can share a launch."""

from __future__ import annotations

from ..backend import Backend
from .attention import FlashAttention, OnePassGradient, PersistentAttention
from .base import CudaStrategy
from .cells import Cells
from .cumulate import Cumulation
from .grouped_matmul import GroupedMatmul
from .matmul import Matmul, PersistentMatmul, WarpgroupMatmul
from .pieces import CudaPieces
from .rank_sort import RankSort
from .resident_pieces import ResidentPieces
from .rows import Rows
from .scatter import OwnedScatter, SerialScatter
from .segments import SegmentedReduction
from .stencil import Stencil
from .transpose import Transpose

BACKEND = Backend[CudaStrategy](
    kind="cuda",
    title="CUDA",
    strategies=[
        SegmentedReduction,
        PersistentAttention,
        OnePassGradient,
        FlashAttention,
        PersistentMatmul,
        WarpgroupMatmul,
        Matmul,
        GroupedMatmul,
        RankSort,
        Stencil,
        Rows,
        Cumulation,
        OwnedScatter,
        SerialScatter,
        Transpose,
        Cells,
    ],
    foreach=(ResidentPieces, CudaPieces),
    finish=Rows.finish,
)
