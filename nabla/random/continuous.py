"""Draws of floats. They are differentiable in their bounds."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from .. import primitives as p
from ..ir import Raw, Shape, is_float
from ..tensors.dtypes import DType, dtype_or_default
from ..tensors.handle import ArrayLike, as_shape, broadcast_raw, broadcast_shapes, unwrap, wrap
from ..tensors.tensor import Tensor
from .keys import as_key, random_bits


def float_dtype(name: str, dtype: Any) -> np.dtype:
    if not is_float(dtype := dtype_or_default(dtype, name)):
        raise TypeError(f"{name}: the dtype must be a float, but is {dtype}; see nb.random.randint")
    return dtype


def spread(name: str, shape: Any, *parameters: Raw) -> list[Raw]:
    """A distribution's parameters at the shape of the draw, which by default is their own."""
    shapes = [x.shape for x in parameters]
    shape = broadcast_shapes(name, *shapes) if shape is None else as_shape(name, shape)
    if broadcast_shapes(name, shape, *shapes) != shape:
        raise ValueError(f"{name}: parameters of shapes {shapes} do not fit the shape {shape}")
    return [broadcast_raw(x, shape) for x in parameters]


def unit_interval(key: Raw, shape: Shape, dtype: np.dtype) -> Raw:
    """Uniform on [0, 1): a random mantissa under the exponent of 1, less 1."""
    digits, unsigned = ml_dtypes.finfo(dtype).nmant, np.dtype(f"u{dtype.itemsize}")
    drawn = DType.uint8 if digits < 8 else unsigned
    bits = p.as_dtype(random_bits(key, shape, drawn), unsigned)
    mantissa = p.shift_right(bits, p.like(bits, 8 * drawn.itemsize - digits))
    one = np.ones((), dtype).view(unsigned)
    x = p.bitcast(p.or_(mantissa, p.like(bits, one)), dtype=dtype)
    return p.sub(x, p.like(x, 1))


def between(key: Raw, low: Raw, high: Raw) -> Raw:
    return p.add(p.mul(unit_interval(key, low.shape, low.dtype), p.sub(high, low)), low)


def _from_erf(u: Raw) -> Raw:
    return p.mul(p.like(u, math.sqrt(2)), p.erf_inv(u))


def standard_normal(key: Raw, shape: Shape, dtype: np.dtype) -> Raw:
    u = unit_interval(key, shape, dtype)
    above_minus_one = float(ml_dtypes.finfo(dtype).epsneg) - 1
    return _from_erf(p.add(p.add(u, u), p.like(u, above_minus_one)))


def standard_gumbel(key: Raw, shape: Shape, dtype: np.dtype) -> Raw:
    u = unit_interval(key, shape, dtype)
    u = p.add(u, p.like(u, ml_dtypes.finfo(dtype).tiny))
    return p.neg(p.log(p.neg(p.log(u))))


def uniform(
    key: ArrayLike,
    shape: Any = (),
    dtype: Any = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Tensor:
    """Uniform on [minval, maxval), in float32 by default."""
    key, dtype = as_key("uniform", key), float_dtype("uniform", dtype)
    if type(minval) is type(maxval) is float and (minval, maxval) == (0, 1):
        return wrap(unit_interval(key, as_shape("uniform", shape), dtype))
    bounds = spread("uniform", shape, unwrap(minval, dtype), unwrap(maxval, dtype))
    return wrap(between(key, *bounds))


def normal(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """Normal with mean 0 and variance 1, in float32 by default."""
    key, dtype = as_key("normal", key), float_dtype("normal", dtype)
    return wrap(standard_normal(key, as_shape("normal", shape), dtype))


def truncated_normal(
    key: ArrayLike, lower: ArrayLike, upper: ArrayLike, shape: Any = None, dtype: Any = None
) -> Tensor:
    """A standard normal, given that it lies strictly between `lower` and `upper`."""
    name = "truncated_normal"
    key, dtype = as_key(name, key), float_dtype(name, dtype)
    ends = [unwrap(lower, dtype), unwrap(upper, dtype)]
    masses = [p.erf(p.div(end, p.like(end, math.sqrt(2)))) for end in ends]
    inside = [
        p.nextafter(p.stop_gradient(end), p.like(end, towards))
        for end, towards in zip(ends, (math.inf, -math.inf))
    ]
    x = _from_erf(between(key, *spread(name, shape, *masses)))
    low, high = spread(name, shape, *inside)
    return wrap(p.minimum(p.maximum(x, low), high))


def gumbel(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """The standard Gumbel distribution, -log(-log(uniform))."""
    key, dtype = as_key("gumbel", key), float_dtype("gumbel", dtype)
    return wrap(standard_gumbel(key, as_shape("gumbel", shape), dtype))


def exponential(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """The exponential distribution with mean 1."""
    key, dtype = as_key("exponential", key), float_dtype("exponential", dtype)
    return wrap(p.neg(p.log1p(p.neg(unit_interval(key, as_shape("exponential", shape), dtype)))))
