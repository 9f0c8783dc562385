"""The gamma function and its relatives."""

from __future__ import annotations

import math

from ... import numpy as xp
from ... import primitives as p
from ...tensors.handle import ArrayLike, as_size, is_traced, tensor_of, unwrap, wrap
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from ..operands import elementwise, floats

gammaln, digamma = xp.lgamma, xp.digamma
_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


@elementwise
def gammasgn(x: Tensor) -> Tensor:
    """The sign of the gamma function, and NaN at the negative integers."""
    floor = xp.floor(x)
    negative = xp.where(x == 0, xp.signbit(x), (x < 0) & (floor % 2 == 1))
    return xp.where(
        xp.isnan(x) | ((x < 0) & (x == floor)), math.nan, 1 - 2 * negative.astype(x.dtype)
    )


@elementwise
def gamma(x: Tensor) -> Tensor:
    """The gamma function."""
    return gammasgn(x) * xp.exp(gammaln(x.astype(xp.float64)))  # exp magnifies the rounding


@entry_point
def factorial(n: ArrayLike, exact: bool = False) -> Tensor:
    """gamma(n + 1), and 0 below zero, as floats."""
    if exact:
        raise ValueError("factorial: the result is a float; for an exact one use math.factorial")
    (n,) = floats("factorial", n)
    return xp.where(n < 0, 0, gamma(n + 1))


def _beyond_stirling(x: Tensor) -> Tensor:
    """gammaln(x) less Stirling's formula, from 10 up."""
    total = xp.zeros_like(x)
    for coefficient in _STIRLING:
        total = total / (x * x) + coefficient
    return total / x


@elementwise
def betaln(a: Tensor, b: Tensor) -> Tensor:
    """log|B(a, b)|, which keeps its digits when one argument is far the larger."""
    a, b = xp.where(a < b, a, b), xp.where(a < b, b, a)
    total = a + b
    # gammaln(b) - gammaln(a + b), with the large terms of Stirling's formula cancelled by hand
    ratio = a - (b - 0.5) * xp.log1p(a / b) - a * xp.log(total)
    ratio = ratio + (_beyond_stirling(b) - _beyond_stirling(total))
    ratio = xp.where((b >= 10) & (total >= 10), ratio, gammaln(b) - gammaln(total))
    return xp.where((b == math.inf) & (a > 0), -math.inf, gammaln(a) + ratio)


@elementwise
def beta(a: Tensor, b: Tensor) -> Tensor:
    """The beta function, Γ(a) Γ(b) / Γ(a + b)."""
    sign = gammasgn(a) * gammasgn(b) * xp.nan_to_num(gammasgn(a + b), nan=1.0)
    return sign * xp.exp(betaln(a.astype(xp.float64), b))


def log_choose(n: Tensor, k: Tensor) -> Tensor:
    return -xp.log1p(n) - betaln(n - k + 1, k + 1)


@entry_point
def comb(N: ArrayLike, k: ArrayLike, *, repetition: bool = False) -> Tensor:
    """The number of ways to choose `k` of `N` things, as a float."""
    n, k = floats("comb", N, k)
    if repetition:
        return xp.where((k == 0) & (n >= 0), 1, comb(n + k - 1, k))
    ways = xp.exp(log_choose(n.astype(xp.float64), k.astype(xp.float64)))
    return xp.where((k < 0) | (k > n), 0, ways).astype(n.dtype)


@entry_point
def multigammaln(a: ArrayLike, d: int) -> Tensor:
    """The logarithm of the gamma function of dimension `d`; NaN unless a > (d - 1) / 2."""
    (a,), d = floats("multigammaln", a), int(as_size("multigammaln", d))
    terms = gammaln(a[..., None] - xp.arange(d, dtype=a.dtype) / 2)
    return xp.where(a > (d - 1) / 2, terms.sum(-1) + d * (d - 1) / 4 * math.log(math.pi), math.nan)


@entry_point
def polygamma(n: ArrayLike, x: ArrayLike) -> Tensor:
    """The derivative of order `n` of `digamma`. `n` holds integers that are not traced."""
    (x,) = floats("polygamma", x)
    orders = n if isinstance(n, int) else tensor_of(n)
    if isinstance(orders, int) and orders >= 0:
        return wrap(p.polygamma(unwrap(x), n=int(orders)))
    if isinstance(orders, int) or orders.dtype.kind not in "iu" or is_traced(orders):
        raise ValueError("polygamma: n must hold integers from 0 up, and must not be traced")
    out = xp.zeros(xp.broadcast_shapes(orders._shape, x._shape), x.dtype)
    for order in set(orders.to_numpy().flat):
        out = xp.where(orders == int(order), polygamma(int(order), x), out)
    return out
