"""Gradients of convolutions and of constant transforms."""

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.base import Word
from ...dialects.ten.convolution import ROLES
from ...dialects.types import dtype_of
from .sweep import Backward, Cotangents, pullback


@pullback(ten.ConvOp)
def conv_pullback(b: Backward, op: ten.ConvOp, d_result: SSAValue) -> Cotangents:
    """y = conv(x, w)  =>  dx = the input of (w, dy), dw = the weight of (x, dy), and so around"""
    tensors = dict(zip(op.given, op.operands)) | {op.gives.data: b.cast(d_result, dtype_of(op.lhs))}

    def gradient(role: str) -> SSAValue:
        others = [tensors[each] for each in ROLES if each != role]
        return b.value(op.changed(others, tensors[role].type, gives=Word(role)))

    return [gradient(role) if b.wants(tensors[role]) else None for role in op.given]


@pullback(ten.TransformOp)
def transform_pullback(b: Backward, op: ten.TransformOp, dy: SSAValue) -> Cotangents:
    """y = M x  =>  dx = M' dy"""
    transposed = [tuple(zip(*matrix)) for matrix in op.matrices.data]
    return (b.value(ten.TransformOp(dy, op.axes.data, transposed)),)
