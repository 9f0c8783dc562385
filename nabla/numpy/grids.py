"""`mgrid`, `ogrid` and `r_`, which make arrays from slices; and indices into a grid."""

from __future__ import annotations

import math
from typing import Any

from ..ops import elementwise as e
from ..ops.creation import arange, linspace, meshgrid
from ..ops.indexing.keys import as_index
from ..ops.shaping import concatenate, stack
from ..tensors.handle import as_shape, promote, require, scalar_kind, tensor_of, wrap
from ..tensors.tensor import Tensor


def _points(name: str, key: Any) -> Tensor:
    """As `arange`; but a step such as 5j asks for so many points, with both ends among them."""
    if type(key) is not slice or key.stop is None:
        raise TypeError(f"{name}: takes slices with a stop, as in {name}[0:5], but got {key!r:.60}")
    start = 0 if key.start is None else key.start
    if scalar_kind(key.step) is complex:
        return linspace(start, key.stop, int(abs(key.step)))
    return arange(start, key.stop, key.step)


class _Grid:
    """`mgrid[0:2, 0:1:5j]` stacks the coordinates of a grid; `ogrid` lists them, not broadcast."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, key: Any) -> Any:
        if type(key) is not tuple:
            return _points(self._name, key)
        axes = map(wrap, promote(*(_points(self._name, item) for item in key)))
        grids = meshgrid(*axes, indexing="ij", sparse=self._name == "ogrid")
        return grids if self._name == "ogrid" else stack(grids)


class _Joined:
    """`r_[0:3, 7, x]` joins ranges, numbers and arrays along the first axis."""

    def __getitem__(self, key: Any) -> Tensor:
        items = key if type(key) is tuple else (key,)
        if any(type(item) is str for item in items):
            raise TypeError("r_ takes no directive such as '0,2'; use concatenate or column_stack")
        parts = promote(*(_points("r_", x) if type(x) is slice else x for x in items))
        return concatenate([wrap(x).reshape(x.shape or (1,)) for x in parts])


mgrid, ogrid, r_ = _Grid("mgrid"), _Grid("ogrid"), _Joined()


def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Tensor:
    """Undoes `unravel_index`. Out of range, `mode` may "raise", "wrap" or "clip", axis by axis."""
    name = "ravel_multi_index"
    dims = as_shape(name, dims)
    modes = [mode] * len(dims) if isinstance(mode, str) else list(mode)
    if not len(multi_index) == len(modes) == len(dims):
        raise ValueError(f"{name}: the shape {dims} needs {len(dims)} coordinates, and modes")
    if order not in ("C", "F") or not {*modes} <= {"raise", "wrap", "clip"}:
        raise ValueError(
            f'{name}: takes the order "C" or "F" and the modes "raise", "wrap" and "clip", not '
            f"{order!r} and {mode!r}"
        )
    flat = tensor_of(0)
    for axis, (given, n, how) in enumerate(zip(multi_index, dims, modes)):
        index = wrap(as_index(name, given))
        if how == "raise" or n == 0:
            message = f"{name}: the coordinate {{}} is outside axis {axis} of the shape {dims}"
            require((index >= 0) & (index < n), message, index)
        else:
            index = index % n if how == "wrap" else e.minimum(e.relu(index), n - 1)
        flat = flat + index * math.prod(dims[axis + 1 :] if order == "C" else dims[:axis])
    return flat
