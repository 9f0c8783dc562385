"""A Program with the means to run it, on whichever backend was asked for."""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from .. import passes
from ..errors import BackendError
from ..ir import CPU, Program, Raw
from . import Run
from . import numpy as numpy_backend
from .auto import Chooser
from .meanwhile import Meanwhile

if TYPE_CHECKING:
    from .max import Plan

__all__ = ["BACKENDS", "Executable", "Family"]

BACKENDS = ("auto", "numpy", "max")

_ON_GPU = "keeps data on a GPU"
_noticed: set[str] = set()
_started: weakref.WeakSet[Executable] = weakref.WeakSet()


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
        self,
        program: Program,
        backend: str,
        name: str,
        family: Family | None = None,
        exact: bool = False,
    ) -> None:
        if backend not in BACKENDS:
            raise ValueError(f'{name}: backend must be "auto", "numpy" or "max", not {backend!r}')
        self.program, self.requested, self.name, self.exact = program, backend, name, exact
        self.family = family or Family()
        self.derived: dict[Hashable, Any] = {}
        self.run: Run = self._enter
        self.backend: str | None = None
        self.reason = "It has not been called yet."
        self._serve: Run | None = None
        self._settle: Callable[[float | None], bool] = lambda deadline: True
        self._lock = threading.RLock()

    def __call__(self, *args: Raw) -> Sequence[Raw]:
        return self.run(*args)

    def sibling(self, program: Program) -> Executable:
        return Executable(program, self.requested, self.name, self.family, self.exact)

    def wait(self, timeout: float | None = None) -> bool:
        """Settles the backend of each of the family that has run, or else of this one.

        Returns False if `timeout` seconds pass first; the work then goes on in the background.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self.family.started:
            self._start()
            self.family.latest = self
        return all([member._settle(deadline) for member in list(self.family.started)])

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
                self._choose(passes.optimize(self.program, self.exact))
            if self not in self.family.started:
                self.family.started.append(self)
        assert self._serve
        return self._serve

    def _choose(self, program: Program) -> None:
        need = needs_max(program)
        if need and self.requested == "numpy":
            raise BackendError(
                f'{self.name} {need}, which backend="numpy" cannot do; use "auto" or "max"'
            )
        if need or self.requested == "max":
            reason = f"It {need}, which needs MAX." if need else 'backend="max" was asked for.'
            plan = planned(program, self.exact)
            if need == _ON_GPU and self.requested == "auto" and plan.lacks_graphs():
                return self._answer_meanwhile(program, plan)
            _compile(plan, self.name)
            self._settle = lambda deadline: plan.specialise((), deadline)
            self.use(plan.load(), "max", reason)
        elif self.requested == "numpy":
            self.use(numpy_backend.lower(program), "numpy", 'backend="numpy" was asked for.')
        else:
            self._settle = Chooser(program, self.name, self.use, self.exact).wait

    def _answer_meanwhile(self, program: Program, plan: Plan) -> None:
        self._settle = Meanwhile(program, plan, self.name, self.use).wait
        if self.name not in _noticed:
            _noticed.add(self.name)
            _progress(
                f"nabla: compiling {self.name} for the GPU, which can take minutes; "
                "the CPU answers meanwhile\n"
            )


def needs_max(program: Program) -> str | None:
    types = list(program.in_types)
    for equation in program.walk():
        if equation.primitive.user_kernel:
            return f"calls the Mojo kernel {equation.params['name']!r}"
        types += [v.type for v in equation.outputs]
    return _ON_GPU if any(t.device != CPU for t in types) else None


def planned(program: Program, exact: bool) -> Plan:
    from .max import prepare

    return prepare(program, exact=exact)


def compiled_plan(program: Program, name: str, exact: bool = True) -> Plan:
    """MAX's plan for an optimized Program, with whatever it needs compiled now."""
    return _compile(planned(program, exact), name)


def _compile(plan: Plan, name: str) -> Plan:
    if plan.lacks_engine():
        build_engine()
    if plan.lacks_graphs():
        _announced(f"compiling {name} with MAX, which can take a minute or two", plan.graphs)
    return plan


def build_engine() -> None:
    from .max import engine

    _announced("building MAX's engine for this machine, in about a minute", engine.build().result)


def _announced(what: str, work: Callable[[], object]) -> None:
    start, outcome = time.monotonic(), "stopped"
    _progress(f"nabla: {what} ...")
    try:
        work()
        outcome = "done"
    finally:
        _progress(f" {outcome} after {time.monotonic() - start:.0f} s\n")


def _progress(text: str) -> None:
    if sys.stderr:
        print(text, end="", file=sys.stderr, flush=True)


def _after_fork() -> None:
    for executable in list(_started):
        executable._lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
