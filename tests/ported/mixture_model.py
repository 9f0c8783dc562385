"""Expectation maximisation for a mixture of Gaussians, and the curvature where it ends."""

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jax.scipy.stats import dirichlet, multivariate_normal


def joint(params, x):
    each = jax.vmap(multivariate_normal.logpdf, (None, 0, 0))
    return each(x, params["means"], params["covariances"]) + jnp.log(params["weights"])[:, None]


def log_posterior(params, x):
    prior = dirichlet.logpdf(params["weights"], jnp.full(2, 2.0))
    return logsumexp(joint(params, x), axis=0).sum() + prior


def step(params, x):
    shares = jnp.exp(joint(params, x) - logsumexp(joint(params, x), axis=0))
    counts = shares.sum(1)
    means = shares @ x / counts[:, None]
    centred = x - means[:, None]
    covariances = jnp.einsum("kn,kni,knj->kij", shares / counts[:, None], centred, centred)
    return {
        "weights": (counts + 1) / (counts + 1).sum(),
        "means": means,
        "covariances": covariances,
    }


@jax.jit
def main():
    for_labels, for_noise = jax.random.split(jax.random.key(1))
    centres = jnp.where(jax.random.uniform(for_labels, (200, 1)) < 0.3, -2.0, 1.5) * jnp.ones(2)
    x = jax.random.multivariate_normal(for_noise, centres, jnp.array([[1.0, 0.4], [0.4, 0.5]]))
    params = {
        "weights": jnp.ones(2) / 2,
        "means": x[:2],
        "covariances": jnp.stack([jnp.eye(2)] * 2),
    }
    params, history = jax.lax.scan(
        lambda p, _: (step(p, x), log_posterior(p, x)), params, length=15
    )
    curvature = jax.hessian(lambda m: log_posterior(params | {"means": m}, x))(params["means"])
    return params, history, curvature
