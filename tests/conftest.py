"""What all tests share: the targets that they run on, the `slow` marker and one compile cache."""

import gc
import os
import shutil
import tempfile

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"  # as an oracle; on a GPU its f32 products are rounded to tf32
# With PyTorch and JAX loaded, the default of 700 spends an eighth of the time in the collector.
gc.set_threshold(30_000)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--targets",
        default="numpy,cpu,cuda-sim",
        help="what the `target` and `compiled_target` fixtures range over (default: %(default)s)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out unless --slow is given (make test-all)")
    if hasattr(config, "workerinput") or "BACKLIT_CACHE_DIR" in os.environ:
        return  # xdist's workers inherit the cache
    cache = os.environ["BACKLIT_CACHE_DIR"] = tempfile.mkdtemp(prefix="backlit-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_generate_tests(metafunc):
    """An argument `target` ranges over all targets, and `compiled_target` over all but numpy.

    `cuda_target` ranges over `cuda` and `cuda-sim`, as far as they are among them.
    """
    targets = metafunc.config.getoption("targets").split(",")
    explicit = {
        name.strip()
        for mark in metafunc.definition.iter_markers("parametrize")
        for name in (mark.args[0].split(",") if isinstance(mark.args[0], str) else mark.args[0])
    }
    compiled = [target for target in targets if target != "numpy"]
    cuda = [target for target in targets if target.startswith("cuda")]
    kinds = {"target": targets, "compiled_target": compiled, "cuda_target": cuda}
    for name, values in kinds.items():
        if name in metafunc.fixturenames and name not in explicit:
            metafunc.parametrize(name, values, scope="module")


@pytest.fixture
def cpu_with(monkeypatch):
    """Makes the target `cpu` the default AVX2 machine with two threads, or with other fields.

    For a test of a choice that the cost model rightly makes otherwise on other machines.
    """
    from backlit.dialects.target import Target
    from backlit.runtime.targets import open_device

    def describe(threads=2, **fields):
        target = Target(threads=threads, **fields)
        monkeypatch.setattr(open_device("cpu"), "target", lambda: target)

    return describe


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("slow"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
    items[:] = [item for item in items if not item.get_closest_marker("slow")]
