"""Draws of floats. They are differentiable in their bounds.

A 16-bit uniform has 128 or 1,024 values, too few to reach a tail. So every other distribution is
drawn in float32, and then rounded.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from .. import primitives as p
from ..ir import Raw, Shape, is_float
from ..ir.types import COMPLEXES, real_dtype
from ..primitives.shape import accumulator
from ..tensors.dtypes import DType, dtype_or_default
from ..tensors.handle import (
    HOST,
    ArrayLike,
    as_shape,
    broadcast_raw,
    broadcast_shapes,
    require,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor
from .keys import as_key, bits_of, hashed_positions, split
from .tails import START, with_tails


def float_dtype(name: str, dtype: Any) -> np.dtype:
    if not is_float(dtype := dtype_or_default(dtype, name)):
        other = "normal" if dtype in COMPLEXES else "randint"
        raise TypeError(f"{name}: the dtype must be a float, but is {dtype}; see nb.random.{other}")
    return dtype


def spread(name: str, shape: Any, *parameters: Raw) -> list[Raw]:
    """A distribution's parameters at the shape of the draw, which by default is their own."""
    shapes = [x.shape for x in parameters]
    shape = broadcast_shapes(name, *shapes) if shape is None else as_shape(name, shape)
    if broadcast_shapes(name, shape, *shapes) != shape:
        raise ValueError(f"{name}: parameters of shapes {shapes} do not fit the shape {shape}")
    return [broadcast_raw(x, shape) for x in parameters]


def unit_interval(key: Raw, shape: Shape, dtype: np.dtype) -> Raw:
    return fraction_of(hashed_positions(key, shape), dtype)


def fraction_of(words: list[Raw], dtype: np.dtype) -> Raw:
    """Uniform on [0, 1): a random mantissa under the exponent of 1, less 1."""
    digits, unsigned = ml_dtypes.finfo(dtype).nmant, np.dtype(f"u{dtype.itemsize}")
    drawn = DType.uint8 if digits < 8 else unsigned
    bits = p.as_dtype(bits_of(words, drawn), unsigned)
    mantissa = p.shift_right(bits, p.like(bits, 8 * drawn.itemsize - digits))
    one = np.ones((), dtype).view(unsigned)
    x = p.bitcast(p.or_(mantissa, p.like(bits, one)), dtype=dtype)
    return p.sub(x, p.like(x, 1))


def between(
    name: str, key: Raw, shape: Any, dtype: np.dtype, low: ArrayLike, high: ArrayLike
) -> Raw:
    """Uniform on [low, high)."""
    if type(low) is type(high) is float and (low, high) == (0, 1):
        return unit_interval(key, as_shape(name, () if shape is None else shape), dtype)
    largest = float(ml_dtypes.finfo(dtype).max)
    modest = all(type(end) in (int, float) and abs(end) < largest / 2 for end in (low, high))
    low, high = spread(name, shape, unwrap(low, dtype), unwrap(high, dtype))
    u = unit_interval(key, low.shape, dtype)
    if modest:
        x = p.add(p.mul(u, p.sub(high, low)), low)
    else:  # at half the scale where the width overflows, as from -60000 to 60000 in float16
        fits = p.le(p.abs(p.sub(high, low)), p.like(u, largest))
        scale = p.select(fits, p.like(u, 1), p.like(u, 0.5))
        a, b = p.mul(low, scale), p.mul(high, scale)
        x = p.div(p.add(p.mul(u, p.sub(b, a)), a), scale)
    # Rounding gives each end half of a share. `high` is excluded, so `low` takes both halves.
    return p.select(p.eq(x, high), low, x)


def _from_erf(u: Raw) -> Raw:
    return p.mul(p.like(u, math.sqrt(2)), p.erf_inv(u))


def standard_normal(key: Raw, shape: Shape, dtype: np.dtype) -> Raw:
    u = unit_interval(key, shape, accumulator(dtype))
    above_minus_one = float(np.finfo(u.dtype).epsneg) - 1
    return p.as_dtype(_from_erf(p.add(p.add(u, u), p.like(u, above_minus_one))), dtype)


def standard_gumbel(key: Raw, shape: Shape, dtype: np.dtype) -> Raw:
    u = unit_interval(key, shape, accumulator(dtype))
    u = p.add(u, p.like(u, np.finfo(u.dtype).tiny))
    return p.as_dtype(p.neg(p.log(p.neg(p.log(u)))), dtype)


def uniform(
    key: ArrayLike,
    shape: Any = (),
    dtype: Any = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Tensor:
    """Uniform on [minval, maxval), in float32 by default."""
    key, dtype = as_key("uniform", key), float_dtype("uniform", dtype)
    return wrap(between("uniform", key, shape, dtype, minval, maxval))


def normal(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """Normal with mean 0 and variance 1, in float32 by default. Complex parts have 1/2 each."""
    if (dtype := dtype_or_default(dtype, "normal")) in COMPLEXES:
        parts = (normal(k, shape, real_dtype(dtype)) for k in split(wrap(as_key("normal", key))))
        return wrap(p.complex(*(unwrap(x / math.sqrt(2)) for x in parts)))
    key, dtype = as_key("normal", key), float_dtype("normal", dtype)
    return wrap(standard_normal(key, as_shape("normal", shape), dtype))


def _clipped(x: Raw, low: Raw, high: Raw) -> Raw:
    """A draw that is on a bound keeps its whole slope, which `maximum` would halve."""
    return p.select(p.lt(high, x), high, p.select(p.lt(x, low), low, x))


def truncated_normal(
    key: ArrayLike, lower: ArrayLike, upper: ArrayLike, shape: Any = None, dtype: Any = None
) -> Tensor:
    """A standard normal, given that it lies strictly between `lower` and `upper`."""
    name = "truncated_normal"
    key, dtype = as_key(name, key), float_dtype(name, dtype)
    a, b = ends = [unwrap(end, accumulator(dtype)) for end in (lower, upper)]
    masses = [p.erf(p.div(end, p.like(end, math.sqrt(2)))) for end in ends]
    low, high = spread(name, shape, *masses)
    u = unit_interval(key, low.shape, low.dtype)
    mass, edge = p.add(p.mul(u, p.sub(high, low)), low), 1 - float(np.finfo(u.dtype).epsneg)
    x = _from_erf(_clipped(mass, p.like(u, -edge), p.like(u, edge)))  # erf is 1 only at infinity
    known = type(a) in HOST and type(b) in HOST
    if not (known and np.all((a <= b) & (a < START) & (b > -START))):
        a, b = spread(name, shape, a, b)
        require(wrap(p.not_(p.lt(b, a))), f"{name}: lower must not be above upper")
        x = unwrap(with_tails(*map(wrap, (x, u, a, b, p.sub(high, low)))))
    # Each end steps towards the other, so that bounds which round to one value give that value.
    a, b = spread(name, None, *(p.as_dtype(p.stop_gradient(end), dtype) for end in ends))
    inside = spread(name, shape, p.nextafter(a, b), p.nextafter(b, a))
    return wrap(_clipped(p.as_dtype(x, dtype), *inside))


def gumbel(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """The standard Gumbel distribution, -log(-log(uniform))."""
    key, dtype = as_key("gumbel", key), float_dtype("gumbel", dtype)
    return wrap(standard_gumbel(key, as_shape("gumbel", shape), dtype))


def exponential(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """The exponential distribution with mean 1."""
    key, dtype = as_key("exponential", key), float_dtype("exponential", dtype)
    u = unit_interval(key, as_shape("exponential", shape), accumulator(dtype))
    return wrap(p.as_dtype(p.neg(p.log1p(p.neg(u))), dtype))
