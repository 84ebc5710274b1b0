"""Decides whether a target's results are those of the `numpy` target.

No fixed tolerance suits every random program, so the oracle measures one. It runs the program
again with rounding errors added to each op that a target may round differently (sums, libm's
functions), and accepts an element that misses by no more than a few times what those runs do.
Every other run has that margin in its errors instead, to see what it does to a later rounding.
Everything else is exact, so a program without such ops must agree bit for bit, but for the sign
of a zero.
"""

import numpy as np

from backlit.dialects import ten
from backlit.dialects.types import dtype_of
from backlit.runtime import interpreter
from backlit.runtime.interpreter.attention import run_region

from .program import F64, kind_of

MARGIN = 4
GAINS = [1, MARGIN] * 32 + [1 / 4] * 16
"""Of the noise, by run. The last err by one ulp: larger errors can flip roundings that cancel."""
APPROXIMATE = {"exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "sigmoid", "cbrt"}
APPROXIMATE |= {"erf", "erfc", "pow", "atan2", "rsqrt"}
STEP = {4: 2.0**-23, 8: 2.0**-52}
HALF_STEP = {"f16": 2.0**-10, "bf16": 2.0**-7}
LEAST = {"f16": 2.0**-24, "bf16": 2.0**-133, "f32": 2.0**-149, "f64": 2.0**-1074}


class Noisy:
    """Evaluates ops as the `numpy` target does, and then disturbs the inexact ones."""

    def __init__(self, seed, gain):
        self.rng, self.exact = np.random.default_rng(seed), interpreter.evaluate
        self.gain, self.loops = gain, 0

    def run(self, function, arguments):
        interpreter.evaluate = self.evaluate
        try:
            with np.errstate(all="ignore"):
                return interpreter.interpret(function, arguments)
        finally:
            interpreter.evaluate = self.exact

    def evaluate(self, op, inputs, check_nans=False):
        self.loops += (is_loop := isinstance(op, ten.ScanOp | ten.WhileOp))
        is_attention = isinstance(op, ten.Attending)
        results = self.attention(op, inputs) if is_attention else self.exact(op, inputs)
        self.loops -= is_loop
        if not op.results or is_loop or isinstance(op, ten.BarrierOp | ten.SwitchOp):
            return results
        return [
            self.disturb(y, size, dtype_of(result))
            if dtype_of(result).is_float
            and (size := self.error_scale(op, inputs, n, y)) is not None
            else y
            for n, (y, result) in enumerate(zip(results, op.results))
        ]

    def error_scale(self, op, inputs, n, y):
        """The size of which the op's error is a few ulps; None if it is exact."""
        kind = getattr(op, "MNEMONIC", None) or getattr(op.properties.get("kind"), "data", None)
        if isinstance(op, ten.Elementwise):
            if kind == "add" and self.loops:  # a sum over the steps may leave the loop
                return sum(np.abs(each.astype(F64)) for each in inputs)
            return np.abs(y.astype(F64)) if kind in APPROXIMATE else {"max": 0, "min": 0}.get(kind)
        if kind in ("max", "min"):
            return 0  # either of two zeros
        if kind == "mul":
            return 4 * np.abs(y.astype(F64))
        if kind == "add" or isinstance(op, ten.ContractOp | ten.ConvOp | ten.RaggedDotOp):
            sizes = [np.abs(each) if kind_of(each) == "f" else each for each in inputs]
            is_running = isinstance(op, ten.CumulateOp | ten.ScatterOp)
            growth = max(each.size for each in inputs) ** 0.25 if is_running else 1
            return growth * np.abs(self.exact(op, sizes)[n].astype(F64))
        if isinstance(op, ten.Attending):
            return np.abs(y.astype(F64))
        if op.regions:
            size = np.abs(np.nan_to_num(y.astype(F64), posinf=0, neginf=0))
            return 4 * (size + size.max(initial=0))
        return None

    def attention(self, op, inputs):
        """Attention or its gradient in f64, with an error at each place where a kernel rounds.

        Those are its sums and `exp`, and the weights on their way to a product in 16 bits.
        """
        dtype, count = dtype_of(op.operands[0]), len(op.ROLES)
        (q, k, v, *rest), arrays = (each.astype(F64) for each in inputs[:count]), inputs[count:]
        ulps, scale = 4 * STEP[dtype.accumulator.bytes], op.scale.data

        def shaken(x, error):
            return x + self.gain * self.rng.uniform(-1, 1, x.shape) * np.nan_to_num(error, posinf=0)

        def product(a, b):
            return shaken(a @ b, ulps * (abs(a) @ abs(b)))

        def narrowed(x):
            error = abs(x) * HALF_STEP.get(dtype.name, 0) / 2 + LEAST[dtype.name] / 2
            return shaken(x, np.minimum(error, abs(x)))

        def region(*scalars):
            wide = (np.asarray(x, dtype.accumulator.numpy) for x in scalars)
            outputs, factor = run_region(op, arrays, *wide)
            return [x.astype(F64) for x in outputs], factor

        scaled, is_forward = product(q, k.mT) * scale, isinstance(op, ten.AttentionOp)
        (scores, *_), kept = region(scaled) if is_forward else region(scaled, 0)
        peak = scores.max(-1, initial=-np.inf) if is_forward else rest[1]
        shifted = scores - np.where(peak == -np.inf, 0, peak)[..., None]
        exps = np.exp(shaken(shifted, ulps * (1 + abs(scores))))
        total = exps.sum(-1) if is_forward else rest[2]
        divisor = total if is_forward and not op.zeroing else np.where(total == 0, 1, total)
        if is_forward:
            results = product(narrowed(exps * kept), v) / divisor[..., None], peak, total
        else:
            dout, delta, p = rest[0], rest[3], exps / divisor[..., None]
            dscores = p * (product(dout, v.mT) * kept - delta[..., None])
            ds = region(scaled, dscores)[0][1]
            ds = narrowed(shaken(ds, ulps * abs(dscores) * (ds != 0) * bool(op.regions)))
            dv = product(narrowed(p * kept).mT, dout)
            results = product(ds, k) * scale, product(ds.mT, q) * scale, dv
        return [x.astype(dtype_of(y).numpy) for x, y in zip(results, op.results, strict=True)]

    def disturb(self, y, size, dtype):
        shape = np.shape(y)
        sign = self.rng.choice([-1.0, 1.0], shape)
        error = 4 * STEP[dtype.accumulator.bytes] * np.nan_to_num(size, posinf=0)
        wide = np.asarray(y).astype(F64)
        if np.any(size):
            error = error + np.where(size != 0, LEAST[dtype.name], 0)
            if dtype.name in HALF_STEP:  # a small error moves some values to the next 16-bit float
                error = error + np.nan_to_num(abs(wide), posinf=0) * HALF_STEP[dtype.name] * 0.75
        moved = wide + self.gain * sign * self.rng.uniform(0.5, 1, shape) * error
        return np.asarray(np.where(moved == 0, 0 * sign, moved)).astype(dtype.numpy)


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


class Oracle:
    def __init__(self, executable, arguments):
        self.function = ten.public_functions(executable.module("ten"))[0]
        self.arguments = arguments
        self.wanted = interpreter.interpret(self.function, arguments)
        self.spreads = [np.zeros(each.shape) for each in self.wanted]
        self.runs = 0

    def _run_again(self):
        gain = GAINS[self.runs]
        results = Noisy(self.runs, gain).run(self.function, self.arguments)
        self.runs += 1
        for n, (noisy, wanted) in enumerate(zip(results, self.wanted)):
            gap = np.abs(noisy.astype(F64) - wanted.astype(F64))
            gap = (
                np.nan_to_num(gap, nan=np.inf, posinf=np.inf) if kind_of(wanted) == "f" else np.inf
            )
            self.spreads[n] = np.maximum(
                self.spreads[n], np.where(_same(noisy, wanted), 0, gap / max(gain, 1))
            )

    def _wrong(self, n, got):
        wanted, spread = self.wanted[n], self.spreads[n]
        near = np.abs(got.astype(F64) - wanted.astype(F64)) <= MARGIN * spread
        return ~(_same(got, wanted) | (near & (spread > 0)) | np.isinf(spread))

    def fault(self, results):
        """What is wrong with the results of a target; None if nothing is."""
        for n, (got, wanted) in enumerate(zip(map(np.asarray, results), self.wanted, strict=True)):
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return f"result {n} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
            with np.errstate(all="ignore"):
                while (wrong := self._wrong(n, got)).any() and self.runs < len(GAINS):
                    self._run_again()
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                return (
                    f"wrong number: result {n}{list(at)} is {got[at]}, not {wanted[at]} "
                    f"(noise {self.spreads[n][at]:.2g}); {wrong.sum()} of {wrong.size} are wrong"
                )
        return None
