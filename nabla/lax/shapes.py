"""JAX's functions that make arrays, or move elements to fixed places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from .. import primitives as p
from ..ir import Raw, Size
from ..ops import creation, shaping
from ..primitives.rules import replaced, without
from ..tensors.dtypes import DType, as_dtype
from ..tensors.handle import (
    HOST,
    ArrayLike,
    as_axes,
    as_axis,
    as_shape,
    as_size,
    broadcast_raw,
    promote,
    same_size,
    tensor_of,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor


def one_each(name: str, what: str, values: Any, rank: int, least: int | None = None) -> list[Any]:
    """One integer for each axis."""
    sizes = [as_size(name, n) for n in values] if hasattr(values, "__iter__") else None
    if sizes is None or len(sizes) != rank or any(least is not None and n < least for n in sizes):
        bound = "" if least is None else f" from {least} up"
        raise ValueError(f"{name}: {what} must be {rank} integer(s){bound}, but is {values}")
    return sizes


def full(shape: Any, fill_value: ArrayLike, dtype: Any = None) -> Tensor:
    """One value everywhere."""
    return creation.full(shape, fill_value, dtype)


def full_like(x: ArrayLike, fill_value: ArrayLike, dtype: Any = None, shape: Any = None) -> Tensor:
    """One value everywhere, by default with the shape and dtype of x."""
    x = tensor_of(x)
    return full(
        x._shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype
    )


def broadcasted_iota(dtype: Any, shape: Sequence[int], dimension: int) -> Tensor:
    """Each element's position along one axis."""
    shape = as_shape("broadcasted_iota", shape)
    axis = as_axis("broadcasted_iota", dimension, len(shape))
    line = p.as_dtype(p.iota(size=shape[axis]), as_dtype(dtype, "broadcasted_iota"))
    return broadcast_in_dim(wrap(line), shape, (axis,))


def iota(dtype: Any, size: int) -> Tensor:
    """0, 1, ..., size - 1."""
    return broadcasted_iota(dtype, (size,), 0)


def broadcast(operand: ArrayLike, sizes: Sequence[int]) -> Tensor:
    """Adds leading axes of these sizes."""
    x = unwrap(operand)
    return wrap(broadcast_raw(x, (*as_shape("broadcast", sizes), *x.shape)))


def broadcast_to_rank(x: ArrayLike, rank: int) -> Tensor:
    """Adds leading axes of size 1, up to this many axes in all."""
    return broadcast(x, (1,) * (rank - tensor_of(x).ndim))


def broadcast_in_dim(
    operand: ArrayLike, shape: Sequence[int], broadcast_dimensions: Sequence[int]
) -> Tensor:
    """Broadcasts to a shape, in which axis i of the operand is axis `broadcast_dimensions[i]`."""
    name, x = "broadcast_in_dim", unwrap(operand)
    shape = as_shape(name, shape)
    axes = as_axes(name, tuple(broadcast_dimensions), len(shape))
    fits = all(n == 1 or same_size(n, shape[a]) for n, a in zip(x.shape, axes))
    if len(axes) != len(x.shape) or not fits:
        raise ValueError(f"{name}: the shape {x.shape} does not fit the axes {axes} of {shape}")
    x = shaping.permuted(x, sorted(range(len(axes)), key=axes.__getitem__))
    kept = tuple(a for a, n in zip(sorted(axes), x.shape) if n == shape[a])
    if math.prod(shape) == math.prod(x.shape) and all(shape[a] == 1 for a in _rest(shape, kept)):
        return wrap(p.reshaped(x, shape))
    return wrap(p.broadcast(p.reshaped(x, [shape[a] for a in kept]), shape=shape, axes=kept))


def _rest(shape: Sequence[Size], axes: Sequence[int]) -> tuple[int, ...]:
    return without(range(len(shape)), axes)


def reshape(operand: ArrayLike, new_sizes: Any, dimensions: Sequence[int] | None = None) -> Tensor:
    """The same elements in another shape, after a transpose by `dimensions`."""
    x = operand if dimensions is None else transpose(operand, dimensions)
    return shaping.reshape(x, as_shape("reshape", new_sizes))


def transpose(operand: ArrayLike, permutation: Sequence[int]) -> Tensor:
    """Permutes the axes."""
    return shaping.transpose(operand, tuple(permutation))


def rev(operand: ArrayLike, dimensions: Sequence[int]) -> Tensor:
    """Reverses these axes."""
    return shaping.flip(operand, tuple(dimensions))


def squeeze(array: ArrayLike, dimensions: Sequence[int]) -> Tensor:
    """Removes these axes, which have size 1."""
    return shaping.squeeze(array, tuple(dimensions))


def expand_dims(array: ArrayLike, dimensions: Sequence[int]) -> Tensor:
    """Adds axes of size 1, which are at these places in the result."""
    return shaping.expand_dims(array, tuple(dimensions))


def collapse(operand: ArrayLike, start_dimension: int, stop_dimension: int | None = None) -> Tensor:
    """Merges the axes from the start up to, and without, the stop."""
    x = unwrap(operand)
    span = range(len(x.shape))[start_dimension:stop_dimension]
    if span.stop < span.start:
        raise ValueError(f"collapse: axis {stop_dimension} comes before {start_dimension}")
    merged = math.prod(x.shape[a] for a in span)
    return wrap(p.reshaped(x, (*x.shape[: span.start], merged, *x.shape[span.stop :])))


def concatenate(operands: Sequence[ArrayLike], dimension: int) -> Tensor:
    """Joins along an axis."""
    return shaping.concatenate(operands, dimension)


def split(operand: ArrayLike, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cuts an axis into pieces of these sizes."""
    x, sizes = unwrap(operand), as_shape("split", sizes)
    axis = as_axis("split", axis, len(x.shape))
    if not same_size(sum(sizes), x.shape[axis]):
        raise ValueError(f"split: the sizes {sizes} do not add up to axis {axis} of {x.shape}")
    return [wrap(p.slice_axis(x, axis, a, n)) for a, n in zip(accumulate(sizes, initial=0), sizes)]


def slice(
    operand: ArrayLike,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Tensor:
    """`operand[start:limit:stride]` on each axis, with fixed bounds that lie inside it."""
    x = unwrap(operand)
    rank = len(x.shape)
    starts = tuple(one_each("slice", "start_indices", start_indices, rank, 0))
    limits = tuple(one_each("slice", "limit_indices", limit_indices, rank, 0))
    steps = tuple(one_each("slice", "strides", [1] * rank if strides is None else strides, rank, 1))
    if not all(a <= b <= n for a, b, n in zip(starts, limits, x.shape)):
        raise ValueError(f"slice: from {starts} to {limits} is not inside the shape {x.shape}")
    shape = tuple((b - a + k - 1) // k for a, b, k in zip(starts, limits, steps))
    return wrap(x if shape == x.shape else p.slice(x, start=starts, shape=shape, step=steps))


def slice_in_dim(
    operand: ArrayLike,
    start_index: int | None,
    limit_index: int | None,
    stride: int = 1,
    axis: int = 0,
) -> Tensor:
    """`slice` on one axis. A negative bound counts from the end, and None is the end itself."""
    x = tensor_of(operand)
    axis = as_axis("slice_in_dim", axis, x.ndim)
    size = x._shape[axis]
    bounds = 0 if start_index is None else start_index, size if limit_index is None else limit_index
    start, limit = (n + size if n < 0 else n for n in (as_size("slice_in_dim", n) for n in bounds))
    starts, strides = replaced([0] * x.ndim, axis, start), replaced([1] * x.ndim, axis, stride)
    return slice(x, starts, replaced(x._shape, axis, limit), strides)


def index_in_dim(operand: ArrayLike, index: int, axis: int = 0, keepdims: bool = True) -> Tensor:
    """One fixed position along an axis."""
    x, index = tensor_of(operand), as_size("index_in_dim", index)
    size = x._shape[as_axis("index_in_dim", axis, x.ndim)]
    if not -size <= index < size:
        raise IndexError(f"index_in_dim: {index} is out of range for axis {axis} of {x.shape}")
    out = slice_in_dim(x, index, index + 1 or None, 1, axis)
    return out if keepdims else squeeze(out, (axis,))


def spaced(name: str, x: Raw, fill: Raw, config: Sequence[Sequence[Size]]) -> Raw:
    """x with (before, after, between) copies of the scalar `fill` on each axis."""
    spans = [0 if n == 0 else n + (n - 1) * gap for n, (_, _, gap) in zip(x.shape, config)]
    shape = tuple(n + a + b for n, (a, b, _) in zip(spans, config))
    if any(n < 0 for n in shape):
        raise ValueError(f"{name}: the padding crops more than all of the shape {x.shape}")
    grown = tuple(n + max(a, 0) + max(b, 0) for n, (a, b, _) in zip(spans, config))
    if grown != x.shape:
        starts, steps = zip(*((max(a, 0), gap + 1) for a, _, gap in config))
        region = {"start": starts, "shape": grown, "step": steps}
        is_zero = type(fill) in HOST and not any(fill.tobytes())
        inside = None if is_zero else p.pad(p.full(x.shape, True, DType.bool), **region)
        x = p.pad(x, **region)
        x = x if inside is None else p.select(inside, x, broadcast_raw(fill, grown))
    if 0 in shape:
        return p.full(shape, 0, x.dtype)
    starts = tuple(max(-a, 0) for a, _, _ in config)
    return x if shape == grown else p.slice(x, start=starts, shape=shape, step=(1,) * len(shape))


def pad(operand: ArrayLike, padding_value: ArrayLike, padding_config: Sequence[Any]) -> Tensor:
    """Pads each axis by its (before, after, between). A negative amount at an end crops."""
    x, fill = promote(operand, padding_value)
    config = [one_each("pad", "each of padding_config", item, 3) for item in padding_config]
    if fill.shape or len(config) != len(x.shape) or any(gap < 0 for _, _, gap in config):
        raise ValueError(
            f"pad: takes a scalar, and a (before, after, between >= 0) for each axis of {x.shape}, "
            f"but got the shape {fill.shape} and {padding_config}"
        )
    return wrap(spaced("pad", x, fill, config))


def padtype_to_pads(
    in_shape: Sequence[int],
    window_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: str,
) -> list[tuple[int, int]]:
    """The (before, after) of each axis for "VALID", "SAME" or "SAME_LOWER"."""
    if (kind := str(padding).upper()) not in ("VALID", "SAME", "SAME_LOWER"):
        raise ValueError(f'padding must be "VALID", "SAME", "SAME_LOWER" or pairs, not {padding!r}')
    axes = zip(in_shape, window_shape, window_strides, strict=True)
    totals = [0 if kind == "VALID" else max(k - 1 - (n - 1) % s, 0) for n, k, s in axes]
    return [(n // 2, n - n // 2) if kind == "SAME" else (n - n // 2, n // 2) for n in totals]


def pairs_of(name: str, padding: Any, rank: int) -> list[Any]:
    """Explicit padding, checked."""
    if not hasattr(padding, "__len__") or len(padding) != rank:
        raise ValueError(f"{name}: padding must be a name or {rank} pair(s), but is {padding}")
    return [one_each(name, "each pair of padding", pair, 2) for pair in padding]
