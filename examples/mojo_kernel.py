"""An activation written in Mojo, with its derivative, under grad, vmap and compile.

    python examples/mojo_kernel.py

The kernel is in mojo_kernels/. It runs only on MAX, so the first run waits for two compilations.
"""

from pathlib import Path

import numpy as np

import nabla as nb

KERNELS = Path(__file__).parent / "mojo_kernels"


class Squareplus(nb.UnaryOperation):
    name = "squareplus"

    def kernel(self, args, kwargs):
        (x,) = args
        return [nb.call_custom_kernel(self.name, KERNELS, x, x.type, parameters={"b": 4})]

    def _derivative(self, x, y):
        return y / (2 * y - x)


squareplus = Squareplus()


def loss(w, x):
    return squareplus(w * x).sum()


@nb.compile(backend="max")
def derivatives(w, xs):
    """Each example's loss and gradient, and the first example's Hessian."""
    losses, grads = nb.vmap(nb.value_and_grad(loss), in_axes=(None, 0))(w, xs)
    return losses, grads, nb.hessian(loss)(w, xs[0])


def main():
    w = np.linspace(-2, 2, 4, dtype=np.float32)
    xs = np.random.default_rng(0).standard_normal((3, 4), np.float32)
    root = np.sqrt((w * xs) ** 2 + 4)
    slopes = xs * (1 + w * xs / root) / 2
    losses, grads, hessian = derivatives(w, xs)
    errors = {
        "compiled losses": losses - ((w * xs + root) / 2).sum(1),
        "compiled per-example gradients": grads - slopes,
        "compiled Hessian": hessian - np.diag(2 * xs[0] ** 2 / root[0] ** 3),
        "eager gradient": nb.grad(loss)(w, xs[0]) - slopes[0],
    }
    errors = {name: float(abs(error).max()) for name, error in errors.items()}
    for name, error in errors.items():
        print(f"{name}: off the closed form by {error:.1e}")
    return errors


if __name__ == "__main__":
    main()
