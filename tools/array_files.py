"""Named arrays in `.npz` and `.safetensors` files. Nothing is ever unpickled."""

from collections.abc import Mapping

import numpy as np

from ..dialects.diagnostics import Error
from ..runtime.checkpoints import is_index, read_checkpoint
from ..runtime.partial_files import replacing

SUFFIXES = (".npz", ".safetensors")


def read_arrays(path: str) -> dict[str, np.ndarray]:
    """The arrays of a file, whatever its suffix says, in this machine's byte order."""
    try:
        with open(path, "rb") as file:
            start = file.read(9)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if start.startswith((b"PK", b"\x93NUMPY")):
        arrays = _read_numpy(path)
    elif start[8:] == b"{" or is_index(path):
        arrays, _ = read_checkpoint(path, np.asarray)
    else:
        raise Error(f"{path} is neither .npz nor .safetensors; write it with numpy.savez")
    return {name: each.astype(each.dtype.newbyteorder("=")) for name, each in arrays.items()}


def _read_numpy(path: str) -> dict[str, np.ndarray]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            arrays = dict(loaded)
    except MemoryError:
        raise
    except RuntimeError:
        problem = f"{path} is encrypted, or compressed in a way that NumPy cannot read"
        raise Error(f"{problem}; write it with numpy.savez") from None
    except Exception as error:  # NumPy lets through whatever zipfile, zlib or Python's parser raise
        if "pickle" in str(error).lower():
            raise Error(f"{path} holds Python objects; save plain arrays of numbers") from None
        raise Error(f"{path} is damaged or cut short: {error}") from None
    if not all(isinstance(each, np.ndarray) for each in arrays.values()):
        raise Error(f"{path} is an archive of other things than arrays; write it with numpy.savez")
    return arrays


def write_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the file whole or not at all. `.npz` has no bf16, which it gets as f32."""
    try:
        with replacing(path) as partial, open(partial, "wb") as file:
            if path.lower().endswith(".safetensors"):
                from safetensors.numpy import save

                file.write(save({name: each.copy("C") for name, each in arrays.items()}))
            else:
                plain = {
                    name: each.astype(np.float32) if each.dtype.name == "bfloat16" else each
                    for name, each in arrays.items()
                }
                np.savez(file, allow_pickle=False, **plain)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
