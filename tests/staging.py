"""Runs chosen passes on a traced function, for the tests that look at `ten` IR or interpret it."""

import numpy as np
import optree

from backlit.dialects.parsing import new_context, parse, to_text, verify
from backlit.frontend.tracing import Spec, trace_module
from backlit.passes.pipelines import PASSES
from backlit.runtime.interpreter import interpret


def staged_module(fn, *args, passes="autodiff"):
    leaves, structure = optree.tree_flatten(args)
    specs = [Spec(leaf.shape, leaf.dtype) for leaf in leaves]
    module, _ = trace_module(lambda *flat: fn(*structure.unflatten(flat)), specs)
    for name in filter(None, passes.split(",")):
        PASSES[name]()().apply(new_context(), module)
        verify(module)
    return module


def run_module(module, *args):
    """Interprets the module's text, so that the printed IR is checked too."""
    return interpret(parse(to_text(module), "printed.mlir"), optree.tree_leaves(args))


def ops_named(root, *names):
    return [op for op in root.walk() if op.name in names]


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_trees_close(actual, expected, tolerance):
    """Each leaf within `tolerance`, relative to the expected leaf's largest element or to 1."""
    paths, leaves = optree.tree_paths(actual), optree.tree_leaves(actual)
    for path, left, right in zip(paths, leaves, optree.tree_leaves(expected), strict=True):
        left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
        assert left.shape == right.shape, path
        scale = max(1, np.abs(right[np.isfinite(right)]).max(initial=0))
        np.testing.assert_allclose(left, right, rtol=0, atol=tolerance * scale, err_msg=str(path))
