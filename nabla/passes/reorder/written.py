"""Keeps the equations that a rewrite replaces, so that a fallback can run them after all."""

from ... import primitives as p
from ...ir import Atom, Equation, Program, Shape, Var
from ...primitives.rules import replaced
from ..builder import Builder
from .terms import Term

MOST_STEPS = 6  # that a slice is moved back over


class Written(Builder):
    """`zeroed` is that of `Forms`, which the equations made here join."""

    def __init__(self, zeroed: dict[Atom, list[Term]]) -> None:
        super().__init__()
        self.zeroed = zeroed
        self.order: dict[Atom, int] = {}

    def keep(self, equation: Equation) -> None:
        first, (out,), params = len(self.equations), equation.outputs, equation.params
        if equation.primitive is p.slice:
            part = self.sliced(equation.inputs[0], params["start"], params["shape"], MOST_STEPS)
            equation = Equation(p.reshape, [part], [out], {"shape": out.type.shape})
        self.equations.append(equation)
        self.source[out] = equation
        self.order.update((e.outputs[0], n) for n, e in enumerate(self.equations[first:], first))

    def sliced(self, x: Atom, start: Shape, shape: Shape, steps: int) -> Atom:
        """(concatenate(a, b) / n)[:len(a)] is a / n, so one layer's fallback builds no other's."""
        if x.type.shape == shape:
            return x
        if steps and (made := self.source.get(x)):
            primitive, inputs, _, params, _ = made
            if primitive.elementwise:
                parts = [self.sliced(a, start, shape, steps - 1) for a in inputs]
                (result,) = self.write(primitive, parts, params)
                self.zeroed[result] = self.zeroed.get(x, [])
                return result
            if primitive is p.broadcast:
                window = [tuple(sizes[a] for a in params["axes"]) for sizes in (start, shape)]
                core = self.sliced(inputs[0], window[0], window[1], steps - 1)
                return self.write(primitive, [core], params | {"shape": shape})[0]
            if primitive is p.concatenate:  # a factored form has int sizes along this axis
                axis = params["axis"]
                offset = start[axis]
                for a in inputs:
                    if 0 <= offset <= a.type.shape[axis] - shape[axis]:
                        return self.sliced(a, replaced(start, axis, offset), shape, steps - 1)
                    offset -= a.type.shape[axis]
        params = {"start": start, "shape": shape, "step": (1,) * len(shape)}
        return self.write(p.slice, [x], params)[0]

    def program(self, reduction: Equation) -> Program:
        """The reduction, after the equations that lead to it from arrays that are built."""
        seen: dict[Atom, None] = {}
        waiting = list(reduction.inputs)
        while waiting:
            if (atom := waiting.pop()) not in seen:
                seen[atom] = None
                waiting += self.source[atom].inputs if atom in self.source else ()
        made = sorted((a for a in seen if a in self.source), key=self.order.__getitem__)
        inputs = [a for a in seen if type(a) is Var and a not in self.source]
        return Program(inputs, [*(self.source[a] for a in made), reduction], reduction.outputs)
