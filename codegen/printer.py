"""What the C and the CUDA printer share. A printer writes one statement per op and decides nothing.

Vector ops are written out lane by lane here, through `lane` and `pack`, which suits a struct of a
few lanes. A printer for a language that has vectors overrides `vector`. Its header gives:

    i1, i8..i64, u8..u64, f16, bf16, f32, f64, f32x4...    the types; f16 and bf16 are bits
    widen_T, narrow_T, round_T                             T to f32, f32 to T, and both in turn
    max_T, min_T, sigmoid_T, bl_bitcast(T, x)
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ..dialects import shared
from ..dialects.base import Int
from ..dialects.diagnostics import CompileError
from ..dialects.registers import element_of, lanes_of, register_of, stored
from ..dialects.types import BOOL, F32, DType, count_of, dtype_of
from . import scalars

Method = TypeVar("Method", bound=Callable[..., None])
_LANEWISE = (
    *(*scalars.OPERATORS, *scalars.EXTREMES, *scalars.FUNCTIONS, arith.NegfOp, arith.BitcastOp),
    *(shared.CompareOp, shared.SelectOp, shared.ConvertOp, shared.RoundOp, shared.MathOp),
)


def prints(*kinds: type[Operation]) -> Callable[[Method], Method]:
    """Marks a printer's method as the one for these ops and their subclasses."""

    def mark(method: Method) -> Method:
        vars(method)["kinds"] = kinds
        return method

    return mark


@cache
def method_for(printer: type[Printer], kind: type[Operation]) -> Callable[..., None] | None:
    for owner in printer.__mro__:
        for name, member in vars(owner).items():
            if issubclass(kind, getattr(member, "kinds", ())):
                return getattr(printer, name)
    return None


class Printer:
    """Prints the kernels of one module."""

    LANGUAGE = "C"

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        """The text of each value, by its id: a name, or a constant's literal."""
        self.lines: list[str] = []
        self.indent = ""
        self._texts: dict[str, str] = {}

    # What a language must give.

    def kernel(self, op: Any) -> None:
        """Prints a kernel: its heading, its buffers' names (see `name`), and its `block`."""
        raise NotImplementedError

    def read(self, type: Attribute, buffer: SSAValue, at: str) -> str:
        """The expression that loads a scalar or a vector from element `at` of a buffer."""
        raise NotImplementedError

    def write(self, type: Attribute, buffer: SSAValue, at: str, value: str) -> str:
        """The statement, less its semicolon, that stores one."""
        raise NotImplementedError

    def lane(self, vector: SSAValue, lane: int) -> str:
        return f"{self[vector]}[{lane}]"

    def pack(self, type: Attribute, lanes: Sequence[str]) -> str:
        """The initializer of a vector."""
        return f"{{{', '.join(lanes)}}}"

    def function(self, name: str, dtype: DType) -> str:
        """The scalar function for a name of `scalars.FUNCTIONS` or `shared.FUNCTIONS`."""
        if name in ("max", "min", "sigmoid"):
            return f"{name}_{dtype}"
        return f"{name}f" if dtype is F32 else name

    def unroll_pragma(self, count: int) -> str:
        return f"#pragma unroll {count}"

    def type_name(self, type: Attribute) -> str:
        element, lanes = register_of(type)
        return element.name if lanes == 1 else f"{element.name}x{lanes}"

    # Text.

    def kernels(self, module: ModuleOp, kind: type[shared.KernelOp]) -> dict[str, str]:
        """The text of each kernel of one dialect, by its name."""
        texts: dict[str, str] = {}
        for op in module.ops:
            if isinstance(op, kind):
                texts[op.sym_name.data] = self.text_of(op)
            elif op.name.endswith(".kernel"):
                problem = f"'{op.name}' cannot be printed as {self.LANGUAGE}"
                raise CompileError(op, problem, hint=f"lower it to '{kind.name}' first")
        return texts

    def text_of(self, op: shared.KernelOp) -> str:
        """The text of one kernel, which is printed only once."""
        name = op.sym_name.data
        if name not in self._texts:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                problem = f"{name!r} cannot be the name of a {self.LANGUAGE} function"
                raise CompileError(op, problem, hint="use ASCII letters, digits and _")
            self.names, self.lines = {}, []
            self.kernel(op)
            self._texts[name] = "\n".join(self.lines) + "\n"
        return self._texts[name]

    def __getitem__(self, value: SSAValue) -> str:
        return self.names[id(value)]

    def name(self, value: SSAValue, stem: str = "v") -> str:
        """Names a value. Nothing of the user's text is in the name."""
        name = self.names[id(value)] = f"{stem}{len(self.names)}"
        return name

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def define(self, value: SSAValue, expression: str) -> None:
        self.line(f"{self.type_name(value.type)} {self.name(value)} = {expression};")

    @contextmanager
    def braces(self, heading: str) -> Iterator[None]:
        self.line(f"{heading} {{")
        self.indent += "  "
        yield
        self.indent = self.indent[:-2]
        self.line("}")

    def element_name(self, buffer: SSAValue) -> str:
        return stored(dtype_of(buffer)).name

    def position(self, index: SSAValue, offset: Int | None) -> str:
        """An index plus a constant."""
        if offset is None or self[index] == "0":
            return self[index] if offset is None else str(offset.data)
        return f"{self[index]} {'-' if offset.data < 0 else '+'} {abs(offset.data)}"

    def block(self, block: Block) -> None:
        printer = type(self)
        for op in block.ops:
            if (method := method_for(printer, type(op))) is None:
                raise CompileError(op, f"'{op.name}' has no form in {self.LANGUAGE}")
            try:
                method(self, op)
            except VerifyException as error:  # a type that `arith` allows, and a kernel does not
                raise CompileError(op, f"'{op.name}': {error}") from None

    # Control flow.

    @prints(scf.ForOp)
    def print_for(self, op: scf.ForOp) -> None:
        counter, *carried = op.body.block.args
        for result, argument, first in zip(op.results, carried, op.iter_args):
            self.define(result, self[first])
            self.names[id(argument)] = self[result]
        if isinstance(unroll := op.attributes.get("unroll"), IntegerAttr):
            self.line(self.unroll_pragma(unroll.value.data))
        i = self.name(counter, "n")
        start = f"{self.type_name(counter.type)} {i} = {self[op.lb]}"
        with self.braces(f"for ({start}; {i} < {self[op.ub]}; {i} += {self[op.step]})"):
            self.block(op.body.block)

    @prints(scf.IfOp)
    def print_if(self, op: scf.IfOp) -> None:
        for result in op.results:
            self.line(f"{self.type_name(result.type)} {self.name(result)};")
        with self.braces(f"if ({self[op.cond]})"):
            self.block(op.true_region.block)
        if op.false_region.blocks:
            self.lines.pop()
            with self.braces("} else"):
                self.block(op.false_region.block)

    @prints(scf.YieldOp)
    def print_yield(self, op: scf.YieldOp) -> None:
        parent = op.parent_op()
        assert parent is not None
        if [each.type for each in op.operands] != list(parent.result_types):
            raise VerifyException(f"its operands do not match the results of '{parent.name}'")
        targets, sources = ([self[each] for each in side] for side in (parent.results, op.operands))
        for place, (value, source) in enumerate(zip(op.operands, sources)):
            if source in targets[:place]:  # it would be overwritten before it is read
                sources[place] = f"{targets[place]}_next"
                self.line(f"{self.type_name(value.type)} {sources[place]} = {source};")
        for target, source in zip(targets, sources):
            if target != source:
                self.line(f"{target} = {source};")

    # Arithmetic.

    @prints(arith.ConstantOp)
    def print_constant(self, op: arith.ConstantOp) -> None:
        element = element_of(op.result)
        if not isinstance(op.value, IntegerAttr | FloatAttr) or element.accumulator is not element:
            raise VerifyException("a constant is a scalar integer, f32 or f64")
        self.names[id(op.result)] = scalars.literal(op.value.value.data, element)

    @prints(*_LANEWISE)
    def print_lanewise(self, op: Operation) -> None:
        result = op.results[0]
        element, lanes = register_of(result.type)
        moves = isinstance(op, (shared.Instruction, arith.BitcastOp))
        if not moves and (
            element.accumulator is not element
            or (element is BOOL and type(op) not in scalars.LOGIC_OPERATORS)
        ):
            raise VerifyException(f"a kernel does no arithmetic in {element}: convert it first")
        operands = [self.names[id(each)] for each in op.operands]
        self.define(result, (self.scalar if lanes == 1 else self.vector)(op, operands))

    def vector(self, op: Operation, operands: Sequence[str]) -> str:
        """The expression of an op that works lane by lane, on vectors."""
        result = op.results[0]
        by_lane = ([self.lane(each, n) for each in op.operands] for n in range(lanes_of(result)))
        return self.pack(result.type, [self.scalar(op, each) for each in by_lane])

    def scalar(self, op: Operation, operands: Sequence[str]) -> str:
        """The expression of one lane of such an op."""
        kind, element = type(op), element_of(op.results[0])
        if kind in scalars.OPERATORS:
            text = scalars.operator(op, element, *operands)
            return f"({element})({text})" if element.bits < 32 and scalars.is_plain(op) else text
        if name := scalars.function_of(op):
            return f"{self.function(name, element)}({', '.join(operands)})"
        if kind in scalars.EXTREMES:
            x, y = operands
            test = scalars.comparison(scalars.EXTREMES[kind], x, y, scalars.unsigned(element))
            return f"({element})({test} ? {x} : {y})"
        match op:
            case shared.CompareOp():
                unsigned = scalars.unsigned(element_of(op.lhs))
                return scalars.comparison(op.predicate.data, operands[0], operands[1], unsigned)
            case shared.SelectOp():
                return "{} ? {} : {}".format(*operands)
            case shared.ConvertOp():
                return scalars.conversion(op, operands)
            case shared.RoundOp():
                return f"round_{op.precision.data}({operands[0]})"
            case arith.BitcastOp():
                return f"bl_bitcast({element}, ({element_of(op.input)}){operands[0]})"
            case _:
                assert kind is arith.NegfOp
                return f"-{operands[0]}"

    # Lanes.

    def define_lanes(self, value: SSAValue, lanes: Sequence[str]) -> None:
        self.define(value, self.pack(value.type, lanes))

    @prints(shared.SplatOp)
    def print_splat(self, op: shared.SplatOp) -> None:
        self.define_lanes(op.result, [self[op.input]] * lanes_of(op.result))

    @prints(shared.IotaOp)
    def print_iota(self, op: shared.IotaOp) -> None:
        self.define_lanes(op.result, [str(n) for n in range(lanes_of(op.result))])

    @prints(shared.PackOp)
    def print_pack(self, op: shared.PackOp) -> None:
        self.define_lanes(op.result, [self[each] for each in op.inputs])

    @prints(shared.ExtractOp)
    def print_extract(self, op: shared.ExtractOp) -> None:
        self.define(op.result, self.lane(op.vector, op.lane.data))

    @prints(shared.ShuffleOp)
    def print_shuffle(self, op: shared.ShuffleOp) -> None:
        places = (divmod(pick, lanes_of(op.lhs)) for pick in op.picks.data)
        self.define_lanes(op.result, [self.lane(op.operands[side], n) for side, n in places])

    @prints(shared.AnyOp)
    def print_any(self, op: shared.AnyOp) -> None:
        self.define(op.result, " || ".join(self.lane(op.mask, n) for n in range(lanes_of(op.mask))))

    # Memory.

    @prints(shared.LocalOp)
    def print_local(self, op: shared.LocalOp) -> None:
        array = f"{self.name(op.result, 'local')}[{count_of(op.result)}]"
        self.line(f"{self.element_name(op.result)} {array} __attribute__((aligned(64)));")

    @prints(shared.LoadOp)
    def print_load(self, op: shared.LoadOp) -> None:
        at, lanes = self.position(op.index, op.offset), lanes_of(op.result)
        if op.mask is None:
            self.define(op.result, self.read(op.result.type, op.buffer, at))
        elif lanes == 1:
            self.define(
                op.result, f"{self[op.mask]} ? {self.read(op.result.type, op.buffer, at)} : 0"
            )
        else:
            self._read_lanes(op, [f"{at} + {n}" for n in range(lanes)])

    @prints(shared.StoreOp)
    def print_store(self, op: shared.StoreOp) -> None:
        at, lanes = self.position(op.index, op.offset), lanes_of(op.value)
        if op.mask is None or lanes == 1:
            condition = "" if op.mask is None else f"if ({self[op.mask]}) "
            self.line(f"{condition}{self.write(op.value.type, op.buffer, at, self[op.value])};")
        else:
            self._write_lanes(op, [f"{at} + {n}" for n in range(lanes)])

    @prints(shared.GatherOp)
    def print_gather(self, op: shared.GatherOp) -> None:
        self._read_lanes(op, self._scattered(op))

    @prints(shared.ScatterOp)
    def print_scatter(self, op: shared.ScatterOp) -> None:
        self._write_lanes(op, self._scattered(op))

    def _scattered(self, op: shared.GatherOp | shared.ScatterOp) -> list[str]:
        base = f"(i64){self[op.index]}" if count_of(op.buffer) >= 1 << 30 else self[op.index]
        return [f"{base} + {self.lane(op.offsets, n)}" for n in range(lanes_of(op.offsets))]

    def _read_lanes(self, op: shared.LoadOp | shared.GatherOp, positions: Sequence[str]) -> None:
        element = element_of(op.result)
        reads = [self.read(element.type, op.buffer, at) for at in positions]
        if op.mask is not None:
            masks = (self.lane(op.mask, n) for n in range(len(reads)))
            reads = [f"{mask} ? {read} : ({element})0" for mask, read in zip(masks, reads)]
        self.define_lanes(op.result, reads)

    def _write_lanes(self, op: shared.StoreOp | shared.ScatterOp, positions: Sequence[str]) -> None:
        type = element_of(op.value).type
        for n, at in enumerate(positions):
            condition = "" if op.mask is None else f"if ({self.lane(op.mask, n)}) "
            self.line(f"{condition}{self.write(type, op.buffer, at, self.lane(op.value, n))};")

    @prints(shared.FailOp)
    def print_fail(self, op: shared.FailOp) -> None:
        self.line(f"bl_fail(table, {op.code.data});")
