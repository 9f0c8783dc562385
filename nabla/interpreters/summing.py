"""Sums on the host that do not drift.

A running total drops more of each term as it grows: in float32, a million terms of 100.1 average
101.3. NumPy adds by pairs, which cures that, but only along the axis that is innermost in memory.
Here no total takes more than a few hundred terms before it becomes a term itself.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir.types import FLOATS, INEXACT, Axes, accumulator

RUN = 256  # so many terms may go into one running total
SHORT_PRODUCT = 2048  # and so many into an entry of a product, which BLAS spreads over a few
# Before 2.3, NumPy adds by pairs only within runs of 8192 terms, and then adds the runs in turn.
PAIRED = 8192 * RUN if np.lib.NumpyVersion(np.__version__) < "2.3.0" else math.inf
_BLOCK = 64
_WIDE_ROW = 512  # elements that repay a turn of NumPy's outer loop
_CACHED = 1 << 15  # elements


def total(x: np.ndarray, axes: Axes) -> Any:
    """The sum over increasing `axes`, in the accumulator's dtype."""
    dtype = accumulator(x.dtype)
    if x.size <= RUN or x.dtype not in INEXACT or math.prod([x.shape[a] for a in axes]) <= RUN:
        return np.add.reduce(x, axes, dtype)
    count = math.prod([x.shape[a] for a in axes])
    if x.flags.c_contiguous and math.prod(x.shape[axes[0] :]) == count <= PAIRED:
        return np.add.reduce(x, axes, dtype)  # innermost, and so by pairs
    for axis in sorted(axes, key=x.shape.__getitem__, reverse=True):
        x = _total_along(x, axis, dtype)
    return x.squeeze(axes)[()]


def _total_along(x: np.ndarray, axis: int, dtype: np.dtype) -> np.ndarray:
    """Keeps the axis. With 1000 rows: 15 sums of 64 rows, the last 40 rows, and then those 16."""
    lead, inner = (slice(None),) * axis, abs(x.strides[axis]) // x.itemsize
    while (n := x.shape[axis]) > RUN and not (inner == 1 and x.flags.forc and n <= PAIRED):
        count, left = divmod(n, _BLOCK)
        # Narrow rows are taken from far apart, so that NumPy sees a few long ones.
        split, summed = ((count, _BLOCK), 1) if inner >= _WIDE_ROW else ((_BLOCK, count), 0)
        blocks = x[(*lead, slice(n - left))].reshape(*x.shape[:axis], *split, *x.shape[axis + 1 :])
        sums = np.add.reduce(blocks, axis + summed, dtype)
        if left:
            rest = x[(*lead, slice(n - left, n))]
            sums[(*lead, slice(1))] += np.add.reduce(rest, axis, dtype, keepdims=True)
        x = sums
    return np.add.reduce(x, axis, dtype, keepdims=True)


def running_totals(x: np.ndarray, axis: int) -> np.ndarray:
    """Long ones are kept in float64, a cache's worth at a time, and rounded as they are stored.

    Read as complex numbers, the even and the odd terms run side by side, in half the time, which
    pays for the conversions. For a, b, c, d that gives a, b, a + c, b + d, and the sums of
    neighbours are the running totals.
    """
    n = x.shape[axis]
    if n > RUN and x.dtype == np.complex64:
        return np.cumsum(x, axis, np.complex128).astype(x.dtype)
    if n <= RUN or x.dtype not in FLOATS or x.dtype == np.float64:
        return np.cumsum(x, axis, accumulator(x.dtype)).astype(x.dtype, copy=False)
    moved = x.swapaxes(axis, -1)
    rows, width = moved.reshape(-1, n), min(n + n % 2, _CACHED)
    out, height = np.empty(rows.shape, x.dtype), _CACHED // width
    buffer = np.zeros((min(height, len(rows)), 2 + width))  # a pair for the totals so far
    for i, j in itertools.product(range(0, len(rows), height), range(0, n, width)):
        block = np.s_[i : i + height, j : j + width]
        terms = rows[block]
        count, end = len(terms), 2 + terms.shape[1]
        wide, pairs = buffer[:count], buffer[:count, : end + end % 2].view(np.complex128)
        wide[:, :2] = wide[:, -2:] if j else -0.0
        wide[:, 2:end] = terms
        pairs.cumsum(1, out=pairs)
        np.add(wide[:, 1 : end - 1], wide[:, 2:end], out=out[block])
    return out.reshape(moved.shape).swapaxes(axis, -1)


def add_at(out: np.ndarray, index: np.ndarray, terms: np.ndarray) -> None:
    """`np.add.at` for flat arrays. If terms crowd into some place, they are added in float64."""
    if out.dtype.char not in "fF" or not _is_crowded(index):
        return np.add.at(out, index, terms)
    used: Any = slice(None)
    if len(out) > 4 * index.size:  # so that the memory is in proportion to the terms
        used, index = np.unique(index, return_inverse=True)
    wide = out[used].astype(np.promote_types(out.dtype, np.float64))
    for i in range(0, index.size, _CACHED):
        np.add.at(wide, index[i : i + _CACHED], terms[i : i + _CACHED].astype(wide.dtype))
    out[used] = wide


def _is_crowded(index: np.ndarray) -> bool:
    """Whether some value occurs many more than RUN times, judged by a sample."""
    if index.size <= 4 * RUN:
        return False
    # Steps of a large prime keep to no row or column of the array that the index came from.
    sample = np.sort(index[np.arange(index.size // 64) * 2654435761 % index.size])
    return bool((sample[4:] == sample[:-4]).any())


def long_product(a: np.ndarray, b: np.ndarray, multiply: Callable[..., Any]) -> Any:
    """`multiply(a, b)` for stacks of matrices, with a long inner axis cut into pieces."""
    (m, depth), n = a.shape[-2:], b.shape[-1]
    # BLAS keeps many totals for two vectors, and sums large matrices in blocks of its own.
    is_thin = m * n > 1 and (min(m, n) == 1 or m * n <= 256)
    piece = SHORT_PRODUCT if is_thin else 16 * SHORT_PRODUCT
    count, left = divmod(depth, piece)
    if count < 2 or a.dtype not in INEXACT:
        return multiply(a, b)
    rows = a[..., left:].reshape(*a.shape[:-1], count, piece).swapaxes(-2, -3)
    columns = b[..., left:, :].reshape(*b.shape[:-2], count, piece, n)
    return total(multiply(rows, columns), (a.ndim - 2,)) + a[..., :left] @ b[..., :left, :]
