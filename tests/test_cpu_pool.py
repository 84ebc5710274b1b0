"""The thread pool and its walk over a plan, with kernels written by hand."""

import json
import os
import signal
import threading
import time

import numpy as np
import pytest

from backlit.runtime.array import Array
from backlit.runtime.cpu.toolchain import find_compiler
from backlit.runtime.device import Binary
from backlit.runtime.plan import Copy, Kernel, Launch, Loop, Plan, Ref, Spec
from backlit.runtime.programs import Compiled
from backlit.runtime.targets import host_device

SOURCE = """
#include <stdint.h>
#include <unistd.h>
#define KERNEL(f) void f(const uint64_t *table, const uint64_t *refs, int64_t task, int64_t worker)
#define AT(i) ((int64_t *)(table[refs[i] >> 44] + (refs[i] & ((1ULL << 44) - 1))))
KERNEL(rotate) { AT(1)[task] = AT(0)[(task + 1) % 37] * 3 + task; }
KERNEL(who) { usleep(2000); AT(0)[task] = worker; }
"""
TASKS, ROW = 37, 37 * 8
ARENA, FIRST = 1, 3


def program(steps, arguments, results, threads, arena_bytes=0, naps=TASKS):
    specs = ([Spec(shape, np.dtype(np.int64)) for shape in each] for each in (arguments, results))
    kernels = {"rotate": Kernel(TASKS), "who": Kernel(naps)}
    plan = Plan(*map(tuple, specs), {}, arena_bytes, b"", kernels, tuple(steps), {})
    manifest = json.dumps({"threads": threads, "units": {"unit": {name: name for name in kernels}}})
    files = {"unit": find_compiler().build(SOURCE), "manifest": manifest.encode()}
    return Compiled(host_device(), plan, Binary(SOURCE, files))


def rotations(threads, rows=5, inner=401):
    """Each launch reads what all tasks of the one before wrote, through a double buffer."""
    even, odd = Ref(ARENA, 0, ((0, 0), (0, 320))), Ref(ARENA, 320, ((0, 0), (0, -320)))
    body = (
        Copy(Ref(FIRST, (rows - 1) * ROW, ((-ROW, 0),)), Ref(ARENA, 0), ROW),
        Loop(inner, (Launch("rotate", (even, odd)),)),
        Copy(Ref(ARENA, 320), Ref(FIRST + 1, 0, ((ROW, 0),)), ROW),
    )
    compiled = program([Loop(rows, body)], [(rows, TASKS)], [(rows, TASKS)], threads, 640)
    x = expected = np.random.default_rng(0).integers(100, size=(rows, TASKS))
    for _ in range(inner):
        expected = np.roll(expected, -1, axis=1) * 3 + np.arange(TASKS)
    return lambda: np.array_equal(compiled.run([x], ())[0], expected[::-1])


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_each_launch_sees_all_of_the_one_before(threads):
    is_right = rotations(threads)
    assert all(is_right() for _ in range(10))


def test_workers_wake_up_and_stay_below_the_programs_thread_count():
    rotations(16)()
    compiled = program([Launch("who", (Ref(FIRST, 0),))], [], [(TASKS,)], threads=3)
    time.sleep(0.02)
    assert set(compiled.run([], ())[0].tolist()) == {0, 1, 2}


def test_calls_from_several_threads_have_their_own_arenas():
    is_right, outcomes = rotations(2), []
    work = lambda: outcomes.extend(is_right() for _ in range(10))
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 40


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_workers():
    compiled = program([Launch("who", (Ref(FIRST, 0),))], [], [(TASKS,)], threads=2)
    compiled.run([], ())
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(0 if set(compiled.run([], ())[0].tolist()) == {0, 1} else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored, and Python leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_call_in_the_middle_of_a_launch(threads):
    naps = 100_000  # minutes of them
    compiled = program([Launch("who", (Ref(FIRST + 1, 0),))], [()], [(naps,)], threads, naps=naps)
    donated = Array.from_numpy(np.int64(0))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        compiled.run([donated], {0})
    assert "did not survive" in caught.value.__notes__[0] and donated.is_deleted()
    assert rotations(threads)()


def test_a_large_copy_is_shared_out():
    count = 100_003
    compiled = program([Copy(Ref(FIRST, 0), Ref(FIRST + 1, 0), count * 8)], *[[(count,)]] * 2, 2)
    x = np.arange(count)
    assert np.array_equal(compiled.run([x], ())[0], x)
