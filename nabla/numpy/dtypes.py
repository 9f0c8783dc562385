"""NumPy's and the array API's ways to name and to ask about dtypes."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..ir import CPU, Device
from ..ir.types import ARITHMETIC, COMPLEXES, DTYPES, FLOATS, INTEGERS, real_dtype
from ..ops.creation import asarray
from ..tensors import dtypes as d
from ..tensors.devices import accelerator_count, as_device, current_device
from ..tensors.handle import is_array, is_array_like, result_dtype, wrap
from ..tensors.tensor import Tensor

_KINDS = {
    "bool": {d.DType.bool},
    "signed integer": {t for t in INTEGERS if t.kind == "i"},
    "unsigned integer": {t for t in INTEGERS if t.kind == "u"},
    "integral": INTEGERS,
    "real floating": FLOATS,
    "complex floating": COMPLEXES,
    "numeric": ARITHMETIC,
}


class ScalarType:
    """Stands for a dtype everywhere, and converts when it is called, as in `float32(1)`."""

    def __init__(self, name: str) -> None:
        self.dtype = d.as_dtype(name)

    def __call__(self, x: Any = 0) -> Tensor:
        return asarray(x, self.dtype)

    def __eq__(self, other: Any) -> Any:
        return other is not None and self.dtype.__eq__(other)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return self.dtype.name


bool_, bfloat16 = ScalarType("bool"), ScalarType("bfloat16")
float16, float32, float64 = (ScalarType(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = ScalarType("complex64"), ScalarType("complex128")
int8, int16, int32, int64 = (ScalarType(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (ScalarType(f"uint{bits}") for bits in (8, 16, 32, 64))


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    smallest_subnormal: float
    resolution: float
    dtype: np.dtype


def _dtype_of(name: str, x: Any) -> np.dtype:
    return d.as_dtype(x.dtype if is_array(x) else x, name)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, of the parts of a complex one, or of a tensor's."""
    if (dtype := real_dtype(_dtype_of("finfo", type))) not in FLOATS:
        raise ValueError(f"finfo: {dtype} is not a float dtype")
    info = ml_dtypes.finfo(dtype)
    return FloatInfo._make(
        [info.bits, *(float(getattr(info, k)) for k in FloatInfo._fields[1:-1]), dtype]
    )


def iinfo(type: Any, /) -> np.iinfo:
    """The limits of an integer dtype, or of a tensor's."""
    if (dtype := _dtype_of("iinfo", type)) not in INTEGERS:
        raise ValueError(f"iinfo: {dtype} is not an integer dtype")
    return np.iinfo(dtype)


def result_type(*operands: Any) -> np.dtype:
    """The dtype in which tensors, dtypes and (weak) scalars meet."""
    if not operands:
        raise ValueError("result_type: needs at least one tensor or dtype")
    stand_in = lambda spec: wrap(np.zeros((), d.as_dtype(spec, "result_type")))
    return result_dtype([x if is_array_like(x) else stand_in(x) for x in operands])


def promote_types(a: Any, b: Any, /) -> np.dtype:
    """The dtype in which two dtypes meet."""
    return d.promote_types(d.as_dtype(a, "promote_types"), d.as_dtype(b, "promote_types"))


def can_cast(source: Any, target: Any, /) -> bool:
    """Whether every value of one dtype is a value of the other, by NumPy's rule."""
    return bool(np.can_cast(_dtype_of("can_cast", source), d.as_dtype(target, "can_cast")))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is of a kind such as "real floating", is another dtype, or one of a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, k) for k in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ValueError(f"isdtype: kind must be a dtype or one of {[*_KINDS]}, not {kind!r}")
    return np.dtype(dtype) in (_KINDS[kind] if isinstance(kind, str) else [np.dtype(kind)])


def issubdtype(dtype: Any, kind: Any, /) -> bool:
    """NumPy's test, for which bfloat16 is `floating` too."""
    if np.issubdtype(dtype, ml_dtypes.bfloat16) and kind in (np.floating, np.inexact, np.number):
        return True
    return bool(np.issubdtype(dtype, kind))


class NamespaceInfo:
    """What the array API lets a library ask about this one."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return current_device()

    def devices(self) -> list[Device]:
        return [CPU, *(Device("gpu", k) for k in range(accelerator_count()))]

    def default_dtypes(self, *, device: Any = None) -> dict[str, np.dtype]:
        """They are the same on every device."""
        as_device(CPU if device is None else device)
        integer = d.DType.int64
        return {
            "real floating": d.default_float(),
            "complex floating": d.python_dtype(complex),
            "integral": integer,
            "indexing": integer,
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, np.dtype]:
        """They are the same on every device."""
        as_device(CPU if device is None else device)
        standard = sorted(DTYPES - {d.DType.float16, d.DType.bfloat16}, key=str)
        return {t.name: t for t in standard if kind is None or isdtype(t, kind)}
