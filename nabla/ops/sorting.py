"""Sorting, searching in sorted vectors, and what follows from them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import primitives as p
from ..ir import Raw
from ..ir.types import DTYPES, FLOATS, REALS, refuse_complex
from ..primitives.rules import without
from ..tensors.handle import (
    HOST,
    ArrayLike,
    as_axes,
    as_size,
    printable,
    require,
    tensor_of,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor
from . import elementwise as e
from . import reduction as r
from .indexing.gathering import gather_along
from .ranges import roomy
from .shaping import moveaxis, permuted


def _order(x: Raw, axis: int, descending: bool) -> Raw:
    if not descending:
        return p.argsort(x, axis=axis)
    backwards = p.flip(p.argsort(p.flip(x, axes=(axis,)), axis=axis), axes=(axis,))
    return unwrap((x.shape[axis] - 1) - wrap(backwards))  # so that ties keep their order


def argsort(
    x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool | None = True
) -> Tensor:
    """The indices that sort along an axis. Ties always keep their order, and NaN is largest."""
    return wrap(_order(*r.along("argsort", unwrap(x), axis), descending))


def sort(
    x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool | None = True
) -> Tensor:
    """The elements in order along an axis. NaN is largest; complex ones go by real part first."""
    value, axis = r.along("sort", unwrap(x), axis)
    return wrap(gather_along(value, _order(value, axis, descending), axis))


def lexsort(keys: Any, axis: int = -1) -> Tensor:
    """The indices that sort by the last key, with ties broken by the one before, and so on."""
    columns = [unwrap(key) for key in keys]
    if len(shapes := {key.shape for key in columns}) != 1:
        raise ValueError(f"lexsort: needs keys of one shape, but got the shapes {[*shapes]}")
    first, axis = r.along("lexsort", columns[0], axis)
    order = p.argsort(first, axis=axis)
    for key in columns[1:]:
        order = gather_along(order, p.argsort(gather_along(key, order, axis), axis=axis), axis)
    return wrap(order)


def top_k(x: ArrayLike, /, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The k largest elements along an axis, largest first, and their indices."""
    value, axis = r.along("top_k", unwrap(x), axis)
    refuse_complex("top_k", value.dtype)
    if not 0 <= (k := as_size("top_k", k)) <= value.shape[axis]:
        raise ValueError(f"top_k: cannot take {k} elements from axis {axis} of {value.shape}")
    index = p.slice_axis(_order(value, axis, True), axis, 0, k)
    return wrap(gather_along(value, index, axis)), wrap(index)


def _at(vector: Tensor, index: Tensor) -> Tensor:
    """vector[index], for indices that are known to be in range."""
    return wrap(p.gather(unwrap(vector), unwrap(index.reshape(index._size)))).reshape(index._shape)


def searchsorted(
    x: ArrayLike, values: ArrayLike, /, side: str = "left", sorter: ArrayLike = None
) -> Tensor:
    """Where each value would go in a sorted vector: before its equals, or after for "right"."""
    a, v = map(p.stop_gradient, e.operands("searchsorted", REALS, *roomy(x, values)))
    if len(a.shape) != 1 or side not in ("left", "right"):
        raise ValueError(
            f"searchsorted: takes a vector and 'left' or 'right', but got {a.shape} and {side!r}"
        )
    table, wanted = wrap(a) if sorter is None else wrap(a)[sorter], wrap(v)
    if type(a := unwrap(table)) in HOST and type(v) in HOST:
        return wrap(np.searchsorted(printable(a), printable(v), side))  # type: ignore
    size, count = int(table._size), wrap(p.full(v.shape, 0, np.dtype("int64")))
    for bit in reversed(range(size.bit_length())):
        ahead = count + 2**bit
        entry = _at(table, e.minimum(ahead, size) - 1)
        if side == "left":
            passed = (entry < wanted) | (e.isnan(wanted) & ~e.isnan(entry))
        else:
            passed = (entry <= wanted) | e.isnan(wanted)
        count = e.where(passed & (ahead <= size), ahead, count)
    return count


def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tensor:
    """The bin of each element, given edges that increase or decrease."""
    bins, side = tensor_of(bins), "left" if right else "right"
    rising = searchsorted(bins, x, side)
    if bins._size < 2:
        return rising
    return e.where(bins[0] <= bins[-1], rising, bins._size - searchsorted(bins[::-1], x, side))


def isin(x: ArrayLike, candidates: ArrayLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element is among the candidates."""
    x, table = map(wrap, e.operands("isin", DTYPES, *roomy(x, candidates)))
    if table._size == 0:
        return wrap(p.full(x._shape, invert, np.dtype(bool)))
    if x.dtype not in REALS:  # which `searchsorted` needs
        return r.any(x[..., None] == table.ravel(), -1) != invert
    table = sort(table, None)
    found = _at(table, e.minimum(searchsorted(table, x), table._size - 1)) == x
    return ~found if invert else found


def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike = None,
    right: ArrayLike = None,
    period: Any = None,
) -> Tensor:
    """Piecewise linear interpolation of the points (xp, fp), for xp that increase."""
    x, xp, fp = map(wrap, e.operands("interp", FLOATS, x, xp, fp))
    if xp.ndim != 1 or xp._shape != fp._shape or xp._size == 0:
        raise ValueError(f"interp: xp and fp must be vectors alike, not {xp.shape} and {fp.shape}")
    if period is not None:
        if left is not None or right is not None:
            raise ValueError("interp: with a period nothing is outside, so drop left and right")
        x, xp = x % abs(period), xp % abs(period)
        order = argsort(xp)[np.r_[-1, : xp._size, 0]]
        turns = np.r_[-1, [0] * xp._size, 1]
        xp, fp = xp[order] + tensor_of(turns).astype(xp.dtype) * abs(period), fp[order]
    high = e.minimum(e.maximum(searchsorted(xp, x, "right"), 1), xp._size - 1)
    low = e.relu(high - 1)
    x0, x1, f0, f1 = _at(xp, low), _at(xp, high), _at(fp, low), _at(fp, high)
    flat = x1 == x0
    out = e.where(flat, f1, f0 + (x - x0) / e.where(flat, 1, x1 - x0) * (f1 - f0))
    out = e.where(x < xp[0], fp[0] if left is None else left, out)
    return e.where(x > xp[-1], fp[-1] if right is None else right, out)


def _quantile(name: str, x: ArrayLike, q: Any, axis: Any, method: str, keepdims: bool) -> Tensor:
    x, dtype = r.accumulating(name, x)
    axes, q = as_axes(name, axis, x.ndim), wrap(unwrap(q, np.dtype("float64")))
    kept, n = without(range(x.ndim), axes), math.prod(x._shape[a] for a in axes)
    if n == 0:
        raise ValueError(f"{name}: the axes {axes} of shape {x.shape} are empty")
    message = f"{name}: q must lie between 0 and {100 if name == 'percentile' else 1}"
    require((q >= 0) & (q <= 1), message)
    lines = wrap(permuted(unwrap(x), kept + axes)).reshape(*(x._shape[a] for a in kept), n)
    ordered, position = moveaxis(sort(lines), -1, 0), q * (n - 1)
    methods = {
        "linear": position,
        "lower": e.floor(position),
        "higher": e.ceil(position),
        "nearest": e.rint(position),
        "midpoint": (e.floor(position) + e.ceil(position)) / 2,
    }
    if method not in methods:
        raise ValueError(f"{name}: method must be one of {[*methods]}, not {method!r}")
    position = methods[method]
    low, high = (ordered.at[f(position).astype(int)].get(mode="clip") for f in (e.floor, e.ceil))
    weight = (position - e.floor(position)).astype(x.dtype).reshape(q._shape + (1,) * len(kept))
    out = e.where(weight == 0, low, low * (1 - weight) + high * weight)
    out = e.where(e.isnan(ordered[-1]), math.nan, out).astype(dtype)
    shape = q._shape + tuple(1 if a in axes else size for a, size in enumerate(x._shape))
    return out.reshape(shape) if keepdims else out


def quantile(
    x: ArrayLike, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """The value below which a fraction q of the elements lie. The axes of q come first."""
    return _quantile("quantile", x, q, axis, method, keepdims)


def percentile(
    x: ArrayLike, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`quantile`, with q out of 100."""
    return _quantile("percentile", x, Tensor(q, "float64") / 100, axis, method, keepdims)


def median(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two."""
    return _quantile("median", x, 0.5, axis, "linear", keepdims)
