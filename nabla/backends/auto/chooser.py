"""Serves a Program's calls while it decides between NumPy and MAX, and then steps aside.

Every change of backend, and every warning, happens on a thread that calls the function or waits
for it. The backends are timed on the user's own calls, which repeats no effect.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from ...errors import BackendError, warn
from ...ir import ArrayType, Dim, Program, Raw
from .. import Run
from . import background, samples

Sizes = tuple[int, ...]

_HOT_CALLS = 3
_MAX_CALL_SECONDS = 10e-6  # no call into MAX is quicker than this
_TRIAL_SECONDS = 0.5  # long enough for the threads of NumPy's BLAS to stop spinning
_LAP_SECONDS = 0.01  # waking a thread makes short calls uneven, so this long a run is averaged
_KEPT_SIZES = 64


class Chooser:
    """`use(run, backend, reason)` is told whenever one of the three changes."""

    def __init__(
        self, program: Program, name: str, on_numpy: Run, use: Callable[[Run, str, str], None]
    ) -> None:
        self.program, self.name, self.on_numpy, self.use = program, name, on_numpy, use
        self.hot_seconds = background.seconds("NABLA_HOT_SECONDS", 0.5)
        self.dynamic_axes = [
            (i, axis)
            for i, t in enumerate(program.in_types)
            for axis, n in enumerate(t.shape)
            if type(n) is Dim
        ]
        self.repeatable = not any(map(samples.reaches_out, program.walk()))
        self.sample: list[np.ndarray | ArrayType] | None = None
        self.numpy_times: dict[Sizes, float] = {}  # the quickest call at each size
        self._restart()

    def _restart(self) -> None:
        self.lock = threading.RLock()
        self.task: background.Task | None = None
        self.on_max: Run | None = None
        self.verdict: tuple[Run, str, str] | None = None
        self.calls, self.seconds = 0, 0.0  # of the backend that is being timed
        self.closest: tuple[float, float] | None = None  # MAX's best lap, and NumPy's beside it
        self.lap = 0.0, 0.0, 0  # MAX's seconds, NumPy's for the same sizes, and the calls
        self.use(self.run, "numpy", "It has not run for long enough to be worth compiling.")

    def after_fork(self) -> None:
        """No thread survives a fork, neither ours nor MAX's."""
        self.lock = threading.RLock()
        if self.verdict and self.verdict[1] == "numpy":
            return
        self._restart()
        if background.forked_from_max:
            self._settle("numpy", background.FORKED)

    def run(self, *args: Raw) -> Sequence[Raw]:
        if self.task and self.task.finished and not self.on_max:
            self._collect()
        if self.verdict:
            self.use(*self.verdict)
            return self.verdict[0](*args)
        on_trial = self.on_max is not None
        start = time.perf_counter()
        results = self._guarded(*args) if on_trial else self.on_numpy(*args)
        elapsed = time.perf_counter() - start
        sizes = tuple([args[i].shape[a] for i, a in self.dynamic_axes]) if self.dynamic_axes else ()
        if on_trial:
            self._record_max(sizes, elapsed)
            return results
        self._record_numpy(sizes, elapsed)
        if not self.task:
            if self.seconds >= self.hot_seconds and self.calls >= _HOT_CALLS:
                self.begin(args)
            elif self.sample is None:
                self.sample = samples.keep(args)
        return results

    def begin(self, args: Sequence[Raw] | None = None) -> None:
        """Starts the background work, unless it has been started or cannot pay."""
        with self.lock:
            if self.task or self.verdict:
                return
            if background.forked_from_max:
                return self._settle("numpy", background.FORKED)
            if (best := self.numpy_times.get((), math.inf)) < _MAX_CALL_SECONDS:
                return self._settle("numpy", f"A call takes {_shown(best)}, too little for MAX.")
            inputs = self.sample if args is None else list(args)
            self.task = background.Task(self.program, inputs)
            weakref.finalize(self, self.task.abandon)
            self.use(self.run, "numpy", "MAX's version is being prepared in the background.")

    def wait(self, deadline: float | None) -> bool:
        task = self.task
        if task and not self.verdict:
            if not task.wait(None if deadline is None else max(deadline - time.monotonic(), 0)):
                return False
            with self.lock:
                self._collect()
                if not self.verdict:
                    self._race()
        return True

    def _collect(self) -> None:
        with self.lock:
            if self.verdict or self.on_max or not self.task:
                return
            outcome = self.task.outcome
            if outcome.run is None:
                self._settle("numpy", outcome.reason)
                if outcome.failed:
                    warn(f"{self.name} stays on the NumPy backend. {outcome.reason}")
                return
            self.on_max, self.calls, self.seconds = outcome.run, 0, 0.0
            if outcome.reason:
                self._settle("max", outcome.reason)
            else:
                self.use(self.run, "max", "MAX passed its check, and is being timed against NumPy.")

    def _race(self) -> None:
        """Times the backends on a sample, since a caller that waits makes no calls."""
        made_up = self.sample is None or any(type(x) is ArrayType for x in self.sample)
        may_not_end = made_up and samples.has_open_loop(self.program)
        if self.repeatable and not may_not_end:
            args = samples.complete(self.program, self.sample)
            sizes = tuple([args[i].shape[a] for i, a in self.dynamic_axes])
            try:
                self.calls, self.seconds = 0, 0.0
                while self.calls < _HOT_CALLS or self.seconds < _LAP_SECONDS:
                    self._record_numpy(sizes, _timed(self.on_numpy, args))
                self.calls, self.seconds = 0, 0.0
                while not self.verdict:
                    self._record_max(sizes, _timed(self._guarded, args))
            except samples.REFUSALS:
                if not made_up:
                    raise
        if not self.verdict:
            self._settle("max", "MAX passed its check; the function could not be rerun to time it.")

    def _record_numpy(self, sizes: Sizes, elapsed: float) -> None:
        self.calls += 1
        self.seconds += elapsed
        times = self.numpy_times
        if elapsed < times.get(sizes, math.inf if len(times) < _KEPT_SIZES else 0):
            times[sizes] = elapsed

    def _record_max(self, sizes: Sizes, elapsed: float) -> None:
        with self.lock:
            if self.verdict or not self.task:
                return
            self.calls += 1
            self.seconds += elapsed
            if rival := self.numpy_times.get(sizes):
                self._extend_lap(elapsed, rival)
            won = self.closest and self.closest[0] < self.closest[1]
            spent = self.seconds >= _TRIAL_SECONDS
            if self.calls < _HOT_CALLS or not (won or spent):
                return
            if not self.closest:
                return self._settle("max", "MAX passed its check; no size recurred to time it on.")
            ours, theirs = map(_shown, self.closest)
            reason = f"MAX passed its check; a call took {ours} on MAX and {theirs} on NumPy."
            self._settle("max" if won else "numpy", reason)
            self.task.remember("max" if won else "numpy", reason)

    def _extend_lap(self, elapsed: float, rival: float) -> None:
        ours, theirs, calls = self.lap = self.lap[0] + elapsed, self.lap[1] + rival, self.lap[2] + 1
        if ours >= _LAP_SECONDS or (self.seconds >= _TRIAL_SECONDS and not self.closest):
            self.lap = 0.0, 0.0, 0
            if not self.closest or ours / theirs < self.closest[0] / self.closest[1]:
                self.closest = ours / calls, theirs / calls

    def _guarded(self, *args: Raw) -> Sequence[Raw]:
        try:
            return (self.on_max or self.on_numpy)(*args)
        except BackendError as error:
            self._settle("numpy", reason := f"MAX failed during a call: {error}")
            if self.program.effects - {"check", "print"}:
                raise  # the other processes have already taken part in this call's collectives
            warn(f"{self.name} goes back to the NumPy backend. {reason}")
            return self.on_numpy(*args)

    def _settle(self, backend: str, reason: str) -> None:
        self.verdict = self._guarded if backend == "max" else self.on_numpy, backend, reason
        self.sample = None
        self.use(*self.verdict)


def _timed(run: Run, args: Sequence[Raw]) -> float:
    start = time.perf_counter()
    run(*args)
    return time.perf_counter() - start


def _shown(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
