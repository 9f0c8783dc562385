"""Fits a Gaussian process by its marginal likelihood, and predicts with error bars.

    python examples/gaussian_process.py

It is a JAX program: with `nabla` respelled as `jax` it runs there, and gives the same results.
"""

import nabla
import nabla.numpy as xp
from nabla.scipy import linalg, stats


def kernel(theta, a, b):
    amplitude, length, _ = xp.exp(theta)
    return amplitude**2 * xp.exp(-(((a[:, None] - b) / length) ** 2) / 2)


def covariance(theta, x):
    return kernel(theta, x, x) + xp.exp(2 * theta[2]) * xp.eye(len(x))


def loss(theta, x, y):
    likelihood = stats.multivariate_normal.logpdf(y, xp.zeros_like(y), covariance(theta, x))
    return -likelihood - stats.norm.logpdf(theta, 0.0, 3.0).sum()


def newton_step(theta, x, y):
    """With the curvatures' sizes, so that it goes downhill, and no longer than 1."""
    curvatures, axes = linalg.eigh(nabla.hessian(loss)(theta, x, y))
    step = axes @ (axes.T @ nabla.grad(loss)(theta, x, y) / abs(curvatures))
    return theta - step / xp.maximum(1, xp.linalg.norm(step))


@nabla.jit
def fit_and_predict(x, y, new):
    theta = nabla.lax.fori_loop(0, 12, lambda _, theta: newton_step(theta, x, y), xp.zeros(3))
    factor, between = linalg.cho_factor(covariance(theta, x)), kernel(theta, x, new)
    explained = (between * linalg.cho_solve(factor, between)).sum(0)
    return {
        "parameters": xp.exp(theta),
        "mean": between.T @ linalg.cho_solve(factor, y),
        "deviation": xp.sqrt(xp.exp(2 * theta[0]) - explained),
    }


def main():
    for_x, for_noise = nabla.random.split(nabla.random.key(0))
    x = nabla.random.uniform(for_x, (40,), minval=-4.0, maxval=4.0)
    y = xp.sin(x) + 0.1 * nabla.random.normal(for_noise, x.shape)
    new = xp.linspace(-6.0, 6.0, 7)
    result = fit_and_predict(x, y, new)
    print("amplitude {:.3f}, length {:.3f}, noise {:.3f}".format(*result["parameters"].tolist()))
    for at, mean, deviation in zip(new, result["mean"], result["deviation"]):
        print(f"f({float(at):+.0f}) = {float(mean):+.3f} ± {float(deviation):.3f}")
    return result


if __name__ == "__main__":
    nabla.config.update("jax_enable_x64", True)
    main()
