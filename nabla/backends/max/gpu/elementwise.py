"""Elementwise primitives on a GPU: MAX's op where it gives NumPy's answer, else our formula."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from nabla.backends.max.cpu import formulas
from nabla.backends.max.cpu.formulas import mojo_dtype
from nabla.backends.max.cpu.views import Formula, Value
from nabla.ir import is_float

_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "eq": "equal"}
_ON_FLOATS = {"div": "div", "abs": "abs", "floor": "floor", "sqrt": "sqrt"}
_ON_BOOLS = {"and": "logical_and", "or": "logical_or", "xor": "logical_xor", "not": "logical_not"}
# MAX's own are short of digits in float64, where ours take over.
_ON_FLOAT32 = {"sin": "sin", "cos": "cos", "pow": "pow"}
# These call the host's C library for some inputs.
_NEEDS_HOST = re.compile(r"sine|power|gamma")
_NEEDS_HOST_FOR = {"rem": (_FLOAT32, _FLOAT64), "floor_div": (_FLOAT32, _FLOAT64)}
_NEEDS_HOST_FOR |= {"erf": (_FLOAT64,), "erf_inv": (_FLOAT64,)}  # type: ignore[dict-item]

IMPORTS = """\
import extensibility
from extensibility import InputTensor, OutputTensor, foreach
from max.gpu.host import DeviceContext
from std.math import ceil, floor, sqrt
from std.memory import bitcast
from std.utils.coord import Coord

from .angles import acos, acosh, asin, asinh, atan2, atanh, cosh, sinh
from .maths import *
from .special import erf, erf_inv, erfc
"""


def builtin(name: str, dtype: np.dtype) -> str | None:
    """The function of `max.graph.ops` for a primitive on operands of `dtype`."""
    if dtype.kind == "b":
        return _ON_BOOLS.get(name)
    table = _ARITHMETIC | (_ON_FLOATS if is_float(dtype) else {})
    return (table | (_ON_FLOAT32 if dtype == _FLOAT32 else {})).get(name)


def kernel(name: str, result: np.dtype, dtypes: list[np.dtype], **params: Any) -> str | None:
    """The `execute` method of a custom op on flat tensors, or None if only a CPU can compute it."""
    operands = [_operand(i, dtype) for i, dtype in enumerate(dtypes)]
    if name == "threefry":
        value = formulas.threefry(*operands)[params["word"]]
    else:
        value = formulas.apply(name, result, *operands, **params)
    text = _text(value)
    if _NEEDS_HOST.search(text) or formulas.widened(operands[0]).dtype in _NEEDS_HOST_FOR.get(
        name, ()
    ):
        return None
    if mojo_dtype(result) != f"DType.{result.name}":
        text = f"bitcast[DType.{result.name}, width]({text})"
    inputs = "".join(
        f"        x{i}: InputTensor[dtype=DType.{dtype.name}, rank=1, ...],\n"
        for i, dtype in enumerate(dtypes)
    )
    return (
        "    @staticmethod\n"
        "    def execute[target: StaticString](\n"
        f"        result: OutputTensor[dtype=DType.{result.name}, rank=1, ...],\n{inputs}"
        "        ctx: DeviceContext,\n"
        "    ) raises:\n"
        f"        def element[width: Int](at: Coord) {{var}} -> SIMD[DType.{result.name}, width]:\n"
        f"            return {text}\n\n"
        "        foreach[target=target](element, result, ctx)\n"
    )


def _operand(i: int, dtype: np.dtype) -> Formula:
    text = f"x{i}.load[width](at)"
    if mojo_dtype(dtype) != f"DType.{dtype.name}":
        text = f"bitcast[{mojo_dtype(dtype)}, width]({text})"
    return Formula(text, dtype, ())


def _text(value: Value) -> str:
    assert isinstance(value, Formula)
    return f"({value.text.format(*map(_text, value.operands), w='width')})"
