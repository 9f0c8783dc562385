"""Convolution and correlation in any number of dimensions.

`mode` is "full", "same" (the middle, in the shape of the first input) or "valid" (where one input
lies wholly within the other). `precision` is a hint to XLA, and has no effect.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import numpy as xp
from .. import primitives as p
from ..numpy import fft
from ..tensors.handle import ArrayLike, as_axes, broadcast_shapes, unwrap, wrap
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from .operands import inexact, one_of

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve"]

Spans = dict[int, tuple[int, int]]  # for each axis, the start and the length within the full result


def _inputs(name: str, in1: ArrayLike, in2: ArrayLike, rank: int | None = None) -> list[Tensor]:
    x, y = inexact(name, in1, in2)
    if x.ndim != y.ndim or rank not in (None, x.ndim) or 0 in x._shape + y._shape:
        raise ValueError(
            f"{name}: the inputs must have {rank or 'equally many'} axes and not be empty, but "
            f"have shapes {x.shape} and {y.shape}"
        )
    return [x, y]


def _spans(name: str, x: Tensor, y: Tensor, mode: str, axes: Sequence[int]) -> Spans:
    one_of(name, "mode", mode, "full", "same", "valid")
    sizes = {a: (x.shape[a], y.shape[a]) for a in axes}
    if mode == "full":
        return {a: (0, m + n - 1) for a, (m, n) in sizes.items()}
    if mode == "same":
        return {a: ((n - 1) // 2, m) for a, (m, n) in sizes.items()}
    if any(m < n for m, n in sizes.values()) and any(m > n for m, n in sizes.values()):
        raise ValueError(
            f'{name}: for "valid", one input must be at least as large as the other on every axis, '
            f"but the shapes are {x.shape} and {y.shape}"
        )
    return {a: (min(m, n) - 1, abs(m - n) + 1) for a, (m, n) in sizes.items()}


def _cropped(full: Tensor, spans: Spans) -> Tensor:
    for axis, (start, length) in spans.items():
        full = wrap(p.slice_axis(unwrap(full), axis, start, length))
    return full


def _direct(x: Tensor, y: Tensor, spans: Spans) -> Tensor:
    """Windows of the larger input, times the smaller."""
    x, y = (x, y) if x._size >= y._size else (y, x)
    x = xp.pad(x, [(n - 1, n - 1) for n in y.shape])
    windows = unwrap(_cropped(x, {a: (i, n + y.shape[a] - 1) for a, (i, n) in spans.items()}))
    for axis in reversed(spans):
        windows = p.windows(windows, axis=axis, size=y.shape[axis], stride=1, dilation=1)
    return xp.tensordot(wrap(windows), xp.flip(y), ([2 * a + 1 for a in spans], list(spans)))


def _by_fft(x: Tensor, y: Tensor, spans: Spans) -> Tensor:
    from scipy.fft import next_fast_len  # takes longer than the rest of `import nabla`

    real, axes = xp.isrealobj(x), list(spans)
    forward, back = (fft.rfftn, fft.irfftn) if real else (fft.fftn, fft.ifftn)
    sizes = [next_fast_len(x.shape[a] + y.shape[a] - 1, real) for a in axes]
    full = back(forward(x, sizes, axes) * forward(y, sizes, axes), sizes, axes)
    return _cropped(full, spans).astype(x.dtype)


def _convolve(name: str, x: Tensor, y: Tensor, mode: str, method: str) -> Tensor:
    one_of(name, "method", method, "auto", "direct", "fft")
    return (_by_fft if method == "fft" else _direct)(x, y, _spans(name, x, y, mode, range(x.ndim)))


@entry_point
def convolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None
) -> Tensor:
    """The convolution over all the axes. The sum is direct, unless `method` is "fft"."""
    x, y = _inputs("convolve", in1, in2)
    return _convolve("convolve", x, y, mode, method)


@entry_point
def correlate(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None
) -> Tensor:
    """`convolve` with the second input reversed and conjugated."""
    x, y = _inputs("correlate", in1, in2)
    return _convolve("correlate", x, xp.conj(xp.flip(y)), mode, method)


def _images(name: str, in1: ArrayLike, in2: ArrayLike, boundary: str, fill: Any) -> list[Tensor]:
    if boundary != "fill" or fill != 0:
        raise ValueError(
            f'{name}: it fills with 0 only; extend the image with pad, and use "valid"'
        )
    return _inputs(name, in1, in2, 2)


@entry_point
def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Tensor:
    """`convolve` for two matrices."""
    x, y = _images("convolve2d", in1, in2, boundary, fillvalue)
    return _convolve("convolve2d", x, y, mode, "direct")


@entry_point
def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Tensor:
    """`correlate` for two matrices, but "same" starts one later if the second has an even size."""
    x, y = _images("correlate2d", in1, in2, boundary, fillvalue)
    return xp.flip(_convolve("correlate2d", xp.flip(x), xp.conj(y), mode, "direct"))


@entry_point
def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Any = None) -> Tensor:
    """The convolution over `axes`, or all; the other axes broadcast."""
    name = "fftconvolve"
    x, y = _inputs(name, in1, in2)
    axes = as_axes(name, axes, x.ndim)
    broadcast_shapes(
        name, *(tuple(n for a, n in enumerate(v._shape) if a not in axes) for v in (x, y))
    )
    return _by_fft(x, y, _spans(name, x, y, mode, axes))
