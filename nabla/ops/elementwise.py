"""Elementwise functions. Operands broadcast and promote."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from .. import primitives as p
from ..interpreters.core import EVAL, QUIET, Op, state
from ..ir.types import DTYPES, FLOATS, INTEGERS
from .dtypes import DType
from .handle import ArrayLike, broadcast_together, promote, scalar_kind, unwrap, wrap
from .tensor import Tensor

NUMBERS, BITS = FLOATS | INTEGERS, INTEGERS | {DType.bool}
Unary = Callable[[ArrayLike], Tensor]
Binary = Callable[[ArrayLike, ArrayLike], Tensor]


def _operands(name: str, dtypes: Collection[np.dtype], *operands: ArrayLike) -> list[Any]:
    values = promote(*operands, inexact=dtypes is FLOATS)
    if values[0].dtype not in dtypes:
        raise TypeError(f"{name} does not take {values[0].dtype}; convert it with .astype(...)")
    return values


def _named(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def unary(name: str, primitive: Op, doc: str, dtypes: Collection[np.dtype] = FLOATS) -> Unary:
    def function(x: ArrayLike, /) -> Tensor:
        if type(x) is Tensor and x._value.dtype in dtypes:
            return wrap(primitive(unwrap(x)))
        return wrap(primitive(*_operands(name, dtypes, x)))

    return _named(function, name, doc)


def binary(
    name: str,
    primitive: Op,
    doc: str,
    dtypes: Collection[np.dtype] = NUMBERS,
    on_bools: Op | None = None,
) -> Binary:
    ufunc, host = primitive.eval, (np.ndarray, *(d.type for d in DTYPES))
    accepted = dtypes if on_bools is None else DTYPES

    def function(x: ArrayLike, y: ArrayLike, /) -> Tensor:
        # Floats that need no promotion, outside any staging, skip the general path.
        a = x._value if type(x) is Tensor else x
        b = y._value if type(y) is Tensor else y
        dtype = a.dtype if a is not x else b.dtype if b is not y else None
        if dtype in FLOATS and dtype in dtypes and state.dynamic is EVAL:
            if type(x) in (float, int) and -6e4 < x < 6e4:  # within range of every float dtype
                a = dtype.type(x)
            elif type(y) in (float, int) and -6e4 < y < 6e4:
                b = dtype.type(y)
            if a is not x and b is not y and a.dtype == b.dtype:
                if type(a) in host and type(b) in host and not state.observer:
                    try:
                        return wrap(QUIET.copy().run(ufunc, a, b))
                    except ValueError:
                        pass  # the shapes do not broadcast, which is said below in our own words
                if a.shape != b.shape:
                    a, b = broadcast_together(name, (a, b))
                return wrap(primitive(a, b))
        a, b = broadcast_together(name, _operands(name, accepted, x, y))
        return wrap((on_bools if on_bools and a.dtype == DType.bool else primitive)(a, b))

    return _named(function, name, doc)


add = binary("add", p.add, "x + y.", on_bools=p.or_)
subtract = binary("subtract", p.sub, "x - y.")
multiply = binary("multiply", p.mul, "x * y.", on_bools=p.and_)
divide = binary("divide", p.div, "x / y. Integers give float32.", FLOATS)
floor_divide = binary("floor_divide", p.floor_div, "x // y, rounded towards minus infinity.")
remainder = binary("remainder", p.rem, "x % y, with the sign of y.")
maximum = binary("maximum", p.maximum, "The larger; NaN wins, and a tie shares the slope.", DTYPES)
minimum = binary("minimum", p.minimum, "The smaller; NaN wins, and a tie shares the slope.", DTYPES)
logaddexp = binary("logaddexp", p.logaddexp, "log(exp(x) + exp(y)), without overflow.", FLOATS)
equal = binary("equal", p.eq, "x == y.", DTYPES)
not_equal = binary("not_equal", p.ne, "x != y.", DTYPES)
less = binary("less", p.lt, "x < y.", DTYPES)
less_equal = binary("less_equal", p.le, "x <= y.", DTYPES)
bitwise_and = binary("bitwise_and", p.and_, "x & y.", BITS)
bitwise_or = binary("bitwise_or", p.or_, "x | y.", BITS)
bitwise_xor = binary("bitwise_xor", p.xor, "x ^ y.", BITS)
_float_power = binary("power", p.pow, "x ** y.", FLOATS)

negative = unary("negative", p.neg, "-x.", NUMBERS)
abs = unary("abs", p.abs, "|x|, whose slope at 0 is 1.", NUMBERS)
invert = unary("invert", p.not_, "~x.", BITS)
relu = unary("relu", p.relu, "max(x, 0), whose slope at 0 is 0.", NUMBERS)
sqrt = unary("sqrt", p.sqrt, "The square root.")
exp = unary("exp", p.exp, "The exponential.")
log = unary("log", p.log, "The natural logarithm.")
sin = unary("sin", p.sin, "The sine, of radians.")
cos = unary("cos", p.cos, "The cosine, of radians.")
tanh = unary("tanh", p.tanh, "The hyperbolic tangent.")
sigmoid = unary("sigmoid", p.logistic, "1 / (1 + exp(-x)).")


def greater(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """x > y."""
    return less(y, x)


def greater_equal(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """x >= y."""
    return less_equal(y, x)


def power(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """x ** y. A small whole exponent is exact, and defined for negative x."""
    if scalar_kind(y) and issubclass(type(y), (int, float, np.number)):
        if -64 <= y <= 64 and y == int(y):
            base, _ = _operands("power", NUMBERS, x, y)
            if y < 0 and base.dtype not in FLOATS:
                raise ValueError(f"power: integers cannot be raised to the negative power {y}")
            return wrap(p.integer_pow(base, n=int(y)))
        if y == 0.5:
            return sqrt(x)
    return _float_power(x, y)


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """x where the condition holds, else y. The branch not taken gives no NaN to the gradient."""
    operands = [unwrap(condition, DType.bool), *promote(x, y)]
    return wrap(p.select(*broadcast_together("where", operands)))
