"""The recurrent layers give PyTorch's outputs, states and gradients."""

import itertools
import re

import numpy as np
import pytest
import torch
from beside_torch import check_together
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backlit as bl

rng = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def network(cell, layers, bidirectional, sizes, ragged, **options):
    """Our layer, PyTorch's, and arguments for both."""
    steps, batch, inputs, hidden = sizes
    name, ours_too = ("rnn", {"nonlinearity": cell}) if cell in ("tanh", "relu") else (cell, {})
    torch.manual_seed(0)
    kind = getattr(torch.nn, name.upper())
    module = kind(inputs, hidden, layers, bidirectional=bidirectional, **ours_too, **options)
    params = {key: value.numpy() for key, value in module.double().state_dict().items()}
    start = lambda size: rng.standard_normal((layers * (1 + bidirectional), batch, size))
    state = (start(options.get("proj_size", hidden)), start(hidden))
    lengths = [np.int32([steps, *rng.integers(1, steps + 1, batch - 1)])[::-1].copy()] * ragged

    def ours(params, x, state, lengths=None):
        return getattr(bl.nn, name)(params, x, state, lengths=lengths, **ours_too)

    def theirs(params, x, state, lengths=None):
        if lengths is None:
            return torch.func.functional_call(module, params, (x, state))
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        output, state = torch.func.functional_call(module, params, (packed, state))
        return pad_packed_sequence(output, total_length=steps)[0], state

    x = rng.standard_normal((steps, batch, inputs))
    return ours, theirs, params, x, state if cell == "lstm" else state[1], *lengths


SMALL, WIDE = (3, 2, 5, 4), (6, 7, 9, 19)
GRID = list(
    itertools.product(
        ["lstm", "gru", "tanh", "relu"], [1, 2, 3, 4], [False, True], [SMALL, WIDE], [False, True]
    )
)


@pytest.mark.parametrize("point", GRID[::7], ids=str)
def test_a_sample_of_the_grid(point):
    check_together({"": network(*point)}, "numpy", np.float64, order=1, tolerance=1e-10)


@pytest.mark.parametrize("point", [("lstm", 3, False, WIDE, True), ("gru", 1, True, SMALL, False)])
def test_compiled(compiled_target, point):
    check_together({"": network(*point)}, compiled_target, np.float32, order=1, tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("point", GRID, ids=str)
def test_the_whole_grid(compiled_target, point):
    check_together({"": network(*point)}, compiled_target, np.float32, order=1, tolerance=1e-5)


def test_projection_no_bias_and_second_derivatives():
    cases = {
        "projection": network("lstm", 2, True, SMALL, True, proj_size=3),
        "no bias": network("gru", 2, False, SMALL, False, bias=False),
    }
    check_together(cases, "numpy", np.float64, order=2, tolerance=1e-10)


PARAMS = bl.nn.init.lstm(bl.random.key(0), 5, 4, 2, bidirectional=True)
X = rng.standard_normal((4, 3, 5)).astype(np.float32)


def test_padding_changes_nothing():
    lengths, start = np.int32([0, 2, 4]), (np.ones((4, 3, 4), np.float32),) * 2

    def loss(params, x, start):
        output, (h, c) = bl.nn.lstm(params, x, start, lengths=lengths)
        return (output**2).sum() + (h * c).sum(), (output, h)

    gradient = bl.jit(bl.grad(loss, argnums=(0, 1, 2), has_aux=True), target="numpy")
    padded = np.where(np.arange(4)[:, None, None] < lengths[:, None], X, np.float32("nan"))
    clean, dirty = (bl.tree.leaves(gradient(PARAMS, x, start)) for x in (X, padded))
    assert [x.tolist() for x in clean] == [x.tolist() for x in dirty]
    output, h = clean[-2:]
    assert not output[:, 0].any() and (h[:, 0] == 1).all()  # an empty sequence keeps its state


def test_cell_clipping():
    params = {key: np.ones((4, 1), np.float32) for key in ("weight_ih_l0", "weight_hh_l0")}
    x = np.full((5, 1, 1), 50, np.float32)  # every gate is open, so the cell counts the steps
    output, (_, c) = bl.nn.lstm(params, x, cell_clip=2.5)
    np.testing.assert_allclose(output.flatten(), np.tanh([1, 2, 2.5, 2.5, 2.5]), rtol=1e-6)
    assert c.item() == 2.5


def test_dropout_applies_between_layers_only():
    eye = np.eye(200, dtype=np.float32)
    params = {
        f"weight_{side}_l{n}": eye * (side == "ih") for side in ("ih", "hh") for n in range(3)
    }
    x, key = np.ones((5, 4, 200), np.float32), bl.random.key(0)
    output, state = bl.nn.rnn(params, x, dropout=0.5, key=key, nonlinearity="relu")
    assert set(output.flatten().tolist()) == {0, 4} and (state[0] == 1).all()
    assert float((output > 0).mean()) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"bias_hh_l1": None}, "lacks 'bias_hh_l1', of shape (16,)"),
        ({"weight_hh_l0": None}, "lacks 'weight_hh_l0', of shape (16, 4)"),
        ({"weight_hh_l0": X[0]}, "'weight_hh_l0' has shape (3, 5), but should have shape (16, 4)"),
        ({"weight_ih_l1": np.ones((16, 4))}, "should have shape (16, 8)"),
        ({"lstm.weight_ih_l0": X}, "no parameter 'lstm.weight_ih_l0'"),
    ],
)
def test_a_faulty_weight_is_named(changes, message):
    params = {key: value for key, value in (PARAMS | changes).items() if value is not None}
    with pytest.raises(bl.CompileError, match=re.escape(message)):
        bl.nn.lstm(params, X)


def test_faulty_states_and_lengths(target):
    with pytest.raises(bl.CompileError, match=re.escape("pass (4, 3, 4) and (4, 3, 4)")):
        bl.nn.lstm(PARAMS, X, np.zeros((4, 3, 4)))
    lstm = bl.jit(bl.nn.lstm, target=target)
    for length in (-1, 5):
        with pytest.raises(
            IndexError, match=r"(?s)test_recurrent\.py.*lengths must be from 0 to 4"
        ):
            np.asarray(lstm(PARAMS, X, lengths=np.int32([1, length, 2]))[0])
