"""Random functions of a `seed`: equal arguments give equal values, `np.random.RandomState`'s.

They leave NumPy's global generator alone. Inside a compiled function they are constants.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..ir import is_float
from ..tensors.devices import place
from ..tensors.dtypes import dtype_or_default
from ..tensors.handle import ArrayLike, as_shape, as_size, tensor_of, wrap
from ..tensors.tensor import Tensor


def _draw(
    name: str, law: str, a: float, b: float, shape: Any, dtype: Any, device: Any, seed: int
) -> Tensor:
    if not 0 <= (seed := as_size(name, seed)) < 2**32:
        raise ValueError(f"{name}: the seed must be from 0 to 2**32 - 1, but is {seed}")
    shape = tuple(map(int, as_shape(name, shape)))
    values = np.asarray(getattr(np.random.RandomState(seed), law)(float(a), float(b), shape))
    values = values.astype(dtype := dtype_or_default(dtype, name))
    if dtype.kind == "c":
        raise TypeError(f"{name} draws real numbers, not {dtype}; see nb.random.normal")
    if law == "uniform" and is_float(dtype):  # rounding may have reached the excluded bound
        low, high = dtype.type(float(a)), dtype.type(float(b))
        values[values == high] = np.nextafter(high, low)
    return wrap(place(values, device))


def rand(
    shape: Any,
    dtype: Any = None,
    lower: float = 0.0,
    upper: float = 1.0,
    device: Any = None,
    seed: int = 0,
) -> Tensor:
    """Uniform on [lower, upper), and the same for the same seed; `nb.uniform` draws afresh."""
    return _draw("rand", "uniform", lower, upper, shape, dtype, device, seed)


def randn(
    shape: Any,
    dtype: Any = None,
    mean: float = 0.0,
    std: float = 1.0,
    device: Any = None,
    seed: int = 0,
) -> Tensor:
    """Normally distributed, and the same for the same seed; `nb.normal` draws afresh."""
    return _draw("randn", "normal", mean, std, shape, dtype, device, seed)


def rand_like(template: ArrayLike, lower: float = 0.0, upper: float = 1.0, seed: int = 0) -> Tensor:
    """`rand` with the shape, dtype and device of a tensor."""
    shape, dtype, device = tensor_of(template).type
    return rand(shape, dtype, lower, upper, device, seed)


def randn_like(template: ArrayLike, mean: float = 0.0, std: float = 1.0, seed: int = 0) -> Tensor:
    """`randn` with the shape, dtype and device of a tensor."""
    shape, dtype, device = tensor_of(template).type
    return randn(shape, dtype, mean, std, device, seed)


def _weights(name: str, shape: Any, dtype: Any, gain: float, device: Any, seed: int) -> Tensor:
    """The name, as in `he_normal`, gives the variance and the distribution."""
    if len(shape := as_shape(name, shape)) < 2:
        raise ValueError(f"{name}: needs a shape (..., inputs, outputs), but got {shape}")
    scheme, law = name.split("_")
    fan = max(1, int(shape[-2] if scheme in ("he", "lecun") else shape[-2] + shape[-1]))
    numerator = 1 if scheme == "lecun" else 2
    if law == "normal":
        return _draw(name, law, 0, gain * math.sqrt(numerator / fan), shape, dtype, device, seed)
    bound = gain * math.sqrt(3 * numerator / fan)
    return _draw(name, law, -bound, bound, shape, dtype, device, seed)


def he_normal(shape: Any, dtype: Any = None, device: Any = None, seed: int = 0) -> Tensor:
    """`randn` with variance 2 / shape[-2]."""
    return _weights("he_normal", shape, dtype, 1, device, seed)


def he_uniform(shape: Any, dtype: Any = None, device: Any = None, seed: int = 0) -> Tensor:
    """`rand` around zero, with variance 2 / shape[-2]."""
    return _weights("he_uniform", shape, dtype, 1, device, seed)


def lecun_normal(shape: Any, dtype: Any = None, device: Any = None, seed: int = 0) -> Tensor:
    """`randn` with variance 1 / shape[-2]."""
    return _weights("lecun_normal", shape, dtype, 1, device, seed)


def lecun_uniform(shape: Any, dtype: Any = None, device: Any = None, seed: int = 0) -> Tensor:
    """`rand` around zero, with variance 1 / shape[-2]."""
    return _weights("lecun_uniform", shape, dtype, 1, device, seed)


def xavier_normal(
    shape: Any, dtype: Any = None, gain: float = 1.0, device: Any = None, seed: int = 0
) -> Tensor:
    """`randn` with variance 2 gain² / (shape[-2] + shape[-1])."""
    return _weights("xavier_normal", shape, dtype, gain, device, seed)


def xavier_uniform(
    shape: Any, dtype: Any = None, gain: float = 1.0, device: Any = None, seed: int = 0
) -> Tensor:
    """`rand` around zero, with variance 2 gain² / (shape[-2] + shape[-1])."""
    return _weights("xavier_uniform", shape, dtype, gain, device, seed)


glorot_normal, glorot_uniform = xavier_normal, xavier_uniform
