"""A strided tensor is made contiguous on its GPU, by a gather that is compiled for its layout."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..device import Device, Executor

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


class Layout(NamedTuple):
    """Element `i` is word `first + i . strides` of a span of memory."""

    word_bytes: int
    span: int
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def layout_in(array: np.ndarray[Any, Any], start: int, end: int) -> Layout:
    """The layout of `array` within the addresses from `start` to `end`.

    A word is an element, or a part of one where the elements are not aligned.
    """
    axes = [(size, stride) for size, stride in zip(array.shape, array.strides) if size > 1]
    first = array.ctypes.data - start
    word = math.gcd(array.itemsize, first, *(stride for _, stride in axes))
    if word < array.itemsize:
        axes.append((array.itemsize // word, word))
    shape, strides = tuple(size for size, _ in axes), tuple(stride // word for _, stride in axes)
    return Layout(word, (end - start) // word, first // word, shape, strides)


def compile_gather(device: Device, layout: Layout) -> Executor:
    """A program from the span to the contiguous tensor."""
    from ...passes.stages import lower
    from ..read_plan import read_plan

    module = _gather(layout)
    device.target().attach(module)
    lower(module, "cuda")
    with device.building() as build:
        build.start(module)
        return device.load(read_plan(module, {}), build.finish())


def _gather(layout: Layout) -> ModuleOp:
    from xdsl.dialects.builtin import ModuleOp
    from xdsl.dialects.func import FuncOp, ReturnOp
    from xdsl.ir import Block, Region

    from ...dialects import ten
    from ...dialects.types import I64, from_numpy, tensor

    word = from_numpy(np.dtype(f"u{layout.word_bytes}"))
    block = Block(arg_types=[tensor([layout.span], word)])
    b = ten.Builder(block)
    index = b.full(layout.shape, layout.first, I64)
    for axis, stride in enumerate(layout.strides):
        index = b.add(index, b.mul(b.iota(layout.shape, axis, I64), stride))
    result = b.value(ten.GatherOp(block.args[0], [index], [0], mode="clamp"))
    b.insert(ReturnOp(result))
    return ModuleOp([FuncOp("main", (block.arg_types, [result.type]), Region(block))])
