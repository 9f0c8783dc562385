"""Keeps arrays that are far larger than what they are made from out of memory.

Attention's scores and a classifier's logits are *wide*: small arrays make them, and only small
arrays are made of them. A *region* is the wide arrays that hang together, with an axis along which
all their equations can be cut. Each small result then comes from a scan over blocks, which makes
the wide arrays that it needs again. Results share a scan unless one has to wait for another, as a
gradient waits for the rest of the network:

    for q_, out_, top_, total_ in blocks:       # forward
        s = q_ @ k.T; top_ = s.max(1); e = exp(s - top_); total_ = e.sum(1); out_ = e / total_ @ v
    ...
    for q_, d_, top_, total_ in blocks:         # backward
        e = exp(q_ @ k.T - top_); dv += (e / total_).T @ d_; ...

A block that is still large is cut again along another axis, such as the heads.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction

from ... import primitives as p
from ...ir import CPU, Atom, Equation, Program, Var
from ..cost import LAUNCH, TRAFFIC, is_fallback, products
from ..dead_code import remove_dead_code
from ..notes import listener, note
from .cuts import Cut, Graph, count, cut_along, is_cheap, is_sum, least, size_in_bytes, types_in
from .hidden import skip_hidden
from .loop import Loop
from .rows import by_rows

WIDE_BYTES = 1 << 20  # of a block's largest array; like `batch.BLOCK_BYTES`, the same everywhere
LEAST_BLOCKS = 4  # fewer fit in the cache that the cores share
# In multiply-adds for each element: a fused operation, and its share of the trips through memory.
_FUSED, _SPILLED = 4, 10
_OVERHEAD = 16  # a step does this many times the work of reading its whole operands and its sums
# An array this many times its neighbours is cut for memory's sake, if it is made once or again.
_OUTGROWN_ONCE, _OUTGROWN_AGAIN = 2, 8
_MOST_LOOPS = 4  # each of which makes it again


def _work(cuts: Sequence[Cut]) -> int:
    stored = [cut.equation for cut in cuts if not cut.equation.primitive.view]
    return sum(least(products(e)) + _FUSED * count(e.outputs[0]) for e in stored)


def _rows(n: int, wanted: int, most: int) -> int:
    """Of a block, for about the `wanted` number of steps. Equal blocks need only one scan."""
    wanted = min(wanted, most)
    even = [k for k in range(max(wanted // 2, 2), min(3 * wanted, most) + 1) if n % k == 0]
    steps = min(even, key=lambda k: abs(math.log(k / wanted)), default=wanted)
    return (n + steps - 1) // steps


class _Region:
    """`cuts` has its equations by their results. Those that are `followed` exist only in blocks."""

    def __init__(self, program: Program, graph: Graph, cuts: dict[Atom, Cut], followed: set[Var]):
        self.program, self.graph, self.cuts, self.followed = program, graph, cuts, followed
        self.n = math.gcd(*(size for cut in cuts.values() for size in cut.sizes))
        self.small = {e.outputs[0] for v in followed for e, _ in graph.readers[v]} - followed
        self.wide = cuts.keys() - self.small
        # Loops are numbered: the first that could make an array, or read it as made outside.
        self.inside: dict[Atom, int] = {}
        self.outside: dict[Atom, int] = defaultdict(int)
        self.take_turns()
        self.loops = [self.loop(turn) for turn in sorted({self.inside[v] for v in self.small})]

    def is_made(self, atom: Atom, axis: int | None) -> bool:
        return axis is not None and atom in self.inside and self.cuts[atom].result == axis

    def take_turns(self) -> None:
        guard = 0  # nothing overtakes an effect
        for equation in self.program.equations:
            turn = max([guard, *(self.outside[a] for a in equation.inputs)])
            guard = turn if equation.effects else guard
            known = self.cuts.get(equation.outputs[0]) if equation.outputs else None
            if cut := known or self.continued(equation):
                turns = [
                    self.inside[a] if self.is_made(a, axis) else self.outside[a]
                    for a, axis in cut.reads
                ]
                self.cuts[cut.out], self.inside[cut.out] = cut, max(guard, *turns)
                turn = self.inside[cut.out] + 1 if cut.out in self.small else turn
            self.outside.update(dict.fromkeys(equation.outputs, turn))

    def continued(self, equation: Equation) -> Cut | None:
        """Light work on small results, such as the logarithm of a row's sum, may join a loop."""
        for position, a in enumerate(equation.inputs):
            axis = self.cuts[a].result if a in self.inside and a not in self.wide else None
            if axis is not None:
                cut = None if equation.primitive is p.dot else cut_along(equation, position, axis)
                fits = cut and cut.result is not None and not any(n % self.n for n in cut.sizes)
                return cut if fits else None
        return None

    def loop(self, turn: int) -> Loop:
        results = [v for v in self.inside if v in self.small and self.inside[v] == turn]
        needed: set[Atom] = set(results)
        cuts = []
        for v in reversed(self.inside):
            if v in needed:
                cuts.append(self.cuts[v])
                made = (a for a, axis in self.cuts[v].reads if self.is_made(a, axis))
                needed.update(a for a in made if a in self.wide or self.outside[a] > turn)
        return Loop(cuts[::-1], results, self.n)

    def plan(self, seed: Var, block_bytes: int) -> list[int] | None:
        """The rows of a block in each loop, if blocks pay."""
        if not all(self.cuts[v].result is not None or is_sum(self.cuts[v]) for v in self.small):
            return None
        if any(cut.equation.primitive in (p.windows, p.overlap_add) for cut in self.cuts.values()):
            return None  # a convolution's patches, which the backend deals with
        if not self.loops or not self.followed.isdisjoint(self.program.outputs):
            return None
        saved = _SPILLED * sum(
            count(v) for v in self.followed if not self.graph.maker[v].primitive.view
        )
        # The Program as written does each equation once, so only the repeats are added.
        added = -_work([*{c.out: c for loop in self.loops for c in loop.cuts}.values()])
        size = lambda atom: count(self.graph.core(atom)[0])
        rows, neighbours = [], []
        for loop in self.loops:
            # Each step packs the whole factors again, and writes, reads and adds to each sum.
            factors = {a for c in loop.cuts if c.equation.primitive is p.dot for a, _ in c.reads}
            packed = factors.intersection(loop.whole)
            step = LAUNCH + TRAFFIC * (sum(map(size, packed)) + 3 * sum(map(size, loop.sums)))
            work = _work(loop.cuts)
            if (most := min(work // (_OVERHEAD * step), self.n)) < 2:
                return None
            rows.append(_rows(self.n, size_in_bytes([seed]) // block_bytes, most))
            added += work + self.n // rows[-1] * step
            neighbours += [*loop.whole, *loop.sums, *(a for a, _ in loop.sliced + loop.stacked)]
        ratio = _OUTGROWN_AGAIN if len(self.loops) > 1 else _OUTGROWN_ONCE
        is_outgrown = count(seed) >= ratio * max(map(size, neighbours))
        return rows if added < saved or is_outgrown else None

    def rewritten(self, sizes: Sequence[int], block_bytes: int, skips: bool) -> Program:
        again = functools.partial(_cut, block_bytes=block_bytes, most_loops=1)

        def refine(whole: int, block: Program, share: Fraction | None) -> Program:
            narrow = functools.partial(again, skips=False)
            skipping = skip_hidden(block, whole, share, narrow) if skips and share else None
            return skipping or again(block, skips=skips)

        loops: dict[Atom | None, list[Equation]] = {}
        for loop, rows in zip(self.loops, sizes):
            equations = loop.equations(rows, functools.partial(refine, len(loop.whole)))
            loops |= dict.fromkeys([*loop.sums, *(v for v, _ in loop.stacked)], equations)
        return _replacing(self.program, loops).pruned()


def _replacing(program: Program, loops: dict[Atom | None, list[Equation]]) -> Program:
    """Puts each loop where the first of its results was made, after whatever it has to wait for."""
    groups: list[list[Equation]] = []
    makers: dict[Atom, list[Equation]] = {}
    guards: dict[int, list[Equation]] = {}  # by the id of a group, the effect before it
    guard: list[Equation] = []
    for equation in program.equations:
        groups.append(group := loops.get(next(iter(equation.outputs), None)) or [equation])
        makers.update(dict.fromkeys(equation.outputs, group))
        guards[id(group)] = guard
        guard = group if equation.effects else guard
    equations: list[Equation] = []
    seen: set[int] = set()
    # Depth first: a group is met once to push what it waits for, and again to be written.
    stack = [(group, False) for group in reversed(groups)]
    while stack:
        group, is_ready = stack.pop()
        if is_ready:
            equations += group
        elif group and id(group) not in seen:
            seen.add(id(group))
            earlier = [makers[a] for e in group for a in e.inputs if a in makers]
            stack += [(group, True), *((g, False) for g in [*earlier, guards[id(group)]])]
    return Program(program.inputs, equations, program.outputs)


def _seeds(program: Program, graph: Graph, block_bytes: int) -> list[Var]:
    """The large arrays that are made from much smaller ones, the largest first."""
    seeds = []
    for primitive, inputs, outputs, _, _ in program.equations:
        is_large = size_in_bytes(outputs) >= LEAST_BLOCKS * block_bytes
        if is_large and (primitive is p.dot or primitive.elementwise):
            sizes = [count(graph.core(a)[0]) for a in inputs]
            if 2 * (min(sizes) if primitive is p.dot else max(sizes)) <= count(outputs[0]):
                seeds.append(outputs[0])
    return sorted(seeds, key=count, reverse=True)


def _regions(program: Program, graph: Graph, seed: Var) -> Iterator[_Region]:
    """One for each axis that can be cut, the longest first."""
    shape = [*map(least, seed.type.shape)]
    plane = Counter(sorted(shape)[-2:])

    def is_large(a: Atom) -> bool:
        return 2 * count(a) > count(seed)

    def pulls(a: Atom) -> bool:
        """A mask that all heads share is smaller than the scores, but has their longest axes."""
        made = graph.maker[a]
        is_mask = is_cheap(made) and plane <= Counter(map(least, a.type.shape))
        return is_large(a) or is_mask or made.primitive is p.broadcast

    for axis in sorted(range(len(shape)), key=lambda i: -shape[i]):
        if shape[axis] > 1 and (found := graph.spread(seed, axis, pulls, is_large, is_cheap)):
            yield _Region(program, graph, *found)


def _cut(program: Program, block_bytes: int, skips: bool, most_loops: int) -> Program:
    """With `skips`, a mask may shorten the blocks."""
    first, graph = program, Graph(program)
    tried: set[Var] = set()
    for seed in _seeds(program, graph, block_bytes):
        if seed not in tried and seed in graph.maker:
            for region in sorted(_regions(program, graph, seed), key=lambda r: len(r.loops)):
                tried |= region.followed
                if len(region.loops) <= most_loops and (sizes := region.plan(seed, block_bytes)):
                    if listener.on and most_loops > 1:  # a block is no array of the user's
                        note(graph.maker[seed], "It is made a block at a time, and is never whole.")
                    program = region.rewritten(sizes, block_bytes, skips)
                    graph = Graph(program)
                    break
    return program if program is first else remove_dead_code(program)


def cut_wide(program: Program, block_bytes: int = WIDE_BYTES) -> Program:
    """The Program itself if blocks would not pay."""
    inner = lambda body: cut_wide(body, block_bytes)
    program = program.map_equations(lambda e: e if is_fallback(e) else e.map_programs(inner))
    if any(t.device != CPU for t in types_in(program)):
        return program
    plain = by_rows(program, LEAST_BLOCKS * block_bytes)
    blocked = _cut(plain, block_bytes, True, _MOST_LOOPS)
    return program if blocked is plain else blocked
