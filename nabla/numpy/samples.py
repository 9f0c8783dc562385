"""What is estimated from samples: histograms, slopes and polynomials."""

from __future__ import annotations

from typing import Any

from .. import linalg
from ..ir.types import FLOATS, INEXACT, INTEGERS
from ..ops import elementwise as e
from ..ops import reduction as r
from ..ops.complex import conj
from ..ops.creation import linspace
from ..ops.indexing.gathering import bincount
from ..ops.shaping import concatenate, moveaxis, ravel, stack
from ..ops.sorting import searchsorted
from ..ops.special import constant
from ..primitives import full
from ..tensors.dtypes import DType
from ..tensors.handle import (
    ArrayLike,
    as_axes,
    as_shape,
    require,
    same_shape,
    tensor_of,
    unwrap,
    wide,
    wrap,
)
from ..tensors.tensor import Tensor


def histogram(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: Any = None,
    *,  # NumPy and JAX have these two in opposite orders
    weights: ArrayLike = None,
    density: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """The count, or the sum of `weights`, in each bin; and the edges.

    `bins` is the edges, or a number of equal bins over `range`, by default that of the data. Only
    the last bin holds its right edge. With `density`, the result integrates to 1. Edges and sums
    have at least 32 bits.
    """
    x = wide(wrap(*e.operands("histogram", FLOATS, a)))
    if weights is not None and not same_shape(tensor_of(weights)._shape, x._shape):
        raise ValueError(f"histogram: weights {tensor_of(weights).shape} do not fit {x.shape}")
    if isinstance(bins, str):
        raise TypeError(f"histogram: bins must be a number or the edges, not the rule {bins!r}")
    if tensor_of(bins).ndim:
        edges = wrap(e.operands("histogram", FLOATS, bins, x)[0])
        if edges.ndim > 1 or edges._size < 2:
            raise ValueError(f"histogram: needs a vector of two edges or more, not {edges.shape}")
        require(edges[:-1] <= edges[1:], "histogram: the edges must increase")
    else:
        if (count := int(*as_shape("histogram", [bins]))) < 1:
            raise ValueError("histogram: needs at least one bin")
        ends = range if range is not None else (r.min(x), r.max(x)) if x._size else (0, 1)
        low, high = (Tensor(end, x.dtype) for end in ends)
        ok = e.isfinite(low) & e.isfinite(high) & (low <= high)
        require(ok, "histogram: the range, by default that of the data, must be finite and rise")
        margin = (low == high).astype(x.dtype) / 2
        edges = linspace(low - margin, high + margin, count + 1)
    x, count = ravel(x), edges._size - 1
    slots = e.where(x == edges[-1], count, searchsorted(edges, x, "right"))  # 0 is below them all
    weights = None if weights is None else wide(ravel(weights))
    totals = bincount(slots, weights, length=count + 1)[1:]
    return (totals / (edges[1:] - edges[:-1]) / totals.sum() if density else totals), edges


def _slopes(f: Tensor, spacing: Tensor, edge_order: int) -> Tensor:
    """Along the last axis: the slope of the parabola through each point and its neighbours."""
    if (n := f._shape[-1]) <= edge_order:
        raise ValueError(f"gradient: needs {edge_order + 1} points along an axis, but got {n}")
    if spacing.ndim and not same_shape(spacing._shape, (n,)):
        raise ValueError(f"gradient: coordinates of shape {spacing.shape} do not fit {n} points")
    gaps = (
        spacing[1:] - spacing[:-1] if spacing.ndim else spacing * wrap(full((n - 1,), 1, f.dtype))
    )
    chords = (f[..., 1:] - f[..., :-1]) / gaps
    before, after, spans = chords[..., :-1], chords[..., 1:], gaps[1:] + gaps[:-1]
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        bends = (after - before) / spans
        first, last = first - gaps[0] * bends[..., :1], last + gaps[-1] * bends[..., -1:]
    if spacing.ndim:
        inside = before * (gaps[1:] / spans) + after * (gaps[:-1] / spans)
    else:  # the point itself has no weight, so it may be NaN or huge
        inside = (f[..., 2:] - f[..., :-2]) / spans
    return concatenate([first, inside, last], -1)


def _near_zero(spacing: ArrayLike) -> ArrayLike:
    """Integer coordinates from the first one: times since 1970 would lose their gaps in float32."""
    if (x := tensor_of(spacing)).ndim != 1 or x.dtype not in INTEGERS:
        return spacing
    return (x := x.astype(DType.int64)) - x[:1]


def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Any = None, edge_order: int = 1) -> Any:
    """Central differences along each axis, in a tuple if there are several.

    Give one spacing, or for each axis a spacing or the coordinates. At the ends the differences
    are one-sided, of order `edge_order`.
    """
    f, *spacings = map(wrap, e.operands("gradient", INEXACT, f, *map(_near_zero, varargs or [1])))
    axes = as_axes("gradient", axis, f.ndim)
    if len(spacings) == 1 and not spacings[0].ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: got {len(spacings)} spacings for the axes {axes}")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order must be 1 or 2, not {edge_order!r}")
    outs = [
        moveaxis(_slopes(moveaxis(f, a, -1), h, edge_order), -1, a) for a, h in zip(axes, spacings)
    ]
    return outs[0] if len(outs) == 1 else tuple(outs)


def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: bool | str = False,
) -> Any:
    """The coefficients, highest power first, that minimise |w (polyval(c, x) - y)| for each column.

    `full` adds the residuals, rank, singular values and `rcond`. `cov` adds the coefficients'
    covariance, scaled by the residuals unless it is "unscaled". Those have at least 32 bits.
    """
    given = [*map(wrap, e.operands("polyfit", INEXACT, x, y, 1 if w is None else w))]
    (x, y, w), dtype = map(wide, given), given[0].dtype
    count = int(*as_shape("polyfit", [deg])) + 1
    if x.ndim != 1 or y.ndim > 2 or y._shape[:1] != x._shape or w._shape not in ((), x._shape):
        raise ValueError(
            f"polyfit: takes x and w of shape (n,) and y of shape (n,) or (n, k), but x is "
            f"{x.shape}, y {y.shape} and w {w.shape}"
        )
    powers = stack([w * x**k for k in reversed(range(count))], 1)
    sizes = constant(linalg.norm(powers, axis=0))  # columns of one size condition the problem
    sizes = e.where(sizes == 0, 1, sizes)
    powers, columns = powers / sizes, (slice(None), *[None] * (y.ndim - 1))
    rcond = linalg.operands.rounding(unwrap(powers)) if rcond is None else rcond
    c, residuals, rank, values = linalg.lstsq(powers, (w[columns] if w.ndim else w) * y, rcond)
    c = (c / sizes[columns]).astype(dtype)
    if full or not cov:
        return (c, residuals, rank, values, rcond) if full else c
    base = linalg.inv(conj(powers.T) @ powers) / (sizes[:, None] * sizes)
    base = base[..., None] if y.ndim == 2 else base
    if cov == "unscaled":
        return c, base
    if (spare := x._size - count) <= 0:
        raise ValueError(f"polyfit: the covariance needs more than {count} points, not {x._size}")
    return c, base * residuals / spare
