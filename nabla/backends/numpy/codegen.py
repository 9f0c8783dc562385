"""Writes a Program as the source of one Python function.

The source holds generated names only. Every value, the user's text included, is in its namespace.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import primitives as p
from ...interpreters.core import QUIET
from ...ir import ArrayType, Atom, Equation, Literal, Program, Raw, Var
from ...tracebacks import define
from .memory import Layout, Scratch, plan
from .rules import Generate, Routine, step_for

Hook = Callable[[Equation, Routine], Callable[..., Any]]
CONSTANT_BUDGET = 1 << 22  # bytes of input-independent results that are computed only once


def _fold(program: Program) -> Program:
    """Computes now what no input changes, such as masks and indices, while the budget lasts."""
    known: dict[Atom, Atom] = {}
    budget, equations = CONSTANT_BUDGET, []
    for equation in program.equations:
        inputs: list[Any] = [known.get(a, a) for a in equation.inputs]
        if all(type(a) is Literal for a in inputs) and not equation.primitive.multiple_results:
            (out,), view = equation.outputs, equation.primitive is p.broadcast
            cost = 0 if view else out.type.size * out.type.dtype.itemsize
            if cost <= budget:
                budget -= cost
                values = (a.value for a in inputs)
                known[out] = Literal(
                    QUIET.copy().run(equation.primitive.eval, *values, **equation.params)
                )
                continue
        equations.append(equation._replace(inputs=inputs))
    return Program(program.inputs, equations, [known.get(a, a) for a in program.outputs])


def _splat(atom: Atom) -> Any:
    if type(atom) is Literal and atom.value.size and not any(atom.value.strides):
        return np.asarray(atom.value).flat[0]
    return None


def routines(program: Program, inner: Generate) -> tuple[Program, list[Routine]]:
    """A step for each equation. One that broadcasts by itself reads past the broadcasts."""
    program = _fold(program)
    thin: dict[Atom, Atom] = {}
    equations: list[Equation] = []
    steps: dict[int, Routine] = {}  # by the id of an equation that `equations` keeps alive

    def add(equation: Equation) -> None:
        equations.append(equation)
        steps[id(equation)] = step_for(equation, _splat, inner)

    def narrow(atom: Atom) -> Atom:
        return (
            thin.get(atom, atom) if (value := _splat(atom)) is None else Literal(np.asarray(value))
        )

    for equation in program.equations:
        add(equation)
        if equation.primitive is p.broadcast:
            (x,), (out,), axes = equation.inputs, equation.outputs, equation.params["axes"]
            shape = out.type.shape
            shape = tuple(n if a in axes else 1 for a, n in enumerate(shape))[
                min(axes, default=len(shape)) :
            ]
            thin[out] = x
            if shape != x.type.shape:
                thin[out] = view = Var(x.type.with_shape(shape))
                add(Equation(p.reshape, [x], [view], {"shape": shape}, equation.line))
        elif (step := steps[id(equation)]).broadcasts:
            inputs = [narrow(a) for a in equation.inputs]
            if (
                np.broadcast_shapes(*(a.type.shape for a in inputs))
                == equation.outputs[0].type.shape
            ):
                equations.append(equation._replace(inputs=inputs))
                steps[id(equations[-1])] = step
                del equations[-2]
    program = Program(program.inputs, equations, program.outputs).pruned()
    return program, [steps[id(equation)] for equation in program.equations]


def generate(
    program: Program, hook: Hook | None = None, idle: list[Scratch] | None = None
) -> Callable[..., list[Raw]]:
    """`hook` may give another function to call for each step, as the profiler does."""
    idle = [] if idle is None else idle
    program, steps = routines(program, lambda body: generate(body, hook, idle))
    targets, scratch_size = plan(program, steps)
    space: dict[str, Any] = {}
    names: dict[Atom, str] = {}
    slots: list[tuple[ArrayType, int]] = []

    def constant(value: Any, prefix: str = "c") -> str:
        space[name := f"{prefix}{len(space)}"] = value
        return name

    def name(atom: Atom) -> str:
        return (
            constant(atom.value)
            if isinstance(atom, Literal)
            else names.setdefault(atom, f"v{len(names)}")
        )

    lines = [f"def run({', '.join(map(name, program.inputs))}):"]
    if scratch_size:
        # Each call takes a scratch for itself, so that threads do not share one.
        lines += [" scratch = layout.take()", " s = scratch[layout]"]
    for equation, step, target, dying in zip(program.equations, steps, targets, program.last_uses):
        operands = [name(a) for a in equation.inputs]
        if type(target) is int:
            operands.append(f"out=s[{len(slots)}]")
            slots.append((equation.outputs[0].type, target))
        elif target:
            operands.append(f"out={name(target)}")
        results = ", ".join(map(name, equation.outputs))
        results = f"[{results}]" if equation.primitive.multiple_results else results
        function = hook(equation, step) if hook else step.function
        called = constant(function, f"{equation.primitive.name}_")
        lines.append(f" {results} = {called}({', '.join(operands)})")
        if dying:
            lines.append(f" del {', '.join(map(name, dying))}")
    if scratch_size:
        lines.append(" idle.append(scratch)")
    lines.append(f" return [{', '.join(map(name, program.outputs))}]")

    space |= {"idle": idle, "layout": Layout(scratch_size, idle, slots)}
    return define("run", "\n".join(lines), space)
