"""How an equation is computed from parts of its operands, and which equations are cut together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ... import primitives as p
from ...interpreters.core import state
from ...ir import ArrayType, Atom, Dim, Equation, Literal, Program, Raw, Size, Var
from ...primitives.rules import replaced

Part = tuple[Atom, int | None]  # an array, and the axis that it is cut along, if it is
RESULT = -1  # the position after an equation's operands


class Cut(NamedTuple):
    """The axis of each operand and of the result. A result without one reduces the parts."""

    equation: Equation
    operands: tuple[int | None, ...]
    result: int | None

    @property
    def out(self) -> Var:
        return self.equation.outputs[0]

    @property
    def reads(self) -> list[Part]:
        return [*zip(self.equation.inputs, self.operands)]

    @property
    def sizes(self) -> list[Any]:
        parts = [*self.reads, (self.out, self.result)]
        return [a.type.shape[axis] for a, axis in parts if axis is not None]


def cut_along(equation: Equation, position: int, axis: int) -> Cut | None:
    """The cut that follows from one axis of an operand, or of the result, if there is one."""
    primitive = equation.primitive
    if primitive.multiple_results or equation.effects or (primitive.elementwise and primitive.host):
        return None
    labels = equation.labels
    if (label := labels[position][axis]) is None:
        return None
    *operands, result = (names.index(label) if label in names else None for names in labels)
    cut = Cut(equation, tuple(operands), result)
    return cut if all(type(size) is int for size in cut.sizes) else None


def is_sum(cut: Cut) -> bool:
    """Whether the result is the sum of those of the parts."""
    return cut.result is None and cut.equation.primitive.sums


def on_part(cut: Cut, xs: Sequence[Raw], n: int, size: int) -> Raw:
    """Applies an equation to `size` of every `n` elements along its cut."""
    primitive: Any
    primitive, _, _, params, state.line = cut.equation
    if "shape" in params and (axis := cut.result) is not None:
        shape = params["shape"]
        params = params | {"shape": replaced(shape, axis, shape[axis] // n * size)}
    return primitive(*xs, **params)


class Values(dict[Part, Raw]):
    """The raw value of each part so far."""

    def __missing__(self, part: Part) -> Raw:
        assert type(literal := part[0]) is Literal
        return literal.value


def least(size: Size) -> int:
    """With each dynamic size as 1, so that no order of summing depends on a guess at one."""
    return size.evaluate(dict.fromkeys(size.symbols, 1)) if type(size) is Dim else size


def count(atom: Atom) -> int:
    return least(math.prod(atom.type.shape))


def size_in_bytes(atoms: Iterable[Atom]) -> int:
    return sum(count(a) * a.type.dtype.itemsize for a in atoms)


class Graph:
    """The equation that makes each variable, and those that read it."""

    def __init__(self, program: Program) -> None:
        self.maker: dict[Atom, Equation] = {v: e for e in program.equations for v in e.outputs}
        self.readers: dict[Atom, list[tuple[Equation, int]]] = defaultdict(list)
        for equation in program.equations:
            for position, a in enumerate(equation.inputs):
                self.readers[a].append((equation, position))

    def core(self, atom: Atom) -> tuple[Atom, Sequence[int]]:
        """What an array is a broadcast of, and on which of its axes that lies."""
        if (made := self.maker.get(atom)) and made.primitive is p.broadcast:
            return made.inputs[0], made.params["axes"]
        return atom, range(len(atom.type.shape))

    def spread(
        self,
        seed: Var,
        axis: int,
        pulls: Callable[[Atom], bool],
        follows: Callable[[Var], bool],
        is_shared: Callable[[Equation], bool],
    ) -> tuple[dict[Atom, Cut], set[Var]] | None:
        """The cuts that one axis leads to, by their results, and the results cut for all readers.

        It goes back to the operands that it `pulls`, and on through the results that it `follows`.
        What is pulled is followed too, unless it `is_shared`: then its other readers stay out.
        """
        cuts: dict[Atom, Cut] = {}
        followed: set[Var] = set()
        work = [(cut_along(self.maker[seed], RESULT, axis), True)]
        while work:
            cut, goes_on = work.pop()
            if cut is None:
                return None
            known = cuts.get(cut.out, cut)
            if (known.operands, known.result) != (cut.operands, cut.result):
                return None  # one equation would have to be cut in two ways
            if cut.out not in cuts:
                cuts[cut.out] = cut
                for a, along in cut.reads:
                    if along is not None and a in self.maker and pulls(a):
                        if earlier := cut_along(self.maker[a], RESULT, along):
                            work.append((earlier, not is_shared(earlier.equation)))
            if goes_on and cut.result is not None and cut.out not in followed and follows(cut.out):
                followed.add(cut.out)
                work += [(cut_along(e, i, cut.result), True) for e, i in self.readers[cut.out]]
        return cuts, followed


def is_cheap(equation: Equation) -> bool:
    return equation.primitive.elementwise or equation.primitive.view


def types_in(program: Program) -> list[ArrayType]:
    return [*program.in_types, *(v.type for e in program.equations for v in e.outputs)]
