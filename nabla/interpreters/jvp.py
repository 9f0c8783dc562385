"""Forward mode: each value carries a tangent. A zero tangent is None, and costs nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import NotDifferentiableError
from ..ir import ArrayType, Program, Raw, is_inexact, type_of
from .basics import instantiate
from .core import Op, Trace, Tracer, state
from .eval import eval_program
from .flags import Flags, chosen, cut, merge, union
from .stage import FlatFunction, stage_closed


class JVPTracer(Tracer):
    __slots__ = ("primal", "tangent")

    def __init__(self, trace: JVPTrace, primal: Raw, tangent: Raw) -> None:
        self.trace, self.primal, self.tangent = trace, primal, tangent
        self.shape, self.dtype = primal.shape, primal.dtype

    @property
    def type(self) -> ArrayType:
        return type_of(self.primal)

    def concrete(self, use: str) -> Raw:
        return self.primal


def no_rule(primitive: Op) -> NotDifferentiableError:
    return NotDifferentiableError(
        f"{primitive} has no derivative; pass its operands through nb.stop_gradient"
    )


class JVPTrace(Trace):
    def pack(self, primal: Raw, tangent: Raw | None) -> Raw:
        if tangent is None or not is_inexact(primal.dtype):
            return primal
        return JVPTracer(self, primal, tangent)

    def unpack(self, values: Sequence[Raw]) -> tuple[list[Raw], list[Raw | None]]:
        primals: list[Raw] = []
        tangents: list[Raw | None] = []
        for x in values:
            mine = type(x) is JVPTracer and x.trace is self
            primals.append(x.primal if mine else x)
            tangents.append(x.tangent if mine else None)
        return primals, tangents

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        if primitive.jvp is None:
            raise no_rule(primitive)
        primals, tangents = self.unpack(args)
        if primitive.multiple_results:
            return list(map(self.pack, *primitive.jvp(primals, tangents, **params)))
        out = primitive(*primals, **params)
        if not is_inexact(out.dtype):
            return out
        outer, state.derivative = state.derivative, True
        try:
            tangent = primitive.jvp(out, primals, tangents, **params)
        finally:
            state.derivative = outer
        return out if tangent is None else JVPTracer(self, out, tangent)


def jvp(
    fun: FlatFunction, primals: Sequence[Raw], tangents: Sequence[Raw | None], name: str = "jvp"
) -> tuple[list[Raw], list[Raw | None]]:
    with JVPTrace(name) as trace:
        return trace.unpack(fun(*map(trace.pack, primals, tangents)))


def jvp_program(program: Program, nonzero: Flags, force: Flags = ()) -> tuple[Program, list[bool]]:
    """A Program from (primals, nonzero tangents) to the same, and which tangents it returns.

    Those flagged in `force` are returned even if they are zero.
    """
    returned = [*force, *[False] * (len(program.outputs) - len(force))]

    def with_tangents(*args: Raw) -> list[Raw]:
        primals, tangents = cut(args, len(nonzero))
        outs, douts = jvp(lambda *xs: eval_program(program, xs), primals, merge(nonzero, tangents))
        returned[:] = union(returned, [t is not None for t in douts])
        return outs + [
            instantiate(*pair) for pair in chosen(returned, zip(douts, program.out_types))
        ]

    types = program.in_types
    return stage_closed(with_tangents, types + chosen(nonzero, types)), returned
