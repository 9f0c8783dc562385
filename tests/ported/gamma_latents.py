"""A variational fit of Poisson rates, by gradients that pass through gamma draws."""

import jax
import jax.numpy as jnp
from jax.scipy import stats


def negative_elbo(params, key, counts):
    shape, rate = jnp.exp(params)
    z = jax.random.gamma(key, shape, (8, 3)) / rate
    likelihood = stats.poisson.logpmf(counts[:, None], z).sum(0)
    prior, guide = stats.gamma.logpdf(z, 0.5, scale=4.0), stats.gamma.logpdf(z, shape, 0, 1 / rate)
    return (guide - prior - likelihood).sum(1).mean()


@jax.jit
def main():
    counts = jnp.array([[0, 3, 9], [0, 1, 12], [1, 2, 7], [0, 4, 10]])

    def step(params, key):
        value, gradient = jax.value_and_grad(negative_elbo)(params, key, counts)
        return params - 0.02 * gradient, value

    return jax.lax.scan(step, jnp.full((2, 3), -0.2), jax.random.split(jax.random.key(3), 20))
