"""A stand-in for libnccl.so.2 on the stand-in CUDA driver, under which nccl4py runs unmodified.

A group of sends and receives is queued on its stream, so it runs as late as that driver allows,
and then moves its bytes by MPI.
"""

import atexit
import ctypes
import os
import subprocess
import tempfile

from mpi4py import MPI

SHIM = """
typedef unsigned long word;
typedef struct { char bytes[128]; } Id;
int (*serve_nccl)(const char *, word, word, word, word);
int ncclGetUniqueId(Id *id) { return serve_nccl("identify", (word)id, 0, 0, 0); }
int ncclCommInitRank(word *comm, int size, Id id, int rank) {
  *comm = 42;
  return serve_nccl("join", (word)&id, size, rank, 0);
}
int ncclGroupStart(void) { return serve_nccl("begin", 0, 0, 0, 0); }
int ncclGroupEnd(void) { return serve_nccl("end", 0, 0, 0, 0); }
#define TRANSFER(name, what) \\
  int name(word data, word count, int type, int peer, word comm, word stream) { \\
    return type != 1 || comm != 42 ? 4 : serve_nccl(what, data, count, peer, stream); \\
  }
TRANSFER(ncclSend, "send")
TRANSFER(ncclRecv, "receive")
const char *ncclGetErrorString(int status) { return "refused by the stand-in"; }
const char *ncclGetLastError(word comm) { return ""; }
"""
INVALID_USAGE = 5


class Nccl:
    def __init__(self, driver):
        self.driver, self.ranks, self.group = driver, MPI.COMM_WORLD.Dup(), None

    def dispatch(self, name, *arguments):
        try:
            getattr(self, name.decode())(*arguments)
        except Exception:
            return INVALID_USAGE
        return 0

    def identify(self, out, *_):
        ctypes.memmove(out, os.urandom(128), 128)

    def join(self, unique_id, size, rank, _):
        assert len(set(self.ranks.allgather(ctypes.string_at(unique_id, 128)))) == 1
        assert (rank, size) == (self.ranks.rank, self.ranks.size)

    def begin(self, *_):
        self.group = []

    def send(self, address, nbytes, peer, stream):
        self.group.append((self.ranks.Isend, MPI.buffer.fromaddress(address, nbytes), peer, stream))

    def receive(self, address, nbytes, peer, stream):
        self.group.append((self.ranks.Irecv, MPI.buffer.fromaddress(address, nbytes), peer, stream))

    def end(self, *_):
        group, self.group = self.group, None
        (stream,) = {stream for *_, stream in group}
        move = lambda: MPI.Request.Waitall([start(data, peer) for start, data, peer, _ in group])
        self.driver._queue(stream, move)


def install(driver):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/libnccl.so.2"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-xc", "-", "-o", path]
        subprocess.run(command, input=SHIM.encode(), check=True)
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint64] * 4)
    driver.nccl = signature(Nccl(driver).dispatch)
    slot = ctypes.c_void_p.in_dll(library, "serve_nccl")
    slot.value = ctypes.cast(driver.nccl, ctypes.c_void_p).value
    atexit.register(lambda: driver)  # both callbacks must live as long as the process
