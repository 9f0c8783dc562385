"""Writes a Program equation by equation, reusing the equations that it already has."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..ir import Atom, Equation, Line, Literal, Primitive, Var
from ..primitives import barrier


class Builder:
    def __init__(self) -> None:
        self.equations: list[Equation] = []
        self.source: dict[Atom, Equation] = {}
        self.line: Line | None = None
        self._known: dict[Hashable, Sequence[Var]] = {}
        self._literals: dict[Hashable, Literal] = {}

    def literal(self, literal: Literal) -> Literal:
        """One object for each scalar value, by its bits, so that atoms compare by identity."""
        if literal.type.shape:
            return literal
        return self._literals.setdefault((literal.type.dtype, literal.value.tobytes()), literal)

    def write(
        self, primitive: Primitive, inputs: Sequence[Atom], params: dict[str, Any]
    ) -> Sequence[Atom]:
        key = primitive, *inputs, *sorted(params.items())
        if key in self._known:
            return self._known[key]
        outputs = [Var(t) for t in primitive.infer([a.type for a in inputs], params)]
        equation = Equation(primitive, inputs, outputs, params, self.line)
        self.equations.append(equation)
        self.source.update(dict.fromkeys(outputs, equation))
        if primitive is not barrier and not equation.effects:
            self._known[key] = outputs
        return outputs

    def made_by(self, atom: Atom, primitive: Primitive) -> Equation | None:
        equation = self.source.get(atom)
        return equation if equation and equation.primitive is primitive else None
