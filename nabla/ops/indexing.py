"""Reading parts of a tensor."""

from __future__ import annotations

import operator
from typing import Any

from .. import primitives as p
from .handle import unwrap, wrap
from .tensor import Tensor


def get(x: Tensor, key: Any) -> Tensor:
    """x[key], for integers and slices."""
    value, items = unwrap(x), key if type(key) is tuple else (key,)
    if len(items) > len(value.shape):
        raise IndexError(f"{len(items)} indices are too many for the shape {value.shape}")
    shape = []
    for axis, (item, size) in enumerate(zip(items, value.shape)):
        if type(item) is slice:
            picked = range(size)[item]
            shape.append(len(picked))
        else:
            if not -size <= (i := operator.index(item)) < size:
                raise IndexError(f"index {i} is out of range for axis {axis} of size {size}")
            picked = range(i % size, i % size + 1)
        value = p.slice_axis(value, axis, min(picked, default=0), len(picked), abs(picked.step))
        value = p.flip(value, axes=(axis,)) if picked.step < 0 else value
    return wrap(p.reshaped(value, (*shape, *value.shape[len(items) :])))
