"""Slices of a fixed shape from a place that may be traced: a gather or scatter of one window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..ir import Shape
from ..ops import elementwise as e
from ..ops.shaping import stack
from ..primitives.rules import replaced
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_axis, promote, tensor_of, unwrap, wrap
from ..tensors.tensor import Tensor
from . import shapes
from .indexing import GatherDimensionNumbers, gathered, positions, scattered
from .shapes import one_each


def _corner(name: str, shape: Shape, starts: Any, sizes: Shape, wraps: Any) -> tuple[Tensor, Any]:
    """The index of one window, and its dimension numbers."""
    rank, starts = len(shape), [positions(name, start) for start in starts]
    wraps = list(wraps) if isinstance(wraps, Sequence) else [wraps] * rank
    if len(starts) != rank or len(wraps) != rank or any(start.ndim for start in starts):
        raise ValueError(
            f"{name}: the shape {shape} needs {rank} scalar start indices, but their shapes are "
            f"{[start.shape for start in starts]}"
        )
    if len(sizes) != rank or any(k > n for k, n in zip(sizes, shape)):
        raise ValueError(f"{name}: a slice of shape {sizes} does not fit into {shape}")
    cut = tuple(a for a in range(rank) if sizes[a] != shape[a])
    at = [
        e.where(starts[a] < 0, starts[a] + shape[a], starts[a]) if wraps[a] else starts[a]
        for a in cut
    ]
    index = stack(at) if cut else shapes.iota(DType.int64, 0)
    return index, GatherDimensionNumbers(tuple(range(rank)), (), cut)


def dynamic_slice(
    operand: ArrayLike,
    start_indices: Any,
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Tensor:
    """A slice of a fixed shape, from a corner that may be traced.

    A negative start counts from the end. A slice that would stick out then moves inside.
    """
    name, x = "dynamic_slice", unwrap(operand)
    sizes = tuple(one_each(name, "slice_sizes", slice_sizes, len(x.shape), 0))
    index, numbers = _corner(name, x.shape, start_indices, sizes, allow_negative_indices)
    return gathered(name, x, index, numbers, sizes, None)


def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: Any,
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Tensor:
    """The operand, with `update` where `dynamic_slice` would read a slice of that shape."""
    name, (x, new) = "dynamic_update_slice", promote(operand, update)
    index, numbers = _corner(name, x.shape, start_indices, new.shape, allow_negative_indices)
    return scattered(name, "set", x, index, new, numbers, drop=False)


def dynamic_slice_in_dim(
    operand: ArrayLike,
    start_index: ArrayLike,
    slice_size: int,
    axis: int = 0,
    *,
    allow_negative_indices: bool = True,
) -> Tensor:
    """`dynamic_slice` along one axis."""
    x = tensor_of(operand)
    axis = as_axis("dynamic_slice_in_dim", axis, x.ndim)
    starts, sizes = replaced([0] * x.ndim, axis, start_index), replaced(x._shape, axis, slice_size)
    return dynamic_slice(x, starts, sizes, allow_negative_indices=allow_negative_indices)


def dynamic_index_in_dim(
    operand: ArrayLike,
    index: ArrayLike,
    axis: int = 0,
    keepdims: bool = True,
    *,
    allow_negative_indices: bool = True,
) -> Tensor:
    """One position along an axis; out of range, the nearest."""
    out = dynamic_slice_in_dim(
        operand, index, 1, axis, allow_negative_indices=allow_negative_indices
    )
    return out if keepdims else shapes.squeeze(out, (axis,))


def dynamic_update_slice_in_dim(
    operand: ArrayLike,
    update: ArrayLike,
    start_index: ArrayLike,
    axis: int,
    *,
    allow_negative_indices: bool = True,
) -> Tensor:
    """`dynamic_update_slice` along one axis."""
    x = tensor_of(operand)
    starts = replaced(
        [0] * x.ndim, as_axis("dynamic_update_slice_in_dim", axis, x.ndim), start_index
    )
    return dynamic_update_slice(x, update, starts, allow_negative_indices=allow_negative_indices)


def dynamic_update_index_in_dim(
    operand: ArrayLike,
    update: ArrayLike,
    index: ArrayLike,
    axis: int,
    *,
    allow_negative_indices: bool = True,
) -> Tensor:
    """Replaces one position along an axis. The update may lack that axis."""
    x, new = map(wrap, promote(operand, update))
    new = new if new.ndim == x.ndim else shapes.expand_dims(new, (axis,))
    return dynamic_update_slice_in_dim(
        x, new, index, axis, allow_negative_indices=allow_negative_indices
    )


def index_take(src: ArrayLike, idxs: Sequence[ArrayLike], axes: Sequence[int]) -> Tensor:
    """For each i, `src` at `idxs[k][i]` on axis `axes[k]`, along a new first axis. Indices wrap."""
    name, x = "index_take", unwrap(src)
    rank = len(x.shape)
    axes = tuple(as_axis(name, a, rank) for a in axes)
    index = stack([positions(name, i) % x.shape[a] for i, a in zip(idxs, axes, strict=True)], 1)
    numbers = GatherDimensionNumbers(tuple(range(1, rank - len(axes) + 1)), axes, axes)
    sizes = [1 if a in axes else n for a, n in enumerate(x.shape)]
    return gathered(name, x, index, numbers, sizes, None)
