"""What must be known of a Program before its pattern is sought."""

from collections.abc import Iterator

from ...ir import Atom, Dim, Equation, Program


def symbols_of(equation: Equation) -> list[Dim]:
    sizes = [n for a in (*equation.inputs, *equation.outputs) for n in a.type.shape]
    sizes += [*equation.params.get("start", ()), equation.params.get("length")]
    return [n for n in sizes if type(n) is Dim]


def symbolic_sizes(program: Program) -> list[Dim]:
    """The sizes that are known only at run time. While there are any, there is no pattern."""
    outer = [n for t in program.in_types + program.out_types for n in t.shape if type(n) is Dim]
    return outer + [n for equation in program.walk() for n in symbols_of(equation)]


def varying_equations(program: Program, fixed: int) -> Iterator[Equation]:
    """Those that depend on the inputs after the first `fixed`."""
    varying: set[Atom] = set(program.inputs[fixed:])
    for equation in program.equations:
        if not varying.isdisjoint(equation.inputs):
            varying.update(equation.outputs)
            yield equation
