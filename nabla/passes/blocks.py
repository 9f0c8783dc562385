"""Cuts a long batch into a scan over blocks of rows, so that a chain of ops stays in cache.

The batch is the first axis of the largest intermediate. An equation that treats each row on its
own moves into the loop, and a sum over the rows becomes a carry. Only the order of those sums
changes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import primitives as p
from ..ir import CPU, Atom, Equation, Literal, Program, Var, is_float
from .builder import Builder

# The largest array of a block, a few of which fit a core's own cache. It sets the order of sums, so
# it is the same on every machine.
BLOCK_BYTES = 1 << 18
_GAIN = 4  # the traffic that is saved must be this many times what is added


def _by_rows(equation: Equation) -> list[bool] | None:
    """Which operands to cut to get some rows of the result, if that can be done."""
    primitive, inputs, _, params, _ = equation
    if primitive is p.dot:
        *operands, (row, *_) = params["labels"]
        cuts = [row in labels for labels in operands]
        return None if any(row in labels[1:] for labels in operands) else cuts
    if primitive is p.broadcast:
        return [0 in params["axes"]]
    if primitive in (p.gather, p.scatter):
        fits = len(inputs[1].type.shape) > 1
    elif primitive in (p.slice, p.pad):
        fits = params["start"][0] == 0 and params["step"][0] == 1
    elif primitive is p.transpose:
        fits = params["axes"][0] == 0
    elif primitive.along:
        fits = 0 not in primitive.axes(params)
    else:
        fits = primitive is p.reshape or (primitive.elementwise and not primitive.host)
    return [True] * len(inputs) if fits else None


def _sums_rows(equation: Equation) -> bool:
    if equation.outputs[0].type.dtype not in (np.float32, np.float64):
        return False
    if equation.primitive is p.dot:
        left, right, out = equation.params["labels"]
        return bool(left) and left[:1] == right[:1] and left[0] not in out
    return equation.primitive is p.reduce_sum and 0 in equation.params["axes"]


def _bytes(atoms: Iterable[Atom]) -> int:
    return sum(a.type.size * a.type.dtype.itemsize for a in atoms)


class _Split:
    """The equations that come before the loop over `n` rows, inside it and after it."""

    def __init__(self, program: Program, n: int) -> None:
        self.n = n
        self.before: list[Equation] = []
        self.inside: list[tuple[Equation, list[bool]]] = []
        self.after: list[Equation] = []
        self.sums: list[Var] = []
        self.rows: set[Atom] = set()
        self.late: set[Atom] = set()
        self.halted = False  # nothing may overtake an effect, such as a check that guards it
        self.repeated: dict[Atom, Equation] = {}  # broadcasts, which the loop makes for itself
        # Index arithmetic that a check reads stays outside, or the check would end the loop early.
        self.checked: set[Atom] = set()
        for e in reversed(program.equations):
            if e.effects or not self.checked.isdisjoint(e.outputs):
                self.checked.update(a for a in e.inputs if not is_float(a.type.dtype))
        for equation in program.equations:
            self.assign(equation)
        used = [*(a for equation in self.after for a in equation.inputs), *program.outputs]
        self.stacked: list[Any] = [a for a in dict.fromkeys(used) if a in self.rows]
        reads = [read for e, cuts in self.inside for read in zip(e.inputs, cuts)]
        outer = dict.fromkeys(read for read in reads if read[0] not in self.rows)
        self.whole = [a for a, cut in outer if not cut and type(a) is Var]
        self.cut = [a for a, cut in outer if cut and a not in self.repeated]

    def assign(self, equation: Equation) -> None:
        inputs, outputs = equation.inputs, equation.outputs
        follows = not self.rows.isdisjoint(inputs)
        if self.late.isdisjoint(inputs) and not self.halted:
            if not (equation.primitive.multiple_results or equation.effects):
                cuts = _by_rows(equation) if self.is_long(outputs[0]) else None
                if cuts and equation.primitive is p.broadcast and not follows:
                    if inputs[0] not in self.repeated:
                        self.repeated[outputs[0]] = equation
                elif outputs[0] in self.checked and not follows:
                    pass
                elif cuts and self.admit(equation, cuts):
                    return self.rows.add(outputs[0])
                elif follows and _sums_rows(equation):
                    if self.admit(equation, [True] * len(inputs)):
                        self.sums.append(outputs[0])
                        return self.late.add(outputs[0])
            if not follows:
                return self.before.append(equation)
        self.after.append(equation)
        self.late.update(outputs)
        self.halted |= bool(equation.effects)

    def is_long(self, atom: Atom) -> bool:
        return atom.type.shape[:1] == (self.n,)

    def admit(self, equation: Equation, cuts: list[bool]) -> bool:
        pairs = list(zip(equation.inputs, cuts))
        if not all(self.is_long(a) if cut else a not in self.rows for a, cut in pairs):
            return False
        for made in (self.repeated[a] for a, cut in pairs if cut and a in self.repeated):
            self.inside.append((made, [0 in made.params["axes"]]))
        self.inside.append((equation, cuts))
        return True

    def body(self, rows: int) -> Program:
        """From the whole operands, the sums so far and some rows, to new sums and rows."""
        b = Builder()
        whole = {(a, False): Var(a.type) for a in self.whole}
        totals = [Var(v.type) for v in self.sums]
        blocks = {(a, True): Var(a.type.with_shape((rows, *a.type.shape[1:]))) for a in self.cut}
        inputs = [*whole.values(), *totals, *blocks.values()]
        values: dict[Any, Atom] = {**whole, **blocks}  # by operand, and whether it is cut
        new, waiting = {}, dict(zip(self.sums, totals))
        for (primitive, operands, (out,), params, b.line), cuts in self.inside:
            if "shape" in params:
                params = params | {"shape": (rows, *params["shape"][1:])}
            xs = [values.get(read, read[0]) for read in zip(operands, cuts)]
            (values[out, True],) = b.write(primitive, xs, params)
            if out in waiting:
                (new[out],) = b.write(p.add, [waiting[out], values[out, True]], {})
        return Program(
            inputs, b.equations, [*new.values(), *(values[v, True] for v in self.stacked)]
        )

    def loop(self, rows: int) -> list[Equation]:
        """A scan over as many blocks as fit, then another of one step over the rest."""
        b = Builder()
        b.line = self.inside[-1][0].line

        def write(primitive: Any, x: Atom, **params: Any) -> Atom:
            return b.write(primitive, [x], params)[0]

        def blocks(x: Atom, start: int, steps: int, rows: int) -> Atom:
            rest = x.type.shape[1:]
            first, step = (start, *[0] * len(rest)), (1,) * (1 + len(rest))
            if steps * rows < self.n:
                x = write(p.slice, x, start=first, shape=(steps * rows, *rest), step=step)
            return write(p.reshape, x, shape=(steps, rows, *rest))

        totals: Sequence[Atom] = [
            write(p.broadcast, Literal(np.zeros((), v.type.dtype)), shape=v.type.shape, axes=())
            for v in self.sums
        ]
        steps, left = divmod(self.n, rows)
        pieces = []
        for start, length, size in [(0, steps, rows), (self.n - left, 1, left)][: 1 + bool(left)]:
            counts = {"consts": len(self.whole), "carries": len(totals), "length": length}
            operands = [*self.whole, *totals, *(blocks(x, start, length, size) for x in self.cut)]
            outs = b.write(p.scan, operands, counts | {"body": self.body(size), "reverse": False})
            totals, stacks = outs[: len(totals)], outs[len(totals) :]
            shapes = [(length * size, *v.type.shape[1:]) for v in self.stacked]
            pieces.append([write(p.reshape, y, shape=s) for y, s in zip(stacks, shapes)])
        joined = [
            b.write(p.concatenate, ys, {"axis": 0})[0] if left else ys[0] for ys in zip(*pieces)
        ]
        names = dict(zip([*totals, *joined], [*self.sums, *self.stacked]))
        return [e._replace(outputs=[names.get(v, v) for v in e.outputs]) for e in b.equations]


def _stored(equations: Iterable[Equation]) -> list[Var]:
    return [v for e in equations if not e.primitive.view for v in e.outputs]


def cut_batch(program: Program, block_bytes: int = BLOCK_BYTES) -> Program:
    """The Program itself if blocks would not pay."""
    types = [*program.in_types, *(v.type for e in program.equations for v in e.outputs)]
    if not all(t.device == CPU and all(type(n) is int for n in t.shape) for t in types):
        return program
    largest = max(_stored(program.equations), key=lambda v: _bytes([v]), default=None)
    if largest is None or _bytes([largest]) < 4 * block_bytes:
        return program
    n = largest.type.shape[0]
    rows = max(n * block_bytes // _bytes([largest]), 1)
    # Blocks that divide the batch need no second loop, and so half the kernels.
    steps = -(-n // rows)
    near = sorted(range(max(steps * 4 // 5, steps - 50), steps + min(steps // 2, 50) + 1),
                  key=lambda k: abs(k - steps))  # fmt: skip
    rows = next((n // k for k in near if k and n % k == 0), rows)
    split = _Split(program, n)
    saved = _bytes(v for v in _stored(e for e, _ in split.inside) if v in split.rows)
    added = n // rows * _bytes([*split.whole, *split.sums]) + _bytes(split.stacked)
    if largest not in split.rows or saved < _GAIN * added or rows == n:
        return program
    equations = [*split.before, *split.loop(rows), *split.after]
    return Program(program.inputs, equations, program.outputs).pruned()
