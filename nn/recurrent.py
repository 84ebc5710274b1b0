"""Recurrent layers: each cell is plain array code in a `scan`.

`params` has the keys, shapes and gate order of the PyTorch module's `state_dict()`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..frontend import api as bl
from .activations import dropout as drop
from .activations import relu

State = tuple[bl.Tensor, ...]  # the hidden state comes first
Weights = dict[str, bl.Tensor]  # of one layer and direction, by keys without their suffix
Cell = Callable[[Weights, State, bl.Tensor], State]

_KEY = re.compile(r"(weight_ih|weight_hh|weight_hr|bias_ih|bias_hh)_l(\d{1,4})(_reverse)?")


@dataclass(frozen=True)
class _Network:
    """The checked weights of a network, by layer and then by direction."""

    name: str
    layers: list[list[Weights]]
    hidden: int
    output: int  # the projection's size, if there is one


def _network(name: str, gates: int, params: Mapping[str, Any], x: bl.Tensor) -> _Network:
    """Infers the layers, directions and sizes from `params`, and checks every weight."""
    hint = f"pass the state_dict() of a torch.nn.{name.upper()}, or use bl.nn.init.{name}"
    if x.ndim != 3:
        raise bl.program_error(f"{name} got the input {x.type}", hint="pass (time, batch, feature)")
    if not isinstance(params, Mapping):
        raise bl.program_error(f"{name}'s params is a {type(params).__name__}", hint=hint)
    keys = []
    for key in params:
        match = _KEY.fullmatch(str(key))
        if match is None or (match[1] == "weight_hr" and name != "lstm"):
            raise bl.program_error(f"{name} has no parameter {key!r}", hint=hint)
        keys.append(match)
    kinds = {key[1] for key in keys}
    depth = 1 + max((int(key[2]) for key in keys), default=0)
    suffixes = ["", "_reverse"] if any(key[3] for key in keys) else [""]

    def agreed(sizes: list[int]) -> int:
        """The size that most weights imply, so that the error names the odd one out."""
        return max(sizes, key=sizes.count, default=0)

    shapes = [(key[1], shape) for key in keys if (shape := tuple(params[key[0]].shape))]
    projected = "weight_hr" in kinds
    hidden = agreed(
        [shape[-1] for kind, shape in shapes if kind == ("weight_hr" if projected else "weight_hh")]
        + [shape[0] // gates for kind, shape in shapes if kind != "weight_hr"]
    )
    output = hidden
    if projected:
        output = agreed(
            [shape[0] for kind, shape in shapes if kind == "weight_hr"]
            + [shape[-1] for kind, shape in shapes if kind == "weight_hh"]
        )

    def weights(layer: int, suffix: str) -> Weights:
        inputs = output * len(suffixes) if layer else x.shape[2]
        expected: dict[str, tuple[int, ...]] = {
            "weight_ih": (gates * hidden, inputs),
            "weight_hh": (gates * hidden, output),
        }
        if kinds & {"bias_ih", "bias_hh"}:
            expected |= {"bias_ih": (gates * hidden,), "bias_hh": (gates * hidden,)}
        if projected:
            expected["weight_hr"] = (output, hidden)
        found = {}
        for kind, shape in expected.items():
            key = f"{kind}_l{layer}{suffix}"
            if key not in params:
                raise bl.program_error(f"{name} lacks {key!r}, of shape {shape}", hint=hint)
            found[kind] = bl.asarray(params[key])
            if found[kind].shape != shape:
                raise bl.program_error(
                    f"{name}'s {key!r} has shape {found[kind].shape}, but should have shape "
                    f"{shape} for the input {x.type} and a hidden size of {hidden}",
                    hint=hint,
                )
        return found

    layers = [[weights(layer, suffix) for suffix in suffixes] for layer in range(depth)]
    return _Network(name, layers, hidden, output)


def _initial_state(network: _Network, x: bl.Tensor, state: Any, sizes: tuple[int, ...]) -> State:
    shapes = [(sum(map(len, network.layers)), x.shape[1], size) for size in sizes]
    if state is None:
        return tuple(bl.zeros(shape, dtype=x.dtype) for shape in shapes)
    parts = [bl.asarray(part) for part in (state if isinstance(state, tuple | list) else [state])]
    if [part.shape for part in parts] != shapes:
        raise bl.program_error(
            f"{network.name} got a state of shape {' and '.join(str(p.shape) for p in parts)}",
            hint=f"pass {' and '.join(map(str, shapes))}: (layers * directions, batch, size)",
        )
    return tuple(bl.astype(part, x.dtype) for part in parts)


def _live_steps(name: str, x: bl.Tensor, lengths: bl.ArrayLike) -> bl.Tensor:
    """(time, batch, 1): true where a step lies within its sequence."""
    (steps, batch, _), lengths = x.shape, bl.asarray(lengths)
    if lengths.shape != (batch,) or not bl.isdtype(lengths.dtype, "integral"):
        raise bl.program_error(
            f"{name} got the lengths {lengths.type} for the input {x.type}",
            hint=f"pass {batch} integers from 0 to {steps}",
        )
    # The look-up changes nothing, but raises IndexError for a length outside 0 to `steps`.
    hint = f"{name}'s lengths must be from 0 to {steps}, the steps of its input"
    lengths = bl.take(bl.arange(steps + 1, dtype=bl.int32), lengths, mode="strict", hint=hint)
    return (bl.arange(steps, dtype=bl.int32)[:, None] < lengths)[..., None]


def _sweep(
    cell: Cell, weights: Weights, state: State, x: bl.Tensor, live: Any, reverse: bool
) -> tuple[State, bl.Tensor]:
    """One direction of one layer. A step in the padding keeps the state and gives 0."""

    def step(old: State, inputs: Any) -> tuple[State, bl.Tensor]:
        x, live = inputs
        new = cell(weights, old, x)
        if live is None:
            return new, new[0]
        kept = tuple(bl.where(live, a, b) for a, b in zip(new, old, strict=True))
        return kept, bl.where(live, new[0], 0)

    return bl.scan(step, state, (x, live), reverse=reverse)


def _run(
    network: _Network,
    cell: Cell,
    x: bl.Tensor,
    state: Any,
    sizes: tuple[int, ...],
    lengths: bl.ArrayLike,
    dropout: float,
    key: bl.ArrayLike,
) -> tuple[bl.Tensor, State]:
    if dropout and key is None:
        raise bl.program_error(f"{network.name} with dropout needs a key", hint="pass key=...")
    every_weight = [w for layer in network.layers for ws in layer for w in ws.values()]
    x = bl.astype(x, bl.result_type(x, *every_weight))
    state = _initial_state(network, x, state, sizes)
    live = None
    if lengths is not None:
        live = _live_steps(network.name, x, lengths)
        x = bl.where(live, x, 0)  # NaN in the padding must not reach a weight's gradient
    finals: list[State] = []
    for index, layer in enumerate(network.layers):
        if index and dropout:
            x = drop(bl.random.fold_in(key, index), x, dropout)
        outputs = []
        for direction, weights in enumerate(layer):
            start = tuple(part[len(finals)] for part in state)
            final, output = _sweep(cell, weights, start, x, live, reverse=direction == 1)
            finals.append(final)
            outputs.append(output)
        x = bl.concat(outputs, axis=-1)
    return x, tuple(bl.stack(parts) for parts in zip(*finals, strict=True))


def _linear(x: bl.Tensor, weights: Weights, which: str) -> bl.Tensor:
    y = x @ weights[f"weight_{which}"].T
    return y + weights[f"bias_{which}"] if f"bias_{which}" in weights else y


def lstm(
    params: Mapping[str, Any],
    x: bl.ArrayLike,
    state: Any = None,
    *,
    lengths: bl.ArrayLike = None,
    dropout: float = 0,
    key: bl.ArrayLike = None,
    cell_clip: float | None = None,
) -> tuple[bl.Tensor, State]:
    """An LSTM over `x`, which is (time, batch, feature). Returns `(output, (h, c))`.

    Sequence `n` ends after `lengths[n]` steps; its later outputs are 0. `dropout` applies between
    layers, and needs the random `key`. The cell state is clipped to ±`cell_clip` at each step.
    """
    if cell_clip is not None and not cell_clip > 0:
        raise bl.program_error(f"cell_clip is {cell_clip}", hint="pass a positive number or None")

    def cell(weights: Weights, state: State, x: bl.Tensor) -> State:
        h, c = state
        i, f, g, o = bl.split(_linear(x, weights, "ih") + _linear(h, weights, "hh"), 4, axis=-1)
        c = bl.logistic(f) * c + bl.logistic(i) * bl.tanh(g)
        if cell_clip is not None:
            c = bl.clip(c, -cell_clip, cell_clip)
        h = bl.logistic(o) * bl.tanh(c)
        return (_linear(h, weights, "hr") if "weight_hr" in weights else h), c

    x = bl.asarray(x)
    network = _network("lstm", 4, params, x)
    return _run(network, cell, x, state, (network.output, network.hidden), lengths, dropout, key)


def gru(
    params: Mapping[str, Any],
    x: bl.ArrayLike,
    state: bl.ArrayLike = None,
    *,
    lengths: bl.ArrayLike = None,
    dropout: float = 0,
    key: bl.ArrayLike = None,
) -> tuple[bl.Tensor, bl.Tensor]:
    """A GRU, with the arguments of `lstm`. Returns `(output, h)`."""

    def cell(weights: Weights, state: State, x: bl.Tensor) -> State:
        (h,) = state
        x_reset, x_update, x_new = bl.split(_linear(x, weights, "ih"), 3, axis=-1)
        h_reset, h_update, h_new = bl.split(_linear(h, weights, "hh"), 3, axis=-1)
        new = bl.tanh(x_new + bl.logistic(x_reset + h_reset) * h_new)
        return (new + bl.logistic(x_update + h_update) * (h - new),)

    x = bl.asarray(x)
    network = _network("gru", 3, params, x)
    output, (h,) = _run(network, cell, x, state, (network.hidden,), lengths, dropout, key)
    return output, h


def rnn(
    params: Mapping[str, Any],
    x: bl.ArrayLike,
    state: bl.ArrayLike = None,
    *,
    lengths: bl.ArrayLike = None,
    dropout: float = 0,
    key: bl.ArrayLike = None,
    nonlinearity: str = "tanh",
) -> tuple[bl.Tensor, bl.Tensor]:
    """A plain RNN with "tanh" or "relu", and the arguments of `lstm`. Returns `(output, h)`."""
    activation = {"tanh": bl.tanh, "relu": relu}.get(nonlinearity)
    if activation is None:
        raise bl.program_error(
            f"rnn has no nonlinearity {nonlinearity!r}", hint='pass "tanh" or "relu"'
        )

    def cell(weights: Weights, state: State, x: bl.Tensor) -> State:
        return (activation(_linear(x, weights, "ih") + _linear(state[0], weights, "hh")),)

    x = bl.asarray(x)
    network = _network("rnn", 1, params, x)
    output, (h,) = _run(network, cell, x, state, (network.hidden,), lengths, dropout, key)
    return output, h
