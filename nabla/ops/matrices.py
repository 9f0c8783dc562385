"""Diagonals and triangles."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import primitives as p
from ..tensors.handle import ArrayLike, as_axes, as_shape, as_size, tensor_of, unwrap, wrap
from ..tensors.tensor import Tensor
from . import elementwise as e
from . import reduction
from .creation import tri
from .einsum import diagonal_of


def _diagonal(name: str, x: ArrayLike, offset: int, axis1: int, axis2: int) -> Tensor:
    if len((value := unwrap(x)).shape) < 2:
        raise ValueError(f"{name}: needs two axes or more, but got shape {value.shape}")
    first, second = as_axes(name, (axis1, axis2), len(value.shape))
    return wrap(diagonal_of(value, first, second, as_size(name, offset)))


def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements x[i, i + offset] of two axes, along a last axis."""
    return _diagonal("diagonal", x, offset, axis1, axis2)


def trace(
    x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Tensor:
    """The sum of a diagonal."""
    return reduction.sum(_diagonal("trace", x, offset, axis1, axis2), -1, dtype)


def diag(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Diagonal k of a matrix; or, given a vector, the matrix that has it there."""
    value, k = unwrap(x), as_size("diag", k)
    if len(value.shape) == 2:
        return _diagonal("diag", wrap(value), k, 0, 1)
    if len(value.shape) != 1:
        raise ValueError(f"diag: takes a vector or a matrix, but got shape {value.shape}")
    n = int(value.shape[0]) + abs(k)
    flat = p.pad(value, start=(k if k >= 0 else -k * n,), shape=(n * n,), step=(n + 1,))
    return wrap(p.reshape(flat, shape=(n, n)))


def _triangle(name: str, x: ArrayLike, k: Any) -> tuple[Tensor, Tensor, Tensor]:
    if (x := tensor_of(x)).ndim < 2:
        raise ValueError(f"{name}: needs two axes or more, but got shape {x.shape}")
    return tri(x._shape[-2], x._shape[-1], k, bool), x, wrap(p.full((), 0, x.dtype))


def tril(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Zeroes what lies above diagonal k of the last two axes."""
    return e.where(*_triangle("tril", x, k))


def triu(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Zeroes what lies below diagonal k of the last two axes."""
    below, x, zero = _triangle("triu", x, k - 1)
    return e.where(below, zero, x)


def tril_indices(n: int, /, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The rows and columns of the lower triangle of an n by m matrix."""
    n, m = map(int, as_shape("tril_indices", (n, n if m is None else m)))
    return tuple(map(Tensor, np.tril_indices(n, as_size("tril_indices", k), m)))


def triu_indices(n: int, /, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The rows and columns of the upper triangle of an n by m matrix."""
    n, m = map(int, as_shape("triu_indices", (n, n if m is None else m)))
    return tuple(map(Tensor, np.triu_indices(n, as_size("triu_indices", k), m)))


def diag_indices(n: int, /, ndim: int = 2) -> tuple[Tensor, ...]:
    """The indices of the main diagonal."""
    return tuple(wrap(p.iota(size=as_shape("diag_indices", n)[0])) for _ in range(ndim))
