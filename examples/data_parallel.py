"""Data-parallel training with per-example gradient clipping.

    python examples/data_parallel.py
    mpiexec -n 4 python examples/data_parallel.py --checkpoint run.safetensors

Each rank makes only its own rows of each batch. A run that is stopped resumes from its checkpoint,
on any number of ranks that divides the batch.
"""

import argparse
import os

import numpy as np

import nabla as nb
from nabla import P

FEATURES, HIDDEN, BATCH = 16, 32, 64
CLIP, LEARNING_RATE, SAVE_EVERY = 1.0, 0.2, 5


def initial_params():
    rng = np.random.default_rng(0)  # the same on every rank
    shapes = {"w1": (FEATURES, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN,)}
    return {k: nb.asarray(0.2 * rng.standard_normal(s, np.float32)) for k, s in shapes.items()}


def read_rows(step, rows):
    """Stands for a data set on disk: the features, and then the target, of some examples."""
    rngs = [np.random.default_rng([step, row]) for row in range(rows.start, rows.stop)]
    x = np.stack([rng.standard_normal(FEATURES, np.float32) for rng in rngs])
    return np.column_stack([x, np.sin(x[:, 0]) + 0.5 * x[:, 1]])


def example_loss(params, row):
    prediction = nb.tanh(row[:-1] @ params["w1"] + params["b1"]) @ params["w2"]
    return (prediction - row[-1]) ** 2


def clipped(params, row):
    loss, grads = nb.value_and_grad(example_loss)(params, row)
    norm = nb.sqrt(sum(nb.sum(g * g) for g in nb.tree_leaves(grads)))
    return loss, nb.tree_map(lambda g: g * (CLIP / nb.maximum(norm, CLIP)), grads)


def loss_and_grads(params, rows):
    """One rank's work. The loss and all the gradients travel in one buffer."""
    per_example = nb.vmap(clipped, in_axes=(None, 0))(params, rows)
    return nb.pmean(nb.tree_map(lambda x: nb.mean(x, axis=0), per_example), "data")


def train(mesh, steps, checkpoint=None):
    """Yields the number, the loss and the gradients of each step."""

    @nb.compile
    def update(params, batch):
        loss, grads = nb.shard_map(loss_and_grads, mesh, (P(), P("data")), P())(params, batch)
        return nb.tree_map(lambda w, g: w - LEARNING_RATE * g, params, grads), loss, grads

    params, start = initial_params(), 0
    if checkpoint and os.path.exists(checkpoint):
        params, start = nb.load_checkpoint(checkpoint, (params, start))
    for step in range(start, steps):
        batch = nb.load_sharded(
            (BATCH, FEATURES + 1), mesh, P("data"), lambda at, step=step: read_rows(step, at[0])
        )
        params, loss, grads = update(params, batch)
        if checkpoint and (step + 1) % SAVE_EVERY == 0 and nb.process_index() == 0:
            nb.save_checkpoint(checkpoint, (params, step + 1))
        yield step, loss, grads


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", help="a file to save to, and to resume from if it exists")
    args = parser.parse_args()
    mesh = nb.DeviceMesh("replicas", (nb.process_count(),), ("data",))
    for step, loss, _ in train(mesh, args.steps, args.checkpoint):
        if step % 10 == 0 and nb.process_index() == 0:
            print(f"step {step:3}  loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
