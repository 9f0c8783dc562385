"""Python ints beyond the dtype of the tensor that they meet, as in `x < 300` on uint8.

The answer often fits although the int does not. Under `compile` the int may be known only at run
time, so nothing here branches on it: `n * fits` is n, or else 0, which every dtype holds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import primitives as p
from ..ir import Dim
from ..ir.types import INTEGERS
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, broadcast_raw, result_dtype, scalar_kind, unwrap, wrap
from ..tensors.number import Number, size_behind
from ..tensors.tensor import Tensor

Binary = Callable[[ArrayLike, ArrayLike], Tensor]
LIMITS = {dtype: range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) for dtype in INTEGERS}


def _doubtful(x: ArrayLike, y: ArrayLike) -> tuple[ArrayLike, Any, np.dtype] | None:
    """The array, the int and their dtype, if the operands are such and the int may not fit.

    A dynamic size comes back as an int64 tensor, since comparing it in Python would fix it.
    """
    array, n = (y, x) if scalar_kind(x) else (x, y)
    if scalar_kind(n) is not int or scalar_kind(array):
        return None
    if (dtype := result_dtype([array, n])) not in INTEGERS:
        return None
    if type(size_behind(n)) is Dim:
        return (array, wrap(unwrap(n)), dtype) if dtype.itemsize < 8 else None
    return (array, n, dtype) if type(n) is Number or int(n) not in LIMITS[dtype] else None


def roomy(x: ArrayLike, y: ArrayLike) -> list[ArrayLike]:
    """Operands that meet in int64 if need be, for a result that is a bool or an index."""
    if (found := _doubtful(x, y)) and found[2].itemsize < 8:
        return [wrap(unwrap(v, DType.int64)) for v in (x, y)]
    return [x, y]


def compared(
    relation: Callable[[Any, Any], Any], swapped: bool, function: Binary, x: ArrayLike, y: ArrayLike
) -> Tensor | None:
    """Every element stands to an int beyond its dtype as 0 does."""
    if type(x) is Tensor is type(y) and {x.dtype.kind, y.dtype.kind} == {"i", "u"}:
        if DType.uint64 in (x.dtype, y.dtype):  # they would meet in float64, which rounds both
            is_first = x.dtype.kind == "i"
            inside = unwrap(function(*(wrap(unwrap(v, DType.uint64)) for v in (x, y))))
            signed = broadcast_raw(unwrap(x if is_first else y), inside.shape)
            below = p.like(inside, relation(-1, 0) if is_first != swapped else relation(0, -1))
            return wrap(p.select(p.lt(signed, p.like(signed, 0)), below, inside))
    if not (found := _doubtful(x, y)):
        return None
    array, n, dtype = found
    fits = (n >= LIMITS[dtype][0]) & (n <= LIMITS[dtype][-1])
    held = wrap(unwrap(n * fits, dtype))
    inside = unwrap(function(array, held) if array is x else function(held, array))
    beyond = relation(0, n) if (array is x) != swapped else relation(n, 0)
    fits, beyond = (broadcast_raw(unwrap(v, DType.bool), inside.shape) for v in (fits, beyond))
    return wrap(p.select(fits, inside, beyond))


def saturated(larger: bool, function: Binary, x: ArrayLike, y: ArrayLike) -> Tensor | None:
    """`maximum` with an int below the dtype, or `minimum` with one above it, changes nothing."""
    if not (found := _doubtful(x, y)):
        return None
    array, n, dtype = found
    if type(n) is Tensor and larger:  # a size is never below a dtype
        return None
    limit = LIMITS[dtype][0 if larger else -1]
    counts = n >= limit if larger else n <= limit
    held = unwrap(n * counts, dtype)
    return function(array, wrap(p.select(unwrap(counts, DType.bool), held, unwrap(limit, dtype))))
