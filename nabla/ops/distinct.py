"""The distinct elements of a tensor."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..tensors import handle as h
from ..tensors.handle import ArrayLike, as_axis, as_shape, tensor_of, unwrap, wrap
from ..tensors.tensor import Tensor
from . import elementwise as e
from .creation import full, iota
from .indexing.gathering import flatnonzero, segment_sum, take
from .indexing.keys import shape_deciding
from .shaping import concatenate, moveaxis, unstack
from .sorting import lexsort


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _unique(name: str, x: ArrayLike, axis: int | None = None, equal_nan: bool = False) -> UniqueAll:
    value = unwrap(x)
    axis = None if axis is None else as_axis(name, axis, len(value.shape))
    host = h.printable(shape_deciding(name, value))
    _, first, inverse, counts = np.unique(host, True, True, True, axis, equal_nan=equal_nan)
    return UniqueAll(take(wrap(value), first, axis), Tensor(first), Tensor(inverse), Tensor(counts))


def _sized(x: Tensor, axis: int | None, equal_nan: bool, size: Any, fill_value: Any) -> UniqueAll:
    """`_unique` by sorting, cut or filled up to a size, so that no shape depends on the values."""
    (size,) = as_shape("unique", [size])
    items = x.ravel() if axis is None else moveaxis(x, as_axis("unique", axis, x.ndim), 0)
    if (n := items._shape[0]) == 0 or 0 in items._shape:
        raise ValueError(f"unique: with a size it needs some element, but got shape {x.shape}")
    rows = items.reshape(n, math.prod(items._shape[1:]))
    order = lexsort(unstack(rows, 1)[::-1])
    before, after = rows[order[:-1]], rows[order[1:]]
    same = (before == after) | (e.isnan(before) & e.isnan(after) & equal_nan)
    starts = concatenate([full((1,), True), ~same.all(1)])
    groups, first = starts.cumsum() - 1, order[flatnonzero(starts, size=size)]
    values = items[first]
    if fill_value is not None:
        used = (iota(size) <= groups[-1]).reshape(size, *[1] * (items.ndim - 1))
        values = e.where(used, values, Tensor(fill_value, x.dtype))
    inverse = full((n,), 0).at[order].set(groups)
    counts = segment_sum(full((n,), 1), groups, size, mode="drop")
    if axis is None:
        return UniqueAll(values, first, inverse.reshape(x._shape), counts)
    return UniqueAll(moveaxis(values, 0, axis), first, inverse, counts)


def unique(
    x: ArrayLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: Any = None,
    fill_value: ArrayLike = None,
) -> Any:
    """The distinct elements, sorted; and on request where and how often they occur.

    When traced it needs `size`: the result is cut to that length, or filled up with `fill_value`,
    by default the smallest element.
    """
    if size is not None:
        values, *extras = _sized(tensor_of(x), axis, equal_nan, size, fill_value)
    elif fill_value is not None:
        raise ValueError("unique: a fill_value needs a size to fill up to")
    else:
        values, *extras = _unique("unique", x, axis, equal_nan)
    asked = [v for v, flag in zip(extras, [return_index, return_inverse, return_counts]) if flag]
    return (values, *asked) if asked else values


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """The distinct elements, their first places, each element's place among them, and counts."""
    return _unique("unique_all", x)


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """The distinct elements, and how often each occurs."""
    return UniqueCounts(*_unique("unique_counts", x)[::3])


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """The distinct elements, and each element's place among them."""
    return UniqueInverse(*_unique("unique_inverse", x)[::2])


def unique_values(x: ArrayLike, /) -> Tensor:
    """The distinct elements, sorted. Each NaN counts as a distinct one."""
    return _unique("unique_values", x).values
