"""The gamma distribution, and those that are made of it. Draws have slopes in their parameters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..derivatives.slopes import with_slopes
from ..ops import elementwise as e
from ..ops.creation import asarray, zeros_like
from ..ops.special import constant, softmax
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_shape, as_size, tensor_of
from ..tensors.tensor import Tensor
from ..transforms.control.loops import scan, while_loop
from ..transforms.vmap import vmap
from .continuous import exponential, normal, uniform
from .draws import Draw
from .keys import split
from .transformed import rademacher

# The trapezoid rule in t, after s = exp(t - exp(-t)), for what decays on [0, ∞) at a rate near 1.
_T = np.arange(-28, 36).reshape(8, 8) / 8
_NODES = np.exp(_T - np.exp(-_T))
_WEIGHTS = _NODES * (1 + np.exp(-_T)) / 8


def log_quantile_slope(u: Tensor, a: Tensor) -> Tensor:
    """du/da, where u is the logarithm of a gamma(a) draw that keeps its quantile. It is float64.

    u has the density g(u) = exp(a u - exp(u)) / Γ(a), whose slope in a is (u - ψ(a)) g(u). So du/da
    is the integral of (v - ψ(a)) g(v) / g(u) from u up, or minus that up to u. It is taken away
    from the peak, where the terms decay and do not cancel. Downwards they decay at the rate a,
    which may be tiny; there it is found for a + 1, and P(a, x) = P(a + 1, x) + g(u) / a leads back.
    """
    u, a = u.astype(DType.float64), a.astype(DType.float64)
    x = e.exp(u)
    down = x < a + 1
    b = e.where(down, a + 1, a)
    reach = constant(e.where(down, -1, 1) / (abs(b - x) + e.sqrt(x)))
    gap = u - e.digamma(b)

    def add_nodes(total: Tensor, rule: Any) -> Any:
        s = reach[..., None] * rule[0]
        terms = (gap[..., None] + s) * e.exp(b[..., None] * s - x[..., None] * e.expm1(s))
        return total + (terms * rule[1]).sum(-1), None

    slope = reach * scan(add_nodes, zeros_like(u), (asarray(_NODES), asarray(_WEIGHTS)))[0]
    return e.where(down, (x * slope - gap) / a, slope)


def _slope(x: Tensor, a: Tensor) -> Tensor:
    return e.where(x == 0, 0, x * log_quantile_slope(e.log(e.where(x == 0, 1, x)), a))


def _one(key: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """Marsaglia and Tsang's method. The draw is the first result times exp of the second."""
    d = e.where(a < 1, a + 1, a) - 1 / 3
    c = (1 / 3) / e.sqrt(d)

    def rejected(state: Any) -> Tensor:
        _, x, u = state
        w = x * c
        # With v = (1 + w)³ this is 1 - v + log(v), which would lose every digit at a large d.
        excess = 3 * (e.log1p(w) - w) - w * w * (3 + w)
        return (u >= 1 - 0.0331 * x**4) & (e.log(u) >= x * x / 2 + d * excess)

    def redraw(state: Any) -> Any:
        key, used = split(state[0])
        return key, normal(used, (), a.dtype)

    def propose(state: Any) -> Any:
        key, for_x, for_u = split(state[0], 3)
        _, x = while_loop(lambda state: state[1] * c <= -1, redraw, redraw((for_x,)))
        return key, x, uniform(for_u, (), a.dtype)

    key, for_boost = split(key)
    _, x, _ = while_loop(rejected, propose, (key, zeros_like(a), zeros_like(a) + 2))
    boost = e.where(a == 0, -math.inf, -exponential(for_boost, (), a.dtype) / a)
    return d * (1 + x * c) ** 3, e.where(a < 1, boost, 0)


def _gamma(key: Tensor, a: Tensor, *, log: bool = False) -> Tensor:
    parts = vmap(_one)(split(key, a._size), constant(a).reshape(-1))
    x, boost = (part.reshape(a._shape) for part in parts)
    if log:
        return with_slopes(e.log(x) + boost, [a], (log_quantile_slope,))
    return with_slopes(x * e.exp(boost), [a], (_slope,))


def gamma(key: ArrayLike, a: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """The density x**(a - 1) exp(-x) / Γ(a). For a small `a` it underflows; see `loggamma`."""
    draw = Draw("gamma", key, shape, dtype)
    return draw.result(_gamma(draw.key, *draw.not_negative(a=a)))


def loggamma(key: ArrayLike, a: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """The logarithm of what `gamma` draws from this key, without underflow."""
    draw = Draw("loggamma", key, shape, dtype)
    return draw.result(_gamma(draw.key, *draw.not_negative(a=a), log=True))


def beta(
    key: ArrayLike, a: ArrayLike, b: ArrayLike, shape: Any = None, dtype: Any = None
) -> Tensor:
    """The density x**(a - 1) (1 - x)**(b - 1) / B(a, b), on [0, 1]."""
    draw = Draw("beta", key, shape, dtype)
    x, y = (_gamma(k, c, log=True) for k, c in zip(split(draw.key), draw.not_negative(a=a, b=b)))
    return draw.result(e.sigmoid(x - y))


def dirichlet(key: ArrayLike, alpha: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """Probabilities along the last axis of `alpha`, which `shape` leaves out."""
    if not (last := tensor_of(alpha)._shape[-1:]):
        raise ValueError("dirichlet: alpha must have at least one axis, but is a scalar")
    shape = None if shape is None else (*as_shape("dirichlet", shape), *last)
    draw = Draw("dirichlet", key, shape, dtype)
    return draw.result(softmax(_gamma(draw.key, *draw.not_negative(alpha=alpha), log=True)))


def chisquare(key: ArrayLike, df: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """The chi-squared distribution with `df` degrees of freedom."""
    draw = Draw("chisquare", key, shape, dtype)
    return draw.result(2 * _gamma(draw.key, draw.not_negative(df=df)[0] / 2))


def f(
    key: ArrayLike, dfnum: ArrayLike, dfden: ArrayLike, shape: Any = None, dtype: Any = None
) -> Tensor:
    """The F distribution: a ratio of chi-squared draws, each over its degrees of freedom."""
    draw = Draw("f", key, shape, dtype)
    pairs = zip(split(draw.key), draw.not_negative(dfden=dfden, dfnum=dfnum))
    below, above = (_gamma(k, df / 2, log=True) - e.log(df) for k, df in pairs)
    return draw.result(e.exp(above - below))


def t(key: ArrayLike, df: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """Student's t distribution with `df` degrees of freedom."""
    draw = Draw("t", key, shape, dtype)
    half, (first, second) = draw.not_negative(df=df)[0] / 2, split(draw.key)
    width = e.exp((e.log(half) - _gamma(second, half, log=True)) / 2)
    return draw.result(normal(first, half._shape, half.dtype) * width)


def _generalized_normal(key: Tensor, p: Tensor) -> Tensor:
    first, second = split(key)
    return rademacher(second, p._shape, p.dtype) * e.exp(_gamma(first, 1 / p, log=True) / p)


def generalized_normal(key: ArrayLike, p: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """The density that is proportional to exp(-|x|**p)."""
    draw = Draw("generalized_normal", key, shape, dtype)
    return draw.result(_generalized_normal(draw.key, *draw.not_negative(p=p)))


def ball(key: ArrayLike, d: int, p: ArrayLike = 2, shape: Any = (), dtype: Any = None) -> Tensor:
    """Uniform in the unit ball of the p-norm in `d` dimensions, of shape (*shape, d)."""
    shape = as_shape("ball", shape)
    draw = Draw("ball", key, (*shape, as_size("ball", d)), dtype)
    (p,), (first, second) = draw.not_negative(p=p), split(draw.key)
    x = _generalized_normal(first, p)
    total = (abs(x) ** p).sum(-1) + exponential(second, shape, p.dtype)
    return draw.result(x / total[..., None] ** (1 / p))
