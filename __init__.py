"""backlit: an MLIR-style compiler for training steps.

The public names are listed in `frontend/api.py`. They load on first use, so that importing one
layer of the compiler does not import those above it.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .runtime.launcher import watch_if_launched as _watch_if_launched

if TYPE_CHECKING:
    from . import nn as nn
    from . import optim as optim
    from .frontend.api import *  # noqa: F403

_watch_if_launched()


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [each for each in __dir__() if not each.startswith("_")]
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name.isidentifier() and find_spec(f"{__name__}.{name}") is not None:
        return import_module(f".{name}", __name__)
    if not name.startswith("_") and hasattr(api := import_module(".frontend.api", __name__), name):
        return globals().setdefault(name, getattr(api, name))
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*dir(import_module(".frontend.api", __name__)), "nn", "optim"]
