"""Respells equations that treat each row on its own, but do not show it, so that they can be cut.

logits[arange(n), targets]   a gather from the flattened array becomes one from each row
reshape(iota(n * m))         which numbers random draws, becomes m * row + column
xor(*threefry(...))          becomes one equation with one result
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import primitives as p
from ...interpreters.eval import eval_program
from ...ir import Atom, Equation, Program, Raw
from ..simplify import simplify
from .cuts import Graph, is_cheap, size_in_bytes
from .loop import inlined


class _Rows(Graph):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.program = program

    def operands(self, atom: Atom, primitive: Any) -> Sequence[Atom]:
        made = self.maker.get(atom)
        return made.inputs if made and made.primitive is primitive else ()

    def constant(self, atom: Atom) -> Raw:
        """Its value, or None unless it is plain arithmetic on constants."""
        part = self.program.pruned([atom], effects=False)
        read = {atom, *(a for e in part.equations for a in e.inputs)}
        is_dynamic = any(type(n) is not int for a in read for n in a.type.shape)
        is_plain = all(is_cheap(e) or e.primitive is p.iota for e in part.equations)
        if is_dynamic or not is_plain or not read.isdisjoint(part.inputs):
            return None
        return eval_program(Program([], part.equations, [atom]), [])[0]

    def column(self, index: Atom, width: int) -> Atom | None:
        """The c in an index that is `width * arange(n) + c`, where c was clamped into a row."""
        (flat,) = self.operands(index, p.reshape) or [index]
        starts, column = self.operands(flat, p.add) or (None, None)
        if starts and column and (floor := self.operands(column, p.maximum)):
            if ceiling := self.operands(floor[0], p.minimum):
                found = [self.constant(a) for a in (starts, floor[1], ceiling[1])]
                wanted = width * np.arange(index.type.size).reshape(flat.type.shape), 0, width - 1
                if all(x is not None and (x == y).all() for x, y in zip(found, wanted)):
                    return column
        return None

    def indexed(self, equation: Equation) -> list[Equation] | None:
        primitive: Any
        primitive, (table, index, *updates), (out,), params, _ = equation
        sizes = table.type.shape + index.type.shape
        if len(sizes) != 2 or not all(type(n) is int and n for n in sizes) or sizes[0] % sizes[1]:
            return None
        n, width = sizes[1], sizes[0] // sizes[1]

        def by_row(*xs: Raw) -> list[Raw]:
            xs = tuple(p.reshape(x, shape=(n, x.type.size // n)) for x in xs)
            return [p.reshape(primitive(*xs, **params), shape=out.type.shape)]

        column = self.column(index, width)
        return inlined(by_row, [table, column, *updates], [out], equation.line) if column else None

    def respelled(self, equation: Equation) -> list[Equation] | None:
        primitive, inputs, outputs, _, line = equation
        if primitive in (p.gather, p.scatter):
            return self.indexed(equation)
        made = self.maker.get(inputs[0])
        if (
            primitive is p.xor
            and made
            and made.primitive is p.threefry
            and {*made.outputs} == {*inputs}
        ):
            return [Equation(p.random_word, made.inputs, outputs, {}, line)]
        if primitive is p.reshape and made and made.primitive is p.iota:
            return inlined(lambda: [_numbered(outputs[0].type.shape)], [], outputs, line)
        return None


def _numbered(shape: Any) -> Raw:
    *rows, width = shape
    row = p.reshape(p.iota(size=math.prod(rows)), shape=tuple(rows))
    starts = p.mul(row, p.broadcast(p.size_value(width), shape=row.shape, axes=()))
    columns = p.broadcast(p.iota(size=width), shape=shape, axes=(len(rows),))
    return p.add(p.leading(starts, shape), columns)


def by_rows(program: Program, least_bytes: int) -> Program:
    """The Program itself if no equation on an array of that size needs it."""
    graph, equations, is_changed = _Rows(program), [], False
    for equation in program.equations:
        is_large = size_in_bytes(equation.inputs[:1]) >= least_bytes
        new = graph.respelled(equation) if is_large else None
        equations += new or [equation]
        is_changed |= bool(new)
    return simplify(Program(program.inputs, equations, program.outputs)) if is_changed else program
