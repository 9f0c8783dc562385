"""Special functions whose values come from SciPy, on the host. Their slopes are formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ... import numpy as xp
from ... import primitives as p
from ...derivatives.slopes import Slopes, with_slopes
from ...random.gammas import log_quantile_slope
from ...tensors.handle import ArrayLike, unwrap, wrap
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from ..operands import elementwise, floats
from .elementary import LOG_ROOT_TAU, xlog1py
from .gammas import betaln


def _hosted(name: str, *args: Tensor) -> Tensor:
    xs = xp.broadcast_arrays(*args)
    return with_slopes(wrap(p.special(*map(unwrap, xs), name=name)), xs, _SLOPES[name])


@elementwise
def ndtri(p: Tensor) -> Tensor:
    """The inverse of `ndtr`."""
    return _hosted("ndtri", p)


@elementwise
def erfcx(x: Tensor) -> Tensor:
    """exp(x²) erfc(x), which does not underflow."""
    return _hosted("erfcx", x)


@elementwise
def gammainc(a: Tensor, x: Tensor) -> Tensor:
    """The regularised lower incomplete gamma function: the share of gamma(a) below x."""
    return _hosted("gammainc", a, x)


@elementwise
def gammaincc(a: Tensor, x: Tensor) -> Tensor:
    """1 - gammainc(a, x), which keeps its digits where it is small."""
    return _hosted("gammaincc", a, x)


@elementwise
def betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """The regularised incomplete beta function. It has a derivative in x only."""
    return _hosted("betainc", a, b, x)


@elementwise
def i0e(x: Tensor) -> Tensor:
    """exp(-|x|) i0(x)."""
    return xp.where(abs(x) < 1, _bessel_series(0, x) * xp.exp(-abs(x)), _hosted("i0e", x))


@elementwise
def i1e(x: Tensor) -> Tensor:
    """exp(-|x|) i1(x)."""
    return xp.where(abs(x) < 1, _bessel_series(1, x) * xp.exp(-abs(x)), _hosted("i1e", x))


@elementwise
def i0(x: Tensor) -> Tensor:
    """The modified Bessel function of the first kind and order 0."""
    return _bessel(0, x)


@elementwise
def i1(x: Tensor) -> Tensor:
    """The modified Bessel function of the first kind and order 1."""
    return _bessel(1, x)


def _bessel_series(order: int, x: Tensor) -> Tensor:
    """For |x| < 1, where the slopes of the scaled functions divide by x."""
    total: Any = 1
    for k in range(10, 0, -1):
        total = 1 + total * (x * x) / (4 * k * (k + order))
    return total * x / 2 if order else total


def _bessel(order: int, x: Tensor) -> Tensor:
    half = xp.exp(abs(x) / 2)  # exp(|x|) overflows before the result does
    return xp.where(abs(x) < 1, _bessel_series(order, x), _hosted(f"i{order}e", x) * half * half)


@elementwise
def expi(x: Tensor) -> Tensor:
    """The exponential integral Ei, whose slope is exp(x) / x."""
    return _hosted("expi", x)


@elementwise
def exp1(x: Tensor) -> Tensor:
    """The exponential integral E1, which is -expi(-x)."""
    return _hosted("exp1", x)


@elementwise
def expn(n: Tensor, x: Tensor) -> Tensor:
    """The integral of exp(-x t) / t**n from 1 up, for a whole n. It has a derivative in x only."""
    whole = xp.floor(n)
    return xp.where(n == whole, _hosted("expn", whole, x), math.nan)


@elementwise
def spence(x: Tensor) -> Tensor:
    """The dilogarithm of 1 - x."""
    return _hosted("spence", x)


@elementwise
def poch(z: Tensor, m: Tensor) -> Tensor:
    """The rising factorial, Γ(z + m) / Γ(z)."""
    return _hosted("poch", z, m)


@entry_point
def zeta(x: ArrayLike, q: ArrayLike = None) -> Tensor:
    """The sum of (k + q)**-x, for x > 1; q is 1 by default. It has a derivative in q only."""
    return _hosted("zeta", *floats("zeta", x, 1 if q is None else q))


@elementwise
def hyp1f1(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """Kummer's confluent hypergeometric function. It has a derivative in x only."""
    return _hosted("hyp1f1", a, b, x)


@elementwise
def hyp2f1(a: Tensor, b: Tensor, c: Tensor, x: Tensor) -> Tensor:
    """Gauss's hypergeometric function. It has a derivative in x only."""
    return _hosted("hyp2f1", a, b, c, x)


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    a, x = a.astype(xp.float64), x.astype(xp.float64)  # the terms cancel at a large a
    return xp.where(x == math.inf, 0, xp.exp(xp.xlogy(a - 1, x) - x - xp.lgamma(a)))


def _gamma_shift(a: Tensor, x: Tensor) -> Tensor:
    """The slope of `gammaincc` in a: the density, times the speed of the quantile."""
    ends = (x == 0) | (x == math.inf)
    x = xp.where(ends, 1, x).astype(xp.float64)
    return xp.where(ends, 0, _gamma_density(a, x) * x * log_quantile_slope(xp.log(x), a))


def _beta_density(_: Tensor, *args: Tensor) -> Tensor:
    a, b, x = (v.astype(xp.float64) for v in args)
    return xp.exp(xp.xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


def _erfcx_slope(out: Tensor, x: Tensor) -> Tensor:
    """2 x out - 2 / √π, which cancels at a large x; there it is a continued fraction."""
    rest = xp.zeros_like(x)
    for k in range(30, 0, -1):
        rest = k / 2 / (x + rest)
    return xp.where(x > 4, -2 * rest * out, 2 * x * out - 2 / math.sqrt(math.pi))


def _spence_slope(_: Tensor, x: Tensor) -> Tensor:
    t = 1 - x
    series: Any = 0
    for k in range(9, 0, -1):
        series = series * t - 1 / k
    return xp.where(abs(t) < 0.01, series, xp.log(x) / t)


def _expn_slope(_: Tensor, n: Tensor, x: Tensor) -> Tensor:
    """-expn(n - 1, x). For n = 0 that is out of SciPy's range, but elementary."""
    return -xp.where(n == 0, xp.exp(-x) * (1 + 1 / x) / x, _hosted("expn", xp.relu(n - 1), x))


def _last_only(name: str, others: str, slope: Callable[..., Tensor]) -> Slopes:
    message = "{} has no derivative in {}; hold it constant with stop_gradient"
    return (*(message.format(name, other) for other in others), slope)


_SLOPES: dict[str, Slopes] = {
    "ndtri": (lambda out, p: xp.exp(out * out / 2 + LOG_ROOT_TAU),),
    "erfcx": (_erfcx_slope,),
    "gammainc": (lambda _, a, x: -_gamma_shift(a, x), lambda _, a, x: _gamma_density(a, x)),
    "gammaincc": (lambda _, a, x: _gamma_shift(a, x), lambda _, a, x: -_gamma_density(a, x)),
    "betainc": _last_only("betainc", "ab", _beta_density),
    "i0e": (lambda out, x: _hosted("i1e", x) - xp.sign(x) * out,),
    "i1e": (lambda out, x: _hosted("i0e", x) - out * (xp.sign(x) + 1 / x),),
    "expi": (lambda _, x: xp.exp(x) / x,),
    "exp1": (lambda _, x: -xp.exp(-x) / x,),
    "expn": _last_only("expn", "n", _expn_slope),
    "spence": (_spence_slope,),
    "poch": (
        lambda out, z, m: out * (xp.digamma(z + m) - xp.digamma(z)),
        lambda out, z, m: out * xp.digamma(z + m),
    ),
    "zeta": _last_only("zeta", "x", lambda _, x, q: -x * zeta(x + 1, q)),
    "hyp1f1": _last_only("hyp1f1", "ab", lambda _, a, b, x: a / b * hyp1f1(a + 1, b + 1, x)),
    "hyp2f1": _last_only(
        "hyp2f1", "abc", lambda _, a, b, c, x: a * b / c * hyp2f1(a + 1, b + 1, c + 1, x)
    ),
}
