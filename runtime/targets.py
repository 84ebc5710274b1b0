"""The targets by name. Each back end is imported when it is first asked for."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os

from ..dialects.diagnostics import Error
from .device import Device

TARGETS = ("cuda", "cpu", "cuda-sim", "numpy")


def choose_target(name: str | None) -> str:
    """`name`, else BACKLIT_TARGET, else "cuda" where a GPU is usable, else "cpu"."""
    origin = "target"
    if name is None:
        name, origin = os.environ.get("BACKLIT_TARGET") or None, "BACKLIT_TARGET"
    if name is None:
        return _default_target()
    if name not in TARGETS:
        raise Error(f"unknown {origin} {name!r}; choose one of {', '.join(TARGETS)}")
    return name


@functools.cache
def _default_target() -> str:
    try:
        ctypes.CDLL("libcuda.so.1")  # spares machines with no driver the import of the back end
        open_device("cuda")
    except (OSError, Error):
        return "cpu"
    return "cuda"


_opened: dict[str, Device] = {}


def open_device(target: str) -> Device:
    """The device that holds `target`'s arrays. Raises `Error` where it cannot be used."""
    if target == "numpy":
        target = "cpu"
    if (device := _opened.get(target)) is None:
        package = importlib.import_module(".cpu" if target == "cpu" else ".cuda", __package__)
        device = _opened.setdefault(target, package.open_device(target))
    return device


def host_device() -> Device:
    return open_device("cpu")
