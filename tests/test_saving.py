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
