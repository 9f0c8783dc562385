"""The "auto" backend for data on a GPU: the CPU answers until MAX has compiled the Program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..errors import BackendError, warn
from ..ir import CPU, Atom, Equation, Literal, Program, Raw
from ..primitives import stop_gradient, transfer
from . import Run
from . import numpy as numpy_backend

if TYPE_CHECKING:
    from .max import Plan


class Meanwhile:
    """Results are on the devices that they would be on anyway. See `Chooser` for `use`."""

    def __init__(
        self, program: Program, plan: Plan, name: str, use: Callable[[Run, str, str], None]
    ) -> None:
        self.program, self.plan, self.name, self.use = program, plan, name, use
        self.has_ended = plan.start_compiling()
        self.settled: Run | None = None
        use(self._waiting, "numpy", "MAX is compiling it for the GPU, in the background.")

    def wait(self, deadline: float | None) -> bool:
        try:
            if not self.settled and self.has_ended(deadline):
                self._settle(self.plan.load(), "max", "It keeps data on a GPU, which needs MAX.")
                vars(self).pop("_lowered", None)  # and so its scratch memory
        except BackendError as error:
            self._settle(self._on_cpu, "numpy", str(error))
            warn(f"{self.name} stays on the CPU, and copies its GPU data on each call. {error}")
        return self.settled is not None

    def _settle(self, run: Run, backend: str, reason: str) -> None:
        self.settled = run
        self.use(run, backend, reason)

    def _waiting(self, *args: Raw) -> Sequence[Raw]:
        self.wait(0)
        return (self.settled or self._on_cpu)(*args)

    @functools.cached_property
    def _lowered(self) -> Run:
        return numpy_backend.lower(_without_moves(self.program))

    def _on_cpu(self, *args: Raw) -> Sequence[Raw]:
        results = self._lowered(*[transfer.eval(x, device=CPU) for x in args])
        return [transfer.eval(x, device=t.device) for x, t in zip(results, self.program.out_types)]


def _without_moves(program: Program) -> Program:
    def on_host(atoms: Sequence[Atom]) -> list[Atom]:
        return [
            Literal(transfer.eval(a.value, device=CPU)) if isinstance(a, Literal) else a
            for a in atoms
        ]

    def staying(equation: Equation) -> Equation:
        if equation.primitive is transfer:
            equation = equation._replace(primitive=stop_gradient, params={})
        return equation.map_programs(_without_moves)._replace(inputs=on_host(equation.inputs))

    return Program(program.inputs, [*map(staying, program.equations)], on_host(program.outputs))
