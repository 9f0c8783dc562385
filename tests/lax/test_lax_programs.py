"""Programs written for JAX give its results when `jax` is respelled as `nabla`."""

import jax
import numpy as np
import pytest
from runners import everywhere

HMC = """
import jax
import jax.numpy as jnp
from jax import lax, random

def log_density(q):  # a banana
    return -0.5 * (q[0] ** 2 / 4 + (q[1] - 0.2 * q[0] ** 2) ** 2)

def leapfrog(_, state):
    q, p = state
    p = p + 0.1 * jax.grad(log_density)(q)
    q = q + 0.2 * p
    return q, p + 0.1 * jax.grad(log_density)(q)

def transition(q, key):
    kick, length, coin = random.split(key, 3)
    p = random.normal(kick, q.shape)
    steps = random.randint(length, (), 2, 9)
    new, p_new = lax.fori_loop(0, steps, leapfrog, (q, p))
    gain = log_density(new) - log_density(q) - 0.5 * (lax.dot(p_new, p_new) - lax.dot(p, p))
    accepted = jnp.log(random.uniform(coin)) < 30 * gain  # a strict test, so that some fail
    q = lax.cond(accepted, lambda: new, lambda: q)
    return q, (q, accepted)

def chain(key):
    return lax.scan(transition, jnp.ones(2), random.split(key, 25), unroll=2)[1]

def main(seed):
    samples, accepted = jax.vmap(chain)(random.split(random.PRNGKey(seed), 4))
    return samples, accepted, lax.cumsum(samples, axis=1), lax.map(log_density, samples[0])
"""

STATE_SPACE = """
import jax
import jax.numpy as jnp
from jax import lax, random

def compose(early, late):
    return late[0] * early[0], late[0] * early[1] + late[1]

def model(params, u):
    u = lax.conv_general_dilated(
        u[None], params["taps"], (1,), [(2, 0)], dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=3,
    )[0]
    decay = lax.exp(-jax.nn.softplus(u @ params["gate"]))
    _, states = lax.associative_scan(compose, (decay, u @ params["in"]))
    return lax.dot_general(states, params["out"], (((1,), (0,)), ((), ())))

def loss(params, series, start):
    window = lax.dynamic_slice_in_dim(series, start, 14, axis=1)
    guess = jax.vmap(model, in_axes=(None, 0))(params, window[:, :-1])
    return jnp.mean(lax.square(guess - window[:, 1:]))

def main(seed):
    shapes = {"taps": (3, 1, 3), "gate": (3, 8), "in": (3, 8), "out": (8, 3), "data": (4, 24, 3)}
    keys = random.split(random.key(seed), 5)
    params = {name: 0.4 * random.normal(k, shapes[name]) for name, k in zip(shapes, keys)}
    series = lax.cumsum(params.pop("data"), axis=1)

    def step(params, start):  # the last windows would stick out, and move back inside
        value, grads = jax.value_and_grad(loss)(params, series, start)
        return jax.tree.map(lambda w, g: w - 0.02 * g, params, grads), value

    params, losses = lax.scan(step, params, 3 * jnp.arange(6))
    return [losses, *jax.tree.leaves(params)]
"""
EXPECTED = {}


def main_of(source):
    exec(source, space := {})
    return space["main"]


@pytest.mark.peers
@everywhere
@pytest.mark.parametrize("source", [HMC, STATE_SPACE], ids=["hmc", "state space"])
def test_the_same_source_gives_the_same_results(source, run):
    if source not in EXPECTED:
        options = {"xla_backend_optimization_level": 0}
        EXPECTED[source] = jax.jit(main_of(source), compiler_options=options)(7)
    results = run(main_of(source.replace("jax", "nabla")))(7)
    for actual, expected in zip(results, EXPECTED[source], strict=True):
        assert actual.dtype == expected.dtype and np.ptp(np.asarray(expected, float)) > 0
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-4)
