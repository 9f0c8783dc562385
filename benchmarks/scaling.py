"""Data-parallel training of `wide` on single-threaded MPI ranks, and a cost model fitted to it.

    python benchmarks/scaling.py [--ranks 2] [--backend numpy]

The baseline is the plain compiled step, with no mesh, in one single-threaded process. The two are
launched in turn, and each time is the least of the rounds' medians.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import nabla as nb
from nabla import P

WIDTHS = (784, 512, 512, 10)
GRADIENT_BYTES = 4 * sum((a + 1) * b for a, b in zip(WIDTHS, WIDTHS[1:]))
BATCHES = (256, 2048, 8192)
MESSAGE_BYTES = (4, 2**12, 2**16, 2**18, 2**20, 2**22, 2**24)
PROJECTED_RANKS = (1, 2, 4, 8, 16, 32, 64)
THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "NABLA_THREADS")
Times = dict[str, dict[str, float]]


def loss(params: Any, x: Any, y: Any) -> Any:
    for w, b in params[:-1]:
        x = nb.relu(x @ w + b)
    return nb.mean((x @ params[-1][0] + params[-1][1] - y) ** 2)


def step(params: Any, x: Any, y: Any, combine: Callable[[Any], Any] = lambda tree: tree) -> Any:
    value, grads = combine(nb.value_and_grad(loss)(params, x, y))
    return nb.tree_map(lambda w, g: w - 0.01 * g, params, grads), value


def median_time(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def time_steps(update: Any, x: Any, y: Any, batch: int) -> tuple[float, float]:
    """The time of a step, and the loss after the same number of steps on any number of ranks."""
    rng = np.random.default_rng(0)
    draw = lambda *shape: nb.asarray(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5)
    state = [[(draw(a, b), draw(b)) for a, b in zip(WIDTHS, WIDTHS[1:])], None]

    def run() -> None:
        state[:] = update(state[0], x, y)

    return median_time(run, max(5, 8192 // batch)), float(state[1])  # type: ignore[arg-type]


def measure(backend: str) -> Times:
    """What one launch measures; every rank runs it."""
    mesh = nb.DeviceMesh("replicas", (nb.process_count(),), ("data",))
    alone = nb.compile(step, backend=backend)
    block = lambda params, x, y: step(params, x, y, lambda tree: nb.pmean(tree, "data"))
    specs = P(), P("data"), P("data")
    together = nb.compile(nb.shard_map(block, mesh, specs, P()), backend=backend)
    times: Times = {"step": {}, "loss": {}, "apart": {}, "psum": {}}
    for batch in BATCHES:
        rng, key = np.random.default_rng(1), str(batch)
        x, y = (nb.asarray(rng.standard_normal((batch, WIDTHS[i]), np.float32)) for i in (0, -1))
        if mesh.is_distributed:
            x, y = nb.shard((x, y), mesh, P("data"))
        update = together if mesh.is_distributed else alone
        times["step"][key], times["loss"][key] = time_steps(update, x, y, batch)
        if mesh.is_distributed:
            times["apart"][key], _ = time_steps(alone, x.local, y.local, batch)
    total = nb.shard_map(lambda x: nb.psum(x, "data"), mesh, P("data"), P())
    total = nb.compile(total, backend="numpy")
    for size in MESSAGE_BYTES if mesh.is_distributed else ():
        x = nb.shard(nb.ones((size // 4 * mesh.size,)), mesh, P("data"))
        times["psum"][str(size)] = median_time(lambda x=x: total(x), 20)  # type: ignore[misc]
    return times


def launch(ranks: int, backend: str) -> Times:
    beside = Path(sys.executable).with_name("mpiexec")
    launcher = [str(beside) if beside.exists() else "mpiexec", "-n", str(ranks)]
    command = [*launcher, sys.executable, __file__, "--measure", "--backend", backend]
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def least(rounds: list[Times], name: str) -> dict[int, float]:
    return {int(key): min(times[name][key] for times in rounds) for key in rounds[0][name]}


def fit_line(times: dict[int, float]) -> tuple[float, float]:
    """The constant and the slope, neither negative, with the least relative error."""
    from scipy.optimize import nnls

    rows = [[1 / t, n / t] for n, t in times.items()]
    constant, slope = nnls(rows, np.ones(len(rows)))[0]
    return constant, slope


def report(ones: list[Times], manys: list[Times], ranks: int) -> None:
    one, many, apart = least(ones, "step"), least(manys, "step"), least(manys, "apart")
    fixed, per_example = fit_line(one)
    start, per_byte = fit_line(least(manys, "psum"))
    alpha, beta = start / math.log2(ranks), per_byte * ranks / (2 * (ranks - 1))

    def model(p: int, batch: int) -> float:
        talk = alpha * math.log2(p) + beta * GRADIENT_BYTES * 2 * (p - 1) / p
        return fixed + per_example * batch / p + talk

    print(f"| Batch | 1 rank | {ranks} ranks | Throughput | With no collective | Model |")
    print("|---|---|---|---|---|---|")
    for b in BATCHES:
        print(
            f"| {b:,} | {1e3 * one[b]:.1f} ms | {1e3 * many[b]:.1f} ms | {one[b] / many[b]:.2f}× "
            f"| {one[b] / apart[b]:.2f}× | {one[b] / model(ranks, b):.2f}× |"
        )
    print(
        f"\nT(p, B) = c0 + c1·B/p + α·log2(p) + β·n·2(p − 1)/p, with n = {GRADIENT_BYTES:,} bytes, "
        f"c0 = {1e3 * fixed:.2f} ms, c1 = {1e6 * per_example:.1f} µs per example, "
        f"α = {1e6 * alpha:.0f} µs and β = {1e9 * beta:.2f} ns per byte.\n"
    )
    print("Projected throughput, not measured, with a core for each rank and the same α and β:\n")
    print(f"| Batch | {' | '.join(f'p = {p}' for p in PROJECTED_RANKS[1:])} |")
    print("|---" * len(PROJECTED_RANKS) + "|")
    for b in BATCHES:
        gains = (f"{model(1, b) / model(p, b):.1f}×" for p in PROJECTED_RANKS[1:])
        print(f"| {b:,} | {' | '.join(gains)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, choices=PROJECTED_RANKS[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backend", default="numpy", choices=("numpy", "max"))
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.measure:
        times = measure(args.backend)
        if nb.process_index() == 0:
            print(json.dumps(times))
        return
    rounds = [[launch(n, args.backend) for n in (1, args.ranks)] for _ in range(args.rounds)]
    ones, manys = map(list, zip(*rounds))
    losses = [list(side[0]["loss"].values()) for side in (ones, manys)]
    np.testing.assert_allclose(*losses, rtol=1e-4, err_msg="the ranks trained another model")
    print(f"`wide`, data-parallel, on the {args.backend} backend, with one thread for each rank:\n")
    report(ones, manys, args.ranks)


if __name__ == "__main__":
    main()
