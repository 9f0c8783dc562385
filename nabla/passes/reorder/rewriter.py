"""Writes the new equations among the old, and lets each region keep whichever cost less."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import primitives as p
from ...interpreters.core import Op, Tracer
from ...interpreters.stage import StageTrace, StageTracer
from ...ir import Atom, Equation, Literal, Program, Raw, Specialize, Var
from ..builder import Builder
from ..cost import LAUNCH, elements, equation_cost
from ..notes import listener
from . import factored as f
from .fallback import branches, index_of
from .forms import Forms
from .guard import Guard, Sum, all_of, build, combined, is_rescaled
from .reasons import note_outcome
from .rules import RULES
from .terms import Opaque
from .written import Written

MARGIN = 0.7  # the model is rough, so a rewrite must promise to cost at most this share


class Region:
    """Sources that meet, with what follows from them. Regions merge as in union-find.

    A region is replaced as a whole or not at all. If a gradient's norm came from its factors but
    its clipped sum did not, the gradient would be built all the same, and the norm paid for twice.
    """

    def __init__(self) -> None:
        self.parent, self.old_cost, self.new_cost, self.failed = self, 0, 0, False
        self.checks = 0  # how many equations its guards take

    def root(self) -> Region:
        region = self
        while region.parent is not region:
            region.parent = region.parent.parent
            region = region.parent
        return region

    def pays(self, margin: float) -> bool:
        """Most checks are tiny, so they matter only where there is little to save."""
        with_checks = MARGIN * (self.new_cost + LAUNCH * self.checks)
        return not self.failed and max(self.new_cost, with_checks) < margin * self.old_cost

    def absorb(self, other: Region) -> None:
        if (other := other.root()) is not self:
            other.parent, self.failed = self, self.failed or other.failed
            self.old_cost += other.old_cost
            self.new_cost += other.new_cost
            self.checks += other.checks


class Offer(NamedTuple):
    """A reduction's new result, and what it takes to fall back on the old equations."""

    branch: Atom
    result: Atom
    sound: Atom  # for each row of the result, whether it can be trusted
    old: Program


class Rewriter(StageTrace):
    """While it is the staging trace, primitives that are applied to factors are written down."""

    def __init__(self, program: Program, avoidable: set[Var], sources: set[Var]) -> None:
        super().__init__("reorder")
        self.program, self.avoidable, self.sources = program, avoidable, sources
        self.builder = Builder()
        self.forms = Forms(program, self.value)
        self.guard = Guard()
        feeding = program.pruned([*avoidable], effects=False).equations
        self.fed_back = {v for equation in feeding for v in equation.outputs}
        self.tracers: dict[Var, StageTracer] = {}
        self.regions: dict[Atom, Region] = {}  # of the variables that have a form
        self.old = Written(self.forms.zeroed)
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
        offers: list[tuple[Region, int, Offer]] = []  # each with its old equation's place
        for equation in self.program.equations:
            if region := self.region_of(equation):
                start, self.builder.line = len(written), equation.line
                built = self.visit(equation, region)
                region.old_cost += equation_cost(equation)
                region.new_cost += sum(map(equation_cost, written[start:]))
                if built:
                    start, offer = len(written), self.offer(equation, *built)
                    region.checks += sum(not e.primitive.view for e in written[start:])
                    offers.append((region, len(written), offer))
                region.failed |= region.new_cost > 2 * margin * region.old_cost  # too far behind
            if equation.primitive is p.broadcast or (
                region and equation.outputs[0] in self.regions
            ):
                self.old.keep(equation)
            written.append(equation)
        taken = [(place, offer) for region, place, offer in offers if region.root().pays(margin)]
        if listener.on:
            self.note_outcomes(margin)
        if not taken:
            return self.program
        for place, (branch, result, sound, old) in taken:
            written[place] = written[place]._replace(
                primitive=p.cond,
                inputs=[branch, result, sound, *old.inputs],
                params={"branches": branches(old, sound.type)},
            )
        return Program(self.program.inputs, written, self.program.outputs).pruned()

    def note_outcomes(self, margin: float) -> None:
        for equation in self.program.equations:
            if not self.sources.isdisjoint(equation.outputs):
                region = self.regions.get(equation.outputs[0], Region()).root()
                note_outcome(equation, region.pays(margin))

    def region_of(self, equation: Equation) -> Region | None:
        """That of its operands, which it merges, or a new one if it makes a source."""
        met = [self.regions[a] for a in equation.inputs if a in self.regions]
        if not met:
            return None if self.sources.isdisjoint(equation.outputs) else Region()
        region = met[0].root()
        for other in met:
            region.absorb(other)
        return region

    def visit(self, equation: Equation, region: Region) -> tuple[Raw, list[Sum], int | None] | None:
        """Carries the factored form through an equation. A reduction gives a result to `offer`."""
        (out,) = equation.outputs
        region.failed |= self.forms.budget < 0
        if region.failed:
            return None
        # What has shrunk is built here, once, and not again inside each reduction that follows.
        largest = max(elements(atom.type) for atom in equation.inputs)
        shrinks = equation.primitive.sums and 2 * elements(out.type) <= largest
        try:
            form = self.form_of(equation)
            if out in self.avoidable and not shrinks:
                self.forms.known[out], self.regions[out] = form, region
                return None
            form = f.settled(form)
            return *build(form, out.type), form.axis
        except (Opaque, Specialize):
            region.failed = True
            if region.new_cost <= region.old_cost:  # else another attempt is not worth its time
                self.opaque.add(out)
            return None

    def offer(self, equation: Equation, result: Raw, sums: list[Sum], axis: int | None) -> Offer:
        """Writes the checks of a result whose pieces lie along `axis`."""
        old = self.old.program(equation)
        is_matrix = equation.primitive is p.dot and f.is_matrix_product(equation.params["labels"])
        by_lines = is_matrix and all(atom in self.regions for atom in equation.inputs)
        is_fed_back = equation.outputs[0] in self.fed_back
        checks = [c for own in sums for c in self.guard.check_sum(own, by_lines, is_fed_back)]
        terms = [term for own in sums for term in own.terms]
        if axis == 0:  # each piece has only some of the rows
            checks = [*map(all_of, checks)]
        elif len(result.shape) == 1 and any(map(is_rescaled, terms)):
            result, checks = self.guard.excuse_zeros(result, terms, checks)
        for term in (t for e in old.equations for t in self.forms.zeroed.get(e.outputs[0], ())):
            checks += self.guard.check_finite(term)
        sound = combined(p.and_, checks, np.dtype(bool))
        return Offer(self.atom(index_of(sound)), self.atom(result), self.atom(sound), old)

    def form_of(self, equation: Equation) -> f.Factored:
        (out,) = equation.outputs
        form = RULES[equation.primitive].carry(self.forms, equation)
        if out in self.forms.unsettled:  # a sum, whose terms have been paid for
            return form
        if out in self.sources:
            form = form.mapped(out.type.shape, form.axis, lambda term: term._replace(bare=True))
        return self.forms.charge(form)
