"""JAX's initializers. Each is, or makes, a function `init(key, shape, dtype=None)`.

The same key gives JAX's values. The last two axes of a shape are the inputs and the outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .. import random
from ..ir import Shape
from ..ir.types import accumulator
from ..ops import creation
from ..ops.elementwise import sqrt
from ..ops.shaping import broadcast_to, moveaxis
from ..random.continuous import float_dtype
from ..tensors.dtypes import dtype_or_default
from ..tensors.handle import ArrayLike, as_axes, as_axis, as_shape
from ..tensors.tensor import Tensor

__all__ = [
    "Initializer",
    "constant",
    "delta_orthogonal",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

Initializer = Callable[..., Tensor]

_MODES: dict[str, Callable[[int, int], float]] = {
    "fan_in": lambda inputs, outputs: inputs,
    "fan_out": lambda inputs, outputs: outputs,
    "fan_avg": lambda inputs, outputs: (inputs + outputs) / 2,
    "fan_geo_avg": lambda inputs, outputs: math.sqrt(inputs * outputs),
}
# The deviation of a standard normal that is cut off at ±2.
_CUT = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))
_UNIT_VARIANCE: dict[str, Callable[[ArrayLike, Any, Any], Tensor]] = {
    "normal": random.normal,
    "truncated_normal": lambda key, *rest: random.truncated_normal(key, -2, 2, *rest) / _CUT,
    "uniform": lambda key, shape, dtype: random.uniform(key, shape, dtype, -1, 1) * math.sqrt(3),
}


def _drawing(name: str, default: Any, draw: Initializer) -> Initializer:
    """16-bit weights are float32 ones, rounded: a 16-bit draw has too few distinct values."""

    def init(key: ArrayLike, shape: Any, dtype: Any = None) -> Tensor:
        dtype = float_dtype(name, default if dtype is None else dtype)
        return draw(key, as_shape(name, shape), accumulator(dtype)).astype(dtype)

    return init


def zeros(key: ArrayLike, shape: Any, dtype: Any = None) -> Tensor:
    """Zeros, whatever the key."""
    return creation.zeros(shape, dtype)


def ones(key: ArrayLike, shape: Any, dtype: Any = None) -> Tensor:
    """Ones, whatever the key."""
    return creation.ones(shape, dtype)


def constant(value: ArrayLike, dtype: Any = None) -> Initializer:
    """`value`, broadcast to the shape, whatever the key."""

    def init(key: ArrayLike, shape: Any, dtype: Any = dtype) -> Tensor:
        return broadcast_to(creation.asarray(value, dtype_or_default(dtype, "constant")), shape)

    return init


def uniform(scale: float = 0.01, dtype: Any = None) -> Initializer:
    """Uniform on [0, scale)."""
    return _drawing("uniform", dtype, lambda *args: random.uniform(*args) * scale)


def normal(stddev: float = 0.01, dtype: Any = None) -> Initializer:
    """Normal with mean 0."""
    return _drawing("normal", dtype, lambda *args: random.normal(*args) * stddev)


def truncated_normal(
    stddev: float = 0.01, dtype: Any = None, lower: float = -2.0, upper: float = 2.0
) -> Initializer:
    """`stddev` times a standard normal between the bounds, so its deviation is a little less."""
    draw = lambda key, *rest: random.truncated_normal(key, lower, upper, *rest) * stddev
    return _drawing("truncated_normal", dtype, draw)


def _require_matrix(name: str, shape: Shape) -> None:
    if len(shape) < 2:
        raise ValueError(f"{name}: the shape needs axes for inputs and outputs, but is {shape}")


def variance_scaling(
    scale: float,
    mode: str,
    distribution: str,
    in_axis: Any = -2,
    out_axis: Any = -1,
    batch_axis: Any = (),
    dtype: Any = None,
) -> Initializer:
    """Mean 0 and variance scale / n, from a "normal", "truncated_normal" or "uniform".

    n is "fan_in", "fan_out", or their mean "fan_avg" or "fan_geo_avg". The axes that are not named
    are a convolution's window, and count towards both fans.
    """
    name = "variance_scaling"
    for what, choice, known in (
        ("mode", mode, _MODES),
        ("distribution", distribution, _UNIT_VARIANCE),
    ):
        if choice not in known:
            raise ValueError(f"{name}: {what} must be one of {list(known)}, not {choice!r}")

    def draw(key: ArrayLike, shape: Any, dtype: Any) -> Tensor:
        if in_axis == -2:
            _require_matrix(name, shape)
        inputs, outputs, batch = (
            math.prod(shape[a] for a in as_axes(name, axes, len(shape)))
            for axes in (in_axis, out_axis, batch_axis)
        )
        window = math.prod(shape) / max(inputs * outputs * batch, 1)
        variance = creation.asarray(scale, dtype) / (_MODES[mode](inputs, outputs) * window)
        return _UNIT_VARIANCE[distribution](key, shape, dtype) * sqrt(variance)

    return _drawing(name, dtype, draw)


def _preset(name: str, *settings: Any) -> Callable[..., Initializer]:
    def preset(
        in_axis: Any = -2, out_axis: Any = -1, batch_axis: Any = (), dtype: Any = None
    ) -> Initializer:
        return variance_scaling(*settings, in_axis, out_axis, batch_axis, dtype)  # type: ignore[call-arg]

    preset.__name__ = preset.__qualname__ = name
    preset.__doc__ = f"`variance_scaling{settings}`."
    return preset


xavier_normal = glorot_normal = _preset("glorot_normal", 1.0, "fan_avg", "truncated_normal")
xavier_uniform = glorot_uniform = _preset("glorot_uniform", 1.0, "fan_avg", "uniform")
kaiming_normal = he_normal = _preset("he_normal", 2.0, "fan_in", "truncated_normal")
kaiming_uniform = he_uniform = _preset("he_uniform", 2.0, "fan_in", "uniform")
lecun_normal = _preset("lecun_normal", 1.0, "fan_in", "truncated_normal")
lecun_uniform = _preset("lecun_uniform", 1.0, "fan_in", "uniform")


def orthogonal(scale: float = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
    """`scale` times a uniformly drawn matrix with orthonormal columns, or rows if fewer."""

    def draw(key: ArrayLike, shape: Any, dtype: Any) -> Tensor:
        _require_matrix("orthogonal", shape)
        axis = as_axis("orthogonal", column_axis, len(shape))
        others, columns = shape[:axis] + shape[axis + 1 :], shape[axis]
        q = random.orthogonal(key, math.prod(others), dtype=dtype, m=columns)
        return moveaxis(q.reshape(*others, columns), -1, axis) * scale

    return _drawing("orthogonal", dtype, draw)


def delta_orthogonal(scale: float = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
    """A convolution's filter that is `orthogonal` at the middle of the window, and 0 elsewhere."""

    def draw(key: ArrayLike, shape: Any, dtype: Any) -> Tensor:
        if not 3 <= len(shape) <= 5 or shape[-2] > shape[-1]:
            raise ValueError(
                "delta_orthogonal: expected 1 to 3 spatial axes, then inputs, and then at least as "
                f"many outputs, but the shape is {shape}"
            )
        matrix = orthogonal(scale, column_axis)(key, shape[-2:], dtype)
        return creation.zeros(shape, dtype).at[tuple((n - 1) // 2 for n in shape[:-2])].set(matrix)

    return _drawing("delta_orthogonal", dtype, draw)
