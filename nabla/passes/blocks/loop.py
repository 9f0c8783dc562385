"""Writes equations that are cut alike as a scan over blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ... import primitives as p
from ...interpreters.core import state
from ...interpreters.eval import eval_program
from ...interpreters.flags import cut as split
from ...interpreters.stage import stage_closed
from ...ir import ArrayType, Atom, Equation, Line, Program, Raw, Var, is_float
from ...primitives.rules import replaced
from ...primitives.scan import hoist
from ...primitives.shape import accumulator
from .cuts import Cut, Values, on_part

_MOST_STEPS = 32  # over more blocks than this a total would drift in float32, so it is float64


def staged(
    function: Callable[..., Sequence[Raw]], types: Sequence[ArrayType], line: Line | None = None
) -> Program:
    outer, state.line = state.line, line or state.line
    try:
        return stage_closed(function, types)
    finally:
        state.line = outer


def inlined(
    function: Callable[..., Sequence[Raw]],
    operands: Sequence[Atom],
    results: Sequence[Atom],
    line: Line | None,
) -> list[Equation]:
    """Equations that give the old `results` anew, so that what reads them is left as it is."""
    program = staged(function, [a.type for a in operands], line)
    names: dict[Atom, Any] = dict(zip([*program.inputs, *program.outputs], [*operands, *results]))
    renamed = lambda atoms: [names.get(a, a) for a in atoms]
    return [
        e._replace(inputs=renamed(e.inputs), outputs=renamed(e.outputs)) for e in program.equations
    ]


class Loop:
    """Computes the `results` of some `cuts`, whose axes are multiples of `n` long.

    What enters it comes `whole` or `sliced`. What leaves it is `stacked`, or one of the `sums`.
    """

    def __init__(self, cuts: Sequence[Cut], results: Sequence[Atom], n: int) -> None:
        self.cuts, self.n = cuts, n
        made = {(cut.out, cut.result) for cut in cuts}
        outer = dict.fromkeys(read for cut in cuts for read in cut.reads if read not in made)
        self.whole = [a for a, axis in outer if axis is None and type(a) is Var]
        self.sliced = [(a, axis) for a, axis in outer if axis is not None]
        axes: dict[Any, int | None] = dict(made)
        self.sums = [v for v in results if axes[v] is None]
        self.stacked = [(v, axis) for v in results if (axis := axes[v]) is not None]

    def block(self, rows: int) -> Program:
        """From the whole operands and some rows, to a share of each sum and the same rows."""

        def run(*args: Raw) -> list[Raw]:
            values = Values(zip([*((a, None) for a in self.whole), *self.sliced], args))
            for cut in self.cuts:
                xs = [values[read] for read in cut.reads]
                if cut.result is None:  # 16 bits would round each share
                    xs = [p.as_dtype(x, accumulator(x.dtype)) for x in xs]
                values[cut.out, cut.result] = on_part(cut, xs, self.n, rows)
            return [values[v, None] for v in self.sums] + [values[part] for part in self.stacked]

        def shortened(t: ArrayType, axis: int) -> ArrayType:
            return t.with_shape(replaced(t.shape, axis, t.shape[axis] // self.n * rows))

        blocks = [shortened(a.type, axis) for a, axis in self.sliced]
        return staged(run, [a.type for a in self.whole] + blocks)

    def scan(
        self,
        block: Program,
        args: Sequence[Raw],
        totals: list[Raw],
        start: int,
        stop: int,
        steps: int,
    ) -> list[Raw]:
        """The new totals, and the stacked results from `start` to `stop`."""

        def in_steps(x: Raw, axis: int) -> Raw:
            unit = x.shape[axis] // self.n
            if stop - start < self.n:
                x = p.slice_axis(x, axis, start * unit, (stop - start) * unit)
            shape = replaced(x.shape, axis, steps, x.shape[axis] // steps)
            return p.move_axis(p.reshape(x, shape=shape), axis, 0)

        def joined(y: Raw, axis: int) -> Raw:
            shape = replaced(y.shape[1:], axis, steps * y.shape[1 + axis])
            return p.reshape(p.move_axis(y, 0, axis), shape=shape)

        def step(*xs: Raw) -> list[Raw]:
            fixed, carried, rows = split(xs, len(whole), len(totals))
            shares, ys = split(eval_program(block, [*fixed, *rows]), len(totals))
            return [p.add(t, p.as_dtype(share, t.dtype)) for t, share in zip(carried, shares)] + ys

        whole, sliced = split(args, len(self.whole))
        whole_types, row_types = split(block.in_types, len(whole))
        body = staged(step, whole_types + [ArrayType(t.shape, t.dtype) for t in totals] + row_types)
        stacks = [in_steps(x, axis) for x, (_, axis) in zip(sliced, self.sliced)]
        before, body = hoist(body, len(whole), kept=p.broadcast)
        fixed = eval_program(before, whole)
        counts = {"consts": len(fixed), "carries": len(totals), "length": steps}
        outs = p.scan(*fixed, *totals, *stacks, body=body, reverse=False, **counts)
        totals, ys = split(outs, len(totals))
        return totals + [joined(y, axis) for y, (_, axis) in zip(ys, self.stacked)]

    def equations(
        self,
        rows: int,
        refine: Callable[[Program, Fraction | None], Program] = lambda block, _: block,
    ) -> list[Equation]:
        """A scan over as many blocks as fit, then another of one step over the rest.

        `refine` rewrites a block, and is told its share of the whole unless it is that rest.
        """
        steps, left = divmod(self.n, rows)
        block = refine(self.block(rows), Fraction(rows, self.n))

        def zeros(t: ArrayType) -> Raw:
            drifts = steps > _MOST_STEPS and is_float(t.dtype)
            return p.full(t.shape, 0, np.dtype(np.float64) if drifts else accumulator(t.dtype))

        def run(*args: Raw) -> list[Raw]:
            totals = [zeros(v.type) for v in self.sums]
            outs = self.scan(block, args, totals, 0, self.n - left, steps)
            totals, ys = split(outs, len(totals))
            if left:
                last = refine(self.block(left), None)
                outs = self.scan(last, args, totals, self.n - left, self.n, 1)
                totals, rest = split(outs, len(totals))
                ys = [p.concatenate(*pair, axis=a) for *pair, (_, a) in zip(ys, rest, self.stacked)]
            return [p.as_dtype(total, v.type.dtype) for total, v in zip(totals, self.sums)] + ys

        operands = [*self.whole, *(a for a, _ in self.sliced)]
        results = [*self.sums, *(v for v, _ in self.stacked)]
        return inlined(run, operands, results, self.cuts[-1].equation.line)
