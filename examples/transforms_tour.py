"""A tour of the transforms on one small model, which ends by training it in two forms.

python examples/transforms_tour.py
"""

import argparse

import nabla as nb
from nabla import nn
from nabla.nn import functional as F


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(4, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(nb.tanh(self.hidden(x)))


def module_loss(model, x, y):
    return F.mse_loss(model(x), y)


def dict_loss(params, x, y):
    hidden = nb.tanh(x @ params["hidden.weight"] + params["hidden.bias"])
    return F.mse_loss(hidden @ params["head.weight"] + params["head.bias"], y)


def train(loss, params, x, y, args):
    """The same loop serves a module and a dict, since both are pytrees."""

    @nb.compile(backend=args.backend)
    def step(params, state, x, y):
        value, grads = nb.value_and_grad(loss)(params, x, y)
        params, state = nn.optim.adamw_update(params, grads, state, lr=0.02)
        return params, state, value

    state, losses = nn.optim.adamw_init(params), []
    for _ in range(args.steps):
        params, state, value = step(params, state, x, y)
        losses.append(value.item())
    print(f"{loss.__name__}: {losses[0]:.4f} -> {losses[-1]:.4f}, {step.stats}")
    return losses


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--backend", choices=["auto", "numpy", "max"])
    args = parser.parse_args(argv)

    nb.seed(0)
    model, x = Regressor(), nb.normal((100, 4))
    y = nb.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3] / 2

    def score(point):
        return model(point).sum()

    print("vmap, one score for each row:", nb.vmap(score)(x))
    grads = nb.vmap(nb.grad(module_loss), in_axes=(None, 0, 0))(model, x, y)
    print("vmap of grad, one gradient for each row:", grads.hidden.weight.shape)
    print("jacrev:", nb.jacrev(model)(x[0]))
    print("jacfwd:", nb.jacfwd(model)(x[0]))
    print("jacfwd of grad, the Hessian:", nb.jacfwd(nb.grad(score))(x[0]))

    params = dict(model.state_dict())
    return train(module_loss, model, x, y, args), train(dict_loss, params, x, y, args)


if __name__ == "__main__":
    main()
