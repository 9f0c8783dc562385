"""Recording: remembers how each value was computed, so that `backward` can differentiate it later.

This interpreter lies just above evaluation and never ends. It does no calculus on the way forward.
`backward` applies the JVP rules to the steps that the outputs can reach, with unknown tangents, and
transposes the linear Program that results.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ..errors import NotDifferentiableError
from ..ir import ArrayType, Program, Raw, is_inexact, sub_programs, type_of
from ..ir.effects import Local
from .core import Op, Trace, Tracer, state, user_line
from .partial_eval import Linearized, PartialTrace
from .transpose import pull_back

_order = itertools.count()


class Leaf:
    """Where history begins: one handle's gradient, and whether it is to have one.

    The handle keeps it from the time that `requires_grad` is first set, to either value.
    """

    __slots__ = ("frozen", "grad", "owner", "parameter")

    def __init__(self, owner: Any) -> None:
        self.frozen = self.parameter = False
        self.owner = weakref.ref(owner)  # only for `is_orphan`
        self.grad: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()  # no history leads to a copy


class Application:
    """One application of a primitive. `args` is None once `backward` has freed it.

    It is `wanted` if the user asked for it: if it is `taped`, or by a leaf that is no parameter.
    """

    __slots__ = ("args", "line", "order", "out", "params", "primitive", "taped", "wanted")

    def __init__(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any], out: Raw):
        self.primitive, self.params, self.out = primitive, params, out
        self.args: Sequence[Raw] | None = args
        self.order, self.line, self.taped = next(_order), user_line(), mode.tapes > 0
        self.wanted: bool = self.taped or any(map(is_wanted, args))


class Recorded(Tracer):
    """A concrete value, which is a leaf or result number `index` of a step."""

    __slots__ = ("index", "source", "value")

    def __init__(self, value: Raw, source: Leaf | Application, index: int = 0) -> None:
        self.trace, self.value, self.source, self.index = RECORD, value, source, index
        self.shape, self.dtype = value.shape, value.dtype

    @property
    def type(self) -> ArrayType:
        return type_of(self.value)

    def concrete(self, use: str) -> Raw:
        return self.value


def plain(x: Raw) -> Raw:
    """The value without its history."""
    return x.value if type(x) is Recorded else x


def leaf_of(x: Raw) -> Leaf | None:
    return x.source if type(x) is Recorded and type(x.source) is Leaf else None


def _sources(x: Recorded) -> Iterator[Any]:
    """The leaves and the steps behind a value."""
    pending, seen = [x], set()
    while pending:
        if type(value := pending.pop()) is Recorded and value.source not in seen:
            seen.add(value.source)
            yield value.source
            pending += getattr(value.source, "args", None) or ()


def is_wanted(x: Raw, parameters: Collection[Leaf] = ()) -> bool:
    """Whether the user asked for this history, when these leaves count as parameters too."""
    if type(x) is not Recorded:
        return False
    if not parameters:
        return x.source.wanted if isinstance(x.source, Application) else not x.source.parameter
    asks = lambda s: not (s.parameter or s in parameters) if type(s) is Leaf else s.taped
    return any(map(asks, _sources(x)))


def is_orphan(x: Raw) -> bool:
    """Whether this is a recorded result, and every handle that could read a gradient is gone."""
    is_gone = lambda s: s.owner() is None if type(s) is Leaf else s.args is not None
    return type(x) is Recorded and all(map(is_gone, _sources(x)))


class Mode(threading.local):
    enabled = True
    tapes = 0  # how many `Tape` blocks are open


mode = Mode()


@contextlib.contextmanager
def recording(enabled: bool) -> Iterator[None]:
    outer, mode.enabled = mode.enabled, enabled
    try:
        yield
    finally:
        mode.enabled = outer


def _reached(program: Program, flags: Sequence[bool]) -> list[bool]:
    """Which outputs can have a slope in the flagged inputs."""
    live = {v for v, flag in zip(program.inputs, flags) if flag}
    for primitive, inputs, outputs, _, _ in program.equations:
        if not primitive.stops_gradient and not live.isdisjoint(inputs):
            live.update(v for v in outputs if is_inexact(v.type.dtype))
    return [v in live for v in program.outputs]


class RecordTrace(Trace):
    def __init__(self) -> None:
        self.name, self.level, self.alive = "requires_grad", 1, True

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        out = primitive(*[x.value if type(x) is Recorded else x for x in args], **params)
        if not mode.enabled or primitive.stops_gradient:
            return out
        if not primitive.multiple_results:
            return (
                Recorded(out, Application(primitive, args, params, out))
                if is_inexact(out.dtype)
                else out
            )
        if callee := params.get("callee"):  # state that it only updates must gather no history
            key = "reached", tuple([type(x) is Recorded for x in args])
            if key not in callee.derived:
                callee.derived[key] = _reached(callee.program, key[1])
            flags = callee.derived[key]
        else:
            flags = [is_inexact(x.dtype) for x in out]
        step = Application(primitive, args, params, None)
        return [Recorded(x, step, i) if flags[i] else x for i, x in enumerate(out)]


RECORD = RecordTrace()


def _history(outputs: Sequence[Recorded]) -> tuple[dict[Leaf, ArrayType], list[Any]]:
    """The leaves and the steps behind the outputs, the steps in the order in which they ran."""
    leaves, steps, pending = {}, set(), list(outputs)
    while pending:
        x = pending.pop()
        if isinstance(x.source, Leaf):
            leaves[x.source] = x.type
        elif x.source not in steps:
            if x.source.args is None:
                raise RuntimeError(
                    f"backward: an earlier backward() freed the history of the value made at "
                    f"{x.source.line}. Pass retain_graph=True to that call, or detach() the value."
                )
            steps.add(x.source)
            pending += [a for a in x.source.args if type(a) is Recorded]
    return leaves, sorted(steps, key=lambda step: step.order)


def _push_forward(step: Any, tangents: dict[Any, Any], keep_history: bool) -> list[Raw | None]:
    primitive = step.primitive
    given = [tangents[x.source][x.index] if type(x) is Recorded else None for x in step.args]
    if all(t is None for t in given):
        return []
    if primitive.jvp is None:
        raise NotDifferentiableError(
            f"{primitive} at {step.line} has no derivative; detach() its operands"
        )
    primals = list(step.args) if keep_history else [plain(x) for x in step.args]
    if primitive.multiple_results:  # such a rule computes the results again
        inner = (e for program in sub_programs(step.params) for e in program.walk())
        if any(e.primitive.host and e.outputs and Local.PRINT in e.effects for e in inner):
            raise NotDifferentiableError(
                f"backward would run the code at {step.line} again, and with it an io_callback or "
                "noise that has no key. Pass that in as an argument, or use nb.grad."
            )
        return primitive.jvp(primals, given, **step.params)[1]
    out = Recorded(step.out, step) if keep_history else step.out
    return [primitive.jvp(out, primals, given, **step.params)]


class _Zeros:
    """The tangents of a step that no tangent reaches."""

    def __getitem__(self, index: int) -> None:
        return None


def backward(
    outputs: Sequence[Recorded], cotangents: Sequence[Raw], retain: bool, create: bool
) -> dict[Leaf, Raw]:
    """The gradient of each leaf that the outputs reach. With `create`, it has a history too."""
    leaves, steps = _history(outputs)
    outer = state.line, state.derivative
    with recording(create):
        with PartialTrace("backward") as trace:
            tangents: dict[Any, Any] = {leaf: [trace.new_input(t)] for leaf, t in leaves.items()}
            try:
                for step in steps:
                    state.line, state.derivative = step.line, True
                    tangents[step] = _push_forward(step, tangents, create) or _Zeros()
            finally:
                state.line, state.derivative = outer
            douts = [tangents[x.source][x.index] for x in outputs]
            nonzero = [trace.owns(t) for t in douts]
            program, residuals = trace.finish([t for t in douts if trace.owns(t)])
        gradients = pull_back(Linearized([], program, residuals, nonzero), cotangents)
    if not (retain or create):
        for step in steps:
            step.args = step.out = None
    return dict(zip(leaves, gradients if create else map(plain, gradients)))
