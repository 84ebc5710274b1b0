"""MLIR's `dense<...>` literals, which xDSL misreads: infinities, NaNs, -0.0 and packed i1.

The attribute holds little-endian bytes. Those of a splat are one element's, never repeated.
"""

import json
import re
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr
from xdsl.ir import Attribute
from xdsl.utils.exceptions import VerifyException

from .ten.constants import encode, number_text
from .types import BOOL, DType, layout_of

_WORD = re.compile(r"[^\s,\[\]]+")


def parse(body: str, type: Any) -> DenseIntOrFPElementsAttr:
    """The attribute `dense<body> : type`. Raises `ValueError` if `body` does not fit."""
    try:
        shape, dtype = layout_of(type)
    except VerifyException:  # such as complex: whoever uses the value refuses its type by name
        zero = bytes(type.element_type.compile_time_size)
        return DenseIntOrFPElementsAttr(type, BytesAttr(zero))
    body, count = body.strip(), prod(shape)
    if body.startswith('"'):
        data = _from_hex(body, count, dtype)
    else:
        data = b"".join(_element(word, dtype) for word in _WORD.findall(body))
        if count and body.startswith("[") and _shape_of(body) != shape:
            raise ValueError(f"the literal does not have the shape of {type}")
        if not body.startswith("[") and len(data) > dtype.bytes:
            raise ValueError("the elements of a literal stand in brackets")
    if len(data) not in (dtype.bytes, dtype.bytes * count):
        raise ValueError(f"the literal has {len(data) // dtype.bytes} elements, not {count}")
    return DenseIntOrFPElementsAttr(type, BytesAttr(data))


def _shape_of(body: str) -> tuple[int, ...] | None:
    try:
        return np.shape(json.loads(_WORD.sub("0", body)))
    except (ValueError, RecursionError):
        return None


def _from_hex(body: str, count: int, dtype: DType) -> bytes:
    try:
        data = bytes.fromhex(body.strip('"').removeprefix("0x"))
    except ValueError:
        raise ValueError('expected the bytes of the elements, as "0x..."') from None
    if dtype is not BOOL:
        return data
    bytes_ = np.frombuffer(data, np.uint8)
    if len(data) == count or data in (b"\x00", b"\xff"):
        return (bytes_ != 0).tobytes()
    if len(data) != (count + 7) // 8:
        raise ValueError(f"{count} values of i1 take {(count + 7) // 8} bytes, not {len(data)}")
    return np.unpackbits(bytes_, count=count, bitorder="little").tobytes()


def _element(word: str, dtype: DType) -> bytes:
    try:
        if dtype.is_float and word.startswith("0x"):
            return int(word, 16).to_bytes(dtype.bytes, "little")
        if dtype.is_float:
            return encode(float(word), dtype)
        number = int({"true": "1", "false": "0"}.get(word, word), 16 if "0x" in word else 10)
        if dtype.lowest <= number < 1 << dtype.bits:
            return encode(number, dtype)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{word[:40]} is no value of {dtype}")


def array(attribute: DenseIntOrFPElementsAttr) -> NDArray[Any]:
    """The elements, read-only."""
    shape, dtype = layout_of(attribute.type)
    flat = np.frombuffer(attribute.data.data, dtype.numpy)
    return np.broadcast_to(flat.reshape(()), shape) if flat.size == 1 else flat.reshape(shape)


def text(attribute: DenseIntOrFPElementsAttr) -> str | None:
    """`dense<...> : type`, or None for a type that backlit lacks."""
    type: Attribute = attribute.type
    try:
        shape, dtype = layout_of(type)
    except VerifyException:
        return None
    data = attribute.data.data
    if len(data) > 100 * dtype.bytes and dtype is not BOOL:
        return f'dense<"0x{data.hex().upper()}"> : {type}'
    words = [_word(data[at : at + dtype.bytes], dtype) for at in range(0, len(data), dtype.bytes)]
    if len(words) > 1:
        words = [str(np.reshape(words, shape).tolist()).replace("'", "")]
    return f"dense<{''.join(words)}> : {type}"


def _word(data: bytes, dtype: DType) -> str:
    word = number_text(data, dtype)
    is_special = word is None or word.endswith(("inf", "nan"))
    return f"0x{data[::-1].hex().upper()}" if word is None or is_special else word
