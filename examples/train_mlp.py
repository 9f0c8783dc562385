"""Fits an MLP to a curve with a compiled training step.

The first steps run on NumPy, and the rest on MAX's engine. `python -m nabla warm` builds that.
"""

import argparse
import time

import numpy as np

import nabla as nb

WIDTHS = [1, 64, 64, 1]


def predict(params, x):
    for layer in params[:-1]:
        x = nb.tanh(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def loss(params, x, y):
    return nb.mean((predict(params, x) - y) ** 2)


def train_step(params, velocity, x, y, lr):
    value, grads = nb.value_and_grad(loss)(params, x, y)
    velocity = nb.tree_map(lambda v, g: 0.9 * v + g, velocity, grads)
    return nb.tree_map(lambda p, v: p - lr * v, params, velocity), velocity, value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--backend", choices=["auto", "numpy", "max"], default="auto")
    options = parser.parse_args()

    x = nb.asarray(np.linspace(-3, 3, 2048, dtype=np.float32)[:, None])
    y = nb.sin(2 * x)
    params = [
        {"w": nb.normal((n, m)) / n**0.5, "b": nb.zeros(m)} for n, m in zip(WIDTHS, WIDTHS[1:])
    ]
    velocity = nb.tree_map(nb.zeros_like, params)
    step = nb.compile(train_step, backend=options.backend)

    for i in range(options.steps):
        start = time.perf_counter()
        params, velocity, value = step(params, velocity, x, y, 0.02 * (1 - i / options.steps))
        elapsed = time.perf_counter() - start
        if i % max(options.steps // 10, 1) == 0 or i == options.steps - 1:
            print(
                f"step {i:5}  loss {value:.6f}  {elapsed * 1e3:6.2f} ms on {step.backend}",
                flush=True,
            )
    print(f"{'MAX' if step.backend == 'max' else 'NumPy'} ran the last step. {step.reason}")


if __name__ == "__main__":
    main()
