"""The checks and conversions that the functions of `nabla.scipy` share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir.types import FLOATS, INEXACT
from ..ops.elementwise import operands
from ..tensors.handle import ArrayLike, broadcast_shapes, wide, wrap
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point


def floats(name: str, *xs: ArrayLike) -> list[Tensor]:
    """Tensors of one float dtype."""
    return [wrap(x) for x in operands(name, FLOATS, *xs)]


def inexact(name: str, *xs: ArrayLike) -> list[Tensor]:
    """Tensors of one float or complex dtype."""
    return [wrap(x) for x in operands(name, INEXACT, *xs)]


def widened(name: str, *xs: ArrayLike) -> tuple[list[Tensor], np.dtype]:
    """Floats of at least 32 bits that broadcast together, and the dtype for the result."""
    values = floats(name, *xs)
    broadcast_shapes(name, *(x._shape for x in values))
    return [*map(wide, values)], values[0].dtype


def elementwise(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A formula in `widened` Tensors, as a function of anything array-like."""
    signature = inspect.signature(formula)

    @entry_point
    @functools.wraps(formula)
    def function(*args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        if kwargs or len(args) != len(signature.parameters):
            args = bound(formula.__name__, signature, args, kwargs)
        values, dtype = widened(formula.__name__, *args)
        return formula(*values).astype(dtype)

    return function


def bound(name: str, signature: inspect.Signature, args: Any, kwargs: Any) -> tuple[Any, ...]:
    try:
        arguments = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}({', '.join(signature.parameters)}): {error}") from None
    arguments.apply_defaults()
    return arguments.args


def one_of(name: str, what: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise ValueError(f"{name}: {what} must be {' or '.join(map(repr, allowed))}, not {value!r}")
