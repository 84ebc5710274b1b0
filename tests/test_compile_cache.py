"""The disk cache: warm starts, and what concurrent writers, kills and damage do to it."""

import os
import re
import stat

import numpy as np
import pytest

import backlit as bl
from backlit.frontend import driver
from backlit.runtime import cache
from backlit.runtime.cpu import build
from backlit.runtime.cpu.toolchain import Compiler

X = np.linspace(-1, 1, 21, dtype=np.float32).reshape(3, 7)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKLIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """One item for each time that the passes run."""
    seen, original = [], driver._build
    monkeypatch.setattr(driver, "_build", lambda *args: seen.append(1) or original(*args))
    return seen


def scaled(factor, **options):
    return bl.jit(lambda x: bl.sum(x * factor, axis=1), target="cpu", **options).compile(X)


def test_a_warm_start_skips_the_passes_but_any_change_does_not(folder, builds, monkeypatch):
    cold, warm = scaled(0.0), scaled(0.0)
    assert len(builds) == 1
    assert (warm.plan, warm.source, warm.ir("host")) == (cold.plan, cold.source, cold.ir("host"))
    scaled(-0.0)(X)
    scaled(0.0, memory_budget="1MiB")(X)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    scaled(0.0)(X)
    assert len(builds) == 4
    assert stat.S_IMODE(cache.directory().stat().st_mode) == 0o700


def test_a_changed_program_compiles_only_its_changed_kernels(folder, monkeypatch):
    compiled, start = [], Compiler.start

    def recording(compiler, source):
        compiled.extend(re.findall(r"^void (\w+)\(const u64", source, re.MULTILINE))
        return start(compiler, source)

    monkeypatch.setattr(Compiler, "start", recording)
    bl.jit(lambda x: bl.tanh(x) @ x.T, target="cpu").compile(X)
    old, compiled[:] = compiled[:], []
    longer = lambda xp: lambda x, y: (xp.cumsum(y), xp.tanh(x) @ x.T)
    changed = bl.jit(longer(bl), target="cpu").compile(X, X[0])
    assert len(compiled) == changed.stats.kernels - len(old) == 1
    assert not set(old) <= set(changed.plan.kernels)  # they are found under other names
    for ours, expected in zip(changed(X, X[0]), longer(np)(X, X[0])):
        np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_the_first_kernels_compile_while_the_last_are_lowered(folder, monkeypatch):
    events, start, add = [], Compiler.start, build.CpuBuild.add
    monkeypatch.setattr(build, "usable_cores", lambda: 2)
    monkeypatch.setattr(build, "SMALLEST_UNIT", 1)
    monkeypatch.setattr(Compiler, "start", lambda *args: events.append("start") or start(*args))
    monkeypatch.setattr(build.CpuBuild, "add", lambda *args: events.append("add") or add(*args))

    def twice(x, i, j):
        early = x[i] @ x.T
        return early[j] @ x

    compiled = bl.jit(twice, target="cpu")
    good, bad = np.array([1, 0]), np.array([1, 9])
    np.testing.assert_allclose(compiled(X, good, good), twice(X, good, good), atol=1e-5)
    assert "start add" in " ".join(events[1:])  # the very first is the pool's
    for line, indices in enumerate([(bad, good), (good, bad)], twice.__code__.co_firstlineno + 1):
        with pytest.raises(IndexError, match=rf"test_compile_cache\.py:{line}:"):
            compiled(X, *indices)


def test_damaged_entries_are_made_again(folder, builds):
    damages = [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"?" + data[-8:]]
    scaled(2.0)(X)
    for damage in damages:
        for entry in cache.entries():
            entry.write_bytes(damage(entry.read_bytes()))
        np.testing.assert_allclose(scaled(2.0)(X), (X * 2).sum(1), atol=1e-6)
    scaled(2.0)(X)
    assert len(builds) == 3


def test_a_cache_that_cannot_be_made_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BACKLIT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    np.testing.assert_allclose(scaled(2.0)(X), (X * 2).sum(1), atol=1e-6)


def test_there_is_no_cache_in_a_home_folder_that_is_not_known(monkeypatch):
    monkeypatch.setenv("BACKLIT_CACHE_DIR", "~no-such-user/cache")
    assert cache.directory() is None


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    cache.put("key", {"file": b"data"})
    cache.directory().chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache.get("key") is None


def test_the_least_recently_used_entries_and_abandoned_writes_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 100_000)
    abandoned = cache.directory() / "killed.partial"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    for n in range(60):
        cache.put(str(n), {"file": bytes(5000)})
        os.utime(cache.directory() / f"{n}.entry", (n, n))
        assert cache.get("0") == {"file": bytes(5000)}
        assert sum(entry.stat().st_size for entry in cache.entries()) <= 100_000
    assert cache.get("1") is None and cache.get("58") and not abandoned.exists()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_compile_at_once_into_an_empty_cache(folder):
    gate, opener = os.pipe()
    children = []
    for _ in range(8):
        if (child := os.fork()) == 0:
            try:
                os.read(gate, 1)
                os._exit(0 if np.allclose(scaled(3.0)(X), (X * 3).sum(1), atol=1e-6) else 1)
            finally:
                os._exit(2)
        children.append(child)
    os.write(opener, bytes(8))
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
    entries = list(cache.directory().iterdir())
    assert entries and all(map(cache.read, entries))


def test_a_missing_compiler_or_a_bad_thread_count_gives_one_line(monkeypatch):
    compilers = [("CC", value) for value in ("no-such-compiler", "false", '"gcc')]
    for name, value in (*compilers, ("OMP_NUM_THREADS", "many")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(bl.Error, match=f"^[^\n]*{value}[^\n]*; set [^\n]*$"):
                scaled(1.0)(X)
