"""The hidden stream of keys behind the random functions that take none.

Draw number n is the stream's key with n folded in. A compiled function takes the key and the
position as inputs, so it draws what the eager function would. Each lane of a `vmap` and each step
of a loop has a stream of its own; the `vmap` inside a Jacobian does not.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np

from ..ir import Raw, type_of
from ..primitives.threefry import fold_in
from .dtypes import DType
from .handle import ArrayLike, is_array_like, unwrap
from .scope import scopes


def as_key(name: str, key: ArrayLike, what: str = "the first argument") -> Raw:
    value = unwrap(key) if is_array_like(key) else None
    if value is None or value.dtype != DType.uint32 or value.shape[-1:] != (2,):
        found = type(key).__name__ if value is None else type_of(value)
        raise TypeError(
            f"{name}: {what} must be a key (ui32[2]), but is {found}; "
            "make one with nb.random.key(seed)"
        )
    if value.shape != (2,):
        raise ValueError(
            f"{name}: takes one key, but got keys of shape {value.shape}; use nb.vmap over them"
        )
    return value


class Stream:
    count = 0  # how many draws have been handed out
    _lock = threading.Lock()

    def key(self) -> Raw:
        raise NotImplementedError

    def position(self, slot: int) -> Raw:
        return np.array(slot, DType.int64)

    def reserve(self, draws: int = 1) -> int:
        """Takes the next draws, and returns the slot of the first."""
        with self._lock:
            self.count += draws
            return self.count - draws

    def draw(self, slot: int) -> Raw:
        return fold_in(self.key(), self.position(slot))


class GlobalStream(Stream):
    words = np.zeros(2, DType.uint32)

    def key(self) -> Raw:
        return self.words


class LaneStream(Stream):
    """Costs one draw of the enclosing stream, and nothing at all unless it is used."""

    def __init__(self, index: Callable[[], Raw]) -> None:
        self.parent, self.index = current_stream(), index
        self.slot: int | None = None

    def key(self) -> Raw:
        if self.slot is None:
            self.slot = self.parent.reserve()
        # Computed anew each time: a kept key could belong to a branch that is no longer traced.
        return fold_in(self.parent.draw(self.slot), self.index())


GLOBAL = GlobalStream()


def current_stream() -> Stream:
    return scopes.stream or GLOBAL


def next_key() -> Raw:
    stream = current_stream()
    return stream.draw(stream.reserve())
