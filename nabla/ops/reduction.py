"""Reductions. `axis` is an int, a tuple of them, or None for all axes."""

from __future__ import annotations

import builtins
import math
from typing import Any

from .. import primitives as p
from ..interpreters.core import Op
from ..ir import Raw, is_float
from ..primitives.shape import accumulator
from .dtypes import DType
from .handle import ArrayLike, as_axes, promote, unwrap, wrap
from .tensor import Tensor


def _reduce(name: str, primitive: Op, x: Raw, axis: Any, keepdims: bool) -> Raw:
    axes = tuple(sorted(as_axes(name, axis, len(x.shape))))
    if primitive in (p.reduce_max, p.reduce_min) and builtins.any(x.shape[a] == 0 for a in axes):
        raise ValueError(f"{name}: cannot reduce the empty axes {axes} of shape {x.shape}")
    out = primitive(x, axes=axes)
    return (
        p.reshaped(out, [1 if a in axes else n for a, n in enumerate(x.shape)]) if keepdims else out
    )


def _widened(x: Raw) -> Raw:
    if is_float(x.dtype):
        return x
    return p.as_dtype(x, DType.uint64 if x.dtype.kind == "u" else DType.int64)


def sum(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum. Integers and bools add up in 64 bits, and 16-bit floats in float32."""
    return wrap(_reduce("sum", p.reduce_sum, _widened(unwrap(x)), axis, keepdims))


def mean(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The arithmetic mean."""
    value = unwrap(x)
    value = value if is_float(value.dtype) else promote(x, inexact=True)[0]
    total = _reduce(
        "mean", p.reduce_sum, p.as_dtype(value, accumulator(value.dtype)), axis, keepdims
    )
    count = math.prod(value.shape[a] for a in as_axes("mean", axis, len(value.shape)))
    return wrap(
        p.as_dtype(p.div(total, p.leading(unwrap(count, total.dtype), total.shape)), value.dtype)
    )


def max(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The largest element. Ties share the gradient equally."""
    return wrap(_reduce("max", p.reduce_max, unwrap(x), axis, keepdims))


def min(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element. Ties share the gradient equally."""
    return wrap(_reduce("min", p.reduce_min, unwrap(x), axis, keepdims))


def any(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    count = _reduce("any", p.reduce_sum, _widened(unwrap(x, DType.bool)), axis, keepdims)
    return wrap(p.as_dtype(count, DType.bool))


def all(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return ~any(wrap(p.not_(unwrap(x, DType.bool))), axis, keepdims=keepdims)
