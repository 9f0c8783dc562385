"""Partial evaluation: computes what is known now, and records what depends on unknowns.

With the primals known and the tangents unknown, it turns a JVP into a linear Program.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..ir import Program, Raw, is_inexact, type_of
from .core import Op
from .eval import eval_program
from .flags import Flags, chosen, merge, others, union
from .jvp import jvp
from .stage import FlatFunction, Recorder, stage_closed


class PartialTrace(Recorder):
    """Unlike staging, it sees only the primitives that have one of its tracers as an operand."""

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        if primitive.partial_eval:
            return primitive.partial_eval(self, args, **params)
        return self.record(primitive, args, params)


class Linearized(NamedTuple):
    outs: list[Raw]
    program: Program  # (residuals, a tangent for each primal) -> the nonzero tangents of `outs`
    residuals: list[Raw]
    nonzero: list[bool]
    primals: Sequence[Raw] = ()


def linearize(fun: FlatFunction, primals: Sequence[Raw], name: str = "linearize") -> Linearized:
    with PartialTrace(name) as trace:
        unknowns = [trace.new_input(type_of(x)) for x in primals]
        tangents = [t if is_inexact(t.dtype) else None for t in unknowns]
        outs, douts = jvp(fun, primals, tangents, name)
        # A tangent that is known without the input tangents is a linear function of nothing.
        nonzero = [trace.owns(t) for t in douts]
        program, residuals = trace.finish(chosen(nonzero, douts))
    return Linearized(outs, program, residuals, nonzero, primals)


class Split(NamedTuple):
    """A Program in two halves.

    `known` maps the known inputs to the known outputs and then the computed residuals. `unknown`
    maps the forwarded known inputs, the computed residuals and the unknown inputs to the rest.
    """

    known: Program
    unknown: Program
    out_unknown: list[bool]
    forwarded: list[int]  # positions among the known inputs


def split_program(program: Program, unknown: Flags, force: Flags = ()) -> Split:
    """Outputs flagged in `force` come from the unknown half even if they are known."""
    out_unknown = [*force, *[False] * (len(program.outputs) - len(force))]
    halves: list[Program] = []
    forwarded: list[int] = []

    def known_half(*known: Raw) -> list[Raw]:
        with PartialTrace("a rule") as trace:
            unknowns = map(trace.new_input, chosen(unknown, program.in_types))
            outs = eval_program(program, merge(unknown, unknowns, known))
            out_unknown[:] = union(out_unknown, [trace.owns(x) for x in outs])
            rest, residuals = trace.finish(chosen(out_unknown, outs))
        rest = rest.pruned()
        used = set(rest.outputs).union(*(equation.inputs for equation in rest.equations))
        position = {id(x): i for i, x in enumerate(known)}
        saved = [(v, x) for v, x in zip(rest.inputs, residuals) if v in used]
        saved.sort(key=lambda pair: id(pair[1]) not in position)
        forwarded.extend(position[id(x)] for _, x in saved if id(x) in position)
        inputs = [v for v, _ in saved] + trace.inputs
        halves.append(Program(inputs, rest.equations, rest.outputs))
        return others(out_unknown, outs) + [x for _, x in saved[len(forwarded) :]]

    known = stage_closed(known_half, others(unknown, program.in_types))
    return Split(known, halves[0], out_unknown, forwarded)
