"""Finds the sums of squares.

As written, Σ (a - b)² cannot be negative. Multiplied out as Σ a² - 2 Σ ab + Σ b², it can round to
just below zero, and its root is then NaN. So such a result is clamped.
"""

from ... import primitives as p
from ...ir import Atom, Equation, Program, is_float
from .forms import Broadcasts
from .rules import factored_operands


def nonnegative(program: Program) -> set[Atom]:
    """The squares, and whatever is made from them and non-negative constants with no minus."""
    broadcasts = Broadcasts(program)
    found: set[Atom] = set()
    unscaled: dict[Atom, Atom] = {}  # what an atom is a positive multiple of: (2 x) x is a square

    def is_known(atom: Atom) -> bool:
        return atom in found or ((number := broadcasts.constant(atom)) is not None and number >= 0)

    for equation in program.equations:
        primitive, inputs, outputs, _, _ = equation
        if not factored_operands(equation) or not is_float(outputs[0].type.dtype):
            continue
        if scaled := _scaled(equation, broadcasts):
            unscaled[outputs[0]] = unscaled.get(scaled, scaled)
        values = inputs[1:] if primitive is p.select else inputs
        keeps_sign = primitive not in (p.sub, p.neg) and all(map(is_known, values))
        if keeps_sign or _is_square(equation, unscaled):
            found.add(outputs[0])
    return found


def _scaled(equation: Equation, broadcasts: Broadcasts) -> Atom | None:
    """The x of c x, x c or x / c, for a positive constant c."""
    if equation.primitive not in (p.mul, p.div):
        return None
    x, y = equation.inputs
    if equation.primitive is p.mul and (broadcasts.constant(x) or 0) > 0:
        return y
    return x if (broadcasts.constant(y) or 0) > 0 else None


def _is_square(equation: Equation, unscaled: dict[Atom, Atom]) -> bool:
    if equation.primitive is p.dot:
        left, right, _ = equation.params["labels"]
        if left != right:  # as in x @ x.T, whose entries have either sign
            return False
    elif equation.primitive is not p.mul:
        return False
    x, y = (unscaled.get(atom, atom) for atom in equation.inputs)
    return x is y
