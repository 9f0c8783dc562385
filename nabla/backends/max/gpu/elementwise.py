"""Elementwise primitives on a GPU: MAX's op where it gives NumPy's answer, else our formula."""

from __future__ import annotations

from typing import Any

import numpy as np

from nabla.backends.max.cpu import formulas
from nabla.backends.max.cpu.formulas import mojo_dtype
from nabla.backends.max.cpu.views import Formula, Value
from nabla.ir import is_float

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul"}
# Not `div`: MAX multiplies by the reciprocal of a broadcast divisor, which may round or overflow.
_ON_FLOATS = {"abs": "abs", "floor": "floor"}
_ON_BOOLS = {"and": "logical_and", "or": "logical_or", "xor": "logical_xor", "not": "logical_not"}


def builtin(name: str, dtype: np.dtype) -> str | None:
    """The function of `max.graph.ops` for a primitive on operands of `dtype`."""
    if dtype.kind == "b":
        return _ON_BOOLS.get(name)
    return (_ARITHMETIC | (_ON_FLOATS if is_float(dtype) else {})).get(name)


def needs_host(name: str, dtype: np.dtype) -> bool:
    """`kernels/c_library.mojo` has too few digits for this one."""
    return name == "lgamma" and dtype == formulas.FLOAT64


def element(name: str, result: np.dtype, dtypes: list[np.dtype], **params: Any) -> str:
    """The method `element` of a custom op, which computes one element of its result."""
    operands = [_operand(i, dtype) for i, dtype in enumerate(dtypes)]
    if name == "threefry":
        value = formulas.threefry(*operands)[params["word"]]
    elif name in formulas.SPECIAL:
        value = formulas.special(operands[0], name)
    else:
        value = formulas.apply(name, result, *operands, **params)
    text = _text(value)
    if mojo_dtype(result) != f"DType.{result.name}":
        text = f"bitcast[DType.{result.name}, 1]({text})"
    return (
        "    @staticmethod\n"
        f"    def element(x: Operands, i: Int) -> Scalar[DType.{result.name}]:\n"
        f"        return {text}\n\n"
    )


def _operand(i: int, dtype: np.dtype) -> Formula:
    return Formula(f"read[{mojo_dtype(dtype)}](x.{'abcd'[i]}, i)", dtype, ())


def _text(value: Value) -> str:
    assert isinstance(value, Formula)
    if value.bits is not None:
        return f"Int64({value.bits})"  # the order of a polygamma function
    return f"({value.text.format(*map(_text, value.operands), w=1)})"
