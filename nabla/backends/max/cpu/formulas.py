"""Elementwise primitives as Mojo expressions; `kernels/maths.mojo` defines the functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from nabla.backends.max.cpu.loops import mojo_dtype
from nabla.backends.max.cpu.views import Formula, Shape, Value
from nabla.ir import is_float
from nabla.primitives.shape import accumulator

BOOL, UINT8, FLOAT32 = np.dtype(bool), np.dtype("uint8"), np.dtype("float32")
_PER_LANE = 500  # the C library's functions take one lane at a time

# For each primitive, its text and roughly how many cycles it takes per vector.
TABLE: dict[str, tuple[str, int]] = {
    "add": ("{0} + {1}", 1),
    "sub": ("{0} - {1}", 1),
    "mul": ("rounded({0} * {1})", 1),
    "div": ("{0} / {1}", 11),
    "neg": ("-{0}", 1),
    "abs": ("abs({0})", 1),
    "sign": ("sign({0})", 4),
    "floor": ("floor({0})", 1),
    "ceil": ("ceil({0})", 1),
    "round": ("round({0})", 1),
    "maximum": ("maximum({0}, {1})", 2),
    "minimum": ("minimum({0}, {1})", 2),
    "rem": ("rem({0}, {1})", _PER_LANE),
    "floor_div": ("floor_div({0}, {1})", _PER_LANE),
    "eq": ("{0}.eq({1})", 1),
    "ne": ("~{0}.eq({1})", 1),
    "lt": ("{0}.lt({1})", 1),
    "le": ("{0}.le({1})", 1),
    "and": ("{0} & {1}", 1),
    "or": ("{0} | {1}", 1),
    "xor": ("{0} ^ {1}", 1),
    "not": ("~{0}", 1),
    "shift_left": ("shift_left({0}, {1})", 1),
    "shift_right": ("shift_right({0}, {1})", 1),
    "sqrt": ("sqrt({0})", 19),
    "pow": ("power({0}, {1})", 120),
    "exp": ("exp({0})", 12),
    "expm1": ("expm1({0})", 12),
    "log": ("log({0})", 20),
    "log1p": ("log1p({0})", 32),
    "tanh": ("tanh({0})", 16),
    "logistic": ("logistic({0})", 18),
    "sin": ("sine[0]({0})", 25),
    "cos": ("sine[1]({0})", 25),
    "erf": ("erf({0})", 25),
    "erf_inv": ("erf_inv({0})", 50),
    "atan2": ('libm2["atan2"]({0}, {1})', _PER_LANE),
} | {
    name: (f'libm["{name}"]({{0}})', _PER_LANE)
    for name in "tan asin acos sinh cosh asinh acosh atanh erfc lgamma".split()
}
_LOGICAL = ("and", "or", "xor", "not")
NAMES = frozenset([*TABLE, "select", "convert", "bitcast", "nextafter", "polygamma"])


def formula(text: str, dtype: np.dtype, *operands: Value, cost: int = 1) -> Formula:
    return Formula(text, dtype, operands[0].shape, operands, cost)


def constant(value: Any, dtype: np.dtype, shape: Shape = ()) -> Formula:
    """Held as its bits, which is exact for NaN, infinities and negative zero.

    A float is an argument of its kernel, so that a new learning rate needs no new artifact.
    """
    if dtype == BOOL:
        return Formula(f"Mask[{{w}}](fill={bool(value)})", dtype, shape, own_cost=0)
    bits = int(np.array(value, dtype).view(f"i{dtype.itemsize}"))
    function = f"from_bits[{mojo_dtype(dtype)}, {mojo_dtype(_unsigned(dtype))}, {{w}}]"
    if is_float(dtype) and bits:
        return Formula(function + "({word})", dtype, shape, own_cost=0, word=bits)
    return Formula(f"{function}({bits})", dtype, shape, own_cost=0)


def convert(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    if accumulator(x.dtype) != x.dtype:
        return convert(formula(f"widen_{x.dtype.name}({{0}})", FLOAT32, x), dtype)
    if accumulator(dtype) != dtype:
        return formula(f"narrow_{dtype.name}({{0}})", dtype, convert(x, FLOAT32), cost=2)
    if dtype == BOOL:
        return formula("~{0}.eq(0)", dtype, x)
    if is_float(x.dtype) and not is_float(dtype):
        return formula(f"saturate[{mojo_dtype(dtype)}]({{0}})", dtype, x, cost=5)
    return formula(f"{{0}}.cast[{mojo_dtype(dtype)}]()", dtype, x)


def widened(x: Value) -> Value:
    """In a dtype that has arithmetic: float32 for a 16-bit float, and uint8 for bool."""
    return convert(x, UINT8 if x.dtype == BOOL else accumulator(x.dtype))


def bitcast(x: Value, dtype: np.dtype) -> Value:
    return formula(f"bitcast[{mojo_dtype(dtype)}, {{w}}]({{0}})", dtype, x, cost=0)


def apply(name: str, result: np.dtype, *xs: Value, **params: Any) -> Value:
    """The elementwise primitive `name`, whose result has dtype `result`."""
    if name == "convert":
        return convert(xs[0], result)
    if name == "bitcast":
        return bitcast(xs[0], result)
    if name == "select":
        return formula("{0}.select({1}, {2})", result, *xs)
    if name == "nextafter":
        bits = [bitcast(x, _unsigned(result)) for x in xs]
        text = "nextafter({0}, {1}, {2}, {3})"
        return bitcast(formula(text, bits[0].dtype, *bits, *map(widened, xs), cost=8), result)
    if name == "polygamma":
        text, cost = f"polygamma({{0}}, {int(params['n'])})", 20 * _PER_LANE
    else:
        text, cost = TABLE[name]
    operands = xs if name in _LOGICAL else tuple(map(widened, xs))
    dtype = BOOL if name in ("eq", "ne", "lt", "le") else operands[0].dtype
    return convert(formula(text, dtype, *operands, cost=cost), result)


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")
