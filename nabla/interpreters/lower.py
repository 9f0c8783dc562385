"""Lowering: walks a Program with a backend's own values in place of arrays."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..ir import Atom, Equation, Literal, Program
from .stage import stage_closed

Value = TypeVar("Value")


def expansion(equation: Equation) -> Program:
    """An equation in terms of other primitives."""
    primitive, params = equation.primitive, equation.params

    def expanded(*args: object) -> list[object]:
        out = primitive.expand(*args, **params)
        return out if primitive.multiple_results else [out]

    return stage_closed(expanded, [a.type for a in equation.inputs])


def lower(
    program: Program,
    args: Sequence[Value],
    emit: Callable[[Equation, list[Value]], Sequence[Value] | None],
    constant: Callable[[Literal], Value],
) -> list[Value]:
    """`emit` gives an equation's results, or None to have its expansion lowered instead."""
    env: dict[Atom, Value] = dict(zip(program.inputs, args, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Value]:
        return [constant(a) if isinstance(a, Literal) else env[a] for a in atoms]

    for equation in program.equations:
        operands = read(equation.inputs)
        results = emit(equation, operands)
        if results is None:
            inner = expansion(equation)
            located = [e._replace(line=equation.line) for e in inner.equations]
            results = lower(Program(inner.inputs, located, inner.outputs), operands, emit, constant)
        env.update(zip(equation.outputs, results, strict=True))
    return read(program.outputs)
