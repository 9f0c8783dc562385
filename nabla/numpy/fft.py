"""Fourier transforms with NumPy's names, on SciPy's FFT and under every transform.

Single precision stays single. `n` or `s` crops the signal or pads it with zeros. `norm` says which
direction is divided by the number of points: "backward" (the default), "forward", or "ortho" for
its root in both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import primitives as p
from ..ir import Raw
from ..ir.types import FLOATS, INEXACT, complex_dtype, real_dtype
from ..ops.complex import conj
from ..ops.creation import arange
from ..ops.elementwise import operands, where
from ..ops.repeating import roll
from ..primitives.rules import replaced
from ..tensors.dtypes import DType, dtype_or_default
from ..tensors.handle import ArrayLike, as_axes, as_size, tensor_of, wrap
from ..tensors.tensor import Tensor

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Ints = Sequence[int] | None
_HALVES = {None: 0, "backward": 0, "ortho": 1, "forward": 2}  # of the power of 1 / n, forwards


def _resized(x: Raw, axis: int, size: Any) -> Raw:
    if size == x.shape[axis]:
        return x
    if size < x.shape[axis]:
        return p.slice_axis(x, axis, 0, size)
    rank = len(x.shape)
    return p.pad(x, start=(0,) * rank, shape=replaced(x.shape, axis, size), step=(1,) * rank)


def _transform(name: str, kind: str, a: ArrayLike, s: Any, axes: Any, norm: str | None) -> Tensor:
    """`kind` is "fft", "ifft", "rfft" or "irfft". Which way `norm` counts goes by the name."""
    (x,) = operands(name, FLOATS if kind == "rfft" else INEXACT, a)
    if norm not in _HALVES:
        raise ValueError(f'{name}: norm must be "backward", "ortho" or "forward", not {norm!r}')
    axes = as_axes(
        name, range(-len(s), 0) if axes is None and s is not None else axes, len(x.shape)
    )
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{name}: s={tuple(s)} must have one size for each of the axes {axes}")
    dtype = complex_dtype(x.dtype)
    if not axes:
        if "r" in kind:
            raise ValueError(f"{name}: needs an axis to transform, but got none of shape {x.shape}")
        return wrap(p.as_dtype(x, dtype))
    given, sizes = s or [None] * len(axes), [x.shape[axis] for axis in axes]
    if kind == "irfft" and given[-1] is None:
        sizes[-1] = 2 * (sizes[-1] - 1)
    for i, n in enumerate(given):
        if n is not None and ((n := as_size(name, n)) != -1 or name[-1] == "t"):
            sizes[i] = n  # to the functions of several axes, -1 means the whole axis
    if any(n < 1 for n in sizes):
        raise ValueError(f"{name}: needs at least one point along each axis, not {tuple(sizes)}")
    if "r" in kind:  # no symbolic size says n // 2 + 1
        length = int(sizes[-1])
        sizes[-1] = length // 2 + 1 if kind == "irfft" else length
        int(x.shape[axes[-1]])
    for axis, size in zip(axes, sizes):
        x = _resized(x, axis, size)
    x = p.as_dtype(x, real_dtype(dtype) if kind == "rfft" else dtype)
    options = {"axes": axes, "halves": 2 - _HALVES[norm] if name[0] == "i" else _HALVES[norm]}
    if kind == "irfft":
        return wrap(p.fft.irfft(x, length=length, **options))
    if kind == "rfft":
        return wrap(p.fft.rfft(x, **options))
    return wrap(p.fft.fft(x, inverse=kind == "ifft", **options))


def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """out[k] = Σ_j a[j] exp(-2πi jk / n), along one axis."""
    return _transform("fft", "fft", a, [n], [axis], norm)


def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `fft`."""
    return _transform("ifft", "ifft", a, [n], [axis], norm)


def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """`fft` of a real signal, at the n // 2 + 1 frequencies from zero up."""
    return _transform("rfft", "rfft", a, [n], [axis], norm)


def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`. A signal of odd length needs its `n`."""
    return _transform("irfft", "irfft", a, [n], [axis], norm)


def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The real `fft` of a Hermitian signal, given its first half."""
    return _transform("hfft", "irfft", conj(a), [n], [axis], norm)


def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `hfft`."""
    return conj(_transform("ihfft", "rfft", a, [n], [axis], norm))


def fftn(a: ArrayLike, s: Ints = None, axes: Ints = None, norm: str | None = None) -> Tensor:
    """`fft` along several axes: by default the last `len(s)`, or else all."""
    return _transform("fftn", "fft", a, s, axes, norm)


def ifftn(a: ArrayLike, s: Ints = None, axes: Ints = None, norm: str | None = None) -> Tensor:
    """The inverse of `fftn`."""
    return _transform("ifftn", "ifft", a, s, axes, norm)


def rfftn(a: ArrayLike, s: Ints = None, axes: Ints = None, norm: str | None = None) -> Tensor:
    """`rfft` along the last of the axes, and `fft` along the others."""
    return _transform("rfftn", "rfft", a, s, axes, norm)


def irfftn(a: ArrayLike, s: Ints = None, axes: Ints = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`."""
    return _transform("irfftn", "irfft", a, s, axes, norm)


def fft2(a: ArrayLike, s: Ints = None, axes: Ints = (-2, -1), norm: str | None = None) -> Tensor:
    """`fftn`, by default along the last two axes."""
    return _transform("fft2", "fft", a, s, axes, norm)


def ifft2(a: ArrayLike, s: Ints = None, axes: Ints = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `fft2`."""
    return _transform("ifft2", "ifft", a, s, axes, norm)


def rfft2(a: ArrayLike, s: Ints = None, axes: Ints = (-2, -1), norm: str | None = None) -> Tensor:
    """`rfftn`, by default along the last two axes."""
    return _transform("rfft2", "rfft", a, s, axes, norm)


def irfft2(a: ArrayLike, s: Ints = None, axes: Ints = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `rfft2`."""
    return _transform("irfft2", "irfft", a, s, axes, norm)


def _frequencies(name: str, n: int, d: ArrayLike, dtype: Any, device: Any) -> Tensor:
    n, dtype = int(as_size(name, n)), dtype_or_default(dtype, name)
    if n < 1 or dtype not in INEXACT:
        raise ValueError(f"{name}: needs n >= 1 and a float dtype, but got {n} and {dtype}")
    k = arange(n if name == "fftfreq" else n // 2 + 1, device=device)
    k = where(2 * k < n, k, k - n) if name == "fftfreq" else k
    return (k.astype(DType.float32 if dtype.itemsize == 2 else dtype) / (n * d)).astype(dtype)


def fftfreq(n: int, d: ArrayLike = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequencies of `fft`, in cycles per unit, for n samples that lie `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, d: ArrayLike = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequencies of `rfft`."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(name: str, x: ArrayLike, axes: Any, sign: int) -> Tensor:
    x = tensor_of(x)
    axes = as_axes(name, axes, x.ndim)
    return roll(x, [sign * (int(x._shape[a]) // 2) for a in axes], axes) if axes else +x


def fftshift(x: ArrayLike, axes: int | Ints = None) -> Tensor:
    """Moves the zero frequency to the middle, by default of every axis."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: ArrayLike, axes: int | Ints = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
