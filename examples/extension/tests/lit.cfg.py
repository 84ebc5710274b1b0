# ruff: noqa: F821 (lit defines `config`)

import os
import tempfile

import lit.formats

config.name = "smooth"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(tempfile.gettempdir(), f"smooth-lit-{os.getuid()}")
for name in ("PYTHONPATH", "BACKLIT_CACHE_DIR"):
    config.environment[name] = os.environ.get(name, "")
