"""Continuous distributions of one variable, in SciPy's parameters."""

from __future__ import annotations

import math

from ... import numpy as xp
from ...derivatives.slopes import with_slopes
from ...ops.special import constant
from ...tensors.tensor import Tensor
from .. import special as sp
from ..special.elementary import LOG_ROOT_TAU
from .families import Continuous

_POSITIVE, _LOG_TWO = (0, math.inf), math.log(2)


def log1mexp(x: Tensor) -> Tensor:
    """log(1 - exp(x)), for x <= 0."""
    return xp.where(x > -_LOG_TWO, xp.log(-xp.expm1(x)), xp.log1p(-xp.exp(x)))


def _log1p_square(z: Tensor) -> Tensor:
    return xp.where(abs(z) < 1e10, xp.log1p(z * z), 2 * xp.log(abs(z)))


norm = Continuous(
    "norm",
    "",
    lambda z: -z * z / 2 - LOG_ROOT_TAU,
    below=sp.ndtr,
    log_below=sp.log_ndtr,
    quantile=sp.ndtri,
    symmetric=True,
)
lognorm = Continuous(
    "lognorm",
    "s",
    lambda z, s: xp.where(z == 0, -math.inf, norm.log_density(xp.log(z) / s) - xp.log(z * s)),
    _POSITIVE,
    log_below=lambda z, s: sp.log_ndtr(xp.log(z) / s),
    log_above=lambda z, s: sp.log_ndtr(-xp.log(z) / s),
    quantile=lambda q, s: xp.exp(s * sp.ndtri(q)),
    upper_quantile=lambda q, s: xp.exp(-s * sp.ndtri(q)),
)
cauchy = Continuous(
    "cauchy",
    "",
    lambda z: -_log1p_square(z) - math.log(math.pi),
    below=lambda z: xp.atan2(1, -z) / math.pi,
    quantile=lambda q: xp.where(
        abs(q - 0.5) < 0.25,
        xp.tan(math.pi * (q - 0.5)),
        xp.sign(q - 0.5) / xp.tan(math.pi * xp.minimum(q, 1 - q)),
    ),
    symmetric=True,
)
laplace = Continuous(
    "laplace",
    "",
    lambda z: -abs(z) - _LOG_TWO,
    log_below=lambda z: xp.where(z < 0, z - _LOG_TWO, xp.log1p(-xp.exp(-z) / 2)),
    quantile=lambda q: xp.where(q < 0.5, xp.log(2 * q), -xp.log(2 - 2 * q)),
    symmetric=True,
)
logistic = Continuous(
    "logistic",
    "",
    lambda z: xp.log_sigmoid(z) + xp.log_sigmoid(-z),
    below=sp.expit,
    log_below=xp.log_sigmoid,
    quantile=sp.logit,
    symmetric=True,
)
uniform = Continuous(
    "uniform",
    "",
    lambda z: 0 * z,
    (0, 1),
    below=lambda z: z,
    above=lambda z: 1 - z,
    quantile=lambda q: q,
    upper_quantile=lambda q: 1 - q,
)
expon = Continuous(
    "expon",
    "",
    lambda z: -z,
    _POSITIVE,
    below=lambda z: -xp.expm1(-z),
    log_above=lambda z: -z,
    quantile=lambda q: -xp.log1p(-q),
    upper_quantile=lambda q: -xp.log(q),
)
pareto = Continuous(
    "pareto",
    "b",
    lambda z, b: xp.log(b) - (b + 1) * xp.log(z),
    (1, math.inf),
    below=lambda z, b: -xp.expm1(-b * xp.log(z)),
    log_above=lambda z, b: -b * xp.log(z),
    quantile=lambda q, b: xp.exp(-xp.log1p(-q) / b),
    upper_quantile=lambda q, b: q ** (-1 / b),
)


def _log_gumbel_rest(z: Tensor) -> Tensor:
    """log(1 - exp(-exp(z))), which goes on where exp(z) underflows."""
    return xp.where(z < -40, z, log1mexp(-xp.exp(z)))


gumbel_r = Continuous(
    "gumbel_r",
    "",
    lambda z: -z - xp.exp(-z),
    log_below=lambda z: -xp.exp(-z),
    log_above=lambda z: _log_gumbel_rest(-z),
    quantile=lambda q: -xp.log(-xp.log(q)),
    upper_quantile=lambda q: -xp.log(-xp.log1p(-q)),
)
gumbel_l = Continuous(
    "gumbel_l",
    "",
    lambda z: z - xp.exp(z),
    log_below=_log_gumbel_rest,
    log_above=lambda z: -xp.exp(z),
    quantile=lambda q: xp.log(-xp.log1p(-q)),
    upper_quantile=lambda q: xp.log(-xp.log(q)),
)
gamma = Continuous(
    "gamma",
    "a",
    lambda z, a: sp.xlogy(a - 1, z) - z - sp.gammaln(a),
    _POSITIVE,
    below=lambda z, a: sp.gammainc(a, z),
    above=lambda z, a: sp.gammaincc(a, z),
    cancels=True,
)
chi2 = Continuous(
    "chi2",
    "df",
    lambda z, df: gamma.log_density(z / 2, df / 2) - _LOG_TWO,
    _POSITIVE,
    below=lambda z, df: sp.gammainc(df / 2, z / 2),
    above=lambda z, df: sp.gammaincc(df / 2, z / 2),
    cancels=True,
)
beta = Continuous(
    "beta",
    "a b",
    lambda z, a, b: sp.xlogy(a - 1, z) + sp.xlog1py(b - 1, -z) - sp.betaln(a, b),
    (0, 1),
    below=lambda z, a, b: sp.betainc(a, b, z),
    above=lambda z, a, b: sp.betainc(b, a, 1 - z),
    cancels=True,
)


def _t_below(z: Tensor, df: Tensor) -> Tensor:
    """The slope is given, since through z² it would be 0 times infinity at the centre."""
    z, df = xp.broadcast_arrays(z, df)
    x, n = (constant(v).astype(xp.float64) for v in (z, df))
    tail = sp.betainc(n / 2, 0.5, n / (n + x * x)) / 2
    tail = xp.where(abs(x) < 1, 0.5 - sp.betainc(0.5, n / 2, x * x / (n + x * x)) / 2, tail)
    return with_slopes(xp.where(x < 0, tail, 1 - tail).astype(z.dtype), [z, df], _T_SLOPES)


_T_SLOPES = (
    lambda _, z, df: xp.exp(t.log_density(z, df)),
    "t.cdf and t.sf have no derivative in df; hold it constant with stop_gradient",
)
t: Continuous = Continuous(
    "t",
    "df",
    lambda z, df: (
        -(df + 1) / 2 * _log1p_square(z / xp.sqrt(df)) - xp.log(df) / 2 - sp.betaln(df / 2, 0.5)
    ),
    below=_t_below,
    symmetric=True,
)


def _gennorm_below(z: Tensor, power: Tensor) -> Tensor:
    tail = sp.gammaincc(1 / power, abs(z) ** power) / 2
    centre = 0.5 + z * xp.exp(-sp.gammaln(1 + 1 / power)) / 2  # which has the right slope
    return xp.where(z == 0, centre, xp.where(z < 0, tail, 1 - tail))


gennorm = Continuous(
    "gennorm",
    "beta",
    lambda z, power: -(abs(z) ** power) - _LOG_TWO - sp.gammaln(1 + 1 / power),
    below=_gennorm_below,
    symmetric=True,
)
vonmises = Continuous(
    "vonmises",
    "kappa",
    lambda z, kappa: -2 * kappa * xp.sin(z / 2) ** 2 - xp.log(math.tau * sp.i0e(kappa)),
    valid=lambda kappa: kappa >= 0,
)


def _log_mass(a: Tensor, b: Tensor) -> Tensor:
    """The logarithm of the normal's mass between a and b, from whichever tail is the nearer."""
    a, b = xp.where(a > -b, -b, a), xp.where(a > -b, -a, b)
    # An infinite end is a constant: its slope would be 0 times infinity.
    low = xp.where(a == -math.inf, -math.inf, sp.log_ndtr(a))
    high = xp.where(b == math.inf, 0, sp.log_ndtr(b))
    return high + log1mexp(low - high)


def _truncated_share(z: Tensor, a: Tensor, b: Tensor) -> Tensor:
    below, above = (_log_mass(*ends) - _log_mass(a, b) for ends in [(a, z), (z, b)])
    return xp.where(below < -_LOG_TWO, below, log1mexp(above))


truncnorm = Continuous(
    "truncnorm",
    "a b",
    lambda z, a, b: norm.log_density(z) - _log_mass(a, b),
    lambda a, b: (a, b),
    valid=lambda a, b: a < b,
    log_below=_truncated_share,
    log_above=lambda z, a, b: _truncated_share(-z, -b, -a),
)
