"""Reads and writes of windows whose corners are values: JAX's gather and scatter.

Both number the elements of each window, and use the one-axis `gather` and `scatter`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import primitives as p
from ..ir import Raw, Shape
from ..ir.types import INTEGERS
from ..ops import elementwise as e
from ..ops.indexing.keys import missing
from ..ops.shaping import permuted
from ..primitives.rules import replaced, without
from ..tensors.dtypes import DType
from ..tensors.handle import (
    ArrayLike,
    broadcast_raw,
    promote,
    same_shape,
    tensor_of,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor
from . import shapes
from .shapes import one_each


class GatherDimensionNumbers(NamedTuple):
    """The result's axes that run within a window; the operand's that it drops; the operand's axis
    for each entry of an index; and the axes that the operand and the indices are mapped over."""

    offset_dims: tuple[int, ...]
    collapsed_slice_dims: tuple[int, ...]
    start_index_map: tuple[int, ...]
    operand_batching_dims: tuple[int, ...] = ()
    start_indices_batching_dims: tuple[int, ...] = ()


class ScatterDimensionNumbers(NamedTuple):
    """As `GatherDimensionNumbers`, with the updates in place of the result."""

    update_window_dims: tuple[int, ...]
    inserted_window_dims: tuple[int, ...]
    scatter_dims_to_operand_dims: tuple[int, ...]
    operand_batching_dims: tuple[int, ...] = ()
    scatter_indices_batching_dims: tuple[int, ...] = ()


class GatherScatterMode(enum.Enum):
    """What becomes of a window that sticks out: it moves inside, or it is filled or dropped."""

    CLIP = "clip"
    FILL_OR_DROP = "fill"
    PROMISE_IN_BOUNDS = "promise_in_bounds"


def _mode(name: str, mode: Any) -> str | None:
    """JAX's own enum is read by its members' names."""
    known = {m.name: m.value for m in GatherScatterMode}
    text = known.get(mode.name) if isinstance(mode, enum.Enum) else mode
    if mode is not None and text not in (*known.values(), "drop"):
        raise ValueError(f"{name}: mode must be one of {[*known.values(), 'drop']}, not {mode!r}")
    return "fill" if text == "drop" else text


def positions(name: str, indices: ArrayLike) -> Tensor:
    index = tensor_of(indices)
    if index.dtype not in INTEGERS:
        raise TypeError(f"{name}: indices must be integers, but are {index.dtype}")
    return (e.minimum(index, 2**62) if index.dtype == DType.uint64 else index).astype(DType.int64)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class _Windows:
    """Windows of `sizes` in an array of `shape`, in the terms of the one-axis primitives.

    The operand's axes go in the order: mapped, cut, whole. The cut ones, of which a window has only
    a part, merge into the one axis that is indexed. So for rows of a (V, D) table the index holds
    a number for each row, and not for each element.
    """

    def __init__(self, name: str, shape: Shape, indices: ArrayLike, numbers: Any, sizes: Shape):
        index = positions(name, indices)
        offsets, dropped, started, mapped, paired = (tuple(map(int, axes)) for axes in numbers)
        kept, lead = without(range(len(shape)), dropped + mapped), index._shape[:-1]
        are_axes = lambda axes, rank: len({*axes} & {*range(rank)}) == len(axes)
        if not (
            index._shape[-1:] == (len(started),)
            and are_axes(dropped + mapped, len(shape))
            and are_axes(started + mapped, len(shape))
            and are_axes(paired, len(lead))
            and are_axes(offsets, len(lead) + len(kept))
            and len(offsets) == len(kept)
            and list(offsets) == sorted(offsets)
            and same_shape(tuple(shape[a] for a in mapped), tuple(lead[a] for a in paired))
            and all(sizes[a] == 1 or shape[a] == 0 for a in dropped + mapped)
            and all(k <= n or a in mapped for a, (k, n) in enumerate(zip(sizes, shape)))
        ):
            raise ValueError(
                f"{name}: windows of {sizes} in an operand of shape {shape}, with indices of shape "
                f"{index.shape}, do not fit {numbers}"
            )
        cut = [a for a in without(range(len(shape)), mapped) if sizes[a] != shape[a]]
        whole = without(range(len(shape)), [*mapped, *cut])
        places = [*paired, *without(range(len(lead)), paired)]
        index = wrap(permuted(unwrap(index), [*places, len(lead)]))
        corners = index._shape[:-1]
        starts = {a: index[..., i] for i, a in enumerate(started)}
        self.outside = [(start, shape[a] - sizes[a]) for a, start in starts.items()]

        grid, flat = (*corners, *(sizes[a] for a in cut)), None
        for i, a in enumerate(cut, len(corners)):
            start = e.minimum(e.maximum(starts.get(a, 0), 0), shape[a] - sizes[a])
            at = wrap(p.leading(unwrap(start), grid))
            at = at if sizes[a] == 1 else at + shapes.broadcasted_iota(DType.int64, grid, i)
            flat = at if flat is None else flat * shape[a] + at
        batch, rest = corners[: len(mapped)], tuple(shape[a] for a in whole)
        self.index = p.reshaped(
            p.full(grid, 0, DType.int64) if flat is None else unwrap(flat),
            (*batch, math.prod(grid[len(mapped) :])),
        )
        self.grid, self.order = grid, [*mapped, *cut, *whole]
        self.rows = (*batch, math.prod(shape[a] for a in cut), *rest)
        self.picked = (*self.index.shape, *rest)
        # The picked elements with their axes apart, and where the user has each of those axes.
        inner = [a for a in (*cut, *whole) if a in kept]
        self.apart = (*corners, *(sizes[a] for a in inner))
        outer = without(range(len(self.apart)), offsets)
        self.layout = [outer[i] for i in places] + [offsets[kept.index(a)] for a in inner]
        self.shape = tuple(self.apart[i] for i in _inverse(self.layout))

    def inside(self, shape: Shape) -> Raw:
        """Whether each entry of the index is of a window that did not have to move."""
        fits = [(start >= 0) & (start <= last) for start, last in self.outside] or [True]
        for other in fits[1:]:
            fits[0] &= other
        return p.leading(p.reshaped(p.leading(unwrap(fits[0]), self.grid), self.index.shape), shape)


def gathered(name: str, x: Raw, indices: ArrayLike, numbers: Any, sizes: Any, fill: Raw) -> Tensor:
    sizes = tuple(one_each(name, "slice_sizes", sizes, len(x.shape), 0))
    at = _Windows(name, x.shape, indices, numbers, sizes)
    if 0 in at.shape:
        return wrap(p.full(at.shape, 0, x.dtype))
    out = p.gather(p.reshaped(permuted(x, at.order), at.rows), at.index)
    if fill is not None:
        out = p.select(at.inside(out.shape), out, broadcast_raw(fill, out.shape))
    return wrap(permuted(p.reshaped(out, at.apart), _inverse(at.layout)))


def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: Any = None,
    fill_value: Any = None,
) -> Tensor:
    """A window of `slice_sizes` for each corner along the last axis of `start_indices`.

    A window that sticks out moves inside, or with `mode="fill"` is `fill_value` throughout.
    `unique_indices` and `indices_are_sorted` are hints to XLA, and change nothing.
    """
    x, fill = unwrap(operand), None
    if _mode("gather", mode) == "fill":
        fill = unwrap(missing(x.dtype) if fill_value is None else fill_value, x.dtype)
    return gathered("gather", x, start_indices, dimension_numbers, slice_sizes, fill)


def scattered(
    name: str, op: str, x: Raw, indices: ArrayLike, updates: Raw, numbers: Any, drop: bool
) -> Tensor:
    kept = without(range(len(x.shape)), [*numbers[1], *numbers[3]])
    window = {a: updates.shape[i] for a, i in zip(kept, numbers[0]) if i < len(updates.shape)}
    sizes = tuple(window.get(a, min(n, 1)) for a, n in enumerate(x.shape))
    at = _Windows(name, x.shape, indices, numbers, sizes)
    if not same_shape(updates.shape, at.shape):
        raise ValueError(f"{name}: the updates must have shape {at.shape}, not {updates.shape}")
    if 0 in updates.shape or 0 in x.shape:
        return wrap(x)
    moved, updates = permuted(x, at.order), p.reshaped(permuted(updates, at.layout), at.picked)
    rows, index, axis = p.reshaped(moved, at.rows), at.index, len(at.index.shape) - 1
    if not drop:
        rows = p.scatter(rows, index, updates, op=op)
    elif op == "add":
        updates = p.select(at.inside(at.picked), updates, p.like(updates, 0))
        rows = p.scatter(rows, index, updates, op=op)
    else:  # what is dropped goes to a spare row
        index = unwrap(e.where(wrap(at.inside(index.shape)), wrap(index), at.rows[axis]))
        rows = p.concatenate(rows, p.full(replaced(at.rows, axis, 1), 0, x.dtype), axis=axis)
        rows = p.slice_axis(p.scatter(rows, index, updates, op=op), axis, 0, at.rows[axis])
    return wrap(permuted(p.reshaped(rows, moved.shape), _inverse(at.order)))


def _scattering(name: str, op: str, doc: str) -> Callable[..., Tensor]:
    def function(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
    ) -> Tensor:
        x, new = promote(operand, updates)
        new, drop = p.neg(new) if name == "scatter_sub" else new, _mode(name, mode) != "clip"
        return scattered(name, op, x, scatter_indices, new, dimension_numbers, drop)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f'{doc} One that sticks out is dropped, or with `mode="clip"` moved inside.'
    return function


scatter = _scattering("scatter", "set", "Writes windows, laid out as `gather` gives them.")
scatter_add = _scattering("scatter_add", "add", "Adds windows to the operand.")
scatter_sub = _scattering("scatter_sub", "add", "Subtracts windows from the operand.")
scatter_mul = _scattering("scatter_mul", "mul", "Multiplies the operand by windows.")
scatter_min = _scattering("scatter_min", "min", "Keeps the smallest of operand and windows.")
scatter_max = _scattering("scatter_max", "max", "Keeps the largest of operand and windows.")
