"""Functions that make tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import primitives as p
from .dtypes import DType, as_dtype
from .handle import ArrayLike, as_shape, broadcast_raw, broadcast_shapes, is_tensor, unwrap, wrap
from .tensor import Tensor


def asarray(data: ArrayLike, dtype: Any = None) -> Tensor:
    """A tensor from numbers, lists or an array. Python floats give float32, and ints int64."""
    return wrap(unwrap(data, None if dtype is None else as_dtype(dtype)))


def from_dlpack(array: Any, *, copy: bool | None = None) -> Tensor:
    """A tensor from another library's array. With `copy=False` they share memory: do not write it."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(array).__name__} is not an array; use nb.asarray")
    if copy is not False or is_tensor(array):
        return asarray(array)
    shared = np.asarray(array) if isinstance(array, np.ndarray) else np.from_dlpack(array)
    return wrap(shared.astype(as_dtype(shared.dtype), copy=False))


def full(shape: Any, fill_value: ArrayLike, dtype: Any = None) -> Tensor:
    """A tensor that holds one value everywhere."""
    shape, value = as_shape("full", shape), unwrap(asarray(fill_value, dtype))
    if broadcast_shapes("full", shape, value.shape) != shape:
        raise ValueError(f"full: a value of shape {value.shape} cannot fill the shape {shape}")
    return wrap(broadcast_raw(value, shape))


def zeros(shape: Any, dtype: Any = DType.float32) -> Tensor:
    """A tensor of zeros."""
    return wrap(p.full(as_shape("zeros", shape), 0, as_dtype(dtype)))


def ones(shape: Any, dtype: Any = DType.float32) -> Tensor:
    """A tensor of ones."""
    return wrap(p.full(as_shape("ones", shape), 1, as_dtype(dtype)))
