"""DLPack through NumPy, which has no bfloat16: such an array passes it labelled as uint16."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ..ir.types import BFLOAT16

HOST = 1  # DLPack's number for the CPU
_UINT, _BFLOAT = 1, 4
# Where the dtype's code and its count of bits lie in each kind of capsule; see dlpack.h.
_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Changes the code of a 16-bit dtype if it is `old`, and says whether it was."""
    api, function = ctypes.pythonapi, ctypes.PYFUNCTYPE
    name = function(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    if name not in _OFFSETS:
        return False  # NumPy will say what is wrong with it
    address = function(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )(capsule, name)
    dtype = (ctypes.c_uint8 * 2).from_address(address + _OFFSETS[name])
    if found := list(dtype) == [old, 16]:
        dtype[0] = new
    return found


def exported(array: np.ndarray, **options: Any) -> Any:
    """The capsule for `__dlpack__`."""
    if array.dtype != BFLOAT16:
        return array.__dlpack__(**options)
    _relabel(capsule := array.view(np.uint16).__dlpack__(**options), _UINT, _BFLOAT)
    return capsule


class _Relabelling:
    def __init__(self, producer: Any) -> None:
        self.producer, self.is_bfloat = producer, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        self.is_bfloat = _relabel(capsule, _BFLOAT, _UINT)
        return capsule


def imported(producer: Any, **options: Any) -> np.ndarray:
    """`np.from_dlpack`, with its options."""
    array = np.from_dlpack(source := _Relabelling(producer), **options)
    return array.view(BFLOAT16) if source.is_bfloat else array
