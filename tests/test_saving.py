"""`bl.save` and `bl.load`."""

import collections
import json
import os
import signal
import time
from typing import NamedTuple

import ml_dtypes
import numpy as np
import optree
import pytest
import safetensors.numpy

import backlit as bl
from backlit.runtime import cache
from backlit.runtime.partial_files import partial_file, replacing
from backlit.tools.array_files import read_arrays, write_arrays


class State(NamedTuple):
    step: int
    moments: list


def tree():
    values = np.arange(24.0).reshape(2, 3, 4)
    return {
        "z": [values.T, values.astype(ml_dtypes.bfloat16), np.zeros((0, 2), np.uint16)],
        "a.b": np.float16(np.nan),
        "a": {"b": bl.device_put(values > 3, "numpy"), 7: None, (1, "x"): ("text", 2.5, True)},
        "state": State(2**70, [values.astype(">f4"), collections.OrderedDict(b=1, a=float("inf"))]),
    }


def test_a_tree_comes_back_with_its_structure_types_and_bits(tmp_path, target):
    bl.save(tmp_path / "t.safetensors", tree())
    loaded = bl.load(tmp_path / "t.safetensors", target)
    assert optree.tree_structure(loaded) == optree.tree_structure(tree())
    assert list(loaded) == list(tree()) and type(loaded["state"]) is State
    for got, saved in zip(optree.tree_leaves(loaded), optree.tree_leaves(tree())):
        if isinstance(got, bl.Array):
            assert got.dtype.name == saved.dtype.name and got.shape == saved.shape
            assert np.asarray(got).tobytes() == np.asarray(saved, got.dtype).tobytes()
        else:
            assert (type(got), got) == (type(saved), saved)
    assert os.listdir(tmp_path) == ["t.safetensors"]


def test_files_go_to_and_from_other_tools(tmp_path):
    bl.save(tmp_path / "ours", {"blocks": [{"w": np.ones(2, np.float32)}]})
    assert list(safetensors.numpy.load_file(tmp_path / "ours")) == ["blocks.0.w"]
    safetensors.numpy.save_file({"x.y": np.arange(3)}, tmp_path / "theirs")
    assert bl.load(tmp_path / "theirs")["x.y"].tolist() == [0, 1, 2]


def test_a_named_tuple_whose_class_is_gone_keeps_its_fields(tmp_path):
    bl.save(tmp_path / "f", collections.namedtuple("Local", "left right")(1, np.ones(2)))
    assert bl.load(tmp_path / "f").right.tolist() == [1, 1]


def test_bad_files_are_refused_by_name(tmp_path):
    bl.save(tmp_path / "whole", tree())
    data = (tmp_path / "whole").read_bytes()
    for name, contents in {"short": data[:-1], "header": data[:20], "empty": b""}.items():
        (tmp_path / name).write_bytes(contents)
    np.savez(tmp_path / "zip.npz", x=np.ones(9))
    descriptions = {"future": {"version": 2}, "odd": {"version": 1, "tree": {"kind": "set"}}}
    for name, description in descriptions.items():
        safetensors.numpy.save_file({}, tmp_path / name, {"backlit": json.dumps(description)})
    (tmp_path / "folder").mkdir()
    for name in ("short", "header", "empty", "zip.npz", "future", "odd", "missing", "folder"):
        with pytest.raises(bl.Error, match=str(tmp_path / name)):
            bl.load(tmp_path / name)


def test_a_failed_save_says_why_and_leaves_the_old_file(tmp_path):
    bl.save(tmp_path / "f", [1])
    with pytest.raises(TypeError, match=r"tree\['a'\]\[1\]: it is a set"):
        bl.save(tmp_path / "f", {"a": [np.ones(2), set()]})
    with pytest.raises(bl.Error, match="No such file"):
        bl.save(tmp_path / "absent" / "f", [2])
    assert bl.load(tmp_path / "f") == [1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_that_is_killed_leaves_a_whole_file(tmp_path):
    path, versions = tmp_path / "f", [np.full(2_000_000, n, np.int32) for n in (1, 2)]
    bl.save(path, versions[0])
    for delay in (0.005, 0.02, 0.05):
        if (child := os.fork()) == 0:
            try:
                for at in range(1000):
                    bl.save(path, versions[at % 2])
            finally:
                os._exit(1)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        assert any(np.array_equal(bl.load(path), version) for version in versions)
    bl.save(path, versions[0])
    assert os.listdir(tmp_path) == ["f"]


def abandon(path):
    """Kills a process that is writing `path`."""
    if (child := os.fork()) == 0:
        try:
            with partial_file(path) as partial:
                partial.write_bytes(b"half")
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("write", [bl.save, write_arrays])
@pytest.mark.parametrize("name", ["f[1].npz", "\u00e9" * 120], ids=["pattern", "long"])
def test_a_save_removes_what_killed_ones_left_but_not_a_running_one(tmp_path, write, name):
    (tmp_path / f".{name[:9]}.mine.partial").touch()
    abandon(tmp_path / "another")
    kept = {*os.listdir(tmp_path), name}
    with replacing(tmp_path / name) as running:
        running.write_bytes(b"whole")
        abandon(tmp_path / name)
        (tmp_path / f".{name[:100]}.0123abcd.partial").touch()  # as the first release left them
        write(str(tmp_path / name), {"x": np.ones(2)})
        assert set(os.listdir(tmp_path)) == kept | {running.parent.name}
    assert (tmp_path / name).read_bytes() == b"whole" and set(os.listdir(tmp_path)) == kept


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_compile_cache_removes_only_abandoned_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKLIT_CACHE_DIR", str(tmp_path))
    abandon(cache.directory() / "killed")
    with partial_file(cache.directory() / "running") as running:
        cache.put("key", {"file": b"data"})
        assert set(os.listdir(cache.directory())) == {"key.entry", running.parent.name}


def test_a_save_never_replaces_a_pipe_or_a_device(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(bl.Error, match="not a file"):
        bl.save(tmp_path / "pipe", [1])


SHARDS = {"b": "1.safetensors", "a": "2.safetensors", "c": "1.safetensors"}
TENSORS = {"a": np.arange(3), "b": np.ones((2, 2), ml_dtypes.bfloat16), "c": np.array(True)}


@pytest.fixture
def index(tmp_path):
    """Gives a writer of indexes. Each shard is a link, as in Hugging Face's cache."""
    (tmp_path / "model").mkdir()
    for shard in set(SHARDS.values()):
        held = {key: TENSORS[key] for key in SHARDS if SHARDS[key] == shard}
        safetensors.numpy.save_file(held, tmp_path / shard, {"format": "pt"})
        (tmp_path / "model" / shard).symlink_to(f"../{shard}")

    def write(shards, encoding="utf-8"):
        path = tmp_path / "model" / "model.safetensors.index.json"
        path.write_text(json.dumps({"metadata": {}, "weight_map": shards}), encoding)
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_loads_its_shards(index, encoding):
    path = index(SHARDS, encoding)
    for loaded in (bl.load(path), read_arrays(str(path))):
        assert list(loaded) == list(SHARDS)
        for key, array in loaded.items():
            np.testing.assert_array_equal(np.asarray(array), TENSORS[key], strict=True)


def test_an_index_that_does_not_match_its_shards_is_refused(index, tmp_path):
    (tmp_path / "model" / "short").write_bytes((tmp_path / SHARDS["a"]).read_bytes()[:-1])
    for shards, message in [
        (SHARDS | {"a": "3.safetensors"}, "3.safetensors, a shard of .*No such file"),
        (SHARDS | {"a": "short"}, "short, a shard of .*cut short"),
        (SHARDS | {"d": SHARDS["a"]}, "puts 'd' in 2.safetensors, which lacks it"),
        ({"b": SHARDS["b"]}, "does not list 'c', which 1.safetensors holds"),
        *(
            (SHARDS | {"a": name}, "the shard of 'a' is .* not the name of a file in")
            for name in (f"../{SHARDS['a']}", str(tmp_path / SHARDS["a"]), "", "a\0", 7, None)
        ),
        ([], "no 'weight_map'"),
    ]:
        with pytest.raises(bl.Error, match=message):
            bl.load(index(shards))
    (path := index(SHARDS)).write_text("{")
    with pytest.raises(bl.Error, match="not JSON"):
        bl.load(path)


def test_a_saved_tree_may_be_named_like_an_index(tmp_path):
    bl.save(tmp_path / "state.json", [1])
    assert bl.load(tmp_path / "state.json") == [1]


@pytest.mark.parametrize("kind", ["F8_E4M3", "F8_E5M2", "C64", "F3_UNHEARD_OF"])
def test_a_type_that_backlit_lacks_is_named_with_its_tensor(tmp_path, kind):
    entry = {"dtype": kind, "shape": [1 if kind == "C64" else 8], "data_offsets": [0, 8]}
    header = json.dumps({"up.weight": entry}).encode()
    (tmp_path / "f").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    for read in (bl.load, read_arrays):
        with pytest.raises(bl.Error, match=f"'up.weight' has the type {kind}"):
            read(str(tmp_path / "f"))
