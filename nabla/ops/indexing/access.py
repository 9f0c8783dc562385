"""NumPy's indexing: `x[key]`, `x[key] = v` and `x.at[key]`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import primitives as p
from ...ir.types import INEXACT
from ...tensors import handle as h
from ...tensors.handle import HOST, ArrayLike, host_value, unwrap, wrap
from ...tensors.tensor import Tensor
from ..elementwise import where
from .keys import Selection, as_mode

_BASIC = frozenset([int, slice, type(None), type(...), np.int64, np.int32])


def _is_basic(key: Any) -> bool:
    return type(key) in _BASIC or (type(key) is tuple and _BASIC.issuperset(map(type, key)))


def get(x: Tensor, key: Any, mode: str | None = None, fill_value: ArrayLike = None) -> Tensor:
    """x[key]."""
    if mode is None and (host := host_value(x)) is not None:
        try:
            if _is_basic(key):
                return wrap(host[key])
            if (
                (rows := host_value(key)) is not None
                and rows.dtype.kind == "i"
                and host.size > 0 < host.ndim
            ):
                return wrap(host.take(rows, 0))
        except (IndexError, TypeError, ValueError, OverflowError):
            pass  # said below in our own words
    value, mode = unwrap(x), as_mode("indexing", mode, fill_value)
    return wrap(Selection("indexing", value.shape, key, mode).read(value, fill_value))


def updated(x: Tensor, key: Any, values: ArrayLike, op: str, mode: str | None = None) -> Tensor:
    """x with the values set, added and so on at the key. It keeps its dtype."""
    if op != "set" and x.dtype not in INEXACT and h.result_dtype([values]) in INEXACT:
        raise TypeError(f"indexing: cannot update {x.dtype} with floats; convert with .astype(...)")
    value, update = unwrap(x), unwrap(values, x.dtype)
    if op == "set" and mode is None and type(update) in HOST and _is_basic(key):
        if (host := host_value(x)) is not None:
            try:
                (out := np.array(host))[key] = update
                return wrap(out)
            except (IndexError, TypeError, ValueError, OverflowError):
                pass  # said below in our own words
    selection = Selection("indexing", value.shape, key, as_mode("indexing", mode), writing=True)
    return wrap(selection.write(value, update, op))


def _mode(mode: str | None, hints: dict[str, bool]) -> str | None:
    """Passes the mode on, if it comes with no other keywords than JAX's hints."""
    if hints and (stray := hints.keys() - {"unique_indices", "indices_are_sorted"}):
        raise TypeError(f"indexing: .at[...] takes no keyword {min(stray)!r}")
    return mode


class At:
    """`x.at[key]`: reads or updates the part at a key, and leaves x as it is.

    `mode` says what an index out of range does: "raise" an IndexError, "clip" to the nearest
    element, or "fill" and "drop", which read `fill_value` and write nothing. Repeated indices all
    count; for `set` the last one wins. `unique_indices` and `indices_are_sorted` are hints to
    JAX's compiler, and change nothing here.
    """

    __slots__ = ("_key", "_x")

    def __init__(self, x: Tensor, key: Any = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> At:
        return At(self._x, key)

    def __call__(self, key: Any, values: ArrayLike) -> Tensor:
        return self[key].set(values)

    def get(
        self, *, mode: str | None = None, fill_value: ArrayLike = None, **hints: bool
    ) -> Tensor:
        return get(self._x, self._key, _mode(mode, hints), fill_value)

    def set(self, values: ArrayLike, *, mode: str | None = None, **hints: bool) -> Tensor:
        return updated(self._x, self._key, values, "set", _mode(mode, hints))

    def add(self, values: ArrayLike, *, mode: str | None = None, **hints: bool) -> Tensor:
        return updated(self._x, self._key, values, "add", _mode(mode, hints))

    def subtract(self, values: ArrayLike, *, mode: str | None = None, **hints: bool) -> Tensor:
        return -(-self._x).at[self._key].add(values, mode=mode, **hints)

    def multiply(self, values: ArrayLike, *, mode: str | None = None, **hints: bool) -> Tensor:
        return updated(self._x, self._key, values, "mul", _mode(mode, hints))

    mul = multiply

    def power(self, values: ArrayLike, *, mode: str | None = None, **hints: bool) -> Tensor:
        ones = wrap(p.full(self._x._shape, 1, self._x.dtype))
        exponents = ones.at[self._key].multiply(values, mode=mode, **hints)
        # Elsewhere x ** 1 would do, but for the NaN that its slope in the exponent has at x < 0.
        missed = ones.astype(bool).at[self._key].set(False, mode=mode)
        return where(missed, self._x, self._x**exponents)

    def divide(self, values: ArrayLike, *, mode: str | None = None, **hints: bool) -> Tensor:
        ones = wrap(p.full(self._x._shape, 1, self._x.dtype))
        return self._x / ones.at[self._key].multiply(values, mode=mode, **hints)

    def min(self, values: ArrayLike, *, mode: str | None = None, **hints: bool) -> Tensor:
        return updated(self._x, self._key, values, "min", _mode(mode, hints))

    def max(self, values: ArrayLike, *, mode: str | None = None, **hints: bool) -> Tensor:
        return updated(self._x, self._key, values, "max", _mode(mode, hints))
