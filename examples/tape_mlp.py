"""The imperative style: a `Tape`, a loss written as a kernel, and an optimizer that works in place.

python examples/tape_mlp.py
"""

import argparse

from tqdm import trange

import nabla as nb
from nabla import nn


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(128, 64)
        self.activation = nn.ReLU()
        self.head = nn.Linear(64, 10)
        super().__post_init__()

    def __call__(self, x):
        return self.head(self.activation(self.hidden(x)))


@nb.kernel
def squared_error(guess: nb.array2d[float], truth: nb.array2d[float], total: nb.array1d[float]):
    row, column = nb.tid()
    nb.atomic_add(total, 0, (guess[row, column] - truth[row, column]) ** 2)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    nb.seed(0)
    teacher = nb.normal((128, 10), std=0.1, device=args.device)
    inputs = [nb.normal((32, 128), device=args.device) for _ in range(args.batches)]
    dataset = [(x, nb.tanh(x @ teacher)) for x in inputs]

    model = Student().to(args.device)
    optimizer = nn.optim.Adam(model.parameters(), lr=3e-3, device=args.device)
    total = nb.zeros((1,), dtype=nb.float32, requires_grad=True, device=args.device)
    losses = []
    for _ in trange(args.epochs, disable=None, leave=False):
        losses.append(0.0)
        for x, y in dataset:
            total.zero_()
            with nb.Tape() as tape:
                guess = model(x)
                nb.launch(squared_error, guess.shape, [guess, y], [total], args.device)
            tape.backward(total)
            optimizer.step()
            tape.zero()
            losses[-1] += total.item() / (y.size * len(dataset))
    print(f"mean squared error {losses[0]:.4f} -> {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
