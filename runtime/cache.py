"""The compile cache: files named by the hash of all that they were made from.

An entry is written whole under another name and then renamed, so concurrent writers and a kill
leave no partial entry. It starts with a checksum, so a corrupt one is a miss. The cache is never
needed: where it cannot be read or written, compiling is only slower.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from .partial_files import partial_file, remove_if_abandoned

MAX_BYTES = 1 << 30
_SUFFIX = ".entry"
_DIGEST_BYTES = hashlib.sha256().digest_size

_written_since_trim: dict[Path, int] = {}


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def directory() -> Path | None:
    """The cache's folder, or None if there is none that only this user can write to.

    Entries hold machine code, so they lie in a private folder inside the one that is named.
    """
    if not (root := os.environ.get("BACKLIT_CACHE_DIR")):
        import platformdirs

        root = platformdirs.user_cache_dir("backlit")
    try:
        folder = Path(root).expanduser() / f"user-{os.getuid()}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):  # the second is for a home folder that is not known
        return None
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        warnings.warn(
            f"not using the compile cache {folder}, since other users can write to it; "
            "remove it, or set BACKLIT_CACHE_DIR",
            stacklevel=2,
        )
        return None
    return folder


def get(key: str) -> dict[str, bytes] | None:
    """The files stored under `key`, or None."""
    if (folder := directory()) is None:
        return None
    return read(folder / (key + _SUFFIX))


def read(path: Path) -> dict[str, bytes] | None:
    """The files in one entry, or None if it is missing or corrupt."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    view = memoryview(data)  # an entry may hold large constants, which slices of bytes would copy
    if data[:_DIGEST_BYTES] != _checksum(path.stem, [view[_DIGEST_BYTES:]]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used entries go first
    start = data.index(b"\n", _DIGEST_BYTES) + 1
    files: dict[str, bytes] = {}
    for name, size in json.loads(data[_DIGEST_BYTES:start]).items():
        files[name] = data[start : start + size]
        start += size
    return files


def put(key: str, files: Mapping[str, bytes]) -> None:
    if (folder := directory()) is None or sum(map(len, files.values())) > MAX_BYTES // 4:
        return
    index = json.dumps({name: len(data) for name, data in files.items()})
    body = [index.encode(), b"\n", *files.values()]
    entry = folder / (key + _SUFFIX)
    try:
        with partial_file(entry) as partial:
            with open(partial, "wb") as file:
                file.write(_checksum(key, body))
                file.writelines(body)
            partial.replace(entry)
    except OSError:
        return
    written = _written_since_trim.get(folder, MAX_BYTES) + sum(map(len, body))
    if written > MAX_BYTES // 16:
        _trim(folder)
        written = 0
    _written_since_trim[folder] = written


def get_or_build(key: str, build: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    if (files := get(key)) is None:
        files = build()
        put(key, files)
    return files


def entries() -> list[Path]:
    folder = directory()
    return [] if folder is None else list(folder.glob("*" + _SUFFIX))


def _checksum(key: str, body: Iterable[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(key.encode() + b"\n")
    for part in body:
        digest.update(part)
    return digest.digest()


def _trim(folder: Path) -> None:
    """Removes abandoned writes, and enough old entries to leave room until the next trim."""
    found: list[tuple[float, int, Path]] = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if path.suffix == _SUFFIX:
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
            else:
                remove_if_abandoned(path)
    room = MAX_BYTES - MAX_BYTES // 16
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()
