"""A tensor-parallel MLP: each rank keeps, and updates, a slice of the hidden units.

    python examples/tensor_parallel.py
    mpiexec -n 4 python examples/tensor_parallel.py

The first weight is cut by columns and the second by rows, so the forward pass needs one psum.
"""

import numpy as np

import nabla as nb
from nabla import P

FEATURES, HIDDEN, OUTPUTS, BATCH = 16, 64, 4, 32
LEARNING_RATE = 0.2
SPECS = {"w1": P(None, "model"), "b1": P("model"), "w2": P("model", None), "b2": P()}


def initial_params():
    rng = np.random.default_rng(0)
    shapes = {"w1": (FEATURES, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, OUTPUTS), "b2": (OUTPUTS,)}
    return {k: nb.asarray(0.2 * rng.standard_normal(s, np.float32)) for k, s in shapes.items()}


def data():
    x = np.random.default_rng(1).standard_normal((BATCH, FEATURES), np.float32)
    return nb.asarray(x), nb.asarray(np.sin(x[:, :OUTPUTS]))


def block_loss(params, x, y):
    hidden = nb.tanh(x @ params["w1"] + params["b1"])
    prediction = nb.psum(hidden @ params["w2"], "model") + params["b2"]
    return nb.mean((prediction - y) ** 2)


def train(mesh, steps):
    """Yields the number, the loss and the sharded gradients of each step."""
    loss_fn = nb.shard_map(block_loss, mesh, (SPECS, P(), P()), P())

    @nb.compile
    def update(params, x, y):
        loss, grads = nb.value_and_grad(loss_fn)(params, x, y)
        return nb.tree_map(lambda w, g: w - LEARNING_RATE * g, params, grads), loss, grads

    params, (x, y) = nb.shard(initial_params(), mesh, SPECS), data()
    for step in range(steps):
        params, loss, grads = update(params, x, y)
        yield step, loss, grads


def main():
    mesh = nb.DeviceMesh("units", (nb.process_count(),), ("model",))
    for step, loss, _ in train(mesh, 100):
        if step % 10 == 0 and nb.process_index() == 0:
            print(f"step {step:3}  loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
