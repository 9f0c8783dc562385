"""One contender on one workload, in a process of its own, which the runner calls over a pipe."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from .answers import answer
from .libraries import CONTENDERS
from .workloads import WORKLOADS, prepared

COMPILER_SECONDS = 2  # child processes that worked for longer than this were compiling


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
        with self._cold_cache() as warm_up:
            report: dict[str, Any] = {"first_s": self._calls(1), "first_peak_mb": growth()}
            if self.contender == "default":
                warm_up()
                self.function.wait()
                report |= {"backend": self.function.backend, "reason": self.function.reason}
        start = time.perf_counter()
        self.result = self.xp.finish(self.function(*self.args))
        report["second_s"] = self.estimate = time.perf_counter() - start
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        if self.contender == "max" and children.ru_utime > COMPILER_SECONDS:
            unit = 2**20 if sys.platform == "darwin" else 2**10
            report["compile"] = {"seconds": report["first_s"], "peak_mb": children.ru_maxrss / unit}
        return report | {"peak_mb": growth(), "version": self.xp.version}

    @contextlib.contextmanager
    def _cold_cache(self) -> Any:
        """Gives the default backend an empty cache, and a function that adds the real artifacts.

        It never sees a remembered verdict, which may come from a busier moment.
        """
        if self.contender != "default":
            yield None
            return
        from nabla.backends import cache

        real, own = cache.directory(), Path(tempfile.mkdtemp(dir=self.folder))
        os.environ["NABLA_CACHE_DIR"] = str(own)

        def warm_up() -> None:
            for file in real.glob("*.artifact"):
                (own / file.name).symlink_to(file)

        yield warm_up
        for file in own.glob("*.artifact"):
            if not file.is_symlink():
                real.mkdir(mode=0o700, parents=True, exist_ok=True)
                shutil.copy(file, real)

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


class Process:
    """A Contender in a child process. It is stopped while idle, so its threads cannot spin."""

    def __init__(self, contender: str, workload: str, scale: float, folder: str) -> None:
        self.arguments = contender, workload, scale, folder
        self.child = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps(self.arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parent.parent,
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
