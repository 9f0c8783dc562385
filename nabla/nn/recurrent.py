"""Recurrent layers over (..., time, features): one `scan` for each layer and direction.

The gates are in PyTorch's order. The state is carried in at least 32 bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..ops.creation import asarray, iota
from ..ops.elementwise import sigmoid, tanh, where
from ..ops.reduction import accumulating
from ..ops.shaping import broadcast_to, concatenate, moveaxis, stack
from ..random.keyless import uniform
from ..tensors.handle import ArrayLike, result_dtype, same_shape
from ..tensors.tensor import Tensor
from ..transforms.control.loops import scan
from . import functional as F
from .checks import check_probability, configure, in_range, positive, require_features
from .module import Module
from .noise import using_key

_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


class _Recurrent(Module):
    _gates: int
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    num_layers, bidirectional, dropout = 1, False, 0.0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        reverse: bool = False,
        bidirectional: bool = False,
        dropout: float = 0.0,
        dtype: Any = None,
        key: ArrayLike = None,
    ) -> None:
        name = type(self).__name__
        self.input_size, self.hidden_size, num_layers = positive(
            self, input_size=input_size, hidden_size=hidden_size, num_layers=num_layers
        )
        if reverse and bidirectional:
            raise ValueError(f"{name}: give reverse or bidirectional, not both")
        if check_probability(name, dropout) and num_layers == 1:
            raise ValueError(f"{name}: dropout acts between layers, so num_layers must be over 1")
        self.reverse = reverse
        configure(self, num_layers=num_layers, bidirectional=bidirectional, dropout=dropout)
        bound, width = hidden_size**-0.5, self._gates * hidden_size
        with using_key(key):
            for layer in range(num_layers):
                directions = self._directions(layer)
                inputs = hidden_size * len(directions) if layer else input_size
                shapes = [(inputs, width), (hidden_size, width), *[width if bias else None] * 2]
                for suffix in directions:
                    for weight, shape in zip(_WEIGHTS, shapes):
                        drawn = shape and uniform(shape, -bound, bound, dtype=dtype)
                        self.register_parameter(weight + suffix, drawn)

    def _directions(self, layer: int) -> dict[str, bool]:
        """The suffix of each direction's weights, and whether it runs from the end."""
        suffix = f"_l{layer}" if layer else ""
        return {suffix: self.reverse} | ({suffix + "_reverse": True} if self.bidirectional else {})

    def _split(self, x: Tensor) -> list[Tensor]:
        size = self.hidden_size
        return [x[..., k * size : (k + 1) * size] for k in range(self._gates)]

    def _step(self, state: Any, from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, ...]:
        """The next state, whose first part is h."""
        raise NotImplementedError

    def _sweep(self, suffix: str, reverse: bool, x: Tensor, live: Any, start: Any) -> Any:
        """One layer in one direction, time first. A step that is not `live` changes nothing."""
        w_ih, w_hh, b_ih, b_hh = (
            None if (w := getattr(self, name + suffix)) is None else w.astype(x.dtype)
            for name in _WEIGHTS
        )

        def turn(old: Any, inputs: Any) -> tuple[Any, Tensor]:
            from_input, live = inputs
            new = self._step(old, from_input, F.linear(old[0], w_hh, b_hh))
            if live is None:
                return new, new[0]
            return tuple(where(live, a, b) for a, b in zip(new, old)), where(live, new[0], 0)

        return scan(turn, start, (F.linear(x, w_ih, b_ih), live), reverse=reverse)

    def _starts(self, part: ArrayLike, x: Tensor, count: int) -> Sequence[Tensor]:
        """One part of the state, for each of the sweeps."""
        shape = (*x._shape[1:-1], self.hidden_size)
        part = asarray(0 if part is None else part, dtype=x.dtype)
        allowed = [shape, shape[-1:], ()] if count == 1 else [(count, *shape), ()]
        if part._shape not in allowed:
            raise ValueError(
                f"{type(self).__name__}: the state must be {allowed[0]}, not {part._shape}"
            )
        if count == 1 or not part.ndim:
            return [broadcast_to(part, shape)] * count
        return [part[i] for i in range(count)]

    def _run(self, x: ArrayLike, state: Any, lengths: ArrayLike, key: ArrayLike) -> Any:
        name, count = type(self).__name__, self.num_layers * len(self._directions(0))
        require_features(self, x, self.input_size, rank=2)
        x, live = moveaxis(x, -2, 0), None
        x, dtype = accumulating(name, x, result_dtype([x, self.weight_ih]))
        if lengths is not None:
            lengths, steps = asarray(lengths), x._shape[0]
            if not same_shape(lengths._shape, x._shape[1:-1]):
                raise ValueError(
                    f"{name}: lengths needs one number for each sequence, of shape "
                    f"{x.shape[1:-1]}, but has shape {lengths.shape}"
                )
            lengths = in_range(name, "length", lengths, steps + 1)
            live = moveaxis(iota(steps) < lengths[..., None], -1, 0)[..., None]
            x = where(live, x, 0)
        starts = zip(*(self._starts(part, x, count) for part in state))
        ends: list[Any] = []
        with using_key(key):
            for layer in range(self.num_layers):
                x = F.dropout(x, self.dropout, self.training) if layer else x
                directions = self._directions(layer).items()
                last, outputs = zip(*(self._sweep(*d, x, live, next(starts)) for d in directions))
                x, ends = concatenate(outputs, -1) if outputs[1:] else outputs[0], [*ends, *last]
        final = (stack(parts) if count > 1 else parts[0] for parts in zip(*ends))
        return moveaxis(x, 0, -2).astype(dtype), tuple(part.astype(dtype) for part in final)

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "reverse": False, "bidirectional": False, "dropout": 0}
        changed = [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *changed])


class GRU(_Recurrent):
    """Gives `(outputs, h)`: h' = (1 - z) n + z h, with n = tanh(x Wₙ + r (h Uₙ)).

    `weight_ih` is (input_size, 3 hidden_size), in the order r, z, n. See `LSTM` for the options.
    """

    _gates = 3

    def _step(self, state: Any, from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, ...]:
        (xr, xz, xn), (hr, hz, hn) = self._split(from_input), self._split(from_hidden)
        new = tanh(xn + sigmoid(xr + hr) * hn)
        return (new + sigmoid(xz + hz) * (state[0] - new),)

    def forward(
        self,
        x: ArrayLike,
        h: ArrayLike = None,
        *,
        lengths: ArrayLike = None,
        dropout_key: ArrayLike = None,
    ) -> tuple[Tensor, Tensor]:
        outputs, (h,) = self._run(x, (h,), lengths, dropout_key)
        return outputs, h


class LSTM(_Recurrent):
    """Gives `(outputs, (h, c))`: c' = f c + i g, and h' = o tanh(c').

    `weight_ih` is (input_size, 4 hidden_size), in the order i, f, g, o. Later layers add `_l1`,
    `_l2`, ... to the weights' names, and the second direction adds `_reverse`. With more than one
    layer or direction, h and c are (layers * directions, ..., hidden_size). Past a sequence's
    entry in `lengths`, its inputs are not read, its outputs are 0 and its state stands still.
    """

    _gates = 4

    def _step(self, state: Any, from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, ...]:
        i, f, g, o = self._split(from_input + from_hidden)
        c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
        return sigmoid(o) * tanh(c), c

    def forward(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike = None,
        dropout_key: ArrayLike = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if state is not None and not (isinstance(state, (tuple, list)) and len(state) == 2):
            raise TypeError("LSTM: the state must be a pair (h, c)")
        return self._run(x, state or (None, None), lengths, dropout_key)
