"""Sums of squares that would overflow or vanish, though their root fits."""

from __future__ import annotations

import functools

import numpy as np

from .. import primitives as p
from ..ir import Raw
from ..tensors.handle import HOST, unwrap, wrap
from ..tensors.tensor import Tensor


@functools.cache
def _least_square(dtype: np.dtype) -> float:
    return 2.0 ** (-0.7 * np.finfo(dtype).maxexp)


def squares_fit(total: np.ndarray) -> bool:
    return total.size == 0 or bool(
        _least_square(total.dtype) <= total.min() <= total.max() < np.inf
    )


def rescaled(x: Raw, axes: tuple[int, ...]) -> tuple[Raw, Raw, Raw]:
    """`x * scale`, the sum of its squares, and `scale`, a power of two that keeps that in range.

    In float32 the norm of [3e20, 4e20] fits, though its square does not. The scale is 1 unless the
    plain sum has failed, so it changes no other result.
    """
    fixed = p.stop_gradient(x)
    total = p.reduce_sum(p.squared_magnitude(fixed), axes=axes)
    if type(total) in HOST and squares_fit(np.asarray(total)):
        total = total if type(x) in HOST else p.reduce_sum(p.squared_magnitude(x), axes=axes)
        return x, total, p.like(total, 1)
    step = 2.0 ** int(0.55 * np.finfo(x.dtype).maxexp)
    is_small = p.lt(total, p.like(total, _least_square(x.dtype)))
    scale = p.select(p.eq(total, p.like(total, np.inf)), p.like(total, 1 / step), p.like(total, 1))
    scale = p.select(is_small, p.like(total, step), scale)
    x = p.scaled(x, p.unreduce(scale, x.shape, axes))
    return x, p.reduce_sum(p.squared_magnitude(x), axes=axes), scale


def as_unit(peak: Raw) -> Raw:
    """What to divide by before taking powers: this magnitude, or 1 if it is 0, infinite or NaN.

    The result is multiplied by it again, so it needs no slope.
    """
    peak = p.stop_gradient(peak)
    is_usable = p.and_(p.lt(p.like(peak, 0), peak), p.lt(peak, p.like(peak, np.inf)))
    return p.select(is_usable, peak, p.like(peak, 1))


def squares(x: Tensor) -> Tensor:
    """|x|²."""
    return wrap(p.squared_magnitude(unwrap(x))) if x.dtype.kind == "c" else x**2
