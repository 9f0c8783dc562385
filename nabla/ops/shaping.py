"""Functions that rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import primitives as p
from ..primitives.rules import without
from .handle import ArrayLike, as_axes, as_axis, as_shape, promote, unwrap, wrap
from .tensor import Tensor


def reshape(x: ArrayLike, /, shape: Any) -> Tensor:
    """The same elements, in row-major order, in a new shape; one size may be -1."""
    value, asked = unwrap(x), as_shape("reshape", shape, wildcard=True)
    size, known = math.prod(value.shape), math.prod(n for n in asked if n != -1)
    shape = tuple(size // known if n == -1 and known != 0 else n for n in asked)
    if asked.count(-1) > 1 or -1 in shape or math.prod(shape) != size:
        raise ValueError(f"reshape: cannot reshape {value.shape} to {asked}")
    return wrap(p.reshaped(value, shape))


def transpose(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Tensor:
    """Permutes the axes, by default into reverse order."""
    value = unwrap(x)
    rank = len(value.shape)
    order = tuple(range(rank))[::-1] if axes is None else as_axes("transpose", axes, rank)
    if len(order) != rank:
        raise ValueError(f"transpose: {axes} is no permutation of the axes of {value.shape}")
    return wrap(p.transpose(value, axes=order))


def concatenate(tensors: Sequence[ArrayLike], /, axis: int = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    if not (values := promote(*tensors)):
        raise ValueError("concatenate: there is nothing to join")
    axis = as_axis("concatenate", axis, len(values[0].shape))
    if len({(len(v.shape), without(v.shape, [axis])) for v in values}) > 1:
        shapes = [v.shape for v in values]
        raise ValueError(f"concatenate: the shapes {shapes} differ outside axis {axis}")
    return wrap(p.concatenate(*values, axis=axis))


def stack(tensors: Sequence[ArrayLike], /, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    values = promote(*tensors)
    if len({v.shape for v in values}) != 1:
        raise ValueError(f"stack: needs tensors of one shape, but got {[v.shape for v in values]}")
    shape = values[0].shape
    axis = as_axis("stack", axis, len(shape) + 1)
    shape = (*shape[:axis], 1, *shape[axis:])
    return wrap(p.concatenate(*(p.reshape(v, shape=shape) for v in values), axis=axis))
