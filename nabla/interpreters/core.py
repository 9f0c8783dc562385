"""Traces, tracers, and the dispatch of a primitive to the innermost interpreter that cares.

Each running transform is a `Trace` with a level: the later it started, the higher. A primitive goes
to the highest trace among its operands' and the thread's *dynamic* trace, which is evaluation
unless a Program is being staged. That trace unwraps its own tracers and applies the primitive's
rule, whose own primitives go to lower levels. Levels are what keep nested transforms apart.
"""

from __future__ import annotations

import contextvars
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import PACKAGE, EscapedTracerError, warn
from ..ir import ArrayType, DeviceArray, Equation, Line, Primitive, Raw, Shape, type_of
from ..ir.effects import axis_names

_levels = itertools.count(2)  # 0 is evaluation, and 1 the recording behind `backward`

# NumPy keeps its error state in a context variable. Running in a copy of this context silences
# "divide by zero" and the like at a tenth of the cost of `np.errstate`.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


class Trace:
    """An interpreter. It is alive for the length of its `with` block."""

    def __init__(self, name: str) -> None:
        self.name, self.level, self.alive = name, next(_levels), True

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        raise NotImplementedError

    def owns(self, x: Raw) -> bool:
        return isinstance(x, Tracer) and x.trace is self

    def escaped(self) -> EscapedTracerError:
        return EscapedTracerError(
            f"a value traced by {self.name} was used after {self.name} returned. It left through "
            "a side effect, such as a global or a list; return it from the function instead."
        )

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.alive = False


class Tracer:
    """A stand-in for an array, which belongs to one trace."""

    __slots__ = ("dtype", "shape", "trace")
    trace: Any
    shape: Shape
    dtype: np.dtype

    @property
    def type(self) -> ArrayType:
        raise NotImplementedError

    def concrete(self, use: str) -> Raw:
        """The value one level down, or a ConcretizationError that explains why there is none."""
        raise NotImplementedError


def concrete(x: Raw, use: str) -> np.ndarray:
    """The host array behind a value; `use` says, for errors, what needs it."""
    while isinstance(x, Tracer):
        if not x.trace.alive:
            raise x.trace.escaped()
        x = x.concrete(use)
    return x.to_host() if isinstance(x, DeviceArray) else np.asarray(x)


class EvalTrace(Trace):
    """Computes at once, with NumPy."""

    def __init__(self) -> None:
        self.name, self.level, self.alive = "eval", 0, True

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        if DeviceArray.in_use and not primitive.takes_buffers:
            if any(isinstance(x, DeviceArray) for x in args):
                return self._round_trip(primitive, args, params)
        out = QUIET.copy().run(primitive.eval, *args, **params)
        if state.observer:
            state.observer(primitive, args, out)
        return out

    def _round_trip(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        if not hasattr(self, "warned"):
            self.warned = True
            warn("an eager op on a GPU tensor goes to the host and back; use nb.compile to stay")
        types = primitive.infer([type_of(x) for x in args], params)
        kind = next(type(x) for x in args if isinstance(x, DeviceArray))
        out = self.process(primitive, [concrete(x, primitive.name) for x in args], params)
        outs = out if primitive.multiple_results else [out]
        outs = [kind.from_host(np.asarray(x), t.device) for x, t in zip(outs, types)]
        return outs if primitive.multiple_results else outs[0]


EVAL = EvalTrace()


class State(threading.local):
    """What one thread is doing."""

    dynamic: Trace = EVAL
    axes: dict[str, Trace] = {}  # the batch traces that have a name; replaced, never changed
    line: Line | None = None  # set while a Program is replayed, to the equation's own line
    derivative = False  # whether a derivative rule is running
    transposing = False  # whether that is the backward rule of a `custom_vjp`
    observer: Callable[..., None] | None = None  # sees each evaluated primitive and its result
    revived: frozenset[int] = frozenset()  # ids of finished tracers that a custom rule closes over


state = State()


def user_line() -> Line:
    if line := state.line:
        return line._replace(derivative=True) if state.derivative and not line.derivative else line
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back:
        frame = frame.f_back
    return tuple.__new__(Line, (frame.f_code.co_filename, frame.f_lineno, state.derivative))


class Op(Primitive):
    """A primitive that can be applied to raw values."""

    def __call__(self, *args: Raw, **params: Any) -> Any:
        top = state.dynamic
        for x in args:
            if isinstance(x, Tracer) and x.trace.level > top.level:
                top = x.trace
        if self.multiple_results and state.axes:
            # A collective concerns the `vmap` that it names even if no operand is batched.
            for name in axis_names(Equation(self, (), (), params).effects):
                if (named := state.axes.get(name)) and named.level > top.level:
                    top = named
        if not top.alive:
            raise top.escaped()
        return top.process(self, args, params)
