"""Configures lit for the `.mlir` files below this folder."""

# ruff: noqa: F821 (lit defines `config`)

import atexit
import os
import shutil
import sys
import tempfile

import lit.formats

config.name = "backlit"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = os.path.dirname(__file__)

scratch = config.test_exec_root = tempfile.mkdtemp(prefix="backlit-lit-")
atexit.register(shutil.rmtree, scratch, ignore_errors=True)

config.environment.update(
    PATH=os.pathsep.join([os.environ["PATH"], os.path.dirname(sys.executable)]),
    PYTHONPATH=os.environ.get("PYTHONPATH", ""),
    BACKLIT_CACHE_DIR=os.environ.get("BACKLIT_CACHE_DIR", os.path.join(scratch, "cache")),
    OPENBLAS_NUM_THREADS="1",  # idle BLAS threads spin for as long as a RUN line takes
)

# `// RUN: %roundtrip` prints the file, parses that, and does the same in the generic syntax.
config.substitutions.append(
    (
        "%roundtrip",
        "backlit-opt %s | backlit-opt - --print-op-generic | backlit-opt - | filecheck %s",
    )
)
