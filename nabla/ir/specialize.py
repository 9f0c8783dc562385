"""Gives a Program's symbolic sizes their values."""

from collections.abc import Mapping, Sequence
from typing import Any

from .dims import Dim
from .program import Equation, Program, Var
from .types import ArrayType


def substitute(value: Any, sizes: Mapping[str, int]) -> Any:
    """A size, type, Program or tuple of them, with each symbol replaced."""
    if type(value) is Dim:
        return value.evaluate(sizes)
    if type(value) is tuple:
        return tuple([substitute(item, sizes) for item in value])
    if type(value) is ArrayType:
        return value.with_shape(substitute(value.shape, sizes))
    if hasattr(type(value), "with_sizes"):  # a parameter that holds a Program for later
        return value.with_sizes(sizes)
    if type(value) is not Program:
        return value
    new: dict[Any, Any] = {}

    def define(variables: Sequence[Var]) -> list[Var]:
        new.update((v, Var(substitute(v.type, sizes))) for v in variables)
        return [new[v] for v in variables]

    inputs, equations = define(value.inputs), []
    for primitive, operands, outputs, params, line in value.equations:
        params = {key: substitute(item, sizes) for key, item in params.items()}
        operands = [new.get(a, a) for a in operands]
        equations.append(Equation(primitive, operands, define(outputs), params, line))
    return Program(inputs, equations, [new.get(a, a) for a in value.outputs])


def symbol_places(types: Sequence[ArrayType]) -> dict[str, tuple[int, int]]:
    """For each symbol that stands alone as a size, a position in `types` and its axis there."""
    return {
        size.terms[0][0][0]: (i, axis)
        for i, t in enumerate(types)
        for axis, size in enumerate(t.shape)
        if type(size) is Dim and [(len(names), k) for names, k in size.terms] == [(1, 1)]
    }
