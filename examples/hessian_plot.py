"""Plots the Hessian of a small network's loss, and its eigenvalues.

python examples/hessian_plot.py    # writes hessian.png
"""

import argparse

import numpy as np
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure

import nabla as nb

HIDDEN = 12


def loss(params, x, y):
    hidden = nb.tanh(x @ params["w1"] + params["b1"])
    return nb.mean((hidden @ params["w2"] - y) ** 2)


def plot(hessian, params, path):
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    largest = abs(hessian).max().item()
    shades = SymLogNorm(largest / 100, vmin=-largest, vmax=largest)
    figure.colorbar(left.imshow(hessian, cmap="RdBu_r", norm=shades))
    sizes = np.array([leaf.size for leaf in params.values()])
    edges = sizes.cumsum() - 0.5
    for edge in edges[:-1]:
        left.axhline(edge, color="black", linewidth=0.6)
        left.axvline(edge, color="black", linewidth=0.6)
    left.set_xticks(edges - sizes / 2, params)
    left.set_yticks(edges - sizes / 2, params)
    left.set_title("The Hessian, by parameter")
    right.plot(nb.linalg.eigvalsh(hessian), ".")
    right.set_yscale("symlog", linthresh=0.01)
    right.set(title="Its eigenvalues", xlabel="index")
    right.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="hessian.png")
    args = parser.parse_args(argv)

    nb.seed(0)
    x = nb.normal((200, 3))
    y = nb.sin(x[:, 0]) * x[:, 1]
    params = {"w1": nb.normal((3, HIDDEN)), "b1": nb.zeros(HIDDEN), "w2": nb.normal((HIDDEN,)) / 3}

    vector, unravel = nb.ravel(params)
    hessian = nb.hessian(lambda v: loss(unravel(v), x, y))(vector)

    plot(hessian, params, args.output)
    print(f"wrote the {len(hessian)} by {len(hessian)} Hessian to {args.output}")
    return hessian


if __name__ == "__main__":
    main()
