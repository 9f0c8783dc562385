"""The discrete cosine transform of type 2, and its inverse."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .. import numpy as xp
from ..ir.types import complex_dtype
from ..numpy import fft
from ..tensors.handle import ArrayLike, as_axes, as_axis, as_size, tensor_of
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from .operands import floats, one_of

__all__ = ["dct", "dctn", "idct", "idctn"]


def _transform(name: str, x: ArrayLike, type: int, n: Any, axis: int, norm: str | None) -> Tensor:
    one_of(name, "type", type, 2)
    one_of(name, "norm", norm, None, "backward", "ortho", "forward")
    (x,) = floats(name, x)
    x = xp.moveaxis(x, as_axis(name, axis, x.ndim), -1)
    if (n := int(as_size(name, x._shape[-1] if n is None else n))) < 1:
        raise ValueError(f"{name}: the transform needs at least one point, not {n}")
    x = xp.pad(x[..., :n], [(0, 0)] * (x.ndim - 1) + [(0, max(n - x.shape[-1], 0))])
    # The cosines are orthogonal, and these are their squared lengths.
    squares = xp.where(xp.arange(n) == 0, 2, 1).astype(xp.float64) * (n / 2)
    scale = squares**-0.5 if norm == "ortho" else 1 / n if norm == "forward" else 2
    # cos(π k (2j + 1) / 2n) is the real part of this turn, times a term of an FFT of length 2n.
    turn = xp.exp(xp.arange(n).astype(xp.float64) * (-0.5j * math.pi / n))
    if name == "dct":
        out = fft.rfft(x, 2 * n)[..., :n] * (turn * scale).astype(complex_dtype(x.dtype))
    else:
        weights = (turn / (scale * squares)).astype(complex_dtype(x.dtype))
        out = fft.fft(x * weights, 2 * n)[..., :n]
    return xp.moveaxis(xp.real(out).astype(x.dtype), -1, axis)


@entry_point
def dct(
    x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Tensor:
    """y[k] = 2 Σ x[j] cos(π k (2j + 1) / 2n), of x cut or padded to n; "ortho" keeps lengths."""
    return _transform("dct", x, type, n, axis, norm)


@entry_point
def idct(
    x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Tensor:
    """The inverse of `dct`."""
    return _transform("idct", x, type, n, axis, norm)


def _each_axis(
    one: Callable[..., Tensor], x: Any, type: int, s: Any, axes: Any, norm: Any
) -> Tensor:
    name, x = f"{one.__name__}n", tensor_of(x)
    axes = as_axes(name, range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{name}: s must have one size for each of the axes {axes}, but is {s}")
    for i, axis in enumerate(axes):
        x = one(x, type, None if s is None else s[i], axis, norm)
    return x


@entry_point
def dctn(x: ArrayLike, type: int = 2, s: Any = None, axes: Any = None, norm: Any = None) -> Tensor:
    """`dct` along each of the axes, at the sizes `s`."""
    return _each_axis(dct, x, type, s, axes, norm)


@entry_point
def idctn(x: ArrayLike, type: int = 2, s: Any = None, axes: Any = None, norm: Any = None) -> Tensor:
    """The inverse of `dctn`."""
    return _each_axis(idct, x, type, s, axes, norm)
