"""How the sparse Hessian of Rosenbrock's function grows with n, and what a dense one pays to look.

Run `python -m benchmarks.sparse_scaling`. Each size has a process of its own, so that the peak
resident memory is its own. The reference is one compiled gradient of the same size.
"""

import json
import resource
import subprocess
import sys
import time
import timeit
from unittest import mock

import numpy as np

import nabla as nb
from nabla.derivatives.jacobian import MIN_PASSES

SIZES = 1_000, 10_000, 100_000, 1_000_000


def rosenbrock(x):
    return nb.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def seconds(call, repeat=1):
    return min(timeit.repeat(call, timer=time.process_time, number=1, repeat=repeat))


def measure(n):
    x = nb.asarray(np.random.default_rng(0).normal(size=n), "float32")
    hessian = nb.compile(nb.sparse_hessian(rosenbrock), backend="numpy")
    first, later = seconds(lambda: hessian(x)), seconds(lambda: hessian(x), 10)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    gradient = nb.compile(nb.grad(rosenbrock), backend="numpy")
    np.testing.assert_allclose(hessian(x) @ x, nb.hvp(rosenbrock, x, x), rtol=1e-3, atol=1e-2)
    return first, later, seconds(lambda: gradient(x), 10), peak


def scaling():
    print(
        "| n | First call | Later calls | For each element | In gradients | Peak of the process |"
    )
    print("|---|---|---|---|---|---|")
    for n in SIZES:
        command = [sys.executable, "-m", "benchmarks.sparse_scaling", str(n)]
        first, later, gradient, peak = json.loads(subprocess.check_output(command))
        print(
            f"| {n:,} | {first * 1e3:.0f} ms | {later * 1e3:.2f} ms | {later / n * 1e9:.0f} ns "
            f"| {later / gradient:.1f} | {peak / 1e6:.0f} MB |"
        )


def dense_problems():
    rng = np.random.default_rng(0)

    def network(w, data):
        hidden = nb.tanh(data @ w[:192].reshape(8, 24))
        return nb.mean((nb.tanh(hidden @ w[192:768].reshape(24, 24)) @ w[768:]) ** 2)

    yield "MLP, 792 weights", network, rng.normal(size=792), rng.normal(size=(64, 8))
    logistic = lambda w, data: nb.sum(nb.logaddexp(0.0, data @ w))
    yield "Logistic, 50 weights", logistic, rng.normal(size=50), rng.normal(size=(200, 50))
    coupled = lambda x: nb.sum(nb.cos(x.reshape(-1, 1) - x))
    yield "All pairs, 100 points", coupled, rng.normal(size=100)


def cost_of_looking():
    """The search runs once, so only the first call can lose by it."""
    print(
        "\n| Dense Hessian | First call | With the search switched off | Ratio |\n|---|---|---|---|"
    )
    for name, fun, *args in dense_problems():

        def first_call(fewest, fun=fun, args=args):
            with mock.patch("nabla.derivatives.jacobian.MIN_PASSES", fewest):
                return seconds(lambda: nb.compile(nb.hessian(fun), backend="numpy")(*args))

        on, off = np.min([[first_call(MIN_PASSES), first_call(np.inf)] for _ in range(15)], axis=0)
        print(f"| {name} | {on * 1e3:.1f} ms | {off * 1e3:.1f} ms | {on / off:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(int(sys.argv[1]))))
    else:
        scaling()
        cost_of_looking()
