"""JAX's one function for all four Fourier transforms."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from ..numpy.fft import fftn, ifftn, irfftn, rfftn
from ..tensors.handle import ArrayLike
from ..tensors.tensor import Tensor


class FftType(enum.IntEnum):
    """Which transform `fft` makes."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def fft(x: ArrayLike, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Tensor:
    """`fftn`, `ifftn`, `rfftn` or `irfftn` along the last axes, for a signal of these lengths."""
    kind = FftType.__members__.get(fft_type.upper()) if isinstance(fft_type, str) else fft_type
    if not isinstance(kind, FftType):
        raise ValueError(f"fft: fft_type must be one of {[*FftType.__members__]}, not {fft_type!r}")
    return (fftn, ifftn, rfftn, irfftn)[kind](x, tuple(fft_lengths))
