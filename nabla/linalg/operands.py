"""The checks that the functions of `nb.linalg` share."""

from __future__ import annotations

import ml_dtypes

from ..ir import Raw
from ..primitives.shape import accumulator
from ..tensors.handle import ArrayLike, promote


def as_matrices(name: str, a: ArrayLike, square: bool = False) -> Raw:
    """A raw stack of float matrices."""
    (value,) = promote(a, inexact=True)
    if len(value.shape) < 2 or (square and value.shape[-1] != value.shape[-2]):
        wanted = "(..., n, n)" if square else "(..., m, n)"
        raise ValueError(f"{name}: expected matrices of shape {wanted}, but got {value.shape}")
    return value


def rounding(a: Raw) -> float:
    """The fraction of the largest singular value below which another is rounding error."""
    return int(max(a.shape[-2:])) * float(ml_dtypes.finfo(accumulator(a.dtype)).eps)
