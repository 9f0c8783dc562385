"""What each variable of a Program is in factored form, as far as the rewrite has come."""

from collections import Counter
from collections.abc import Callable, Sequence

from ... import primitives as p
from ...ir import Atom, Literal, Program, Raw
from . import factored as f
from . import terms as t
from .factored import Factored

TERMS_PER_EQUATION = 32  # a bound on the work, which keeps it linear in the Program's length


class Broadcasts:
    """Sees through a Program's broadcasts, which take no memory and so are factored already."""

    def __init__(self, program: Program) -> None:
        self._made: dict[Atom, tuple[Atom, Sequence[int]]] = {
            e.outputs[0]: (e.inputs[0], e.params["axes"])
            for e in program.equations
            if e.primitive is p.broadcast
        }

    def core(self, atom: Atom) -> tuple[Atom, Sequence[int]]:
        """What the atom is a broadcast of, and along which of its axes that lies."""
        return self._made.get(atom) or (atom, range(len(atom.type.shape)))

    def constant(self, atom: Atom) -> float | None:
        """The number that fills the atom, if that is known."""
        core, _ = self.core(atom)
        return float(core.value) if isinstance(core, Literal) and not core.type.shape else None


class Forms(Broadcasts):
    """`value` gives the raw value of an atom, for use as a factor.

    Settling a sum takes time in proportion to its length. So in a chain a + b + c + ..., as from a
    weight that is used at every step, the partial sums stay `unsettled` and are extended in place.
    """

    def __init__(self, program: Program, value: Callable[[Atom], Raw]) -> None:
        super().__init__(program)
        self.value = value
        self.known: dict[Atom, Factored] = {}
        self.unsettled: set[Atom] = set()
        self.zeroed: dict[Atom, list[t.Term]] = {}  # what its equation multiplies by absent terms
        self.uses = Counter(a for equation in program.equations for a in equation.inputs)
        self.budget = TERMS_PER_EQUATION * len(program.equations)

    def dense(self, atom: Atom, change: Callable[[Raw], Raw] = lambda x: x) -> t.Term:
        """An array that is built, as a term of one factor. `change` must be elementwise."""
        core, axes = self.core(atom)
        return t.dense(change(self.value(core)), atom.type.shape, axes)

    def of(self, atom: Atom) -> Factored:
        """The atom's form, settled."""
        if atom not in self.known:
            terms = [] if self.constant(atom) == 0 else [self.dense(atom)]
            return f.whole(atom.type.shape, *terms)
        if atom in self.unsettled:
            self.known[atom] = f.settled(self.known[atom])
            self.unsettled.remove(atom)
        return self.known[atom]

    def summand(self, atom: Atom) -> Factored:
        """The atom's form, for `factored.add` to change: a copy, unless nothing else reads it."""
        if atom in self.unsettled and self.uses[atom] == 1:
            return self.known[atom]
        form = self.of(atom)
        return self.charge(form._replace(pieces=list(form.pieces)))

    def charge(self, form: Factored) -> Factored:
        """Takes the work of making a form from the budget."""
        terms = form.terms
        self.budget -= len(terms) + sum(len(term.factors) for term in terms) // 4
        return form
