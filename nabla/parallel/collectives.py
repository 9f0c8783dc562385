"""Functions that combine values across the named axes of a `vmap` or a `shard_map`.

Each takes a pytree. `axis_name` is a name, or a tuple of names with the major one first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as p
from ..interpreters.core import state
from ..ir import Raw, Size
from ..primitives import collectives as c
from ..primitives.rules import replaced, without
from ..pytrees.tree import tree_flatten, tree_map
from ..tensors.dtypes import DType
from ..tensors.handle import (
    as_axis,
    as_size,
    is_array,
    promote,
    scalar_kind,
    unwrap,
    wide_raw,
    wrap,
)
from ..tensors.number import stand_in
from ..tensors.tensor import Tensor

AxisName = str | Sequence[str]
Axes = list[dict[str, Any]]  # for each name, the parameters that every collective takes


def _axes(function: str, axis_name: AxisName) -> Axes:
    names: list[Any] = list(axis_name) if isinstance(axis_name, (tuple, list)) else [axis_name]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{function}: axis_name must be a string or strings, not {name!r}")
        if name not in state.axes:
            raise NameError(
                f"{function}: there is no axis named {name!r} here, only {[*state.axes]}. Call it "
                "inside shard_map, or inside vmap(..., axis_name=...)."
            )
    if len(set(names)) < len(names):
        raise ValueError(f"{function}: {axis_name} names one axis twice")
    return [{"over": name, "size": state.axes[name].axis.size} for name in names]  # type: ignore[attr-defined]


def _count(axes: Axes) -> Size:
    return math.prod(axis["size"] for axis in axes)


def _each(rule: Callable[[Raw], Raw], tree: Any) -> Any:
    return tree_map(lambda leaf: wrap(rule(unwrap(leaf))), tree)


def _countable(x: Raw) -> Raw:
    return p.as_dtype(x, DType.int64) if x.dtype == DType.bool else x


def axis_size(axis_name: AxisName) -> Size:
    """How many participants the axis has, as a Python int."""
    return stand_in(_count(_axes("axis_size", axis_name)))


def axis_index(axis_name: AxisName) -> Tensor:
    """This participant's position along the axis, as an int64 scalar."""
    index = wrap(p.size_value(0))
    for axis in _axes("axis_index", axis_name):
        index = index * axis["size"] + wrap(*c.axis_index(**axis))
    return index


def _reduce(x: Any, axes: Axes, mean: bool) -> Any:
    leaves, treedef = tree_flatten(x)
    numbers = [scalar_kind(leaf) and not is_array(leaf) for leaf in leaves]
    arrays = [leaf for leaf, number in zip(leaves, numbers) if not number]
    values = [promote(a, inexact=True)[0] if mean else _countable(unwrap(a)) for a in arrays]
    dtypes = [value.dtype for value in values]
    if mean:  # a sum of 16-bit floats can overflow where their mean does not
        values = [*map(wide_raw, values)]
    for axis in axes if values else ():
        values = c.psum(*values, **axis)
    if mean:
        values = [p.as_dtype(c.divided(v, _count(axes)), d) for v, d in zip(values, dtypes)]
    results = map(wrap, values)
    return treedef.unflatten(
        leaf * (1.0 if mean else stand_in(_count(axes))) if number else next(results)
        for leaf, number in zip(leaves, numbers)
    )


def psum(x: Any, axis_name: AxisName) -> Any:
    """The sum over the participants. Bools are counted, and a Python number stays one."""
    return _reduce(x, _axes("psum", axis_name), mean=False)


def pmean(x: Any, axis_name: AxisName) -> Any:
    """The mean over the participants; float32 for integers."""
    return _reduce(x, _axes("pmean", axis_name), mean=True)


def _gathered(x: Raw, axes: Axes, dim: int, tiled: bool) -> Raw:
    if not tiled:
        x = p.reshape(x, shape=(*x.shape[:dim], 1, *x.shape[dim:]))
    for axis in reversed(axes):
        (x,) = c.all_gather(x, dim=dim, **axis)
    return x


def pmax(x: Any, axis_name: AxisName) -> Any:
    """The elementwise maximum over the participants. It gathers, so keep `x` small."""
    axes = _axes("pmax", axis_name)
    return _each(lambda x: p.reduce_max(_gathered(x, axes, 0, False), axes=(0,)), x)


def pmin(x: Any, axis_name: AxisName) -> Any:
    """The elementwise minimum over the participants. It gathers, so keep `x` small."""
    axes = _axes("pmin", axis_name)
    return _each(lambda x: p.reduce_min(_gathered(x, axes, 0, False), axes=(0,)), x)


def all_gather(x: Any, axis_name: AxisName, *, axis: int = 0, tiled: bool = False) -> Any:
    """Every participant's `x`: stacked along a new `axis`, or with `tiled` joined along it."""
    axes = _axes("all_gather", axis_name)

    def gather(x: Raw) -> Raw:
        return _gathered(x, axes, as_axis("all_gather", axis, len(x.shape) + (not tiled)), tiled)

    return _each(gather, x)


def _divisible(function: str, x: Raw, axis: int, count: Size, tiled: bool) -> int:
    dim = as_axis(function, axis, len(x.shape))
    if x.shape[dim] % count != 0 if tiled else x.shape[dim] != count:
        need = "a multiple of that size" if tiled else "that size, or a multiple with tiled=True"
        raise ValueError(
            f"{function}: there are {count} participants, so axis {axis} must have {need}, but "
            f"the shape is {x.shape}"
        )
    return dim


def reduce_scatter(
    x: Any, axis_name: AxisName, *, scatter_dimension: int = 0, tiled: bool = False
) -> Any:
    """Participant i gets entry i of the sum along `scatter_dimension`, or with `tiled` block i."""
    axes = _axes("reduce_scatter", axis_name)

    def scatter(x: Raw) -> Raw:
        dim = _divisible("reduce_scatter", x, scatter_dimension, _count(axes), tiled)
        x = _countable(x)
        for axis in axes:
            (x,) = c.reduce_scatter(x, dim=dim, **axis)
        return x if tiled else p.reshape(x, shape=without(x.shape, [dim]))

    return _each(scatter, x)


def all_to_all(
    x: Any, axis_name: AxisName, split_axis: int, concat_axis: int, *, tiled: bool = False
) -> Any:
    """Participant i gets everyone's entry i along `split_axis`, stacked along `concat_axis`.

    With `tiled` it gets their block i, joined along `concat_axis`.
    """
    axes = _axes("all_to_all", axis_name)

    def exchange(x: Raw) -> Raw:
        split = _divisible("all_to_all", x, split_axis, _count(axes), tiled)
        concat = as_axis("all_to_all", concat_axis, len(x.shape))
        rows = c.to_rows(x, _count(axes), split)
        block = rows.shape[1:]
        rows = p.reshaped(rows, (*(axis["size"] for axis in axes), *block))
        for dim, axis in enumerate(axes):
            (rows,) = c.all_to_all(rows, split=dim, concat=dim, **axis)
        if tiled:
            return c.from_rows(p.reshaped(rows, (_count(axes), *block)), concat)
        return p.move_axis(p.reshaped(rows, (_count(axes), *replaced(block, split))), 0, concat)

    return _each(exchange, x)


def ppermute(x: Any, axis_name: str, perm: Sequence[tuple[int, int]]) -> Any:
    """Sends `x` along the `(source, destination)` pairs; who is sent nothing gets zeros."""
    axes = _axes("ppermute", axis_name)
    if len(axes) != 1:
        raise ValueError(f"ppermute works along one named axis, but got {axis_name}")
    size, pairs = axes[0]["size"], tuple(tuple(as_size("ppermute", i) for i in a) for a in perm)
    if any(len(pair) != 2 or not all(0 <= i < size for i in pair) for pair in pairs):
        raise ValueError(
            f"ppermute: perm must hold (source, destination) pairs from 0 to {size - 1}, but is "
            f"{list(pairs)}"
        )
    if any(len(set(side)) < len(side) for side in zip(*pairs)):
        raise ValueError(f"ppermute: a source or a destination appears twice in {list(pairs)}")
    return _each(lambda x: c.ppermute(x, pairs=pairs, **axes[0])[0], x)
