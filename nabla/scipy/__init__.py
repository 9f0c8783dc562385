"""SciPy's functions on Tensors, with the names and meanings of `jax.scipy`."""

# ruff: noqa: I001

from ..hints import hinting
from . import (
    fft, integrate, interpolate, linalg, ndimage, optimize, signal, sparse, special, stats,
)  # fmt: skip

__all__ = [
    "fft", "integrate", "interpolate", "linalg", "ndimage", "optimize", "signal", "sparse",
    "special", "stats",
]  # fmt: skip

hinting(__name__, *(f"{__name__}.{name}" for name in ("linalg", "signal", "special", "stats")))
