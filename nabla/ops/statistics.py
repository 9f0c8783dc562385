"""Running sums and products, differences, and statistics beyond the plain reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .. import primitives as p
from ..ir import Raw, is_inexact
from ..ir.types import ARITHMETIC, FLOATS, INEXACT, refuse_complex
from ..primitives.rules import replaced
from ..primitives.shape import accumulator
from ..tensors import handle as h
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_axis, as_shape, tensor_of, unwrap, wrap
from ..tensors.tensor import Tensor
from . import elementwise as e
from . import reduction as r
from .complex import conj, real
from .matrices import diagonal
from .shaping import atleast_2d, concatenate, moveaxis, squeeze, unstack
from .squares import rescaled


def cumsum(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running sums along an axis, by default of the flattened tensor."""
    value, axis = r.along("cumsum", r.widened("cumsum", x, dtype), axis)
    return wrap(p.cumsum(value, axis=axis, reverse=False))


def running(combine: Callable[[Raw, Raw], Raw], x: Raw, axis: int) -> Raw:
    """Each element combined with all before it, in steps that double how far back they reach."""
    n = int(x.shape[axis])
    for gap in (2**k for k in range(max(n - 1, 0).bit_length())):
        late = combine(*(p.slice_axis(x, axis, start, n - gap) for start in (0, gap)))
        x = p.concatenate(p.slice_axis(x, axis, 0, gap), late, axis=axis)
    return x


def cumprod(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running products. They are formed by doubling, so that no derivative divides by a zero."""
    value, axis = r.along("cumprod", r.widened("cumprod", x, dtype), axis)
    out = running(p.mul, h.wide_raw(value), axis)
    return wrap(p.as_dtype(out, value.dtype))


def _cumulative(name: str, x: ArrayLike, axis: Any, dtype: Any, include_initial: bool) -> Tensor:
    rank = tensor_of(x).ndim
    if axis is None and rank > 1:
        raise ValueError(f"{name}: needs an axis for the shape {tensor_of(x).shape}")
    axis, product = None if axis is None else as_axis(name, axis, rank), name == "cumulative_prod"
    out = (cumprod if product else cumsum)(x, axis, dtype)
    if not include_initial:
        return out
    first = p.full(replaced(out._shape, axis or 0, 1), int(product), out.dtype)
    return concatenate([wrap(first), out], axis or 0)


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """`cumsum`, which may start with the empty sum."""
    return _cumulative("cumulative_sum", x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """`cumprod`, which may start with the empty product."""
    return _cumulative("cumulative_prod", x, axis, dtype, include_initial)


def diff(
    x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Tensor:
    """The nth differences of neighbours along an axis."""
    x, (n,) = tensor_of(x), as_shape("diff", [n])
    axis = as_axis("diff", axis, x.ndim)
    if n and (prepend is not None or append is not None):
        edge, parts = (
            replaced(x._shape, axis, 1),
            [v for v in (prepend, x, append) if v is not None],
        )
        values: list[Raw] = [v if v.shape else h.broadcast_raw(v, edge) for v in h.promote(*parts)]
        x = concatenate([wrap(v) for v in values], axis)
    lead = (slice(None),) * axis
    for _ in range(n):
        late, early = x[(*lead, slice(1, None))], x[(*lead, slice(-1))]
        x = late != early if x.dtype == DType.bool else late - early
        if x._shape[axis] == 0:
            break
    return +x


def trapezoid(y: ArrayLike, /, x: ArrayLike = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral by the trapezoidal rule, over the points x or at a spacing of dx."""
    y = tensor_of(y)
    y = moveaxis(y, as_axis("trapezoid", axis, y.ndim), -1)
    if x is not None:
        if dx is not None and not (h.scalar_kind(dx) and dx == 1):
            raise ValueError("trapezoid: give the positions x or their spacing dx, not both")
        x = tensor_of(x)
        x = x if is_inexact(x.dtype) else x.astype(DType.int64)  # or a step down would wrap
        dx = diff(x if x.ndim == 1 else moveaxis(x, axis, -1))
    dtype = h.promote(y, dx, inexact=True)[0].dtype
    y = y.astype(accumulator(dtype))
    return (r.sum((y[..., 1:] + y[..., :-1]) * dx, -1) / 2).astype(dtype)


def polyval(coefficients: ArrayLike, x: ArrayLike, /) -> Tensor:
    """A polynomial at x by Horner's rule, with the highest power's coefficient first."""
    c, x = map(wrap, e.operands("polyval", ARITHMETIC, coefficients, x))
    out = wrap(p.full(x._shape, 0, x.dtype))
    for k, coefficient in enumerate(unstack(c)):
        out = (out * x if k else out) + coefficient
    return out


def ptp(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The largest element minus the smallest."""
    return r.max(x, axis, keepdims=keepdims) - r.min(x, axis, keepdims=keepdims)


def average(
    x: ArrayLike, /, axis: Any = None, weights: ArrayLike = None, *, keepdims: bool = False
) -> Tensor:
    """The weighted mean. The weights have the shape of x, or are a vector along the axis."""
    if weights is None:
        return r.mean(x, axis, keepdims=keepdims)
    x, w = map(wrap, e.operands("average", INEXACT, x, weights))
    axes = h.as_axes("average", axis, x.ndim)
    if not h.same_shape(w._shape, x._shape):
        if len(axes) != 1 or not h.same_shape(w._shape, (x._shape[axes[0]],)):
            raise ValueError(f"average: weights {w.shape} do not fit axis {axis} of {x.shape}")
        w = wrap(p.broadcast(unwrap(w), shape=x._shape, axes=axes))
    w = h.wide(w)
    total = r.sum(x.astype(w.dtype) * w, axes, keepdims=keepdims)
    return (total / r.sum(w, axes, keepdims=keepdims)).astype(x.dtype)


def _centred(name: str, x: ArrayLike, y: ArrayLike, rowvar: bool) -> tuple[Tensor, Any]:
    """A row for each variable, less its mean; and the dtype of the result."""
    parts = [r.accumulating(name, v, None, INEXACT) for v in ([x] if y is None else [x, y])]
    if any(v.ndim > 2 for v, _ in parts):
        raise ValueError(f"{name}: takes vectors or matrices, not {[v.shape for v, _ in parts]}")
    data = concatenate([atleast_2d(v if rowvar else v.T) for v, _ in parts])
    return data - r.mean(data, 1, keepdims=True), parts[0][1] if y is None else data.dtype


def cov(
    x: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Tensor:
    """The covariance matrix of variables that are rows, or without `rowvar` columns."""
    if bias and ddof:
        raise ValueError(f"cov: bias=True means ddof=0, but ddof is {ddof}")
    data, dtype = _centred("cov", x, y, rowvar)
    freedom = max(data._shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return squeeze(data @ conj(data.T) / freedom).astype(dtype)


def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True) -> Tensor:
    """Pearson's correlations of variables that are rows, or without `rowvar` columns."""
    data, dtype = _centred("corrcoef", x, y, rowvar)
    data = wrap(rescaled(unwrap(data), (1,))[0])
    if not (c := squeeze(data @ conj(data.T))).ndim:
        return (c / c).astype(dtype)
    spread = e.sqrt(real(diagonal(c)))
    out = c / spread[:, None] / spread
    return e.where(abs(out) > 1, e.sign(out), out).astype(dtype)


def nansum(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`sum`, leaving NaN out."""
    return r.sum(x, axis, keepdims=keepdims, where=~e.isnan(x))


def nanmean(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`mean`, leaving NaN out."""
    return r.mean(x, axis, keepdims=keepdims, where=~e.isnan(x))


def nanvar(x: ArrayLike, /, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Tensor:
    """`var`, leaving NaN out."""
    return r.var(x, axis, ddof=ddof, keepdims=keepdims, where=~e.isnan(x))


def nanstd(x: ArrayLike, /, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Tensor:
    """`std`, leaving NaN out."""
    return r.std(x, axis, ddof=ddof, keepdims=keepdims, where=~e.isnan(x))


def nanmax(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`max`, leaving NaN out unless there is nothing else."""
    if (x := tensor_of(x)).dtype not in FLOATS:
        return r.max(x, axis, keepdims=keepdims)
    largest = r.max(e.where(e.isnan(x), -math.inf, x), axis, keepdims=keepdims)
    return e.where(r.all(e.isnan(x), axis, keepdims=keepdims), math.nan, largest)


def nanmin(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`min`, leaving NaN out unless there is nothing else."""
    if (x := tensor_of(x)).dtype not in FLOATS:
        return r.min(x, axis, keepdims=keepdims)
    return -nanmax(-x, axis, keepdims=keepdims)


def _position_among_numbers(name: str, x: ArrayLike, axis: Any, keepdims: bool) -> Tensor:
    refuse_complex(name, (x := tensor_of(x)).dtype)
    best = (nanmax if name == "nanargmax" else nanmin)(x, axis, keepdims=True)
    found = r.argmax(x == best, axis, keepdims=keepdims)
    return e.where(e.isnan(best).reshape(found._shape), -1, found)


def nanargmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """`argmax`, leaving NaN out. As in JAX, it is -1 if there is nothing else."""
    return _position_among_numbers("nanargmax", x, axis, keepdims)


def nanargmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """`argmin`, leaving NaN out. As in JAX, it is -1 if there is nothing else."""
    return _position_among_numbers("nanargmin", x, axis, keepdims)
