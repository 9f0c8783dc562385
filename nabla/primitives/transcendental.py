"""Powers, exponentials, trigonometry and the special functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..interpreters.core import Op
from ..ir import Raw, kinds
from ..ir.types import ARITHMETIC, INEXACT
from . import elementwise as e
from .elementwise import add, and_, div, elementwise, eq, mul, neg, select, sub
from .shape import accumulator, like


def _unary(name: str, eval: Callable[..., Any], slope: Callable[..., Raw], **rules: Any) -> Op:
    return elementwise(name, eval, lambda dx, out, x, **p: mul(dx, slope(out, x, **p)), **rules)


def _saturating(
    name: str, eval: Callable[..., Any], slope_at: Callable[[Raw], Raw], **rules: Any
) -> Op:
    """Its slope comes from its value, and in bfloat16 tanh(3.5) has already rounded to 1."""

    def slope(out: Raw, x: Raw) -> Raw:
        if (wide := accumulator(x.dtype)) == x.dtype:
            return slope_at(out)
        return e.as_dtype(slope_at(op(e.as_dtype(x, wide))), x.dtype)

    op = _unary(name, eval, slope, **rules)
    return op


_analytic = functools.partial(_unary, dtypes=INEXACT)  # the slope holds for complex values too


def _scipy(name: str) -> Callable[..., Raw]:
    def eval(x: Raw, **params: Any) -> Raw:
        import scipy.special  # takes longer than the rest of `import nabla`

        out = getattr(scipy.special, name)(
            *params.values(), x.astype(accumulator(x.dtype), copy=False)
        )
        return out.astype(x.dtype, copy=False)

    return eval


def _plus(c: float, x: Raw) -> Raw:
    return add(like(x, c), x)


def _times(c: float, x: Raw) -> Raw:
    return mul(like(x, c), x)


def _over(c: float, x: Raw) -> Raw:
    return div(like(x, c), x)


def _one_minus_square(x: Raw) -> Raw:
    return mul(sub(like(x, 1), x), _plus(1, x))


def _over_squares(x: Raw, y: Raw) -> Raw:
    """x / (x² + y²), in units of the larger, since the squares may not fit."""
    unit = e.stop_gradient(e.maximum(e.abs(x), e.abs(y)))
    unit = select(eq(unit, like(unit, math.inf)), like(unit, 1), unit)
    x, y = div(x, unit), div(y, unit)
    return div(div(x, add(mul(x, x), mul(y, y))), unit)


def _integer_pow(x: Raw, n: int, mul: Any = mul, div: Any = div, like: Any = like) -> Raw:
    """By repeated squaring, which is exact for small powers and far quicker than `pow`."""
    if n <= 0:
        return div(like(x, 1), _integer_pow(x, -n, mul)) if n else like(x, 1)
    result = x
    for bit in bin(n)[3:]:
        result = mul(result, result)
        result = mul(result, x) if bit == "1" else result
    return result


def _integer_pow_jvp(dx: Raw, out: Raw, x: Raw, n: int) -> Raw:
    return mul(dx, _times(n, x if n == 2 else integer_pow(x, n=n - 1))) if n else None


integer_pow: Op = elementwise(
    "integer_pow",
    lambda x, n: _integer_pow(x, n, np.multiply, np.divide, np.full_like),
    _integer_pow_jvp,
    dtypes=ARITHMETIC,
    expand=_integer_pow,
    params={"n": kinds.exactly(int)},
)


def _pow_base(dx: Raw, out: Raw, x: Raw, y: Raw) -> Raw:
    # Only 0 ** 0 is guarded: a guard on y == 0 alone would zero the mixed second derivative.
    corner = and_(eq(x, like(x, 0)), eq(y, like(y, 0)))
    return mul(dx, mul(y, pow(x, select(corner, like(y, 1), _plus(-1, y)))))


def _pow_exponent(dy: Raw, out: Raw, x: Raw, y: Raw) -> Raw:
    return mul(dy, mul(out, log(select(eq(x, like(x, 0)), like(x, 1), x))))


pow: Op = elementwise("pow", np.power, _pow_base, _pow_exponent, dtypes=INEXACT)
sqrt: Op = _analytic("sqrt", np.sqrt, lambda out, x: _over(0.5, out))
exp: Op = _analytic("exp", np.exp, lambda out, x: out, rises=True)
expm1 = _analytic("expm1", np.expm1, lambda out, x: exp(x))
log: Op = elementwise("log", np.log, lambda dx, out, x: div(dx, x), dtypes=INEXACT)
log1p = elementwise("log1p", np.log1p, lambda dx, out, x: div(dx, _plus(1, x)))

sin: Op = _analytic("sin", np.sin, lambda out, x: cos(x))
cos: Op = _analytic("cos", np.cos, lambda out, x: neg(sin(x)))
tan = _analytic("tan", np.tan, lambda out, x: _plus(1, mul(out, out)))
asin = _analytic("asin", np.arcsin, lambda out, x: _over(1, sqrt(_one_minus_square(x))))
acos = _analytic("acos", np.arccos, lambda out, x: _over(-1, sqrt(_one_minus_square(x))))
atan2 = elementwise(
    "atan2",
    np.arctan2,
    lambda dy, out, y, x: mul(dy, _over_squares(x, y)),
    lambda dx, out, y, x: mul(dx, neg(_over_squares(y, x))),
)
sinh: Op = _analytic("sinh", np.sinh, lambda out, x: cosh(x))
cosh: Op = _analytic("cosh", np.cosh, lambda out, x: sinh(x))
tanh = _saturating(
    "tanh",
    np.tanh,
    lambda out: sub(like(out, 1), integer_pow(out, n=2)),
    dtypes=INEXACT,
    rises=True,
)
asinh = _analytic("asinh", np.arcsinh, lambda out, x: _over(1, cosh(out)))
acosh = _analytic(
    "acosh", np.arccosh, lambda out, x: _over(1, mul(sqrt(_plus(-1, x)), sqrt(_plus(1, x))))
)
atanh = _analytic("atanh", np.arctanh, lambda out, x: _over(1, _one_minus_square(x)))


def _logistic_eval(x: Raw) -> Raw:
    wide = x.astype(accumulator(x.dtype), copy=False)
    return (1 / (1 + np.exp(-wide))).astype(x.dtype, copy=False)


def _gap(x: Raw, y: Raw) -> Raw:
    """x - y, except that equal infinities give zero."""
    tied = and_(eq(x, y), eq(e.abs(x), like(x, math.inf)))
    return select(tied, like(x, 0), sub(x, y))


logistic: Op = _saturating(
    "logistic", _logistic_eval, lambda out: mul(out, sub(like(out, 1), out)), rises=True
)
# Its expansion is built from kinks, and so must not be what is differentiated.
logaddexp = elementwise(
    "logaddexp",
    np.logaddexp,
    lambda dx, out, x, y: mul(dx, logistic(_gap(x, y))),
    lambda dy, out, x, y: mul(dy, logistic(_gap(y, x))),
    expand=lambda x, y: add(e.maximum(x, y), log1p(exp(neg(e.abs(_gap(x, y)))))),
)

_ERF_SLOPE = 2 / math.sqrt(math.pi)
erf = _unary("erf", _scipy("erf"), lambda out, x: _times(_ERF_SLOPE, exp(neg(mul(x, x)))))
erfc = _unary("erfc", _scipy("erfc"), lambda out, x: _times(-_ERF_SLOPE, exp(neg(mul(x, x)))))
erf_inv = _unary(
    "erf_inv", _scipy("erfinv"), lambda out, x: _times(1 / _ERF_SLOPE, exp(mul(out, out)))
)


# Fitted for the least relative error, 1.7e-7, up to t = 14.5, where float32 underflows.
_TAIL = [0.0354252582, -0.156164933, 0.204568171, -0.0520446649]
_TAIL += [0.127697476, 0.100174204, 0.120712417, 0.119631989]


def _bell(x: Raw) -> Raw:
    return exp(mul(_times(-0.5, x), x))


def _ndtr_expanded(x: Raw) -> Raw:
    """Φ(-t) is exp(-t²/2) u P(u), with u = 1 / (1 + 0.3 t). That is quicker than `erfc`."""
    if x.dtype == np.float64:
        return _times(0.5, erfc(_times(-math.sqrt(0.5), x)))
    wide = e.as_dtype(x, accumulator(x.dtype))
    u = _over(1, _plus(1, _times(0.3, e.abs(wide))))
    tail = _times(_TAIL[0], u)
    for coefficient in _TAIL[1:]:
        tail = mul(_plus(coefficient, tail), u)
    tail = mul(tail, _bell(wide))
    return e.as_dtype(select(e.lt(wide, like(wide, 0)), tail, sub(like(wide, 1), tail)), x.dtype)


# The normal distribution function Φ. Below zero, (1 + erf(x / √2)) / 2 would cancel.
ndtr = _unary(
    "ndtr",
    _scipy("ndtr"),
    lambda out, x: _times((2 * math.pi) ** -0.5, _bell(x)),
    expand=_ndtr_expanded,
)
lgamma = _unary("lgamma", _scipy("gammaln"), lambda out, x: polygamma(x, n=0))
polygamma: Op = _unary(
    "polygamma",
    _scipy("polygamma"),
    lambda out, x, n: polygamma(x, n=n + 1),
    params={"n": kinds.COUNT},
)
