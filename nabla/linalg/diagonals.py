"""Diagonals over the last two axes, where `nabla.numpy` takes the first two."""

from __future__ import annotations

from typing import Any

from ..ops import matrices
from ..tensors.handle import ArrayLike
from ..tensors.tensor import Tensor


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix; a positive `offset` is above the main one."""
    return matrices.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of a diagonal of each matrix."""
    return matrices.trace(x, offset, -2, -1, dtype=dtype)
