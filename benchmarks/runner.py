"""Measures the contenders on one workload."""

import contextlib
import statistics
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .answers import TOLERANCE, difference
from .contender import Failure, Process

PATIENCE = 3  # seconds; a contender whose calls add up to this gets no more rounds
Results = dict[str, dict[str, Any]]  # by contender


def measure(
    workload: str,
    contenders: Sequence[str],
    scale: float,
    rounds: int,
    seconds: float,
    module: str = Process.__module__,
) -> Results:
    """Answers are compared with the first contender's. One that fails has only an "error"."""
    results: Results = {name: {} for name in contenders}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def launch(name: str) -> Process:
            process = Process(name, workload, scale, folder, module=module)
            return stack.enter_context(contextlib.closing(process))

        def each(step: Callable[[str], object], reverse: bool = False) -> None:
            for name in list(running)[:: -1 if reverse else 1]:
                try:
                    step(name)
                except Failure as failure:
                    results[name] = {"error": str(failure)}
                    running.pop(name).close()

        def start(name: str) -> None:
            results[name] |= running[name].ask("start")

        def compare(name: str) -> None:
            with np.load(running[name].ask("save_answer")) as saved:
                found = list(saved.values())
            judge, expected = answers.setdefault("first", (name, found))
            if not (error := difference(found, expected)) <= TOLERANCE:
                raise Failure(f"its answer differs from {judge}'s by {error:.2g}")
            if judge != name:
                results[name] |= {"compared_with": judge, "difference": error}

        def time(name: str) -> None:
            second = results[name]["second_s"]
            times = results[name].setdefault("rounds_s", [second] if second > PATIENCE else [])
            if sum(times) < PATIENCE:
                times.append(running[name].ask("round", seconds))

        running = {name: launch(name) for name in contenders}
        answers: dict[str, tuple[str, list[np.ndarray]]] = {}
        each(lambda name: running[name].reply())
        each(start)
        each(compare)
        for turn in range(rounds):
            each(time, reverse=turn % 2 == 1)
        if "default" in running:
            results["default"] |= running["default"].ask("backend")
    for result in results.values():
        if "rounds_s" in result:
            result["steady_s"] = statistics.median(result["rounds_s"])
    return results
