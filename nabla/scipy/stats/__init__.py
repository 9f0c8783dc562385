"""Distributions, as `norm.logpdf(x, loc, scale)`, and a few statistics of samples."""

# ruff: noqa: I001

import sys

from .continuous import (
    beta, cauchy, chi2, expon, gamma, gennorm, gumbel_l, gumbel_r, laplace, logistic, lognorm, norm,
    pareto, t, truncnorm, uniform, vonmises,
)  # fmt: skip
from .discrete import bernoulli, betabinom, binom, geom, nbinom, poisson
from .kde import gaussian_kde
from .multivariate import dirichlet, multinomial, multivariate_normal
from .samples import rankdata, sem

__all__ = [
    "bernoulli", "beta", "betabinom", "binom", "cauchy", "chi2", "dirichlet", "expon", "gamma",
    "gaussian_kde", "gennorm", "geom", "gumbel_l", "gumbel_r", "laplace", "logistic", "lognorm",
    "multinomial", "multivariate_normal", "nbinom", "norm", "pareto", "poisson", "rankdata", "sem",
    "t", "truncnorm", "uniform", "vonmises",
]  # fmt: skip

# In JAX each distribution is a module, so programs write `from jax.scipy.stats.norm import logpdf`.
sys.modules.update({f"{__name__}.{n}": globals()[n] for n in __all__ if not callable(globals()[n])})
