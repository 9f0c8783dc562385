"""Whole jobs: a training workload from its first call to its last result, compiles and all."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from typing import Any

from .contender import Process, compiling

# The contender behind each, and whether its machine has been set up by `python -m nabla warm`.
STARTS = {"jax": ("jax", True), "default": ("default", True), "no-engine": ("default", False)}


def _ask(workload: str, scale: float, start: str, *request: Any) -> Any:
    """One request to a fresh process, whose cache has never seen the workload."""
    contender, has_engine = STARTS[start]
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(Process(contender, workload, scale, folder, has_engine)) as process:
            process.reply()
            return process.ask(*request)


def measure(workload: str, scale: float, seconds: float, rounds: int, cold: bool) -> dict[str, Any]:
    """The seconds of each run of a job with as many steps as take `jax.jit` about `seconds`."""
    steps = max(round(seconds / _ask(workload, scale, "jax", "pace", seconds / 10)), 1)
    runs: dict[str, list[float]] = {start: [] for start in STARTS}
    for turn in range(rounds):
        for start in STARTS if cold and not turn else [*STARTS][:2]:
            runs[start].append(_ask(workload, scale, start, "job", steps))
    return {"steps": steps, "runs_s": runs}


def engine_build() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["env", f"NABLA_CACHE_DIR={folder}", sys.executable, "-m", "nabla", "warm"]
        return compiling(lambda: subprocess.run(command, check=True))


def speedup(job: dict[str, Any], start: str) -> float:
    """The median over the rounds, each beside the run of `jax.jit` that came just before it."""
    return statistics.median(j / n for j, n in zip(job["runs_s"]["jax"], job["runs_s"][start]))
