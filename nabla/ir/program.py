"""A Program: typed equations in single-assignment form. It captures nothing and never changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .effects import Effect, Local
from .primitive import Labels, Primitive
from .printer import format_program
from .types import ArrayType, Raw, type_of


class Var:
    __slots__ = ("type",)

    def __init__(self, type: ArrayType) -> None:
        self.type = type


class Literal:
    """A constant: a scalar, unless a rule made an array while it rewrote a sub-Program."""

    __slots__ = ("type", "value")

    def __init__(self, value: Raw) -> None:
        self.value, self.type = value, type_of(value)


Atom = Var | Literal


class Line(NamedTuple):
    """The user's line behind an equation, which computes its value or its derivative."""

    file: str
    number: int
    derivative: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Equation(NamedTuple):
    primitive: Primitive
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    params: dict[str, Any]
    line: Line | None = None

    @property
    def effects(self) -> frozenset[Effect]:
        if self.primitive.effect:
            return frozenset([self.primitive.effect(**self.params)])
        if not self.primitive.multiple_results:
            return frozenset()
        return frozenset().union(*(program.effects for program in sub_programs(self.params)))

    @property
    def labels(self) -> Labels:
        shapes = [atom.type.shape for atom in (*self.inputs, *self.outputs)]
        return self.primitive.label(shapes, self.params)

    def map_programs(self, change: Callable[[Program], Program]) -> Equation:
        """With `change` applied to each sub-Program; the same object if that changes none.

        A callee's Program is left as it is, since the callee is also the means to run it.
        """
        if not self.primitive.multiple_results:
            return self
        changed: dict[str, Any] = {}
        for key, value in self.params.items():
            if isinstance(value, Program):
                changed[key] = change(value)
            elif type(value) is tuple and _programs_in(value):
                changed[key] = tuple(map(change, value))
        if all(new == self.params[key] for key, new in changed.items()):
            return self
        return self._replace(params=self.params | changed)


def _programs_in(parameter: Any) -> list[Program]:
    """It may be a Program, a tuple of them, or a callee that holds one."""
    items = parameter if type(parameter) is tuple else [getattr(parameter, "program", parameter)]
    return [item for item in items if isinstance(item, Program)]


def sub_programs(params: dict[str, Any]) -> Iterator[Program]:
    for value in params.values():
        yield from _programs_in(value)


def _silenced(equation: Equation) -> Equation:
    """Without the prints inside it, for a loop or a call that is run again for its results."""
    if Local.PRINT not in equation.effects:
        return equation

    def quiet(program: Program) -> Program:
        kept = [e for e in program.equations if e.outputs or e.effects != {Local.PRINT}]
        return Program(program.inputs, [_silenced(e) for e in kept], program.outputs)

    if callee := equation.params.get("callee"):
        silent = callee.sibling(quiet(callee.program))
        return equation._replace(params=equation.params | {"callee": silent})
    return equation.map_programs(quiet)


class Program:
    def __init__(
        self, inputs: Sequence[Var], equations: Sequence[Equation], outputs: Sequence[Atom]
    ) -> None:
        self.inputs, self.equations, self.outputs = list(inputs), list(equations), list(outputs)

    @property
    def in_types(self) -> list[ArrayType]:
        return [v.type for v in self.inputs]

    @property
    def out_types(self) -> list[ArrayType]:
        return [v.type for v in self.outputs]

    @cached_property
    def effects(self) -> frozenset[Effect]:
        return frozenset().union(*(equation.effects for equation in self.equations))

    @cached_property
    def maskings(self) -> frozenset[str | None]:
        return frozenset(equation.primitive.masking for equation in self.walk())

    @cached_property
    def last_uses(self) -> list[list[Var]]:
        """For each equation, the variables that nothing reads after it."""
        seen: set[Atom] = set(self.outputs)
        dying: list[list[Var]] = []
        for equation in reversed(self.equations):
            atoms = dict.fromkeys((*equation.inputs, *equation.outputs))
            dying.append([v for v in atoms if isinstance(v, Var) and v not in seen])
            seen.update(atoms)
        return dying[::-1]

    def pruned(self, outputs: Sequence[Atom] | None = None, effects: bool = True) -> Program:
        """Only the equations that these outputs, and by default the effects, depend on."""
        outputs = self.outputs if outputs is None else outputs
        live, kept = set(outputs), []
        for equation in reversed(self.equations):
            if not live.isdisjoint(equation.outputs) or (effects and equation.effects):
                kept.append(equation if effects else _silenced(equation))
                live.update(equation.inputs)
        return Program(self.inputs, kept[::-1], outputs)

    def map_equations(self, change: Callable[[Equation], Equation]) -> Program:
        """With each equation replaced; the same object if `change` gives every one back."""
        equations = [change(equation) for equation in self.equations]
        if all(new is old for new, old in zip(equations, self.equations)):
            return self
        return Program(self.inputs, equations, self.outputs)

    def walk(self) -> Iterator[Equation]:
        """Every equation, those of sub-Programs included."""
        for equation in self.equations:
            yield equation
            for program in sub_programs(equation.params):
                yield from program.walk()

    def __repr__(self) -> str:
        return format_program(self, _programs_in)
