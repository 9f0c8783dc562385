"""Gets a Program's MAX version ready on a thread: from the cache, or else through a worker."""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from ...errors import BackendError
from ...ir import Program
from .. import Run
from .samples import Sample

FORKED = "This process was forked from one that had started MAX, whose threads do not survive that."
_NOTE_VERSION = 1
_RETRIAL_SECONDS = 3600  # MAX may have lost only because the machine was busy

forked_from_max = False
_max_started = False
_queue = threading.Lock()  # held while a worker runs
_native = threading.RLock()  # held inside MAX's own code, where neither a fork nor an exit is safe


class Outcome(NamedTuple):
    """`run` is MAX's function, if it may serve. With no `reason`, it has yet to be timed."""

    run: Run | None
    reason: str = ""
    failed: bool = False


def seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        value = float(text) if text else default
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError(f"{variable} must be a number of seconds, but is {text!r}")
    return value


def prepare(program: Program) -> Any:
    with _native:
        from .. import max as max_backend
    return max_backend.prepare(program)


def load(plan: Any, artifact: bytes | None = None) -> Run:
    global _max_started
    with _native:
        _max_started = True
        return plan.load(artifact)


class Task:
    """The work for one Program. It starts at once, and sets `outcome` and then `finished`."""

    outcome: Outcome

    def __init__(self, program: Program, sample: Sample | None) -> None:
        self.finished = self._abandoned = False
        self._timeout = seconds("NABLA_COMPILE_TIMEOUT", 1800)
        self._done = threading.Event()
        thread = threading.Thread(None, self._run, "nabla", (program, sample), daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            self._finish(Outcome(None, f"No thread could be started for MAX: {error}", True))

    def wait(self, timeout: float | None) -> bool:
        return self._done.wait(None if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    def abandon(self) -> None:
        """Gives up its place in the queue. A compile that has begun still fills the cache."""
        self._abandoned = True

    def remember(self, verdict: str, reason: str = "") -> None:
        """`verdict` is "max", "numpy", "wrong", or "checked" for one that awaits its timing."""
        note = {"verdict": verdict, "reason": reason, "time": time.time()}
        self._cache.write_note(self._key, note)

    def _run(self, program: Program, sample: Sample | None) -> None:
        try:
            outcome = self._obtain(program, sample)
        except BaseException as error:  # whatever it is, NumPy still has the answer
            text = str(error) if isinstance(error, BackendError) else f"MAX failed: {error!r}"
            outcome = Outcome(None, text, True)
        self._finish(outcome)

    def _finish(self, outcome: Outcome) -> None:
        self.outcome, self.finished = outcome, True
        self._done.set()

    def _obtain(self, program: Program, sample: Sample | None) -> Outcome:
        with _native:  # these imports would slow `import nabla`
            import hashlib

            from .. import cache
            from . import worker
        self._cache, plan = cache, prepare(program)
        # Programs of other sizes can share an artifact, but not a verdict.
        facts = _NOTE_VERSION, plan.key, repr(program), np.__version__, _thread_settings()
        self._key = hashlib.sha256(repr(facts).encode()).hexdigest()
        if outcome := self._recall(plan):
            return outcome
        with _queue:
            if self._abandoned:
                return Outcome(None, "The function was dropped.")
            if outcome := self._recall(plan):
                return outcome
            artifact, fault = worker.run(program, sample, plan.key, self._timeout)
        if fault:
            self.remember("wrong", reason := f"MAX's version failed its check: {fault}.")
            return Outcome(None, reason, True)
        self.remember("checked")
        return Outcome(load(plan, artifact))

    def _recall(self, plan: Any) -> Outcome | None:
        match self._cache.read_note(self._key):
            case {"verdict": str(verdict), "reason": str(reason), "time": float(when)}:
                reason += " That verdict comes from the cache."
                if verdict == "wrong":
                    return Outcome(None, reason, True)
                if verdict == "numpy" and abs(time.time() - when) < _RETRIAL_SECONDS:
                    return Outcome(None, reason)
                if artifact := self._cache.read(plan.key):
                    return Outcome(load(plan, artifact), reason if verdict == "max" else "")
        return None


def _thread_settings() -> list[Any]:
    names = "NABLA_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return [usable, *map(os.environ.get, names)]


def _after_fork() -> None:
    global forked_from_max, _native, _queue
    forked_from_max, _native, _queue = _max_started, threading.RLock(), threading.Lock()


os.register_at_fork(
    before=lambda: _native.acquire(),
    after_in_parent=lambda: _native.release(),
    after_in_child=_after_fork,
)
atexit.register(lambda: _native.acquire(timeout=10))
