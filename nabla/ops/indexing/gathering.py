"""Functions of indices: taking, putting and counting, and those whose shape depends on values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ... import primitives as p
from ...ir import Raw
from ...ir.types import refuse_complex
from ...primitives.rules import replaced
from ...tensors import handle as h
from ...tensors.dtypes import DType, dtype_or_default, extremes
from ...tensors.handle import ArrayLike, as_axis, as_shape, require, tensor_of, unwrap, wrap
from ...tensors.tensor import Tensor
from .. import elementwise as e
from ..creation import full, iota
from ..reduction import along
from ..shaping import ravel, stack
from .keys import Selection, as_index, as_mode, in_range, missing, shape_deciding


def take(
    x: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    *,
    mode: str | None = None,
    fill_value: ArrayLike = None,
) -> Tensor:
    """x[:, ..., indices] along an axis. Out of range, `mode` may "raise", "clip", "wrap" or "fill".

    As in NumPy, "clip" takes a negative index to 0.
    """
    value, axis = along("take", unwrap(x), axis)
    index = wrap(as_index("take", indices))
    if mode == "wrap":
        index, mode = index % value.shape[axis], "clip"
    elif mode == "clip":
        index = e.relu(index)
    key = (*[slice(None)] * axis, index)
    return wrap(
        Selection("take", value.shape, key, as_mode("take", mode, fill_value)).read(
            value, fill_value
        )
    )


def _aligned(name: str, x: ArrayLike, indices: ArrayLike, axis: Any) -> tuple[Raw, Raw, int]:
    """The operand and the indices, broadcast together along all the other axes."""
    value, axis = along(name, unwrap(x), axis)
    index = as_index(name, indices)
    if len(index.shape) != len(value.shape):
        raise ValueError(f"{name}: indices {index.shape} need as many axes as {value.shape}")
    try:
        shape = h.broadcast_shapes(name, *(replaced(v.shape, axis, 1) for v in (value, index)))
    except ValueError:
        raise ValueError(
            f"{name}: indices {index.shape} do not fit {value.shape} outside axis {axis}"
        ) from None
    value, index = (
        h.broadcast_raw(v, replaced(shape, axis, v.shape[axis])) for v in (value, index)
    )
    return value, index, axis


def gather_along(x: Raw, index: Raw, axis: int) -> Raw:
    """`take_along_axis` for indices that are known to fit."""
    last = len(x.shape) - 1
    return p.move_axis(p.gather(*(p.move_axis(v, axis, last) for v in (x, index))), last, axis)


def take_along_axis(
    x: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    *,
    mode: str | None = None,
    fill_value: ArrayLike = None,
) -> Tensor:
    """Picks from each line along an axis by the matching line of indices, as from `argsort`."""
    name = "take_along_axis"
    value, index, axis = _aligned(name, x, indices, axis)
    index, valid = in_range(name, index, value.shape[axis], axis, as_mode(name, mode, fill_value))
    empty = value.shape[axis] == 0
    out = p.full(index.shape, 0, value.dtype) if empty else gather_along(value, index, axis)
    if valid is None:
        return wrap(out)
    fill = unwrap(missing(out.dtype) if fill_value is None else fill_value, out.dtype)
    return e.where(wrap(valid), wrap(out), wrap(fill))


def put_along_axis(
    x: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None,
    *,
    inplace: bool = True,
) -> Tensor | None:
    """Writes where `take_along_axis` reads: into x, or with `inplace=False` into the result."""
    name, shape = "put_along_axis", tensor_of(x)._shape
    if inplace and not h.is_tensor(x):
        raise TypeError(f"{name}: cannot change a {type(x).__name__}; pass inplace=False")
    value, index, axis = _aligned(name, x, indices, axis)
    if math.prod(value.shape) != math.prod(shape):
        raise ValueError(f"{name}: indices {index.shape} are too large for the shape {shape}")
    index, _ = in_range(name, index, value.shape[axis], axis, "raise")
    update, last = h.fitted(name, unwrap(values, value.dtype), index.shape), len(index.shape) - 1
    out = p.scatter(*(p.move_axis(v, axis, last) for v in (value, index, update)), op="set")
    out = p.reshaped(p.move_axis(out, last, axis), shape)
    return h.assign(x, out) if inplace else wrap(out)  # type: ignore[func-returns-value]


def one_hot(x: ArrayLike, /, num_classes: int, *, dtype: Any = None, axis: int = -1) -> Tensor:
    """Adds an axis with 1 at each index. As in JAX, an index outside it gives a row of zeros."""
    index = wrap(as_index("one_hot", x))
    hot = index[..., None] == iota(*as_shape("one_hot", [num_classes]))
    out = unwrap(hot, dtype_or_default(dtype, "one_hot"))
    return wrap(p.move_axis(out, index.ndim, as_axis("one_hot", axis, hot.ndim)))


def _segments(name: str, data: ArrayLike, ids: ArrayLike, count: Any, mode: Any, op: str) -> Tensor:
    value, index = unwrap(data), wrap(as_index(name, ids))
    if not h.same_shape(value.shape[: index.ndim], index._shape):
        raise ValueError(f"{name}: ids of shape {index.shape} do not lead the shape {value.shape}")
    if count is None:
        use = f"{name} without its number of segments"
        count = int(shape_deciding(use, unwrap(index)).max(initial=-1)) + 1
    shape = (*as_shape(name, [count]), *value.shape[index.ndim :])
    if op != "add":
        refuse_complex(name, value.dtype)
    start = 0 if op == "add" else extremes(value.dtype)[op == "min"]
    mode = as_mode(name, mode)
    # A negative id does not count from the end: it is out of range like any other.
    if mode == "raise":
        message = f"{name}: id {{}} is negative; to leave such rows out, pass mode='drop'"
        require(index >= 0, message, index, "IndexError")
    else:
        index = e.where(index < 0, 0 if mode == "clip" else shape[0], index)
    selection = Selection(name, shape, index, mode)
    return wrap(selection.write(p.full(shape, start, value.dtype), value, op))


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: Any = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    mode: str | None = None,
) -> Tensor:
    """Row k is the sum of the rows whose id is k. `mode="drop"` leaves out ids out of range.

    `indices_are_sorted` and `unique_indices` are hints to JAX's compiler, and change nothing here.
    """
    return _segments("segment_sum", data, segment_ids, num_segments, mode, "add")


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: Any = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    mode: str | None = None,
) -> Tensor:
    """Like `segment_sum`. An empty segment gives the lowest value of the dtype."""
    return _segments("segment_max", data, segment_ids, num_segments, mode, "max")


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: Any = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    mode: str | None = None,
) -> Tensor:
    """Like `segment_sum`. An empty segment gives the highest value of the dtype."""
    return _segments("segment_min", data, segment_ids, num_segments, mode, "min")


def bincount(
    x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0, *, length: Any = None
) -> Tensor:
    """How often each integer occurs. When traced it needs `length`, and drops larger integers."""
    index = wrap(as_index("bincount", x))
    if index.ndim != 1:
        raise ValueError(f"bincount: takes a vector, but got shape {index.shape}")
    message = "bincount: cannot count the negative integer {}"
    require(index >= 0, message, index)
    if length is None:
        largest = shape_deciding("bincount without length", unwrap(index)).max(initial=-1)
        length = max(int(largest) + 1, minlength)
    elif minlength != 0 and minlength > length:
        raise ValueError(f"bincount: length={length} is less than minlength={minlength}")
    weights = full(index._shape, 1) if weights is None else e.add(weights, 0)
    return _segments("bincount", weights, index, length, "drop", "add")


def unravel_index(indices: ArrayLike, /, shape: Any) -> tuple[Tensor, ...]:
    """The coordinates of positions in a flattened shape."""
    name, coordinates = "unravel_index", []
    shape = as_shape(name, shape)
    flat = wrap(in_range(name, as_index(name, indices), math.prod(shape), 0, "raise")[0])
    for size in reversed(shape):
        coordinates.append(flat % size)
        flat = flat // size
    return tuple(reversed(coordinates))


def nonzero(x: ArrayLike, /, *, size: Any = None, fill_value: Any = 0) -> tuple[Tensor, ...]:
    """The indices of the elements that are not zero, a tensor for each axis.

    When traced it needs `size`: the result is cut to that length, or filled up with `fill_value`.
    """
    if not (mask := unwrap(x, DType.bool)).shape:
        raise ValueError("nonzero: needs at least one axis, but got a scalar")
    if size is None:
        return tuple(map(Tensor, shape_deciding("nonzero without size", mask).nonzero()))
    flat, shape = ravel(wrap(mask)), as_shape("nonzero", [size])
    if flat._size == 0:
        return tuple(full(shape, fill_value, int) for _ in mask.shape)
    slots = e.where(flat, flat.cumsum() - 1, shape[0])
    found = full(shape, 0).at[slots].set(iota(flat._size), mode="drop")
    used = iota(shape[0]) < flat.sum()
    return tuple(e.where(used, i, fill_value) for i in unravel_index(found, mask.shape))


def flatnonzero(x: ArrayLike, /, *, size: Any = None, fill_value: Any = 0) -> Tensor:
    """`nonzero` of the flattened tensor."""
    return nonzero(ravel(x), size=size, fill_value=fill_value)[0]


def argwhere(x: ArrayLike, /, *, size: Any = None, fill_value: Any = 0) -> Tensor:
    """`nonzero` as a matrix, with a row for each element."""
    return stack(nonzero(x, size=size, fill_value=fill_value), 1)


def delete(x: ArrayLike, which: Any, /, axis: int | None = None) -> Tensor:
    """x without the slices at an index, a slice or several indices, which must not be traced."""
    value, axis = along("delete", unwrap(x), axis)
    which = shape_deciding("delete", unwrap(which)) if h.is_tensor(which) else which
    try:
        kept = np.delete(np.arange(int(value.shape[axis])), which)
    except (IndexError, ValueError) as error:
        raise type(error)(f"delete: {error}") from None
    return take(wrap(value), kept, axis)
