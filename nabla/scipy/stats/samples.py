"""Statistics of samples."""

from __future__ import annotations

import math

from ... import numpy as xp
from ...tensors.dtypes import inexact_dtype
from ...tensors.handle import ArrayLike, tensor_of
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from ...transforms.vmap import vmap
from ..operands import floats, one_of


@entry_point
def rankdata(
    a: ArrayLike, method: str = "average", *, axis: int | None = None, nan_policy: str = "propagate"
) -> Tensor:
    """The rank of each element, from 1, as a float. `method` says what rank equal elements get.

    A NaN makes all the ranks beside it NaN, or with `nan_policy="omit"` only its own.
    """
    one_of("rankdata", "method", method, "average", "min", "max", "dense", "ordinal")
    one_of("rankdata", "nan_policy", nan_policy, "propagate", "omit")

    def ranks(x: Tensor) -> Tensor:
        if method == "ordinal":
            return xp.argsort(xp.argsort(x)) + 1
        ordered = xp.sort(x)
        if method == "dense":
            distinct = xp.cumsum(xp.concatenate([xp.ones(1, bool), ordered[1:] != ordered[:-1]]))
            return distinct[xp.argsort(xp.argsort(x))]
        low, high = xp.searchsorted(ordered, x) + 1, xp.searchsorted(ordered, x, "right")
        return low if method == "min" else high if method == "max" else low + high

    rows = xp.ravel(a) if axis is None else xp.moveaxis(tensor_of(a), axis, -1)
    flat = rows.reshape((math.prod(rows._shape[:-1]), rows._shape[-1]))
    out = vmap(ranks)(flat).reshape(rows._shape).astype(inexact_dtype())
    lost = xp.isnan(rows) if nan_policy == "omit" else xp.isnan(rows).any(-1, keepdims=True)
    out = xp.where(lost, math.nan, out / 2 if method == "average" else out)
    return out if axis is None else xp.moveaxis(out, -1, axis)


@entry_point
def sem(
    a: ArrayLike,
    axis: int | None = 0,
    ddof: int = 1,
    nan_policy: str = "propagate",
    *,
    keepdims: bool = False,
) -> Tensor:
    """The standard error of the mean. With `nan_policy="omit"` it leaves NaN out."""
    one_of("sem", "nan_policy", nan_policy, "propagate", "omit")
    (a,) = floats("sem", a)
    spread = (xp.nanvar if nan_policy == "omit" else xp.var)(a, axis, ddof=ddof, keepdims=keepdims)
    return xp.sqrt(spread / xp.sum(~xp.isnan(a), axis, keepdims=keepdims))
