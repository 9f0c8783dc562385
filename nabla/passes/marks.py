"""Follows per-example gradients and Jacobians through the passes, for `nb.explain`.

Transforms and passes make new variables, but each keeps an equation's `line`. So while someone
listens, `grad` puts its result through a cast that changes nothing, at a line that bears a `Mark`.
In the finished Program that cast shows whether a `vmap` has added an axis. If so, `spread_marks`
gives the mark to the lines of the equations that build the array:

    g[b,i,j] = dot x c          at model.py:7, marked as the gradient of w
    h[b,i,j] = convert g        the cast, which `simplify` drops

Whatever has a marked line after the passes, and in their notes, is then known to be that array.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .. import primitives as p
from ..interpreters.core import state, user_line
from ..ir import ArrayType, Atom, Equation, Line, Program, Raw, type_of


@dataclass(eq=False)
class Mark:
    """A gradient or a block of a Jacobian, with its type for one example."""

    name: str
    line: Line
    own: ArrayType
    is_gradient: bool


class MarkedLine(Line):
    """It equals the plain line. A derivative's line is a copy, which has these defaults."""

    cast: Mark | None = None
    marks: frozenset[Mark] = frozenset()
    within: Equation | None = None  # the loop or the branch that gives the array as a result


def marks_of(line: Line | None) -> frozenset[Mark]:
    return getattr(line, "marks", frozenset())


def marked(x: Raw, name: str, is_gradient: bool) -> Raw:
    plain, before = user_line(), state.line
    state.line = line = MarkedLine(plain.file, plain.number)
    line.cast = Mark(name, plain, type_of(x), is_gradient)
    try:
        return p.convert(x, dtype=x.dtype)
    finally:
        state.line = before


def true_rank(type: ArrayType) -> int:
    return sum(n != 1 for n in type.shape)


def _is_activation(equation: Equation, mark: Mark) -> bool:
    """One example's gradient of a bias is a cotangent itself, which a shared weight has made."""
    if equation.primitive is not p.dot or not mark.is_gradient:
        return False
    left, right, out = equation.params["labels"]
    return true_rank(mark.own) < 2 and not {*left} & {*right} & {*out}


def spread_marks(
    program: Program, results: Iterable[frozenset[Mark]] = (), within: Equation | None = None
) -> Program:
    """Marks what builds each array, back to the products. `results` are the outputs' marks."""
    wanted: dict[Atom, frozenset[Mark]] = {}

    def want(atom: Atom, marks: frozenset[Mark]) -> None:
        wanted[atom] = wanted.get(atom, frozenset()) | marks

    def visit(equation: Equation) -> Equation:
        primitive, inputs, outputs, _, line = equation
        found = [wanted.get(v, frozenset()) for v in outputs]
        if primitive.multiple_results:
            around = equation if primitive.control_flow else within
            own = lambda body: found if len(body.outputs) == len(found) else ()
            return equation.map_programs(lambda body: spread_marks(body, own(body), around))
        mark = getattr(line, "cast", None)
        if mark and (not mark.is_gradient or len(outputs[0].type.shape) > len(mark.own.shape)):
            found[0] |= {mark}
        marks = frozenset(mark for mark in found[0] if not _is_activation(equation, mark))
        repeats = primitive is p.broadcast and inputs[0].type.size != outputs[0].type.size
        if repeats or not (marks and line):
            return equation
        if primitive.moves or primitive.elementwise:
            for atom in inputs:
                want(atom, marks)
        line = MarkedLine(*line)
        line.marks, line.within = marks, within
        return equation._replace(line=line)

    for atom, marks in zip(program.outputs, results):
        want(atom, marks)
    equations = [*map(visit, reversed(program.equations))]
    return Program(program.inputs, equations[::-1], program.outputs)
