"""The matrices of `nabla.scipy.linalg` that are built to a pattern."""

from __future__ import annotations

from .. import numpy as xp
from ..tensors.handle import ArrayLike, promote, wrap
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point


@entry_point
def block_diag(*arrs: ArrayLike) -> Tensor:
    """The matrix with these along its diagonal. A vector is a row."""
    blocks = [xp.atleast_2d(wrap(x)) for x in promote(*arrs or [xp.zeros((1, 0))])]
    if any(x.ndim > 2 for x in blocks):
        raise ValueError(f"block_diag: expected matrices, but got {[x.shape for x in blocks]}")
    widths = [x._shape[1] for x in blocks]
    margins = [(sum(widths[:i]), sum(widths[i + 1 :])) for i in range(len(blocks))]
    return xp.concatenate([xp.pad(x, ((0, 0), pair)) for x, pair in zip(blocks, margins)])


def _joined(first: Tensor, second: Tensor) -> Tensor:
    batch = xp.broadcast_shapes(first._shape[:-1], second._shape[:-1])
    return xp.concatenate([xp.broadcast_to(x, (*batch, x._shape[-1])) for x in (first, second)], -1)


@entry_point
def toeplitz(c: ArrayLike, r: ArrayLike = None) -> Tensor:
    """The matrix with constant diagonals whose first column is `c`, and first row `r`.

    By default `r` is the conjugate of `c`.
    """
    c, r = xp.atleast_1d(c), xp.atleast_1d(xp.conj(c) if r is None else r)
    m, n = c._shape[-1], r._shape[-1]
    return _joined(c[..., ::-1], r[..., 1:])[..., m - 1 - xp.arange(m)[:, None] + xp.arange(n)]


@entry_point
def hankel(c: ArrayLike, r: ArrayLike = None) -> Tensor:
    """The matrix with constant antidiagonals whose first column is `c`, and last row `r` or 0."""
    c = xp.atleast_1d(c)
    r = xp.zeros_like(c) if r is None else xp.atleast_1d(r)
    return _joined(c, r[..., 1:])[..., xp.arange(c._shape[-1])[:, None] + xp.arange(r._shape[-1])]


@entry_point
def circulant(c: ArrayLike) -> Tensor:
    """The matrix whose columns are `c`, each rolled one further down."""
    c = xp.atleast_1d(c)
    return toeplitz(c, xp.roll(c[..., ::-1], 1, -1))


def hilbert(n: int) -> Tensor:
    """The n by n matrix of 1 / (i + j + 1)."""
    places = xp.arange(n) + xp.zeros(())
    return 1 / (places[:, None] + places + 1)
