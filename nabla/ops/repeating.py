"""Functions that repeat, rotate or extend a tensor along its axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import primitives as p
from ..ir import Raw
from ..ir.types import INEXACT
from ..primitives.rules import replaced
from ..tensors import handle as h
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_axis, as_shape, as_size, scalar_kind, unwrap, wrap
from ..tensors.tensor import Tensor
from . import elementwise as e
from . import reduction as r
from .creation import iota
from .indexing.gathering import take
from .indexing.keys import as_index, shape_deciding
from .shaping import concatenate
from .sorting import median, searchsorted

_STATISTICS: dict[str, Any] = {"maximum": r.max, "minimum": r.min, "mean": r.mean, "median": median}
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap", "linear_ramp", *_STATISTICS)


def tile(x: ArrayLike, reps: Any) -> Tensor:
    """Repeats the whole of x along each axis."""
    value, reps = unwrap(x), as_shape("tile", reps)
    rank = max(len(value.shape), len(reps))
    sizes, reps = ((1,) * (rank - len(shape)) + shape for shape in (value.shape, reps))
    pairs = tuple(n for pair in zip(reps, sizes) for n in pair)
    value = p.broadcast(p.reshaped(value, sizes), shape=pairs, axes=tuple(range(1, 2 * rank, 2)))
    return wrap(p.reshaped(value, [k * n for k, n in zip(reps, sizes)]))


def repeat(
    x: ArrayLike, /, repeats: Any, axis: int | None = None, *, total_repeat_length: Any = None
) -> Tensor:
    """Repeats each slice along an axis, by one count or by a count for each.

    Traced counts need `total_repeat_length`: the result is cut to it, or repeats its last slice.
    """
    value, axis = r.along("repeat", unwrap(x), axis)
    size = value.shape[axis]
    if scalar_kind(repeats) and total_repeat_length is None:
        (count,) = as_shape("repeat", [repeats])
        value = p.unreduce(value, replaced(value.shape, axis, size, count), (axis + 1,))
        return wrap(
            p.reshape(value, shape=(*value.shape[:axis], size * count, *value.shape[axis + 2 :]))
        )
    counts = h.fitted("repeat", as_index("repeat", repeats), (size,))
    message = "repeat: the count {} is negative"
    p.check(unwrap(wrap(counts) >= 0), counts, error="ValueError", message=message)
    if total_repeat_length is None:
        known = shape_deciding("repeat without total_repeat_length", as_index("repeat", repeats))
        return take(wrap(value), np.repeat(np.arange(size), known), axis)
    places = iota(*as_shape("repeat", [total_repeat_length]))
    return take(
        wrap(value), searchsorted(wrap(counts).cumsum(), places, "right"), axis, mode="clip"
    )


def roll(x: ArrayLike, /, shift: Any, axis: Any = None) -> Tensor:
    """Rotates along one or several axes, by default the flattened tensor. `shift` may be traced."""
    x = h.tensor_of(x)
    if axis is None:
        return roll(x.reshape(x._size), shift, 0).reshape(x._shape)
    several = lambda v: type(v) in (tuple, list) or (h.is_array(v) and v.ndim)
    shifts, axes = (list(v) if several(v) else [v] for v in (shift, axis))
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: cannot pair the shifts {shift} with the axes {axis}")
    count = max(len(shifts), len(axes))
    for k, a in zip(shifts * count, (axes * count)[:count]):
        a = as_axis("roll", a, x.ndim)
        lead, size = (slice(None),) * a, x._shape[a]
        if size == 0:
            continue
        if h.is_tensor(k) or (scalar_kind(k) is int and type(k) not in (int, np.int64)):
            x = take(x, iota(size) - wrap(as_index("roll", k)), a, mode="wrap")
        else:
            k = as_size("roll", k)
            cut = -k if -size <= k <= size else -k % size
            x = concatenate([x[(*lead, slice(cut, None))], x[(*lead, slice(cut))]], a)
    return +x


def _pairs(what: str, given: Any, rank: int) -> list[tuple[Any, Any]]:
    """A (before, after) for each axis, from one value, one pair or a pair for each."""

    def spread(item: Any, count: int) -> list[Any]:
        items = list(item) if _is_sequence(item) else [item]
        if len(items) not in (1, count):
            raise ValueError(f"pad: {what} {given} is no (before, after) for {rank} dimensions")
        return items * count if len(items) == 1 else items

    nested = _is_sequence(given) and (not len(given) or _is_sequence(given[0]))
    return [tuple(spread(pair, 2)) for pair in spread(given if nested else [given], rank)]


def _is_sequence(item: Any) -> bool:
    return type(item) in (tuple, list) or (h.is_array(item) and item.ndim > 0)


def _sources(mode: str, size: int, before: int, after: int) -> np.ndarray:
    """For each position of the padded axis, the one that it copies."""
    return np.pad(np.arange(size), (before, after), mode)  # type: ignore[call-overload]


def _margin(x: Tensor, axis: int, width: Any, side: int, mode: str, value: Any) -> Tensor:
    lead, size = (slice(None),) * axis, x._shape[axis]
    if mode == "constant":
        fill: Raw = wrap(unwrap(value, x.dtype))
    elif mode in _STATISTICS:
        fill = _STATISTICS[mode](x, axis, keepdims=True)
        fill = e.rint(fill) if x.dtype not in INEXACT else fill
    elif mode in ("edge", "linear_ramp"):
        fill = x[(*lead, slice(-1, None) if side else slice(1))]
        if mode == "linear_ramp":
            steps = iota(width).reshape(width, *[1] * (x.ndim - axis - 1))
            steps = (width - 1 - steps if side else steps).astype(
                x.dtype if x.dtype in INEXACT else DType.float64
            )
            fill = value + (fill.astype(steps.dtype) - value) / width * steps
            fill = fill if x.dtype in INEXACT else e.floor(fill)
    elif mode == "wrap":
        return x[(*lead, slice(width) if side else slice(size - width, None))]
    else:
        skip = int(mode == "reflect")
        start = size - skip - width if side else skip
        return x[(*lead, slice(start, start + width))].flip(axis)
    return wrap(h.fitted("pad", unwrap(fill, x.dtype), replaced(x._shape, axis, width)))


def pad(
    x: ArrayLike,
    /,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    end_values: Any = 0,
) -> Tensor:
    """Extends each axis by (before, after) elements.

    `mode` is "constant", "edge", "reflect", "symmetric", "wrap", "linear_ramp", "maximum",
    "minimum", "mean" or "median".
    """
    x = h.tensor_of(x)
    if mode not in _PAD_MODES:
        raise ValueError(f"pad: mode must be one of {_PAD_MODES}, not {mode!r}")
    plain = [type(v) in (int, float) and v == 0 for v in (constant_values, end_values)]
    if (mode != "constant" and not plain[0]) or (mode != "linear_ramp" and not plain[1]):
        raise ValueError(f"pad: mode {mode!r} does not take these constant_values or end_values")
    widths = [as_shape("pad", pair) for pair in _pairs("pad_width", pad_width, x.ndim)]
    if mode == "constant" and plain[0] and math.copysign(1, constant_values) > 0:
        start = tuple(before for before, _ in widths)
        shape = tuple(n + before + after for n, (before, after) in zip(x._shape, widths))
        return (
            +x
            if shape == x._shape
            else wrap(p.pad(unwrap(x), start=start, shape=shape, step=(1,) * x.ndim))
        )
    values = _pairs("the values", constant_values if mode == "constant" else end_values, x.ndim)
    for axis, (size, (before, after)) in enumerate(zip(x._shape, widths)):
        if before == 0 == after:
            continue
        if size == 0 and mode != "constant":
            raise ValueError(f"pad: mode {mode!r} cannot extend the empty axis {axis} of {x.shape}")
        if mode in ("reflect", "symmetric", "wrap") and max(before, after) >= size:
            x = take(x, _sources(mode, int(size), int(before), int(after)), axis)
            continue
        first, last = (
            [_margin(x, axis, width, side, mode, values[axis][side])] if width != 0 else []
            for side, width in enumerate((before, after))
        )
        x = concatenate([*first, x, *last], axis)
    return +x
