"""A Program with the means to run it, on whichever backend was asked for."""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from .. import passes
from ..errors import BackendError
from ..ir import CPU, Program, Raw
from . import Run
from . import numpy as numpy_backend
from .auto import background
from .auto.chooser import Chooser

__all__ = ["BACKENDS", "Executable", "Family"]

BACKENDS = ("auto", "numpy", "max")

_started: weakref.WeakSet[Executable] = weakref.WeakSet()
_adopted: dict[str, bytes] = {}  # kept out of the disk cache, which other processes trust


class Family:
    """What an Executable shares with its siblings: which have run, and which ran last."""

    def __init__(self) -> None:
        self.latest: Executable | None = None
        self.started: list[Executable] = []


class Executable:
    """Lowers its Program on the first call.

    `run` is always the quickest way to call it, so read it anew for each call. `backend` names
    what served the last call, or what `wait` settled on since, and `reason` says why.
    """

    def __init__(
        self, program: Program, backend: str, name: str, family: Family | None = None
    ) -> None:
        if backend not in BACKENDS:
            raise ValueError(f'{name}: backend must be "auto", "numpy" or "max", not {backend!r}')
        self.program, self.requested, self.name = program, backend, name
        self.family = family or Family()
        self.derived: dict[Hashable, Any] = {}
        self.run: Run = self._enter
        self.backend: str | None = None
        self.reason = "It has not been called yet."
        self._serve: Run | None = None
        self._chooser: Chooser | None = None
        self._lock = threading.RLock()

    def __call__(self, *args: Raw) -> Sequence[Raw]:
        return self.run(*args)

    def sibling(self, program: Program) -> Executable:
        return Executable(program, self.requested, self.name, self.family)

    def wait(self, timeout: float | None = None) -> bool:
        """Settles the backend of each of the family that has run, or else of this one.

        Returns False if `timeout` seconds pass first; the work then goes on in the background.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self.family.started:
            self._start()
            self.family.latest = self
        choosers = [member._chooser for member in self.family.started if member._chooser]
        for chooser in choosers:
            chooser.begin()
        return all([chooser.wait(deadline) for chooser in choosers])

    def use(self, serve: Run, backend: str, reason: str) -> None:
        """Sends the calls from now on to `serve`."""
        self._serve, self.backend, self.reason = serve, backend, reason
        self.run = self._enter

    def _enter(self, *args: Raw) -> Sequence[Raw]:
        """Only the family's latest is called directly, so keeping track of it costs it nothing."""
        self.run = serve = self._serve or self._start()
        previous, self.family.latest = self.family.latest, self
        if previous is not None and previous is not self:
            previous.run = previous._enter
        return serve(*args)

    def _start(self) -> Run:
        _started.add(self)
        with self._lock:
            if self._serve is None:
                self._choose(passes.optimize(self.program))
            if self not in self.family.started:
                self.family.started.append(self)
        assert self._serve
        return self._serve

    def _choose(self, program: Program) -> None:
        need = _needs_max(program)
        if need and self.requested == "numpy":
            raise BackendError(
                f'{self.name} {need}, which backend="numpy" cannot do; use "auto" or "max"'
            )
        if need or self.requested == "max":
            reason = f"It {need}, which needs MAX." if need else 'backend="max" was asked for.'
            self.use(_load_on_max(program, self.name), "max", reason)
        elif self.requested == "numpy":
            self.use(numpy_backend.lower(program), "numpy", 'backend="numpy" was asked for.')
        else:
            self._chooser = Chooser(program, self.name, numpy_backend.lower(program), self.use)


def _needs_max(program: Program) -> str | None:
    types = list(program.in_types)
    for equation in program.walk():
        if equation.primitive.name == "mojo":
            return f"calls the Mojo kernel {equation.params['name']!r}"
        types += [v.type for v in equation.outputs]
    return "keeps data on a GPU" if any(t.device != CPU for t in types) else None


def compiled_plan(program: Program, name: str) -> Any:
    """MAX's plan for an optimized Program, compiled now if need be."""
    plan = background.prepare(program)
    if plan.key not in _adopted and not plan.cached():
        start, outcome = time.monotonic(), "stopped"
        _progress(f"nabla: compiling {name} with MAX, which can take a minute or two ...")
        try:
            plan.compile()
            outcome = "done"
        finally:
            _progress(f" {outcome} after {time.monotonic() - start:.0f} s\n")
    return plan


def adopt(program: Program, key: str, artifact: bytes) -> bool:
    """Lets this process use a saved artifact, if it is the one that the optimized Program needs."""
    if fits := background.prepare(program).key == key:
        _adopted[key] = artifact
    return fits


def _load_on_max(program: Program, name: str) -> Run:
    plan = compiled_plan(program, name)
    return background.load(plan, _adopted.get(plan.key))


def _progress(text: str) -> None:
    if sys.stderr:
        print(text, end="", file=sys.stderr, flush=True)


def _after_fork() -> None:
    for executable in list(_started):
        executable._lock = threading.RLock()
        if executable._chooser:
            executable._chooser.after_fork()


os.register_at_fork(after_in_child=_after_fork)
