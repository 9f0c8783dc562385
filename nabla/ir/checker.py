"""Checks that a Program is well formed."""

from collections.abc import Iterable

from .program import Atom, Program, Var, sub_programs


def check_program(program: Program) -> None:
    """Raises TypeError unless each variable is defined once, before use, with its rule's type."""
    defined: set[Var] = set()

    def define(variables: Iterable[Var], where: str) -> None:
        for v in variables:
            if v in defined:
                raise TypeError(f"{where} defines a variable ({v.type}) for the second time")
            defined.add(v)

    def use(atoms: Iterable[Atom], where: str) -> None:
        for atom in atoms:
            if isinstance(atom, Var) and atom not in defined:
                raise TypeError(f"{where} uses a variable ({atom.type}) that is not defined")

    define(program.inputs, "the input list")
    for index, (primitive, inputs, outputs, params, _) in enumerate(program.equations):
        where = f"equation {index} ({primitive})"
        use(inputs, where)
        for inner in sub_programs(params):
            check_program(inner)
        expected, found = (
            primitive.infer([a.type for a in inputs], params),
            [v.type for v in outputs],
        )
        if len(expected) != len(found) or not all(a.matches(b) for a, b in zip(expected, found)):
            raise TypeError(f"{where} gives {expected}, but declares {found}")
        define(outputs, where)
    use(program.outputs, "the output list")
