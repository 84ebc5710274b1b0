"""`backlit-opt`: reads IR, runs passes on it, and prints IR, C or CUDA C++."""

import argparse
import sys
import textwrap
import time
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.passes import ModulePass

from ..dialects.diagnostics import CompileError
from ..dialects.foreign import format_of
from ..dialects.parsing import SourceText, new_context, parse, to_text, verify
from ..passes.editing import inner_blocks
from ..passes.stages import apply_pass
from .command import ArgumentParser, check_writable, report, run_command
from .expectations import mismatches, read_expectations
from .pass_list import all_passes, options_of, parse_passes, summary

_MLIR_SPELLINGS = {
    "--split-input-file": ["-split-input-file"],
    "--verify-diagnostics": ["-verify-diagnostics"],
    "--print-between-passes": ["--mlir-print-ir-after-all", "-mlir-print-ir-after-all"],
    "--time-passes": ["--mlir-timing", "-mlir-timing"],
    "--print-debuginfo": ["--mlir-print-debuginfo", "-mlir-print-debuginfo"],
    "--print-op-generic": ["--mlir-print-op-generic", "-mlir-print-op-generic"],
}


class _Parser(ArgumentParser):
    def format_help(self) -> str:
        """Lists the passes too. Only this imports all of them."""
        lines = [super().format_help(), "passes:"]
        for name, load in all_passes().items():
            kind = load()
            first = f"  {name:<21} "
            lines.append(textwrap.fill(first + summary(kind), 100, subsequent_indent=" " * 24))
            for option, type, default in options_of(kind):
                lines.append(
                    f"{'':<26}{option}={type}" + (f" (default: {default})" * bool(default))
                )
        return "\n".join(lines) + "\n"


def _parser() -> ArgumentParser:
    parser = _Parser("backlit-opt", "Runs passes on IR, and prints the result.")
    add = parser.add_argument
    example = """such as 'autodiff,remat{budget="64MiB"},fuse'"""
    add("-p", "--passes", "--pass-pipeline", action="append", default=[], help=example)
    add("-t", "--target", choices=("mlir", "c", "cuda"), default="mlir", help="what to print")
    add("-o", "--output-file", metavar="OUT", help="write here, not to standard output")
    for flag, text in {
        "--split-input-file": "treat the pieces between '// -----' lines apart",
        "--verify-diagnostics": "check errors against '// expected-error {{...}}' comments",
        "--print-between-passes": "print the IR after each pass to standard error",
        "--time-passes": "print the time of each pass to standard error",
        "--print-debuginfo": "print each op's source location",
        "--print-op-generic": "print ops in the generic syntax",
    }.items():
        action = add(flag, action="store_true", help=text)
        add(*_MLIR_SPELLINGS[flag], action="store_true", dest=action.dest, help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), argv, _optimize)


def _optimize(options: argparse.Namespace, source: SourceText) -> int:
    passes = [each for text in options.passes for each in parse_passes(text)]
    check_writable(options.output_file)
    outputs: list[str] = []
    failed = False
    for piece in source.split() if options.split_input_file else [source]:
        output, errors = "", []
        try:
            output = _emit(_transform(parse(piece), passes, options), options)
        except CompileError as error:
            errors = [error]
        if options.verify_diagnostics:
            errors = mismatches(read_expectations(piece), errors[0] if errors else None)
        for error in errors:
            report(error, source)
        failed |= bool(errors)
        outputs.append(output)
    text = "// -----\n".join(outputs)
    if options.output_file in (None, "-"):
        sys.stdout.write(text)
    elif not failed:
        with open(options.output_file, "w", encoding="utf-8") as file:
            file.write(text)
    return int(failed)


def _transform(module: ModuleOp, passes: list[ModulePass], options: argparse.Namespace) -> ModuleOp:
    context, times = new_context(), list[tuple[str, float]]()
    for each in passes:
        start = time.perf_counter()
        apply_pass(each, context, module)
        times.append((each.name, time.perf_counter() - start))
        try:
            verify(module)
        except CompileError as error:
            hint = f"the pass '{each.name}' made this IR"
            raise CompileError(error.position, error.problem, hint=hint) from None
        if options.print_between_passes:
            print(f"// IR after {each.name}\n{_text(module, options)}", file=sys.stderr)
    if options.time_passes:
        for name, seconds in [*times, ("total", sum(seconds for _, seconds in times))]:
            print(f"{seconds * 1e3:10.1f} ms  {name}", file=sys.stderr)
    return module


def _text(module: ModuleOp, options: argparse.Namespace) -> str:
    return to_text(module, locations=options.print_debuginfo, generic=options.print_op_generic)


def _emit(module: ModuleOp, options: argparse.Namespace) -> str:
    if options.target == "mlir":
        return _text(module, options)
    from ..dialects import kern, simd, simt

    dialect, pipeline = ("simd", "to-cpu") if options.target == "c" else ("simt", "to-cuda")
    printable = simd.KernelOp if options.target == "c" else simt.KernelOp
    for function in module.ops:
        for op in (function, *(inner for block in inner_blocks(function) for inner in block.ops)):
            is_kernel = isinstance(
                op, kern.KernelOp | kern.ForeachOp | simd.KernelOp | simt.KernelOp
            )
            has_tensors = any(isinstance(result.type, TensorType) for result in op.results)
            if has_tensors or format_of(op.name) or (is_kernel and not isinstance(op, printable)):
                problem = f"-t {options.target} prints '{dialect}' kernels, not '{op.name}'"
                raise CompileError(op, problem, hint=f"add -p {pipeline}")
    if options.target == "c":
        from ..codegen.c import print_c

        return print_c(module).text
    from ..codegen.cuda import print_cuda

    return print_cuda(module).text


if __name__ == "__main__":
    sys.exit(main())
