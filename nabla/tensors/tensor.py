"""`Tensor`: a handle on a raw value.

Its methods call the array functions, which need the class first. So they are written as classes of
their own, in `ops/methods/`, `tape.py` and `compat/methods.py`, and `extends_tensor` copies them
here. `tensor.pyi` tells editors and type checkers where to find them.
"""

from __future__ import annotations

import math
from typing import TypeVar

import numpy as np

from ..interpreters.record import Leaf
from ..ir import ArrayType, Device, Raw, Shape, type_of
from .number import stand_in

T = TypeVar("T", bound=type)


class Tensor:
    """An n-dimensional array. Its value never changes; `x[i] = v` points it at a new one."""

    __slots__ = ("__weakref__", "_born", "_leaf", "_value")
    __array_priority__ = 100
    _value: Raw
    _born: int
    _leaf: Leaf | None  # its own; a copy of the handle has the value but not the leaf

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        value = self._value
        return value.shape if type(value) is np.ndarray else tuple(map(stand_in, value.shape))

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of the elements."""
        return self._value.dtype

    @property
    def type(self) -> ArrayType:
        """The shape, dtype and device together."""
        return self._type.with_shape(self.shape)

    @property
    def device(self) -> Device:
        """Where the value lives."""
        return self._type.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._value.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return stand_in(self._size)

    # The same for the library, with a dynamic size as the IR has it: see `number.py`.
    _shape = property(lambda self: self._value.shape)
    _size = property(lambda self: math.prod(self._value.shape))
    _type = property(lambda self: type_of(self._value))


def extends_tensor(members: T) -> T:
    """A class decorator that gives `Tensor` all that the class defines."""
    for name, member in vars(members).items():
        if not name.startswith("__") or callable(member):
            setattr(Tensor, name, member)
    return members
