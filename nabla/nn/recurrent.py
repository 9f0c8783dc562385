"""Recurrent layers over (..., time, features), as one `scan`. The gates are in PyTorch's order."""

from __future__ import annotations

from typing import Any

from ..ops.creation import asarray
from ..ops.elementwise import sigmoid, tanh
from ..ops.shaping import broadcast_to, moveaxis
from ..random.keyless import uniform
from ..tensors.handle import ArrayLike
from ..tensors.tensor import Tensor
from ..transforms.control.loops import scan
from . import functional as F
from .layers import positive, require_features
from .module import Module


class _Recurrent(Module):
    _gates: int
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        bias: bool = True,
        reverse: bool = False,
        dtype: Any = None,
    ) -> None:
        sizes = positive(self, input_size=input_size, hidden_size=hidden_size)
        (self.input_size, self.hidden_size), self.reverse = sizes, reverse
        bound, width = hidden_size**-0.5, self._gates * hidden_size
        draw = lambda *shape: uniform(shape, -bound, bound, dtype=dtype)
        self.register_parameter("weight_ih", draw(input_size, width))
        self.register_parameter("weight_hh", draw(hidden_size, width))
        self.register_parameter("bias_ih", draw(width) if bias else None)
        self.register_parameter("bias_hh", draw(width) if bias else None)

    def _split(self, x: Tensor) -> list[Tensor]:
        size = self.hidden_size
        return [x[..., k * size : (k + 1) * size] for k in range(self._gates)]

    def _run(self, step: Any, x: ArrayLike, *state: ArrayLike) -> tuple[Tensor, Any]:
        """`step(state, from_input, from_hidden)` gives the next state; its first part is h."""
        require_features(self, x, self.input_size, rank=2)
        inputs = F.linear(moveaxis(x, -2, 0), self.weight_ih, self.bias_ih)  # all steps at once
        shape = (*inputs._shape[1:-1], self.hidden_size)
        first = [asarray(0 if s is None else s, dtype=inputs.dtype) for s in state]
        if wrong := [s._shape for s in first if s._shape not in (shape, shape[-1:], ())]:
            raise ValueError(f"{type(self).__name__}: the state must be {shape}, not {wrong[0]}")

        def turn(carry: Any, from_input: Tensor) -> tuple[Any, Tensor]:
            carry = step(carry, from_input, F.linear(carry[0], self.weight_hh, self.bias_hh))
            return carry, carry[0]

        start = tuple(broadcast_to(s, shape) for s in first)
        last, outputs = scan(turn, start, inputs, reverse=self.reverse)
        return moveaxis(outputs, 0, -2), last

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}{', reverse=True' * self.reverse}"


class GRU(_Recurrent):
    """Gives `(outputs, h)`: h' = (1 - z) n + z h, with n = tanh(x Wₙ + r (h Uₙ)).

    `weight_ih` is (input_size, 3 hidden_size), in the order r, z, n.
    """

    _gates = 3

    def forward(self, x: ArrayLike, h: ArrayLike = None) -> tuple[Tensor, Tensor]:
        def step(state: Any, from_input: Tensor, from_hidden: Tensor) -> Any:
            (xr, xz, xn), (hr, hz, hn) = self._split(from_input), self._split(from_hidden)
            new = tanh(xn + sigmoid(xr + hr) * hn)
            return (new + sigmoid(xz + hz) * (state[0] - new),)

        outputs, (h,) = self._run(step, x, h)
        return outputs, h


class LSTM(_Recurrent):
    """Gives `(outputs, (h, c))`: c' = f c + i g, and h' = o tanh(c').

    `weight_ih` is (input_size, 4 hidden_size), in the order i, f, g, o.
    """

    _gates = 4

    def forward(self, x: ArrayLike, state: Any = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        def step(state: Any, from_input: Tensor, from_hidden: Tensor) -> Any:
            i, f, g, o = self._split(from_input + from_hidden)
            c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
            return sigmoid(o) * tanh(c), c

        if state is not None and not (isinstance(state, (tuple, list)) and len(state) == 2):
            raise TypeError("LSTM: the state must be a pair (h, c)")
        return self._run(step, x, *(state or (None, None)))
