"""Staging: writes each primitive down as an equation instead of computing it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import ConcretizationError
from ..ir import ArrayType, Atom, DeviceArray, Equation, Literal, Program, Raw, Var, type_of
from .core import Op, Trace, Tracer, state, user_line

FlatFunction = Callable[..., Sequence[Raw]]


class StageTracer(Tracer):
    __slots__ = ("var",)

    def __init__(self, trace: Recorder, var: Var) -> None:
        self.trace, self.var = trace, var
        self.shape, self.dtype, _ = var.type

    @property
    def type(self) -> ArrayType:
        return self.var.type

    def concrete(self, use: str) -> Raw:
        raise ConcretizationError(
            f"{use} needs the value of a tensor ({self.type}) that {self.trace.name} is tracing"
            f"{self.trace.origin(self.var)}. To branch on it use nb.where or nb.cond, to loop use "
            "nb.while_loop, and to see it use nb.debug.print."
        )


class Recorder(Trace):
    """Collects equations. Values from outside become the leading inputs of its Program."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.inputs: list[Var] = []
        self.equations: list[Equation] = []
        self.captured: dict[int, tuple[Raw, Var]] = {}
        self.input_names: Callable[[], Sequence[str]] = list

    def new_input(self, type: ArrayType) -> StageTracer:
        self.inputs.append(Var(type))
        return StageTracer(self, self.inputs[-1])

    def atom(self, x: Raw) -> Atom:
        if isinstance(x, Tracer):
            if x.trace is self:
                return x.var  # type: ignore[attr-defined]
            if not x.trace.alive and id(x) not in state.revived:
                raise x.trace.escaped()
        elif not x.shape and not isinstance(x, DeviceArray):
            return Literal(x)
        if id(x) not in self.captured:
            self.captured[id(x)] = x, Var(type_of(x))
        return self.captured[id(x)][1]

    def record(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        inputs = [self.atom(x) for x in args]
        outputs = [Var(t) for t in primitive.infer([a.type for a in inputs], params)]
        self.equations.append(Equation(primitive, inputs, outputs, params, user_line()))
        if primitive.multiple_results:
            return [StageTracer(self, v) for v in outputs]
        return StageTracer(self, outputs[0])

    def finish(self, outs: Sequence[Raw]) -> tuple[Program, list[Raw]]:
        """The Program, and the captured values to pass before its own arguments."""
        outputs = [self.atom(x) for x in outs]
        captured = self.captured.values()
        program = Program([v for _, v in captured] + self.inputs, self.equations, outputs)
        return program, [x for x, _ in captured]

    def origin(self, var: Var) -> str:
        """Where a variable came from, as the end of a sentence."""
        slice = Program(self.inputs, self.equations, [var]).pruned(effects=False)
        used = {var}.union(*(equation.inputs for equation in slice.equations))
        names = [name for v, name in zip(self.inputs, self.input_names()) if v in used]
        text = f", made at {slice.equations[-1].line}" if slice.equations else ""
        return text + (f"; it comes from the argument {', '.join(names[:4])}" if names else "")


class StageTrace(Recorder):
    """Records every primitive that its thread applies, even to constants."""

    process = Recorder.record

    def __enter__(self) -> StageTrace:
        self.outer, state.dynamic = state.dynamic, self
        return self

    def __exit__(self, *_: object) -> None:
        self.alive, state.dynamic = False, self.outer


def stage(fun: FlatFunction, types: Sequence[ArrayType], name: str) -> tuple[Program, list[Raw]]:
    with StageTrace(name) as trace:
        return trace.finish(fun(*map(trace.new_input, types)))


def stage_closed(fun: FlatFunction, types: Sequence[ArrayType]) -> Program:
    """Stages a function that closes over no tracer; arrays that it made become literals."""
    program, captured = stage(fun, types, "a rule")
    return embed(program, captured).pruned()


def embed(program: Program, constants: Sequence[Raw]) -> Program:
    """Replaces the leading inputs with literals."""
    if not constants:
        return program
    for x in constants:
        if isinstance(x, Tracer):
            raise x.trace.escaped()
    known: dict[Atom, Atom] = {v: Literal(x) for v, x in zip(program.inputs, constants)}
    equations = [e._replace(inputs=[known.get(a, a) for a in e.inputs]) for e in program.equations]
    outputs = [known.get(a, a) for a in program.outputs]
    return Program(program.inputs[len(constants) :], equations, outputs)
