"""Finds the arrays that need not be built, and those among them at which factoring starts."""

from collections.abc import Sequence

from ... import primitives as p
from ...ir import Atom, Equation, Program, Var, is_float
from ..cost import elements
from ..notes import listener
from .forms import Broadcasts
from .reasons import note_needed
from .rules import RULES, factored_operands


def find_sources(program: Program, opaque: set[Var]) -> tuple[set[Var], set[Var]]:
    """The avoidable arrays, and the sources. Those in `opaque` are known to have no factored form.

    Going backwards, an array is *needed* if it is an output, or if some equation cannot take it
    factored. A reduction can even when its own result is needed; any other, only when it is not.
    """
    broadcasts = Broadcasts(program)
    needed: dict[Atom, Equation | None] = dict.fromkeys(program.outputs)  # and what needs it
    avoidable, sources = set(), set()
    for equation in reversed(program.equations):
        spared = _carried(equation, broadcasts) if opaque.isdisjoint(equation.outputs) else ()
        reader: Equation | None = equation
        if spared:
            (out,) = equation.outputs
            if out not in needed:
                avoidable.add(out)
                if _is_source(equation, broadcasts):
                    sources.add(out)
                    spared = ()  # they are its factors
            elif not equation.primitive.sums:
                spared, reader = (), needed[out]
        if listener.on and _carried(equation, broadcasts) and equation.outputs[0] in needed:
            if _is_source(equation, broadcasts):
                by = needed[equation.outputs[0]]
                note_needed(equation, by, bool(by and opaque.intersection(by.outputs)))
        needed.update((a, reader) for a in equation.inputs if a not in spared)
    return avoidable, sources


def _carried(equation: Equation, broadcasts: Broadcasts) -> Sequence[Atom]:
    """The operands whose factors the equation could pass on."""
    if not (operands := factored_operands(equation)):
        return ()
    (out,), first = equation.outputs, equation.inputs[0]
    if not is_float(out.type.dtype) or any(0 in a.type.shape for a in (out, *equation.inputs)):
        return ()
    if equation.primitive is p.select and broadcasts.core(first)[0] is first:
        return ()  # a mask of the full size has no factors
    return operands


def _is_source(equation: Equation, broadcasts: Broadcasts) -> bool:
    if (growth := RULES[equation.primitive].growth) is None:
        return False
    stored = sum(elements(broadcasts.core(atom)[0].type) for atom in equation.inputs)
    return elements(equation.outputs[0].type) > growth * stored
