"""Fits the Program of one block to a mesh.

It finds the mesh axes along which each value may vary, and with that knowledge settles every
`count_once`, drops the psums of replicated values, and refuses control flow that would part the
participants of a collective. Under MPI it also puts groups of ranks in the place of axis names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import primitives as p
from ..interpreters.core import state
from ..interpreters.flags import cut
from ..interpreters.lower import lower
from ..interpreters.stage import stage_closed
from ..ir import Equation, Primitive, Program, Raw
from ..ir.effects import Effect, axis_names
from ..passes.fuse_collectives import fuse_collectives
from ..primitives import collectives as c
from ..primitives.custom import LazyRule
from .mesh import DeviceMesh

Varying = frozenset[str]
Rewritten = tuple[dict[str, Any], list[Varying]]  # new parameters, and how each result varies


class Value(NamedTuple):
    raw: Raw
    varying: Varying = frozenset()


def _union(sets: Sequence[Varying]) -> Varying:
    return frozenset().union(*sets)


@dataclass(frozen=True)
class Resolver:
    mesh: DeviceMesh
    counts_once: bool

    def over(self, name: str) -> dict[str, Any]:
        """The parameters of a collective along one mesh axis."""
        over = self.mesh._group([name]) if self.mesh.is_distributed else name
        return {"over": over, "size": self.mesh.get_axis_size(name)}

    def replay(self, program: Program, args: Sequence[Value]) -> list[Value]:
        outer = state.line
        try:
            return lower(program, args, self._emit, lambda literal: Value(literal.value))
        finally:
            state.line = outer

    def fused(self, program: Program) -> Program:
        return fuse_collectives(program) if self.mesh.is_distributed else program

    def rewrite(self, program: Program, varying: Sequence[Varying]) -> tuple[Program, list]:
        """The resolved Program, and how each of its outputs varies."""
        outs: list[Value] = []

        def run(*xs: Raw) -> list[Raw]:
            outs.extend(self.replay(program, list(map(Value, xs, varying))))
            return [out.raw for out in outs]

        return self.fused(stage_closed(run, program.in_types)), [out.varying for out in outs]

    def collective_axes(self, effects: Iterable[Effect]) -> Varying:
        return axis_names(effects).intersection(self.mesh.axis_names)

    def require_together(self, what: str, decision: Varying, effects: Iterable[Effect]) -> None:
        if parted := decision & self.collective_axes(effects):
            raise ValueError(
                f"shard_map: the {what} at {state.line} holds a collective over {min(parted)!r}, "
                "but its condition may differ between those ranks, so some could wait forever. "
                "Move the collective out, or make the condition the same with psum or pmax."
            )

    def _emit(self, equation: Equation, args: list[Value]) -> list[Value]:
        primitive: Any
        primitive, _, _, params, state.line = equation
        xs, varying = [x.raw for x in args], [x.varying for x in args]
        if params.get("over") in self.mesh.axis_names:
            return self._collective(primitive, args, **params)
        if rule := _NESTED.get(primitive):
            changed, results = rule(self, varying, **params)
            return list(map(Value, primitive(*xs, **params | changed), results))
        if self.collective_axes(equation.effects):
            raise ValueError(f"shard_map: a collective inside {primitive} is not supported")
        out = primitive(*xs, **params)
        if primitive.separable:
            return list(map(Value, out, varying))
        return [Value(x, _union(varying)) for x in (out if primitive.multiple_results else [out])]

    def _collective(self, op: Any, args: list[Value], over: str, **params: Any) -> list:
        axis, size = frozenset([over]), self.mesh.get_axis_size(over)
        if op is c.count_once:
            x, *witnesses = args
            if not self.counts_once or any(over in w.varying for w in witnesses):
                return [x]
            if params["step"] == "share":
                return [Value(c.divided(x.raw, size), x.varying)]
            return self._collective(c.psum, [x], over)
        params |= self.over(over)
        if op is c.axis_index:
            return [Value(c.axis_index(**params)[0], axis)]
        results = []
        for x, varying in args:
            known = op is c.psum and over not in varying
            out = c.times(x, size) if known else op(x, **params)[0]
            results.append(Value(out, varying - axis if op.agrees else varying | axis))
        return results


def _loop(r: Resolver, body: Program, ins: list[Varying], carry: slice) -> tuple[Program, list]:
    """Rewrites a body until no carry varies along more axes than it did; this updates `ins`."""
    while True:
        new, outs = r.rewrite(body, ins)
        grown = [a | b for a, b in zip(ins[carry], outs)]
        if grown == ins[carry]:
            return new, grown + outs[len(grown) :]
        ins[carry] = grown


def _scan(
    r: Resolver, ins: list[Varying], body: Program, consts: int, carries: int, **_: Any
) -> Rewritten:
    body, outs = _loop(r, body, ins, slice(consts, consts + carries))
    return {"body": body}, outs


def _while(r: Resolver, ins: list[Varying], test: Program, body: Program, consts: int) -> Rewritten:
    while True:
        new_body, outs = _loop(r, body, ins, slice(consts, None))
        new_test, (decision,) = r.rewrite(test, ins)
        r.require_together("while_loop", decision, test.effects | body.effects)
        if all(decision <= own for own in outs):
            return {"test": new_test, "body": new_body}, outs
        ins[consts:] = [own | decision for own in outs]


def _cond(r: Resolver, ins: list[Varying], branches: Sequence[Program]) -> Rewritten:
    r.require_together("cond", ins[0], [e for branch in branches for e in branch.effects])
    new, outs = zip(*(r.rewrite(branch, ins[1:]) for branch in branches))
    return {"branches": new}, [_union([ins[0], *column]) for column in zip(*outs)]


def _call(r: Resolver, ins: list[Varying], callee: Any, **_: Any) -> Rewritten:
    key = r, tuple(ins)
    if key not in callee.derived:
        program, outs = r.rewrite(callee.program, ins)
        callee.derived[key] = {"callee": callee.sibling(program)}, outs
    return callee.derived[key]


def _checkpoint(r: Resolver, ins: list[Varying], body: Program, **_: Any) -> Rewritten:
    body, outs = r.rewrite(body, ins)
    return {"body": body}, outs


def _custom_jvp(
    r: Resolver, ins: list[Varying], body: Program, rule: LazyRule, consts: int
) -> Rewritten:
    body, outs = r.rewrite(body, ins)
    trace = lambda: r.rewrite(rule.traced, ins + ins[consts:])[0]
    return {"body": body, "rule": LazyRule(rule.name, (rule.key, r, tuple(ins)), trace)}, outs


def _custom_linear(
    r: Resolver, ins: list[Varying], backward: Program, residuals: int, **_: Any
) -> Rewritten:
    saved, cotangents = cut(backward.inputs, residuals)
    anything = frozenset(r.mesh.axis_names)
    new, _outs = r.rewrite(backward, ins[: len(saved)] + [anything] * len(cotangents))
    return {"backward": new}, [_union(ins) | r.collective_axes(backward.effects)] * len(cotangents)


_NESTED: dict[Primitive, Callable[..., Rewritten]] = {
    p.scan: _scan,
    p.while_: _while,
    p.cond: _cond,
    p.call: _call,
    p.checkpoint: _checkpoint,
    p.custom_jvp: _custom_jvp,
    p.custom_linear: _custom_linear,
}
