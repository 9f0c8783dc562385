"""Skips the columns of a block that a mask hides, where that provably changes nothing.

A causal mask hides the later keys from a block of early queries. The block is written for a few
widths, and the mask's values choose the narrowest that holds every column it shows. That is only a
guess: a hidden score of -1e9 still counts if the others are as low, and so does a NaN among hidden
values, since zero times NaN is NaN. So `bounds` follows the columns that were left out through
every equation. Unless each sum gets only zeros from them, and each maximum nothing larger than it
has, the block is computed again in full.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ... import primitives as p
from ...interpreters.flags import cut as split
from ...ir import Atom, Equation, Primitive, Program, Raw, Var, is_float
from ...primitives.rules import without
from ...primitives.shape import INDEX
from .bounds import Bounds, anything, extremes, rule_for
from .cuts import Cut, Graph, Values, count, is_cheap, is_sum, least, on_part
from .loop import staged

_MOST_WIDTHS = 8  # each is lowered and compiled on its own
_LEAST_WIDTH = 64
_FAR_BELOW = -1000  # a term under this is taken for a mask
_MASKING = p.select, p.add, p.mul


class _Mask(NamedTuple):
    """An equation that applies an `array`, and the axis of the columns in each."""

    equation: Equation
    axis: int
    array: Atom
    own_axis: int


class _Block:
    """What is `computed` takes a product, a reduction or a random draw, which a mask does not."""

    def __init__(self, program: Program, whole: int) -> None:
        self.program, self.graph = program, Graph(program)
        self.computed: set[Atom] = set()
        self.by_step: set[Atom] = set(program.inputs[whole:])
        for equation in program.equations:
            is_dear = not is_cheap(equation) or equation.primitive is p.random_word
            if is_dear or not self.computed.isdisjoint(equation.inputs):
                self.computed.update(equation.outputs)
            if not self.by_step.isdisjoint(equation.inputs):
                self.by_step.update(equation.outputs)

    def masks(self, largest: Var, n: int) -> Iterator[_Mask]:
        """The terms that are added to the scores, up to a `select` or a factor, and those too."""
        for equation in self.program.equations:
            primitive, inputs, (out,), _, _ = equation
            scores = [a for a in inputs if a in self.computed and count(a) == count(largest)]
            if scores and not is_cheap(equation):
                return  # the scores are used here, so what follows is no mask of theirs
            columns = [axis for axis, size in enumerate(out.type.shape) if size == n]
            if len(scores) == 1 and primitive in _MASKING and columns and is_float(out.type.dtype):
                is_second = primitive is not p.select and inputs[0] is scores[0]
                core, axes = self.graph.core(inputs[1] if is_second else inputs[0])
                if core in self.by_step and core not in self.computed and columns[-1] in axes:
                    yield _Mask(equation, columns[-1], core, axes.index(columns[-1]))
                    if primitive is not p.add:
                        return

    def shown(self, mask: _Mask, value: Raw) -> Raw:
        """For each column, whether the mask seems to let any of it through."""
        low, high = extremes(value, without(range(len(value.shape)), [mask.own_axis]))
        if mask.equation.primitive is p.select:
            return high if mask.equation.inputs[1] in self.computed else p.not_(low)
        if mask.equation.primitive is p.mul:
            return p.not_(Bounds(low, high).is_zero())
        return p.not_(p.lt(high, p.like(high, _FAR_BELOW)))


class _Skipping:
    """`cuts` are the equations of a block that have an axis of `n` columns."""

    def __init__(self, block: _Block, cuts: dict[Atom, Cut], n: int) -> None:
        self.program, self.graph, self.computed = block.program, block.graph, block.computed
        self.cuts, self.n = cuts, n
        self.ends = [cut for cut in cuts.values() if cut.result is None]
        # The bounds start from these, which have no columns; a narrow block finds their values.
        rows = [self.graph.core(a)[0] for c in cuts.values() for a, axis in c.reads if axis is None]
        rows += [cut.out for cut in self.ends if cut.equation.primitive in _LIMITS]
        self.rows = [a for a in dict.fromkeys(rows) if a in self.computed]

    def axis(self, atom: Atom) -> int | None:
        return self.cuts[atom].result if atom in self.cuts else None

    def is_possible(self) -> bool:
        reads = [(a, axis) for cut in self.cuts.values() for a, axis in cut.reads]
        return (
            all(size == self.n for cut in self.cuts.values() for size in cut.sizes)
            and all(is_sum(cut) or cut.equation.primitive in _LIMITS for cut in self.ends)
            and all(axis == self.axis(a) for a, axis in reads if a in self.computed)
            and all(a.type.dtype.kind != "c" for e in self.program.equations for a in e.outputs)
        )

    def narrow(self, width: int, *args: Raw) -> list[Raw]:
        """The block's results and its `rows`, from the first columns alone."""
        values = Values(((v, None), x) for v, x in zip(self.program.inputs, args))

        def read(a: Atom, axis: int | None) -> Raw:
            if (a, axis) in values or axis is None:
                return values[a, axis]
            return p.slice_axis(values[a, None], axis, 0, width)

        def result(a: Atom) -> Raw:
            if (axis := self.axis(a)) is None:
                return values[a, None]
            x, shape = values[a, axis], a.type.shape
            start, step = (0,) * len(shape), (1,) * len(shape)
            return p.pad(x, start=start, shape=shape, step=step) if width < self.n else x

        for equation in self.program.equations:
            cut = self.cuts.get(equation.outputs[0]) or _uncut(equation)
            xs = [read(*part) for part in cut.reads]
            values[cut.out, cut.result] = on_part(cut, xs, self.n, width)
        return [*map(result, [*self.program.outputs, *self.rows])]

    def is_exact(self, values: Values, is_hidden: Raw) -> Raw:
        """Whether the hidden columns would have left every result as it is."""

        def measured(x: Raw, axis: int | None) -> Bounds:
            ends = extremes(x, without(range(len(x.shape)), () if axis is None else [axis]))
            if axis is None:
                return ends
            # The last column is hidden if any is, so it stands in for those that are not.
            lasts = (p.reshape(p.slice_axis(y, 0, self.n - 1, 1), shape=()) for y in ends)
            fills = (p.broadcast(y, shape=(self.n,), axes=()) for y in lasts)
            low, high = (p.select(is_hidden, y, fill) for y, fill in zip(ends, fills))
            return Bounds(p.reduce_min(low, axes=(0,)), p.reduce_max(high, axes=(0,)))

        def followed(cut: Cut) -> Bounds:
            if rule := rule_for(cut.equation):
                return rule(*(bounds(*part) for part in cut.reads))
            return anything(cut.out.type.dtype)

        @functools.cache
        def bounds(a: Atom, axis: int | None) -> Bounds:
            if axis is None:
                return measured(values[self.graph.core(a)[0], None], None)
            if a in self.computed or (a in self.cuts and rule_for(self.cuts[a].equation)):
                return followed(self.cuts[a])
            return measured(values[a, None], axis)

        for equation in self.program.equations:  # in order, so that the recursion is shallow
            if (axis := self.axis(equation.outputs[0])) is not None:
                bounds(equation.outputs[0], axis)
        padded = [(a, axis) for a in self.program.outputs if (axis := self.axis(a)) is not None]
        proofs = [bounds(*part).is_zero() for part in padded]
        for cut in self.ends:
            limit, left_out = _LIMITS.get(cut.equation.primitive), followed(cut)
            proofs.append(limit(left_out, bounds(cut.out, None)) if limit else left_out.is_zero())
        return functools.reduce(p.and_, proofs)


# Whether what was left out cannot change an extremum.
_LIMITS: dict[Primitive, Callable[[Bounds, Bounds], Raw]] = {
    p.reduce_max: lambda left_out, found: p.le(left_out.high, found.low),
    p.reduce_min: lambda left_out, found: p.le(found.high, left_out.low),
}


def _uncut(equation: Equation) -> Cut:
    return Cut(equation, (None,) * len(equation.inputs), None)


def skip_hidden(
    program: Program, whole: int, share: Fraction, refine: Callable[[Program], Program]
) -> Program | None:
    """A block that skips what it can, or None if it has no mask.

    Its first inputs are `whole`, and the rest are this `share` of their arrays. Each width's
    Program goes through `refine`.
    """
    block = _Block(program, whole)
    largest = max((e.outputs[0] for e in program.equations), key=count)
    n = max(map(least, largest.type.shape))
    step = n * share  # how many more columns a causal mask shows to each block than to the last
    # Widths are this far apart: a whole number of steps, and enough that there are few of them.
    stride = math.ceil(step * math.ceil(max(n // _MOST_WIDTHS, _LEAST_WIDTH) / step))
    if stride >= n or not (masks := [*block.masks(largest, n)]):
        return None
    scores, always = masks[0].equation.outputs[0], lambda _: True
    found = block.graph.spread(scores, masks[0].axis, always, always, is_shared=lambda _: False)
    if not found or not (skipping := _Skipping(block, found[0], n)).is_possible():
        return None
    types, outs = program.in_types, len(program.outputs)
    narrow = lambda width: staged(functools.partial(skipping.narrow, width), types)
    branches = [refine(narrow(width)) for width in [*range(stride, n, stride), n]]
    full = branches[-1]
    # Both take the block's inputs and then the narrow results, which only `keep` reads.
    inputs = [*full.inputs, *map(Var, program.out_types)]
    again = Program(inputs, full.equations, full.outputs[:outs])
    keep = staged(lambda *xs: xs[len(types) :], again.in_types)

    def run(*args: Raw) -> Sequence[Raw]:
        values = Values(((v, None), x) for v, x in zip(program.inputs, args))
        for cut in (_uncut(e) for e in program.equations if e.outputs[0] not in block.computed):
            values[cut.out, None] = on_part(cut, [values[part] for part in cut.reads], n, n)
        shown = functools.reduce(p.and_, [block.shown(m, values[m.array, None]) for m in masks])
        bands = np.arange(n, dtype=INDEX) // stride
        index = p.reduce_max(p.select(shown, bands, p.like(bands, 0)), axes=(0,))
        results, rows = split(p.cond(index, *args, branches=tuple(branches)), outs)
        values.update(((v, None), x) for v, x in zip(skipping.rows, rows))
        is_hidden = p.lt(p.broadcast(index, shape=(n,), axes=()), bands)
        is_full = p.eq(index, p.like(index, len(branches) - 1))
        is_done = p.or_(is_full, skipping.is_exact(values, is_hidden))
        return p.cond(p.as_dtype(is_done, INDEX), *args, *results, branches=(again, keep))

    return staged(run, types)
