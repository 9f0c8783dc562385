"""The steps that every normalization shares."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ops.elementwise import maximum, sqrt
from ..ops.special import constant
from ..tensors.handle import ArrayLike, as_axes, result_dtype
from ..tensors.tensor import Tensor
from .checks import per_feature


def excess(x: Tensor, axes: Any, where: ArrayLike = None) -> Tensor:
    """By what factor x must shrink so that its squares, and their derivatives, cannot overflow.

    It is exactly 1 up to 2³² in float32. Above, a variance is zero or dwarfs any `eps`, so
    normalizing the shrunken values gives the same result.
    """
    limit = 2.0 ** (np.finfo(x.dtype).maxexp // 4)
    peak = abs(constant(x)).max(axes, keepdims=True, initial=0, where=where)
    return maximum(peak * (1 / limit), 1)


def tamed(x: Tensor, axes: Any, where: ArrayLike = None) -> tuple[Tensor, Tensor]:
    """x without its `excess`, and what it was multiplied by."""
    scale = 1 / excess(x, axes, where)
    return x * scale, scale


def inverse_root(x: Tensor, axes: Any, eps: ArrayLike, where: ArrayLike = None) -> Tensor:
    return 1 / sqrt((x * x).mean(axes, keepdims=True, where=where) + eps)


def affine(
    name: str, y: Tensor, dtype: Any, weight: ArrayLike, bias: ArrayLike, axis: Any = -1
) -> Tensor:
    """y * weight + bias, rounded once, to the dtype that an input of `dtype` would have given."""
    given = [x for x in (weight, bias) if x is not None]
    axes = tuple([a - y.ndim for a in as_axes(name, axis, y.ndim)])
    y = y if weight is None else y * per_feature(name, "weight", weight, y, axes)
    y = y if bias is None else y + per_feature(name, "bias", bias, y, axes)
    return y.astype(result_dtype([np.empty(0, dtype), *given])) if dtype.itemsize == 2 else y
