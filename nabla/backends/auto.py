"""The "auto" backend: NumPy serves a Program until it is hot, and MAX's engine from then on.

Every change of backend, and every warning, happens on a thread that calls the function or waits
for it. The backends are timed on the user's own calls, which repeats no effect.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..errors import BackendError, warn
from ..ir import Program, Raw
from ..ir.effects import has_collective
from ..ir.specialize import symbol_places
from ..passes.cost import PER_SECOND, program_cost
from . import Run, settings
from . import numpy as numpy_backend

if TYPE_CHECKING:
    from .max import Plan

Sizes = tuple[int, ...]

_EQUATIONS_PER_LOAD = 1000  # lowering these takes about as long as loading MAX
_BUILD_PATIENCE = 10  # building the engine takes this many times the use that loading it does
_TRIAL_SECONDS = 0.2  # long enough for the threads of NumPy's BLAS to stop spinning
_WARM_CALLS = 3  # the first ones pay for fresh memory, and for imports
_CLEARLY_SLOWER = 1.1
_KEPT_SIZES = 64
_COLD = "It has not run for long enough to be worth moving to MAX."
_ON_MAX = "It runs on MAX's engine."
_warned: set[str] = set()  # a compiler that fails does so for every function


class _Clock:
    """The calls that one backend has served."""

    def __init__(self) -> None:
        self.calls, self.seconds = 0, 0.0
        self.quickest: dict[Sizes, float] = {}

    def time(self, run: Run, args: Sequence[Raw], sizes: Sizes) -> Sequence[Raw]:
        start = time.perf_counter()
        results = run(*args)
        elapsed = time.perf_counter() - start
        self.calls, self.seconds = self.calls + 1, self.seconds + elapsed
        if elapsed < self.quickest.get(sizes, math.inf if len(self.quickest) < _KEPT_SIZES else 0):
            self.quickest[sizes] = elapsed
        return results


class Chooser:
    """`use(run, backend, reason)` is told whenever one of the three changes."""

    def __init__(
        self, program: Program, name: str, use: Callable[[Run, str, str], None], exact: bool
    ) -> None:
        self.program, self.name, self.use, self.exact = program, name, use, exact
        settings.compile_timeout()  # a bad one should not wait to be found until a compile
        self.places = symbol_places(program.in_types)
        # NumPy serves for about as long as the move would take, which is never far from the best.
        self.hot_seconds = settings.hot_seconds()
        self.patience = self.hot_seconds * (1 + len([*program.walk()]) / _EQUATIONS_PER_LOAD)
        self.numpy, self.max = _Clock(), _Clock()
        self.plan: Plan | None = None
        self.on_max: Run | None = None
        self.is_given_up = False
        self._sure: bool | None = None
        use(self._first, "numpy", _COLD)

    @functools.cached_property
    def on_numpy(self) -> Run:
        return numpy_backend.lower(self.program)

    def wait(self, deadline: float | None) -> bool:
        self._move(may_build=True, deadline=deadline)
        sizes = [dict(zip(self.places, known)) for known in [*self.numpy.quickest]]
        return plan.specialise(sizes, deadline) if (plan := self.plan) else self.is_given_up

    def _sizes(self, args: Sequence[Raw]) -> Sizes:
        return tuple([args[i].shape[axis] for i, axis in self.places.values()])

    def _is_sure(self, sizes: Sizes) -> bool:
        """Whether the engine is the quicker, with no need to time it."""
        if self._sure is None:
            from .max import is_surely_faster

            self._sure = is_surely_faster(self.program, dict(zip(self.places, sizes)))
        return self._sure

    def _first(self, *args: Raw) -> Sequence[Raw]:
        """A call that would make the function hot by itself does not start on NumPy."""
        self.use(self._cold, "numpy", _COLD)
        sizes = self._sizes(args)
        # Loading MAX delays the first result, which only a much longer first call makes up for.
        if (
            program_cost(self.program, dict(zip(self.places, sizes)))
            > 4 * self.patience * PER_SECOND
        ):
            self._move(may_build=False, if_sure_for=sizes)
        return self._trial(*args) if self.on_max else self.numpy.time(self.on_numpy, args, sizes)

    def _cold(self, *args: Raw) -> Sequence[Raw]:
        if (spent := self.numpy.seconds) >= self.patience:
            build_after = _BUILD_PATIENCE * self.hot_seconds
            self.patience = max(spent + self.hot_seconds, build_after)
            self._move(may_build=spent >= build_after)
        if self.on_max:
            return self._trial(*args)
        return self.numpy.time(self.on_numpy, args, self._sizes(args))

    def _move(
        self, may_build: bool, deadline: float | None = 0, if_sure_for: Sizes | None = None
    ) -> None:
        """Goes over to the engine, if that is there by the deadline."""
        if self.on_max or self.is_given_up:
            return
        try:
            from .max import engine, prepare

            if not engine.is_built() and not (may_build and engine.wait(deadline)):
                state = "being built in the background" if may_build else "not built yet"
                reason = f"MAX's engine is {state}; `python -m nabla warm` builds it ahead of time."
                self.use(self._cold, "numpy", reason)
            elif if_sure_for is None or self._is_sure(if_sure_for):
                plan = prepare(self.program, exact=self.exact)
                self.on_max, self.plan = plan.load(), plan
                self.use(self._trial, "max", _ON_MAX)
                vars(self).pop("on_numpy", None)  # and so its scratch memory
        except BackendError as error:
            self._give_up(str(error))
            if str(error) not in _warned:
                _warned.add(str(error))
                warn(f"{self.name} stays on the NumPy backend. {error}")

    def _trial(self, *args: Raw) -> Sequence[Raw]:
        """NumPy is the quicker for some Programs, such as those that only make views."""
        sizes = self._sizes(args)
        is_fair = self.numpy.calls >= _WARM_CALLS or self._is_sure(sizes)
        is_over = self.max.seconds >= _TRIAL_SECONDS and self.max.calls >= _WARM_CALLS
        if is_over and not is_fair:
            self.use(self._trial, "numpy", "NumPy is being timed against MAX.")
            return self.numpy.time(self.on_numpy, args, sizes)
        results = self.max.time(self._guarded, args, sizes)
        ours, theirs = self.max.quickest.get(sizes, 0), self.numpy.quickest.get(sizes, math.inf)
        if is_over and ours > _CLEARLY_SLOWER * theirs:
            self._give_up(f"A call took {_shown(ours)} on MAX, and {_shown(theirs)} on NumPy.")
        elif self.on_max and (is_over or (is_fair and ours <= theirs < math.inf)):
            self.use(self._guarded, "max", _ON_MAX)
        return results

    def _guarded(self, *args: Raw) -> Sequence[Raw]:
        try:
            return (self.on_max or self.on_numpy)(*args)
        except BackendError as error:
            self._give_up(reason := f"MAX failed during a call: {error}")
            if has_collective(self.program.effects):
                raise  # the other processes have already taken part in this call's collectives
            warn(f"{self.name} goes back to the NumPy backend. {reason}")
            return self.on_numpy(*args)

    def _give_up(self, reason: str) -> None:
        self.is_given_up, self.on_max, self.plan = True, None, None
        self.use(self.on_numpy, "numpy", reason)


def _shown(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"
