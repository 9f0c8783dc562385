"""Writes the new equations among the old, and lets each region keep whichever cost less."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ... import primitives as p
from ...interpreters.core import Op, Tracer
from ...interpreters.stage import StageTrace, StageTracer
from ...ir import Atom, Equation, Literal, Program, Raw, Specialize, Var
from ..builder import Builder
from ..cost import elements, equation_cost
from . import factored as f
from .forms import Forms
from .rules import RULES
from .signs import nonnegative
from .terms import Opaque


class Region:
    """Sources that meet, with what follows from them. Regions merge as in union-find.

    A region is replaced as a whole or not at all. If a gradient's norm came from its factors but
    its clipped sum did not, the gradient would be built all the same, and the norm paid for twice.
    """

    def __init__(self) -> None:
        self.parent, self.old_cost, self.new_cost, self.failed = self, 0, 0, False

    def root(self) -> Region:
        region = self
        while region.parent is not region:
            region.parent = region.parent.parent
            region = region.parent
        return region

    def pays(self, margin: float) -> bool:
        return not self.failed and self.new_cost < margin * self.old_cost

    def absorb(self, other: Region) -> None:
        if (other := other.root()) is not self:
            other.parent, self.failed = self, self.failed or other.failed
            self.old_cost += other.old_cost
            self.new_cost += other.new_cost


class Rewriter(StageTrace):
    """While it is the staging trace, primitives that are applied to factors are written down."""

    def __init__(self, program: Program, avoidable: set[Var], sources: set[Var]) -> None:
        super().__init__("reorder")
        self.program, self.avoidable, self.sources = program, avoidable, sources
        self.builder = Builder()
        self.forms = Forms(program, self.value)
        self.nonnegative = nonnegative(program)
        self.tracers: dict[Var, StageTracer] = {}
        self.regions: dict[Atom, Region] = {}  # of the variables that have a form
        self.opaque: set[Var] = set()  # the results that turned out to have none

    def atom(self, x: Raw) -> Atom:
        return x.var if isinstance(x, Tracer) else self.builder.literal(Literal(x))  # type: ignore[attr-defined]

    def value(self, atom: Atom) -> Raw:
        """One object for each atom, so that factors compare by identity."""
        if isinstance(atom, Literal):
            return atom.value
        if atom not in self.tracers:
            self.tracers[atom] = StageTracer(self, atom)
        return self.tracers[atom]

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Raw:  # type: ignore[override]
        return self.value(self.builder.write(primitive, [*map(self.atom, args)], params)[0])

    def run(self, margin: float) -> Program:
        written = self.builder.equations
        offers: list[tuple[Region, int, Atom]] = []  # an old equation's place, and its new result
        for equation in self.program.equations:
            if region := self.region_of(equation):
                start, self.builder.line = len(written), equation.line
                if result := self.visit(equation, region):
                    offers.append((region, len(written), result))
                region.old_cost += equation_cost(equation)
                region.new_cost += sum(map(equation_cost, written[start:]))
                region.failed |= region.new_cost > 2 * margin * region.old_cost  # too far behind
            written.append(equation)
        taken = [(place, result) for region, place, result in offers if region.root().pays(margin)]
        if not taken:
            return self.program
        for place, result in taken:
            # A reshape to the same shape only renames the new result; `simplify` removes it.
            written[place] = written[place]._replace(
                primitive=p.reshape, inputs=[result], params={"shape": result.type.shape}
            )
        return Program(self.program.inputs, written, self.program.outputs).pruned()

    def region_of(self, equation: Equation) -> Region | None:
        """That of its operands, which it merges, or a new one if it makes a source."""
        met = [self.regions[a] for a in equation.inputs if a in self.regions]
        if not met:
            return None if self.sources.isdisjoint(equation.outputs) else Region()
        region = met[0].root()
        for other in met:
            region.absorb(other)
        return region

    def visit(self, equation: Equation, region: Region) -> Atom | None:
        """Carries the factored form through an equation. A reduction gives a new result for it."""
        (out,) = equation.outputs
        region.failed |= self.forms.budget < 0
        if region.failed:
            return None
        # What has shrunk is built here, once, and not again inside each reduction that follows.
        largest = max(elements(atom.type) for atom in equation.inputs)
        shrinks = RULES[equation.primitive].sums and 2 * elements(out.type) <= largest
        try:
            form = self.form_of(equation)
            if out in self.avoidable and not shrinks:
                self.forms.known[out], self.regions[out] = form, region
                return None
            result = f.build(f.settled(form), out.type)
            if out in self.nonnegative:
                result = p.maximum(result, p.like(result, 0))
            return self.atom(result)
        except (Opaque, Specialize):
            region.failed = True
            if region.new_cost <= region.old_cost:  # else another attempt is not worth its time
                self.opaque.add(out)
            return None

    def form_of(self, equation: Equation) -> f.Factored:
        (out,) = equation.outputs
        form = RULES[equation.primitive].carry(self.forms, equation)
        if out in self.forms.unsettled:  # a sum, whose terms have been paid for
            return form
        if out in self.sources:
            form = form.mapped(out.type.shape, form.axis, lambda term: term._replace(bare=True))
        return self.forms.charge(form)
