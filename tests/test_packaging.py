"""The wheel holds exactly the package's sources, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [path.parent.name for path in ROOT.glob("*/__init__.py")]


def sources():
    files = [path for layer in LAYERS for path in (ROOT / layer).rglob("*") if path.is_file()]
    files = [path for path in files if "__pycache__" not in path.parts]
    files += [*ROOT.glob("*.py"), ROOT / "py.typed"]
    return {path.relative_to(ROOT).as_posix() for path in files}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, where no stale `build/` can add files that were deleted."""
    copy = tmp_path_factory.mktemp("source") / "backlit"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=copy, check=True, capture_output=True)
    with zipfile.ZipFile(next(copy.glob("dist/*.whl"))) as archive:
        archive.extractall(site := tmp_path_factory.mktemp("site"))
        return site, archive.namelist()


def test_the_wheel_holds_exactly_the_sources(wheel):
    held = {name.removeprefix("backlit/") for name in wheel[1] if ".dist-info/" not in name}
    assert held == sources(), "list each folder under `packages` in pyproject.toml"


def run_entry_point(site, group, name, *argv):
    program = f"""if True:
        import sys, backlit
        from importlib.metadata import entry_points
        assert backlit.__file__.startswith({str(site)!r}), backlit.__file__
        sys.exit(entry_points(group={group!r})[{name!r}].load()())"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-c", program, *argv]
    done = subprocess.run(command, cwd=site.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("command", "flags", "output"),
    [
        ("backlit-opt", "-p to-cuda -t cuda", "__global__"),
        ("backlit-run", "--target cpu --check", "check passed"),
        ("xdsl-opt", "-p autodiff,simplify,fuse", "kern.kernel"),
    ],
)
def test_commands_work_from_the_wheel(wheel, command, flags, output):
    argv = str(ROOT / "examples" / "mlp.mlir"), *flags.split()
    assert output in run_entry_point(wheel[0], "console_scripts", command, *argv)
