"""Keeps channels last from one op to the next, although PyTorch has them on axis 1.

A convolution computes with its channels last, and moves them back. `first` remembers what it
moved, and `last` takes that up again. So in conv, norm, relu, conv nothing reads the results in
PyTorch's order, and `compile` drops them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ....ops.shaping import moveaxis
from ....tensors.handle import is_tensor

# By the id of a raw value: that value, which keeps the id in use, and its form with channels last.
_moved: ContextVar[dict[int, Any]] = ContextVar("moved")


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    token = _moved.set({})
    try:
        yield
    finally:
        _moved.reset(token)


def first(x: Any, axis: int = 1) -> Any:
    result = moveaxis(x, -1, axis)
    if axis == 1 and x.ndim > 2:
        _moved.get()[id(result._value)] = result._value, x
    return result


def last(x: Any, axis: int = 1) -> Any:
    known = _moved.get().get(id(x._value))
    return known[1] if known and axis == 1 else moveaxis(x, axis, -1)


def prefer_last(operands: Any) -> bool:
    """Whether a pointwise op can move the channels of all these, and one has them last already."""
    tensors = list(filter(is_tensor, operands))
    return len({x.ndim for x in tensors}) == 1 and any(
        id(x._value) in _moved.get() for x in tensors
    )
