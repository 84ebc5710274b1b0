"""`backlit-opt` and `backlit-run`, called in this process."""

import io
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import backlit as bl
from backlit.dialects import ten
from backlit.dialects.diagnostics import CompileError
from backlit.dialects.parsing import parse, verify
from backlit.passes.pipelines import PASSES
from backlit.runtime import interpreter
from backlit.tools import opt, run
from backlit.tools.comparison import difference, tolerances_of

MLP = str(Path(__file__).parents[1] / "examples" / "mlp.mlir")
AFFINE = """// y = x w + 1, and the largest element of x
func.func @main(%x: tensor<2x3xf32>, %w: tensor<3xf32>) -> (tensor<2xf32>, tensor<f32>) {
  %p = ten.contract "ij,j->i" %x, %w : tensor<2xf32>
  %one = ten.constant 1.0 : tensor<2xf32>
  %y = ten.add %p, %one : tensor<2xf32>
  %m = ten.reduce max %x over [0, 1] : tensor<f32>
  return %y, %m : tensor<2xf32>, tensor<f32>
}
"""
X, W = np.arange(6, dtype=np.float32).reshape(2, 3), np.float32([1, 10, 100])


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that holds f.mlir, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BACKLIT_TARGET", "numpy")
    Path("f.mlir").write_text(AFFINE)
    return lambda command, *argv: (command.main(argv), *capsys.readouterr())


def test_output_and_progress_go_apart(call, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(MLP).read_bytes())))
    flags = "--print-between-passes", "--time-passes", "-o", "out.c"
    status, out, err = call(opt, "-", "-p", "to-cpu", "-t", "c", *flags)
    assert (status, out) == (0, "") and "void " in Path("out.c").read_text()
    assert "// IR after fuse" in err and "ms  plan-memory" in err


def test_help_lists_each_pass_with_its_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        opt.main(["--help"])
    text = capsys.readouterr().out
    assert all(f"\n  {name} " in text for name in PASSES) and "explain=bool" in text


@pytest.mark.parametrize(
    ("command", "argv", "status", "message"),
    [
        (opt, "missing.mlir", 1, "cannot read missing.mlir: No such file"),
        (opt, ".", 1, "Is a directory"),
        (opt, "f.mlir -p fuze", 2, "no pass 'fuze'; did you mean 'fuse'?"),
        (opt, "f.mlir -p fuse{loud=1}", 2, "takes the options {explain=bool"),
        (opt, "f.mlir -p fuse{", 2, "cannot read the passes"),
        pytest.param(opt, f"f.mlir -p remat{{budget={'9' * 5000}}}", 2, "cannot read", id="digits"),
        (opt, "f.mlir -o nowhere/out", 1, "the folder nowhere does not exist"),
        (opt, "f.mlir --fast", 2, "unrecognized arguments: --fast"),
        (run, "f.mlir --target tpu", 2, "is not one of cuda, cpu"),
        (run, "f.mlir --steps 0", 2, "not a count of 1 or more"),
        (run, "f.mlir --budget lots", 2, "not a size"),
        (run, "f.mlir --outputs out.csv", 2, ".npz or .safetensors"),
        (run, "f.mlir --inputs f.mlir", 1, "neither .npz nor .safetensors"),
    ],
)
def test_a_fault_is_one_line(call, command, argv, status, message):
    actual, _, err = call(command, *argv.split())
    assert actual == status and message in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("command", "argv", "hint"),
    [
        (opt, "f.mlir -t cuda", "add -p to-cuda"),
        (opt, "f.mlir -p to-cpu -t cuda", "add -p to-cuda"),
        (opt, "f.mlir -p fuse,schedule,lower-to-simd", "run 'plan-memory' first"),
        (opt, "f.mlir -p set-target{kind=cuda},fuse,schedule,lower-to-simt", "'plan-memory' first"),
        (run, "f.mlir --entry step", "choose the entry from @main"),
        (run, "f.mlir --steps 2", "ten.replaced_by"),
    ],
)
def test_a_fault_in_the_program_has_a_hint(call, command, argv, hint):
    status, _, err = call(command, *argv.split())
    assert status == 1 and hint in err.partition("hint: ")[2]


@pytest.mark.parametrize(
    "data",
    [
        AFFINE.replace("\n", "\r\n").encode(),
        AFFINE.replace("\n", "\r").encode(),
        AFFINE.replace("  ", "\t").rstrip().encode("utf-8-sig"),
        AFFINE.encode("utf-16"),
        f"// d\xe9j\xe0 vu\n{AFFINE}".encode("latin-1"),
    ],
    ids=["crlf", "cr", "bom-tabs-no-last-newline", "utf-16", "latin-1-comment"],
)
def test_text_as_people_save_it(call, data):
    Path("saved.mlir").write_bytes(data)
    assert call(opt, "saved.mlir") == call(opt, "f.mlir")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("module {" * 100 + "}" * 100, "nested past the limit of 64"),
        ("module attributes {a = " + "[" * 5000, "nested too deeply"),
        ("func.func private @f(tensor<" + "1x" * 25 + "f32>)", "the limit is 24"),
        ("func.func private @f(tensor<9999999x9999999xf32>)", r"limit of 2\^40 elements"),
        ('module attributes {a = "' + "x" * 100_000, "string is not closed"),
        ("func.func @f() {\u00a0return }", r"U\+00A0"),
        ("func.func @f() { return loc(#a) }", "location #a is not defined"),
    ],
    ids=range(7),
)
def test_limits_and_stray_text(text, message):
    start = time.process_time()
    with pytest.raises(CompileError, match=rf"<string>:1:\d+: error: .*{message}"):
        parse(text)
    assert time.process_time() - start < 2


def test_a_budget_beyond_any_float(call):
    assert call(opt, "f.mlir", "-p", f"remat{{budget={10**400}}}")[0] == 0


def test_calls_that_nest_too_deeply_once_inlined(call):
    """Each function has 50 loops round a call of the one before."""
    loops = "".join(f"%y = ten.scan 1 carry(%x{n + 1} = %x{n}) {{ " for n in range(50))
    text = "func.func @f0(%x0: T) -> T { return %x0 : T }"
    for n in range(20):
        body = f"{loops} %y = func.call @f{n}(%x50) : (T) -> T {'ten.yield %y } : T ' * 50}"
        text += f"\nfunc.func @f{n + 1}(%x0: T) -> T {{ {body} return %y : T }}"
    Path("f.mlir").write_text(text.replace("T", "tensor<f32>"))
    status, _, err = call(opt, "f.mlir", "-p", "autodiff")
    assert status == 1 and "nested too deeply once the calls are inlined" in err


@pytest.mark.parametrize("language", ["c", "cuda"])
def test_a_declaration_is_no_kernel(call, language):
    Path("f.mlir").write_text("func.func private @f(tensor<f32>)")
    assert call(opt, "f.mlir", "-t", language)[0] == 0


def test_a_file_whose_name_is_not_utf_8(call):
    name = os.fsdecode(b"caf\xe9.mlir")
    Path(name).write_text(AFFINE)
    assert "caf" in call(opt, name, "--print-debuginfo")[1]
    assert "caf?.mlir:3" in call(run, name, "--target", "cpu", "--profile")[1]


def test_the_donations_of_jax_count_only_in_stablehlo(call):
    head = "func.func @main(%x: tensor<3xf32> {tf.aliasing_output = 0}) -> "
    body = "TYPE { %y = OP : TYPE return %y : TYPE }"
    program = lambda op, type: head + body.replace("OP", op).replace("TYPE", f"tensor<{type}>")
    np.savez("in.npz", x=W)
    Path("f.mlir").write_text(program("stablehlo.add %x, %x", "3xf32"))
    assert "= [8, 80, 800]" in call(run, "f.mlir", "--inputs", "in.npz", "--steps", "3")[1]
    Path("f.mlir").write_text(program("ten.reduce add %x over [0]", "f32"))
    assert "no result replaces an argument" in call(run, "f.mlir", "--steps", "2")[2]


def test_the_verifier_finds_a_use_before_its_definition():
    module = parse(AFFINE, "f.mlir")
    add = next(op for op in module.walk() if isinstance(op, ten.AddOp))
    one = add.prev_op
    one.detach()
    add.parent.insert_op_after(one, add)
    with pytest.raises(CompileError, match=r"f\.mlir:5:3: .* uses %one before its definition"):
        verify(module)


@pytest.mark.parametrize(
    "write",
    [
        lambda: np.savez("in.npz", w=W, x=X),
        lambda: np.savez_compressed("in.npz", X, W),
        lambda: np.savez("in.npz", arg0=np.asfortranarray(X), arg1=W.astype(">f4")),
        lambda: np.savez("in.npz", x=X.astype(np.float64), w=W.astype(np.int64), other=W),
        lambda: save_file({"x": X, "w": W}, "in.npz"),
    ],
    ids=["named", "positional", "fortran-big-endian", "other-types", "safetensors"],
)
def test_arrays_as_people_save_them(call, write):
    write()
    status, out, _ = call(run, "f.mlir", "--inputs", "in.npz", "--outputs", "out.safetensors")
    assert status == 0 and "result0: float32[2] = [211, 544]" in out
    assert {k: v.tolist() for k, v in load_file("out.safetensors").items()} == {
        "result0": [211, 544],
        "result1": 5,
    }


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "lacks the arguments 'w' (float32[3]); it holds 'x'"),
        ({"x": X.T, "w": W}, "'x' is float32[3, 2], but the argument is float32[2, 3]"),
        ({"x": X, "w": np.full(3, 1e300)}, "cannot hold its values"),
        ({"x": X, "w": np.array([{}, {}, {}])}, "holds Python objects"),
    ],
)
def test_arrays_that_do_not_fit(call, arrays, message):
    np.savez("in.npz", **arrays)
    status, _, err = call(run, "f.mlir", "--inputs", "in.npz")
    assert status == 1 and message in err


def test_a_file_that_is_cut_short(call):
    np.savez("in.npz", x=X, w=W)
    Path("in.npz").write_bytes(Path("in.npz").read_bytes()[:200])
    assert "in.npz is damaged or cut short" in call(run, "f.mlir", "--inputs", "in.npz")[2]


@pytest.mark.parametrize("field, value", [(8, 1), (10, 9)], ids=["encrypted", "deflate64"])
def test_an_archive_that_another_tool_packed(call, field, value):
    np.savez("in.npz", x=X, w=W)
    data = bytearray(Path("in.npz").read_bytes())
    data[data.index(b"PK\1\2") + field] = value
    Path("in.npz").write_bytes(data)
    assert "in.npz is encrypted, or compressed" in call(run, "f.mlir", "--inputs", "in.npz")[2]


@pytest.mark.parametrize("old, new", [(b"3)", b"3 "), (b"<f4", b",f4"), (b"'descr'", b"1      ")])
def test_a_damaged_header(call, old, new):
    np.save("in.npy", X)
    Path("in.npy").write_bytes(Path("in.npy").read_bytes().replace(old, new))
    assert "in.npy is damaged" in call(run, "f.mlir", "--inputs", "in.npy")[2]


def test_the_example_trains(call, target):
    status, out, _ = call(run, MLP, "--target", target, "--steps", "60", "--check")
    losses = [float(line.split()[-1]) for line in out.splitlines() if line.startswith("step")]
    assert status == 0 and "check passed" in out and losses[-1] < losses[0] / 2


def test_a_failed_check(call, monkeypatch):
    monkeypatch.setitem(interpreter.RULES, ten.AddOp, lambda op, x, y: x - y)
    status, _, err = call(run, "f.mlir", "--target", "cpu", "--check")
    assert status == 1 and "result0 differs from numpy's: 2 of 2 elements" in err


def test_a_check_goes_by_the_narrowest_type_on_the_way_to_each_result():
    def both(x):
        return bl.astype(bl.astype(x, bl.bfloat16) * 3, bl.float32) + x, x * 3

    function = ten.public_functions(
        bl.jit(both, target="numpy").compile(x := np.ones(2, "f4")).module("ten")
    )[0]
    mixed, plain = tolerances_of(function)
    assert difference(x * 1.01, x, mixed) is None and difference(x * 1.1, x, mixed)
    assert difference(x * 1.01, x, plain)


def test_the_profile_names_source_lines(call):
    status, out, _ = call(run, MLP, "--target", "cpu", "--profile", "--budget", "1.5 MiB")
    assert status == 0 and "GFLOP/s" in out and "mlp.mlir:" in out


def test_repeated_passes_and_the_spellings_of_mlir_opt(call):
    ours = call(opt, MLP, "-p", "autodiff,simplify", "--print-op-generic", "--split-input-file")
    flags = "--mlir-print-op-generic", "-split-input-file"
    assert ours[0] == 0 and ours == call(opt, MLP, "-p", "autodiff", "-p", "simplify", *flags)
    assert ours == call(opt, MLP, "--pass-pipeline=builtin.module(autodiff, simplify)", *flags)


def test_the_version(call, capsys):
    with pytest.raises(SystemExit, match="0"):
        call(run, "--version")
    assert capsys.readouterr().out.startswith("backlit-run ")


VARYING = """#t = #ten.dim<2 to 50>
func.func @main(%x: tensor<{t}x3xf32>, %i: tensor<{t + 1}xi32>) -> tensor<{t + 1}x3xf32> {
  %y = ten.gather %x[%i] axes [0] strict : tensor<{t + 1}x3xf32>
  return %y : tensor<{t + 1}x3xf32>
}
"""


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        ([], 0, "sizes: t=50"),
        (["--sizes", "t=2", "--check"], 0, "float32[3, 3] ="),
        (["--inputs", "good.npz"], 0, "sizes: t=4"),
        (["--inputs", "long.npz"], 1, "axis 0 of 'x' in long.npz has the size 51"),
        (["--inputs", "unequal.npz"], 1, "axis 0 of 'i' in unequal.npz has the size 4"),
        (["--inputs", "wide.npz"], 1, "wide.npz: 'x' is float64[4, 4]"),
        (["--sizes", "t=51"], 1, "'t' is from 2 to 50"),
        (["--sizes", "u=5"], 1, "the program's dims are 't'"),
        (["--sizes", "t=5", "--inputs", "good.npz"], 2, "--sizes is for random arguments"),
        (["--dynamic-axes", "t <= 4"], 1, "f.mlir:2:1: error: dynamic_axes is for StableHLO"),
    ],
)
def test_sizes_come_from_the_inputs_or_from_a_flag(call, argv, status, message):
    Path("f.mlir").write_text(VARYING)
    files = {"good": (4, 3, 5), "long": (51, 3, 52), "unequal": (4, 3, 4), "wide": (4, 4, 5)}
    for name, (*shape, count) in files.items():
        np.savez(name, x=np.ones(shape), i=np.zeros(count, np.int32))
    found, out, err = call(run, "f.mlir", *argv)
    assert found == status and message in out + err


def test_a_dim_that_no_argument_tells_is_a_located_error():
    text = """#t = #ten.dim<2 to 50>
    func.func @main() -> tensor<i64> {
      %t = ten.size {t} : tensor<i64>
      return %t : tensor<i64>
    }"""
    with pytest.raises(
        CompileError, match=":2:5: error: no argument tells the value of the dim 't'"
    ):
        bl.compile(text)


def test_checks_profiles_and_reports_take_sizes_and_control_flow(call, compiled_target):
    def halve(x):
        small = bl.while_loop(lambda x: bl.max(x) > 0.1, lambda x: x / 2, x)
        return bl.cond(small[0] > 0, lambda: small[1:], lambda: bl.cumsum(small)[:-1])

    jitted = bl.jit(halve, dynamic_axes={0: {0: bl.Dim("t", max=40)}})
    Path("f.mlir").write_text(jitted.compile(np.ones(3, np.float32)).ir("grad"))
    flags = "--sizes", "t=7", "--check", "--profile", "--report", "r.html"
    status, out, _ = call(run, "f.mlir", "--target", compiled_target, *flags)
    assert status == 0 and "float32[6]" in out and "check passed" in out
    assert "no rates" in out
    assert "{t}" in Path("r.html").read_text()
