"""How large a Program is, which sets what may be spent on it."""

import math
from collections.abc import Iterator
from typing import Any

from ... import primitives as p
from ...ir import Atom, Dim, Equation, Program, sub_programs


def symbols_of(equation: Equation) -> list[Dim]:
    sizes = [n for a in (*equation.inputs, *equation.outputs) for n in a.type.shape]
    sizes += [*equation.params.get("start", ()), equation.params.get("length")]
    return [n for n in sizes if type(n) is Dim]


def symbolic_sizes(program: Program) -> list[Dim]:
    """The sizes that are known only at run time. While there are any, there is no pattern."""
    outer = [n for t in program.in_types + program.out_types for n in t.shape if type(n) is Dim]
    return outer + [n for equation in program.walk() for n in symbols_of(equation)]


def work_of(equation: Equation) -> Any:
    if equation.primitive is p.dot:
        left, right, _ = equation.params["labels"]
        sizes = dict(zip(left + right, sum((a.type.shape for a in equation.inputs), ())))
        return equation.outputs[0].type.size + math.prod(sizes.values()) // 32
    if equation.primitive.multiple_results:
        inner = sum(work(program) for program in sub_programs(equation.params))
        return inner * equation.params.get("length", 1)
    return 0 if equation.primitive in (p.broadcast, p.reshape) else equation.outputs[0].type.size


def varying_equations(program: Program, fixed: int) -> Iterator[Equation]:
    """Those that depend on the inputs after the first `fixed`."""
    varying: set[Atom] = set(program.inputs[fixed:])
    for equation in program.equations:
        if not varying.isdisjoint(equation.inputs):
            varying.update(equation.outputs)
            yield equation


def work(program: Program, fixed: int = 0) -> int:
    """About how many elements are written on behalf of the inputs after the first `fixed`."""
    ends = sum(t.size for t in program.in_types[fixed:] + program.out_types)
    return ends + sum(map(work_of, varying_equations(program, fixed)))
