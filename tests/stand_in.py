"""A stand-in for libcuda.so.1, on which unmodified PyCUDA and cuda-bindings run without a GPU.

It is given real cubins, finds each one's source in the compile cache, and runs that source on the
simulator. Asynchronous work is done as late as CUDA allows, which is when something waits for it,
so a missing wait gives a wrong result. It counts the calls that it gets.

It has several GPUs. Device memory, streams, events, modules and graphs belong to the context that
made them, and using one under another context is an error, or in a kernel a fault. A copy from
pageable memory takes its source at once; one from pinned or managed memory reads it when it runs.

`install()` must come before PyCUDA is imported, and cannot be undone: use a process of its own.
Run as a script, this runs pytest on it: `python tests/stand_in.py --targets cuda TESTS`.
"""

import atexit
import bisect
import ctypes
import functools
import importlib.util
import inspect
import re
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from stand_in_graphs import Capture, Graph, GraphExec, Node

from backlit.runtime import cache
from backlit.runtime.cuda.simulator import machine
from backlit.runtime.cuda.simulator.conditionals import Condition
from backlit.runtime.plan import SLOT_SHIFT

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_IMAGE, INVALID_CONTEXT = 1, 2, 100, 200, 201
NO_BINARY_FOR_GPU, NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS = 209, 500, 600, 700
NOT_SUPPORTED, CAPTURE_UNSUPPORTED, UNKNOWN = 801, 900, 999
INVALID_DEVICE, INVALID_HANDLE = 101, 400
ILLEGAL_STATE = 401
LEGACY = 1
COOPERATIVE, COOPERATIVE_TOO_LARGE, MULTIPROCESSORS = 2, 720, 16
EXPORTS_DRIVER = Path(__file__).parents[1] / "runtime" / "export" / "cuda_driver.h"
CONDITIONAL_NODE, IF, WHILE, ASSIGN_DEFAULT = 13, 0, 1, 1
# A block's threads and shared memory, a warp's lanes, a block's registers, the multiprocessors.
DEVICE_ATTRIBUTES = {1: 1024, 8: 48 * 1024, 10: 32, 12: 65536, 16: 108}
# An A100's clock and its memory's in kHz, the bits of its bus, and its L2.
DEVICE_ATTRIBUTES |= {13: 1_410_000, 36: 1_215_000, 37: 5120, 38: 40 << 20}
CAPABILITY = 75, 76  # the attributes of its major and minor version
MOST_SHARED_BYTES = 97  # the attribute, whose value goes by the compute capability
SHARED_KIB = {(7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227}
NEED_NO_CONTEXT = re.compile(
    r"cu(Init|Get|Driver|Device|Pointer|Ctx(Push|Create|[GS]etCurrent)|Graph(Exec)?Destroy)"
)

# Each exported function passes its arguments, all integers and pointers, to one Python callback.
# PyCUDA's destructors can call while an exception is pending, or after Python has shut down.
SHIM = """
typedef unsigned long word;
int PyGILState_Ensure(void);
void PyGILState_Release(int), PyErr_Fetch(void **, void **, void **);
void PyErr_Restore(void *, void *, void *);
int (*stand_in)(const char *, word *);
static int forward(const char *name, word *arguments) {
  if (!stand_in) return 0;
  void *type, *value, *trace;
  int state = PyGILState_Ensure();
  PyErr_Fetch(&type, &value, &trace);
  int status = stand_in(name, arguments);
  PyErr_Restore(type, value, trace);
  PyGILState_Release(state);
  return status;
}
#define EXPORT(name) \\
  int name(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, \\
           word k) { return forward(#name, (word[]){a, b, c, d, e, f, g, h, i, j, k}); }
"""


class u32(int):
    """Marks a parameter whose upper 32 bits are not set by the caller."""


class Failure(Exception):
    def __init__(self, status):
        self.status = status


def need(condition, status=INVALID_VALUE):
    if not condition:
        raise Failure(status)


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def are_default(edges, count):
    """Whether an optional array of `CUgraphEdgeData` asks for nothing special."""
    return not edges or not any(ctypes.string_at(edges, 8 * count))


def word_at(address):
    return ctypes.c_uint64.from_address(address).value


class Work:
    """Something queued on a stream, which may run once all that it comes `after` has."""

    def __init__(self, action, after):
        self.action, self.after, self.done = action, [work for work in after if work], False


class Stream:
    def __init__(self, blocking):
        self.blocking, self.last, self.capture = blocking, None, None


class Context:
    def __init__(self, gpu):
        self.gpu, self.legacy, self.streams = gpu, Stream(blocking=False), []


class Allocation(NamedTuple):
    kind: str  # "device", "pinned" or "managed"
    nbytes: int
    context: Context


class Event:
    work = None


class Module:
    def __init__(self, source):
        key = cache.key_of("stand-in", machine.fingerprint(), source)
        built = cache.get_or_build(key, lambda: {"library": machine.build(source)})
        self.simulated = machine.Module(built["library"], source)
        self.loaded = True


class Function:
    def __init__(self, module, name):
        self.module, self.simulated = module, machine.Function(module.simulated, name)
        self.arity = module.simulated.arities[name]
        self.shared_limit = 48 * 1024


class StandIn:
    """The methods that start with `cu` are the driver API."""

    def __init__(self):
        self.capability, self.version, self.devices = (9, 0), 13000, 2
        self.capabilities = {}  # of the GPUs that differ from `capability`
        self.init_status = 0
        self.memory_limit = 1 << 30
        self.calls = Counter()
        self.graphs_run = 0
        self.graph_nodes = 0  # of the graph that was last instantiated, with those inside others
        self.fault = None  # the simulator's report, once a kernel has failed
        self._core = machine.core()
        self._primary = {}  # each GPU's context
        self._handles = {}  # each with the context that it belongs to
        self._allocations, self._starts = {}, []
        self._stacks = {}  # of contexts. Python keeps no `local` for a thread that C has started.
        self._lock = threading.RLock()
        self._error_text = {}

    def dispatch(self, name, arguments):
        name = re.sub(r"_v\d$", "", name.decode())
        self.calls[name] += 1
        try:
            with self._lock:
                method = getattr(self, name, None)
                need(method, NOT_SUPPORTED)
                need(NEED_NO_CONTEXT.match(name) or self._contexts(), INVALID_CONTEXT)
                parameters = inspect.signature(method).parameters.values()
                masks = [2**32 - 1 if p.annotation is u32 else 2**64 - 1 for p in parameters]
                return method(*(arguments[i] & mask for i, mask in enumerate(masks))) or 0
        except Failure as failure:
            return failure.status
        except BaseException:
            traceback.print_exc()
            return UNKNOWN

    def _contexts(self):
        return self._stacks.setdefault(threading.get_native_id(), [])

    def _context(self):
        return self._contexts()[-1]

    def _new_handle(self, out, thing, context=None):
        self._handles[id(thing)] = thing, context or self._context()
        put(out, id(thing))

    def _get(self, handle, kind, *, anywhere=False):
        if kind is Stream and handle in (0, LEGACY):
            return self._context().legacy
        thing, context = self._handles.get(handle, (None, None))
        need(isinstance(thing, kind) and (anywhere or context is self._context()), INVALID_HANDLE)
        return thing

    def _queue(self, handle, action, *after):
        need(self.fault is None, ILLEGAL_ADDRESS)
        stream, context = self._get(handle, Stream), self._context()
        if stream.capture is not None:
            stream.capture.append(action)
            return None
        # A context's legacy stream and its blocking streams wait for each other.
        others = [context.legacy] if stream.blocking else []
        if stream is context.legacy:
            others = [other for other in context.streams if other.blocking]
        stream.last = Work(action, [stream.last, *after, *(other.last for other in others)])
        return stream.last

    def _finish(self, goal):
        stack = [goal] if goal else []
        while stack and self.fault is None:
            work = stack[-1]
            if waiting := [earlier for earlier in work.after if not earlier.done]:
                stack += waiting
                continue
            stack.pop()
            if not work.done:
                action, work.action, work.after, work.done = work.action, None, [], True
                try:
                    action()
                except machine.KernelFault as fault:
                    self.fault = fault
        need(self.fault is None, ILLEGAL_ADDRESS)

    def _allocation_at(self, address):
        """None for pageable memory."""
        if index := bisect.bisect_right(self._starts, address):
            found = self._allocations[start := self._starts[index - 1]]
            return found if address - start <= found.nbytes else None
        return None

    def _reaches(self, context, address):
        found = self._allocation_at(address)
        return found is not None and (found.kind != "device" or found.context is context)

    def _move(self, destination, source, nbytes, *on_device, check_context=True):
        for address in on_device:
            need(self._core.sim_is_allocated(address, nbytes))
            need(not check_context or self._reaches(self._context(), address))

        def move():
            if not all(self._core.sim_is_allocated(address, nbytes) for address in on_device):
                raise machine.KernelFault("a copy ran after its memory was freed")
            ctypes.memmove(destination, source, nbytes)

        return move

    # The device and its context

    def cuInit(self):
        need(self.devices, NO_DEVICE)
        return self.init_status

    def cuGetExportTable(self, out):  # NVRTC asks, and carries on without
        put(out, 0)
        return NOT_SUPPORTED

    def cuGetProcAddress(self, name, out, version, flags, found):
        name = ctypes.string_at(name).decode()
        known = hasattr(self, name)
        put(out, ctypes.cast(self.library[name], ctypes.c_void_p).value if known else 0)
        if found:
            put(found, 0 if known else 1, ctypes.c_int)

    def cuGetErrorString(self, status: u32, out):
        names = {ILLEGAL_ADDRESS: "an illegal memory access was encountered"}
        text = names.get(status, f"status {status}").encode()
        put(
            out,
            ctypes.addressof(
                self._error_text.setdefault(status, ctypes.create_string_buffer(text))
            ),
        )

    def cuDriverGetVersion(self, out):
        put(out, self.version, ctypes.c_int)

    def cuDeviceGetCount(self, out):
        put(out, self.devices, ctypes.c_int)

    def cuDeviceGet(self, out, number: u32):
        need(number < self.devices, INVALID_DEVICE)
        put(out, number, ctypes.c_int)

    def cuDeviceGetName(self, out):
        ctypes.memmove(out, b"Stand-in\0", 9)

    def cuDeviceComputeCapability(self, major, minor, gpu: u32):
        for out, value in zip((major, minor), self.capabilities.get(gpu, self.capability)):
            put(out, value, ctypes.c_int)

    def cuDeviceGetAttribute(self, out, attribute: u32, gpu: u32):
        known = DEVICE_ATTRIBUTES | {MOST_SHARED_BYTES: self._shared_limit(gpu)}
        known |= dict(zip(CAPABILITY, self.capabilities.get(gpu, self.capability)))
        need(attribute in known, NOT_SUPPORTED)
        put(out, known[attribute], ctypes.c_int)

    def _shared_limit(self, gpu):
        return SHARED_KIB.get(self.capabilities.get(gpu, self.capability), 99) << 10

    def cuDevicePrimaryCtxRetain(self, out, gpu: u32):
        context = self._primary.setdefault(gpu, Context(gpu))
        self._new_handle(out, context, context)

    def cuDevicePrimaryCtxRelease(self):
        pass

    def cuCtxCreate(self, out, parameters, flags, gpu: u32):
        self._contexts().append(context := Context(gpu))
        self._new_handle(out, context)

    def cuCtxPushCurrent(self, context):
        self._contexts().append(self._get(context, Context, anywhere=True))

    def cuCtxPopCurrent(self, out):
        put(out, id(self._contexts().pop()))

    def cuCtxGetCurrent(self, out):
        put(out, id(self._context()) if self._contexts() else 0)

    def cuCtxGetDevice(self, out):
        put(out, self._context().gpu, ctypes.c_int)

    def cuCtxSetCurrent(self, context):
        self._contexts()[-1:] = [self._get(context, Context, anywhere=True)] if context else []

    def cuCtxSynchronize(self):
        for stream in (self._context().legacy, *self._context().streams):
            self._finish(stream.last)

    # Memory

    def _allocate(self, out, nbytes, kind):
        need(nbytes)
        address = self._core.sim_allocate(nbytes)
        need(address, OUT_OF_MEMORY)
        self._allocations[address] = Allocation(kind, nbytes, self._context())
        bisect.insort(self._starts, address)
        put(out, address)

    def _free(self, address, *kinds):
        need(self._reaches(self._context(), address) and self._allocations[address].kind in kinds)
        del self._allocations[address]
        self._starts.remove(address)
        self._core.sim_free(address)

    def _free_bytes(self):
        gpu, everything = self._context().gpu, self._allocations.values()
        used = sum(x.nbytes for x in everything if x.kind == "device" and x.context.gpu == gpu)
        return self.memory_limit - used

    def cuMemAlloc(self, out, nbytes):
        need(nbytes <= self._free_bytes(), OUT_OF_MEMORY)
        self._allocate(out, nbytes, "device")

    def cuMemHostAlloc(self, out, nbytes):
        self._allocate(out, nbytes, "pinned")

    def cuMemAllocManaged(self, out, nbytes):
        self._allocate(out, nbytes, "managed")

    def cuMemFree(self, address):
        self._free(address, "device", "managed")

    def cuMemFreeHost(self, address):
        self._free(address, "pinned")

    def cuMemGetInfo(self, free, total):
        put(free, self._free_bytes())
        put(total, self.memory_limit)

    def cuPointerGetAttributes(self, count: u32, attributes, outs, address):
        context, memory_type, is_managed, ordinal = 1, 2, 8, 9
        values = {context: 0, memory_type: 0, is_managed: 0, ordinal: -2}
        if found := self._allocation_at(address):
            values[context], values[ordinal] = id(found.context), found.context.gpu
            values[memory_type] = 1 if found.kind == "pinned" else 2
            values[is_managed] = found.kind == "managed"
        for i, attribute in enumerate((ctypes.c_int * count).from_address(attributes)):
            need(attribute in values, NOT_SUPPORTED)
            kind = {context: ctypes.c_uint64, is_managed: ctypes.c_bool}.get(attribute)
            put(word_at(outs + 8 * i), values[attribute], kind or ctypes.c_int)

    def cuMemcpyHtoDAsync(self, destination, source, nbytes, stream):
        if self._allocation_at(source) is None:
            source = ctypes.string_at(source, nbytes)  # staged before the call returns
        self._queue(stream, self._move(destination, source, nbytes, destination))

    def cuMemcpyHtoD(self, destination, source, nbytes):
        self._finish(self._queue(LEGACY, self._move(destination, source, nbytes, destination)))

    def cuMemcpyAsync(self, destination, source, nbytes, stream):
        """It finds each end's context by its address."""
        ends = destination, source
        self._queue(stream, self._move(*ends, nbytes, *ends, check_context=False))

    def cuMemcpyDtoHAsync(self, destination, source, nbytes, stream):
        self._queue(stream, self._move(destination, source, nbytes, source))

    def cuMemcpyDtoDAsync(self, destination, source, nbytes, stream):
        self._queue(stream, self._move(destination, source, nbytes, destination, source))

    def cuMemsetD8Async(self, address, byte: u32, nbytes, stream):
        need(self._core.sim_is_allocated(address, nbytes))
        need(self._reaches(self._context(), address))
        self._queue(stream, lambda: ctypes.memset(address, byte & 0xFF, nbytes))

    # Streams and events

    def cuStreamCreate(self, out, flags: u32):
        self._context().streams.append(stream := Stream(blocking=not flags & 1))
        self._new_handle(out, stream)

    def cuStreamDestroy(self, handle):
        need(self._handles.pop(handle, None))

    def cuStreamSynchronize(self, handle):
        need(self._get(handle, Stream).capture is None, CAPTURE_UNSUPPORTED)
        self._finish(self._queue(handle, lambda: None))

    def cuStreamWaitEvent(self, stream, event):
        self._queue(stream, lambda: None, self._get(event, Event, anywhere=True).work)

    def cuLaunchHostFunc(self, stream, function, data):
        self._queue(stream, lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data))

    def cuEventCreate(self, out):
        self._new_handle(out, Event())

    cuEventDestroy = cuStreamDestroy

    def cuEventRecord(self, event, stream):
        self._get(event, Event).work = self._queue(stream, lambda: None)

    def cuEventQuery(self, event):
        need(self.fault is None, ILLEGAL_ADDRESS)
        work = self._get(event, Event).work
        need(work is None or work.done, NOT_READY)

    def cuEventSynchronize(self, event):
        self._finish(self._get(event, Event).work)

    def cuEventElapsedTime(self, out, start, end):
        need(all(self._get(event, Event).work.done for event in (start, end)), NOT_READY)
        put(out, 1.0, ctypes.c_float)  # simulated time says nothing

    # Kernels

    def cuModuleLoadDataEx(self, out, image, count: u32, options, values):
        for i in range(count):
            if ctypes.c_int.from_address(options + 4 * i).value in (4, 6):  # the logs' sizes
                put(values + 8 * i, 0)
        header = ctypes.string_at(image, 64)
        kind, _, _, _, sections, flags = struct.unpack_from("<HIQQQI", header, 18)
        need(header[:4] == b"\x7fELF" and kind == 190, INVALID_IMAGE)
        major, minor = self.capabilities.get(self._context().gpu, self.capability)
        need(10 * major + minor in (flags & 0xFF, flags >> 8 & 0xFF), NO_BINARY_FOR_GPU)
        cubin = ctypes.string_at(image, sections)  # all but the tables at its end
        for files in filter(None, map(cache.read, cache.entries())):
            if "kernels.cu" in files and files["image"].startswith(cubin):
                return self._new_handle(out, Module(files["kernels.cu"].decode()))
        return INVALID_IMAGE

    def cuModuleLoadData(self, out, image):
        return self.cuModuleLoadDataEx(out, image, 0, 0, 0)

    def cuModuleUnload(self, handle):
        self._get(handle, Module).loaded = False
        del self._handles[handle]

    def cuModuleGetFunction(self, out, module, name):
        module, name = self._get(module, Module), ctypes.string_at(name).decode()
        need(name in module.simulated.arities, NOT_FOUND)
        self._new_handle(out, Function(module, name))

    def cuFuncSetAttribute(self, function, attribute: u32, value: u32):
        max_dynamic_shared_size_bytes = 8
        need(attribute == max_dynamic_shared_size_bytes, NOT_SUPPORTED)
        need(value <= self._shared_limit(self._context().gpu))
        self._get(function, Function).shared_limit = value

    def cuFuncSetBlockShape(self):
        pass

    def cuLaunchKernel(
        self, handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream, parameters, extra,
    ):  # fmt: skip
        function = self._get(handle, Function)
        need(not parameters, NOT_SUPPORTED)
        packed = ctypes.string_at(word_at(extra + 8), word_at(word_at(extra + 24)))
        need(len(packed) == 8 * function.arity)
        arguments = struct.unpack(f"{function.arity}Q", packed)
        self._queue(stream, self._launch(function, (gx, gy, gz, bx, by, bz, shared), arguments))

    def _launch(self, function, shape, arguments):
        gx, gy, gz, bx, by, bz, shared = shape
        need((gy, gz, by, bz) == (1, 1, 1, 1), NOT_SUPPORTED)
        need(0 < gx < 2**31 and 0 < bx <= 1024 and shared <= function.shared_limit)
        context, (table, *refs) = self._context(), arguments

        def run(is_cooperative=False):
            if not function.module.loaded:
                raise machine.KernelFault("a kernel ran after its module was unloaded")
            # A slot that moves backward with a loop may lie before its buffer.
            ends = (divmod(ref, 1 << SLOT_SHIFT) for ref in refs)
            operands = [(table, 0), *((word_at(table + 8 * slot), n) for slot, n in ends)]
            reaches = lambda address: self._reaches(context, address)
            if not all(reaches(base) or reaches(base + offset) for base, offset in operands):
                raise machine.KernelFault("a kernel was given memory outside its context")
            function.simulated.launch(gx, bx, shared, arguments, is_cooperative=is_cooperative)

        run.blocks = gx
        return run

    # Graphs

    def cuGraphCreate(self, out, flags: u32):
        need(not flags)
        self._new_handle(out, Graph())

    def _nodes_in(self, graph, handles, count):
        nodes = [self._get(word_at(handles + 8 * i), Node) for i in range(count)]
        need(len(set(nodes)) == count and all(node.graph is graph for node in nodes))
        return nodes

    def _begin_capture(self, handle, graph, after):
        stream = self._get(handle, Stream)
        need(stream is not self._context().legacy, CAPTURE_UNSUPPORTED)
        need(stream.capture is None, ILLEGAL_STATE)
        stream.capture = Capture(graph, after)

    def cuStreamBeginCapture(self, stream):
        self._begin_capture(stream, Graph(), [])

    def cuStreamBeginCaptureToGraph(self, stream, handle, after, edges, count):
        need(self.version >= 12030 and are_default(edges, count), NOT_SUPPORTED)
        graph = self._get(handle, Graph)
        self._begin_capture(stream, graph, self._nodes_in(graph, after, count))

    def cuStreamGetCaptureInfo(self, stream, status, number, graph, last, edges, count):
        need(capture := self._get(stream, Stream).capture, NOT_SUPPORTED)
        capture.array = (ctypes.c_uint64 * len(capture.last))()
        for i, node in enumerate(capture.last):
            self._new_handle(ctypes.addressof(capture.array) + 8 * i, node)
        capture.edges = (ctypes.c_uint64 * len(capture.last))()  # all of the default kind
        put(status, 1, ctypes.c_int)  # active
        put(number, id(capture))
        self._new_handle(graph, capture.graph)
        put(last, ctypes.addressof(capture.array))
        put(edges, ctypes.addressof(capture.edges))
        put(count, len(capture.last))

    def cuStreamEndCapture(self, handle, out):
        stream = self._get(handle, Stream)
        need(stream.capture, ILLEGAL_STATE)
        self._new_handle(out, stream.capture.graph)
        stream.capture = None

    def cuGraphConditionalHandleCreate(self, out, graph, context, default: u32, flags: u32):
        need(self.version >= 12040, NOT_SUPPORTED)
        need(flags in (0, ASSIGN_DEFAULT) and self._get(context, Context))
        condition = Condition(default if flags else None)
        self._get(graph, Graph).conditions[condition.handle] = condition
        put(out, condition.handle)

    def cuGraphAddNode(self, out, handle, after, edges, count, parameters):
        fields = struct.unpack("<I12sQIIQQ", ctypes.string_at(parameters, 48))
        node_type, reserved, condition, kind, bodies, _, context = fields
        need(node_type == CONDITIONAL_NODE and kind in (IF, WHILE), NOT_SUPPORTED)
        need(are_default(edges, count), NOT_SUPPORTED)
        need(not any(reserved) and bodies == 1 and self._get(context, Context))
        graph = self._get(handle, Graph)
        earlier = self._nodes_in(graph, after, count)
        need(node := graph.add_conditional(condition, kind == WHILE, earlier))
        self._new_handle(ctypes.addressof(node.bodies), node.body)
        put(parameters + 32, ctypes.addressof(node.bodies))
        self._new_handle(out, node)

    def cuGraphAddKernelNode(self, out, handle, after, count, parameters):
        fields = struct.unpack("Q7I4Q", ctypes.string_at(parameters, 72))
        function, shape, (pointers, *others) = (
            self._get(fields[0], Function),
            fields[1:8],
            fields[8:],
        )
        need(pointers and not any(others), NOT_SUPPORTED)
        arguments = [word_at(word_at(pointers + 8 * i)) for i in range(function.arity)]
        graph, launch = self._get(handle, Graph), self._launch(function, shape, arguments)
        self._new_handle(out, Node(graph, self._nodes_in(graph, after, count), launch))

    def cuGraphKernelNodeSetAttribute(self, handle, attribute: u32, value):
        node = self._get(handle, Node)
        need(attribute == COOPERATIVE and ctypes.c_int.from_address(value).value, NOT_SUPPORTED)
        need(node.action.blocks <= DEVICE_ATTRIBUTES[MULTIPROCESSORS], COOPERATIVE_TOO_LARGE)
        node.action = functools.partial(node.action, is_cooperative=True)

    def cuGraphInstantiateWithFlags(self, out, handle):
        graph = self._get(handle, Graph)
        need(graph.can_instantiate())
        self.graph_nodes = sum(len(each.nodes) for each in graph.family())
        self._new_handle(out, GraphExec(graph))

    def cuGraphLaunch(self, graph, stream):
        executable = self._get(graph, GraphExec)

        def run():
            self.graphs_run += 1
            executable.run()

        self._queue(stream, run)

    cuGraphDestroy = cuGraphExecDestroy = cuStreamDestroy


def install():
    """Loads the stand-in as this process's libcuda.so.1, and returns it."""
    driver = StandIn()
    pycuda = Path(importlib.util.find_spec("pycuda").origin).parent
    imported = re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", next(pycuda.glob("_driver*.so")).read_bytes())
    names = {name.decode() for name in imported} | {n for n in dir(driver) if n.startswith("cu")}
    names |= set(re.findall(r"F\((cu\w+)", EXPORTS_DRIVER.read_text()))
    source = SHIM + "".join(f"EXPORT({name})\n" for name in sorted(names | {"cuGetProcAddress_v2"}))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
        subprocess.run(command, input=source.encode(), check=True)
        driver.library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
    driver.callback = signature(driver.dispatch)
    slot = ctypes.c_void_p.in_dll(driver.library, "stand_in")
    slot.value = ctypes.cast(driver.callback, ctypes.c_void_p).value
    # Until then, this also keeps the driver and its callback alive.
    atexit.register(lambda _: setattr(slot, "value", None), driver)
    return driver


if __name__ == "__main__":
    import pytest

    install()
    sys.exit(pytest.main())
