"""Cuts a long batch into a scan over blocks of rows, so that a chain of ops stays in cache.

The batch is the first axis of the largest intermediate. An equation that treats each row on its
own moves into the loop, and a sum over the rows becomes a carry. Only the order of those sums
changes. A layer's gradient over 20,000 rows, x.T @ tanh(x @ w), becomes

    total = 0
    for rows in x.reshape(10, 2000, 32):
        total = total + rows.T @ tanh(rows @ w)
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ... import primitives as p
from ...ir import CPU, Atom, Equation, Program, Var, is_inexact
from ..notes import listener, note
from .cuts import RESULT, Cut, cut_along, is_sum, least, size_in_bytes, types_in
from .loop import Loop

# The largest array of a block, a few of which fit a core's own cache. It sets the order of sums, so
# it is the same on every machine.
BLOCK_BYTES = 1 << 18
_GAIN = 4  # the traffic that is saved must be this many times what is added


class _Split:
    """The equations that come before the loop over `n` rows, inside it and after it."""

    def __init__(self, program: Program, n: int) -> None:
        self.n = n
        self.before: list[Equation] = []
        self.inside: list[Cut] = []
        self.after: list[Equation] = []
        self.rows: set[Atom] = set()  # made in the loop, a block at a time
        self.late: set[Atom] = set()  # known only once the loop has ended
        self.halted = False  # nothing may overtake an effect, such as a check that guards it
        self.repeated: dict[Atom, Cut] = {}  # broadcasts, which the loop makes for itself
        # Index arithmetic that a check reads stays outside, or the check would end the loop early.
        self.checked: set[Atom] = set()
        for e in reversed(program.equations):
            if e.effects or not self.checked.isdisjoint(e.outputs):
                self.checked.update(a for a in e.inputs if not is_inexact(a.type.dtype))
        for equation in program.equations:
            self.assign(equation)
        used = {*(a for equation in self.after for a in equation.inputs), *program.outputs}
        made = [cut.out for cut in self.inside if cut.out not in self.repeated]
        self.loop = Loop(self.inside, [v for v in made if v in used], n)

    def assign(self, equation: Equation) -> None:
        """Puts an equation inside the loop if it can go there, and else as early as it can go."""
        must_wait = self.halted or not self.late.isdisjoint(equation.inputs)
        reads_rows = not self.rows.isdisjoint(equation.inputs)
        if not must_wait and self.enter(equation, reads_rows):
            return
        if must_wait or reads_rows:
            self.after.append(equation)
            self.late.update(equation.outputs)
            self.halted |= bool(equation.effects)
        else:
            self.before.append(equation)

    def enter(self, equation: Equation, reads_rows: bool) -> bool:
        """Moves an equation into the loop, if it works row by row or sums over the rows."""
        if equation.primitive.multiple_results or equation.effects:
            return False
        inputs, (out,) = equation.inputs, equation.outputs
        cut = cut_along(equation, RESULT, 0) if self.is_long(out) else None
        if cut and equation.primitive is p.broadcast and not reads_rows:
            if inputs[0] not in self.repeated:
                self.repeated[out] = cut
            return False
        if out in self.checked and not reads_rows:
            return False
        if cut and self.admit(cut):
            self.rows.add(out)
            return True
        if reads_rows and out.type.dtype in (np.float32, np.float64) and inputs[0].type.shape:
            if (cut := cut_along(equation, 0, 0)) and is_sum(cut) and self.admit(cut):
                self.late.add(out)
                return True
        return False

    def is_long(self, atom: Atom) -> bool:
        return atom.type.shape[:1] == (self.n,)

    def admit(self, cut: Cut) -> bool:
        """Appends the equation, unless it cuts what is not the batch or needs all of a `rows`."""
        for a, axis in cut.reads:
            if axis is None and a in self.rows:
                return False
            if axis is not None and (axis != 0 or not self.is_long(a)):
                return False
        spread = [a for a, axis in cut.reads if axis == 0 and a in self.repeated]
        self.inside += [*map(self.repeated.__getitem__, spread), cut]
        return True


def _stored(equations: Iterable[Equation]) -> list[Var]:
    return [v for e in equations if not e.primitive.view for v in e.outputs]


def _dividing(n: int, rows: int) -> int:
    """A block size near `rows` that divides `n`, if there is one: then one scan will do."""
    steps = (n + rows - 1) // rows
    fewest, most = max(steps * 4 // 5, steps - 50, 1), steps + min(steps // 2, 50)
    even = [k for k in range(fewest, most + 1) if n % k == 0]
    return n // min(even, key=lambda k: abs(k - steps)) if even else rows


def row_bytes(program: Program) -> int:
    types = (v.type for v in _stored(program.equations))
    return max((least(math.prod(t.shape[1:])) * t.dtype.itemsize for t in types), default=0)


def cut_batch(program: Program, block_bytes: int = BLOCK_BYTES) -> Program:
    """The Program itself if blocks would not pay."""
    if not all(t.device == CPU and all(type(n) is int for n in t.shape) for t in types_in(program)):
        return program
    largest = max(_stored(program.equations), key=lambda v: size_in_bytes([v]), default=None)
    if largest is None or size_in_bytes([largest]) < 4 * block_bytes:
        return program
    n = largest.type.shape[0]
    rows = _dividing(n, max(n * block_bytes // size_in_bytes([largest]), 1))
    split = _Split(program, n)
    loop = split.loop
    # Rows that stay in cache are saved; but each step reads the weights and the sums again.
    saved = size_in_bytes(v for v in _stored(c.equation for c in loop.cuts) if v in split.rows)
    added = n // rows * size_in_bytes([*loop.whole, *loop.sums])
    added += size_in_bytes(v for v, _ in loop.stacked)
    if largest not in split.rows or saved < _GAIN * added or rows == n:
        return program
    if listener.on:
        maker = next(e for e in program.equations if largest in e.outputs)
        note(maker, f"Its rows are taken {rows} at a time, so that a block stays in cache.")
    equations = [*split.before, *loop.equations(rows), *split.after]
    return Program(program.inputs, equations, program.outputs).pruned()
