"""Writing a file whole or not at all, and removing what killed writers have left.

A file is made in a hidden folder beside its destination, and then renamed. It takes a folder
because libraries such as safetensors make temporary files of their own next to their output.
The writer holds a lock in the folder. The system releases it however the writer ends, so a folder
whose lock is free is abandoned.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_SUFFIX, _LOCK = ".partial", "lock"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to. If the block succeeds, that file is flushed and takes `path`'s place."""
    destination = Path(os.path.realpath(path))
    if destination.exists() and not destination.is_file():
        raise OSError(errno.EINVAL, "it is a folder or a device, not a file")
    ours = re.compile(re.escape(_prefix(destination)) + "[0-9a-f]{8}" + re.escape(_SUFFIX))
    with contextlib.suppress(OSError):
        for name in filter(ours.fullmatch, os.listdir(destination.parent)):
            remove_if_abandoned(destination.parent / name)
    with partial_file(destination) as partial:
        partial.touch()
        mode = (destination if destination.is_file() else partial).stat().st_mode
        yield partial
        partial.chmod(mode)
        _flush(partial)
        partial.replace(destination)
    with contextlib.suppress(OSError):  # not every file system can do this for a folder
        _flush(destination.parent)


@contextlib.contextmanager
def partial_file(destination: Path) -> Iterator[Path]:
    """A path in a new, locked folder beside `destination`. The folder goes when the block ends."""
    while True:
        folder = destination.with_name(_prefix(destination) + secrets.token_hex(4) + _SUFFIX)
        folder.mkdir()
        try:
            with contextlib.ExitStack() as stack:
                # Until it is locked, another writer may take the folder for abandoned.
                try:
                    lock = stack.enter_context(open(folder / _LOCK, "ab"))
                except FileNotFoundError:
                    continue
                with contextlib.suppress(OSError):  # without locks, nothing is ever removed
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if os.fstat(lock.fileno()).st_nlink:
                    yield folder / "data"
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def remove_if_abandoned(partial: Path) -> None:
    """Removes a folder of `partial_file` unless its writer is still running."""
    with contextlib.suppress(OSError):
        if partial.is_symlink() or not partial.is_dir():  # the first release left plain files
            partial.unlink()
            return
        with open(partial / _LOCK, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(partial, ignore_errors=True)
        partial.rmdir()  # NFS keeps a file, and so its folder, for as long as it is open


def _prefix(destination: Path) -> str:
    return f".{os.fsencode(destination.name)[:200].decode(errors='ignore')}."


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
