"""Finds what follows a `dot` that its kernel can do as well, while the result is in cache.

That is `relu(x @ w + bias)`, `w - rate * (x.T @ dy)` and their kin, which round as they would
apart, and the `overlap_add`s of a transposed convolution.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nabla import primitives as p
from nabla.backends.max.cpu import formulas
from nabla.backends.max.cpu.views import Value
from nabla.ir import Atom, Equation, Literal, Primitive, Program


class Tail(NamedTuple):
    """`addend ± scale * z`, with one scale for every element, and then perhaps a ReLU."""

    addend: Value
    scale: Value
    subtracts: bool
    rectifies: bool

    def apply(self, z: Value) -> Value:
        if getattr(self.scale, "bits", None) != formulas.constant(1, z.dtype).bits:
            z = formulas.apply("mul", z.dtype, self.scale, z)
        z = formulas.apply("sub" if self.subtracts else "add", z.dtype, self.addend, z)
        zero = formulas.constant(0, z.dtype, z.shape)
        return formulas.apply("maximum", z.dtype, z, zero) if self.rectifies else z


def attached(program: Program) -> Program:
    """With each such `dot` standing for its whole chain, under the parameter `chain` or `tail`.

    A tail's addend and scale become the third and fourth operands.
    """
    readers: dict[Atom, list[Equation | None]] = defaultdict(list)
    for output in program.outputs:
        readers[output].append(None)
    for equation in program.equations:
        for atom in equation.inputs:
            readers[atom].append(equation)
    spreads: dict[Atom, Equation] = {
        e.outputs[0]: e for e in program.equations if e.primitive is p.broadcast
    }
    known: set[Atom] = set(program.inputs)  # computed so far, or as part of a chain
    later: set[Atom] = set()  # inside a chain, and so never computed
    equations: list[Equation] = []

    def is_ready(atom: Atom) -> bool:
        source = spreads[atom].inputs[0] if atom in spreads else atom
        return isinstance(source, Literal) or source in known

    def follow(chain: list[Equation], *primitives: Primitive) -> bool:
        """Extends the chain by the one reader of its result, if that is one of these."""
        reader, *others = readers[chain[-1].outputs[0]] or [None]
        if others or not reader or reader.primitive not in primitives:
            return False
        chain.append(reader)
        return True

    def other(chain: Sequence[Equation]) -> Atom:
        return next(a for a in chain[-1].inputs if a is not chain[-2].outputs[0])

    def with_tail(chain: list[Equation]) -> Equation | None:
        dot, (z,) = chain[0], chain[0].outputs
        scale: Atom = Literal(np.ones((), z.type.dtype))
        if follow(chain, p.mul):
            scale = other(chain)
            if scale not in spreads or spreads[scale].inputs[0].type.shape:
                return None
            scale = spreads[scale].inputs[0]
        if not follow(chain, p.add, p.sub):
            return None
        addend, subtracts = other(chain), chain[-1].primitive is p.sub
        if (subtracts and chain[-1].inputs[0] is not addend) or not all(
            map(is_ready, (addend, scale))
        ):
            return None
        tail = subtracts, follow(chain, p.relu)
        # It pays only if it spares a loop, and so if the result has to be in memory as it is.
        if not any(e is None or e.primitive is p.dot for e in readers[chain[-1].outputs[0]]):
            return None
        if addend not in known and addend in spreads:
            equations.append(spreads[addend])
            known.add(addend)
        return dot._replace(inputs=[*dot.inputs, addend, scale], params=dot.params | {"tail": tail})

    def with_chain(chain: list[Equation]) -> Equation | None:
        while follow(chain, p.overlap_add):
            pass
        if chain[1:]:
            return chain[0]._replace(params=chain[0].params | {"chain": chain[1:]})
        return with_tail(chain)

    for equation in program.equations:
        if equation.outputs and (equation.outputs[0] in known or equation.outputs[0] in later):
            continue
        if equation.primitive is p.dot and equation.outputs[0].type.dtype in (
            np.float32,
            np.float64,
        ):
            if fused := with_chain(chain := [equation]):
                later.update(link.outputs[0] for link in chain)
                equation = fused._replace(outputs=chain[-1].outputs)
        equations.append(equation)
        known.update(equation.outputs)
    return Program(program.inputs, equations, program.outputs)
