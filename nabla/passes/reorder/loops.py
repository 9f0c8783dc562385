"""Moves large products out of a `scan`, to where `reorder` can see their factors.

The gradient of a recurrent weight is a running sum, and that of stacked layers is a stack:

    for t in steps: g = g + x[t].T @ c[t]       g[i,j] = Σ_tb x[t,b,i] c[t,b,j]
    for l in layers: g[l] = x[l].T @ c[l]       g[l,i,j] = Σ_b x[l,b,i] c[l,b,j]

In both, the loop need only stack the factors. That pays if they are smaller than the product.
It also pays if all the stacks fit in the cache, since one product then replaces many small ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import primitives as p
from ...interpreters.batch import Axis, batch
from ...interpreters.core import state
from ...interpreters.eval import eval_program
from ...interpreters.flags import cut
from ...interpreters.stage import stage_closed
from ...ir import Atom, Equation, Literal, Program, Raw, Var, is_float
from ...primitives.scan import hoist
from ..cost import elements, estimate
from ..dead_code import remove_dead_code
from ..notes import listener, note
from ..simplify import simplify
from .forms import Broadcasts
from .reasons import CHUNKS

CACHED_BYTES = 1 << 24  # of the stacks that a loop may take for speed alone
CALL_ROOM = 256  # elements that can be stacked in the time that a step takes to start a kernel
# What the factors may take, as a multiple of the result, which may have to be built after all.
ROOM = 1 / 2
SUM_ROOM = 3.0  # a running sum of products held the old total, the step's term and the new total
MOST_STEPS = 200  # in one tail


class _Loop:
    """A result's *tail* is the products that it is linear in, and the equations in between."""

    def __init__(self, scan: Equation) -> None:
        self.scan, self.body, self.length = scan, scan.params["body"], scan.params["length"]
        self.fixed, self.carries, self.sliced = cut(
            self.body.inputs, scan.params["consts"], scan.params["carries"]
        )
        self.made = {v: e for e in self.body.equations for v in e.outputs}
        self.uses = Counter(a for e in self.body.equations for a in e.inputs)
        self.uses.update(self.body.outputs)
        self.before, _ = hoist(self.body, len(self.fixed))
        self.steady = set(self.before.outputs)

    def is_steady(self, atom: Atom) -> bool:
        return type(atom) is Literal or atom in self.steady

    def summands(self, equation: Equation) -> list[Atom] | None:
        """The operands whose sums over the steps give that of the result. The rest are factors."""
        primitive, inputs, outputs, params, _ = equation
        if primitive.sums:
            return []
        if primitive is p.scatter and params["op"] == "add":
            return [inputs[0]]
        for scale in primitive.scales:
            if self.is_steady(inputs[scale]):
                return [*inputs[:scale], *inputs[scale + 1 :]]
        widens = primitive is p.convert and _is_narrower(inputs[0], outputs[0].type.dtype)
        # One that sums overlapping parts would need its larger operand built for all steps.
        passes = primitive.linear and (primitive.moves or primitive.elementwise)
        return list(inputs) if widens or passes else None

    def tail(self, result: Atom, carry: Var | None) -> list[Equation] | None:
        """Last equation first. A carry must be in it just once, and only be added to."""
        found: list[Equation] = []
        # An atom `is_plain` if it reaches the result by additions alone, with no factor or sign.
        waiting, is_added = [(result, True)], carry is None
        while waiting and len(found) < MOST_STEPS:
            atom, is_plain = waiting.pop()
            if self.is_steady(atom):
                continue
            if self.uses[atom] != 1 or not is_float(atom.type.dtype):
                return None
            if atom is carry and is_plain:
                is_added = True
                continue
            if atom not in self.made or (summands := self.summands(self.made[atom])) is None:
                return None
            found.append(equation := self.made[atom])
            keeps = 1 if equation.primitive is p.scatter else equation.primitive.addends
            waiting += [(a, is_plain and i < keeps) for i, a in enumerate(summands)]
        return found if is_added and not waiting and any(self.factors(found)) else None

    def factors(self, tail: list[Equation]) -> Iterator[Atom]:
        for equation in tail:
            if equation.primitive.sums or equation.primitive is p.scatter:
                yield from equation.inputs[-2:]  # all but the array that a scatter adds into

    def tails(self) -> dict[int, list[Equation]]:
        """Those that are worth moving, by the position of their result."""
        chosen, count, spare = {}, len(self.carries), float(CACHED_BYTES)
        stacked = {*self.sliced, *self.body.outputs[count:]}
        for i, result in enumerate(self.body.outputs):
            if tail := self.tail(result, self.carries[i] if i < count else None):
                # A wider sum takes wider copies of the factors.
                is_new = lambda a, to=result: a not in stacked or _is_narrower(a, to.type.dtype)
                added = sum(elements(a.type) for a in {*self.factors(tail)} if is_new(a))
                room = SUM_ROOM if i < count and any(e.primitive is p.dot for e in tail) else ROOM
                if i < count:  # a carry is stored once, but its factors for every step
                    room /= estimate(self.length)
                if added <= room * elements(result.type):
                    chosen[i] = tail
                elif i < count and (size := self.stack_bytes(tail, added)) <= spare:
                    chosen[i], spare = tail, spare - size
                    stacked.update(self.factors(tail))
                elif listener.on:
                    text = "It stays in its loop, since its factors for all steps are too large."
                    note(tail[-1], text, CHUNKS)
        return chosen

    def stack_bytes(self, tail: list[Equation], added: int) -> float:
        """For so many elements a step; infinite unless that is surely quicker than the tail."""
        total = tail[0].outputs[0].type
        saved = sum(elements(e.outputs[0].type) + CALL_ROOM for e in tail)
        is_static = all(isinstance(self.length * a.type.size, int) for a in self.factors(tail))
        return (
            added * self.length * total.dtype.itemsize if is_static and added <= saved else np.inf
        )

    def rewritten(self, tails: dict[int, list[Equation]], zeros: set[int], *args: Raw) -> list[Raw]:
        """The scan's results. What it still computes of the tails is dead code."""
        body, count = self.body, len(self.carries)
        fixed, starts, xs = cut(args, len(self.fixed), count)
        known = {*self.sliced, *body.outputs[count:]}
        factors = dict.fromkeys(a for tail in tails.values() for a in self.factors(tail))
        new = [a for a in factors if a not in known]
        wider = Program(body.inputs, body.equations, body.outputs + new)
        state.line = self.scan.line
        outs = p.scan(*args, **self.scan.params | {"body": wider})
        stacks = dict(zip([*wider.outputs[count:], *self.sliced], [*outs[count:], *xs]))
        steady: dict[Any, Raw] = dict(zip(self.before.outputs, eval_program(self.before, fixed)))
        for i, tail in tails.items():
            if i < count:
                start = {self.carries[i]: None if i in zeros else starts[i]}
                outs[i] = self.summed(tail, steady, stacks, start)
            else:
                outs[i] = self.stacked(tail, steady, stacks)
        return outs[: len(body.outputs)]

    def stacked(self, tail: list[Equation], steady: dict[Var, Raw], stacks: dict[Atom, Raw]) -> Raw:
        own = [a for a in dict.fromkeys(self.factors(tail)) if not self.is_steady(a)]
        program = Program([*steady, *own], tail[::-1], tail[0].outputs)  # type: ignore[list-item]
        run = lambda *xs: eval_program(program, [*steady.values(), *xs])
        axis = Axis(self.length)
        return axis.spread(*batch(run, axis, [stacks[a] for a in own], [True] * len(own)))[0]

    def summed(
        self,
        tail: list[Equation],
        steady: dict[Var, Raw],
        stacks: dict[Atom, Raw],
        start: dict[Atom, Raw | None],
    ) -> Raw:
        """In the carry's dtype throughout. A carry that starts at zero is None."""
        totals, dtype = dict(start), tail[0].outputs[0].type.dtype
        once = lambda a: p.as_dtype(a.value if type(a) is Literal else steady[a], dtype)

        def total(atom: Atom) -> Raw:
            if atom in totals:
                return p.like(atom.type, 0) if totals[atom] is None else totals[atom]
            steps = p.as_dtype(p.size_value(self.length), dtype)
            return p.mul(once(atom), p.broadcast(steps, shape=atom.type.shape, axes=()))

        for equation in reversed(tail):
            primitive, inputs, (out,), params, state.line = equation
            if primitive is p.dot:
                left, right, result = params["labels"]
                step = max((-1, *left, *right)) + 1
                x, y = (p.as_dtype(stacks[a], dtype) for a in inputs)
                totals[out] = p.dot(x, y, labels=((step, *left), (step, *right), result))
            elif primitive is p.reduce_sum:
                axes = (0, *(a + 1 for a in params["axes"]))
                totals[out] = p.reduce_sum(p.as_dtype(stacks[inputs[0]], dtype), axes=axes)
            elif primitive is p.scatter:
                axis = len(inputs[1].type.shape) - 1
                index, updates = (_joined(stacks[a], axis) for a in inputs[1:])
                totals[out] = p.scatter(
                    total(inputs[0]), index, p.as_dtype(updates, dtype), op="add"
                )
            elif primitive.scales:
                scale = next(i for i in primitive.scales if self.is_steady(inputs[i]))
                totals[out] = primitive(
                    *(once(a) if i == scale else total(a) for i, a in enumerate(inputs))
                )
            else:
                kept = [a for a in inputs if a not in totals or totals[a] is not None]
                if primitive is p.convert or (primitive is p.add and len(kept) == 1):
                    totals[out] = total(*kept)
                else:
                    totals[out] = primitive(*map(total, inputs), **params)
        return totals[out]


def _is_narrower(atom: Atom, dtype: np.dtype) -> bool:
    return is_float(atom.type.dtype) and atom.type.dtype.itemsize < dtype.itemsize


def _joined(stack: Raw, axis: int) -> Raw:
    """With the steps as part of one step's `axis`."""
    x = p.move_axis(stack, 0, axis)
    size = x.shape[axis] * x.shape[axis + 1]
    return p.reshape(x, shape=(*x.shape[:axis], size, *x.shape[axis + 2 :]))


def move_products(program: Program) -> Program:
    """The same Program object if none moves. Inner loops go first, so one can leave several."""
    broadcasts = Broadcasts(program)

    def moved(equation: Equation) -> Equation:
        equation = equation.map_programs(move_products)
        if equation.primitive is not p.scan or equation.params["length"] == 0:
            return equation
        if not (tails := (loop := _Loop(equation)).tails()):
            return equation
        starts = equation.inputs[len(loop.fixed) :][: len(loop.carries)]
        zeros = {i for i in tails if i < len(starts) and broadcasts.constant(starts[i]) == 0}
        line, types = state.line, [a.type for a in equation.inputs]
        try:
            body = stage_closed(lambda *xs: loop.rewritten(tails, zeros, *xs), types)
        finally:
            state.line = line
        return equation._replace(primitive=p.checkpoint, params={"body": body, "again": False})

    result = program.map_equations(moved)
    return program if result is program else remove_dead_code(simplify(result))
