"""One contender on one workload, in a process of its own, which the runner calls over a pipe."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .answers import answer
from .libraries import CONTENDERS
from .workloads import WORKLOADS, prepared


def _status_mb(field: str) -> float | None:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith(field):
                return int(line.split()[1]) / 1024
    return None


def _reset_peak() -> float | None:
    """Makes the peak resident set start again from now, and returns it. None except on Linux."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return _status_mb("VmRSS")
    return None


def compiling(work: Callable[[], object]) -> dict[str, float]:
    """The time of some work, and the peak memory of the largest process that this one has run."""
    start = time.perf_counter()
    work()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return {"seconds": time.perf_counter() - start, "peak_mb": peak / unit}


class Contender:
    """Each public method is a request, and returns what JSON can hold."""

    def __init__(self, contender: str, workload: str, scale: float, folder: str) -> None:
        self.contender, self.workload, self.folder = contender, workload, Path(folder)
        self.training = WORKLOADS[workload].kind == "training"
        self.xp = CONTENDERS[contender]()
        self.function, self.args = prepared(workload, self.xp, scale)

    def _calls(self, count: int) -> float:
        """Seconds a call. A training step feeds the next, and JAX runs ahead until the last."""
        function, finish, (first, *rest) = self.function, self.xp.finish, self.args
        start = time.perf_counter()
        if self.training:
            for _ in range(count):
                first = function(first, *rest)
            finish(first)
        else:
            for _ in range(count - 1):
                function(first, *rest)
            finish(function(first, *rest))
        return (time.perf_counter() - start) / count

    def start(self) -> dict[str, Any]:
        """The first result, then the calls that settle the backend and show the peak memory."""
        before = _reset_peak()
        growth = lambda: before and (_status_mb("VmHWM") or 0) - before
        report: dict[str, Any] = {"first_s": self._calls(1), "first_peak_mb": growth()}
        if self.contender in ("default", "max"):
            report["compile"] = compiling(self.function.wait)
        start = time.perf_counter()
        self.result = self.xp.finish(self.function(*self.args))
        report["second_s"] = self.estimate = time.perf_counter() - start
        peaks = {"peak_mb": growth(), "process_mb": _status_mb("VmHWM")}
        return report | peaks | {"version": self.xp.version}

    def backend(self) -> dict[str, str]:
        return {"backend": self.function.backend, "reason": self.function.reason}

    def pace(self, seconds: float) -> float:
        """Seconds for each call, once the first has compiled."""
        self._calls(1)
        self.estimate = self._calls(1)
        return self.round(seconds)

    def job(self, steps: int) -> float:
        """Seconds from the first call to the last result."""
        return steps * self._calls(steps)

    def save_answer(self) -> str:
        path = self.folder / f"{self.contender}.npz"
        np.savez(path, *answer(self.workload, self.xp, self.args, self.result))
        del self.result
        return str(path)

    def round(self, seconds: float) -> float:
        """Seconds for each call, over about this many in all."""
        if self.estimate < seconds / 2:
            self._calls(1)  # wakes the threads
            self.estimate = self._calls(max(1, int(seconds / 5 / self.estimate)))
        return self._calls(max(1, int(seconds / self.estimate)))


class Failure(Exception):
    """A contender raised or died. Its traceback went to standard error."""


def _link_engine(folder: Path) -> None:
    from nabla.backends import cache
    from nabla.backends.max import engine

    engine.build().result()
    name = f"{engine.key()}.artifact"
    (folder / name).symlink_to(cache.directory().absolute() / name)


class Process:
    """A Contender in a child process. It is stopped while idle, so its threads cannot spin.

    Its cache holds the engine, as `python -m nabla warm` leaves it, and nothing else. The child
    runs `module`, which may add workloads before it calls `serve`.
    """

    def __init__(
        self,
        contender: str,
        workload: str,
        scale: float,
        folder: str,
        has_engine: bool = True,
        module: str = __name__,
    ) -> None:
        cache = Path(tempfile.mkdtemp(dir=folder))
        if has_engine and contender in ("default", "max"):
            _link_engine(cache)
        self.arguments = contender, workload, scale, folder
        self.child = subprocess.Popen(
            [sys.executable, "-m", module, json.dumps(self.arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"NABLA_CACHE_DIR": str(cache)},
        )

    def reply(self) -> Any:
        """Waits for the next reply; the first says only that the process is ready."""
        assert self.child.stdout
        if not (line := self.child.stdout.readline()):
            raise Failure(f"the process ended with status {self.child.wait()}")
        self.child.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def ask(self, request: str, *args: Any) -> Any:
        self.child.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([request, *args]), file=self.child.stdin, flush=True)
        return self.reply()

    def close(self) -> None:
        self.child.kill()
        with contextlib.suppress(BrokenPipeError), self.child:
            pass


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints is no reply
    contender = Contender(*json.loads(sys.argv[1]))
    print("null", file=replies, flush=True)
    for line in sys.stdin:
        request, *args = json.loads(line)
        print(json.dumps(getattr(contender, request)(*args)), file=replies, flush=True)


if __name__ == "__main__":
    serve()
