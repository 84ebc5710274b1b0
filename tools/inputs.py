"""The arguments of `backlit-run`: matched with a file's arrays, or drawn at random."""

import math
from collections.abc import Mapping

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from ..dialects import ten
from ..dialects.diagnostics import Error
from ..dialects.types import shape_of
from ..passes.levels import level_of
from ..runtime.executable import Executable
from ..runtime.plan import Spec

_POSITIONAL = ("arg{}", "arr_{}", "{}")


class Signature:
    """The names and types of a function's arguments, and the results that replace them."""

    def __init__(self, module: ModuleOp, executable: Executable) -> None:
        self.module, self.specs = module, executable.program.arguments
        self.names = [f"arg{position}" for position in range(len(self.specs))]
        self.function: FuncOp | None = None
        if (level := level_of(module)) not in ("grad", "kern"):  # a planned program
            self.replaced = {argument: at for at, argument in executable.plan.aliases.items()}
            return
        self.function = ten.public_functions(executable.module(level))[0]
        self.replaced = ten.replaced_by(self.function)
        hints = [argument.name_hint for argument in self.function.args]
        if None not in hints and len(set(hints)) == len(hints):
            self.names = list(map(str, hints))

    def match(self, arrays: Mapping[str, np.ndarray], path: str) -> list[np.ndarray]:
        """The arrays by the arguments' names, or by position as arg0, arr_0 or 0."""
        arrays = {key.removeprefix("%"): array for key, array in arrays.items()}
        positions = range(len(self.specs))
        namings = [self.names, *([each.format(at) for at in positions] for each in _POSITIONAL)]
        keys = max(namings, key=lambda keys: sum(key in arrays for key in keys))
        if missing := [
            f"'{key}' ({spec})" for key, spec in zip(keys, self.specs) if key not in arrays
        ]:
            held = ", ".join(f"'{key}'" for key in arrays) or "nothing"
            raise Error(f"{path} lacks the arguments {', '.join(missing)}; it holds {held}")
        return [
            _converted(arrays[key], spec, f"{path}: '{key}'") for key, spec in zip(keys, self.specs)
        ]

    def random(self, seed: int) -> list[np.ndarray]:
        """Normal floats, small for weights; and integers that are valid wherever they may index."""
        generator = np.random.default_rng(seed)
        indexing = (op for op in self.module.walk() if isinstance(op, ten.GatherOp | ten.ScatterOp))
        bound = min(
            (shape_of(op.input)[axis] for op in indexing for axis in op.axes.data), default=2
        )
        arrays: list[np.ndarray] = []
        for position, (shape, dtype) in enumerate(self.specs):
            if dtype.kind in "biu":
                highest = 2 if dtype.kind == "b" else min(max(bound, 1), np.iinfo(dtype).max)
                values = generator.integers(0, highest, shape, dtype)
            else:
                values = generator.standard_normal(shape, np.float32)
                if position in self.replaced and shape:
                    values /= math.sqrt(max(shape[0], 1))
            arrays.append(np.asarray(values, dtype))
        return arrays


def _converted(array: np.ndarray, spec: Spec, name: str) -> np.ndarray:
    """Floats may be rounded to the argument's type. Any other conversion must keep the values."""
    if array.dtype.kind == "V" and array.dtype.itemsize == 2 and spec.dtype.name == "bfloat16":
        array = array.view(spec.dtype)  # numpy.savez keeps the bits of bf16, but not its name
    problem = f"{name} is {Spec(array.shape, array.dtype)}, but the argument is {spec}"
    is_number = array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"
    if array.shape != spec.shape or not is_number:
        raise Error(problem)
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
        if spec.dtype.kind in "biu":
            is_kept = np.array_equal(converted, array)
        else:
            is_kept = np.array_equal(np.isinf(converted), np.isinf(array))
    if not is_kept:
        raise Error(f"{problem}, which cannot hold its values")
    return converted
