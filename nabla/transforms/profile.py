"""Where a compiled call's time and memory go, by the user's line."""

from __future__ import annotations

import linecache
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..backends.numpy import lower
from ..backends.numpy.rules import Step
from ..ir import Equation, Line
from ..passes import optimize
from .boundary import entry_point
from .compile import CompiledFunction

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
        return "\n".join([*rows, f"{self.seconds * 1e3:7.3f} ms in all, on the NumPy backend"])


@entry_point
def profile(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Runs the optimized Program of `fun` several times, and times each equation.

    It runs on the NumPy backend, where nothing is fused across lines. Whatever `fun` prints, draws
    or changes in place happens on each of those runs.
    """
    plain = fun.__wrapped__ if isinstance(fun, CompiledFunction) else fun
    compiled = CompiledFunction(plain, backend="numpy", fullgraph=True)
    costs: dict[Line | None, LineCost] = {}
    counted = 0.0  # so that a loop is not charged for its body as well

    def timed(equation: Equation, step: Step) -> Callable[..., Any]:
        size = sum(v.type.size * v.type.dtype.itemsize for v in equation.outputs)

        def run(*operands: Any, **out: Any) -> Any:
            nonlocal counted
            before, start = counted, time.perf_counter()
            result = step.function(*operands, **out)
            own = time.perf_counter() - start - (counted - before)
            counted += own
            cost = costs.get(equation.line) or costs.setdefault(
                equation.line, LineCost(equation.line)
            )
            cost.seconds += own
            cost.bytes += 0 if step.aliases else size
            cost.primitives[equation.primitive.name] += own
            return result

        return run

    compiled(*args, **kwargs)
    if not (executable := compiled._latest()):
        raise RuntimeError("profile: call it outside compile, disable_jit and debug.nans")
    executable.use(lower(optimize(executable.program), timed), "numpy", "It is being profiled.")
    compiled(*args, **kwargs)  # the first run pays for its scratch memory
    costs.clear()
    calls, end = 0, time.perf_counter() + _SECONDS
    while calls < _MOST_CALLS and (not calls or time.perf_counter() < end):
        compiled(*args, **kwargs)
        calls += 1
    for cost in costs.values():
        cost.seconds, cost.bytes = cost.seconds / calls, cost.bytes / calls
        cost.primitives = {name: seconds / calls for name, seconds in cost.primitives.items()}
    return Profile(sorted(costs.values(), key=lambda cost: -cost.seconds))
