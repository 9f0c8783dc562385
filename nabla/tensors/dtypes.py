"""Dtypes, their spellings and their promotion."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ir.types import BFLOAT16, BY_NAME, DTYPES, FLOATS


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


DEFAULTS: dict[type, np.dtype] = {bool: DType.bool, int: DType.int64, float: DType.float32}
CANONICAL = {dtype: dtype for dtype in DTYPES}


def as_dtype(spec: Any, name: str = "") -> np.dtype:
    """Accepts `nb.DType`'s, NumPy's and MAX's dtypes, their names, and float, int and bool."""
    if spec is float or spec is int or spec is bool:
        return DEFAULTS[spec]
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


_default = _Default()


def default_float() -> np.dtype:
    """The dtype that this thread's creation functions give when they are told none."""
    return _default.dtype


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
    """Within the block, `zeros`, `asarray([1.0])` and the like make this dtype, not float32."""
    outer, _default.dtype = _default.dtype, as_dtype(dtype, "default_dtype")
    try:
        yield _default.dtype
    finally:
        _default.dtype = outer


@functools.cache
def promote_types(a: np.dtype, b: np.dtype) -> np.dtype:
    """JAX's lattice: an integer never widens a float."""
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    if a != b and a in FLOATS and a.itemsize == b.itemsize:
        return DType.float32
    if a in FLOATS:
        return a if a.itemsize >= b.itemsize else b
    return np.promote_types(a, b)


def promote_weak(dtype: np.dtype | None, kind: type) -> np.dtype:
    """The dtype after meeting a scalar of this kind, which counts only if it is of a higher one."""
    if dtype is None or (kind is float and dtype not in FLOATS) or dtype == DType.bool:
        return DEFAULTS[kind]
    return dtype
