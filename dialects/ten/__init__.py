"""The `ten` dialect: tensors as values, in few primitives that are closed under differentiation."""

# ruff: noqa: F401 (the ops are re-exported)

from xdsl.ir import Dialect

from ..base import Int, Ints, Text, Word
from ..index_syntax import AccessAttr, Axes
from .attention import Attending, AttentionGradOp, AttentionOp, Real, Scoring
from .attention_region import ScoreBuilder, ScoreRegion
from .builder import Builder
from .collectives import AllReduceOp, ExchangeOp
from .compute import ComputeOp
from .constants import ConstantOp, IotaOp, SizeOp
from .control_flow import SwitchOp, UndefinedOp, WhileOp
from .convolution import ConvOp, Matrices, TransformOp
from .elementwise import (
    ELEMENTWISE,
    AbsOp,
    AddOp,
    AndOp,
    Atan2Op,
    BitcastOp,
    CastOp,
    CbrtOp,
    CeilOp,
    ChainOp,
    ClzOp,
    CosOp,
    DivOp,
    Elementwise,
    EqOp,
    ErfcOp,
    ErfOp,
    Expm1Op,
    ExpOp,
    FloorOp,
    GeOp,
    GtOp,
    LeOp,
    Log1pOp,
    LogOp,
    LtOp,
    MaxOp,
    MinOp,
    MulOp,
    NegOp,
    NeOp,
    NotOp,
    OrOp,
    PopcountOp,
    PowOp,
    RemOp,
    RoundOp,
    RsqrtOp,
    SelectOp,
    ShlOp,
    ShrOp,
    SigmoidOp,
    SignOp,
    SinOp,
    SqrtOp,
    SubOp,
    TanhOp,
    TanOp,
    ThreefryOp,
    TruncOp,
    XorOp,
)
from .foreach import Columns, FoldOp, ForeachOp
from .functions import (
    DONATED,
    REPLACED_BY,
    donate,
    donated_arguments,
    is_public,
    public_functions,
    replaced_by,
)
from .indexing import GatherOp, ScatterOp
from .movement import (
    STORED,
    BarrierOp,
    BroadcastOp,
    ConcatOp,
    PadOp,
    PermuteOp,
    ReshapeOp,
    ReverseOp,
    SliceOp,
    inverse_order,
)
from .ragged import RaggedDotOp
from .reductions import COMBINERS, ContractOp, CumulateOp, ReduceOp, identity
from .regions import YieldOp
from .scan import CHUNKS, ScanOp
from .shares import AllGatherOp, ReduceScatterOp
from .sorting import ArgsortOp

Ten = Dialect(
    "ten",
    [
        *ELEMENTWISE.values(),
        ConstantOp,
        IotaOp,
        SizeOp,
        GatherOp,
        ScatterOp,
        BarrierOp,
        BroadcastOp,
        ConcatOp,
        PadOp,
        PermuteOp,
        ReshapeOp,
        ReverseOp,
        SliceOp,
        ContractOp,
        CumulateOp,
        ReduceOp,
        RaggedDotOp,
        ArgsortOp,
        AttentionOp,
        AttentionGradOp,
        ComputeOp,
        ConvOp,
        TransformOp,
        ForeachOp,
        FoldOp,
        ScanOp,
        WhileOp,
        SwitchOp,
        UndefinedOp,
        YieldOp,
        AllReduceOp,
        AllGatherOp,
        ReduceScatterOp,
        ExchangeOp,
    ],
    [Int, Ints, Real, Word, Text, Axes, AccessAttr, Matrices],
)
