"""Interpolation on a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import numpy as xp
from ..tensors.handle import ArrayLike, require
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..tree_util import register_pytree_node_class
from .ndimage import blend
from .operands import floats, inexact, one_of

__all__ = ["RegularGridInterpolator"]

_NAME = "RegularGridInterpolator"


@register_pytree_node_class
class RegularGridInterpolator:
    """Interpolates `values`, whose leading axes lie at the increasing `points`. It is a pytree.

    `method` is "linear" or "nearest". Outside the grid it gives `fill_value`, extrapolates if that
    is None, or raises ValueError with `bounds_error`.
    """

    @entry_point
    def __init__(
        self,
        points: Sequence[ArrayLike],
        values: ArrayLike,
        method: str = "linear",
        bounds_error: bool = False,
        fill_value: ArrayLike = math.nan,
    ) -> None:
        one_of(_NAME, "method", method, "linear", "nearest")
        self.grid, (self.values,) = tuple(floats(_NAME, *points)), inexact(_NAME, values)
        self.method, self.bounds_error, self.fill_value = method, bounds_error, fill_value
        shapes, leading = [x._shape for x in self.grid], self.values._shape[: len(self.grid)]
        if not shapes or shapes != [(n,) for n in leading] or min(leading) < 2:
            raise ValueError(
                f"{_NAME}: expected a vector of two or more points for each leading axis of the "
                f"values, but got {shapes} for the shape {self.values.shape}"
            )
        for axis, x in enumerate(self.grid):
            require(x[1:] > x[:-1], f"{_NAME}: the points of axis {axis} must increase")

    def tree_flatten(self) -> Any:
        """Its tensors, and the rest."""
        return (self.grid, self.values, self.fill_value), (self.method, self.bounds_error)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> RegularGridInterpolator:
        """Undoes `tree_flatten`."""
        new = object.__new__(cls)
        (new.grid, new.values, new.fill_value), (new.method, new.bounds_error) = leaves, static
        return new

    @entry_point
    def __call__(self, xi: Any, method: str | None = None) -> Tensor:
        """The values at points of shape (..., axes), or at a tuple of one array for each axis."""
        method, rank = method or self.method, len(self.grid)
        one_of(_NAME, "method", method, "linear", "nearest")
        several = isinstance(xi, tuple)
        xi = xp.stack(xp.broadcast_arrays(*xi), -1) if several else xp.atleast_1d(xi)
        if xi.ndim == 1 and xi._size % rank == 0 and not several:
            xi = xi.reshape((-1, rank))
        if xi._shape[-1] != rank:
            raise ValueError(f"{_NAME}: the points must have shape (..., {rank}), not {xi.shape}")
        trailing = (..., *[None] * (self.values.ndim - rank))
        axes, outside = [], xp.asarray(False)
        for points, x in zip(self.grid, xp.unstack(xi, axis=-1)):
            i = xp.clip(xp.searchsorted(points, x) - 1, 0, points._size - 2)
            part = (x - points[i]) / (points[i + 1] - points[i])
            linear = [(i, 1 - part[trailing]), (i + 1, part[trailing])]
            nearest = [(i + (part > 0.5), xp.where(xp.isnan(part), part, 1)[trailing])]
            axes.append(linear if method == "linear" else nearest)
            outside = outside | (x < points[0]) | (x > points[-1])
        if self.bounds_error:
            require(~outside, f"{_NAME}: a point lies outside the grid")
        out = blend(lambda at: self.values[at], axes)
        return out if self.fill_value is None else xp.where(outside[trailing], self.fill_value, out)
