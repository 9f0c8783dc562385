"""Reductions. `axis` is an int, a tuple of them, or None for all; `where` leaves elements out."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import primitives as p
from ..interpreters import summing
from ..interpreters.core import QUIET, Op
from ..ir import Raw
from ..ir.types import FLOATS, INEXACT, REALS, real_dtype, refuse_complex
from ..primitives.rules import without
from ..primitives.shape import accumulator
from ..tensors.dtypes import DType, as_dtype, inexact_dtype
from ..tensors.handle import (
    ArrayLike,
    as_axes,
    as_axis,
    as_shape,
    fitted,
    host_value,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor
from . import elementwise as e
from .squares import rescaled, squares, squares_fit

_HALVES = frozenset([DType.float16, DType.bfloat16])
_NATIVE = REALS - _HALVES  # NumPy's rules are ours for these
_NATIVE_FLOATS = _NATIVE & FLOATS


def _host_sum(x: np.ndarray, axis: Any, _: None, __: None, keepdims: bool) -> Raw:
    """As `np.add.reduce` is called."""
    by_pairs = axis is None and x.flags.forc and x.size <= summing.PAIRED
    if by_pairs or x.size <= summing.RUN or x.dtype not in FLOATS:
        return np.add.reduce(x, axis, keepdims=keepdims)  # type: ignore[call-overload]
    axes = tuple(sorted(as_axes("sum", axis, x.ndim)))
    out = summing.total(x, axes)
    return out.reshape([1 if a in axes else n for a, n in enumerate(x.shape)]) if keepdims else out


_TOTALS: dict[str, Any] = {
    "sum": (_host_sum, 0, p.reduce_sum, e.add),
    "prod": (np.multiply.reduce, 1, p.reduce_prod, e.multiply),
}


def _at_once(
    reduce: Callable[..., Raw], x: ArrayLike, axis: Any, keepdims: bool, dtypes: Any = _NATIVE
) -> Raw | None:
    """NumPy's answer, if nothing is tracing; None leaves the work, or the error, to our path."""
    value = host_value(x)
    if value is None or not value.size or not value.shape:
        return None
    try:
        if value.dtype in _HALVES:
            wide = QUIET.copy().run(reduce, value.astype(DType.float32), axis, None, None, keepdims)
            is_final = wide is None or wide.dtype == DType.bool
            return wide if is_final else QUIET.copy().run(wide.astype, value.dtype)
        if value.dtype not in dtypes:
            return None
        return QUIET.copy().run(reduce, value, axis, None, None, keepdims)
    except (TypeError, ValueError):
        return None


def _reduce(name: str, primitive: Op, x: Raw, axis: Any, keepdims: bool) -> Raw:
    axes = tuple(sorted(as_axes(name, axis, len(x.shape))))
    out = primitive(x, axes=axes) if axes else x
    if keepdims:
        return p.reshaped(out, [1 if a in axes else n for a, n in enumerate(x.shape)])
    return out


def widened(name: str, x: ArrayLike, dtype: Any = None) -> Raw:
    """The terms of a sum or product: in the dtype asked for, or else with integers in 64 bits."""
    if dtype is not None:
        if (dtype := as_dtype(dtype, name)) == DType.bool:
            raise TypeError(f"{name}: cannot accumulate in bool; use any or all")
        return unwrap(x, dtype)
    value = unwrap(x)
    if value.dtype in INEXACT:
        return value
    return p.as_dtype(value, DType.uint64 if value.dtype.kind == "u" else DType.int64)


def accumulating(
    name: str, x: ArrayLike, dtype: Any = None, allowed: Any = FLOATS
) -> tuple[Tensor, np.dtype]:
    """x as floats of at least 32 bits, and the dtype that the result should have."""
    value = unwrap(x)
    if value.dtype not in allowed:
        refuse_complex(name, value.dtype)
    if dtype is None:
        dtype = value.dtype if value.dtype in allowed else inexact_dtype()
    elif (dtype := as_dtype(dtype, name)) not in allowed:
        raise TypeError(f"{name}: dtype must be a float, not {dtype}")
    return wrap(p.as_dtype(value, accumulator(dtype))), dtype


def mask_for(name: str, x: Raw, where: ArrayLike) -> Tensor:
    return wrap(fitted(f"{name}: where", unwrap(where, DType.bool), as_shape(name, x.shape)))


def _filled(name: str, x: Raw, where: ArrayLike, fill: Any) -> Raw:
    if where is None:
        return x
    return unwrap(e.where(mask_for(name, x, where), wrap(x), wrap(unwrap(fill, x.dtype))))


def _total(
    name: str, x: ArrayLike, axis: Any, dtype: Any, keepdims: bool, initial: Any, where: Any
) -> Tensor:
    on_host, identity, primitive, combine = _TOTALS[name]
    if dtype is where is initial is None:
        if (out := _at_once(on_host, x, axis, keepdims)) is not None:
            return wrap(out)
    terms = _filled(name, widened(name, x, dtype), where, identity)
    total = wrap(_reduce(name, primitive, terms, axis, keepdims))
    return total if initial is None else combine(total, wrap(unwrap(initial, total.dtype)))


def sum(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = None,
) -> Tensor:
    """The sum. Integers and bools add up in 64 bits, and 16-bit floats in float32."""
    return _total("sum", x, axis, dtype, keepdims, initial, where)


def prod(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = None,
) -> Tensor:
    """The product. Its derivatives are right at zeros."""
    return _total("prod", x, axis, dtype, keepdims, initial, where)


def _count(name: str, x: Tensor, axis: Any, keepdims: bool, where: ArrayLike) -> Any:
    if where is None:
        return math.prod([x._shape[a] for a in as_axes(name, axis, x.ndim)])
    return sum(mask_for(name, x, where), axis, keepdims=keepdims)


def _host_mean(x: np.ndarray, *options: Any) -> Raw:
    total = _host_sum(x, *options)
    return total / (x.size // total.size)


def mean(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The arithmetic mean. Integers give float32."""
    if dtype is None and where is None:
        if (out := _at_once(_host_mean, x, axis, keepdims, _NATIVE_FLOATS)) is not None:
            return wrap(out)
    x, dtype = accumulating("mean", x, dtype, INEXACT)
    total = _reduce("mean", p.reduce_sum, _filled("mean", unwrap(x), where, 0), axis, keepdims)
    return (wrap(total) / _count("mean", x, axis, keepdims, where)).astype(dtype)


def _host_var(x: np.ndarray, axis: Any, *options: Any) -> Raw:
    return _host_mean(np.square(x - _host_mean(x, axis, None, None, True)), axis, *options)


def _host_std(x: np.ndarray, *options: Any) -> Raw:
    return np.sqrt(variance) if squares_fit(variance := _host_var(x, *options)) else None


def _deviations(
    name: str, x: Tensor, axis: Any, ddof: Any, correction: Any, keepdims: bool, where: ArrayLike
) -> tuple[Tensor, Any]:
    """The deviations from the mean, and what the sum of their squares is divided by."""
    if correction is not None and ddof != 0:
        raise ValueError(f"{name}: give ddof ({ddof}) or correction ({correction}), not both")
    count = _count(name, x, axis, keepdims, where)
    centred = x - mean(x, axis, keepdims=True, where=where)
    centred = centred if where is None else e.where(where, centred, 0)
    lost = ddof if correction is None else correction
    if type(lost) is int and lost == 0:
        return centred, count
    return centred, e.relu(wrap(unwrap(count, real_dtype(x.dtype))) - lost)


def var(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    correction: Any = None,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The sum of squared deviations from the mean, over n - ddof; `correction` is `ddof`."""
    if dtype is where is correction is None and type(ddof) is int and ddof == 0:
        if (out := _at_once(_host_var, x, axis, keepdims, _NATIVE_FLOATS)) is not None:
            return wrap(out)
    x, dtype = accumulating("var", x, dtype, INEXACT)
    centred, count = _deviations("var", x, axis, ddof, correction, keepdims, where)
    return (sum(squares(centred), axis, keepdims=keepdims) / count).astype(real_dtype(dtype))


def std(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    correction: Any = None,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The square root of `var`. Its gradient is 0 where all the elements are equal."""
    if dtype is where is correction is None and type(ddof) is int and ddof == 0:
        if (out := _at_once(_host_std, x, axis, keepdims, _NATIVE_FLOATS)) is not None:
            return wrap(out)
    x, dtype = accumulating("std", x, dtype, INEXACT)
    centred, count = _deviations("std", x, axis, ddof, correction, keepdims, where)
    axes = tuple(sorted(as_axes("std", axis, x.ndim)))
    _, total, scale = rescaled(unwrap(centred), axes)
    kept = [1 if a in axes else n for a, n in enumerate(x._shape)]
    variance = wrap(p.reshaped(total, kept) if keepdims else total) / count
    flat = variance == 0
    root = e.where(flat, 0, e.sqrt(e.where(flat, 1, variance)))
    return (root / wrap(p.reshaped(scale, root._shape))).astype(real_dtype(dtype))


def _extremum(name: str, x: ArrayLike, axis: Any, keepdims: bool, initial: Any, where: Any) -> Raw:
    primitive, combine = (p.reduce_max, e.maximum) if name == "max" else (p.reduce_min, e.minimum)
    value = unwrap(x)
    refuse_complex(name, value.dtype)
    axes = as_axes(name, axis, len(value.shape))
    if builtins.any(value.shape[a] == 0 for a in axes):
        if initial is None:
            raise ValueError(f"{name}: the axes {axes} of shape {value.shape} are empty")
        shape = [1 if a in axes else n for a, n in enumerate(value.shape)]
        kept = tuple(shape) if keepdims else without(shape, axes)
        return fitted(f"{name}: initial", unwrap(initial, value.dtype), kept)
    if where is not None and initial is None:
        raise ValueError(f"{name}: with where, give initial too, for when nothing is left")
    out = _reduce(name, primitive, _filled(name, value, where, initial), axes, keepdims)
    return out if initial is None else unwrap(combine(wrap(out), wrap(unwrap(initial, out.dtype))))


def max(
    x: ArrayLike,
    /,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = None,
) -> Tensor:
    """The largest element. Ties share the gradient equally."""
    out = _at_once(np.maximum.reduce, x, axis, keepdims) if initial is where is None else None
    return wrap(_extremum("max", x, axis, keepdims, initial, where) if out is None else out)


def min(
    x: ArrayLike,
    /,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = None,
) -> Tensor:
    """The smallest element. Ties share the gradient equally."""
    out = _at_once(np.minimum.reduce, x, axis, keepdims) if initial is where is None else None
    return wrap(_extremum("min", x, axis, keepdims, initial, where) if out is None else out)


def _any(name: str, truths: Raw, axis: Any, keepdims: bool, where: ArrayLike) -> Raw:
    ones = widened(name, wrap(_filled(name, truths, where, False)))
    return p.as_dtype(_reduce(name, p.reduce_sum, ones, axis, keepdims), DType.bool)


def any(
    x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False, where: ArrayLike = None
) -> Tensor:
    """Whether some element is not zero."""
    out = _at_once(np.logical_or.reduce, x, axis, keepdims) if where is None else None
    return wrap(_any("any", unwrap(x, DType.bool), axis, keepdims, where) if out is None else out)


def all(
    x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False, where: ArrayLike = None
) -> Tensor:
    """Whether no element is zero."""
    out = _at_once(np.logical_and.reduce, x, axis, keepdims) if where is None else None
    if out is None:
        out = p.not_(_any("all", p.not_(unwrap(x, DType.bool)), axis, keepdims, where))
    return wrap(out)


def count_nonzero(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    ones = p.as_dtype(unwrap(x, DType.bool), DType.int64)
    return wrap(_reduce("count_nonzero", p.reduce_sum, ones, axis, keepdims))


def along(name: str, x: Raw, axis: Any) -> tuple[Raw, int]:
    """The value and the one axis to work along; None means the flattened value's."""
    if axis is None:
        return p.reshaped(x, (math.prod(x.shape),)), 0
    return x, as_axis(name, axis, len(x.shape))


def _position(name: str, primitive: Op, x: ArrayLike, axis: Any, keepdims: bool) -> Tensor:
    host = host_value(x)
    if host is not None and host.size and host.dtype in _NATIVE:
        if axis is None or (type(axis) is int and -host.ndim <= axis < host.ndim):
            return wrap(getattr(host, name)(axis, keepdims=keepdims))
    whole = unwrap(x)
    refuse_complex(name, whole.dtype)
    value, k = along(name, whole, axis)
    if value.shape[k] == 0:
        raise ValueError(f"{name}: axis {axis} of shape {whole.shape} is empty")
    out = primitive(value, axis=k)
    kept = [1 if axis is None or a == k else n for a, n in enumerate(whole.shape)]
    return wrap(p.reshaped(out, kept) if keepdims else out)


def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, by default in the flattened tensor."""
    return _position("argmax", p.argmax, x, axis, keepdims)


def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, by default in the flattened tensor."""
    return _position("argmin", p.argmin, x, axis, keepdims)
