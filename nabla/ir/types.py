"""The type of a value: its shape, dtype and device."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .dims import Size

Shape = tuple[Size, ...]
Axes = tuple[int, ...]
Raw = Any  # an ndarray, a NumPy scalar, a DeviceArray or a tracer; all have shape and dtype

BFLOAT16, BOOL = np.dtype(ml_dtypes.bfloat16), np.dtype(bool)
FLOATS = frozenset([BFLOAT16, *map(np.dtype, ("float16", "float32", "float64"))])
INTEGERS = frozenset(np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64))
COMPLEXES = frozenset(map(np.dtype, ("complex64", "complex128")))
# FLOATS, NUMBERS and REALS hold no complex dtype, so code that asks for them refuses one.
NUMBERS, BITS = FLOATS | INTEGERS, INTEGERS | {BOOL}
REALS, INEXACT, ARITHMETIC = NUMBERS | {BOOL}, FLOATS | COMPLEXES, NUMBERS | COMPLEXES
DTYPES = REALS | COMPLEXES
BY_NAME = {dtype.name: dtype for dtype in DTYPES}


def is_float(dtype: np.dtype) -> bool:
    return dtype in FLOATS


def is_inexact(dtype: np.dtype) -> bool:
    """Whether it is a float or complex, and so can carry a derivative."""
    return dtype in INEXACT


def real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a value's real part."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype in COMPLEXES else dtype


def complex_dtype(dtype: np.dtype) -> np.dtype:
    """The narrowest complex dtype that holds this float or complex one."""
    return np.dtype("complex128" if real_dtype(dtype).itemsize == 8 else "complex64")


def refuse_complex(name: str, *dtypes: np.dtype) -> None:
    for dtype in COMPLEXES.intersection(dtypes):
        raise TypeError(f"{name} does not take {dtype}; pass the .real, the .imag or the abs()")


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums are taken."""
    return np.dtype("float32") if dtype.itemsize == 2 and is_float(dtype) else dtype


class Device(NamedTuple):
    """Where a tensor lives: `kind` is "cpu" or "gpu"."""

    kind: str
    id: int = 0

    @property
    def platform(self) -> str:
        """JAX's name for `kind`."""
        return self.kind

    def __repr__(self) -> str:
        return f"Device(type={self.kind},id={self.id})"


CPU = Device("cpu")


class ArrayType(NamedTuple):
    shape: Shape
    dtype: np.dtype
    device: Device = CPU

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    def with_shape(self, shape: Shape) -> ArrayType:
        return ArrayType(shape, self.dtype, self.device)

    def matches(self, other: ArrayType) -> bool:
        """Whether one can stand for the other; a host value follows its partners to a device."""
        return self.shape == other.shape and self.dtype == other.dtype

    def __repr__(self) -> str:
        tag = self.dtype.name.replace("float", "f").replace("int", "i").replace("complex", "c")
        place = "" if self.device == CPU else f"@{self.device.kind}:{self.device.id}"
        return f"{tag}[{','.join(map(str, self.shape))}]{place}"


class DeviceArray:
    """A buffer in an accelerator's memory. A backend subclasses it to supply the two copies."""

    in_use = False  # lets eager ops skip looking for one until the first is made

    def __init__(self, buffer: Any, type: ArrayType) -> None:
        DeviceArray.in_use = True
        self.buffer, self.type, self.shape, self.dtype = buffer, type, type.shape, type.dtype

    def to_host(self) -> np.ndarray:
        raise NotImplementedError

    def wait(self) -> None:
        """Returns once the device has written the buffer."""
        self.to_host()

    @classmethod
    def from_host(cls, array: np.ndarray, device: Device) -> DeviceArray:
        raise NotImplementedError


def type_of(x: Raw) -> ArrayType:
    if isinstance(x, (np.ndarray, np.generic)):
        return tuple.__new__(ArrayType, (x.shape, x.dtype, CPU))
    return x.type
