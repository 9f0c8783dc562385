"""The checks of arguments that layers and losses share."""

from __future__ import annotations

from typing import Any

from .. import primitives as p
from ..ir import Shape
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_size, same_size, unwrap, wrap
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


def integers(name: str, what: str, values: ArrayLike) -> Tensor:
    if (values := wrap(unwrap(values))).dtype.kind not in "iu":
        raise TypeError(f"{name}: each {what} must be an integer, but they are {values.dtype}")
    return values.astype(DType.int64)


def in_range(name: str, what: str, values: ArrayLike, count: Any) -> Tensor:
    """The values as int64. Unlike an index, a class or a token does not count from the end."""
    values = integers(name, what, values)
    message = f"{name}: the {what} {{}} is outside the range from 0 to {count - 1}"
    ok = (values >= 0) & (values < count)
    p.check(unwrap(ok), unwrap(values), error="IndexError", message=message)
    return values


def check_probability(name: str, p: float, what: str = "the dropout probability") -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"{name}: {what} must be in [0, 1], but is {p}")
    return p
