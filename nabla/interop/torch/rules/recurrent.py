"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, each layer and direction as one `scan`."""

from __future__ import annotations

from typing import Any

from .... import numpy as xp
from ....nn import functional as F
from ....transforms.control.loops import scan
from .layers import linear
from .table import RULES


def _step(cell: str, state: Any, from_input: Any, from_hidden: Any) -> tuple[Any, ...]:
    if cell == "lstm":
        i, f, g, o = xp.split(from_input + from_hidden, 4, -1)
        c = F.sigmoid(f) * state[1] + F.sigmoid(i) * F.tanh(g)
        return F.sigmoid(o) * F.tanh(c), c
    if cell == "gru":
        (xr, xz, xn), (hr, hz, hn) = xp.split(from_input, 3, -1), xp.split(from_hidden, 3, -1)
        new = F.tanh(xn + F.sigmoid(xr + hr) * hn)
        return (new + F.sigmoid(xz + hz) * (state[0] - new),)
    return ((F.tanh if cell == "rnn_tanh" else F.relu)(from_input + from_hidden),)


def _direction(cell: str, x: Any, state: Any, weights: Any, has_biases: bool, reverse: bool) -> Any:
    w_input, w_hidden, *rest = weights
    b_input, b_hidden, *projection = rest if has_biases else (None, None, *rest)

    def turn(state: Any, from_input: Any) -> tuple[Any, Any]:
        h, *c = _step(cell, state, from_input, linear(state[0], w_hidden, b_hidden))
        h = linear(h, *projection) if projection else h
        return (h, *c), h

    return scan(turn, state, linear(x, w_input, b_input), reverse=reverse)


def _recurrent(
    cell: str,
    x: Any,
    state: list[Any],
    weights: list[Any],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Any]:
    x, directions = xp.swapaxes(x, 0, 1) if batch_first else x, 1 + bidirectional
    count, finals = len(weights) // (layers * directions), []
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, training and layer > 0), []
        for k in range(layer * directions, (layer + 1) * directions):
            first, own = tuple(s[k] for s in state), weights[k * count : (k + 1) * count]
            last, output = _direction(cell, x, first, own, has_biases, k % directions == 1)
            finals.append(last)
            outputs.append(output)
        x = xp.concatenate(outputs, -1)
    return [xp.swapaxes(x, 0, 1) if batch_first else x, *map(xp.stack, zip(*finals))]


RULES["nabla.recurrent"] = _recurrent
