"""Gives each `?` in the arguments of a StableHLO function a bounded size.

The sizes come from the option `dynamic_axes`, which is a dict as for `jit`, or text:

    b <= 8; 2 <= t <= 128                  the dims that `jax.export` has named
    b <= 8; t <= 128; 0: b, t + 1; 2: t    and the sizes of the `?` axes of arguments 0 and 2

An axis that has `#stablehlo.bounds` needs neither.
"""

import re
from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import DYNAMIC_INDEX, IntAttr, TensorType, UnregisteredAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ...dialects.diagnostics import CompileError
from ...dialects.sizes import Dim, Size, as_extent, bound
from ...dialects.syntax.sizes import read_size
from .attributes import text

OPEN = Dim("open", min=0, max=2)
"""Stands for `?` in the types of the ops to translate, which then read like any other type."""

Sizes = dict[int, dict[int, int]]
"""By the argument's position, and the axis."""

_BOUNDS = re.compile(r"(?:(\d{1,18})\s*<=\s*)?(\w+)\s*<=\s*(\d{1,18})")
_ARGUMENT = re.compile(r"(\d{1,9})\s*:(.*)", re.DOTALL)
_EXPORTED_SHAPE = re.compile(r"\.shape = \(([^()]*)\)")
_HINT = (
    'write dynamic_axes={0: {1: bl.Dim("t", max=128)}} for bl.compile, or as text, which '
    "--dynamic-axes takes too, 't <= 128; 0: t': each dim, and the `?` axes of each argument"
)


def open_axes(type: Attribute) -> list[int]:
    shape = type.get_shape() if isinstance(type, TensorType) else ()
    return [axis for axis, n in enumerate(shape) if n == DYNAMIC_INDEX]


def _retype(value: SSAValue, sizes: Mapping[int, int]) -> None:
    type = value.type
    assert isinstance(type, TensorType)
    extents = [IntAttr(sizes.get(axis, n)) for axis, n in enumerate(type.get_shape())]
    value._type = TensorType(type.element_type, extents)


def mark_open_axes(function: FuncOp) -> bool:
    """Puts `OPEN` in place of each `?`. Tells whether there was one."""
    blocks = [block for op in function.walk() for region in op.regions for block in region.blocks]
    values = [x for block in blocks for x in block.args]
    values += [x for block in blocks for op in block.ops for x in op.results]
    found = [(value, axes) for value in values if (axes := open_axes(value.type))]
    for value, axes in found:
        _retype(value, dict.fromkeys(axes, OPEN))
    return bool(found)


def declare(function: FuncOp, dynamic_axes: Any) -> None:
    """Puts sizes in place of each `?` in the types of the function's arguments."""
    try:
        given = (_from_text if isinstance(dynamic_axes, str) else _from_dict)(
            function, dynamic_axes
        )
    except (ValueError, VerifyException) as error:
        raise CompileError(function, f"in dynamic_axes, {error}", hint=_HINT) from None
    for position, argument in enumerate(function.args):
        sizes = _stated_sizes(argument.type) | given.get(position, {})
        if missing := [axis for axis in open_axes(argument.type) if axis not in sizes]:
            problem = f"axis {missing[0]} of argument {position}, {argument.type}, needs a bound"
            raise CompileError(function, problem, hint=_hint(function))
        for axis, stated in _stated_sizes(argument.type).items():
            if bound(sizes[axis]) > bound(stated):
                problem = f"axis {axis} of argument {position}, {argument.type}, is {sizes[axis]}"
                raise CompileError(function, f"{problem}, which may be {bound(sizes[axis])}")
        if sizes:
            _retype(argument, sizes)


def _hint(function: FuncOp) -> str:
    spelled = " ".join(size for sizes in _exported(function).values() for size in sizes)
    names = dict.fromkeys(re.findall(r"[A-Za-z_]\w*", spelled))
    example = "; ".join(f"{name} <= 128" for name in names)
    return f"{_HINT}. For this text, '{example}' is enough" if names else _HINT


def _stated_sizes(type: Attribute) -> dict[int, int]:
    """Those of `#stablehlo.bounds<16, ?>`. Axes with one bound are one dim, so that they match."""
    encoding = type.encoding if isinstance(type, TensorType) else None
    if not isinstance(encoding, UnregisteredAttr):
        return {}
    bounds = dict(enumerate(re.findall(r"\?|\d+", encoding.value.data)))
    stated = {axis: bounds.get(axis, "?") for axis in open_axes(type)}
    fitting = {axis: int(n) for axis, n in stated.items() if re.fullmatch(r"\d{1,12}", n)}
    return {axis: Dim(f"n{n}", min=min(n, 1), max=n) + 0 for axis, n in fitting.items()}


def _axes_of(function: FuncOp, position: object) -> list[int]:
    if type(position) is not int or not 0 <= position < len(function.args):
        raise ValueError(f"{position!r} is no position among the {len(function.args)} arguments")
    return open_axes(function.args[position].type)


def _from_dict(function: FuncOp, dynamic_axes: Any) -> Sizes:
    if not isinstance(dynamic_axes, Mapping):
        raise ValueError(f"a dict or text is needed, not {dynamic_axes!r}")
    found: Sizes = {}
    for position, axes in dynamic_axes.items():
        allowed, type_ = _axes_of(function, position), function.args[position].type
        if not isinstance(axes, Mapping) or not all(isinstance(n, Size) for n in axes.values()):
            raise ValueError(f"argument {position} needs a Dim for each axis, not {axes!r}")
        rank = len(type_.get_shape()) if isinstance(type_, TensorType) else 0
        for axis, size in axes.items():
            counted = axis + rank if type(axis) is int and axis < 0 else axis
            if counted not in allowed:
                raise ValueError(f"axis {axis!r} of argument {position}, {type_}, is no `?`")
            found.setdefault(position, {})[counted] = as_extent(size + 0)
    return found


def _from_text(function: FuncOp, dynamic_axes: str) -> Sizes:
    dims, spelled = list[Dim](), dict[int, list[str]]()
    for clause in filter(None, map(str.strip, dynamic_axes.split(";"))):
        if match := _BOUNDS.fullmatch(clause):
            dims.append(Dim(match[2], min=int(match[1] or 1), max=int(match[3])))
        elif match := _ARGUMENT.fullmatch(clause):
            spelled[int(match[1])] = match[2].split(",")
        else:
            raise ValueError(f"'{clause}' is neither a dim's bounds nor an argument's sizes")
    found: Sizes = {}
    for position, sizes in (spelled or (_exported(function) if dims else {})).items():
        if len(sizes) != len(axes := _axes_of(function, position)):
            type = function.args[position].type
            raise ValueError(f"argument {position}, {type}, has {len(axes)} `?`, not {len(sizes)}")
        found[position] = {axis: read_size(size, dims) for axis, size in zip(axes, sizes)}
    return found


def _exported(function: FuncOp) -> dict[int, list[str]]:
    """The sizes of the `?` axes as `jax.export` was given them, which its assertions quote."""
    shapes = [shape for op in _assertions(function)[:1] for shape in _quoted_shapes(op)]
    varying = [[n for n in shape.split(",") if re.search("[A-Za-z_]", n)] for shape in shapes]
    positions = [at for at, argument in enumerate(function.args) if open_axes(argument.type)]
    varying = list(filter(None, varying))
    return dict(zip(positions, varying)) if len(positions) == len(varying) else {}


def _assertions(function: FuncOp) -> list[Operation]:
    return [op for op in function.body.ops if text(op, "call_target_name") == "shape_assertion"]


def _quoted_shapes(op: Operation) -> list[str]:
    return _EXPORTED_SHAPE.findall(text(op, "error_message").partition("Obtained dimension")[0])
