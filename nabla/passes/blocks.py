"""Cuts a long batch into a scan over blocks of rows, so that a chain of ops stays in cache.

The batch is the first axis of the largest intermediate. An equation that treats each row on its
own moves into the loop, and a sum over the rows becomes a carry. Only the order of those sums
changes. A layer's gradient over 20,000 rows, x.T @ tanh(x @ w), becomes

    total = 0
    for rows in x.reshape(10, 2000, 32):
        total = total + rows.T @ tanh(rows @ w)
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import primitives as p
from ..ir import CPU, Atom, Equation, Literal, Program, Var, is_inexact
from .builder import Builder
from .notes import listener, note

# The largest array of a block, a few of which fit a core's own cache. It sets the order of sums, so
# it is the same on every machine.
BLOCK_BYTES = 1 << 18
_MOST_STEPS = 32  # over more blocks than this a total would drift in float32, so it is float64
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


def _as_dtype(b: Builder, x: Atom, dtype: np.dtype) -> Atom:
    return x if x.type.dtype == dtype else b.write(p.convert, [x], {"dtype": dtype})[0]


class _Split:
    """The equations that come before the loop over `n` rows, inside it and after it."""

    def __init__(self, program: Program, n: int) -> None:
        self.n = n
        self.before: list[Equation] = []
        self.inside: list[tuple[Equation, list[bool]]] = []
        self.after: list[Equation] = []
        self.sums: list[Var] = []  # over the rows, which the loop carries
        self.rows: set[Atom] = set()  # made in the loop, a block at a time
        self.late: set[Atom] = set()  # known only once the loop has ended
        self.halted = False  # nothing may overtake an effect, such as a check that guards it
        self.repeated: dict[Atom, Equation] = {}  # broadcasts, which the loop makes for itself
        # Index arithmetic that a check reads stays outside, or the check would end the loop early.
        self.checked: set[Atom] = set()
        for e in reversed(program.equations):
            if e.effects or not self.checked.isdisjoint(e.outputs):
                self.checked.update(a for a in e.inputs if not is_inexact(a.type.dtype))
        for equation in program.equations:
            self.assign(equation)
        # What leaves the loop by rows is stacked. What enters it comes whole, or cut into blocks.
        used = [*(a for equation in self.after for a in equation.inputs), *program.outputs]
        self.stacked: list[Any] = [a for a in dict.fromkeys(used) if a in self.rows]
        reads = [read for e, cuts in self.inside for read in zip(e.inputs, cuts)]
        outer = dict.fromkeys(read for read in reads if read[0] not in self.rows)
        self.whole = [a for a, cut in outer if not cut and type(a) is Var]
        self.cut = [a for a, cut in outer if cut and a not in self.repeated]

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
        cuts = _by_rows(equation) if self.is_long(out) else None
        if cuts and equation.primitive is p.broadcast and not reads_rows:
            if inputs[0] not in self.repeated:
                self.repeated[out] = equation
            return False
        if out in self.checked and not reads_rows:
            return False
        if cuts and self.admit(equation, cuts):
            self.rows.add(out)
            return True
        if reads_rows and _sums_rows(equation) and self.admit(equation, [True] * len(inputs)):
            self.sums.append(out)
            self.late.add(out)
            return True
        return False

    def is_long(self, atom: Atom) -> bool:
        return atom.type.shape[:1] == (self.n,)

    def admit(self, equation: Equation, cuts: list[bool]) -> bool:
        """Appends the equation, unless it cuts what is not the batch or needs all of a `rows`."""
        pairs = list(zip(equation.inputs, cuts))
        if not all(self.is_long(a) if cut else a not in self.rows for a, cut in pairs):
            return False
        for made in (self.repeated[a] for a, cut in pairs if cut and a in self.repeated):
            self.inside.append((made, [0 in made.params["axes"]]))
        self.inside.append((equation, cuts))
        return True

    def body(self, rows: int, carried: Sequence[Atom]) -> Program:
        """From the whole operands, the sums so far and some rows, to new sums and rows."""
        b = Builder()
        whole = {(a, False): Var(a.type) for a in self.whole}
        totals = [Var(a.type) for a in carried]
        blocks = {(a, True): Var(a.type.with_shape((rows, *a.type.shape[1:]))) for a in self.cut}
        inputs = [*whole.values(), *totals, *blocks.values()]
        values: dict[Any, Atom] = {**whole, **blocks}  # by operand, and whether it is cut
        new, waiting = {}, dict(zip(self.sums, totals))
        for (primitive, operands, (out,), params, line), cuts in self.inside:
            b.line = line
            if "shape" in params:
                params = params | {"shape": (rows, *params["shape"][1:])}
            xs = [values.get(read, read[0]) for read in zip(operands, cuts)]
            (values[out, True],) = b.write(primitive, xs, params)
            if out in waiting:
                share = _as_dtype(b, values[out, True], waiting[out].type.dtype)
                (new[out],) = b.write(p.add, [waiting[out], share], {})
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

        steps, left = divmod(self.n, rows)
        zero = lambda v: Literal(np.zeros((), np.float64 if steps > _MOST_STEPS else v.type.dtype))
        totals: Sequence[Atom] = [
            write(p.broadcast, zero(v), shape=v.type.shape, axes=()) for v in self.sums
        ]
        scans = [(0, steps, rows)]
        if left:
            scans.append((self.n - left, 1, left))
        pieces = []
        for start, length, size in scans:
            counts = {"consts": len(self.whole), "carries": len(totals), "length": length}
            operands = [*self.whole, *totals, *(blocks(x, start, length, size) for x in self.cut)]
            body = self.body(size, totals)
            outs = b.write(p.scan, operands, counts | {"body": body, "reverse": False})
            totals, stacks = outs[: len(totals)], outs[len(totals) :]
            shapes = [(length * size, *v.type.shape[1:]) for v in self.stacked]
            pieces.append([write(p.reshape, y, shape=s) for y, s in zip(stacks, shapes)])
        joined = [
            b.write(p.concatenate, ys, {"axis": 0})[0] if left else ys[0] for ys in zip(*pieces)
        ]
        totals = [_as_dtype(b, total, v.type.dtype) for total, v in zip(totals, self.sums)]
        # The loop's results take the old variables, so that what comes after is left as it is.
        names = dict(zip([*totals, *joined], [*self.sums, *self.stacked]))
        return [e._replace(outputs=[names.get(v, v) for v in e.outputs]) for e in b.equations]


def _stored(equations: Iterable[Equation]) -> list[Var]:
    return [v for e in equations if not e.primitive.view for v in e.outputs]


def _dividing(n: int, rows: int) -> int:
    """A block size near `rows` that divides `n`, if there is one: then one scan will do."""
    steps = (n + rows - 1) // rows
    fewest, most = max(steps * 4 // 5, steps - 50, 1), steps + min(steps // 2, 50)
    even = [k for k in range(fewest, most + 1) if n % k == 0]
    return n // min(even, key=lambda k: abs(k - steps)) if even else rows


def cut_batch(program: Program, block_bytes: int = BLOCK_BYTES) -> Program:
    """The Program itself if blocks would not pay."""
    types = [*program.in_types, *(v.type for e in program.equations for v in e.outputs)]
    if not all(t.device == CPU and all(type(n) is int for n in t.shape) for t in types):
        return program
    largest = max(_stored(program.equations), key=lambda v: _bytes([v]), default=None)
    if largest is None or _bytes([largest]) < 4 * block_bytes:
        return program
    n = largest.type.shape[0]
    rows = _dividing(n, max(n * block_bytes // _bytes([largest]), 1))
    split = _Split(program, n)
    # Rows that stay in cache are saved; but each step reads the weights and the sums again.
    saved = _bytes(v for v in _stored(e for e, _ in split.inside) if v in split.rows)
    added = n // rows * _bytes([*split.whole, *split.sums]) + _bytes(split.stacked)
    if largest not in split.rows or saved < _GAIN * added or rows == n:
        return program
    if listener.on:
        maker = next(e for e in program.equations if largest in e.outputs)
        note(maker, f"Its batch is taken {rows} rows at a time, so that a block stays in cache.")
    equations = [*split.before, *split.loop(rows), *split.after]
    return Program(program.inputs, equations, program.outputs).pruned()
