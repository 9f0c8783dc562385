"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

from .. import primitives as p
from ..ir import Raw
from ..ir.types import real_dtype
from ..ops.elementwise import isnan, where
from ..ops.squares import as_unit, rescaled
from ..primitives import linalg as la
from ..primitives.rules import without
from ..primitives.shape import Axes
from ..tensors.handle import ArrayLike, as_axes, promote, scalar_kind, wide_raw, wrap
from ..tensors.tensor import Tensor
from .factorizations import svdvals
from .operands import as_matrices
from .solvers import inv


def _extreme(name: str, x: Raw, axes: Axes, largest: bool) -> Raw:
    if all(x.shape[a] != 0 for a in axes):
        return (p.reduce_max if largest else p.reduce_min)(x, axes=axes)
    if not largest:
        raise ValueError(f"{name}: a norm of negative order needs at least one element")
    return p.full(without(x.shape, axes), 0, x.dtype)


def _of_vectors(name: str, x: Raw, axes: Axes, order: Any) -> Raw:
    if order is not None and not scalar_kind(order):
        raise ValueError(f"{name}: the order of a vector's norm must be a number, not {order!r}")
    axes, order = tuple(sorted(axes)), 2.0 if order is None else float(order)
    if order == 2:
        _, total, scale = rescaled(x, axes)
        return p.div(la.root(total, order=2.0), scale)
    x = p.magnitude(x) if x.dtype.kind == "c" else x
    if order == 0:
        return p.reduce_sum(p.as_dtype(p.ne(x, p.like(x, 0)), x.dtype), axes=axes)
    if math.isinf(order):
        return _extreme(name, p.abs(x), axes, order > 0)
    if order == 1:
        return p.reduce_sum(p.abs(x), axes=axes)
    # In units of the element that counts most, no power overflows, and those that vanish may.
    sizes = p.abs(x)
    unit = as_unit(_extreme(name, sizes, axes, order > 0 or 0 in x.shape))
    powers = p.pow(p.div(sizes, p.unreduce(unit, x.shape, axes)), p.like(x, order))
    return p.mul(unit, la.root(p.reduce_sum(powers, axes=axes), order=order))


def _of_matrices(name: str, x: Raw, axes: Axes, order: Any) -> Raw:
    if order in (None, "fro"):
        return _of_vectors(name, x, axes, 2)
    last = len(x.shape) - 2
    x = p.transpose(x, axes=(*without(range(len(x.shape)), axes), *axes))
    if order in ("nuc", 2, -2):
        (sizes,) = la.svd(x, vectors="none")
    elif order in (1, -1, math.inf, -math.inf):
        sizes = p.reduce_sum(p.absolute(x), axes=(last if abs(order) == 1 else last + 1,))
    else:
        raise ValueError(
            f'{name}: a matrix has norms of order "fro", "nuc", ±1, ±2 and ±inf, not {order!r}; '
            "for a norm of its elements use vector_norm"
        )
    if order == "nuc":
        return p.reduce_sum(sizes, axes=(last,))
    return _extreme(name, sizes, (last,), order > 0)


def _norm(name: str, kind: Any, x: Raw, axes: Axes, order: Any, keepdims: bool) -> Tensor:
    out = p.as_dtype(kind(name, wide_raw(x), axes, order), real_dtype(x.dtype))
    kept = [1 if a in axes else n for a, n in enumerate(x.shape)]
    return wrap(p.reshaped(out, kept) if keepdims else out)


def vector_norm(x: ArrayLike, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    """sum(|x| ** ord) ** (1 / ord) over any axes; ±inf are the extremes, and 0 counts non-zeros."""
    (value,) = promote(x, inexact=True)
    axes = as_axes("vector_norm", axis, len(value.shape))
    return _norm("vector_norm", _of_vectors, value, axes, ord, keepdims)


def matrix_norm(x: ArrayLike, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """A norm over the last two axes, of order "fro", "nuc", ±1, ±2 or ±inf."""
    value = as_matrices("matrix_norm", x)
    axes = len(value.shape) - 2, len(value.shape) - 1
    return _norm("matrix_norm", _of_matrices, value, axes, ord, keepdims)


def norm(x: ArrayLike, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """A vector's norm over one axis or a matrix's over two; by default sqrt(sum(|x|²)) over all.

    At zero the gradient of that is zero, and its second derivative is NaN.
    """
    (value,) = promote(x, inexact=True)
    axes = as_axes("norm", axis, len(value.shape))
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError(
            f"norm: needs one or two axes, but got {axes} of shape {value.shape}; use vector_norm"
        )
    return _norm(
        "norm", _of_matrices if len(axes) == 2 else _of_vectors, value, axes, ord, keepdims
    )


def cond(x: ArrayLike, p: Any = None) -> Tensor:
    """The condition number: the norm of order `p`, by default 2, times that of the inverse.

    It is infinite for a singular matrix. Only the orders ±2 take one that is not square.
    """
    a = wrap(as_matrices("cond", x, square=p not in (None, 2, -2)))
    if 0 in a._shape[-2:]:
        raise ValueError(f"cond: a matrix of shape {a.shape} has no condition number")
    if p in (None, 2, -2):
        values = svdvals(a)
        out = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        out = matrix_norm(a, ord=p) * matrix_norm(inv(a), ord=p)
    return where(isnan(out) & ~isnan(a).any((-2, -1)), math.inf, out)
