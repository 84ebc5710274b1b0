"""The ops that `simd` and `simt` have in common. Each dialect stamps out its own copies.

The rest of a kernel is `scf`, `arith` and `math`. Comparisons, selection and conversions are here
because xDSL's own take no vectors.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Self

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator, Pure, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from .base import Int, Ints, Op, Text, Word, listed, require, require_word
from .registers import check_buffer, element_of, lanes_of, register, register_of, stored
from .types import BOOL, F32, I32, I64, bytes_of, count_of

MAX_LOCAL_BYTES = 1 << 20
PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "ult", "ule", "ugt", "uge")
FUNCTIONS = {"erfc": 1, "sigmoid": 1, "fmod": 2}
"""The functions that `math` lacks, with the number of their operands."""


class KernelOp(Op):
    """A function of flat buffers: the inputs of a launch, then its results."""

    sym_name = prop_def(StringAttr)
    body = region_def("single_block")
    traits = traits_def(SymbolOpInterface(), IsolatedFromAbove(), NoTerminator())

    def setup_kernel(self, name: str, body: Block, **properties: Any) -> None:
        self.setup(regions=[Region(body)], sym_name=StringAttr(name), **properties)

    def verify_(self) -> None:
        for type in self.body.block.arg_types:
            check_buffer(type)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name.data)
        with printer.in_parens():
            printer.print_list(self.body.block.args, printer.print_block_argument)
        self.print_fields(printer)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False, print_empty_block=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name()
        buffers = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_argument)
        _, properties = cls.parse_fields(parser)
        body = parser.parse_region(buffers)
        if not body.blocks:
            body.add_block(Block())
        return cls.parse_types(parser, (), properties | {"sym_name": name}, [body])


class Instruction(Op):
    """An op in a kernel's body."""

    PRINTS_OPERAND_TYPES = False


def _require_type(value: SSAValue, wanted: Attribute, what: str) -> None:
    if value.type != wanted:
        raise VerifyException(f"{what} must be {wanted}, not {value.type}")


def _require_vector(value: SSAValue) -> None:
    if lanes_of(value) == 1:
        raise VerifyException(f"expected a vector, not {value.type}")


def check_access(
    buffer: SSAValue, index: SSAValue, data: SSAValue | None = None, mask: SSAValue | None = None
) -> None:
    """Verifies an access to `buffer[index]` that moves `data` under `mask`."""
    element = stored(check_buffer(buffer.type))
    if register_of(index.type) not in ((I32, 1), (I64, 1)):
        raise VerifyException(f"an index is an i32 or an i64, not {index.type}")
    if data is not None:
        _require_type(data, register(element, lanes_of(data)), "the data")
        if mask is not None:
            _require_type(mask, register(BOOL, lanes_of(data)), "the mask")


def _check_offsets(offsets: SSAValue, data: SSAValue) -> None:
    _require_vector(data)
    if register_of(offsets.type) not in ((I32, lanes_of(data)), (I64, lanes_of(data))):
        raise VerifyException(f"{data.type} needs an i32 or i64 offset a lane, not {offsets.type}")


class LocalOp(Instruction):
    """A small uninitialized array, private to a thread: on its stack or in its registers."""

    result = result_def()

    def verify_(self) -> None:
        check_buffer(self.result.type)
        fits = count_of(self.result) and bytes_of(self.result) <= MAX_LOCAL_BYTES
        require(fits, "a local array has at least one element, and at most 1 MiB")


class ResolveOp(Instruction):
    """The `count` elements at a launch operand that `host.table` made. Its type gives the most."""

    ref = operand_def()
    count = operand_def()
    result = result_def()
    SYNTAX = "$ref of $count"

    def verify_(self) -> None:
        check_buffer(self.result.type)
        for operand in self.operands:
            _require_type(operand, I64.type, "an operand")


class LoadOp(Instruction):
    """Reads a scalar, or consecutive elements. A masked-off lane touches no memory and is 0."""

    buffer = operand_def()
    index = operand_def()
    mask = opt_operand_def()
    offset = opt_prop_def(Int)
    result = result_def()
    SYNTAX = "$buffer[$index{ + $offset}]{ if $mask}"

    def verify_(self) -> None:
        check_access(self.buffer, self.index, self.result, self.mask)


class StoreOp(Instruction):
    """Writes a scalar, or consecutive elements. A masked-off lane touches no memory."""

    value = operand_def()
    buffer = operand_def()
    index = operand_def()
    mask = opt_operand_def()
    offset = opt_prop_def(Int)
    SYNTAX = "$value to $buffer[$index{ + $offset}]{ if $mask}"

    def verify_(self) -> None:
        check_access(self.buffer, self.index, self.value, self.mask)


class GatherOp(Instruction):
    """Reads each lane from its own offset. A masked-off lane touches no memory and is 0."""

    buffer = operand_def()
    index = operand_def()
    offsets = operand_def()
    mask = opt_operand_def()
    result = result_def()
    SYNTAX = "$buffer[$index + $offsets]{ if $mask}"

    def verify_(self) -> None:
        check_access(self.buffer, self.index, self.result, self.mask)
        _check_offsets(self.offsets, self.result)


class ScatterOp(Instruction):
    """Writes each lane to its own offset, lane 0 first. A masked-off lane touches no memory."""

    value = operand_def()
    buffer = operand_def()
    index = operand_def()
    offsets = operand_def()
    mask = opt_operand_def()
    SYNTAX = "$value to $buffer[$index + $offsets]{ if $mask}"

    def verify_(self) -> None:
        check_access(self.buffer, self.index, self.value, self.mask)
        _check_offsets(self.offsets, self.value)


class FailOp(Instruction):
    """Writes `code` to the call's error word, and goes on. The runtime raises `message`."""

    code = prop_def(Int)
    message = prop_def(Text)
    SYNTAX = "$code $message"

    def verify_(self) -> None:
        require(0 < self.code.data < 1 << 31, "an error code is a positive 32-bit number")


class PureOp(Instruction):
    """An op whose one result depends on its operands alone."""

    result = result_def()
    traits = traits_def(Pure())


class SplatOp(PureOp):
    """A scalar in every lane."""

    input = operand_def()
    SYNTAX = "$input"

    def verify_(self) -> None:
        _require_vector(self.result)
        _require_type(self.input, element_of(self.result).type, "the operand")


class IotaOp(PureOp):
    """The numbers of the lanes: 0, 1, 2..."""

    def verify_(self) -> None:
        _require_vector(self.result)
        require(element_of(self.result).is_integer, "lanes are numbered by integers")


class PackOp(PureOp):
    """A vector of the given scalars."""

    inputs = var_operand_def()
    SYNTAX = "$inputs"

    def verify_(self) -> None:
        _require_vector(self.result)
        require(len(self.inputs) == lanes_of(self.result), "each lane needs one operand")
        for input in self.inputs:
            _require_type(input, element_of(self.result).type, "an operand")


class ExtractOp(PureOp):
    """One lane of a vector."""

    vector = operand_def()
    lane = prop_def(Int)
    SYNTAX = "$vector[$lane]"

    def verify_(self) -> None:
        _require_vector(self.vector)
        require(0 <= self.lane.data < lanes_of(self.vector), f"there is no lane {self.lane.data}")
        self.expect(element_of(self.vector).type)


class ShuffleOp(PureOp):
    """Lane i is lane `picks[i]` of the two operands laid end to end."""

    lhs = operand_def()
    rhs = operand_def()
    picks = prop_def(Ints)
    SYNTAX = "$lhs, $rhs by $picks"

    def verify_(self) -> None:
        _require_vector(self.lhs)
        _require_vector(self.result)
        _require_type(self.rhs, self.lhs.type, "the second operand")
        count = 2 * lanes_of(self.lhs)
        require(all(0 <= pick < count for pick in self.picks.data), f"there are {count} lanes")
        self.expect(register(element_of(self.lhs), len(self.picks.data)))


class AnyOp(PureOp):
    """Whether any lane of a mask is set."""

    mask = operand_def()
    SYNTAX = "$mask"

    def verify_(self) -> None:
        _require_vector(self.mask)
        require(element_of(self.mask) is BOOL, "a mask is a vector of i1")
        self.expect(BOOL.type)


class CompareOp(PureOp):
    """Compares signed integers or floats; with `u`, unsigned integers. Only `ne` holds for NaN."""

    lhs = operand_def()
    rhs = operand_def()
    predicate = prop_def(Word)
    SYNTAX = "$predicate $lhs, $rhs"

    def verify_(self) -> None:
        element, lanes = register_of(self.lhs.type)
        _require_type(self.rhs, self.lhs.type, "the second operand")
        if element is BOOL or element.accumulator is not element:
            raise VerifyException(f"cannot compare {element}: convert it first")
        allowed = PREDICATES[:6] if element.is_float else PREDICATES
        require_word(self.predicate.data, allowed, f"comparison of {element}")
        self.expect(register(BOOL, lanes))


class SelectOp(PureOp):
    """In each lane, `lhs` where the mask is set and `rhs` where it is not."""

    mask = operand_def()
    lhs = operand_def()
    rhs = operand_def()
    SYNTAX = "$mask, $lhs, $rhs"

    def verify_(self) -> None:
        _require_type(self.mask, register(BOOL, lanes_of(self.lhs)), "the mask")
        _require_type(self.rhs, self.lhs.type, "the last operand")
        self.expect(self.lhs.type)


class ConvertOp(PureOp):
    """Converts each lane as C does: a float must fit the integer that it becomes.

    `unsigned` is how to read the operand if it is an integer, or else the result. An i1 becomes
    0 or 1. f16 and bf16 convert to and from f32 alone.
    """

    input = operand_def()
    unsigned = opt_prop_def(UnitAttr)
    SYNTAX = "{ $unsigned} $input"
    PRINTS_OPERAND_TYPES = True

    def verify_(self) -> None:
        source, (target, lanes) = element_of(self.input), register_of(self.result.type)
        require(lanes == lanes_of(self.input), "a conversion keeps the number of lanes")
        require(target is not BOOL, "nothing converts to i1: compare with 0 instead")
        if any(each.accumulator is not each for each in (source, target)):
            require(F32 in (source, target), "f16 and bf16 convert to and from f32 alone")


class RoundOp(PureOp):
    """The f32 that is the nearest f16 or bf16, with ties to even."""

    input = operand_def()
    precision = prop_def(Word)
    SYNTAX = "$input to $precision"

    def verify_(self) -> None:
        require_word(self.precision.data, ("f16", "bf16"), "16-bit float")
        _require_type(self.input, register(F32, lanes_of(self.input)), "the operand")
        self.expect(self.input.type)


class MathOp(PureOp):
    """A function of f32 or f64 that the `math` dialect lacks: erfc, sigmoid or fmod."""

    inputs = var_operand_def()
    function = prop_def(Word)
    SYNTAX = "$function $inputs"

    def verify_(self) -> None:
        require_word(self.function.data, FUNCTIONS, "function")
        element = element_of(self.result)
        require(element.is_float and element.bytes > 2, "functions work in f32 or f64")
        wanted = (self.result.type,) * FUNCTIONS[self.function.data]
        if tuple(self.operand_types) != wanted:
            raise VerifyException(f"needs {listed(wanted)}, but has {listed(self.operand_types)}")


Stamped = dict[type[Op], type[Op]]
"""One dialect's copy of each shared op, by the op's class in this module."""

_SHARED = (
    *(LocalOp, ResolveOp, LoadOp, StoreOp, GatherOp, ScatterOp, FailOp),
    *(SplatOp, IotaOp, PackOp, ExtractOp, ShuffleOp, AnyOp),
    *(CompareOp, SelectOp, ConvertOp, RoundOp, MathOp),
)


def stamp(dialect: str) -> Stamped:
    """Defines `dialect.load`, `dialect.store` and the other shared ops."""
    copies: Stamped = {}
    for base in _SHARED:
        name = f"{dialect}.{base.__name__.removesuffix('Op').lower()}"
        members = {"name": name, "__doc__": base.__doc__, "__module__": __name__}
        copy: Any = type(base.__name__, (base,), members)
        copies[base] = irdl_op_definition(copy)
    return copies


def failures_in(op: Operation) -> Iterator[FailOp]:
    """In order. `walk` would take several times as long, since it has generators for every op."""
    for region in op.regions:
        for block in region.blocks:
            for inner in block.ops:
                if inner.regions:
                    yield from failures_in(inner)
                elif isinstance(inner, FailOp):
                    yield inner


def number_failures(op: Operation, codes: Iterator[int] | None = None) -> None:
    """Gives each `fail` inside `op` its own code: the next of `codes`, or else from 1 up."""
    for failure, code in zip(failures_in(op), codes or itertools.count(1)):
        failure.code = Int(code)
