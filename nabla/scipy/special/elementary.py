"""Special functions that are made of logarithms, exponentials and the error function."""

from __future__ import annotations

import math
from typing import Any

from ... import numpy as xp
from ...tensors.handle import ArrayLike
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from ..operands import elementwise

erf, erfc, erfinv, expit, xlogy = xp.erf, xp.erfc, xp.erfinv, xp.sigmoid, xp.xlogy
LOG_ROOT_TAU = math.log(math.tau) / 2


@elementwise
def logit(x: Tensor) -> Tensor:
    """log(x / (1 - x)), the inverse of `expit`."""
    return xp.where(abs(x - 0.5) < 0.25, 2 * xp.atanh(2 * x - 1), xp.log(x) - xp.log1p(-x))


@elementwise
def xlog1py(x: Tensor, y: Tensor) -> Tensor:
    """x * log1p(y), and 0 where x is 0."""
    return x * xp.log1p(xp.where((x == 0) & ((y <= -1) | (y == math.inf)), 0, y))


@elementwise
def entr(x: Tensor) -> Tensor:
    """-x log(x), and -inf below 0."""
    return xp.where(x < 0, -math.inf, -xlogy(x, x))


@elementwise
def rel_entr(p: Tensor, q: Tensor) -> Tensor:
    """p log(p / q); 0 where p is 0, and inf outside the domain."""
    log_ratio = xp.where(abs(p - q) < q / 2, xp.log1p((p - q) / q), xp.log(p) - xp.log(q))
    return xp.where((p < 0) | (q < 0), math.inf, xp.where((p == 0) & (q >= 0), 0, p * log_ratio))


@elementwise
def kl_div(p: Tensor, q: Tensor) -> Tensor:
    """p log(p / q) - p + q."""
    return rel_entr(p, q) + (q - p)


def _boxcox(log: Tensor, lmbda: Tensor) -> Tensor:
    t = lmbda * xp.where(lmbda == 0, xp.nan_to_num(log), log)
    series: Any = 1
    for k in range(9, 1, -1):  # expm1(t) / t, whose derivatives would cancel near 0
        series = 1 + series * t / k
    return xp.where(abs(t) < 0.05, log * series, xp.expm1(t) / lmbda)


@elementwise
def boxcox(x: Tensor, lmbda: Tensor) -> Tensor:
    """(x**lmbda - 1) / lmbda, and log(x) where `lmbda` is 0."""
    return _boxcox(xp.log(x), lmbda)


@elementwise
def boxcox1p(x: Tensor, lmbda: Tensor) -> Tensor:
    """`boxcox` of 1 + x."""
    return _boxcox(xp.log1p(x), lmbda)


@elementwise
def ndtr(x: Tensor) -> Tensor:
    """The standard normal distribution function."""
    return erfc(-math.sqrt(0.5) * x) / 2


@elementwise
def log_ndtr(x: Tensor) -> Tensor:
    """log(ndtr(x)), which does not underflow. It has no `series_order`, and needs none."""
    far = xp.where(x < -5, -x, 5)
    hazard = far
    for k in range(24 if x.dtype == xp.float64 else 8, 0, -1):  # Laplace's continued fraction
        hazard = far + k / hazard
    near = xp.where(x > 0, xp.log1p(-ndtr(-x)), xp.log(ndtr(x)))
    return xp.where(x < -5, -far * far / 2 - LOG_ROOT_TAU - xp.log(hazard), near)


def softmax(x: ArrayLike, /, *, axis: Any = None) -> Tensor:
    """exp(x) / sum(exp(x)), by default over all the axes."""
    return xp.softmax(x, axis)


def log_softmax(x: ArrayLike, /, *, axis: Any = None) -> Tensor:
    """log(softmax(x)), by default over all the axes."""
    return xp.log_softmax(x, axis)


@entry_point
def logsumexp(
    a: ArrayLike,
    axis: Any = None,
    b: ArrayLike = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike = None,
) -> Any:
    """log(sum(b * exp(a))). With `return_sign`, the logarithm of the sum's size, and its sign."""
    return xp.logsumexp(a, axis, b, keepdims, return_sign, where)
