"""Runs a folder of the StableHLO project's test programs on backlit's targets.

In each, `@main` computes a result and `@expected` holds the right one. Their inputs are constants,
which a compiler might fold, so those of `@inputs` are passed as arguments. Many programs go into
one compilation; a batch that fails is split until the program at fault is found.
"""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Region

import backlit as bl
from backlit.dialects.parsing import new_context, parse
from backlit.interop.jax.import_pass import ImportStablehlo
from backlit.runtime.interpreter import interpret
from backlit.tools.comparison import difference

TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "float16": 1e-2, "bfloat16": 4e-2}


@dataclass
class Program:
    name: str
    main: FuncOp
    inputs: list[np.ndarray]
    expected: list[np.ndarray]


def load(path: Path) -> Program:
    module = parse(re.sub(r".*custom_call @check\..*", "", path.read_text()), str(path))
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}
    main = functions["main"]
    calls = [op for op in main.walk() if isinstance(op, CallOp)]
    for call in [op for op in calls if op.callee.string_value() == "inputs"]:
        for result in call.results:
            result.replace_all_uses_with(main.body.block.insert_arg(result.type, len(main.args)))
        main.update_function_type()
    for name in {"inputs", "expected"} & set(functions):
        functions[name].sym_visibility = StringAttr("public")
    ImportStablehlo().apply(new_context(), module)
    inputs = interpret(functions["inputs"], []) if main.args else []
    return Program(path.stem, main, inputs, interpret(functions["expected"], []))


def side_by_side(programs: list[Program]) -> ModuleOp:
    """One function with the arguments and results of all."""
    block, values, results = Block(), {}, []
    for program in programs:
        *ops, end = program.main.body.block.ops
        for argument in program.main.args:
            values[argument] = block.insert_arg(argument.type, len(block.args))
        block.add_ops(op.clone(values) for op in ops)
        results += [values[value] for value in end.operands]
    block.add_op(ReturnOp(*results))
    return ModuleOp([FuncOp("main", (block.arg_types, [x.type for x in results]), Region(block))])


def failures(programs: list[Program], target: str) -> dict[str, str]:
    try:
        executable = bl.compile(side_by_side(programs), target=target)
        results = executable(*(array for program in programs for array in program.inputs))
    except Exception as error:
        if len(programs) == 1:
            return {programs[0].name: f"{type(error).__name__}: {str(error)[:300]}"}
        half = len(programs) // 2
        return failures(programs[:half], target) | failures(programs[half:], target)
    actual = iter(results if isinstance(results, tuple) else [results])
    return {
        program.name: problem
        for program in programs
        for expected in program.expected
        if (problem := difference(np.asarray(next(actual)), expected, TOLERANCES))
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=str(__doc__).partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", default="numpy,cpu,cuda-sim")
    parser.add_argument("--match", default="", help="only the names with this regular expression")
    parser.add_argument("--batch", type=int, default=64, help="programs in one compilation")
    options = parser.parse_args()
    paths = [p for p in sorted(options.folder.glob("*.mlir")) if re.search(options.match, p.stem)]
    if not paths:
        parser.error(
            f"no .mlir files in {options.folder}; name stablehlo/testdata of openxla/stablehlo"
        )
    programs = []
    for path in paths:
        try:
            programs.append(load(path))
        except bl.CompileError as error:
            print(f"refused {path.stem}: {error.problem.splitlines()[0]}")
    status = 0
    for target in options.targets.split(","):
        failed = {}
        for start in range(0, len(programs), options.batch):
            failed |= failures(programs[start : start + options.batch], target)
        for name, problem in failed.items():
            print(f"FAILED {name} on {target}: {problem}")
        passed, refused = len(programs) - len(failed), len(paths) - len(programs)
        print(f"{target}: {passed} of {len(paths)} pass, {refused} refused", flush=True)
        status |= bool(failed)
    return status


if __name__ == "__main__":
    sys.exit(main())
