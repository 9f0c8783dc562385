"""Functions that change the shape or the order of axes, and that join and split tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import primitives as p
from ..ir import Raw, Shape
from ..primitives.rules import without
from ..tensors import handle as h
from ..tensors.handle import (
    ArrayLike,
    as_axes,
    as_axis,
    as_shape,
    as_size,
    host_value,
    unwrap,
    wrap,
)
from ..tensors.number import stand_in
from ..tensors.tensor import Tensor


def reshape(x: ArrayLike, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements, in row-major order, in a new shape; one size may be -1.

    Values never change, so a copy cannot be told from a view, and every `copy` holds.
    """
    if (host := host_value(x)) is not None:
        try:
            if (min(shape or (0,)) if type(shape) in (tuple, list) else shape) >= -1:
                return wrap(host.reshape(shape))
        except (TypeError, ValueError):
            pass  # said below in our own words
    value, asked = unwrap(x), as_shape("reshape", shape, wildcard=True)
    size, known = math.prod(value.shape), math.prod(n for n in asked if n != -1)
    shape = tuple(size // known if n == -1 and known != 0 else n for n in asked)
    if asked.count(-1) > 1 or -1 in shape or not h.same_size(math.prod(shape), size):
        raise ValueError(f"reshape: cannot reshape {value.shape} to {asked}")
    return wrap(p.reshaped(value, shape))


def ravel(x: ArrayLike, /) -> Tensor:
    """The elements in row-major order, as a vector."""
    return reshape(x, -1)


def flatten(x: ArrayLike, /, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the axes from `start_dim` to `end_dim`, both included."""
    sizes = (x := h.tensor_of(x))._shape or (1,)
    first, last = (as_axis("flatten", axis, len(sizes)) for axis in (start_dim, end_dim))
    if first > last:
        raise ValueError(f"flatten: axis {start_dim} comes after axis {end_dim} in {x.shape}")
    return reshape(x, (*sizes[:first], math.prod(sizes[first : last + 1]), *sizes[last + 1 :]))


def permuted(x: Raw, order: Sequence[int]) -> Raw:
    return x if list(order) == sorted(order) else p.transpose(x, axes=tuple(order))


def transpose(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Tensor:
    """Permutes the axes, by default into reverse order."""
    if (host := host_value(x)) is not None:
        try:
            return wrap(host.transpose(axes))
        except (TypeError, ValueError):
            pass  # said below in our own words
    value = unwrap(x)
    rank = len(value.shape)
    order = tuple(range(rank))[::-1] if axes is None else as_axes("transpose", axes, rank)
    if len(order) != rank:
        raise ValueError(f"transpose: {axes} is no permutation of the axes of {value.shape}")
    return wrap(permuted(value, order))


def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Tensor:
    """Exchanges two axes."""
    x = h.tensor_of(x)
    order = list(range(x.ndim))
    a, b = as_axis("swapaxes", axis1, len(order)), as_axis("swapaxes", axis2, len(order))
    order[a], order[b] = b, a
    return transpose(x, order)


def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """Exchanges the last two axes."""
    if (x := h.tensor_of(x)).ndim < 2:
        raise ValueError(f"matrix_transpose: needs two axes or more, but got shape {x.shape}")
    return swapaxes(x, -2, -1)


def moveaxis(x: ArrayLike, source: Any, destination: Any) -> Tensor:
    """Moves one or several axes; the others keep their order."""
    value = unwrap(x)
    old, new = (as_axes("moveaxis", axes, len(value.shape)) for axes in (source, destination))
    if len(old) != len(new):
        raise ValueError(f"moveaxis: cannot move the axes {source} to {destination}")
    order = list(without(range(len(value.shape)), old))
    for position, axis in sorted(zip(new, old)):
        order.insert(position, axis)
    return wrap(permuted(value, order))


def squeeze(x: ArrayLike, /, axis: Any = None) -> Tensor:
    """Removes axes of size 1, by default all of them."""
    value = unwrap(x)
    if axis is None:
        axis = [a for a, n in enumerate(value.shape) if h.same_size(n, 1)]
    axes = as_axes("squeeze", axis, len(value.shape))
    if not all(h.same_size(value.shape[a], 1) for a in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {value.shape} does not have size 1")
    return wrap(p.reshaped(value, without(value.shape, axes)))


def expand_dims(x: ArrayLike, /, axis: Any = 0) -> Tensor:
    """Adds axes of size 1, at these positions of the result."""
    value = unwrap(x)
    new = axis if isinstance(axis, (tuple, list)) else [axis]
    rank, sizes = len(value.shape) + len(new), iter(value.shape)
    axes = as_axes("expand_dims", new, rank)
    return wrap(p.reshaped(value, [1 if a in axes else next(sizes) for a in range(rank)]))


def _at_least(xs: Sequence[ArrayLike], rank: int) -> list[Tensor]:
    def grown(shape: Shape) -> Shape:
        shape = (1,) * (min(rank, 2) - len(shape)) + shape
        return shape + (1,) * (rank - len(shape))

    return [wrap(p.reshaped(v, grown(v.shape))) for v in map(unwrap, xs)]


def atleast_1d(*xs: ArrayLike) -> Any:
    """Makes scalars vectors."""
    return _at_least(xs, 1)[0] if len(xs) == 1 else tuple(_at_least(xs, 1))


def atleast_2d(*xs: ArrayLike) -> Any:
    """Makes scalars and vectors matrices of one row."""
    return _at_least(xs, 2)[0] if len(xs) == 1 else tuple(_at_least(xs, 2))


def atleast_3d(*xs: ArrayLike) -> Any:
    """Like `atleast_2d`, and then adds a last axis to matrices."""
    return _at_least(xs, 3)[0] if len(xs) == 1 else tuple(_at_least(xs, 3))


def broadcast_to(x: ArrayLike, /, shape: Any) -> Tensor:
    """Repeats x along new leading axes and along its axes of size 1."""
    return wrap(h.fitted("broadcast_to", unwrap(x), as_shape("broadcast_to", shape)))


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape to which these broadcast."""
    name = "broadcast_shapes"
    return tuple(map(stand_in, h.broadcast_shapes(name, *(as_shape(name, s) for s in shapes))))


def broadcast_arrays(*xs: ArrayLike) -> list[Tensor]:
    """The tensors, broadcast to one shape."""
    return [wrap(v) for v in h.broadcast_together("broadcast_arrays", [unwrap(x) for x in xs])]


def flip(x: ArrayLike, /, axis: Any = None) -> Tensor:
    """Reverses the order along some axes, by default all."""
    value = unwrap(x)
    axes = tuple(sorted(as_axes("flip", axis, len(value.shape))))
    return wrap(p.flip(value, axes=axes) if axes else value)


def fliplr(x: ArrayLike, /) -> Tensor:
    """Reverses axis 1."""
    return flip(x, 1)


def flipud(x: ArrayLike, /) -> Tensor:
    """Reverses axis 0."""
    return flip(x, 0)


def _parts(name: str, tensors: Sequence[ArrayLike]) -> list[Raw]:
    if not (values := h.promote(*tensors)):
        raise ValueError(f"{name}: there is nothing to join")
    return values


def _join(name: str, values: Sequence[Raw], axis: int) -> Tensor:
    axis = as_axis(name, axis, len(values[0].shape))
    rank, rest = len(values[0].shape), without(values[0].shape, [axis])
    if not all(
        len(v.shape) == rank and h.same_shape(without(v.shape, [axis]), rest) for v in values
    ):
        shapes = [*dict.fromkeys(v.shape for v in values)]
        raise ValueError(f"{name}: the shapes {shapes} differ outside axis {axis}")
    values = [v for v in values if v.shape[axis] != 0] or values[:1]
    return wrap(p.concatenate(*values, axis=axis) if len(values) > 1 else values[0])


def concatenate(tensors: Sequence[ArrayLike], /, axis: int | None = 0, dtype: Any = None) -> Tensor:
    """Joins tensors along an axis that they have; with None they are flattened first."""
    if dtype is not None:
        tensors = [Tensor(x, dtype) for x in tensors]
    values = _parts("concatenate", tensors)
    if axis is None:
        values, axis = [p.reshaped(v, [math.prod(v.shape)]) for v in values], 0
    return _join("concatenate", values, axis)


def stack(tensors: Sequence[ArrayLike], /, axis: int = 0, *, dtype: Any = None) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    values = _parts("stack", tensors if dtype is None else [Tensor(x, dtype) for x in tensors])
    shape = values[0].shape
    if not all(h.same_shape(v.shape, shape) for v in values):
        shapes = [*dict.fromkeys(v.shape for v in values)]
        raise ValueError(f"stack: needs tensors of one shape, but got {shapes}")
    axis = as_axis("stack", axis, len(shape) + 1)
    shape = (*shape[:axis], 1, *shape[axis:])
    return _join("stack", [p.reshape(v, shape=shape) for v in values], axis)


def _grown(name: str, tensors: Sequence[ArrayLike], rank: int) -> list[Raw]:
    return [unwrap(x) for x in _at_least([wrap(v) for v in _parts(name, tensors)], rank)]


def hstack(tensors: Sequence[ArrayLike], /) -> Tensor:
    """Joins along axis 1, or vectors end to end."""
    values = _grown("hstack", tensors, 1)
    return _join("hstack", values, min(len(values[0].shape) - 1, 1))


def vstack(tensors: Sequence[ArrayLike], /) -> Tensor:
    """Joins along axis 0, with vectors as rows."""
    return _join("vstack", _grown("vstack", tensors, 2), 0)


def dstack(tensors: Sequence[ArrayLike], /) -> Tensor:
    """Joins along axis 2."""
    return _join("dstack", _grown("dstack", tensors, 3), 2)


def column_stack(tensors: Sequence[ArrayLike], /) -> Tensor:
    """Joins along axis 1, with vectors as columns."""
    values = _grown("column_stack", tensors, 1)
    return _join(
        "column_stack", [p.reshaped(v, v.shape + (1,) * (len(v.shape) == 1)) for v in values], 1
    )


def block(blocks: Any, /) -> Tensor:
    """Assembles nested lists of blocks: the innermost lists join along the last axis."""
    if type(blocks) is not list:
        return h.tensor_of(blocks)
    depth, first = 0, blocks
    while type(first) is list and first and depth <= 32:
        depth, first = depth + 1, first[0]
    if type(first) is list:
        raise ValueError("block: a list is empty, or the lists are nested more than 32 deep")
    values = _parts("block", [block(b) if type(b) is list else b for b in blocks])
    rank = max(depth, *(len(v.shape) for v in values))
    values = [p.reshaped(v, (1,) * (rank - len(v.shape)) + v.shape) for v in values]
    return _join("block", values, -depth)


def append(x: ArrayLike, values: ArrayLike, axis: int | None = None) -> Tensor:
    """Joins two tensors, by default flattened."""
    return concatenate([x, values], axis)


def _split(name: str, x: ArrayLike, sections: Any, axis: int) -> list[Tensor]:
    x = h.tensor_of(x)
    axis = as_axis(name, axis, x.ndim)
    size = x._shape[axis]
    if isinstance(sections, (list, tuple, range)) or getattr(sections, "ndim", 0) > 0:
        ends = [as_size(name, i) for i in sections]
    else:
        count = int(as_size(name, sections))
        if count <= 0 or (name == "split" and size % count != 0):
            raise ValueError(f"{name}: axis {axis} of shape {x.shape} has no {count} equal parts")
        ends = [k * (size // count) + min(k, size % count) for k in range(1, count)]
    lead = (np.s_[:],) * axis
    return [x[(*lead, slice(a, b))] for a, b in itertools.pairwise([0, *ends, size])]


def split(x: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cuts into a number of equal parts, or at a list of positions."""
    return _split("split", x, indices_or_sections, axis)


def array_split(x: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Like `split`, but the first parts may be one longer than the rest."""
    return _split("array_split", x, indices_or_sections, axis)


def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along an axis, without that axis."""
    x = h.tensor_of(x)
    axis = as_axis("unstack", axis, x.ndim)
    return tuple(x[(*(np.s_[:],) * axis, i)] for i in range(x._shape[axis]))


def shape(x: ArrayLike, /) -> Shape:
    """The shape of anything array-like."""
    return h.tensor_of(x).shape


def ndim(x: ArrayLike, /) -> int:
    """The number of axes of anything array-like."""
    return len(shape(x))


def size(x: ArrayLike, /, axis: Any = None) -> int:
    """The number of elements, in all or along some axes."""
    sizes = shape(x)
    return math.prod(sizes[a] for a in as_axes("size", axis, len(sizes)))
