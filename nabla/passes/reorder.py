"""Reorders products, sums and contractions so that a large array of low rank is never built.

A per-example weight gradient is the usual case: it is far larger than its two factors, and its
norm, its scaled sum and its squared sum are contractions of those factors.

A *source* is a contraction, scatter or pad that is larger than its operands, and whose every use
leads through sums and products to a reduction. The pass carries each source forward in factored
form and writes each reduction again from the factors. Sources that meet make a *region*, which is
replaced, as a whole, if the new equations cost less than the old.

It expects a simplified Program. It may change rounding, and where a NaN or an overflow spreads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from .. import primitives as p
from ..interpreters.core import Op, Tracer
from ..interpreters.stage import StageTrace, StageTracer
from ..ir import Atom, Equation, Literal, Program, Raw, Specialize, Var, is_float
from ..primitives.shape import accumulator
from . import factored as f
from . import terms as t
from .builder import Builder
from .cost import elements, equation_cost
from .factored import Factored
from .terms import Opaque

MARGIN = 0.7  # the model is rough, so a rewrite must promise to cost at most this share
ATTEMPTS = 3  # each leaves out what the one before could not factor
TERMS_PER_EQUATION = 32  # a bound on the work, which keeps it linear in the Program's length

_MOVES: dict[Any, Any] = {
    p.broadcast: f.broadcast,
    p.concatenate: f.concatenate,
    p.flip: f.flip,
    p.pad: f.pad,
    p.reduce_sum: f.reduce_sum,
    p.reshape: f.reshape,
    p.slice: f.slice,
    p.transpose: f.picked,
}
_REDUCTIONS = (p.dot, p.reduce_sum)
_ARITHMETIC = (p.add, p.sub, p.neg, p.mul, p.dot)


def reorder(program: Program, margin: float = MARGIN) -> Program:
    """The same Program object if there is nothing to gain."""
    program = program.map_equations(lambda e: e.map_programs(lambda body: reorder(body, margin)))
    made_by = {v: equation for equation in program.equations for v in equation.outputs}
    opaque: set[Var] = set()
    result = program
    for _ in range(ATTEMPTS):
        avoidable, sources = _avoidable(program, made_by, opaque)
        if not sources:
            return program
        with (rewriter := Rewriter(program, made_by, avoidable, sources)):
            result = rewriter.run(margin)
        if not rewriter.opaque:
            break
        opaque |= rewriter.opaque  # what feeds these has to be built, but the rest may still gain
    return result


def _factored_operands(equation: Equation) -> Sequence[Atom]:
    """The operands that the equation can take in factored form."""
    primitive, inputs, outputs, params, _ = equation
    if primitive in _ARITHMETIC:
        return inputs
    if primitive in _MOVES:
        return inputs if set(params.get("step", ())) <= {1} else ()
    if primitive is p.select:
        return inputs[1:]
    if primitive is p.convert:  # narrowing is a rounding that the user asked for
        before, after = inputs[0].type.dtype, outputs[0].type.dtype
        return inputs if is_float(after) and after.itemsize > before.itemsize else ()
    if primitive is p.div or (primitive is p.scatter and params["op"] == "add"):
        return [] if inputs[0] in inputs[1:] else inputs[:1]
    return ()


def _avoidable(
    program: Program, made_by: dict[Var, Equation], opaque: set[Var]
) -> tuple[set[Var], set[Var]]:
    """The float arrays that only reductions depend on, by sums and products; and the sources."""
    needed, avoidable, sources = set(program.outputs), set(), set()
    for equation in reversed(program.equations):
        primitive, inputs, outputs, _, _ = equation
        operands = _factored_operands(equation) if opaque.isdisjoint(outputs) else ()
        if operands and (outputs[0] not in needed or primitive in _REDUCTIONS):
            (out,) = outputs
            if not is_float(out.type.dtype) or any(0 in a.type.shape for a in (out, *operands)):
                operands = ()
            elif primitive is p.select and _core(inputs[0], made_by)[0] is inputs[0]:
                operands = ()  # a mask of the full size has no factors
            elif out not in needed:
                avoidable.add(out)
                if _is_source(equation, made_by):
                    sources.add(out)
                    operands = ()
            needed.update(a for a in inputs if a not in operands)
        else:
            needed.update(inputs)
    return avoidable, sources


def _core(atom: Atom, made_by: dict[Var, Equation]) -> tuple[Atom, Sequence[int]]:
    """What the atom is a broadcast of, and along which of its axes that lies."""
    equation = made_by.get(atom)  # type: ignore[arg-type]
    if equation and equation.primitive is p.broadcast:
        return equation.inputs[0], equation.params["axes"]
    return atom, range(len(atom.type.shape))


def _is_source(equation: Equation, made_by: dict[Var, Equation]) -> bool:
    if equation.primitive not in (p.dot, p.mul, p.scatter, p.pad):
        return False
    stored = sum(elements(_core(atom, made_by)[0].type) for atom in equation.inputs)
    return elements(equation.outputs[0].type) > stored * (4 if equation.primitive is p.pad else 1)


class Region:
    """Sources that meet, with what follows from them. Regions merge as in union-find."""

    def __init__(self) -> None:
        self.parent, self.old_cost, self.new_cost, self.failed = self, 0, 0, False

    def root(self) -> Region:
        region = self
        while region.parent is not region:
            region.parent = region.parent.parent
            region = region.parent
        return region

    def absorb(self, other: Region) -> None:
        if (other := other.root()) is not self:
            other.parent, self.failed = self, self.failed or other.failed
            self.old_cost += other.old_cost
            self.new_cost += other.new_cost


class Rewriter(StageTrace):
    """Writes the new equations among the old; in the end, those of the loser are dead code."""

    def __init__(
        self,
        program: Program,
        made_by: dict[Var, Equation],
        avoidable: set[Var],
        sources: set[Var],
    ) -> None:
        super().__init__("reorder")
        self.program, self.made_by = program, made_by
        self.avoidable, self.sources = avoidable, sources
        self.builder = Builder()
        self.uses = Counter(a for equation in program.equations for a in equation.inputs)
        self.budget = TERMS_PER_EQUATION * len(program.equations)
        self.tracers: dict[Var, StageTracer] = {}
        self.forms: dict[Atom, Factored] = {}
        self.unsettled: set[Atom] = set()
        self.regions: dict[Atom, Region] = {}
        self.unscaled: dict[Atom, Atom] = {}  # what an atom is a positive multiple of
        self.nonnegative: set[Atom] = set()
        self.opaque: set[Var] = set()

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
        candidates: list[tuple[Region, int, Atom]] = []
        for equation in self.program.equations:
            self.note_sign(equation)
            met = [self.regions[a] for a in equation.inputs if a in self.regions]
            if met or not self.sources.isdisjoint(equation.outputs):
                region = met[0].root() if met else Region()
                for other in met:
                    region.absorb(other)
                start, self.builder.line = len(written), equation.line
                if result := self.visit(equation, region):
                    candidates.append((region, len(written), result))
                region.old_cost += equation_cost(equation)
                region.new_cost += sum(map(equation_cost, written[start:]))
                region.failed |= region.new_cost > 2 * margin * region.old_cost  # too far behind
            written.append(equation)
        changed = False
        for region, place, result in candidates:
            region = region.root()
            if not region.failed and region.new_cost < margin * region.old_cost:
                params, changed = {"shape": result.type.shape}, True
                written[place] = written[place]._replace(
                    primitive=p.reshape, inputs=[result], params=params
                )
        if not changed:
            return self.program
        return Program(self.program.inputs, written, self.program.outputs).pruned()

    def visit(self, equation: Equation, region: Region) -> Atom | None:
        """Carries the factored form through an equation. A reduction gives a new result for it."""
        (out,) = equation.outputs
        region.failed |= self.budget < 0
        if region.failed:
            return None
        largest = max(elements(atom.type) for atom in equation.inputs)
        shrinks = equation.primitive in _REDUCTIONS and 2 * elements(out.type) <= largest
        try:
            form = self.factored(equation)
            if out in self.avoidable and not shrinks:
                self.forms[out], self.regions[out] = form, region
                return None
            result = f.build(f.settled(form), out.type)
            if out in self.nonnegative:  # a sum of squares, multiplied out, can round below zero
                result = p.maximum(result, p.like(result, 0))
            return self.atom(result)
        except (Opaque, Specialize):
            region.failed = True
            if region.new_cost <= region.old_cost:  # else another attempt is not worth its time
                self.opaque.add(out)
            return None

    def dense(self, atom: Atom, change: Any = lambda x: x) -> t.Term:
        core, axes = _core(atom, self.made_by)
        return t.dense(change(self.value(core)), atom.type.shape, axes)

    def form(self, atom: Atom, to_add: bool = False) -> Factored:
        """The atom's form. With `to_add` it is the caller's to change, and may not be settled."""
        if atom not in self.forms:
            zero = self.constant(atom) == 0
            return f.whole(atom.type.shape, *([] if zero else [self.dense(atom)]))
        if atom in self.unsettled:
            if to_add and self.uses[atom] == 1:
                return self.forms[atom]
            self.forms[atom] = f.settled(self.forms[atom])
            self.unsettled.remove(atom)
        form = self.forms[atom]
        return form._replace(pieces=list(form.pieces)) if to_add else form

    def charge(self, form: Factored) -> Factored:
        self.budget -= sum(len(term.factors) for piece in form.pieces for term in piece.terms) // 4
        self.budget -= sum(len(piece.terms) for piece in form.pieces)
        return form

    def factored(self, equation: Equation) -> Factored:
        primitive, inputs, (out,), params, _ = equation
        shape, dtype = out.type.shape, out.type.dtype
        if primitive in (p.add, p.sub, p.scatter):
            x = self.summand(inputs[0])
            if primitive is p.scatter:
                y = f.whole(shape, self.scattered(inputs[1], inputs[2], out))
            elif primitive is p.sub:
                y = self.charge(f.negate(self.form(inputs[1]), dtype))
            else:
                y = self.summand(inputs[1])
            self.unsettled.add(out)
            return f.add(x, y)
        forms = [self.form(atom) for atom in _factored_operands(equation)]
        if primitive in _MOVES:
            form = _MOVES[primitive](*forms, **params)
        elif primitive is p.convert:
            form = forms[0]
        elif primitive is p.neg:
            form = f.negate(forms[0], dtype)
        elif primitive is p.div:
            wide = accumulator(dtype)
            inverse = self.dense(
                inputs[1], lambda x: p.div(p.full(x.shape, 1, wide), p.as_dtype(x, wide))
            )
            form = f.product(forms[0], f.whole(shape, inverse))
        elif primitive is p.select:
            masks = self.dense(inputs[0]), self.dense(inputs[0], p.not_)
            form = f.select(*masks, forms[0], forms[1], dtype)
        elif primitive is p.mul and inputs[0] is inputs[1]:
            form = f.square(forms[0], dtype)
        else:
            form = f.product(forms[0], forms[1], params.get("labels"))
        if out in self.sources:
            form = form.mapped(shape, form.axis, lambda term: term._replace(bare=True))
        return self.charge(form)

    def summand(self, atom: Atom) -> Factored:
        taken = atom in self.unsettled and self.uses[atom] == 1
        form = self.form(atom, to_add=True)
        return form if taken else self.charge(form)

    def scattered(self, index: Atom, updates: Atom, out: Var) -> t.Term:
        axis, rank = len(index.type.shape) - 1, len(out.type.shape)
        labels = (*range(axis), rank, axis), (*range(axis), rank, *range(axis + 1, rank))
        hot = t.one_hot(self.value(index), out.type.shape[axis])
        term = t.product(hot, self.dense(updates), (*labels, tuple(range(rank))))
        return term._replace(bare=True)

    def constant(self, atom: Atom) -> float | None:
        core, _ = _core(atom, self.made_by)
        return float(core.value) if isinstance(core, Literal) and not core.type.shape else None

    def note_sign(self, equation: Equation) -> None:
        """Finds the sums of squares."""
        primitive, inputs, outputs, params, _ = equation
        if not _factored_operands(equation) or not is_float(outputs[0].type.dtype):
            return
        (out,), roots = outputs, [self.unscaled.get(atom, atom) for atom in inputs]
        constants = [self.constant(atom) for atom in inputs]
        signs = [
            a in self.nonnegative or (c is not None and c >= 0) for a, c in zip(inputs, constants)
        ]
        if primitive in (p.mul, p.div):
            for kept, number in [(0, constants[1]), (1, constants[0])][: 1 + (primitive is p.mul)]:
                if number is not None and number > 0:
                    self.unscaled[out] = roots[kept]
        left, right, _ = params.get("labels", ((), (), ()))
        square = primitive in (p.mul, p.dot) and roots[0] is roots[1] and left == right
        if square or (primitive not in (p.sub, p.neg) and all(signs[primitive is p.select :])):
            self.nonnegative.add(out)
