"""Elementwise primitives as Mojo expressions; `kernels/` defines the functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nabla.backends.max.cpu.views import Formula, Shape, Value
from nabla.ir import is_float
from nabla.ir.types import REALS
from nabla.primitives.shape import accumulator

BOOL, UINT8, FLOAT32 = np.dtype(bool), np.dtype("uint8"), np.dtype("float32")
FLOAT64 = np.dtype("float64")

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
    "rem": ("rem({0}, {1})", 20),
    "floor_div": ("floor_div({0}, {1})", 30),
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
    "sin": ('sine["sin"]({0})', 25),
    "cos": ('sine["cos"]({0})', 25),
    "tan": ('sine["tan"]({0})', 35),
    "atan2": ("atan2({0}, {1})", 25),
    "asin": ("asin({0})", 40),
    "acos": ("acos({0})", 40),
    "sinh": ("sinh({0})", 25),
    "cosh": ("cosh({0})", 22),
    "asinh": ("asinh({0})", 60),
    "acosh": ("acosh({0})", 50),
    "atanh": ("atanh({0})", 42),
    "erf": ("erf({0})", 25),
    "erfc": ("erfc({0})", 40),
    "erf_inv": ("erf_inv({0})", 50),
    "lgamma": ("lgamma({0})", 60),
    "polygamma": ("polygamma({0}, Int({1}[0]))", 300),
}
# The values of the primitive `special` that need no host. They too are computed in float64.
SPECIAL = {"erfcx": ("erfcx({0})", 60), "ndtri": ("ndtri({0})", 250)}
_LOGICAL = ("and", "or", "xor", "not")
_COMPARISONS = ("eq", "ne", "lt", "le")
_ON_INTEGERS = *_COMPARISONS, *"add sub mul neg abs sign maximum minimum rem floor_div".split()
_SHIFTS = ("shift_left", "shift_right")
SELECT = "{0}.select({1}, {2})"
# The same bits come of these whether integers are signed or not.
SIGN_BLIND = frozenset(
    TABLE[name][0] for name in (*_LOGICAL, "add", "sub", "mul", "neg", "eq", "ne", "shift_left")
)
NAMES = frozenset([*TABLE, "select", "convert", "bitcast", "nextafter"])


@functools.cache
def mojo_dtype(dtype: np.dtype) -> str:
    """The dtype of a value in registers, where a 16-bit float is held as its bits."""
    return "DType." + ("uint16" if dtype.name.endswith("float16") else dtype.name)


def stored_dtype(dtype: np.dtype) -> str:
    return "DType.uint8" if dtype.kind == "b" else mojo_dtype(dtype)


def unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def formula(text: str, dtype: np.dtype, *operands: Value, cost: int = 1) -> Formula:
    return Formula(text, dtype, operands[0].shape, operands, cost)


def constant(value: Any, dtype: np.dtype, shape: Shape = ()) -> Formula:
    """Held as its bits, which is exact for NaN, infinities and negative zero."""
    bits = int(np.array(value, dtype).view(f"i{dtype.itemsize}"))
    return Formula("", dtype, shape, own_cost=0, bits=bits)


def convert(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    if accumulator(x.dtype) != x.dtype:
        return convert(formula(f"widen_{x.dtype.name}({{0}})", FLOAT32, x), dtype)
    if (x.dtype, dtype) == (FLOAT64, np.float16):  # NumPy rounds once here, but twice to bfloat16
        return formula("narrow_float16({0})", dtype, x, cost=8)
    if accumulator(dtype) != dtype:
        return formula(f"narrow_{dtype.name}({{0}})", dtype, convert(x, FLOAT32), cost=2)
    if dtype == BOOL:
        return formula("~{0}.eq(0)", dtype, x)
    if is_float(x.dtype) and not is_float(dtype):
        return formula(f"saturate[{mojo_dtype(dtype)}]({{0}})", dtype, x, cost=5)
    text = f"{{0}}.cast[{mojo_dtype(dtype)}]()"
    # A compiler would merge this rounding with the next, which the interpreter cannot.
    return formula(f"rounded({text})" if dtype == FLOAT32 else text, dtype, x)


def widened(x: Value) -> Value:
    """In a dtype that has arithmetic: float32 for a 16-bit float, and uint8 for bool."""
    return convert(x, UINT8 if x.dtype == BOOL else accumulator(x.dtype))


def accumulated(x: Value) -> Value:
    """In at least 32 bits, which halves the kernels that the engine needs to reduce and order."""
    x = widened(x)
    return x if x.dtype.itemsize >= 4 else convert(x, np.dtype("int32"))


def bitcast(x: Value, dtype: np.dtype) -> Value:
    return formula(f"bitcast[{mojo_dtype(dtype)}, {{w}}]({{0}})", dtype, x, cost=0)


def threefry(*words: Value) -> list[Value]:
    """A compiled loop computes the pair once."""
    text = "threefry({0}, {1}, {2}, {3})"
    return [formula(f"{text}[{i}]", words[0].dtype, *words, cost=45) for i in range(2)]


def special(x: Value, name: str) -> Value:
    text, cost = SPECIAL[name]
    return convert(formula(text, FLOAT64, convert(x, FLOAT64), cost=cost), x.dtype)


def apply(name: str, result: np.dtype, *xs: Value, **params: Any) -> Value:
    """The elementwise primitive `name`, whose result has dtype `result`."""
    if name == "convert":
        return convert(xs[0], result)
    if name == "bitcast":
        return bitcast(xs[0], result)
    if name == "select":
        return formula(SELECT, result, *xs)
    if name == "nextafter":
        bits = [bitcast(x, unsigned(result)) for x in xs]
        text = "nextafter({0}, {1}, {2}, {3})"
        return bitcast(formula(text, bits[0].dtype, *bits, *map(widened, xs), cost=8), result)
    if name == "polygamma":
        xs += (constant(params["n"], np.dtype("int64"), xs[0].shape),)
    text, cost = TABLE[name]
    operands = xs if name in _LOGICAL else tuple(map(widened, xs))
    dtype = BOOL if name in _COMPARISONS else operands[0].dtype
    return convert(formula(text, dtype, *operands, cost=cost), result)


def every_kind(operand: Callable[[np.dtype], Value]) -> Iterator[Value]:
    """A use of each primitive on each dtype that it takes, from which the engine is stocked."""
    dtypes = sorted(REALS, key=str)
    yield from threefry(*[operand(np.dtype("uint32"))] * 4)
    yield from (special(operand(FLOAT64), name) for name in SPECIAL)
    for dtype in dtypes:
        x = operand(dtype)
        yield from (convert(x, other) for other in dtypes)
        yield apply("select", dtype, operand(BOOL), x, x)
        if is_float(dtype):
            yield apply("nextafter", dtype, x, x)
            names = [name for name in TABLE if name not in _LOGICAL + _SHIFTS]
        else:
            names = [*_LOGICAL, *(_ON_INTEGERS + _SHIFTS) * (dtype != BOOL)]
        for name in names if accumulator(dtype) == dtype else ():
            operands = [x, x] if "{1}" in TABLE[name][0] and name != "polygamma" else [x]
            yield apply(name, BOOL if name in _COMPARISONS else dtype, *operands, n=0)
