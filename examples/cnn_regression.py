"""Trains a small CNN twice, eagerly and compiled, with a plain list as its parameters.

    python examples/cnn_regression.py

The target of a noise image is the mean square of its central quarter.
"""

import argparse
import time

import numpy as np
from tqdm import trange

import nabla as nb


def initial_params():
    rng, params = np.random.default_rng(1), []
    for scale, shape in [(0.1, (3, 3, 1, 8)), (0.08, (3, 3, 8, 16)), (0.1, (256, 1))]:
        params += [nb.array(scale * rng.normal(size=shape)), nb.zeros(shape[-1])]
    return params


def loss(params, images, targets):
    w1, b1, w2, b2, w3, b3 = params
    x = nb.avg_pool2d(nb.relu(nb.conv2d(images, w1, bias=b1, padding=1)), kernel_size=2)
    x = nb.max_pool2d(nb.relu(nb.conv2d(x, w2, bias=b2, padding=1)), kernel_size=2)
    return nb.nn.functional.mse_loss(nb.relu(x.flatten(1) @ w3 + b3)[:, 0], targets)


def train_step(params, images, targets, rate):
    value, grads = nb.value_and_grad(loss)(params, images, targets)
    return [p - rate * g for p, g in zip(params, grads)], value


def train(name, step, images, steps):
    targets = (images[:, 4:12, 4:12] ** 2).mean((1, 2, 3))
    params, losses, times = initial_params(), [], []
    for _ in trange(steps, desc=name, disable=None, leave=False):
        start = time.perf_counter()
        params, value = step(params, images, targets, 0.03)
        losses.append(value.item())
        times.append(time.perf_counter() - start)
    print(
        f"{name:>8}: loss {losses[0]:.6f} -> {losses[-1]:.6f}, {1e3 * np.median(times):.1f} ms/step"
    )
    return losses


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--backend", choices=["auto", "numpy", "max"])
    args = parser.parse_args(argv)

    images = nb.array(np.random.default_rng(0).normal(size=(args.batch, 16, 16, 1)))
    steps = {"eager": train_step, "compiled": nb.compile(train_step, backend=args.backend)}
    losses = {name: train(name, step, images, args.steps) for name, step in steps.items()}
    print(steps["compiled"].stats)
    return losses


if __name__ == "__main__":
    main()
