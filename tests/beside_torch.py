"""A function's value and derivatives in backlit and in PyTorch, for comparison.

The loss is sum(r * y + y * y / 2) with random r, so that even a linear function has a second
derivative. That is taken along a random direction.
"""

import numpy as np
import torch

import backlit as bl


def _noise(seed, x):
    return np.random.default_rng(seed).standard_normal(tuple(x.shape)).astype(np.float32)


def _loss(outputs, convert):
    return sum((y * (convert(_noise(n, y)) + y / 2)).sum() for n, y in enumerate(outputs))


def _along(gradients, convert):
    return sum((g * convert(_noise(100 + n, g))).sum() for n, g in enumerate(gradients))


def _floats(leaves):
    return [n for n, leaf in enumerate(leaves) if np.dtype(leaf.dtype).kind == "f"]


def in_backlit(function, arguments, order):
    """The outputs, then for each order up to `order` a gradient for each array of floats."""
    leaves = bl.tree.leaves(arguments)
    floats = _floats(leaves)

    def loss(variables):
        given = dict(zip(floats, variables))
        filled = bl.tree.unflatten(arguments, [given.get(n, x) for n, x in enumerate(leaves)])
        outputs = bl.tree.leaves(function(*filled))
        return _loss(outputs, np.asarray), outputs

    def slope(variables):
        gradients, outputs = bl.grad(loss, has_aux=True)(variables)
        return _along(gradients, np.asarray), outputs + gradients

    highest, lower = bl.grad(slope if order == 2 else loss, has_aux=True)(
        [leaves[n] for n in floats]
    )
    return lower + highest


def in_torch(function, arguments, order):
    """The same as `in_backlit`, in float64."""
    leaves = bl.tree.leaves(arguments)
    floats = _floats(leaves)
    tensors = [torch.tensor(x.astype(np.int64) if x.dtype.kind == "i" else x) for x in leaves]
    for n in floats:
        tensors[n] = tensors[n].double().requires_grad_()
    variables = [tensors[n] for n in floats]
    results = bl.tree.leaves(function(*bl.tree.unflatten(arguments, tensors)))
    objective = _loss(results, torch.tensor)
    for taken in range(1, order + 1):
        gradients = torch.autograd.grad(
            objective, variables, create_graph=taken < order, materialize_grads=True
        )
        results, objective = [*results, *gradients], _along(gradients, torch.tensor)
    return [x.detach().numpy() for x in results]


def assert_close(got, expected, tolerance, name=""):
    """Within `tolerance` of each array's largest magnitude, or of 1 if that is more."""
    for position, (actual, wanted) in enumerate(zip(got, expected, strict=True)):
        limit = tolerance * np.abs(wanted).max(initial=1)
        assert actual.shape == wanted.shape, f"{name}, result {position}"
        np.testing.assert_allclose(actual, wanted, 0, limit, err_msg=f"{name}, result {position}")


def check_together(cases, target, dtype, order, tolerance):
    """Compiles `cases`, which maps a name to (ours, PyTorch's, *arguments), as one program."""
    cast = lambda x: x.astype(dtype) if x.dtype.kind == "f" else x
    arguments = {name: bl.tree.map(cast, case[2:]) for name, case in cases.items()}
    everything = lambda given: {n: in_backlit(cases[n][0], given[n], order) for n in cases}
    for name, got in bl.jit(everything, target=target)(arguments).items():
        assert_close(got, in_torch(cases[name][1], arguments[name], order), tolerance, name)
