"""Teaches a network to be the vector field of a damped spiral."""

import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint


def field(y, t, params):
    return jnp.tanh(y @ params["inner"] + params["bias"]) @ params["outer"]


def loss(params, times, path):
    return jnp.mean((odeint(field, path[0], times, params) - path) ** 2)


@jax.jit
def main():
    times = jnp.linspace(0.0, 2.0, 5)
    path = jnp.exp(-times / 4)[:, None] * jnp.stack([jnp.cos(times), jnp.sin(times)], axis=1)
    inner, outer = jax.random.normal(jax.random.key(2), (2, 2, 8)) / 2
    params = {"inner": inner, "bias": jnp.zeros(8), "outer": outer.T}

    def step(params, _):
        value, gradient = jax.value_and_grad(loss)(params, times, path)
        return jax.tree.map(lambda w, g: w - 0.05 * g, params, gradient), value

    return jax.lax.scan(step, params, length=6)
