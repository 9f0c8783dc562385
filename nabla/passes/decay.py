"""Lets a decaying average reach zero.

A unit that has stopped learning leaves Adam `m = 0.9 * m + 0`. After 800 steps that is subnormal,
and it stays so for ever, since 0.9 times the fourth smallest float rounds back to itself. An Intel
processor takes a hundred times as long over such a number, so a long run ends up several times
slower. XLA treats every subnormal as zero; here only the old value in such a sum is, which changes
the sum by less than the smallest normal float.
"""

from __future__ import annotations

import numpy as np

from .. import primitives as p
from ..ir import Atom, Equation, Literal, Program
from .builder import Builder

_DTYPES = np.dtype("float32"), np.dtype("float64")


def _flushed(builder: Builder, x: Atom) -> Atom:
    def filled(value: float) -> Atom:
        scalar, shape = Literal(np.array(value, x.type.dtype)), x.type.shape
        return builder.write(p.broadcast, [scalar], {"shape": shape, "axes": ()})[0]

    (size,) = builder.write(p.abs, [x], {})
    (is_subnormal,) = builder.write(p.lt, [size, filled(np.finfo(x.type.dtype).tiny)], {})
    return builder.write(p.select, [is_subnormal, filled(0), x], {})[0]


def flush_decayed(program: Program) -> Program:
    """Applies to `c * x + y`, where x is an input, and c a constant between 1/2 and 1."""
    states = {v for v in program.inputs if v.type.dtype in _DTYPES and v.type.shape}
    rates: set[Atom] = set()
    read_otherwise: set[Atom] = set(program.outputs)
    for primitive, inputs, outputs, _, _ in program.equations:
        if primitive is p.broadcast and type(c := inputs[0]) is Literal and not c.type.shape:
            if c.type.dtype in _DTYPES and 0.5 < c.value < 1:
                rates.update(outputs)
        if primitive is not p.add:
            read_otherwise.update(inputs)

    def decays(equation: Equation) -> bool:
        is_term = equation.primitive is p.mul and equation.outputs[0] not in read_otherwise
        has_rate = not rates.isdisjoint(equation.inputs)
        return is_term and has_rate and not states.isdisjoint(equation.inputs)

    builder = Builder()
    for equation in program.equations:
        if decays(equation):
            builder.line = equation.line
            operands = [_flushed(builder, x) if x in states else x for x in equation.inputs]
            equation = equation._replace(inputs=operands)
        builder.equations.append(equation.map_programs(flush_decayed))
    if len(builder.equations) == len(program.equations) and all(
        new is old for new, old in zip(builder.equations, program.equations)
    ):
        return program
    return Program(program.inputs, builder.equations, program.outputs)
