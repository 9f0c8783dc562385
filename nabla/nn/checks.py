"""The checks of arguments that layers and losses share."""

from __future__ import annotations

import math
from typing import Any

from ..errors import warn
from ..ir import Shape
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_size, require, same_size, scalar_kind, unwrap, wrap
from ..tensors.tensor import Tensor
from .module import Module


def positive(layer: Module, **sizes: Any) -> list[int]:
    """The sizes as ints, each of which must be at least 1."""
    name = type(layer).__name__
    for key, size in sizes.items():
        if as_size(f"{name}: {key}", size) < 1:
            raise ValueError(f"{name}: {key} must be at least 1, but is {size}")
    return [int(size) for size in sizes.values()]


def configure(layer: Module, **options: Any) -> None:
    """Sets the options that differ from the class's attributes, which hold the defaults.

    A layer pickled before an option existed then has the same tree structure as a new one.
    """
    for name, value in options.items():
        if value != getattr(type(layer), name):
            setattr(layer, name, value)


def require_features(layer: Module, x: ArrayLike, *sizes: int, rank: int = 0) -> None:
    """Checks the last axes of a layer's input, and that it has at least `rank` axes."""
    shape = unwrap(x).shape
    if shape[max(len(shape) - len(sizes), 0) :] != sizes or len(shape) < rank:
        expected = ", ".join(["...", *["n"] * (rank - len(sizes)), *map(str, sizes)])
        raise ValueError(
            f"{type(layer).__name__}: expected the shape ({expected}), but got {shape}"
        )


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(m == 1 or same_size(m, n) for m, n in pairs)


def per_feature(name: str, what: str, value: ArrayLike, y: Tensor, axes: Any = (-1,)) -> ArrayLike:
    """A weight or bias for y's features, on these negative `axes`. It may vary by example too."""
    if scalar_kind(value):
        return value
    shape, full = unwrap(value).shape, y._shape
    if shape in (full[-1:], (1, *full[-1:])) and axes == (-1,):
        return value
    rank = max(len(shape), y.ndim, 1)
    own, full = ((1,) * (rank - len(s)) + s for s in (shape, full))
    given, features = (tuple([s[axis] for axis in axes]) for s in (own, full))
    where = "the last axis" if axes == (-1,) else f"the axes {axes}"
    message = f"{name}: {what} has shape {shape}, but the features of {y._shape} are on {where}"
    is_across = math.prod(given) == 1 and math.prod(own) != 1  # it varies on other axes alone
    if not broadcasts_to(given, features) or (is_across and not broadcasts_to(own, full)):
        raise ValueError(message)
    if is_across and math.prod(own) == math.prod(features):
        advice = "; reshape it to lie along them, or broadcast it yourself if it is meant as it is"
        if axes == (-1,):
            raise ValueError(message + advice)
        warn(message + advice)  # over other axes, a weight for each channel is common
    return value


def integers(name: str, what: str, values: ArrayLike) -> Tensor:
    if (values := wrap(unwrap(values))).dtype.kind not in "iu":
        raise TypeError(f"{name}: each {what} must be an integer, but they are {values.dtype}")
    return values.astype(DType.int64)


def in_range(name: str, what: str, values: ArrayLike, count: Any) -> Tensor:
    """The values as int64. Unlike an index, a class or a token does not count from the end."""
    values = integers(name, what, values)
    message = f"{name}: the {what} {{}} is outside the range from 0 to {count - 1}"
    ok = (values >= 0) & (values < count)
    require(ok, message, values, "IndexError")
    return values


def check_probability(name: str, p: float, what: str = "the dropout probability") -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"{name}: {what} must be in [0, 1], but is {p}")
    return p
