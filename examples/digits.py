"""A CNN for scikit-learn's handwritten digits, which resumes from its checkpoint.

    python examples/digits.py --checkpoint digits.safetensors --backend numpy

Kill it at any moment and run it again. With the backend "numpy" or "max" it ends with the bits of
an unbroken run, since the model, the optimizer's state and the random stream are all saved.
"""

import argparse
import os

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import nabla as nb
from nabla import nn
from nabla.nn import functional as F

BATCH, TEST_SIZE, SAVE_EVERY = 32, 450, 20


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = [
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm(b), nn.ReLU())
            for a, b in [(1, 16), (16, 32)]
        ]
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(2 * 2 * 32, 10)

    def forward(self, x):
        for block in self.blocks:
            x = nb.max_pool2d(block(x), kernel_size=2)
        return self.head(self.dropout(x.flatten(1)))


def loss(model, images, labels):
    logits, model = model.apply(images)  # the model that comes back has the new statistics
    return F.cross_entropy_loss(logits, labels), model


def train_step(model, state, images, labels, steps):
    rows = nb.uniform((BATCH,), 0, len(images)).astype(int)
    (value, model), grads = nb.value_and_grad(loss, has_aux=True)(model, images[rows], labels[rows])
    grads = nn.optim.clip_by_global_norm(grads, 5.0)
    rate = nn.optim.cosine_schedule(0.01, steps, warmup_steps=steps // 10)
    model, state = nn.optim.adamw_update(model, grads, state, lr=rate, weight_decay=0.01)
    return model, state, value


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--backend", choices=["auto", "numpy", "max"])
    parser.add_argument("--checkpoint", help="a file to save to, and to resume from if it exists")
    args = parser.parse_args(argv)

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (
        nb.array(digits.images[order, ..., None] / 16),
        nb.asarray(digits.target[order]),
    )
    training = images[TEST_SIZE:], labels[TEST_SIZE:]

    nb.seed(0)
    model = Network()
    state = nn.optim.adamw_init(model)
    if args.checkpoint and os.path.exists(args.checkpoint):
        like = model, state, nb.random.get_state()
        model, state, stream = nb.load_checkpoint(args.checkpoint, like)
        nb.random.set_state(stream)
        print(f"resuming after step {state['step']}")

    step = nb.compile(train_step, backend=args.backend)
    for _ in (bar := trange(state["step"], args.steps, disable=None, leave=False)):
        model, state, value = step(model, state, *training, args.steps)
        bar.set_postfix(loss=f"{value:.3f}", refresh=False)
        if args.checkpoint and (state["step"] % SAVE_EVERY == 0 or state["step"] == args.steps):
            nb.save_checkpoint(args.checkpoint, (model, state, nb.random.get_state()))

    with nb.no_grad():
        guesses = model.eval()(images[:TEST_SIZE]).argmax(-1)
    accuracy = (guesses == labels[:TEST_SIZE]).mean().item()
    print(f"accuracy on {TEST_SIZE} test images: {accuracy:.2%}")
    return accuracy, step.stats


if __name__ == "__main__":
    main()
