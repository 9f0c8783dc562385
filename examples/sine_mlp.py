"""Fits eight periods of a sine with an MLP and a hand-written AdamW, on a GPU if there is one.

    python examples/sine_mlp.py
    python examples/sine_mlp.py --four-points

It uses the older spellings of nabla-ml (`Array`, `jit`, seeded `rand` and `he_normal`). There a
seed gives the same numbers on every call, so each fresh batch needs a seed of its own.
"""

import argparse
import math

import numpy as np
from tqdm import trange

import nabla as nb

WIDTHS = [1, 64, 128, 256, 128, 64, 1]
PERIODS = 8


def sample(size, seed, device):
    x = nb.rand((size, 1), lower=0.0, upper=1.0, seed=seed).to(device)
    return x, curve(x)


def curve(x):
    return 0.5 + nb.sin(2 * math.pi * PERIODS * x) / 2


def initial_params(device, spread):
    params = []
    for shape in zip(WIDTHS, WIDTHS[1:]):
        params += [nb.he_normal(shape, seed=42), nb.zeros(shape[1:])]
    if spread:  # with zero biases every kink lies at x = 0, and the network starts as a line
        params[0] = params[0] * 4
        params[1] = -params[0][0] * nb.rand((WIDTHS[1],), seed=1)
        params[-2] = params[-2] / 20
    return [p.to(device) for p in params]


def loss(params, x, y):
    for w, b in zip(params[:-2:2], params[1:-2:2]):
        x = nb.relu(nb.matmul(x, w) + b)
    return nb.mean((nb.matmul(x, params[-2]) + params[-1] - y) ** 2)


def train_step(params, means, squares, x, y, step: int, rate: float) -> tuple[list[nb.Array], ...]:
    value, grads = nb.value_and_grad(loss)(params, x, y)
    means = [0.9 * m + 0.1 * g for m, g in zip(means, grads)]
    squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, grads)]
    params = [
        p - rate * (m / (1 - 0.9**step) / (nb.sqrt(v / (1 - 0.999**step)) + 1e-8) + 0.01 * p)
        for p, m, v in zip(params, means, squares)
    ]
    return params, means, squares, value


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--backend", choices=["auto", "numpy", "max"])
    parser.add_argument("--four-points", action="store_true", help="repeat one batch of four")
    args = parser.parse_args(argv)

    on_gpu = args.backend != "numpy" and nb.accelerator_count()
    device = nb.accelerator() if on_gpu else nb.cpu()
    params = initial_params(device, spread=not args.four_points)
    means = squares = [nb.zeros_like(p) for p in params]
    step_fn, losses = nb.jit(train_step, backend=args.backend), []
    for step in trange(1, args.steps + 1, disable=None, leave=False):
        if args.four_points:
            (x, y), rate = sample(4, 0, device), 1e-3
        else:
            x, y = sample(args.batch, step, device)
            rate = 3e-3 * min(step / 50, 1.0, 2 * (1 - step / args.steps) + 0.01)
        params, means, squares, value = step_fn(params, means, squares, x, y, step, rate)
        losses.append(value.item())

    grid = nb.Array.from_numpy(np.linspace(0, 1, 1000, dtype=np.float32)[:, None]).to(device)
    error = nb.jit(loss, backend=args.backend)(params, grid, curve(grid)).item()
    print(f"{device}, {step_fn.backend}: loss {losses[0]:.6f} -> {losses[-1]:.6f}")
    print(f"mean squared error over the whole curve: {error:.2g} (a constant gets 0.125)")
    return {"losses": losses, "error": error, "stats": step_fn.stats}


if __name__ == "__main__":
    main()
