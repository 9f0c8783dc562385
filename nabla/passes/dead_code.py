"""Drops what no output or effect depends on, inside control flow too."""

from collections.abc import Callable, Sequence

from .. import primitives as p
from ..interpreters.flags import Flags, chosen, fixed_point, union
from ..ir import Atom, Equation, Primitive, Program


def _live(program: Program, wanted: Flags) -> tuple[Program, list[bool]]:
    """The Program for the wanted outputs, and which inputs it still reads."""
    outputs = chosen(wanted, program.outputs)
    live: set[Atom] = set(outputs)
    kept = []
    for equation in reversed(program.equations):
        if not live.isdisjoint(equation.outputs) or equation.effects:
            if narrow := _NARROW.get(equation.primitive):
                equation = narrow(equation, [v in live for v in equation.outputs])
            kept.append(equation)
            live.update(equation.inputs)
    return Program(program.inputs, kept[::-1], outputs), [v in live for v in program.inputs]


def _taking(program: Program, used: Flags) -> Program:
    return Program(chosen(used, program.inputs), program.equations, program.outputs)


def _narrowed(equation: Equation, used: Flags, wanted: Flags, **params: object) -> Equation:
    inputs, outputs = chosen(used, equation.inputs), chosen(wanted, equation.outputs)
    return equation._replace(inputs=inputs, outputs=outputs, params=equation.params | params)


def _narrow_scan(equation: Equation, wanted: list[bool]) -> Equation:
    """A carry that nobody wants at the end stays if a step reads it to make one that is wanted."""
    consts, carries = equation.params["consts"], equation.params["carries"]

    def step(carry: list[bool]) -> tuple[tuple[Program, list[bool]], Sequence[bool]]:
        body, used = _live(equation.params["body"], carry + wanted[carries:])
        return (body, used), used[consts : consts + carries]

    (body, used), carry = fixed_point(step, wanted[:carries])
    used[consts : consts + carries] = carry
    sizes = {"consts": sum(used[:consts]), "carries": sum(carry)}
    return _narrowed(equation, used, carry + wanted[carries:], body=_taking(body, used), **sizes)


def _narrow_while(equation: Equation, wanted: list[bool]) -> Equation:
    """As for a scan, and what the test reads stays too."""
    consts = equation.params["consts"]
    test, tested = _live(equation.params["test"], [True])

    def step(carry: list[bool]) -> tuple[tuple[Program, list[bool]], Sequence[bool]]:
        body, used = _live(equation.params["body"], carry)
        return (body, union(used, tested)), union(used, tested)[consts:]

    (body, used), carry = fixed_point(step, wanted)
    used[consts:] = carry
    programs = {"test": _taking(test, used), "body": _taking(body, used)}
    return _narrowed(equation, used, carry, consts=sum(used[:consts]), **programs)


def _narrow_cond(equation: Equation, wanted: list[bool]) -> Equation:
    """The index stays, and each operand that any branch reads."""
    results = [_live(branch, wanted) for branch in equation.params["branches"]]
    used = union(*(own for _, own in results))
    branches = tuple(_taking(branch, used) for branch, _ in results)
    return _narrowed(equation, [True, *used], wanted, branches=branches)


def _narrow_barrier(equation: Equation, wanted: list[bool]) -> Equation:
    return _narrowed(equation, wanted, wanted)


_NARROW: dict[Primitive, Callable[[Equation, list[bool]], Equation]] = {
    p.scan: _narrow_scan,
    p.while_: _narrow_while,
    p.cond: _narrow_cond,
    p.barrier: _narrow_barrier,
}


def remove_dead_code(program: Program) -> Program:
    return _live(program, [True] * len(program.outputs))[0]
