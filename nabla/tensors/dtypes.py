"""Dtypes, their spellings and their promotion."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ir.types import (
    BFLOAT16,
    BY_NAME,
    COMPLEXES,
    DTYPES,
    FLOATS,
    INEXACT,
    complex_dtype,
    real_dtype,
)


class DType:
    """The supported dtypes. Each is a NumPy dtype."""

    bool = np.dtype("bool")
    int8 = np.dtype("int8")
    int16 = np.dtype("int16")
    int32 = np.dtype("int32")
    int64 = np.dtype("int64")
    uint8 = np.dtype("uint8")
    uint16 = np.dtype("uint16")
    uint32 = np.dtype("uint32")
    uint64 = np.dtype("uint64")
    bfloat16 = BFLOAT16
    float16 = np.dtype("float16")
    float32 = np.dtype("float32")
    float64 = np.dtype("float64")
    complex64 = np.dtype("complex64")
    complex128 = np.dtype("complex128")


CANONICAL = {dtype: dtype for dtype in DTYPES}


def as_dtype(spec: Any, name: str = "") -> np.dtype:
    """Accepts `nb.DType`'s, NumPy's and MAX's dtypes, their names, and Python's number types."""
    if spec is float or spec is int or spec is bool or spec is complex:
        return python_dtype(spec)
    try:
        if type(spec).__module__.startswith("max."):
            return BY_NAME[spec.name]
        if spec is not None:
            return CANONICAL[np.dtype(spec).newbyteorder("=")]
    except (TypeError, ValueError, KeyError):
        pass
    remedy = f"use {', '.join(sorted(BY_NAME))}"
    if type(spec) is int:  # as in zeros(2, 3)
        remedy = "if it is a size, give the shape as one tuple"
    raise TypeError(f"{name and name + ': '}{spec!r:.80} is not a supported dtype; {remedy}")


class _Default(threading.local):
    dtype = DType.float32
    x64 = False  # JAX's mode, which also widens the random integers


_default = _Default()


def default_float() -> np.dtype:
    """The dtype that this thread's creation functions give when they are told none."""
    return _default.dtype


def drawn_bits() -> int:
    """The width of `randint` and `bits` when they are told no dtype. It decides the numbers."""
    return 64 if _default.x64 else 32


def python_dtype(kind: type) -> np.dtype:
    """The dtype that a Python number takes when it meets no tensor."""
    if kind is float:
        return _default.dtype if _default.dtype in FLOATS else DType.float32
    if kind is complex:
        return complex_dtype(inexact_dtype())
    return DType.int64 if kind is int else DType.bool


def inexact_dtype() -> np.dtype:
    """The float that integers become in `/` or `sin`: never 16 bits, which few of them fit."""
    return DType.float64 if _default.dtype == DType.float64 else DType.float32


def dtype_or_default(spec: Any, name: str = "") -> np.dtype:
    """`as_dtype`, with None for the default float."""
    return default_float() if spec is None else as_dtype(spec, name)


def extremes(dtype: np.dtype) -> tuple[Any, Any]:
    """The lowest and the highest value."""
    if dtype in FLOATS:
        return -math.inf, math.inf
    return (False, True) if dtype == DType.bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@contextlib.contextmanager
def default_dtype(dtype: Any) -> Iterator[np.dtype]:
    """Within the block, Python's floats, `zeros` and the like take this dtype, not float32."""
    outer, _default.dtype = _default.dtype, as_dtype(dtype, "default_dtype")
    try:
        yield _default.dtype
    finally:
        _default.dtype = outer


@functools.cache
def promote_types(a: np.dtype, b: np.dtype) -> np.dtype:
    """JAX's lattice: an integer never widens a float."""
    if a in COMPLEXES or b in COMPLEXES:
        return complex_dtype(promote_types(real_dtype(a), real_dtype(b)))
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    if a != b and a in FLOATS and a.itemsize == b.itemsize:
        return DType.float32
    if a in FLOATS:
        return a if a.itemsize >= b.itemsize else b
    return np.promote_types(a, b)


def promote_weak(dtype: np.dtype | None, kind: type) -> np.dtype:
    """The dtype after meeting a scalar of this kind, which counts only if it is of a higher one."""
    if dtype is not None and kind is float:
        return dtype if dtype in INEXACT else inexact_dtype()
    if dtype is not None and kind is complex:
        return complex_dtype(promote_weak(dtype, float))
    return python_dtype(kind) if dtype is None or dtype == DType.bool else dtype
