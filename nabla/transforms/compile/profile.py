"""Where a compiled call's time and memory go, by the user's line."""

from __future__ import annotations

import linecache
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...backends import Run
from ...backends.numpy import lower
from ...backends.numpy.rules import Routine
from ...errors import BackendError
from ...ir import CPU, Equation, Line, Program, Raw
from ...passes import optimize
from ...tracebacks import entry_point
from .function import CompiledFunction

_SECONDS, _MOST_CALLS = 0.2, 100


@dataclass
class LineCost:
    """What one line costs in one call, for its value or for its derivative."""

    line: Line | None
    seconds: float = 0.0
    bytes: float = 0.0  # of the arrays that it writes; views are free
    primitives: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # seconds


@dataclass(repr=False)
class Profile:
    """The lines of a function, the slowest first. Print it for a table."""

    lines: list[LineCost]
    backend: str = "numpy"

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.lines)

    def __repr__(self) -> str:
        rows = [f"{'time':>10} {'share':>6} {'written':>11}  line (slowest primitive)"]
        for cost in self.lines:
            file, number, derivative = cost.line or Line("?", 0)
            slowest = max(cost.primitives, key=cost.primitives.__getitem__)
            rows.append(
                f"{cost.seconds * 1e3:7.3f} ms {cost.seconds / self.seconds:6.1%} "
                f"{cost.bytes / 1e6:8.3f} MB  {os.path.basename(file)}:{number}"
                f"{' derivative' * derivative} ({slowest})  "
                f"{linecache.getline(file, number).strip():.60}"
            )
        name = "MAX" if self.backend == "max" else "NumPy"
        return "\n".join([*rows, f"{self.seconds * 1e3:7.3f} ms in all, on the {name} backend"])


Charge = Callable[[Line | None, str, float, float], None]  # line, primitive, seconds and bytes


def _on_numpy(program: Program, charge: Charge) -> Run:
    counted = 0.0  # so that a loop is not charged for its body as well

    def timed(equation: Equation, step: Routine) -> Callable[..., Any]:
        size = sum(v.type.size * v.type.dtype.itemsize for v in equation.outputs)

        def run(*operands: Any, **out: Any) -> Any:
            nonlocal counted
            before, start = counted, time.perf_counter()
            result = step.function(*operands, **out)
            own = time.perf_counter() - start - (counted - before)
            counted += own
            charge(equation.line, equation.primitive.name, own, 0 if step.aliases else size)
            return result

        return run

    return lower(program, timed)


def _on_max(program: Program, charge: Charge, exact: bool) -> Run:
    from ...backends.max import prepare

    if any(t.device != CPU for t in (*program.in_types, *program.out_types)):
        raise BackendError("profile: only work on the CPU can be timed, but this uses a GPU")
    plan = prepare(program, timed=True, exact=exact)
    serve = plan.load()

    def run(*args: Raw) -> Sequence[Raw]:
        results = serve(*args)
        for origin, seconds, runs in plan.read_clocks():
            charge(origin.line, origin.primitive, seconds, origin.bytes * runs)
        return results

    return run


@entry_point
def profile(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Runs the optimized Program of `fun` several times, and times each step.

    A compiled function whose last call ran on MAX is timed there, and a fused kernel is charged to
    the line that ends it. Any other runs on the NumPy backend, where nothing is fused. Whatever
    `fun` prints, draws or changes in place happens on each of those runs.
    """
    plain, backend, exact = fun, "numpy", False
    if isinstance(fun, CompiledFunction):
        plain, backend = fun.__wrapped__, "max" if fun.backend == "max" else "numpy"
        exact = fun._exact
    compiled = CompiledFunction(plain, backend=backend, fullgraph=True, exact=exact)
    costs: dict[Line | None, LineCost] = {}

    def charge(line: Line | None, primitive: str, seconds: float, size: float) -> None:
        cost = costs.get(line) or costs.setdefault(line, LineCost(line))
        cost.seconds += seconds
        cost.bytes += size
        cost.primitives[primitive] += seconds

    compiled(*args, **kwargs)
    if not (executable := compiled._latest()):
        raise RuntimeError("profile: call it outside compile, disable_jit and debug.nans")
    timed = partial(_on_max, exact=executable.exact) if backend == "max" else _on_numpy
    program = optimize(executable.program, executable.exact)
    executable.use(timed(program, charge), backend, "It is being profiled.")
    compiled(*args, **kwargs)  # the first run pays for its scratch memory
    costs.clear()
    calls, end = 0, time.perf_counter() + _SECONDS
    while calls < _MOST_CALLS and (not calls or time.perf_counter() < end):
        compiled(*args, **kwargs)
        calls += 1
    for cost in costs.values():
        cost.seconds, cost.bytes = cost.seconds / calls, cost.bytes / calls
        cost.primitives = {name: seconds / calls for name, seconds in cost.primitives.items()}
    return Profile(sorted(costs.values(), key=lambda cost: -cost.seconds), backend)
