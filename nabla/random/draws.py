"""The checks and conversions with which a sampler begins and ends."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..primitives.shape import accumulator
from ..tensors.handle import ArrayLike, as_shape, require, unwrap, wrap
from ..tensors.tensor import Tensor
from .continuous import float_dtype, spread
from .keys import as_key


class Draw:
    """One call of a sampler of floats, which works in `wide`: its dtype, or at least float32."""

    def __init__(self, name: str, key: ArrayLike, shape: Any, dtype: Any) -> None:
        self.name, self.key = name, wrap(as_key(name, key))
        self.shape: Any = None if shape is None else as_shape(name, shape)
        self.dtype = float_dtype(name, dtype)
        self.wide: np.dtype = accumulator(self.dtype)

    def parameters(self, *values: ArrayLike) -> list[Tensor]:
        """The values at the shape of the draw, which they settle if it was not given."""
        spread_out = spread(self.name, self.shape, *(unwrap(x, self.wide) for x in values))
        self.shape = spread_out[0].shape
        return [wrap(x) for x in spread_out]

    def refuse(self, wrong: Tensor, message: str) -> None:
        require(~wrong, f"{self.name}: {message}")

    def not_negative(self, **values: ArrayLike) -> list[Tensor]:
        """`parameters`, which raises for a negative one. NaN passes, and gives NaN."""
        for what, x in values.items():
            self.refuse(wrap(unwrap(x, self.wide)) < 0, f"{what} must not be negative")
        return self.parameters(*values.values())

    def result(self, x: Tensor) -> Tensor:
        return x.astype(self.dtype)
