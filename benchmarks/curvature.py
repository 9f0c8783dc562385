"""The tangent kernel beside JAX's, and K-FAC and the diagonals beside an ordinary gradient.

Run `python -m benchmarks --curvature`. All are of a 784-256-256-10 MLP on 128 examples, compiled.
Run as a module, this file is the process of one contender.
"""

import functools
from typing import Any

import numpy as np

import nabla as nb

from . import contender, runner
from .libraries import Library
from .models import Case, Data, mlp
from .workloads import WORKLOADS, Workload


def factors(*functions: Any) -> Any:
    """Compiled, this computes no eigenvectors."""
    return lambda *args: nb.kfac(*functions)(*args).factors


def solved(loss: Any) -> Any:
    return lambda layers, *batch: nb.kfac(loss)(layers, *batch).solve(layers, 1.0)


# Each takes the model, the loss of its logits, and the whole loss, all of one example.
TOOLS = {
    "gradient": lambda model, head, loss: nb.grad(loss),
    "K-FAC's factors, Fisher": lambda model, head, loss: factors(loss),
    "K-FAC's factors, Gauss-Newton": lambda model, head, loss: factors(model, head),
    "K-FAC, Fisher, with a damped solve": lambda model, head, loss: solved(loss),
    "The diagonal, Fisher": lambda model, head, loss: nb.fisher_diagonal(loss),
    "The diagonal, Gauss-Newton": lambda model, head, loss: nb.gauss_newton_diagonal(model, head),
}


def classifier(xp: Library, data: Data) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    layers, x, _ = data.regression(128, 784, 256, 256, 10)
    model = lambda layers, x, label=None: mlp(xp.relu, layers, x)
    head = lambda logits, x, label: -xp.pick(xp.log_softmax(logits), label).sum()
    loss = lambda layers, x, label: head(model(layers, x), x, label)
    return (model, head, loss), (layers, x, data.rng.integers(0, 10, len(x), np.int32))


def kernel(xp: Library, data: Data) -> Case:
    (model, *_), (layers, x, _) = classifier(xp, data)
    if xp.grad is nb.grad:
        return nb.ntk(model), (layers, x)
    import jax

    def contracted(layers: Any, x: Any) -> Any:
        blocks = jax.tree.leaves(jax.vmap(jax.jacrev(model), (None, 0))(layers, x))
        rows = (block.reshape(len(x) * 10, -1) for block in blocks)
        return sum(j @ j.T for j in rows).reshape((len(x), 10) * 2)

    return contracted, (layers, x)


def tool(name: str, xp: Library, data: Data) -> Case:
    functions, args = classifier(xp, data)
    return TOOLS[name](*functions), args


def measure(ours: list[str], *sizes: Any) -> dict[str, runner.Results]:
    """`sizes` are the scale, the rounds and their seconds."""
    cases = {"kernel": ["jax", *ours]} | dict.fromkeys(TOOLS, ours)
    return {case: runner.measure(case, names, *sizes, __name__) for case, names in cases.items()}


if __name__ == "__main__":
    cases = {"kernel": kernel} | {name: functools.partial(tool, name) for name in TOOLS}
    WORKLOADS.update({name: Workload("curvature", make) for name, make in cases.items()})
    contender.serve()
