"""The strategies describe themselves, refuse wrong schedules, and can be added to."""

import re
import runpy
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import backlit as bl
from backlit.passes.stages import lower
from backlit.passes.targets import cuda
from backlit.passes.targets.fields import fields_of

ROOT = Path(__file__).parents[1]
REFERENCE = runpy.run_path(str(ROOT / "scripts" / "strategy_reference.py"))
CPU, CUDA = REFERENCE["TARGETS"].values()
ALL = {(x.kind, each.name): each for x in (CPU, CUDA) for each in REFERENCE["strategies_of"](x)}


@pytest.mark.parametrize("strategy", ALL.values(), ids=[" ".join(key) for key in ALL])
def test_a_strategy_and_each_of_its_fields_is_documented(strategy):
    meanings = REFERENCE["field_meanings"](strategy)
    assert [each.name for each in fields_of(strategy) if not meanings.get(each.name)] == []
    assert not strategy.__doc__.startswith(f"{strategy.__name__}(")  # a dataclass's default
    assert strategy.choose.__doc__.startswith("For ")


def test_the_reference_is_fresh():
    assert (ROOT / "docs" / "strategies.md").read_text() == REFERENCE["page"](), "run `make docs`"


@pytest.mark.parametrize(
    ("target", "name", "edit", "message"),
    [
        (CPU, "rows", [("width", 2)], "there is no field 'width'; 'rows' takes inner, lanes"),
        (CPU, "rows", {"unroll": 3}, "unroll cannot be 3; it must be a power of two, 1 to 64"),
        (CPU, "rows", [("lanes", 4)], "a field is given twice"),
        (CPU, "rows", {"inner": 2}, "must be those that are reduced"),
        (CPU, "rows", {"inner": 3}, "the nest has 2 axes"),
        (CPU, "rows", {"pieces": 2}, "need pieces = 1"),
        (CPU, "product", {"swap": 2}, "swap cannot be 2; it must be 0 or 1"),
        (CPU, "product", {"columns": 7}, "columns must be a multiple"),
        (CPU, "pieces", {"tasks": 1000}, "more tasks than"),
        (CUDA, "product", {"warps_across": 4}, "take only f16, bf16 and tf32"),
        (CUDA, "product", {"blocks": 1}, "need blocks = "),
        (CUDA, "group_product", {"stages": 2, "lag": 1}, "lag needs 3 stages"),
        (CUDA, "rows", {"chunks": 1}, "of a row's 1000 elements"),
        (CUDA, "attention", {"tensor": 3}, "it must be 0, 1 or 2"),
    ],
)
def test_an_edited_schedule_is_refused_with_its_fault(target, name, edit, message):
    """A dict changes fields, and a list adds some."""
    nest = REFERENCE["example_nest"](ALL[target.kind, name], target)
    old = nest.schedule.data
    fields = (dict(old.fields) | edit).items() if isinstance(edit, dict) else [*old.fields, *edit]
    nest.schedule = type(nest.schedule)(type(old)(name, tuple(fields)))
    with pytest.raises(bl.Error, match=re.escape(message)):
        lower(nest.get_toplevel_object(), target.kind)


def test_the_strategy_of_the_guide_is_chosen_and_runs(tmp_path, monkeypatch):
    guide = (ROOT / "docs" / "adding-a-strategy.md").read_text()
    (tmp_path / "grid_stride.py").write_text(re.search(r"```python\n(.*?)```", guide, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("BACKLIT_CACHE_DIR", str(tmp_path / "cache"))
    added = import_module("grid_stride").GridStride
    *others, last = cuda.BACKEND.strategies
    monkeypatch.setattr(cuda.BACKEND, "strategies", [*others, added, last])

    x, y = np.arange(37 * 101, dtype=np.float32).reshape(37, 101), np.arange(101, dtype=np.float32)
    executable = bl.jit(lambda x, y: x * 2 + y, target="cuda-sim").compile(x, y)
    assert "schedule grid_stride(steps = 4, blocks = 4)" in executable.ir("kern")
    np.testing.assert_array_equal(executable(x, y), x * 2 + y)
    assert REFERENCE["field_meanings"](added)["steps"] == "Points for each thread."
    assert REFERENCE["example_nest"](added, CUDA)
