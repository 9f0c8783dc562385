"""Elementwise functions that are one primitive, or nearly. Operands broadcast and promote."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from .. import primitives as p
from ..interpreters.core import EVAL, QUIET, Op, state
from ..ir import Raw
from ..ir.types import (
    ARITHMETIC,
    DTYPES,
    FLOATS,
    INEXACT,
    INTEGERS,
    REALS,
    refuse_complex,
)
from ..primitives.elementwise import BITS, NUMBERS
from ..primitives.shape import accumulator
from ..tensors.dtypes import DType, inexact_dtype, promote_types
from ..tensors.handle import HOST, ArrayLike, broadcast_together, host_value, promote, unwrap, wrap
from ..tensors.tensor import Tensor
from . import formulas
from .ranges import LIMITS, compared, saturated

Unary = Callable[[ArrayLike], Tensor]
Binary = Callable[[ArrayLike, ArrayLike], Tensor]

_INTS = frozenset([int, *(d.type for d in INTEGERS)])
_REALS = _INTS | {float, *(d.type for d in FLOATS)}


def operands(name: str, dtypes: Collection[np.dtype], *xs: ArrayLike) -> list[Raw]:
    """Raw values of one of these dtypes; if those are the inexact ones, integers are converted."""
    try:
        values = promote(*xs, inexact=dtypes is FLOATS or dtypes is INEXACT)
    except (TypeError, OverflowError) as error:
        if type(error) not in (TypeError, OverflowError):
            raise
        raise type(error)(f"{name}: {error}") from None
    if values[0].dtype not in dtypes:
        refuse_complex(name, values[0].dtype)
        raise TypeError(f"{name} does not take {values[0].dtype}; convert it with .astype(...)")
    return values


def _named(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def unary(
    name: str, rule: Callable[[Raw], Raw], doc: str, dtypes: Collection[np.dtype] = FLOATS
) -> Unary:
    def function(x: ArrayLike, /) -> Tensor:
        if type(x) is Tensor and x._value.dtype in dtypes:
            return wrap(rule(unwrap(x)))
        return wrap(rule(*operands(name, dtypes, x)))

    return _named(function, name, doc)


def _weak(scalar: Any, dtype: np.dtype) -> Raw | None:
    """A plain scalar as it meets a tensor of this dtype, if it fits; otherwise None."""
    if type(scalar) in _INTS and dtype not in INEXACT:
        dtype = DType.int64 if dtype == DType.bool else dtype
        fits = 0 <= scalar < 128 or int(scalar) in LIMITS[dtype]
        return dtype.type(scalar) if fits else None
    if type(scalar) not in _REALS:
        return None
    dtype, value = dtype if dtype in INEXACT else inexact_dtype(), float(scalar)
    return dtype.type(value) if -6e4 < value < 6e4 else QUIET.copy().run(dtype.type, value)


def binary(
    name: str,
    primitive: Op,
    doc: str,
    dtypes: Collection[np.dtype] = NUMBERS,
    on_bools: Op | None = None,
    swapped: bool = False,
    unbounded: Callable[[Binary, ArrayLike, ArrayLike], Tensor | None] | None = None,
) -> Binary:
    """`unbounded` answers where one operand is an int that the other's dtype may not hold."""
    ufunc = primitive.eval
    accepted = dtypes if on_bools is None else DTYPES
    inexact = dtypes is FLOATS or dtypes is INEXACT

    def function(x: ArrayLike, y: ArrayLike, /) -> Tensor:
        # Operands that need no promotion, outside any staging, skip the general path.
        a = b = None
        if state.dynamic is EVAL:
            if type(x) is Tensor:
                a = x._value
                b = y._value if type(y) is Tensor else _weak(y, a.dtype)
            elif type(y) is Tensor:
                b = y._value
                a = _weak(x, b.dtype)
        if a is not None and b is not None and (a.dtype != b.dtype or a.dtype not in dtypes):
            dtype = promote_types(a.dtype, b.dtype)
            dtype = inexact_dtype() if inexact and dtype not in INEXACT else dtype
            quick = dtype in dtypes and type(a) in HOST and type(b) in HOST and dtype.itemsize != 2
            quick = quick and not (unbounded and DType.uint64 in (a.dtype, b.dtype))
            a, b = (
                (a.astype(dtype, copy=False), b.astype(dtype, copy=False))
                if quick
                else (None, None)
            )
        if a is None or b is None:
            if unbounded and (out := unbounded(function, x, y)) is not None:
                return out
            a, b = operands(name, accepted, x, y)
        elif type(a) in HOST and type(b) in HOST and not state.observer:
            try:
                quiet = QUIET.copy()
                return wrap(quiet.run(ufunc, b, a) if swapped else quiet.run(ufunc, a, b))
            except ValueError:
                pass  # the shapes do not broadcast, which is said below in our own words
        if a.shape != b.shape:
            a, b = broadcast_together(name, (a, b))
        op = on_bools if on_bools and a.dtype == DType.bool else primitive
        return wrap(op(b, a) if swapped else op(a, b))

    return _named(function, name, doc)


def _comparison(name: str, primitive: Op, doc: str, swapped: bool = False) -> Binary:
    exact = functools.partial(compared, getattr(operator, primitive.name), swapped)
    dtypes = DTYPES if primitive in (p.eq, p.ne) else REALS
    return binary(name, primitive, doc, dtypes, swapped=swapped, unbounded=exact)


def _extreme(name: str, primitive: Op, which: str) -> Binary:
    doc = f"The {which}; NaN wins, and a tie shares the slope."
    exact = functools.partial(saturated, which == "larger")
    return binary(name, primitive, doc, REALS, unbounded=exact)


add: Binary = binary("add", p.add, "x + y.", ARITHMETIC, on_bools=p.or_)
subtract = binary("subtract", p.sub, "x - y.", ARITHMETIC)
multiply: Binary = binary("multiply", p.mul, "x * y.", ARITHMETIC, on_bools=p.and_)
divide = binary("divide", p.div, "x / y. Integers give float32.", INEXACT)
floor_divide = binary("floor_divide", p.floor_div, "x // y, rounded towards minus infinity.")
remainder = binary("remainder", p.rem, "x % y, with the sign of y.")
maximum: Binary = _extreme("maximum", p.maximum, "larger")
minimum: Binary = _extreme("minimum", p.minimum, "smaller")
logaddexp = binary("logaddexp", p.logaddexp, "log(exp(x) + exp(y)), without overflow.", FLOATS)
atan2 = binary("atan2", p.atan2, "The angle of the point (second, first), in radians.", FLOATS)
nextafter = binary("nextafter", p.nextafter, "The next float after x towards y.", FLOATS)
equal = _comparison("equal", p.eq, "x == y.")
not_equal = _comparison("not_equal", p.ne, "x != y.")
less = _comparison("less", p.lt, "x < y.")
less_equal = _comparison("less_equal", p.le, "x <= y.")
greater = _comparison("greater", p.lt, "x > y.", swapped=True)
greater_equal = _comparison("greater_equal", p.le, "x >= y.", swapped=True)
bitwise_and = binary("bitwise_and", p.and_, "x & y.", BITS)
bitwise_or = binary("bitwise_or", p.or_, "x | y.", BITS)
bitwise_xor = binary("bitwise_xor", p.xor, "x ^ y.", BITS)
left_shift = binary("left_shift", p.shift_left, "x << y.", INTEGERS)
right_shift = binary("right_shift", p.shift_right, "x >> y, which keeps the sign.", INTEGERS)
_float_power = binary("power", p.pow, "x ** y.", INEXACT)


negative = unary("negative", p.neg, "-x.", ARITHMETIC)
positive = unary("positive", lambda x: x, "+x.", DTYPES)
abs = unary(
    "abs",
    formulas.absolute,
    "|x|; its slope at 0 is 1, or 0 if x is complex.",
    DTYPES,
)
sign = unary(
    "sign", formulas.or_complex(p.sign, formulas.direction), "x / |x|, and 0 at 0.", ARITHMETIC
)
invert = unary("invert", p.not_, "~x.", BITS)
relu = unary("relu", p.relu, "max(x, 0), whose slope at 0 is 0.", NUMBERS)
square = unary("square", lambda x: p.integer_pow(x, n=2), "x * x.", ARITHMETIC)
reciprocal = unary("reciprocal", lambda x: p.integer_pow(x, n=-1), "1 / x.", INEXACT)
sqrt = unary("sqrt", p.sqrt, "The square root.", INEXACT)
rsqrt = unary("rsqrt", lambda x: p.integer_pow(p.sqrt(x), n=-1), "1 / sqrt(x).", INEXACT)
exp = unary("exp", p.exp, "The exponential.", INEXACT)
exp2 = unary("exp2", lambda x: p.pow(p.like(x, 2), x), "2 ** x.", INEXACT)
expm1 = unary("expm1", p.expm1, "exp(x) - 1, accurate near 0.", INEXACT)
log = unary("log", p.log, "The natural logarithm.", INEXACT)
log1p = unary(
    "log1p", formulas.or_complex(p.log1p, formulas.log1p), "log(1 + x), accurate near 0.", INEXACT
)
log2 = unary("log2", formulas.logarithm(2), "The logarithm to base 2.", INEXACT)
log10 = unary("log10", formulas.logarithm(10), "The logarithm to base 10.", INEXACT)
sin = unary("sin", p.sin, "The sine, of radians.", INEXACT)
cos = unary("cos", p.cos, "The cosine, of radians.", INEXACT)
tan = unary("tan", p.tan, "The tangent, of radians.", INEXACT)
asin = unary("asin", p.asin, "The inverse sine.", INEXACT)
acos = unary("acos", p.acos, "The inverse cosine.", INEXACT)
atan = unary(
    "atan",
    formulas.or_complex(lambda x: p.atan2(x, p.like(x, 1)), formulas.atan),
    "The inverse tangent.",
    INEXACT,
)
sinh = unary("sinh", p.sinh, "The hyperbolic sine.", INEXACT)
cosh = unary("cosh", p.cosh, "The hyperbolic cosine.", INEXACT)
tanh = unary("tanh", p.tanh, "The hyperbolic tangent.", INEXACT)
asinh = unary("asinh", p.asinh, "The inverse hyperbolic sine.", INEXACT)
acosh = unary("acosh", p.acosh, "The inverse hyperbolic cosine.", INEXACT)
atanh = unary("atanh", p.atanh, "The inverse hyperbolic tangent.", INEXACT)
deg2rad = unary("deg2rad", lambda x: p.mul(x, p.like(x, np.pi / 180)), "Degrees to radians.")
rad2deg = unary("rad2deg", lambda x: p.mul(x, p.like(x, 180 / np.pi)), "Radians to degrees.")
sigmoid = unary("sigmoid", p.logistic, "1 / (1 + exp(-x)).")
erf = unary("erf", p.erf, "The error function.")
erfc = unary("erfc", p.erfc, "1 - erf(x), accurate for large x.")
erfinv = unary("erfinv", p.erf_inv, "The inverse of erf.")
lgamma = unary("lgamma", p.lgamma, "log|gamma(x)|.")
digamma = unary("digamma", lambda x: p.polygamma(x, n=0), "The derivative of lgamma.")
floor = unary("floor", formulas.whole(p.floor), "Rounds down.", REALS)
ceil = unary("ceil", formulas.whole(p.ceil), "Rounds up.", REALS)
trunc = unary("trunc", formulas.whole(formulas.trunc), "Rounds towards zero.", REALS)
rint = unary("rint", formulas.rint, "Rounds to the nearest; halves go to even.", DTYPES)
signbit = unary("signbit", formulas.signbit, "Whether the sign is minus, as it is for -0.0.", REALS)
isnan = unary("isnan", formulas.test(lambda x: p.ne(x, x), False), "Whether x is NaN.", DTYPES)
isinf = unary(
    "isinf",
    formulas.test(lambda x: p.eq(p.abs(x), p.like(x, np.inf)), False),
    "|x| == inf.",
    DTYPES,
)
isfinite = unary(
    "isfinite",
    formulas.test(lambda x: p.lt(p.abs(x), p.like(x, np.inf)), True),
    "|x| < inf.",
    DTYPES,
)


def _logical(name: str, primitive: Op, doc: str) -> Binary:
    def function(x: ArrayLike, y: ArrayLike, /) -> Tensor:
        truths = [unwrap(x, DType.bool), unwrap(y, DType.bool)]
        return wrap(primitive(*broadcast_together(name, truths)))

    return _named(function, name, doc)


logical_and = _logical("logical_and", p.and_, "Whether neither is zero.")
logical_or = _logical("logical_or", p.or_, "Whether either is not zero.")
logical_xor = _logical("logical_xor", p.xor, "Whether exactly one is not zero.")


def logical_not(x: ArrayLike, /) -> Tensor:
    """Whether x is zero."""
    return wrap(p.not_(unwrap(x, DType.bool)))


def _integer_power(x: Raw, n: Raw) -> Raw:
    """By repeated squaring over the bits of the exponent. It wraps around, as NumPy's does."""
    if n.dtype.kind == "i":
        message = "power: integers cannot be raised to the negative power {}"
        ok = p.le(p.like(n, 0), n)
        p.check(ok, p.as_dtype(n, DType.int64), error="ValueError", message=message)
    out = one = p.like(x, 1)
    known = type(n) in HOST
    for _ in range(int(n.max(initial=0)).bit_length() if known else 8 * n.dtype.itemsize):
        out = p.select(p.eq(p.and_(n, one), one), p.mul(out, x), out)
        x, n = p.mul(x, x), p.shift_right(n, one)
    return out


def power(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """x ** y. A small whole exponent is exact, and integers stay integers."""
    plain = type(y) in _REALS
    if type(x) is Tensor and x._value.dtype in FLOATS and plain:
        base = unwrap(x)
        if y == 2 and host_value(x) is not None:
            return wrap(QUIET.copy().run(np.multiply, base, base))
    else:
        base, exponent = operands("power", ARITHMETIC, x, y)
    whole = base.dtype not in INEXACT
    if plain and whole and y < 0:
        raise ValueError(f"power: integers cannot be raised to the negative power {y}")
    if plain and (whole or (-64 <= y <= 64 and y == int(y))):
        # In float16, 300 ** -2 fits, and 300 ** 2 on the way to it does not.
        wide = base if whole or -1 <= y <= 2 else p.as_dtype(base, accumulator(base.dtype))
        return wrap(p.as_dtype(p.integer_pow(wide, n=int(y)), base.dtype))
    if whole:
        return wrap(_integer_power(*broadcast_together("power", [base, exponent])))
    return wrap(p.sqrt(base)) if plain and y == 0.5 else _float_power(x, y)


def _select(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Tensor:
    if state.dynamic is EVAL and type(condition) is Tensor and not state.observer:
        a = x._value if type(x) is Tensor else _weak(x, y.dtype) if type(y) is Tensor else None
        b = y._value if type(y) is Tensor else None if a is None else _weak(y, a.dtype)
        if type(a) in HOST and type(b) in HOST and type(condition._value) in HOST:
            if a.dtype == b.dtype:  # type: ignore[union-attr]
                try:
                    return wrap(np.where(condition._value, a, b))  # type: ignore[arg-type]
                except ValueError:
                    pass  # the shapes do not broadcast, which is said below in our own words
    values = [unwrap(condition, DType.bool), *operands("where", DTYPES, x, y)]
    return wrap(p.select(*broadcast_together("where", values)))


def where(
    condition: ArrayLike,
    x: ArrayLike = None,
    y: ArrayLike = None,
    /,
    *,
    size: Any = None,
    fill_value: Any = None,
) -> Any:
    """x where the condition holds, else y. The branch not taken gives no NaN to the gradient.

    With the condition alone, this is `nonzero`, which takes the `size` and the `fill_value`.
    """
    if x is None and y is None:
        return wrap(unwrap(condition)).nonzero(
            size=size, fill_value=0 if fill_value is None else fill_value
        )
    if size is not None or fill_value is not None:
        raise ValueError("where: size and fill_value go with the condition alone, not with x and y")
    return _select(condition, x, y)
