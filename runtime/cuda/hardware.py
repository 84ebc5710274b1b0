"""The driver of a real GPU: PyCUDA, with cuda-bindings for the graphs that PyCUDA lacks."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...dialects.errors import Error
from ..device import NoGpuError
from ..plan import Plan
from .compilers import FLAGS, INSTALL_HINT, Nvcc, Nvrtc, choose_compiler
from .driver import (
    NON_BLOCKING,
    Bytes,
    Conditional,
    Driver,
    DriverError,
    Event,
    KernelLaunch,
    Place,
    checked,
)
from .graphs import GraphBuilder

_NO_GPU = 'use target="cpu", or "cuda-sim" to check CUDA kernels without a GPU'
_DEFAULT_SHARED_BYTES = 48 * 1024
_FIRST_WITH_CONDITIONALS = (12, 4)
_OLDEST_CAPABILITY = 75
_MOST_SHARED_BYTES = 227 * 1024  # that a target may state
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # results of cuInit


def count_gpus() -> int:
    """How many are visible; never 0. It asks the driver itself, since PyCUDA may be missing."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpuError(
            f"the target 'cuda' needs a GPU, and no NVIDIA driver is installed; {_NO_GPU}"
        ) from None
    count = ctypes.c_int()
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _STUB_LIBRARY, _NO_DEVICE):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        reason = text.value.decode() if text.value else f"status {status}"
        raise Error(f"the NVIDIA driver could not start ({reason}); see what nvidia-smi says")
    if not count.value:
        raise NoGpuError(f"the target 'cuda' found no usable GPU, as none is visible; {_NO_GPU}")
    return count.value


def _import_apis() -> tuple[Any, Any]:
    try:
        import pycuda.driver
        from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]
    except ModuleNotFoundError as error:
        raise Error(f"the target 'cuda' needs the package {error.name}; {INSTALL_HINT}") from None
    except ImportError as error:
        raise Error(
            f"the NVIDIA driver is too old for this PyCUDA ({error}); update the driver, or "
            "uninstall pycuda and run scripts/install_cuda.py"
        ) from None
    return pycuda.driver, driver


def _memory_system(cuda: Any, device: Any, multiprocessors: int) -> dict[str, int]:
    """The fields of a target that describe its memories, as far as the GPU reports them."""
    shared = device.get_attribute(cuda.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    fields = {"shared_limit": min(shared, _MOST_SHARED_BYTES)}
    names = ("L2_CACHE_SIZE", "CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
    try:
        l2_bytes, clock, memory_clock, bus_bits = (
            device.get_attribute(getattr(cuda.device_attribute, name)) for name in names
        )
    except cuda.Error:
        return fields
    # The bus moves its width twice in each of its cycles.
    bandwidth = 2 * memory_clock * bus_bits / 8 / (clock * multiprocessors) if clock else 0
    fields |= {"l2_bytes": l2_bytes, "memory_bandwidth": round(bandwidth)}
    return {name: value for name, value in fields.items() if value > 0}


class _Event:
    def __init__(self, event: Any, stream: Any) -> None:
        self._event, self._stream = event, stream

    def record(self) -> None:
        self._event.record(self._stream)

    def is_done(self) -> bool:
        return self._event.query()

    def wait(self) -> None:
        self._event.synchronize()


class _Function:
    """PyCUDA can unload a module only where its context is current, so a dropped one waits."""

    def __init__(self, name: str, function: Any, dropped: list[Any]) -> None:
        self.name, self.function, self._dropped = name, function, dropped

    def __del__(self) -> None:
        self._dropped.append(self.function)


class HardwareDriver(Driver):
    """Uses a GPU's primary context, which it shares with PyTorch and others."""

    def __init__(self, gpu: int) -> None:
        if gpu >= (count := count_gpus()):
            visible = "cuda:0 is" if count == 1 else f"cuda:0 to cuda:{count - 1} are"
            raise Error(f"there is no cuda:{gpu}: only {visible} visible; see CUDA_VISIBLE_DEVICES")
        self.gpu = gpu
        self._cuda, self._bindings = cuda, _ = _import_apis()
        try:
            cuda.init()
            device = cuda.Device(gpu)
        except cuda.Error as error:
            raise Error(f"the target 'cuda' found no usable GPU ({error}); {_NO_GPU}") from None
        major, minor = device.compute_capability()
        self.capability = 10 * major + minor
        if self.capability < _OLDEST_CAPABILITY:
            raise Error(
                f"the GPU {device.name()} is sm_{self.capability}, and backlit needs sm_75 "
                f'(Turing) or later; use target="cpu"'
            )
        self.multiprocessors = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.memory_system = _memory_system(cuda, device, self.multiprocessors)
        version = cuda.get_driver_version()
        self._release = version // 1000, version % 1000 // 10

        self._process = os.getpid()
        self._lock = threading.RLock()
        self._allocations: dict[int, Any] = {}
        self._dropped: list[Any] = []
        try:
            self._context = device.retain_primary_context()
        except cuda.Error as error:
            raise Error(f"the GPU {device.name()} cannot be used ({error}); {_NO_GPU}") from None
        with self.current():
            # The legacy default stream, which is PyTorch's, waits for a blocking stream and is
            # waited for by it. So a tensor that we are reading is not overwritten from there.
            self._stream = cuda.Stream()
            # But a blocking stream cannot capture while another thread uses the legacy one.
            self._capturing = cuda.Stream(NON_BLOCKING)
            # PyCUDA's events cannot be used with a stream that it did not make.
            self._fence = checked(self._bindings.cuEventCreate(cuda.event_flags.DISABLE_TIMING))
        self.stream = self._stream.handle

    @cached_property
    def _compiler(self) -> Nvcc | Nvrtc:
        """Sought only to compile, since a loaded export needs none."""
        return choose_compiler(self._release, self.capability)

    @cached_property
    def has_conditionals(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return min(self._release, self._compiler.version) >= _FIRST_WITH_CONDITIONALS

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise Error(
                "CUDA cannot be used in a process forked after it was; "
                "start processes with the 'spawn' method"
            )
        with self._lock:
            try:
                callers = checked(self._bindings.cuCtxGetCurrent())
                self._context.push()
                try:
                    yield
                finally:
                    self._context.pop()
                    # PyCUDA goes back to the last context that it knew of, which is another one
                    # if the caller has since changed GPUs through PyTorch.
                    if int(callers):
                        self._bindings.cuCtxSetCurrent(callers)
            except self._cuda.MemoryError as error:
                raise MemoryError(str(error)) from None
            except self._cuda.Error as error:
                raise DriverError(f"CUDA error: {error}") from None

    def fingerprint(self) -> str:
        return f"{self._compiler.name} {self._compiler.version} sm_{self.capability} {FLAGS}"

    def compile(self, source: str) -> bytes:
        return self._compiler.compile(source, self.capability)

    def load(self, image: bytes, source: str, shared_bytes: dict[str, int]) -> dict[str, Any]:
        self._dropped.clear()
        module = self._cuda.module_from_buffer(image)
        functions = {name: module.get_function(name) for name in shared_bytes}
        limit = self._cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
        for name, nbytes in shared_bytes.items():
            if nbytes > _DEFAULT_SHARED_BYTES:
                functions[name].set_attribute(limit, nbytes)
        return {name: _Function(name, each, self._dropped) for name, each in functions.items()}

    def reserve(self, nbytes: int) -> int:
        try:
            allocation = self._cuda.mem_alloc(nbytes)
        except self._cuda.MemoryError:
            free, total = self._cuda.mem_get_info()
            raise MemoryError(f"{free:,} of its {total:,} bytes are free") from None
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def release(self, address: int) -> None:
        self._stream.synchronize()
        self._allocations.pop(address).free()

    def pinned(self, nbytes: int) -> Bytes:
        flags = self._cuda.host_alloc_flags.DEVICEMAP
        return self._cuda.pagelocked_empty(nbytes, np.uint8, mem_flags=flags)

    def upload(self, address: int, data: Bytes) -> None:
        self._cuda.memcpy_htod_async(address, data, self._stream)

    def download(self, address: int, data: Bytes) -> None:
        self._cuda.memcpy_dtoh_async(data, address, self._stream)
        self._stream.synchronize()

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        self._cuda.memcpy_dtod_async(destination, source, nbytes, self._stream)

    def locate(self, address: int) -> Place | None:
        api = self._bindings
        names = ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL", "CONTEXT")
        asked = [getattr(api.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]
        found = checked(api.cuPointerGetAttributes(len(asked), asked, address))
        memory_type, is_managed, gpu, context = map(int, found)
        if not memory_type:
            return None
        is_on_gpu = memory_type == api.CUmemorytype.CU_MEMORYTYPE_DEVICE and not is_managed
        is_foreign = context not in (0, self._context.handle)
        return Place(gpu if is_on_gpu else None, context if is_foreign else None)

    def fetch(self, destination: int, source: int, nbytes: int, place: Place) -> None:
        api = self._bindings
        if place.context is not None:  # no stream of ours is ordered with that context's
            checked(api.cuCtxPushCurrent(place.context))
            try:
                checked(api.cuCtxSynchronize())
            finally:
                api.cuCtxPopCurrent()
        checked(api.cuMemcpyAsync(destination, source, nbytes, self.stream))
        self._stream.synchronize()

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._cuda.memset_d8_async(address, byte, nbytes, self._stream)

    def event(self) -> Event:
        return _Event(self._cuda.Event(self._cuda.event_flags.DISABLE_TIMING), self._stream)

    def order(self, first: int, then: int) -> None:
        checked(self._bindings.cuEventRecord(self._fence, first))
        checked(self._bindings.cuStreamWaitEvent(then, self._fence, 0))

    def wait_for_all_streams(self) -> None:
        self._context.synchronize()

    def graph(self, nodes: Sequence[KernelLaunch | Conditional]) -> Callable[[], None]:
        builder = GraphBuilder(self._bindings, self._context.handle, self._capturing, self._launch)
        return builder.instantiate(nodes, self._stream.handle)

    def exchanges(self, plan: Plan) -> contextlib.AbstractContextManager[Any]:
        from .nccl import NcclExchanges

        return NcclExchanges(plan, self._stream.handle)

    def measure(self, launch: KernelLaunch) -> dict[str, float]:
        start, end = self._cuda.Event(), self._cuda.Event()
        replay = self.graph([launch]) if launch.is_cooperative else None
        start.record(self._stream)
        if replay:
            replay()
        else:
            self._launch(launch, self._stream)
        end.record(self._stream)
        end.synchronize()
        return {"seconds": end.time_since(start) / 1000}

    def _launch(self, launch: KernelLaunch, stream: Any) -> None:
        function = launch.function.function.prepare("P" * len(launch.arguments))
        shape = (launch.blocks, 1, 1), (launch.threads, 1, 1)
        try:
            function.prepared_async_call(
                *shape, stream, *launch.arguments, shared_size=launch.shared_bytes
            )
        except self._cuda.Error as error:
            raise DriverError(f"CUDA error: {error}\n  launching {launch.function.name}") from None
