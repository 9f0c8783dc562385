"""A trainer in JAX's style: explicit keys, `jit`, and parameters passed one by one.

    python examples/tabular_mlp.py

With the imports changed to `jax` and `jax.numpy`, and without `backend=`, it runs on JAX.
"""

import argparse
import time

import nabla as jax
import nabla.numpy as jnp

COLUMNS, HIDDEN = 16, 32


def features(raw):
    """Each row standardized, and beside it the products of neighbouring columns."""
    scaled = (raw - raw.mean(axis=1, keepdims=True)) / (raw.std(axis=1, keepdims=True) + 1e-8)
    return jnp.concatenate([scaled, scaled * jnp.roll(scaled, -1, axis=1)], axis=1)


def loss(x, y, w1, b1, w2, b2):
    prediction = jnp.dot(jnp.maximum(jnp.dot(x, w1) + b1, 0.0), w2) + b2
    return jnp.mean((prediction - y) ** 2)


def train_step(x, y, w1, b1, w2, b2, rate):
    grads = jax.grad(loss, argnums=(2, 3, 4, 5))(x, y, w1, b1, w2, b2)
    return tuple(p - rate * g for p, g in zip((w1, b1, w2, b2), grads))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rows", type=int, default=20000)
    parser.add_argument("--backend", choices=["auto", "numpy", "max"])
    args = parser.parse_args(argv)

    keys = jax.random.split(jax.random.PRNGKey(0), 4)
    x = features(jax.random.normal(keys[0], (args.rows, COLUMNS)))
    y = x[:, :1] - x[:, -1:] + 0.1 * jax.random.normal(keys[1], (args.rows, 1))
    w1 = 0.1 * jax.random.normal(keys[2], (2 * COLUMNS, HIDDEN))
    w2 = 0.1 * jax.random.normal(keys[3], (HIDDEN, 1))
    params = w1, jnp.zeros(HIDDEN), w2, jnp.zeros(1)

    step = jax.jit(train_step, backend=args.backend)
    first, start = float(loss(x, y, *params)), time.perf_counter()
    for _ in range(args.steps):
        params = step(x, y, *params, 0.02)
    params[0].block_until_ready()
    seconds, last = time.perf_counter() - start, float(loss(x, y, *params))
    print(f"loss {first:.4f} -> {last:.4f} in {args.steps} steps and {seconds:.2f} s")
    return first, last


if __name__ == "__main__":
    main()
