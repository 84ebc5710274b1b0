"""What the lowerings to `simd` and to `simt` share: a builder of kernel bodies.

code = Code(simd.SHARED, [buffer(1000, F32)] * 2)
x, y = code.buffers
with code.loop(1000, step=16) as loop:
    at = loop.index + code.lane(16)
    inside = code.holds([Guard(0, at, 1000)])
    code.store(code.apply("tanh", F32, code.load(x, at, mask=inside)), y, at, mask=inside)
kernel = simd.KernelOp("tanh_0", code.finish(), tasks=1)
"""

from .code import Code

__all__ = ["Code"]
