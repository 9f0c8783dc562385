"""Distributions of counts, in SciPy's parameters."""

from __future__ import annotations

import math

from ... import numpy as xp
from ...tensors.tensor import Tensor
from .. import special as sp
from ..special.gammas import log_choose
from .families import Discrete

_COUNTS = 0, math.inf


def _is_chance(p: Tensor) -> Tensor:
    return (p >= 0) & (p <= 1)


def _log_trials(successes: Tensor, failures: Tensor, p: Tensor) -> Tensor:
    return sp.xlogy(successes, p) + sp.xlog1py(failures, -p)


bernoulli = Discrete(
    "bernoulli",
    "p",
    lambda k, p: _log_trials(k, 1 - k, p),
    (0, 1),
    _is_chance,
    below=lambda k, p: 1 - p + 0 * k,
    above=lambda k, p: p + 0 * k,
    quantile=lambda q, p: (q > 1 - p).astype(q.dtype),
)
binom = Discrete(
    "binom",
    "n p",
    lambda k, n, p: log_choose(n, k) + _log_trials(k, n - k, p),
    lambda n, p: (0, n),
    lambda n, p: (n >= 0) & _is_chance(p),
    below=lambda k, n, p: sp.betainc(n - k, k + 1, 1 - p),
    above=lambda k, n, p: sp.betainc(k + 1, n - k, p),
    cancels=True,
)
betabinom = Discrete(
    "betabinom",
    "n a b",
    lambda k, n, a, b: log_choose(n, k) + sp.betaln(k + a, n - k + b) - sp.betaln(a, b),
    lambda n, a, b: (0, n),
    lambda n, a, b: (n >= 0) & (a > 0) & (b > 0),
    cancels=True,
)
nbinom = Discrete(
    "nbinom",
    "n p",
    lambda k, n, p: _log_trials(n, k, p) - xp.log(n + k) - sp.betaln(n, k + 1),
    _COUNTS,
    lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    below=lambda k, n, p: sp.betainc(n, k + 1, p),
    above=lambda k, n, p: sp.betainc(k + 1, n, 1 - p),
    cancels=True,
)
geom = Discrete(
    "geom",
    "p",
    lambda k, p: xp.log(p) + sp.xlog1py(k - 1, -p),
    (1, math.inf),
    lambda p: (p > 0) & (p <= 1),
    below=lambda k, p: -xp.expm1(sp.xlog1py(k, -p)),
    log_above=lambda k, p: sp.xlog1py(k, -p),
)
poisson = Discrete(
    "poisson",
    "mu",
    lambda k, mu: sp.xlogy(k, mu) - mu - sp.gammaln(k + 1),
    _COUNTS,
    lambda mu: mu >= 0,
    below=lambda k, mu: sp.gammaincc(k + 1, mu),
    above=lambda k, mu: sp.gammainc(k + 1, mu),
    cancels=True,
)
