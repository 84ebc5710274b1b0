"""Exports from C: the header's contract, the example, sanitizers, and other CPUs under qemu."""

import ctypes.util
import platform
import re

import numpy as np
import pytest
import scipy.sparse
from cuda_resources import tool
from export_cases import DATA, ROOT, build, checked, losses_in, make, normal, run

import backlit as bl

ARM = "aarch64-linux-gnu-gcc"
QEMU_ARM = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
# It prints why it cannot make a context.
START = """#include <stdio.h>
#include "step.h"
int main(void) {
  step_context *context;
  backlit_error error;
  return step_context_create(NULL, &context, &error) != BACKLIT_UNSUPPORTED || !puts(error.message);
}"""


def start_program(folder, **options):
    (source := folder / "start.c").write_text(START)
    return build(source, folder, **options)


@pytest.fixture(scope="module")
def executable():
    return checked("cpu")


def test_right_and_wrong_calls(executable, tmp_path):
    executable.export(tmp_path)
    run(build(DATA / "calls.c", tmp_path), env={})


@pytest.mark.slow
def test_the_manuals_program(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "export.md").read_text()
    python, c = (re.search(f"```{x}\n(.*?)```", page, re.S)[1] for x in ("python", "c"))
    monkeypatch.chdir(tmp_path)
    exec(python, {})
    (source := tmp_path / "main.c").write_text(c)
    assert run(build(source, tmp_path / "fit")) == "3.00 4.00\n"


def test_the_library_needs_only_libc_and_has_no_global_state(executable, tmp_path):
    executable.export(tmp_path)
    library = tmp_path / "libstep.so"
    needed = re.findall(r"Shared library: \[lib(\w+)", run("readelf", "-d", library))
    assert set(needed) <= {"c", "m", "pthread"}
    declared = set(re.findall(r"\b(step_\w+)\(", (tmp_path / "step.h").read_text()))
    assert set(run("nm", "-Dj", "--defined-only", library).split()) == declared
    variables = re.findall(r" O \.t?(?:data|bss)\s.* (\S+)$", run("objdump", "-t", library), re.M)
    assert set(variables) <= {"__dso_handle", "__TMC_END__", "completed.0"}  # the C library's own


def test_the_example_gives_the_losses_of_python_bit_for_bit(tmp_path):
    """In two contexts at once, with an empty environment."""
    make(tmp_path, "check")
    found = losses_in((tmp_path / "c.txt").read_text())
    assert len(found) == 6 and found[-1] < found[0]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["cc", "cc -march=x86-64-v3"])
def test_the_example_is_clean_under_sanitizers(tmp_path, compiler, monkeypatch):
    """AVX2 lacks some masked loads, and reads whole vectors unless a sanitizer is watching."""
    monkeypatch.setenv("CC", compiler)
    make(tmp_path, "sanitize")


def test_the_sources_are_clean_under_sanitizers(executable, tmp_path, monkeypatch):
    executable.export(tmp_path)
    flags = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    run("make", "-j2", "-C", tmp_path / "src", f"FLAGS=-O0 {' '.join(flags)}")
    (tmp_path / "src" / "libstep.so").replace(tmp_path / "libstep.so")
    monkeypatch.setenv("ASAN_OPTIONS", "allocator_may_return_null=1")
    run("setarch", "-R", build(DATA / "calls.c", tmp_path, *flags))


@pytest.mark.slow
def test_the_example_has_the_same_losses_on_aarch64(tmp_path):
    make(tmp_path, f"CROSS_CC={ARM}", flags="--arch aarch64")
    found = losses_in(run(*QEMU_ARM, tmp_path / "train", tmp_path, "2"))
    np.testing.assert_allclose(found, losses_in((tmp_path / "losses.txt").read_text()), rtol=1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it takes x86-64 for this machine")
def test_exports_for_other_cpus_run_there_and_check_the_cpu(executable, tmp_path):
    executable.export(arm := tmp_path / "arm", arch="cortex-a76", compiler=ARM, threads=4)
    run(*QEMU_ARM, "-cpu", "cortex-a76", build(DATA / "calls.c", arm, compiler=ARM))
    refusal = run(*QEMU_ARM, "-cpu", "cortex-a53", start_program(arm, compiler=ARM))
    assert "lacks the instructions fphp, asimdhp, asimdrdm, asimddp;" in refusal
    with pytest.raises(bl.Error, match="is for aarch64, and this machine is x86_64"):
        bl.load_executable(arm)

    executable.export(x86 := tmp_path / "x86", arch="x86-64-v3")
    run("qemu-x86_64", "-cpu", "Haswell", build(DATA / "calls.c", x86))
    refusal = run("qemu-x86_64", "-cpu", "Nehalem", start_program(x86))
    assert "lacks the instructions movbe, avx, f16c, fma, lzcnt, bmi, bmi2, avx2;" in refusal


@pytest.mark.slow
def test_a_sparse_step_runs_from_c_by_its_flat_arguments(tmp_path):
    matrix = scipy.sparse.csr_array(np.float32([[0, 2, 0], [3, 0, 4]]))
    bl.jit(lambda a, x: a.T @ (a @ x), target="cpu").compile(matrix, normal(3)).export(tmp_path)
    header = (tmp_path / "step.h").read_text()
    assert '0  "a.data": float32[{nnz}]' in header and '2  "a.pattern": int32[' in header
    pattern = ",".join(map(str, np.ravel(bl.sparse.csr(matrix).pattern.lines)))
    assert run(build(DATA / "sparse.c", tmp_path, f"-DPATTERN={pattern}")).split() == [
        "45",
        "8",
        "60",
    ]


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="there is a driver")
def test_a_cuda_export_says_that_there_is_no_driver(tmp_path):
    bl.jit(bl.tanh, target="cpu").compile(normal(9)).export(tmp_path, arch="sm_86")
    assert "no NVIDIA driver is installed" in run(start_program(tmp_path))


def test_the_drivers_declarations_agree_with_cuda_h():
    ours = ROOT / "runtime" / "export" / "cuda_driver.h"
    constants = re.findall(r"BL_(CU\w+) =", ours.read_text())
    kernel = "func gridDimX gridDimZ blockDimX blockDimZ sharedMemBytes kernelParams extra kern ctx"
    conditional = (f"conditional.{x}" for x in ("handle", "type", "size", "phGraph_out", "ctx"))
    layouts = {
        ("BlKernelNode", "CUDA_KERNEL_NODE_PARAMS_v2"): kernel.split(),
        ("BlAttributeValue", "CUkernelNodeAttrValue"): ["cooperative"],
        ("BlConditionalNode", "CUgraphNodeParams"): ["type", "reserved2", *conditional],
    }
    facts = [f"(int){name} == (int)BL_{name}" for name in constants]
    for (a, b), fields in layouts.items():
        facts += [f"sizeof({a}) == sizeof({b})"]
        facts += [f"offsetof({a}, {field}) == offsetof({b}, {field})" for field in fields]
    source = f"""#include <cuda.h>
        #include "{ours}"
        #define SAME(name, ...) CUresult (*const same_##name)(__VA_ARGS__) = name;
        BL_CUDA_FUNCTIONS(SAME) BL_CUDA_CONDITIONAL_FUNCTIONS(SAME)
        {"".join(f'_Static_assert({fact}, "{fact}");' for fact in facts)}"""
    command = "cc", "-Werror", f"-I{tool('nvcc').parents[1] / 'include'}", "-xc", "-", "-S", "-o-"
    # cuda.h renames a function to its current version, which must be the one that is looked up.
    symbols = dict(re.findall(r"same_(\w+):\s+\.\w+\s+(\w+)", run(*command, input=source)))
    assert len(constants) > 10 and len(symbols) > 30 and all(a == b for a, b in symbols.items())
