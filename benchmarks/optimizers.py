"""Optimizers built from `nabla.optax`, beside the same ones written by hand, both compiled.

Run `python -m benchmarks.optimizers`. docs/optimizers.md quotes it. Only the update is
timed, so no forward or backward pass hides a difference.
"""

import time

import numpy as np

import nabla as nb
from nabla import optax

RATE, DECAY = 1e-3, 0.01


def momentum_by_hand(params, grads, state):
    trace = nb.tree_map(lambda t, g: 0.9 * t + g, state[1], grads)
    return nb.tree_map(lambda p, t: p - RATE * t, params, trace), (state[0], trace)


def adamw_by_hand(params, grads, state, rate=RATE, decays=lambda p: True):
    count = state[0] + 1
    m = nb.tree_map(lambda m, g: 0.9 * m + 0.1 * g, state[1], grads)
    v = nb.tree_map(lambda v, g: 0.999 * v + 0.001 * g * g, state[2], grads)
    first, second = 1 - 0.9**count, 1 - 0.999**count

    def moved(p, m, v):
        direction = m / first / (nb.sqrt(v / second) + 1e-8)
        return p - rate * (direction + DECAY * p if decays(p) else direction)

    return nb.tree_map(moved, params, m, v), (count, m, v)


def recipe_by_hand(params, grads, state):
    norm = nb.sqrt(sum((g * g).sum() for g in nb.tree_leaves(grads)))
    scale = nb.minimum(1.0, 1.0 / norm)
    fall = (1 + nb.cos(np.pi * nb.minimum((state[0] - 10) / 9990, 1))) / 2
    rate = RATE * nb.where(state[0] < 10, state[0] / 10, fall)
    grads = nb.tree_map(lambda g: g * scale, grads)
    return adamw_by_hand(params, grads, state, rate, lambda p: p.ndim > 1)


RECIPE = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adamw(
        optax.warmup_cosine_decay_schedule(0.0, RATE, 10, 10_000),
        weight_decay=DECAY,
        mask=lambda tree: nb.tree_map(lambda p: p.ndim > 1, tree),
    ),
)
PAIRS = {
    "SGD with momentum": (optax.sgd(RATE, 0.9), momentum_by_hand, 1),
    "AdamW": (optax.adamw(RATE, weight_decay=DECAY), adamw_by_hand, 2),
    "clipping, warm-up and masked AdamW": (RECIPE, recipe_by_hand, 2),
}


def compare(tx, by_hand, moments, width, backend, rounds=101):
    """Microseconds for a step by hand, and the median over paired rounds of built / by hand."""

    def built(params, grads, state):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    draw = lambda: [{"w": nb.normal((width, width)), "b": nb.normal((width,))} for _ in range(4)]
    params, grads = draw(), draw()
    zeros = [nb.tree_map(nb.zeros_like, params) for _ in range(moments)]
    steps = [nb.compile(f, backend=backend) for f in (by_hand, built)]
    carries = [(params, (nb.asarray(0, "int32"), *zeros)), (params, tx.init(params))]

    def seconds(i, calls):
        start = time.perf_counter()
        for _ in range(calls):
            carries[i] = steps[i](carries[i][0], grads, carries[i][1])
        return (time.perf_counter() - start) / calls

    for i, step in enumerate(steps):
        seconds(i, 20)
        if backend == "max":
            step.wait()
    for a, b in zip(*(nb.tree_leaves(carry[0]) for carry in carries)):
        np.testing.assert_allclose(a, b, atol=1e-5)
    calls = max(2, int(0.004 / seconds(0, 1)))
    seconds(1, 1)
    # Each goes first in every other round.
    times = [{i: seconds(i, calls) for i in (n % 2, 1 - n % 2)} for n in range(rounds)]
    return np.median([t[0] for t in times]) * 1e6, np.median([t[1] / t[0] for t in times])


if __name__ == "__main__":
    print("| Optimizer | Parameters | MAX, by hand | Built | NumPy, by hand | Built |")
    print("|---|---|---|---|---|---|")
    for name, pair in PAIRS.items():
        for width in (64, 512):
            results = (compare(*pair, width, backend) for backend in ("max", "numpy"))
            cells = " | ".join(f"{micros:,.0f} µs | {ratio:.2f}×" for micros, ratio in results)
            print(f"| {name} | {4 * width * (width + 1):,} | {cells} |", flush=True)
