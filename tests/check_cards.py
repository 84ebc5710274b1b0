"""Checks the benchmarks' kernels for each kind of card, without one. `make check-cards` runs it.

build      At full size, with each NVRTC that knows the card: nothing spills, and each kernel's
           disassembly has the instructions that its source asks for.
simulate   At small odd sizes, on a GPU of two multiprocessors: the simulator finds no fault, and
           the results are those of the `numpy` target, or of eager PyTorch.
"""

import argparse
import gc
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
from cuda_resources import compile_cubin, instructions
from cuda_workloads import on_backlit, traced_step, workloads

import backlit as bl
from backlit.codegen.cuda import print_cuda
from backlit.dialects.parsing import parse, to_text
from backlit.dialects.target import CUDA
from backlit.passes.stages import lower
from backlit.passes.targets.cuda.matmul import choice
from backlit.runtime.cuda.compilers import Nvrtc

KIB = 1 << 10
H100 = {"sm": 90, "threads": 132, "shared_limit": 227 * KIB}
CARDS = {
    "75": {"sm": 75, "threads": 40, "shared_limit": 64 * KIB, "l2_bytes": 4 << 20},  # T4
    "80": {"sm": 80, "threads": 108, "shared_limit": 163 * KIB, "l2_bytes": 40 << 20},  # A100
    "89": {"sm": 89, "threads": 128, "shared_limit": 99 * KIB, "l2_bytes": 72 << 20},  # RTX 4090
    "90a": H100,
    "90a-tma": H100 | {"tma_products": 1, "tma_attention": 1, "cooperative_foreach": 1},
    "120": {"sm": 120, "threads": 170, "shared_limit": 99 * KIB, "l2_bytes": 96 << 20},  # RTX 5090
}
MODELS = ("resnet50", "llama")
PROGRAMS = (*workloads.SIZES["gpu"], *MODELS)

EVIDENCE = {
    r"\bmma_(f16|bf16|tf32)\(": "HMMA",
    r"\bload_\w*matrices\(": "LDSM",
    r"\basync_copy<": "LDGSTS",
    r"\bgroup_mma_": "HGMMA",
    r"\btensor_map<": "UTMACCTL",
    r"\btensor_copy<1>": r"UTMALDG\.3D$",
    r"\btensor_copy<2>": r"UTMALDG\.3D\.MULTICAST",
    r"\bmbarrier_arrive<": r"SYNCS\.ARRIVE",
    r"\bmbarrier_wait\(": r"SYNCS\.PHASECHK",
    r"\bmax_registers<": "USETMAXREG",
    r"\bcluster_barrier\(": "UCGABAR_WAIT",
}
"""What a kernel's source may call, and the instruction that must then be in its disassembly."""
SHOWN = re.compile(r"HMMA\.\d+|HGMMA|LDGSTS|UTMALDG(\.3D\.MULTICAST)?|SYNCS|USETMAXREG|UCGABAR")


def small_workloads(n):
    """With n = 1 every size is odd. With 8, rows are whole 16 bytes, but fill no tile."""
    cells = ("lstm", "gru", "lnlstm")
    return {
        "mlp": workloads.Mlp(131, (64 + n, 128 + n, 128 + 3 * n, 11), trains=True),
        "gpt": workloads.Gpt(1, 139, 3 * (40 + n), 3, 1, 256 + n, trains=True),
        "gpt2": workloads.Gpt(2, 131, 128, 2, 1, 257 + (n > 1), trains=True),
        **{cell: workloads.Recurrent(cell, 3, 33, 32 + n, 2) for cell in cells},
        "rows": workloads.Rows(37, 1016 + n),
        "lamb": workloads.Lamb(1, 64 + n, 256 + n),
    }


def with_f16(card, texts):
    """The benchmarks use bf16, for which Turing has no tensor cores. So it gets them in f16 too."""
    more = {f"{k}, as f16": x.replace("bf16", "f16") for k, x in texts.items() if "bf16" in x}
    return texts | more if card == "75" else texts


# Building.


@cache
def texts_of(name):
    """A benchmark's programs as IR, before any pass. Further layers would repeat their kernels."""
    if name in MODELS:
        from cuda_models import traced_model

        return {f"part {n}": text for n, text in enumerate(traced_model(name), 1)}
    gpu = workloads.find(name, "gpu")
    forms = {"nn": (gpu, "nn"), "plain": (gpu, "plain")}
    if odd := workloads.SIZES["odd"].get(name):
        forms["odd sizes"] = replace(odd, half=gpu.half), "nn"
    shallow = lambda each: replace(each, layers=2) if hasattr(each, "layers") else each
    return {
        label: to_text(traced_step(shallow(x), variant)) for label, (x, variant) in forms.items()
    }


def faults_in(kernel, used, found):
    has_table = re.search(r"\b(sin|cos|tan)f?\(", kernel)  # for huge arguments, on the stack
    if used.spilled_bytes or (used.stack_bytes and not has_table):
        yield f"spills {used.spilled_bytes} bytes, with a stack of {used.stack_bytes}"
    for call, instruction in EVIDENCE.items():
        if re.search(call, kernel) and not any(re.match(instruction, each) for each in found):
            yield f"has no {instruction}"
    if used.is_serialized:
        yield "waits after every wgmma"


def build(name, card, majors):
    """The faults, and for each thing that was seen, in how many kernels."""
    faults, seen, known, fields = [], Counter(), set(), CARDS[card]
    for label, text in with_f16(card, texts_of(name)).items():
        CUDA.with_fields(fields).attach(module := parse(text))
        lower(module, "cuda")
        source, kernels = print_cuda(module), {}
        for kernel, code in source.kernels.items():
            plain = re.sub(r"bl_(announce|fail)\(.*", "", code.replace(f"\n{kernel}(", "("))
            if plain not in known:
                known.add(plain)
                kernels[kernel] = code
        unit = source._replace(kernels=kernels).text
        for major in majors:
            if not kernels or not Nvrtc(major).supports(fields["sm"]):
                continue
            cubin, resources = compile_cubin(unit, fields["sm"], major)
            for kernel, found in instructions(cubin).items():
                if kernel not in kernels:  # a routine of the compiler's
                    continue
                problems = faults_in(kernels[kernel], resources[kernel], found)
                faults += [f"{label}, NVRTC {major}: {kernel} {each}" for each in problems]
                seen.update({f"NVRTC {major}", *(x[0] for x in map(SHOWN.match, found) if x)})
    return faults, seen


# Simulating.


def distance(found, expected):
    """The worst of any result. One that is all rounding counts against the size of the others."""
    found, expected = ([np.asarray(x, np.float64) for x in side] for side in (found, expected))
    norms = [np.linalg.norm(x) for x in expected]
    least = 1e-2 * np.median(norms)
    return np.max(
        [np.linalg.norm(a - b) / max(n, least) for a, b, n in zip(found, expected, norms)]
    )


def simulate_workload(workload, variant, card):
    """The fault, if any, and the kernels' IR, for each of its types."""
    step = on_backlit.build(workload, variant, "numpy")
    if workload.trains:  # from moments of 0, Adam turns a gradient that is all rounding into a step
        warm = lambda x: np.asarray(x) + np.float32(1e-8) if x.dtype == np.float32 else x
        step.arguments[1] = bl.tree.map(warm, step.arguments[1])
    text = step.function.compile(*step.arguments).ir("grad")
    for label, each in with_f16(card, {variant: text}).items():
        half = np.float16 if each != text else bl.bfloat16
        arrays = [np.asarray(x) for x in bl.tree.leaves(step.arguments)]
        arrays = [x.astype(half) if x.dtype == bl.bfloat16 else x for x in arrays]
        mine, theirs = (bl.compile(each, target=target) for target in ("cuda-sim", "numpy"))
        error = distance(*(bl.tree.leaves(run(*map(np.copy, arrays))) for run in (mine, theirs)))
        fault = None if error <= workload.tolerance else f"{label}: is off by {error:.1e}"
        yield fault, mine.ir("kern")


def simulate(name, card, _):
    fields = CARDS[card] | {"threads": 2}
    setting = {"BACKLIT_CUDA_TARGET": ",".join(f"{key}={value}" for key, value in fields.items())}
    # The compile cache does not know of this patch, so `main` gives each run a new one.
    with mock.patch.dict(os.environ, setting), mock.patch.object(choice, "GROUP_RESULTS", 0):
        if name in MODELS:
            from cuda_models import simulate_model

            results = [simulate_model(name)]
        else:
            forms = [(1, "plain", False), (1, "nn", True), (8, "nn", True)]
            results = [
                result
                for n, variant, half in forms
                for workload in [
                    replace(
                        small_workloads(n)[name], half=half and workloads.find(name, "gpu").half
                    )
                ]
                for result in simulate_workload(workload, variant, card)
            ]
    strategies = (x for _, text in results for x in re.findall(r"schedule (\w+)\(", text))
    return [fault for fault, _ in results if fault], Counter(strategies)


STAGES = {"build": build, "simulate": simulate}


def run_job(job):
    stage, *arguments = job
    gc.collect()
    try:
        return STAGES[stage](*arguments)
    except bl.Error as error:
        return [str(error)], Counter()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    add("--cards", nargs="+", choices=CARDS, default=[*CARDS])
    add("--stages", nargs="+", choices=STAGES, default=[*STAGES])
    add("--nvrtc", nargs="+", type=int, choices=(13, 12), default=[13, 12], help="major versions")
    add("--jobs", type=int, default=1, help="processes")
    options, started = parser.parse_args(), time.monotonic()
    try:
        versions = [".".join(map(str, Nvrtc(major).version)) for major in options.nvrtc]
    except bl.Error as error:
        return str(error)
    jobs = [
        (stage, name, card, options.nvrtc)
        for stage in options.stages
        for name in options.programs
        for card in options.cards
    ]
    totals, failures = {(stage, card): Counter() for stage, _, card, _ in jobs}, 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BACKLIT_CACHE_DIR"] = folder
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            for (stage, name, card, _), (faults, seen) in zip(jobs, pool.map(run_job, jobs)):
                print(f"{stage} {name} for sm_{card}: {'FAILED' if faults else 'ok'}", flush=True)
                print(*(f"  {each}\n" for each in faults), sep="", end="", flush=True)
                totals[stage, card] += seen
                failures += len(faults)
    print(f"\nKernels built with NVRTC {' and '.join(versions)}, and strategies simulated:")
    for (stage, card), seen in totals.items():
        print(f"{stage} sm_{card}: {', '.join(f'{key} {n}' for key, n in sorted(seen.items()))}")
    print(f"{failures} faults in {time.monotonic() - started:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
