"""Random numbers from explicit keys, which give what JAX's keys give."""

# ruff: noqa: I001

import typing as _typing

from .. import late as _late
from .continuous import exponential, gumbel, normal, truncated_normal, uniform
from .discrete import bernoulli, categorical, choice, permutation
from .integers import randint
from .keyless import get_state, seed, set_state
from .keys import bits, clone, fold_in, key, key_data, split, wrap_key_data

if _typing.TYPE_CHECKING:
    from .counts import binomial, geometric, multinomial, poisson
    from .gammas import ball, beta, chisquare, dirichlet, f, gamma, generalized_normal, loggamma, t
    from .transformed import (
        cauchy, double_sided_maxwell, laplace, logistic, lognormal, maxwell, multivariate_normal,
        orthogonal, pareto, rademacher, rayleigh, triangular, wald, weibull_min,
    )  # fmt: skip
_LATE = {
    "counts": "binomial geometric multinomial poisson",
    "gammas": "ball beta chisquare dirichlet f gamma generalized_normal loggamma t",
    "transformed": """cauchy double_sided_maxwell laplace logistic lognormal maxwell
        multivariate_normal orthogonal pareto rademacher rayleigh triangular wald weibull_min""",
}
_late.import_late(__name__, _LATE)

__all__ = [
    "PRNGKey", "ball", "bernoulli", "beta", "binomial", "bits", "categorical", "cauchy",
    "chisquare", "choice", "clone", "dirichlet", "double_sided_maxwell", "exponential", "f",
    "fold_in", "gamma", "generalized_normal", "geometric", "get_state", "gumbel", "key", "key_data",
    "laplace", "loggamma", "logistic", "lognormal", "maxwell", "multinomial", "multivariate_normal",
    "normal", "orthogonal", "pareto", "permutation", "poisson", "rademacher", "randint", "rayleigh",
    "seed", "set_state", "split", "t", "triangular", "truncated_normal", "uniform", "wald",
    "weibull_min", "wrap_key_data",
]  # fmt: skip

PRNGKey = key
