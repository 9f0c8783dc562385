"""An array's values between its elements."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .. import numpy as xp
from ..ir import is_inexact
from ..tensors.handle import ArrayLike, tensor_of
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from .operands import floats, one_of

__all__ = ["map_coordinates"]

_FOLDS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "constant": lambda i, n: xp.clip(i, 0, n - 1),
    "nearest": lambda i, n: xp.clip(i, 0, n - 1),
    "wrap": lambda i, n: i % n,
    "mirror": lambda i, n: n - 1 - abs(i % max(2 * n - 2, 1) - (n - 1)),
    "reflect": lambda i, n: xp.minimum(i % (2 * n), (-1 - i) % (2 * n)),
}


def blend(read: Callable[..., Tensor], axes: Sequence[Sequence[tuple[Tensor, Any]]]) -> Tensor:
    """The sum of `read(indices)` over a cell's corners. Each axis lists its (index, weight)."""
    corners = (zip(*corner) for corner in itertools.product(*axes))
    terms = (functools.reduce(operator.mul, weights) * read(at) for at, weights in corners)
    return functools.reduce(operator.add, terms)


def _rounded(x: Tensor) -> Tensor:
    """Halves go away from zero."""
    return xp.trunc(x) + xp.trunc(2 * (x - xp.trunc(x)))


@entry_point
def map_coordinates(
    input: ArrayLike, coordinates: Any, order: int, mode: str = "constant", cval: ArrayLike = 0.0
) -> Tensor:
    """`input` at fractional indices, one array for each axis: the nearest (`order=0`), or linear.

    `mode` extends it by `cval`, or as "nearest", "wrap", "mirror" or "reflect". As in JAX,
    "constant" and "wrap" are what SciPy calls "grid-constant" and "grid-wrap".
    """
    name, image = "map_coordinates", tensor_of(input)
    one_of(name, "order", order, 0, 1)
    one_of(name, "mode", mode, *_FOLDS)
    if len(coordinates) != image.ndim or not image.ndim or 0 in image._shape:
        raise ValueError(
            f"{name}: expected one array of coordinates for each axis of an input that is not "
            f"empty, but got {len(coordinates)} for the shape {image.shape}"
        )

    def neighbours(x: Tensor) -> list[tuple[Tensor, Any]]:
        start = xp.floor(x) if order else _rounded(x)
        index = xp.clip(xp.nan_to_num(start), -(2.0**60), 2.0**60).astype(xp.int64)
        if order == 0:
            return [(index, xp.where(xp.isnan(x), x, 1) if is_inexact(image.dtype) else 1)]
        return [(index, 1 - (x - start)), (index + 1, x - start)]

    def read(at: Sequence[Tensor]) -> Tensor:
        folded = tuple(map(_FOLDS[mode], at, image.shape))
        if mode != "constant":
            return image[folded]
        inside = functools.reduce(operator.and_, map(operator.eq, at, folded))
        return xp.where(inside, image[folded], xp.asarray(cval, image.dtype))

    out = blend(read, [neighbours(x) for x in floats(name, *coordinates)])
    return (_rounded(out) if order and not is_inexact(image.dtype) else out).astype(image.dtype)
