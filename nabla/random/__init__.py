"""Random numbers from explicit keys, which give what JAX's keys give."""

from .continuous import exponential, gumbel, normal, truncated_normal, uniform
from .discrete import bernoulli, categorical, choice, permutation
from .integers import randint
from .keyless import get_state, seed, set_state
from .keys import bits, fold_in, key, split

__all__ = [
    "PRNGKey",
    "bernoulli",
    "bits",
    "categorical",
    "choice",
    "exponential",
    "fold_in",
    "get_state",
    "gumbel",
    "key",
    "normal",
    "permutation",
    "randint",
    "seed",
    "set_state",
    "split",
    "truncated_normal",
    "uniform",
]

PRNGKey = key
