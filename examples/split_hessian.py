"""The Hessian of a small network's loss, with its columns split over the ranks.

    python examples/split_hessian.py
    mpiexec -n 4 python examples/split_hessian.py

Column j is the Hessian times unit vector j, so the ranks need not talk until the end.
"""

import numpy as np

import nabla as nb
from nabla import P

FEATURES, HIDDEN, BATCH = 6, 12, 32
SIZE = FEATURES * HIDDEN + 2 * HIDDEN

_rng = np.random.default_rng(0)
X = nb.asarray(_rng.standard_normal((BATCH, FEATURES)))
Y = nb.sin(X[:, 0])
THETA = nb.asarray(0.3 * _rng.standard_normal(SIZE))


def loss(theta):
    w1 = theta[: -2 * HIDDEN].reshape(FEATURES, HIDDEN)
    b1, w2 = theta[-2 * HIDDEN : -HIDDEN], theta[-HIDDEN:]
    return nb.mean((nb.tanh(X @ w1 + b1) @ w2 - Y) ** 2)


def columns(theta, numbers):
    """The loss, its gradient, and the columns of its Hessian that have these numbers."""
    units = (nb.asarray(np.arange(SIZE))[:, None] == numbers).astype(theta.dtype)
    (value, gradient), push = nb.linearize(nb.value_and_grad(loss), theta)
    return value, gradient, nb.vmap(lambda unit: push(unit)[1], in_axes=1, out_axes=1)(units)


def derivatives(mesh, theta):
    """The loss, its gradient, and its Hessian, of which each rank keeps its own columns."""
    split = nb.shard_map(
        columns, mesh, (P(), P("columns")), (P(), P(), P(None, "columns")), keep_sharded=True
    )
    return nb.compile(split)(theta, np.arange(SIZE))


def main():
    mesh = nb.DeviceMesh("workers", (nb.process_count(),), ("columns",))
    value, _, hessian = derivatives(mesh, THETA)
    whole = np.asarray(nb.unshard(hessian))
    if nb.process_index() == 0:
        low, *_, high = np.linalg.eigvalsh(whole)
        print(f"loss {float(value):.5f}; each rank computed {hessian.local.shape} of {whole.shape}")
        print(f"the Hessian's eigenvalues lie from {low:.5f} to {high:.5f}")


if __name__ == "__main__":
    main()
