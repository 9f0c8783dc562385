"""The tangent kernel beside JAX's, and K-FAC and the diagonals beside an ordinary gradient.

Run `python -m benchmarks.curvature`. With `--publish` its table goes to docs/performance.md.
All are of a 784-256-256-10 MLP on 128 examples, compiled. Each figure is a ratio within the run.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import __main__ as command
from . import machine, report
from .libraries import Library
from .models import Case, Data, mlp
from .runner import measure
from .workloads import WORKLOADS, Workload

# Each takes Nabla, the model, the loss of its logits and the whole loss, all of one example.
TOOLS = {
    "K-FAC's factors, of the Fisher matrix": lambda nb, model, head, loss: (
        lambda *args: nb.kfac(loss)(*args).factors  # so the eigenvectors are dead code
    ),
    "K-FAC's factors, of the Gauss-Newton matrix": lambda nb, model, head, loss: (
        lambda *args: nb.kfac(model, head)(*args).factors
    ),
    "K-FAC of the Fisher matrix, with its eigenvectors": lambda nb, model, head, loss: nb.kfac(
        loss
    ),
    "The Fisher diagonal": lambda nb, model, head, loss: nb.fisher_diagonal(loss),
    "The Gauss-Newton diagonal": lambda nb, model, head, loss: nb.gauss_newton_diagonal(
        model, head
    ),
}


def classifier(xp: Library, data: Data) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    layers, x, _ = data.regression(128, 784, 256, 256, 10)
    model = lambda layers, x, label=None: mlp(xp.relu, layers, x)
    head = lambda logits, x, label: -xp.pick(xp.log_softmax(logits), label).sum()
    loss = lambda layers, x, label: head(model(layers, x), x, label)
    return (model, head, loss), (layers, x, data.rng.integers(0, 10, len(x), np.int32))


def gradient(xp: Library, data: Data) -> Case:
    (*_, loss), args = classifier(xp, data)
    return xp.grad(loss), args


def kernel(xp: Library, data: Data) -> Case:
    (model, *_), (layers, x, _) = classifier(xp, data)
    if xp.grad.__module__.startswith("nabla"):
        return sys.modules["nabla"].ntk(model), (layers, x)
    import jax

    def contracted(layers: Any, x: Any) -> Any:
        blocks = jax.tree.leaves(jax.vmap(jax.jacrev(model), (None, 0))(layers, x))
        rows = (block.reshape(len(x) * 10, -1) for block in blocks)
        return sum(j @ j.T for j in rows).reshape((len(x), 10) * 2)

    return contracted, (layers, x)


def tool(make: Any) -> Any:
    def case(xp: Library, data: Data) -> Case:
        functions, args = classifier(xp, data)
        return make(sys.modules["nabla"], *functions), args

    return case


CASES = {"kernel": kernel, "gradient": gradient} | {k: tool(make) for k, make in TOOLS.items()}


def register() -> None:
    """Only for this command and its contenders, since the peers have no such tools."""
    WORKLOADS.update({f"curvature:{k}": Workload("curvature", v) for k, v in CASES.items()})


def ratios(contenders: list[str], scale: float, rounds: int) -> dict[str, dict[str, float]]:
    """For each row of the table, each contender's figure."""

    def seconds(case: str, *peers: str) -> dict[str, float]:
        results = measure(f"curvature:{case}", [*peers, *contenders], scale, rounds, 0.12)
        for name, result in results.items():
            if "error" in result:
                sys.exit(f"FAILED: {case} on {name}: {result['error']}")
            print(f"{case}: {name} {report.duration(result['steady_s'])}", file=sys.stderr)
        return {name: result["steady_s"] for name, result in results.items()}

    register()
    times, base = seconds("kernel", "jax"), seconds("gradient")
    title = "The tangent kernel: times faster than contracting Jacobians under `jax.jit`"
    rows = {title: {name: times["jax"] / times[name] for name in contenders}}
    for title in TOOLS:
        rows[f"{title}: gradients"] = {name: t / base[name] for name, t in seconds(title).items()}
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.curvature", description=__doc__)
    option, ours = parser.add_argument, ["default", "numpy"]
    option("-c", "--contenders", nargs="+", default=ours, choices=[*ours, "max", "eager"])
    option("--rounds", type=int, default=5, help="timed rounds for each contender (5)")
    option("--scale", type=float, default=1, help="multiplies the number of examples (1)")
    option("--publish", action="store_true", help="update results.json and performance.md")
    options = parser.parse_args(argv)
    stored = command.RESULTS if options.publish else None
    command.load(stored, options.scale)  # which refuses another scale before any time is spent
    rows = ratios(options.contenders, options.scale, options.rounds)
    print(report.curvature(rows))
    if stored:
        data = command.load(stored, options.scale) | {"curvature": rows}
        data["machine"] = data.get("machine") or machine.describe()
        stored.write_text(json.dumps(data, indent=1) + "\n")
        report.publish(data, command.PAGE)


if __name__ == "__main__":
    main()
